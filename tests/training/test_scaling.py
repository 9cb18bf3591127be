"""Item and target scaling, static values, forecasts and causal models, through real learners."""

import itertools

import fastai.callback.all  # noqa: F401
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.layers import SigmoidRange
from fastai.losses import L1LossFlat
from fastai.metrics import R2Score, accuracy
from fastai.torch_core import params, set_seed
from torch import nn

from fastai_varlen.all import SeqCNN, SeqDataLoaders, SeqNormalize, SeqTargetBlock, predict_sequences, seq_learner
from tests.toys import quiet

SMALL = {
    "cnn": {"channels": (8, 8)},
    "rnn": {"n_hidden": 4},
    "transformer": {"n_hidden": 8, "n_layers": 1},
    "rocket": {"n_features": 336},
}


def waves(n=60, sizes=(-4, 3)):
    "Two pitches, at sizes that differ by orders of magnitude."
    rng = np.random.default_rng(0)
    ys, scales = np.arange(n) % 2, 10 ** rng.uniform(*sizes, n)
    steps = [np.arange(k) for k in rng.integers(12, 70, n)]
    shapes = [np.sin(t * (0.4 + y) + rng.uniform(0, 6, (2, 1))) for t, y in zip(steps, ys)]
    return [(shape + 2) * scale for shape, scale in zip(shapes, scales)], ys, scales


XS, YS, SCALES = waves()
STATIC = {"age": np.arange(60.0), "site": list("abc") * 20}


def learner(model="cnn", xs=XS, ys=YS, loader=None, config=None, **kwargs):
    set_seed(0)
    dls = SeqDataLoaders.from_arrays(xs, ys, **{"bs": 8, "seed": 0} | (loader or {}))
    return seq_learner(dls, model, config=SMALL[model] | (config or {}), **kwargs)


def fitted(learn, epochs, lr=1e-2):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, lr)
    return learn


def shaken(model):
    "With no weight at 0, so that every input counts."
    for weights in model.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    return model.eval()


def padded(items, side="right"):
    width = max(x.shape[-1] for x in items)
    pads = [(0, width - x.shape[-1])[:: 1 if side == "right" else -1] for x in items]
    rows = [F.pad(torch.tensor(x).float(), pad, value=torch.nan) for x, pad in zip(items, pads)]
    return torch.stack(rows), torch.tensor([x.shape[-1] for x in items])


def test_the_default_scales_each_item_only_if_they_differ_widely():
    assert fitted(learner(config={"channels": (32, 32)}, metrics=accuracy), 6).final_record[-1] > 0.9
    assert learner(xs=waves(sizes=(0, 0.5))[0]).model.item_scale is None
    assert learner(normalize=True).model.item_scale is None
    assert learner(ys=[x[0] > x.mean() for x in XS]).model.item_scale is None


def test_the_head_still_knows_the_size():
    xs, _, scales = waves(200)
    assert (
        fitted(learner(xs=xs, ys=(scales > 0.01) & (scales < 10), loader={"bs": 16}, metrics=accuracy), 3).final_record[
            -1
        ]
        > 0.9
    )


def test_rounding_noise_in_level_and_spread_is_not_blown_up():
    xs = [(x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) for x in XS]
    scale = learner(xs=xs, normalize="item").model.item_scale
    assert scale.features(scale(*padded(xs))[1][..., 0]).std(0).max() < 1e-3


TASKS = {
    "classes": (YS, {}),
    "amounts": (5000 + SCALES, {}),
    "tags": ([x[0] > x.mean() for x in XS], {}),
    "transcripts": ([[0, 1]] * 60, {"y_block": SeqTargetBlock(aligned=False)}),
}
PAIRS = [("cnn", "transcripts"), ("cnn", "classes"), ("rnn", "tags"), ("transformer", "amounts"), ("rocket", "amounts")]


@pytest.mark.parametrize("name, task", PAIRS)
def test_an_item_gets_one_answer_packed_padded_or_alone(name, task):
    (ys, loader), config = TASKS[task], {"stride": 2} if (name, task) == ("cnn", "transcripts") else {}
    model = shaken(learner(name, ys=ys, loader=loader | {"static": STATIC}, config=config, normalize="item").model)
    items, static = [np.tile(XS[0], 9), XS[1], XS[2][:, :1], XS[3][:, :0], XS[4] * 0 + 7], torch.rand(5, 4)
    for side, pack in itertools.product(("right", "left"), (True, False)):
        x, lens = padded(items, side)
        outputs = model(x, lens, side, static=static, pack=pack)
        for at, (item, output) in enumerate(zip(items, outputs)):
            alone = model(torch.tensor(item).float()[None], static=static[at : at + 1])[0]
            if model.per_step:
                output = output[: len(alone)] if side == "right" else output[len(output) - len(alone) :]
            torch.testing.assert_close(output, alone, rtol=1e-4, atol=1e-4)


