"""Whatever the settings, an item's answer is the one that the model gives for that item alone."""

import numpy as np
import pytest
import torch

import fastai_varlen.all as varlen
from tests.toys import itself, quiet

MODELS = {"cnn": {"channels": (4, 4)}, "rnn": {"n_hidden": 4}, "transformer": {"n_hidden": 8}}
N_TRAIN, N_ITEMS = 8, 14


def draw_settings(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    dim, max_len, padding = one_of(-1, 0), one_of(None, None, 11), one_of("pad", "pad", "pad", "repeat", "resize")
    dtype, per_step = one_of("f2", "f4", "f8", "i2"), one_of(False, True)
    shared = {"dim": dim, "max_len": max_len, "multiple_of": one_of(1, 4), "with_lens": one_of(False, True)}
    pads = {
        "pad": varlen.PadBatch(
            one_of(0, 9), side=one_of("left", "right"), mode=one_of("constant", "edge", "reflect"), **shared
        ),
        "repeat": varlen.RepeatPad(**shared),
        "resize": varlen.Interpolate(12, dim=dim, mode="linear" if dtype in ("f4", "f8") else "nearest"),
    }
    loaders = {
        "dim": dim,
        "pad": pads[padding],
        "item_tfms": one_of([], [varlen.TimeCrop(0.5)], [varlen.TimeStretch(mode="nearest")]),
        "batch_tfms": one_of([], [varlen.TimeMask(value=0)]),
        **one_of({"bs": 3}, {"bs": 8}, {"budget": 48}, {"budget": 150}),
    }
    xs = [rng.integers(1, 4, size=(2, n)).astype(dtype) for n in [*rng.integers(2, 30, N_ITEMS - 1), 1]]
    ys = [x[0].astype(int) for x in xs] if per_step else ["ab"[at % 2] for at in range(N_ITEMS)]
    return [x.T if dim == 0 else x for x in xs], ys, loaders, one_of(*MODELS), one_of(False, None), per_step


def alone(model, x, pad, per_step):
    """The output for `x`, worked out without a loader, a batch-mate or any padding."""

    def run(steps):
        return model(steps.movedim(-1, pad.dim)[None])[0]

    def resized(steps, size, mode="linear"):
        if mode == "nearest":
            return steps[:, [int((step + 0.5) * steps.shape[1] / size) for step in range(size)]]
        return torch.nn.functional.interpolate(steps[None], size, mode=mode)[0]

    steps = torch.tensor(x).float().movedim(pad.dim, -1)
    n, most = steps.shape[-1], pad.max_len
    if isinstance(pad, varlen.Interpolate):
        output = run(resized(steps, pad.size, pad.mode))
        return resized(output.T, n).T if per_step else output
    if most is None or n <= most:
        return run(steps)
    if not per_step:
        return run(steps[:, n - most if pad.side == "left" else (n - most + 1) // 2 :][:, :most])
    starts = [*range(0, n - most, most // 2), n - most]
    outputs = {start: run(steps[:, start : start + most]) for start in starts}
    nearest = [min(reversed(starts), key=lambda start: abs(start + (most - 1) / 2 - step)) for step in range(n)]
    return torch.stack([outputs[start][step - start] for step, start in enumerate(nearest)])


def assert_labels_follow_their_steps(dl, dim):
    for x, y in dl:
        first_channel = torch.tensor((x[0] if isinstance(x, tuple) else x).tolist()).select(1 if dim else 2, 0)
        y = torch.tensor(y.tolist())
        seen = (y >= 0) & (first_channel != 0)  # neither padded nor masked
        assert seen.any() and torch.equal(first_channel[seen].long(), y[seen] + 1)


@pytest.mark.parametrize("seed", range(24))
def test_an_answer_is_that_of_the_item_alone(seed):
    xs, ys, loaders, model, pack, per_step = draw_settings(seed)
    splits, pad = (list(range(N_TRAIN)), list(range(N_TRAIN, N_ITEMS))), loaders["pad"]
    dls = varlen.SeqDataLoaders.from_arrays(xs, ys, splits=splits, seed=seed, **loaders)
    if per_step and not isinstance(pad, varlen.Interpolate):
        assert_labels_follow_their_steps(dls.train, pad.dim)
    learn = quiet(varlen.seq_learner(dls, model, config=MODELS[model], pack=pack))
    learn.fit(1)
    assert np.isfinite(learn.recorder.values[0]).all()
    preds, _ = learn.get_preds(act=itself)
    unlabelled, _ = learn.get_preds(dl=dls.test_dl([x.astype("f4") for x in xs[N_TRAIN:][::-1]]), act=itself)
    with torch.no_grad():
        for x, pred, again in zip(xs[N_TRAIN:], preds, list(unlabelled)[::-1], strict=True):
            expected = alone(learn.model.eval(), x, pad, per_step)
            torch.testing.assert_close([pred.tolist(), again.tolist()], [expected.tolist()] * 2, atol=1e-4, rtol=0)
    if per_step:
        assert [len(pred) for pred in learn.tta(n=1)[0]] == [len(y) for y in ys[N_TRAIN:]]
