import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.data.core import Datasets

from fastai_varlen.all import BucketDL, PadBatch, Ragged
from fastai_varlen.datablock.blocks import ToSeq

ITEMS = [np.arange(2 * n, dtype="float32").reshape(2, n) for n in (3, 0, 1, 4)]


def as_lists(seqs):
    return [seq.tolist() for seq in seqs]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "bool"])
def test_a_store_round_trips(dtype, dim, mmap):
    items = [np.moveaxis(item, -1, dim).astype(dtype) for item in ITEMS]
    Ragged.from_list(items, dim).save("saved")
    Ragged.write(iter(items), "streamed", dim)
    for name in ("saved", "streamed"):
        loaded = Ragged.load(name, mmap=mmap)
        assert (as_lists(loaded), loaded.dtype, loaded.lens.tolist()) == (as_lists(items), dtype, [3, 0, 1, 4])
        assert np.load(f"{name}/values.1.npy", allow_pickle=False).size == 16


def test_indexing():
    ragged = Ragged.from_list(map(torch.from_numpy, ITEMS))
    assert ragged[-1].tolist() == ITEMS[3].tolist() and len(ragged[[]]) == 0
    for which in ([3, 0], slice(None, None, -3), torch.tensor([3, 0])):
        assert as_lists(ragged[which]) == as_lists([ITEMS[3], ITEMS[0]])
    ragged[[3, 0]].save("part")
    assert Ragged.load("part").lens.tolist() == [4, 3]
    with pytest.raises(IndexError):
        ragged[4]


def test_nothing_is_overwritten_in_silence():
    ragged = Ragged.write(ITEMS, "store")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ragged.save("store")
    Path("mine").mkdir(), Path("mine/notes.txt").touch()
    with pytest.raises(FileExistsError, match="no store"):
        ragged.save("mine", overwrite=True)
    ragged[:1].save("store", overwrite=True)
    assert as_lists(Ragged.load("store")) == as_lists(ITEMS[:1]) and len(list(Path("store").iterdir())) == 3


def test_a_failed_write_leaves_what_was_there():
    def failing():
        yield ITEMS[0]
        raise OSError("No space left on device")

    Ragged.write(ITEMS, "store")
    for name in ("store", "new"):
        with pytest.raises(OSError, match="No space"):
            Ragged.write(failing(), name, overwrite=True)
    assert [path.name for path in Path().iterdir()] == ["store"] and as_lists(Ragged.load("store")) == as_lists(ITEMS)


@pytest.mark.parametrize("keep", [0, 10, -4])
@pytest.mark.parametrize("name", ["values.1.npy", "offsets.1.npy", "ragged.json"])
def test_a_truncated_store_is_refused(name, keep):
    Ragged.from_list(ITEMS).save("store")
    file = Path("store", name)
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ValueError, match="damaged"):
        Ragged.load("store")


def test_a_newer_or_missing_store_is_refused():
    Ragged.write(ITEMS, "store")
    Path("store/ragged.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="newer format 2"):
        Ragged.load("store")
    with pytest.raises(FileNotFoundError, match="no Ragged store"):
        Ragged.load("elsewhere")


def test_format_1_opens():
    Path("store").mkdir()
    np.save("store/values.1.npy", np.arange(6, dtype="float32"))
    np.save("store/offsets.1.npy", np.array([0, 2, 3]))
    Path("store/ragged.json").write_text('{"format": 1, "generation": 1, "shape": [2, -1], "dim": -1, "finite": true}')
    assert as_lists(Ragged.load("store")) == [[[0, 1], [2, 3]], [[4], [5]]]


@pytest.mark.parametrize(
    "items, message",
    [([np.ones((2, 3)), np.ones((3, 3))], "item 1 has"), ([[1], [0.5]], "Item 1 is float64"), ([], "no")],
)
def test_streamed_items_are_checked(items, message):
    with pytest.raises(ValueError, match=message):
        Ragged.write(items, "store")


def test_a_mapped_store_pickles_as_its_path():
    stored = Ragged.write([np.ones(100_000)], "store")
    assert len(pickle.dumps(stored)) < 1000 and pickle.loads(pickle.dumps(stored))[0].sum() == 100_000


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [(-1,), (1, -1), (3, -1), (-1, 3), (2, -1, 3)])
@pytest.mark.parametrize("lens", [range(20, 60), range(300, 900, 20), [0, 0, 0, 1, 50, 0, 2, 2, 2, 2, 2, 2]])
def test_stored_batches_are_the_items_and_zeros(lens, shape, dtype):
    rng, axis = np.random.default_rng(0), shape.index(-1)
    xs = [rng.integers(1, 99, [n if size < 0 else size for size in shape]).astype(dtype) for n in rng.permutation(lens)]
    dataset = Datasets(Ragged.from_list(xs, axis), [[ToSeq(PadBatch(dim=axis))]])
    dl = BucketDL(dataset, bs=min(len(xs) // 3, 15), with_lens=True)
    for idxs, (batch,) in zip(dl.epoch_plan(), dl, strict=True):
        expected = PadBatch(dim=axis).collate([xs[idx] for idx in idxs])
        assert batch.data.tolist() == expected.tolist() and batch.data.is_contiguous()
        assert batch.lens.tolist() == [xs[idx].shape[axis] for idx in idxs] and dl.in_memory
