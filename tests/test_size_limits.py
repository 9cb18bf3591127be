"""Input past a stated limit is refused before its memory is asked for."""

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.interpret import Interpretation

import fastai_varlen.all as varlen
from tests.toys import quiet

SHORT = [np.ones(n, "f4") for n in range(5, 68)]
LONG = np.broadcast_to(np.float32(1), 10**7)


@pytest.mark.parametrize(
    "make, way_out",
    [
        (lambda: varlen.PadBatch().collate([*SHORT, LONG]), "item 63 of the batch has 10,000,000 steps.*`budget=`"),
        (lambda: varlen.RepeatPad().collate([*SHORT, LONG]), "`budget=`"),
        (lambda: varlen.Interpolate().collate([*SHORT, LONG]), "`budget=`"),
        (lambda: varlen.collate([{"a": x} for x in [*SHORT, LONG]], pad_keys={"a": 0}), "`budget=`"),
        (lambda: varlen.PadDict(pad_keys={"a": 0}, multiple_of=10**9).collate([{"a": [1]}]), "Lower `width`"),
        (lambda: varlen.PadBatch(width=10**9).collate(SHORT), "Lower `width`"),
        (lambda: varlen.Interpolate(10**9).collate(SHORT), "`size`"),
        (lambda: varlen.TimeStretch(1e9, 1e9)(torch.ones(5), split_idx=0), "Lower `max_scale`"),
    ],
)
def test_a_batch_that_is_huge_and_nearly_all_padding_is_refused(make, way_out):
    with pytest.raises(ValueError, match=way_out):
        make()


def test_a_limit_can_be_moved_and_spares_large_batches_of_real_steps(monkeypatch):
    monkeypatch.setattr(varlen.size_limits, "padding_bytes", 1000)
    assert varlen.PadBatch().collate(SHORT).shape == (63, 67)
    with pytest.raises(ValueError, match="`size_limits.padding_bytes`, which is 1,000"):
        varlen.PadBatch(width=1000).collate(SHORT)


def with_a_long_item(n, **kwargs):
    xs = [*SHORT, np.arange(n, dtype="f4")]
    return varlen.SeqDataLoaders.from_arrays(
        xs, ["a", "b"] * 32, splits=(list(range(4, 64)), [0, 1, 2, 3]), bs=60, **kwargs
    )


def test_statistics_never_pad_to_a_long_item(monkeypatch):
    monkeypatch.setattr(varlen.size_limits, "padding_bytes", 2**23)
    dls = with_a_long_item(1_200_000, batch_tfms=varlen.SeqNormalize())
    values = np.concatenate([*SHORT[4:], np.arange(1_200_000)])
    mean, std = dls.train.after_batch.fs[0].stats[0]
    assert (mean.item(), std.item()) == pytest.approx((values.mean(), values.std()))


@pytest.mark.parametrize(
    "model, limit", [("cnn", "item_steps"), ("rnn", "item_steps"), ("transformer", "attention_steps")]
)
def test_built_in_models_refuse_an_item_past_their_limit_unless_it_is_cropped(model, limit, monkeypatch):
    monkeypatch.setattr(varlen.size_limits, limit, 100)
    learn = quiet(varlen.seq_learner(with_a_long_item(101), model))
    with pytest.raises(ValueError, match=f"101 steps for item 63.*max_len.*{limit}"):
        learn.fit(1)
    with pytest.raises(ValueError, match="200 steps"):
        learn.predict(np.ones(200, "f4"))
    learn.dls = with_a_long_item(101, pad=varlen.PadBatch(max_len=20))
    assert learn.predict(np.ones(200, "f4"))[0] in "ab"


@pytest.mark.parametrize("largest", [10**7, 10**9])
def test_a_stray_id_does_not_size_a_model(largest):
    def learner(token, label):
        dl = varlen.BucketDL([(torch.tensor([0, 1, token]), label), (torch.tensor([2]), 0)])
        return varlen.seq_learner(DataLoaders(dl, dl))

    with pytest.raises(ValueError, match=f"largest token id is {largest:,}.*n_tokens"):
        learner(largest, 1)
    with pytest.raises(ValueError, match=f"largest class id is {largest:,}.*n_out"):
        learner(1, largest)


@pytest.mark.parametrize("per_step, side", [(False, "right"), (True, "left")])
def test_interpretation_keeps_to_the_budget(per_step, side):
    xs = [np.random.default_rng(n).normal(size=n) for n in [9, 8, 200, 5, 150, 7, 30]]
    ys = [x > 0 for x in xs] if per_step else list("abababa")
    dls = varlen.SeqDataLoaders.from_arrays(
        xs, ys, splits=([0, 1], [2, 3, 4, 5, 6]), budget=200, pad=varlen.PadBatch(side=side)
    )
    learn, sizes = quiet(varlen.seq_learner(dls, config={"channels": (4,)})), []
    interp, preds = Interpretation.from_learner(learn), learn.get_preds()[0]
    learn.model.stem.register_forward_pre_hook(lambda _, args: sizes.append(sum(map(torch.numel, args[0]))))
    interp.plot_top_losses(5)
    assert len(sizes) > 1 and max(sizes) <= 200
    for idx, row in zip([1, 0, 2], interp[[1, 0, 2]][1]):
        n = len(preds[idx])
        torch.testing.assert_close(row[:n] if side == "right" else row[-n:], preds[idx])