def test_a_per_step_model_sees_no_future_through_the_scaling():
    model = shaken(learner("rnn", ys=TASKS["tags"][0], config={"bidirectional": False}, normalize="item").model)
    x = torch.randn(1, 2, 30)
    torch.testing.assert_close(model(torch.cat([x, x * 1e4], -1))[:, :30], model(x))


@pytest.mark.parametrize("name, task", [("cnn", "tags"), ("rocket", "amounts")])
def test_the_padded_path_reads_no_value_on_the_host(monkeypatch, name, task):
    model = learner(name, ys=TASKS[task][0], loader={"static": STATIC}, normalize="item").model.to("meta")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    x, lens = (one.to("meta") for one in padded(XS[:3]))
    assert model(x, lens, static=torch.rand(3, 4, device="meta")).shape[:-1] in [(3,), (3, x.shape[-1])]


def test_weights_bring_their_own_scaling():
    ys, old_way = SCALES**0.1, {"normalize": True, "scale_targets": False}
    for saved, loading in (({}, old_way), (old_way, {})):
        first = fitted(learner(ys=ys, **saved), 1)
        first.save("weights")
        second = learner(ys=ys, **loading).load("weights")
        assert torch.equal(second.get_preds()[0], first.get_preds()[0])
        assert fitted(second, 1).opt.state_dict()["state"][-2]["step"] == 12  # the optimiser goes on
    assert fitted(fitted(learner(ys=ys), 1).load("weights", with_opt=False), 1).model.item_scale is None


@pytest.mark.parametrize("per_step, loss", [(False, L1LossFlat()), (True, None)])
def test_regression_learns_the_same_in_any_unit(per_step, loss):
    xs, scores = waves(sizes=(0, 0.5))[0], []
    for offset, unit in ((5000, 100), (0, 1e-5)):
        ys = [offset + unit * (x[0] if per_step else x.mean()) for x in xs]
        learn = fitted(learner(xs=xs, ys=ys, metrics=R2Score(), loss_func=loss), 4)
        scores.append(learn.final_record[-1])
    assert min(scores) > 0.5 and np.ptp(scores) < 0.01


def test_targets_are_scaled_for_any_loss_that_is_a_distance():
    def own_loss(pred, y):
        return (pred[:, 0] - y).abs().mean()

    assert abs(learner(ys=5000.5 + YS, loss_func=own_loss).predict(XS[0])[2] - 5001) < 10
    assert learner(ys=5000.5 + YS, loss_func=nn.PoissonNLLLoss()).model.target_scale is None
    assert learner(ys=5000.5 + YS, y_range=(4000, 6000)).model.target_scale is None
    with pytest.raises(ValueError, match="`scale_targets=True` needs"):
        learner(scale_targets=True)


def stock_model(*last):
    return nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1), *last)


def price_learner(model, **kwargs):
    xs = waves(sizes=(0, 0.3))[0]
    dls = SeqDataLoaders.from_arrays([x - 3 for x in xs], [200_000.5 + 4e4 * x.mean() for x in xs], bs=8, seed=0)
    return quiet(seq_learner(dls, model, metrics=R2Score(), **kwargs))


def test_targets_are_scaled_around_a_model_of_your_own():
    learn = fitted(price_learner(model := stock_model(), splitter=lambda m: [params(m[0]), params(m[4])]), 5, 2e-2)
    assert learn.final_record[-1] > 0.5 and "target_scale" not in str(model)
    learn.save("scaled")
    assert torch.equal(price_learner(stock_model()).load("scaled", with_opt=False).get_preds()[0], learn.get_preds()[0])
    bare = price_learner(stock_model(), scale_targets=False)
    fitted(bare, 1).save("bare")
    assert torch.equal(price_learner(stock_model()).load("bare").get_preds()[0], bare.get_preds()[0])


def test_a_model_that_answers_in_the_targets_units_is_left_alone():
    assert price_learner(model := stock_model(SigmoidRange(1e5, 5e5))).model is model and model.training


def test_a_tagger_of_your_own_gives_amounts_in_their_units():
    xs = waves(sizes=(0, 0.3))[0]
    dls = SeqDataLoaders.from_arrays([x - 3 for x in xs], [5000 + x.T * [100, 1] for x in xs], bs=8, seed=0)
    learn = fitted(seq_learner(dls, nn.Conv1d(2, 2, 1)), 6, 1e-1)
    preds, targets = (torch.cat(list(one)) for one in learn.get_preds())
    assert ((preds - targets).std(0) < targets.std(0) / 3).all()


def test_regression_at_each_step_cannot_read_the_future():
    xs = [np.random.default_rng(at).normal(size=(1, 20 + at % 3)) for at in range(60)]
    ys = [np.append(x[0, 1:], 0) for x in xs]
    scores = [
        fitted(learner(xs=xs, ys=ys, metrics=R2Score(), causal=on), 5, 2e-2).final_record[-1] for on in (None, False)
    ]
    assert scores[0] < 0.05 and scores[1] > 0.5


