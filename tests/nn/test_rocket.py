"""MiniRocket, and when it is the default."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.metrics import R2Score, accuracy, accuracy_multi
from sklearn.linear_model import Ridge

from fastai_varlen.all import SeqDataLoaders, SeqRocket, TimeMask, seq_learner
from fastai_varlen.nn import rocket
from tests.toys import quiet

SMALL = {"n_features": 336}


def pitches(n, n_channels=1):
    rng = np.random.default_rng(0)
    ys, steps = np.arange(n) % 3, map(np.arange, rng.integers(30, 60, n))
    xs = [np.sin(t * (0.5 + 0.3 * y) + rng.uniform(0, 6, (n_channels, 1))) for t, y in zip(steps, ys)]
    return [x + rng.normal(0, 0.3, x.shape) for x in xs], ys


XS, YS = pitches(60)


def learner(model=None, xs=XS, ys=YS, loader=None, **kwargs):
    return quiet(seq_learner(SeqDataLoaders.from_arrays(xs, ys, seed=0, **loader or {}), model, **kwargs))


@pytest.mark.parametrize("n_channels", [1, 3])
def test_features_are_shares_of_convolution_outputs(n_channels):
    x, model = torch.randn(n_channels, 50), SeqRocket(n_channels, 2, **SMALL)
    model.fit_features([x])
    kernels = model.pool.features
    ours, errors = kernels(x[None], torch.tensor([50])).view(-1, 84), []
    for level, (dilation, rows) in enumerate(kernels.dilations.items()):
        for kernel, row in itertools.product(range(0, 84, 5), rows):
            signal = x[[at for at in kernels.channels[level, :, kernel].tolist() if at < n_channels]].sum(0)
            padding = 0 if (level + kernel) % 2 else 4 * dilation
            output = F.conv1d(signal[None], kernels.taps[:, kernel].view(1, 1, 9), None, 1, padding, dilation)
            errors.append(
                ours[row, kernel] - (output * kernels.gains[level] > kernels.biases[row, kernel]).float().mean()
            )
    assert list(kernels.dilations) == [1, 3, 6] and torch.stack(errors).abs().quantile(0.9) < 0.03


@pytest.mark.parametrize("n_channels, lens", [(1, [9000, 0, 1, 70]), (1, [3, 7, 8]), (11, [300, 64, 65, 2])])
def test_the_fast_features_are_those_of_the_definition_to_the_bit(n_channels, lens):
    items = [torch.randn(n_channels, n).round(decimals=1) ** 5 for n in lens]  # with ties and spikes
    model = SeqRocket(n_channels, 2, **SMALL)
    model.fit_features(items)
    x, lens = torch.nn.utils.rnn.pad_sequence([item.T for item in items], True, torch.nan).mT, torch.tensor(lens)
    assert torch.equal(model.pool(x, lens), model.pool.whiten(model.pool.features(x, lens)))


def test_the_head_starts_at_a_ridge_regression():
    model, items, y = SeqRocket(1, 1, **SMALL), [torch.tensor(x).float() for x in XS], torch.tensor(YS).float()
    model.fit_features(items[:40], targets=y[:40, None])
    features = torch.cat([model.pool(x[None]) for x in items]).double().numpy()[:, :-1]
    features /= features[:40].std(0).max()
    theirs = [Ridge(336 * alpha).fit(features[:40], y[:40]).predict(features[40:]) for alpha in rocket._PENALTIES]
    ours = torch.cat([model(x[None]) for x in items[40:]])[:, 0].detach().numpy()
    assert np.abs(theirs - ours).max(1).min() < 1e-3


@pytest.mark.parametrize(
    "ys, metric, kwargs",
    [
        (YS, accuracy, {}),
        (np.eye(3, dtype="f4")[YS] + np.eye(3, dtype="f4")[YS - 1], accuracy_multi, {}),
        (5000.5 + 100 * YS, R2Score(), {}),
        (YS + 0.5, R2Score(), {"y_range": (0, 3)}),
    ],
    ids=["classes", "label sets", "amounts", "bounded amounts"],
)
def test_it_learns_from_few_items(ys, metric, kwargs):
    learn = learner("rocket", ys=ys, loader={"bs": 16}, config={"n_features": 840}, metrics=metric, **kwargs)
    learn.fit_one_cycle(10 if kwargs else 2)
    assert learn.final_record[-1] > 0.85


@pytest.mark.parametrize("tfms, least, most", [(None, 60, 60), (TimeMask(0.3), 120, 60 + 2 * 48)])
def test_an_unchanged_item_is_computed_once(monkeypatch, tfms, least, most):
    seen, compute = [], rocket._features_by_numpy
    monkeypatch.setattr(
        rocket, "_features_by_numpy", lambda kernels, items: seen.extend(items) or compute(kernels, items)
    )
    learn = learner("rocket", loader={"batch_tfms": tfms, "bs": 16}, config=SMALL)
    learn.fit(2)
    assert least <= len(seen) <= most and len(learn.model.pool.cache) <= 60
    learn.save("weights")
    other = learner("rocket", config=SMALL)
    other.get_preds()
    assert torch.equal(other.load("weights").get_preds()[0], learn.get_preds()[0])


@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: learner(), "SeqRocket"),
        (lambda: learner(xs=XS[:3], ys=list("abb"), loader={"splits": ([0, 1], [2])}), "SeqRocket"),
        (lambda: learner(config={"ks": 3}), "SeqCNN"),
        (lambda: learner(ys=YS + 0.5), "SeqCNN"),
        (lambda: learner(xs=[x[None] for x in XS]), "SeqCNN"),
        (lambda: learner(loader={"static": {"age": np.arange(60.0)}}), "SeqCNN"),
        (lambda: learner(xs=np.random.rand(6300, 1, 3), ys=np.arange(6300) % 2), "SeqCNN"),
    ],
    ids=["small", "two items", "config", "amounts", "images", "static", "large"],
)
def test_the_default_goes_by_the_task_and_the_size(make, name):
    learn = make()
    assert name in repr(learn) and learn.get_preds()[0].isfinite().all()


@pytest.mark.parametrize("by_learner", [True, False])
def test_the_default_becomes_the_model_whose_weights_it_loads(by_learner):
    cnn, learn = learner("cnn", loader={"bs": 16}), learner(loader={"bs": 16})
    for one, name in ((cnn, "cnn"), (learn, "rocket")):
        one.fit(1)
        one.save(name)
    before = learn.get_preds()[0]
    learn.load("cnn") if by_learner else learn.model.load_state_dict(cnn.model.state_dict())
    assert "SeqCNN" in repr(learn) and torch.equal(learn.get_preds()[0], cnn.get_preds()[0])
    learn.fit(1)
    assert learn.opt.state[learn.model.body[0][0].conv.weight]["step"] == (6 if by_learner else 3)
    assert torch.equal(learn.load("rocket").get_preds()[0], before)


def test_rocket_says_what_it_cannot_do():
    with pytest.raises(ValueError, match="one output for each item"):
        learner("rocket", ys=[x[0] > 0 for x in XS])
