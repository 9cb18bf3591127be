import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.data.core import TfmdDL
from fastai.torch_core import set_seed

from fastai_varlen.all import (
    BucketDL,
    Interpolate,
    PadBatch,
    Padded,
    RepeatPad,
    TensorLens,
    TensorSeq,
    TensorSteps,
    TensorTranscript,
)

t = torch.tensor


def random_items(rng, dims=1):
    shape = rng.integers(1, 4, rng.integers(dims, 4))
    axes = rng.choice(len(shape), dims, replace=False)
    dtype = rng.choice(["float32", "float64", "int64", "int16", "uint8"])
    items = []
    for _ in range(rng.integers(1, 6)):
        shape[axes] = rng.integers(1, 12, dims)
        items.append((rng.random(shape) * 50).astype(dtype))
    return items, tuple(int(axis - len(shape) * rng.integers(2)) for axis in axes)


def naive_pad(items, axes, mode, side, multiple):
    padded = []
    for item in items:
        for axis in axes:
            width = -(-max(one.shape[axis] for one in items) // multiple) * multiple
            gaps = [(0, 0)] * item.ndim
            gaps[axis] = (0, width - item.shape[axis])[:: 1 if side == "right" else -1]
            item = np.pad(item, gaps, mode, **({"constant_values": 3} if mode == "constant" else {}))
        padded.append(item)
    return np.stack(padded)


def every_route(tfm, items):
    """The batch, as made for torch, for a stock fastai loader, and for ours, from arrays and from tensors."""
    samples = [(item, 0) for item in items]
    yield tfm.collate(samples)[0]
    yield tfm.collate([torch.from_numpy(item) for item in items])
    yield TfmdDL(samples, before_batch=tfm).one_batch()[0]
    yield BucketDL(samples, before_batch=tfm).batch_of(range(len(items)))[0]
    if items[0].dtype.kind == "f":  # NumPy cannot view these
        yield tfm.collate([torch.from_numpy(item).requires_grad_() for item in items]).detach()


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_matches_numpy(mode, dims):
    rng = np.random.default_rng(0)
    for _ in range(25):
        items, axes = random_items(rng, dims)
        side, multiple = "right" if mode == "wrap" else str(rng.choice(["left", "right"])), int(rng.choice([1, 4, 25]))
        shared = {"dim": axes, "multiple_of": multiple}
        tfm = RepeatPad(**shared) if mode == "wrap" else PadBatch(3, mode=mode, side=side, **shared)
        for batch in every_route(tfm, items):
            np.testing.assert_array_equal(batch.numpy(), naive_pad(items, axes, mode, side, multiple), strict=True)


@pytest.mark.parametrize("mode", ["linear", "nearest", "area"])
def test_interpolation_matches_torch(mode):
    rng = np.random.default_rng(0)
    for _ in range(25):
        items, (axis,) = random_items(rng)
        size = [None, 8, 16][rng.integers(3)]
        how = "nearest-exact" if mode == "nearest" or items[0].dtype.kind != "f" else mode
        expected = []
        for item in items:
            steps = t(item).double().movedim(axis, -1)
            width = size or max(one.shape[axis] for one in items)
            resized = F.interpolate(steps.reshape(1, -1, steps.shape[-1]), width, mode=how)
            expected.append(resized.reshape(*steps.shape[:-1], width).movedim(-1, axis).numpy().astype(item.dtype))
        for batch in every_route(Interpolate(size, mode=mode, dim=axis), items):
            np.testing.assert_allclose(batch.numpy(), np.stack(expected), atol=1e-3, strict=True)


def test_two_axes_interpolate_as_bilinear():
    image = torch.rand(3, 5, 9)
    expected = F.interpolate(image[None], (7, 4), mode="bilinear")
    torch.testing.assert_close(Interpolate((7, 4), dim=(1, 2)).collate([image]), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("tfm", [PadBatch(), RepeatPad(), Interpolate()], ids=repr)
def test_dtypes_are_kept(tfm, dtype):
    batch = tfm.collate([torch.ones(2, dtype=dtype), torch.ones(5, dtype=dtype)])
    assert batch.dtype == dtype and batch[:, :2].eq(1).all()


def test_mixed_dtypes_are_widened_rather_than_cut():
    assert PadBatch().collate([t([1]), t([0.5, 2.5])]).tolist() == [[1, 0], [0.5, 2.5]]
    assert PadBatch().collate([np.array([]), np.array([4])]).dtype == torch.int64


def test_each_field_gets_its_own_width_and_mask():
    samples = [(torch.ones(2), torch.ones(4), 7), (torch.ones(3), torch.ones(1), 8)]
    first, second, label = PadBatch(fields=(0, 1), with_lens=True).collate(samples)
    assert first.mask.int().tolist() == [[1, 1, 0], [1, 1, 1]]
    assert second.mask.int().tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert label.tolist() == [7, 8]
    assert PadBatch().collate([torch.ones(2, 3), torch.ones(2, 5)]).shape == (2, 2, 5)


def test_a_multi_hot_label_is_never_padded():
    for wrap in (torch.as_tensor, TensorSeq):
        _, y = PadBatch(width=9).collate([(wrap(torch.ones(n)), t([0.0, 1.0])) for n in (2, 3)])
        assert y.shape == (2, 2)


@pytest.mark.parametrize("other", [torch.ones, lambda n: [1] * n])
def test_a_ragged_field_left_over_is_an_error(other):
    samples = [(torch.ones(n), other(n)) for n in (2, 3)]
    for make in (PadBatch(), PadBatch().collate, lambda data: BucketDL(data).one_batch()):
        with pytest.raises(ValueError, match="Field 1 is ragged.*`fields=`"):
            make(samples)


def test_transforms_chain_by_field():
    samples, tfms = [(t([1]), t([2]), 0), (t([3, 3]), t([4, 4]), 0)], [PadBatch(fields=0), RepeatPad(fields=1)]
    for dl in (TfmdDL(samples, before_batch=tfms), BucketDL(samples, before_batch=tfms, get_idxs=lambda: [0, 1])):
        assert [field.tolist() for field in dl.one_batch()[:2]] == [[[1, 0], [3, 3]], [[2, 2], [4, 4]]]


def test_samples_keep_their_container_and_their_kind_of_array():
    Sample = namedtuple("Sample", "x y")
    shaped = PadBatch()([Sample(np.ones(1), "a"), Sample(np.ones(2), "b")])
    assert type(shaped) is list and type(shaped[0]) is Sample and type(shaped[0].x) is np.ndarray
    assert [x.tolist() for (x,) in PadBatch(fields=(0, 1))([(t([1]),), (t([2, 2]),)])] == [[1, 0], [2, 2]]


def test_widths_round_up_and_padding_goes_left():
    x = PadBatch(multiple_of=8, with_lens=True).collate([torch.ones(3), torch.ones(9)])
    assert x.data.shape == (2, 16) and x.mask.sum(1).tolist() == [3, 9]
    assert PadBatch(width=3, side="left").collate([t([7])]).tolist() == [[0, 0, 7]]
    assert PadBatch(snap_to=[8, 4]).widths([1, 4, 5, 9]).tolist() == [4, 4, 8, 9]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("loader", [TfmdDL, BucketDL])
def test_masks_and_decoding_never_look_at_values(loader, side, workers):
    pad = PadBatch(width=4, with_lens=True, side=side)
    dl = loader([(TensorSeq(t([4, 0, 5])), t(1))], before_batch=pad, num_workers=workers)
    (batch,) = dl
    assert batch[0].mask.tolist() == [[True, True, True, False][:: 1 if side == "right" else -1]]
    assert (type(batch[0].data), type(batch[0].lens)) == (TensorSeq, TensorLens)
    assert dl.decode_batch(batch)[0][0].tolist() == [4, 0, 5]


def test_lengths_are_exact_integers():
    lens = PadBatch(width=64, with_lens=True).collate([torch.ones(1), torch.ones(49)]).lens
    assert lens.dtype == torch.int64 and lens.tolist() == [1, 49]


def test_the_axis_and_side_survive_pickling():
    x = pickle.loads(pickle.dumps(Padded.create(torch.ones(1, 3, 2), [[1, 2]], dim=(0, -1), side="left")))
    assert (x.dim, x.side, x.data_mask.int().tolist()) == ((0, -1), "left", [[[0, 0], [0, 0], [1, 1]]])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_an_empty_item_is_an_all_false_row(mode):
    x = PadBatch(with_lens=True, mode=mode).collate([torch.ones(0), torch.ones(3)])
    assert x.mask.tolist() == [[False] * 3, [True] * 3] and x.data[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("tfm", [RepeatPad(), Interpolate(4)], ids=repr)
def test_an_empty_item_cannot_be_repeated_or_interpolated(tfm):
    with pytest.raises(ValueError, match="item 1 of the batch: it is empty"):
        tfm.collate([torch.ones(3), torch.ones(0)])
    with pytest.raises(ValueError, match="item 2: it is empty"):
        list(BucketDL([torch.ones(3), torch.ones(1), torch.ones(0)], before_batch=tfm))


def test_repeating_keeps_the_original_length():
    x = RepeatPad(width=5, with_lens=True).collate([t([[1, 2], [3, 4]])])
    assert x.data.tolist() == [[[1, 2, 1, 2, 1], [3, 4, 3, 4, 3]]] and x.lens.tolist() == [2]


def test_labels_never_blend():
    assert Interpolate(8).collate([t([0, 0, 7, 7])]).tolist() == [[0] * 4 + [7] * 4]
    assert Interpolate(1, mode="area").collate([t([5, 6, 7])]).tolist() == [[6]]


def test_crops_are_random_in_training_and_centred_otherwise():
    pad, samples = PadBatch(max_len=2), [(TensorSeq(torch.arange(6)), TensorSteps(torch.arange(6)))] * 200
    assert pad.collate(samples)[0].unique(dim=0).tolist() == [[2, 3]]
    set_seed(1)
    x, y = pad.collate(samples, train=True)
    assert x[:, 0].unique().tolist() == [0, 1, 2, 3, 4] and x.tolist() == y.tolist()
    set_seed(1)
    assert [x.tolist() for x, _ in pad(samples, split_idx=0)] == x.tolist()


def test_step_targets_follow_their_input():
    samples = [(TensorSeq(torch.ones(2, n)), TensorSteps(torch.ones(n, 1))) for n in (1, 3)]
    assert RepeatPad(multiple_of=4).collate(samples)[1][0, :, 0].isnan().tolist() == [False, True, True, True]
    assert PadBatch(side="left").collate(samples)[1][0, :, 0].isnan().tolist() == [True, True, False]
    assert Interpolate(5).collate(samples)[1].shape == (2, 5, 1)


@pytest.mark.parametrize(
    "tfm, samples, message",
    [
        (PadBatch(), [torch.ones(2, 3), torch.ones(4, 3)], "pass `dim=0`"),
        (PadBatch(), [torch.ones(1, 3), torch.ones(4, 5)], r"pass `dim=\(0, 1\)`"),
        (PadBatch(dim=2), [torch.ones(2, 3)], "`dim=2` does not fit"),
        (PadBatch(), [torch.ones(2), torch.ones(1, 2)], "same axes"),
        (PadBatch(), [(t(1), t([1]))], "scalar"),
        (PadBatch(width=2), [torch.ones(1), torch.ones(3)], "item 1 of the batch.*`max_len=2`"),
        (PadBatch(-1), [torch.ones(1, dtype=torch.uint8)], "does not fit"),
        (PadBatch(float("nan")), [t([1])], "does not fit"),
        (PadBatch(), [(t([1]), 0), (t([1]),)], "same fields"),
        (PadBatch(), [("text", 0)], "item 0.*`fields=`"),
        (PadBatch(), [(t([1, 2]), TensorSteps(t([1])))], "2 steps and its target 1"),
        (PadBatch(max_len=1), [(t([1, 2]), TensorTranscript(t([1])))], "transcript"),
    ],
)
def test_bad_samples_are_named(tfm, samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tfm.collate(samples)


@pytest.mark.parametrize(
    "bad", [{"side": "top"}, {"mode": "wrap"}, {"value": "edge"}, {"width": 0}, {"dim": "t"}, {"fields": -1}], ids=str
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PadBatch(**bad)


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"side": "left"}, [7, 8, 9]),
        ({"crop": "last"}, [7, 8, 9]),
        ({"crop": "first"}, [0, 1, 2]),
        ({"crop": "middle"}, [4, 5, 6]),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_max_len_keeps_the_chosen_end_of_an_item_and_its_target(options, kept, train):
    x, y = PadBatch(max_len=3, **options).collate([(torch.arange(10), TensorSteps(torch.arange(10)))], train)
    assert x.tolist() == y.tolist() == [kept]
