"""Arrow columns and tables give what the same data gives in lists, without a copy."""

import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.learner import load_learner

from fastai_varlen.all import ArrowRows, DictBlock, SeqDataLoaders, seq_learner
from fastai_varlen.items.arrow import ArrowSequences

RNG = np.random.default_rng(0)
LENS = RNG.integers(1, 30, 24)
XS = [RNG.normal(size=(3, n)).astype(np.float32) for n in LENS]
YS = ["ab"[n % 2] for n in LENS]
F32 = pa.float32()


def batches(xs, ys, **kwargs):
    dls = SeqDataLoaders.from_arrays(xs, ys, bs=4, seed=0, **kwargs)
    return [(x.dtype, x.tolist(), y.tolist()) for dl in dls.loaders for x, y in dl]


def in_odd_chunks(rows, kind):
    whole = pa.array([rows[-1], *rows], kind)
    return pa.chunked_array([whole[1:6], whole[6:6], whole[6:]])


@pytest.mark.parametrize(
    "layout, kind, dim",
    [
        (lambda x: x[0], pa.list_(F32), -1),
        (lambda x: x[0].astype(np.float64), pa.large_list(pa.float64()), -1),
        (lambda x: (x[0] * 9).astype(np.int16), pa.list_(pa.int16()), -1),
        (lambda x: x[0] > 0, pa.list_(pa.bool_()), -1),
        (lambda x: x, pa.list_(pa.large_list(F32)), -1),
        (lambda x: x, pa.list_(pa.list_(F32), 3), -1),
        (lambda x: x.T, pa.list_(pa.list_(F32, 3)), 0),
        (lambda x: x.T, pa.list_(pa.list_(F32)), 0),
    ],
)
def test_every_layout_gives_the_batches_of_a_list(layout, kind, dim):
    xs = list(map(layout, XS))
    column = in_odd_chunks([x.tolist() for x in xs], kind)
    assert batches(column, pa.array(YS)) == batches(xs, YS, dim=dim)


def test_polars_and_datasets_give_the_same():
    table = pa.table({"x": in_odd_chunks([x.tolist() for x in XS], pa.list_(pa.list_(F32))), "y": YS})
    frame, ds, expected = pl.from_arrow(table, rechunk=False), datasets.Dataset(table), batches(XS, YS)
    for source in (table, frame, ds, ds.with_format("torch")):
        assert batches(source["x"], source["y"]) == batches(source, "y") == expected
    picked = [5, 3, 20, 7, 7, 1, 0, 11]
    assert batches(ds.select(picked), "y") == batches([XS[at] for at in picked], [YS[at] for at in picked])
    doubled = ds.with_transform(lambda rows: rows | {"x": [2 * np.float32(x) for x in rows["x"]]})
    assert batches(doubled["x"], ds["y"]) == batches([2 * x for x in XS], YS)


def test_a_class_label_keeps_its_names_and_step_targets_their_gaps():
    features = datasets.Features(x=datasets.List(datasets.Value("float32")), y=datasets.ClassLabel(names=["z", "a"]))
    ds = datasets.Dataset.from_dict({"x": [[1.0], [2.0, 3.0]], "y": [1, 0]}, features)
    dls = SeqDataLoaders.from_arrays(ds, "y", splits=([0], [1]))
    assert list(dls.vocab) == ["z", "a"] and dls.valid.one_batch()[1].tolist() == [0]
    for tags in ([[n % 3] * n for n in LENS.tolist()], [[None] + [0, 1][n % 2 :][:1] * (n - 1) for n in LENS]):
        assert batches(XS, pa.array(tags)) == batches(XS, tags)


def test_a_mapped_file_is_neither_copied_nor_pickled(tmp_path):
    datasets.Dataset.from_dict({"x": [np.full(20_000 + n, n, np.float32) for n in range(9)]}).save_to_disk(tmp_path)
    ds = datasets.load_from_disk(tmp_path)
    items = ArrowSequences(ds["x"])
    assert np.shares_memory(items.rows(np.array([4])).arrays[0], ds.data["x"].chunk(0).values.to_numpy())
    pickled = pickle.dumps(items[[7, 2]])
    assert len(pickled) < 10_000 and [x[0] for x in pickle.loads(pickled)] == [7, 2]


