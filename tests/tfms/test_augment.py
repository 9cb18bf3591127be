"""Augmentations stay within each item, keep targets in step, and keep the plan's limits."""

import numpy as np
import pytest
import torch
from fastai.data.core import TfmdDL

from fastai_varlen.all import (
    BucketDL,
    ChannelMask,
    PadBatch,
    SeqBlock,
    SeqDataLoaders,
    SeqTargetBlock,
    TimeCrop,
    TimeMask,
    TimeStretch,
    seq_learner,
)
from tests.toys import LENGTHS, quiet, toy_dls

RAMPS = [np.arange(1.0, n + 1) * np.ones((8, 1)) for n in LENGTHS]
SPLITS = (range(40), range(40, 60))


def loaders(xs=RAMPS, ys=LENGTHS, **kwargs):
    return SeqDataLoaders.from_arrays(xs, ys, **{"splits": SPLITS, "seed": 0, "with_lens": True, **kwargs})


def by_label(dl):
    """Each item without its padding, by its label, which tells it from the others."""
    return {int(label): item.tolist() for x, y in dl for item, label in zip(x.unpad(), y)}


def all_four():
    return {"item_tfms": [TimeCrop(0.5), TimeStretch()], "batch_tfms": [TimeMask(0.5, value=0), ChannelMask(value=0)]}


def test_draws_depend_on_seed_epoch_and_item_alone(workers):
    dls = loaders(bs=8, num_workers=workers, **all_four())
    first = by_label(dls.train)
    assert first == by_label(loaders(budget=200, pad=PadBatch(side="left", multiple_of=8), **all_four()).train)
    assert first != by_label(dls.train) and first != by_label(loaders(bs=8, seed=1, **all_four()).train)
    assert by_label(dls.valid) == by_label(loaders().valid)


@pytest.mark.parametrize(
    "tfms", [[TimeStretch(1, 3)], [TimeStretch(0.2, 0.5, p=0.5)], [TimeStretch(2, 2), TimeCrop(max_len=30)]]
)
def test_the_budget_holds(tfms):
    dl = loaders(budget=200, item_tfms=tfms, pad=PadBatch(multiple_of=4)).train
    for _ in range(4):
        n_batches, sizes = len(dl), [x.mask.numel() for x, _ in dl]
        assert len(sizes) == n_batches and 100 < max(sizes) <= 200


def test_a_crop_is_a_run_of_the_item():
    dl, shares, starts = loaders(bs=8, item_tfms=TimeCrop(0.5)).train, [], set()
    for label, item in by_label(dl).items():
        n, steps = dl.vocab[label], item[0]
        assert steps == list(range(int(steps[0]), int(steps[-1]) + 1))
        shares.append(len(steps) / n), starts.add(steps[0])
    assert 0.5 <= min(shares) < 0.6 and max(shares) > 0.9 and len(starts) > 5
    items = by_label(loaders(bs=8, item_tfms=TimeCrop(p=0, max_len=20)).train)
    assert all(len(item[0]) == min(dl.vocab[label], 20) for label, item in items.items())


def test_a_stretch_keeps_the_shape_and_never_blends_tokens():
    ((x,),) = BucketDL([(torch.tensor([0.0, 4]),)], shuffle=True, after_item=TimeStretch(2, 2))
    assert x.tolist() == [[0, 1, 3, 4]]
    ((x,),) = BucketDL([(torch.tensor([0, 4]),)], shuffle=True, after_item=TimeStretch(2, 2))
    assert x.tolist() == [[0, 0, 4, 4]]


@pytest.mark.parametrize("dim", [0, -1])
def test_targets_stay_in_step(dim):
    xs, ys = [x.T if dim == 0 else x for x in RAMPS], [np.arange(n) for n in LENGTHS]
    dls = loaders(xs, ys, dim=dim, bs=8, item_tfms=[TimeCrop(0.3), TimeStretch(0.5, 2, mode="nearest")])
    for x, y in dls.train:
        assert torch.equal(x.data.movedim(x.batch_dims[0], 1)[..., 7][x.mask].long() - 1, y[y >= 0])
    learn = quiet(seq_learner(dls))
    learn.fit(1)
    assert np.isfinite(learn.recorder.values).all()


class TrainingSet(list):
    split_idx = 0


@pytest.mark.parametrize("kind", [BucketDL, TfmdDL])
def test_plain_arrays_follow_the_loaders_time_axis(kind):
    samples = TrainingSet((np.ones((n, 3), "float32"), 0) for n in (10, 20))
    dl = kind(samples, 2, shuffle=True, after_item=TimeCrop(max_len=5), before_batch=PadBatch(dim=0))
    assert dl.one_batch()[0].shape == (2, 5, 3)


def test_a_transcript_survives_a_stretch_and_refuses_a_crop():
    kwargs = {"ys": ["ab"] * 60, "y_block": SeqTargetBlock(aligned=False), "bs": 8}
    assert loaders(item_tfms=TimeStretch(2, 3), **kwargs).one_batch()[1].tolist() == [[0, 1]] * 8
    with pytest.raises(ValueError, match="transcript cannot be cropped"):
        loaders(item_tfms=TimeCrop(), **kwargs).one_batch()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("kind, axis", [(TimeMask, 1), (ChannelMask, 0)])
def test_a_mask_is_one_run_in_proportion_to_its_item(kind, axis, dim, side):
    pad, shares = PadBatch(-5, side=side, dim=dim, width=70), []
    dl = loaders([x.T if dim == 0 else x for x in RAMPS], pad=pad, bs=8, batch_tfms=kind(0.5, value=0)).train
    for x, _ in [*dl, *dl, *dl]:
        assert (x.data.masked_select(~x.data_mask) == -5).all()
        for item in x.unpad():
            hidden = item.movedim(dim, -1) == 0
            assert torch.equal(hidden.any(1 - axis), hidden.all(1 - axis))
            run = hidden.any(1 - axis).nonzero().flatten()
            assert (run.diff() == 1).all() and len(run) <= np.ceil(hidden.shape[axis] / 2)
            shares.append(hidden.float().mean())
    assert np.mean(shares) == pytest.approx(0.25, abs=0.04)


def test_masks_fill_with_the_items_own_mean_and_obey_p():
    items = by_label(dl := loaders(bs=8, pad=PadBatch(np.nan), batch_tfms=ChannelMask(1, p=0.5)).train)
    masked = 0
    for label, item in items.items():
        n = dl.vocab[label]
        assert all(row in (list(range(1, n + 1)), [(n + 1) / 2] * n) for row in item)
        masked += [(n + 1) / 2] * n in item
    assert 10 < masked < 30


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: TimeMask(20), "share from 0 to 1"),
        (lambda: TimeCrop(max_len=0), "max_len"),
        (lambda: TimeStretch(2, 1), "the smaller first"),
        (lambda: loaders([np.arange(n) for n in LENGTHS], batch_tfms=TimeMask()).one_batch(), "token id as `value=`"),
        (lambda: loaders([np.ones(n) for n in LENGTHS], batch_tfms=ChannelMask()).one_batch(), "only a time axis"),
        (lambda: toy_dls(SeqBlock(dim=(0, 1)), item_tfms=TimeCrop()).one_batch(), "needs one time axis"),
    ],
)
def test_bad_arguments_say_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()