@pytest.mark.parametrize("name", ["cnn", "rnn", "transformer"])
def test_weights_that_read_ahead_keep_their_answers(name):
    ys = [x[0] / x.mean() for x in XS]
    first = fitted(learner(name, ys=ys, causal=False), 1)
    first.save("weights")
    second = learner(name, ys=ys).load("weights")
    assert torch.equal(torch.cat(list(second.get_preds()[0])), torch.cat(list(first.get_preds()[0])))


def test_a_forecast_from_normalised_windows_is_in_the_users_units():
    series = [5000 + np.random.default_rng(n).normal(0, 10, n) for n in range(12, 20)]
    dls = SeqDataLoaders.from_arrays(series, None, window=4, horizon=2, bs=8, batch_tfms=SeqNormalize())
    assert (predict_sequences(quiet(seq_learner(dls)), series)[0] - 5000).abs().max() < 50


def test_forecasts_come_in_the_units_of_each_series():
    rng = np.random.default_rng(0)
    sizes, trends = 10 ** rng.uniform(-3, 7, 40), rng.uniform(-1, 1, (40, 2, 1))
    series = [size * (100 + trend * np.arange(rng.integers(15, 25))) for size, trend in zip(sizes, trends)]
    learn = quiet(seq_learner(SeqDataLoaders.from_arrays(series, None, window=6, horizon=3, bs=32, seed=0)))
    history, future = [x[:, :-3] for x in series], torch.tensor(np.stack([x[:, -3:].T for x in series]))

    def error():
        found = torch.stack(predict_sequences(learn, history)).view(future.shape)
        return ((found - future).abs().mean((1, 2)) / torch.tensor(sizes)).mean()

    naive = error()
    assert naive == pytest.approx(2 * np.abs(trends).mean(), rel=1e-3)
    fitted(learn, 4, 3e-3)
    assert error() < naive / 4
    for flat in np.full((2, 1), 7.0), np.zeros((2, 9)):
        assert torch.allclose(predict_sequences(learn, [flat])[0], torch.tensor(flat[0, 0]).float(), atol=3)


@pytest.mark.parametrize("name", ["cnn", "rocket"])
def test_static_values_are_learnt(name):
    rng = np.random.default_rng(0)
    xs, ages = [rng.normal(size=(1, n)) for n in rng.integers(5, 20, 200)], rng.uniform(20, 80, 200)
    sites = rng.choice(["Leeds", "York"], 200)
    ys = np.where((ages > 50) & (sites == "York"), "ill", "well")
    loader = {"static": {"age": ages, "site": sites}, "bs": 32}
    learn = fitted(learner(name, xs, ys, loader, metrics=accuracy), *((1, None) if name == "rocket" else (5, 3e-2)))
    assert learn.final_record[-1] >= 0.85


def test_a_static_value_can_turn_the_meaning_of_a_pattern_round():
    xs, ys, _ = waves(160, sizes=(0, 0))
    sites = np.arange(160) // 2 % 2
    learn = learner(xs=xs, ys=ys ^ sites, loader={"static": np.array(["a", "b"])[sites], "bs": 16}, metrics=accuracy)
    assert fitted(learn, 6, 3e-2).final_record[-1] == 1


@pytest.mark.parametrize("pack", [None, True])
def test_a_model_of_your_own_gets_static_values_by_name(pack):
    class Age(nn.Linear):
        def forward(self, x, lens, static):
            return static[:, :1] + lens[:, None] / 100

    dls = SeqDataLoaders.from_arrays(XS, SCALES**0.1, static=STATIC, splits=([0], [3, 1, 2]))
    expected = [at + XS[at].shape[1] / 100 for at in (3, 1, 2)]
    assert seq_learner(dls, Age(1, 1), pack=pack).get_preds()[0].flatten().tolist() == pytest.approx(expected)


def test_categorical_channels_are_learnt_and_left_unscaled():
    rng = np.random.default_rng(0)
    xs = [np.stack([rng.normal(size=n) * size, rng.choice([1, 3], n)]) for n, size in zip(range(9, 69), SCALES)]
    for x in xs[::2]:
        x[1, 2:7] = 2
    learn = learner(xs=xs, loader={"cat_channels": [1]}, metrics=accuracy)
    assert learn.model.item_scale.n_channels == 1 and learn.model.stem.std.eq(1).all()
    assert fitted(learn, 9, 3e-2).final_record[-1] > 0.9


def test_a_given_model_is_scaled_only_on_request():
    dls = learner().dls
    assert seq_learner(dls, SeqCNN(2, 2)).model.item_scale is None
    assert seq_learner(dls, SeqCNN(2, 2), normalize="item").model.item_scale.n_channels == 2
    with pytest.raises(ValueError, match="`normalize` must be one of"):
        seq_learner(dls, normalize="items")