@pytest.mark.parametrize(
    "rows, message",
    [
        ([[1.0], [2.0], None], "Row 2 .* is null"),
        ([[1.0], [], [2.0, None]], "Row 2 .* null value"),
        ([[[1.0]], [[1.0]], [None]], "Row 2 .* null for a list"),
        ([[[1], [2]], [[1], [2]], [[1, 2, 3], [4]]], "Row 2 .* different lengths"),
        ([[[1]], [[1, 2]], [[1, 2], [3, 4]]], r"row 2 has \(2, 2\)"),
        ([[1.0], [2.0], [np.nan]], "NaN .* item 2"),
        ([["a"], ["b"], ["c"]], "list of numbers in each row"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    whole = pa.array(rows)
    with pytest.raises((ValueError, TypeError), match=message):
        SeqDataLoaders.from_arrays(pa.chunked_array([whole[:1], whole[1:]]), list("aba"))


def test_nulls_can_be_filled_or_filtered_out_and_rows_can_be_empty():
    ds = datasets.Dataset.from_dict({"x": [[1.0, None, 3.0], None, [], [5.0]]}).select([0, 2, 3])
    dls = SeqDataLoaders.from_arrays(ds, list("aba"), nan="linear", splits=([2], [0, 1]))
    assert dls.valid.batch_of([0, 1])[0].tolist() == [[1, 2, 3], [0, 0, 0]]


def test_a_learner_trains_exports_and_predicts_from_arrow(tmp_path):
    column = pa.array([x.tolist() for x in XS])
    learn = seq_learner(SeqDataLoaders.from_arrays(column, YS, bs=8, path=tmp_path, num_workers=1))
    learn.fit(1)
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    expected = learn.get_preds(dl=learn.dls.test_dl(XS))[0]
    for items in (column, pl.DataFrame({"x": column})):
        assert torch.allclose(loaded.get_preds(dl=loaded.dls.test_dl(items))[0], expected, atol=1e-5)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, datasets.Dataset.from_pandas])
def test_from_df_takes_arrow_tables(convert):
    ids, days = np.repeat(2**53 + np.arange(6), 3), pd.date_range("2024-01-01", periods=18).date[::-1]
    df = pd.DataFrame({"id": ids, "day": days, "v": np.arange(18.0), "y": pd.Categorical(np.repeat(list("ababab"), 3))})
    df = df.astype({"y": str}) if convert == datasets.Dataset.from_pandas else df
    ours, theirs = (
        SeqDataLoaders.from_df(table, id_col="id", time_col="day", y_col="y", bs=2, seed=0)
        for table in (df, convert(df))
    )
    assert theirs.ids.tolist() == ours.ids.tolist() and list(theirs.vocab) == ["a", "b"]
    assert torch.equal(theirs.one_batch()[0], ours.one_batch()[0])
    assert torch.equal(ours.test_dl(convert(df)).one_batch()[0], ours.test_dl(df).one_batch()[0])
    assert ours.test_dl([convert(df[:3])]).one_batch()[0].tolist() == [[[2, 1, 0]]]


def tokenized(n=150):
    lens = np.arange(n) % 17 + 1
    rows = {"input_ids": [[3] * n for n in lens], "mask": [[1] * n for n in lens], "label": (lens % 2).tolist()}
    return datasets.Dataset.from_dict(rows).shuffle(seed=0)


@pytest.mark.parametrize("get_items", [None, ArrowRows])
@pytest.mark.parametrize("cut", [None, 5])
def test_a_dict_block_reads_lengths_without_a_scan_unless_the_getter_changes_them(get_items, cut):
    ds, calls = tokenized(), []

    def get_x(row):
        calls.append(1)
        return {key: row[key][:cut] if cut and len(row[key]) > cut else row[key] for key in ("input_ids", "mask")}

    blocks = (DictBlock(pad_keys={"input_ids": 0, "mask": 0}), CategoryBlock)
    dblock = DataBlock(blocks, get_items=get_items, get_x=get_x, get_y=ItemGetter("label"), splitter=IndexSplitter([0]))
    dls = dblock.dataloaders(ds, bs=8, num_workers=0)
    assert dls.train.lens.tolist() == [len(ids[:cut]) for ids in list(ds["input_ids"])[1:]]
    assert (len(calls) < 60) == (cut is None and get_items is ArrowRows)
    x, y = dls.train.batch_of([0])
    assert x["input_ids"].tolist() == [ds[1]["input_ids"][:cut]] and y.tolist() == [ds[1]["label"]]


def test_arrow_rows_give_nested_lists_their_shape_and_name_a_null():
    rows = ArrowRows(pa.table({"xy": [[[1, 2], [3, 4], [5, 6]], [[1], [2, 3]], [], None]}))
    assert rows[0]["xy"].shape == (3, 2) and rows[1]["xy"] == [[1], [2, 3]] and rows[2]["xy"] == []
    with pytest.raises(ValueError, match="Row 3 has a null in column 'xy'"):
        rows[3]


def test_tokens_stay_integers_once_the_row_with_a_null_is_filtered_out():
    ds = datasets.Dataset.from_dict({"x": [[5, 2**40 + 1], [None, 3], [7]]}).filter(lambda row: None not in row["x"])
    assert [item.tolist() for item in ArrowSequences(ds["x"], gaps=True)] == [[5, 2**40 + 1], [7]]
    assert ArrowSequences(ds["x"]).dtype == ArrowRows(ds)[0]["x"].dtype == np.int64
