"""`SeqDataLoaders.from_arrays` and `SeqBlock(cache=True)`: the whole-batch fetch, labels and missing values."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.transforms import IndexSplitter
from fasttransform import Transform

from fastai_varlen.all import (
    Interpolate,
    PadBatch,
    Ragged,
    RepeatPad,
    SeqBlock,
    SeqDataLoaders,
    SeqTargetBlock,
    TensorSeq,
)
from tests.toys import LENGTHS, flat, parity, toy_block

from_arrays = SeqDataLoaders.from_arrays


def random_arrays(dim, n=30):
    rng = np.random.default_rng(0)
    return [np.moveaxis(rng.normal(size=(3, size)), -1, dim) for size in rng.integers(1, 20, n)]


@pytest.mark.parametrize(
    "pad, dim, workers",
    [
        (PadBatch(), -1, 1),
        (PadBatch(7, side="left", max_len=9), 0, 0),
        (RepeatPad(multiple_of=8), -1, 0),
        (Interpolate(6), 0, 0),
    ],
)
def test_the_whole_batch_fetch_equals_the_item_by_item_path(pad, dim, workers):
    xs, settings = random_arrays(dim), {"bs": 4, "seed": 0, "num_workers": workers}
    stored = Ragged.write(xs, "store", dim)

    def by_block(cache):
        blocks = (SeqBlock(pad, dim=dim, cache=cache), CategoryBlock)
        dblock = DataBlock(blocks, get_x=lambda i: xs[i], get_y=lambda i: i % 3, splitter=IndexSplitter(range(20, 30)))
        return dblock.dataloaders(range(30), **settings)

    def batches(dls):
        return [(type(x), x.dtype, x.tolist(), type(y), y.tolist()) for dl in dls for x, y in dl]

    expected = batches(by_block(cache=False))
    assert batches(by_block(cache=True)) == expected
    for source in (xs, stored):
        dls = from_arrays(source, np.arange(30) % 3, splits=(range(20), range(20, 30)), pad=pad, dim=dim, **settings)
        assert batches(dls) == expected


class NoiseInPlace(Transform):
    split_idx = 0

    def encodes(self, x: TensorSeq):
        return x.add_(torch.rand(()))


@pytest.mark.parametrize("source", ["list", "ragged", "block", "cached"])
def test_item_transforms_run_anew_and_never_reach_the_users_arrays(source):
    xs = [np.zeros(n, "float32") for n in range(1, 11)]
    ragged = Ragged.from_list(xs)
    if source in ("list", "ragged"):
        dls = from_arrays(xs if source == "list" else ragged, [0] * 10, item_tfms=NoiseInPlace())
    else:
        blocks = (SeqBlock(cache=source == "cached"), CategoryBlock)
        dls = DataBlock(blocks, get_y=lambda x: 0, item_tfms=NoiseInPlace()).dataloaders(xs)
    epochs = [x for _ in range(5) for x, _ in dls.train]
    assert len({x.sum().item() for x in epochs}) == 5 and max(x.max() for x in epochs) < 1
    assert not any(x.any() for x in [*xs, *ragged, *(x for x, _ in dls.valid)])


def test_a_cache_loads_each_item_once():
    loaded = []
    dls = toy_block(SeqBlock(cache=True), get_x=lambda n: loaded.append(n) or flat(n)).dataloaders(LENGTHS, bs=8)
    list(dls.train), list(dls.train), list(dls.valid.new())
    assert [loaded.count(n) for n in LENGTHS[1:]] == [1] * 59


def test_data_in_memory_needs_no_workers(monkeypatch):
    monkeypatch.setattr("fastcore.basics.defaults.cpus", 2)
    xs, ys = list(map(flat, LENGTHS)), list(map(parity, LENGTHS))
    assert [dl.fake_l.num_workers for dl in from_arrays(xs, ys)] == [0, 0]
    assert [dl.fake_l.num_workers for dl in from_arrays(xs, ys, num_workers=1)] == [1, 1]
    assert toy_block().dataloaders(LENGTHS).train.fake_l.num_workers == 2


@pytest.mark.parametrize(
    "ys, expected, loss",
    [
        (["b", "a"], [1, 0], "CrossEntropy"),
        (pd.Series(["b", "a"], index=[7, 3], dtype="category"), [1, 0], "CrossEntropy"),
        (torch.tensor([1, 0]), [1, 0], "CrossEntropy"),
        ([True, False], [1, 0], "CrossEntropy"),
        ([0.5, 2], [0.5, 2], "MSE"),
        (np.array([[0.5, 1], [2, 3]]), [[0.5, 1], [2, 3]], "MSE"),
        ([[0, 1, 1], [1, 0, 0]], [[0, 1, 1], [1, 0, 0]], "BCE"),
        ([["b", "a"], []], [[1, 1], [0, 0]], "BCE"),
        ([{"b"}, {"a"}], [[0, 1], [1, 0]], "BCE"),
    ],
)
def test_the_task_follows_the_targets(ys, expected, loss):
    dls = from_arrays([flat(5), flat(4)], ys, valid_pct=0, shuffle=False)
    assert dls.one_batch()[1].tolist() == expected and loss in repr(dls.loss_func)


def test_the_split_follows_the_seed_and_is_kept():
    first, again, other = (from_arrays(map(flat, LENGTHS), LENGTHS, seed=seed) for seed in (0, 0, 1))
    assert first.splits[1].tolist() == again.splits[1].tolist() != other.splits[1].tolist()
    assert first.valid.lens.tolist() == [LENGTHS[idx] for idx in first.splits[1]] and len(first.valid_ds) == 12


@pytest.mark.parametrize(
    "xs, ys, kwargs, message",
    [
        ([], [], {}, "no sequences"),
        ([[1], [2]], [0], {}, "`ys` is 1"),
        ([[1], [2]], ["a", None], {}, "target of item 1"),
        ([[1], [2]], [1.0, np.nan], {}, "target of item 1"),
        ([[1], [2]], ["a", 1], {}, "mix types"),
        ([[1], ["a"]], [0, 1], {}, "item 1 is no array of numbers"),
        ([np.ones((3, 2)), np.ones((4, 2))], [0, 1], {}, "`dim=0`"),
        ([pd.DataFrame({"x": [1], "note": ["a"]})], [0], {}, "Column 'note'"),
        ([[1], [2]], [0, 1], {"valid_pct": 20}, "valid_pct"),
        ([[1], [2]], [0, 1], {"splits": ([0], [2])}, r"splits\[1\]"),
        ([[1], [2]], [0, 1], {"splits": ([], [0])}, "training set is empty"),
        ([[1], [2]], [0, 1], {"nan": "zero"}, "`nan` must be"),
    ],
)
def test_bad_input_is_named(xs, ys, kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_arrays(xs, ys, **kwargs)


def loaders_with_a_gap(source, at, **kwargs):
    xs = [np.array([1, np.nan if idx == at else 2, 5]) for idx in range(6)]
    if source in ("arrays", "ragged"):
        xs = xs if source == "arrays" else Ragged.from_list(xs)
        return from_arrays(xs, [0] * 6, splits=([0, 1, 2, 3], [4, 5]), **kwargs)
    blocks = (SeqBlock(cache=source == "cached", **kwargs), CategoryBlock)
    return DataBlock(blocks, get_y=lambda x: 0, splitter=IndexSplitter([4, 5])).dataloaders(xs)


@pytest.mark.parametrize("source", ["arrays", "ragged", "block", "cached"])
def test_nan_is_reported_with_its_item_or_filled(source):
    for at in (0, 5):
        with pytest.raises(ValueError, match=rf"NaN at \[1\] in item {at}\."):
            loaders_with_a_gap(source, at)
    for nan, filled in [("linear", 3), ("ffill", 1), ("mean", 3), (-1, -1)]:
        dls = loaders_with_a_gap(source, 5, nan=nan)
        assert dls.valid.one_batch()[0][1].tolist() == [1, filled, 5]
        assert dls.test_dl([np.array([1, np.inf, 5])]).one_batch()[0].tolist() == [[1, filled, 5]]
    assert loaders_with_a_gap(source, 5, nan="keep").valid.one_batch()[0].isnan().sum() == 1


def test_tuples_are_sequences_at_test_time_too():
    xs = [tuple(x) for x in random_arrays(-1)]
    dls = from_arrays(xs, np.arange(30)[:, None] % 3)
    assert dls.test_dl(xs[:2]).one_batch()[0].shape[:2] == (2, 3) and list(dls.vocab) == [0, 1, 2]
    assert dls.test_dl([(np.ones((3, 4)), 2)], with_labels=True).one_batch()[1].tolist() == [2]


def test_fastais_names_for_transforms_work_too():
    dls = from_arrays(random_arrays(0), [0] * 30, before_batch=[PadBatch(dim=0, width=20)], after_item=NoiseInPlace())
    assert dls.one_batch()[0].shape[1:] == (20, 3) and dls.train.after_item.noise_in_place


def test_rows_as_long_as_their_items_need_a_block():
    xs, ys = [np.ones(6)] * 40, np.random.default_rng(0).normal(size=(40, 6))
    with pytest.raises(ValueError, match="y_block"):
        from_arrays(xs, ys)
    kinds = [from_arrays(xs, ys, y_block=block).schema.target for block in (RegressionBlock, SeqTargetBlock)]
    assert kinds == ["regression", "regression at each step"]


def test_a_row_of_a_wide_or_a_nested_table_is_an_item():
    wide = pd.DataFrame([[1, 2, 3.5], [4, 5, np.nan]], columns=["t0", "t1", "t2"])
    dls = from_arrays(wide, ["a", "b"], nan="trim", valid_pct=0)
    assert [x.tolist() for x, _ in dls.train_ds] == [[1, 2, 3.5], [4, 5]]
    assert dls.test_dl(wide).one_batch()[0].tolist() == [[1, 2, 3.5], [4, 5, 0]]
    nested = pd.DataFrame({"u": [pd.Series([1.0, 2]), pd.Series([3.0])], "v": [np.array([5.0, 6]), np.array([7.0])]})
    dls = from_arrays(nested, ["a", "b"], valid_pct=0)
    assert [x.tolist() for x, _ in dls.train_ds] == [[[1, 2], [5, 6]], [[3], [7]]]
    for later in (nested[["v", "u"]], [nested[["v", "u"]].iloc[0]]):
        assert dls.test_dl(later).one_batch()[0][0].tolist() == [[1, 2], [5, 6]]


def test_class_names_and_tokens_of_a_dataset_are_kept():
    import datasets

    features = datasets.Features(
        x=datasets.List(datasets.Value("int32")), y=datasets.List(datasets.ClassLabel(names=["O", "B", "I", "X"]))
    )
    rows = {"x": [[1, 2], [3, None], [4, 5, 6]], "y": [[0, 3], [0, 0], [3, 0, 0]]}
    data = datasets.Dataset.from_dict(rows, features).select([0, 2])
    dls = from_arrays(data["x"], data["y"], valid_pct=0)
    x, y = dls.train.batch_of([1])
    assert (list(dls.vocab), x.dtype, y.tolist()) == (["O", "B", "I", "X"], torch.int64, [[3, 0, 0]])
    long = datasets.Dataset.from_dict({"id": [0, 1], "v": [0.5, 1.5], "y": [1, 0]})
    long = long.cast_column("y", datasets.ClassLabel(names=["pos", "neg"]))
    for per_step in (False, True):
        dls = SeqDataLoaders.from_df(long, id_col="id", y_col="y", per_step=per_step, valid_pct=0)
        assert list(dls.vocab) == ["pos", "neg"]
