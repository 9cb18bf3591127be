"""Later items mean what the training items meant."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import TfmdDL
from fastai.data.transforms import IndexSplitter, RandomSplitter
from fastai.learner import load_learner

from fastai_varlen.all import (
    BucketDL,
    DictBlock,
    GroupSplitter,
    PadBatch,
    Ragged,
    SeqBlock,
    SeqDataLoaders,
    SeqNormalize,
    seq_learner,
)
from tests.toys import quiet

RNG = np.random.default_rng(0)
FRAMES = [pd.DataFrame({"a": RNG.integers(90, 110, n), "b": RNG.integers(0, 9, n)}, dtype=float) for n in range(10, 22)]
LABELS, SMALL = ["x", "y"] * 6, {"channels": (4,)}


def label(frame):
    return "xy"[len(frame) % 2]


def by_arrays(frames, dim=-1, nan="raise", **kwargs):
    return SeqDataLoaders.from_arrays(
        frames, list(map(label, frames)), dim=dim, nan=nan, splits=split(frames), **kwargs
    )


def by_table(frames, dim=-1, nan="raise", **kwargs):
    df = pd.concat(one.assign(id=idx, t=one.index, y=label(one)) for idx, one in enumerate(frames))
    columns = {"id_col": "id", "time_col": "t", "y_col": "y"}
    return SeqDataLoaders.from_df(df, **columns, dim=dim, nan=nan, splits=split(frames), **kwargs)


def by_block(frames, dim=-1, nan="raise", cache=False, **kwargs):
    blocks = (SeqBlock(dim=dim, nan=nan, cache=cache), CategoryBlock)
    return DataBlock(blocks, get_y=label, splitter=IndexSplitter(split(frames)[1]), **kwargs).dataloaders(frames, bs=4)


def by_cached_block(frames, **kwargs):
    return by_block(frames, cache=True, **kwargs)


def split(frames):
    return range(len(frames) - 2), range(len(frames) - 2, len(frames))


every_way = pytest.mark.parametrize("load", [by_arrays, by_table, by_block, by_cached_block])


def learner(dls):
    return quiet(seq_learner(dls, config=SMALL))


def scores(learn, items):
    return learn.get_preds(dl=learn.dls.test_dl(items))[0]


@pytest.mark.parametrize("load, dim", [(by_arrays, 0), (by_table, -1), (by_block, -1), (by_cached_block, 0)])
def test_column_order_and_dtype_change_no_answer(load, dim):
    learn = learner(load(FRAMES, dim=dim, batch_tfms=SeqNormalize()))
    expected, frame = learn.get_preds()[0], FRAMES[-1]
    array = np.moveaxis(frame.values, 0, dim)
    learn.export()
    for one in (learn, load_learner("export.pkl")):
        forms = [frame[["b", "a"]], frame.astype(int), frame.astype("Int16").rename(columns=str.upper)]
        forms += [pd.DataFrame(frame.values), array.astype("uint8"), torch.tensor(array).half()]
        for item in forms:
            torch.testing.assert_close(one.predict(item)[2], expected[1])
        torch.testing.assert_close(scores(one, [x[["b", "a"]].astype(int) for x in FRAMES[-2:]]), expected)
        store = Ragged.from_list([np.moveaxis(x.values, 0, dim) for x in FRAMES[-2:]], dim, dtype="int16")
        torch.testing.assert_close(scores(one, store), expected)
    assert not torch.allclose(learn.predict(np.flip(array, dim + 1).copy())[2], expected[1])


@every_way
def test_training_items_are_matched_by_name_too(load):
    mixed = [one[["b", "a"]] if idx % 2 else one for idx, one in enumerate(FRAMES)]
    dls = load(mixed)
    assert dls.schema.channels == ("a", "b") and all(x[0].min() >= 90 for x, _ in [*dls.train_ds, *dls.valid_ds])


@every_way
def test_a_missing_column_and_a_turned_item_are_refused(load):
    learn = learner(load(FRAMES))
    with pytest.raises(KeyError, match="'b'"):
        learn.predict(FRAMES[0].rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match=r"\(2, time\).*Transpose it"):
        learn.predict(FRAMES[0].values)


@pytest.mark.parametrize("load", [by_arrays, by_block])
def test_an_extra_column_is_left_out_and_names_of_each_items_own_are_positions(load):
    learn = learner(load(FRAMES))
    torch.testing.assert_close(learn.predict(FRAMES[0].assign(note="x"))[2], learn.predict(FRAMES[0])[2])
    assert load([one.add_suffix(str(idx)) for idx, one in enumerate(FRAMES)]).schema.channels is None


def test_tokens_and_one_channel_come_in_any_form():
    learn = learner(SeqDataLoaders.from_arrays([np.arange(n) % 5 for n in range(3, 15)], LABELS))
    expected = learn.predict([1, 4, 2])[2]
    for item in ([1.0, 4.0, 2.0], [[1, 4, 2]], pd.DataFrame({"id": [1, 4, 2]}), np.array([1, 4, 2], "uint8")):
        torch.testing.assert_close(learn.predict(item)[2], expected)
    with pytest.raises(ValueError, match="integer"):
        learn.predict([1.5, 4])


def test_one_integer_item_does_not_decide_the_dtype():
    dls = by_block([FRAMES[0].values.T.astype(int), *(one.values.T for one in FRAMES[1:])])
    assert dls.train_ds[0][0].dtype == torch.float32


def test_the_entries_of_a_dict_keep_their_dtype():
    items = [{"ids": [1] * n, "more": {"xy": [0.5] * n}} for n in range(1, 7)]
    block = DictBlock(pad_keys={"ids": 0, ("more", "xy"): 0})
    dls = DataBlock((block, CategoryBlock), get_y=len).dataloaders(items, bs=2)
    (x,) = dls.test_dl([{"ids": [1], "more": {"xy": [2]}}]).one_batch()
    assert (x["ids"].dtype, x["more"]["xy"].dtype) == (torch.int64, torch.float32)


def test_step_targets_in_tables_are_matched_by_name():
    ys = [one[["b", "a"]] if idx % 2 else one for idx, one in enumerate(FRAMES)]
    assert all(y[:, 0].min() >= 90 for _, y in SeqDataLoaders.from_arrays(FRAMES, ys).train_ds)


def test_a_list_of_tables_is_sorted_by_time_and_keeps_its_ids_and_labels():
    dls = by_table(FRAMES)
    tables = [one.assign(id=name, t=one.index, y=label(one)).iloc[::-1, ::-1] for name, one in zip("pq", FRAMES[-2:])]
    dl = dls.test_dl(tables, with_labels=True)
    assert dl.ids.tolist() == ["p", "q"] and all(map(torch.equal, dl.one_batch(), dls.valid.one_batch()))
    pairs = dls.test_dl([(one.drop(columns="y"), "y") for one in tables], with_labels=True).one_batch()
    assert torch.equal(pairs[0], dls.valid.one_batch()[0]) and pairs[1].tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"Pass `\[df\]`"):
        by_arrays(FRAMES).test_dl(FRAMES[0])


def test_the_time_column_never_stands_in_for_a_channel():
    dls = by_table([one.rename(columns={"a": "T"}) for one in FRAMES])
    with pytest.raises(KeyError, match="no column of values called 'T'"):
        dls.test_dl(pd.DataFrame({"id": 0, "t": [1, 2], "b": 0}))


@every_way
@pytest.mark.parametrize(
    "index", [pd.Index([0, 1, 10], name="day"), pd.to_datetime([0, 1, 10], unit="D"), pd.to_timedelta([0, 1, 10], "s")]
)
def test_a_line_across_a_gap_follows_the_times(load, index):
    frame = pd.DataFrame({"a": [0, np.nan, 10]}, index)
    dls = load([frame] * 4, nan="linear")
    later = frame.assign(t=index) if load is by_table else frame
    assert dls.train_ds[0][0].tolist() == dls.test_dl([later]).one_batch()[0][0].tolist() == [[0, 1, 10]]


def test_row_labels_are_no_times():
    dls = by_arrays([pd.DataFrame({"a": [0, np.nan, 10]}, [0, 1, 10])] * 4, nan="linear")
    assert dls.train_ds[0][0].tolist() == [[0, 5, 10]]


def visits():
    return pd.DataFrame({"visit": np.arange(120) // 2, "patient": np.arange(120) // 8, "x": 0.5, "y": "a"})


def test_a_splitters_column_keeps_patients_apart_and_is_no_channel():
    def load(df, seed=0):
        return SeqDataLoaders.from_df(df, id_col="visit", y_col="y", splitter=GroupSplitter("Patient"), seed=seed)

    train, valid = (set(load(visits()).ids[split] // 4) for split in load(visits()).splits)
    assert (len(train), len(valid), train & valid) == (12, 3, set()) and load(visits()).schema.channels == ("x",)
    assert load(visits()).splits[1].tolist() != load(visits(), seed=1).splits[1].tolist()
    with pytest.raises(ValueError, match="'patient'.*splitter"):
        load(visits().assign(patient=range(120)))


def test_arrays_take_a_splitter():
    dls = SeqDataLoaders.from_arrays(FRAMES, LABELS, splitter=GroupSplitter(lambda x: len(x) // 2, test_pct=0.2))
    assert len(dls.loaders) == 3 and sum(len(set(split // 2)) for split in dls.splits) == 6
    assert len(SeqDataLoaders.from_arrays(FRAMES, LABELS, splitter=RandomSplitter(0.5)).valid_ds) == 6


@pytest.mark.parametrize("dl_type", [BucketDL, TfmdDL])
def test_normalised_items_with_time_first_are_decoded_on_their_own_axis(dl_type):
    samples = [(torch.tensor(one.values[:2]).float(), 0) for one in FRAMES]  # as many steps as channels
    dl = dl_type(samples, bs=12, before_batch=PadBatch(dim=0), after_batch=SeqNormalize())
    x, y = dl.one_batch()
    assert torch.tensor(x.tolist()).mean((0, 1)).abs().max() < 1e-5
    decoded, _ = dl.decode((torch.tensor(x.tolist()), y))
    torch.testing.assert_close(torch.tensor(decoded.tolist()), torch.stack([x for x, _ in samples]))


def test_one_item_may_keep_its_times_in_its_index_and_a_misspelt_time_column_is_refused():
    dls = by_table(FRAMES)
    backwards = FRAMES[-1].assign(id=0, t=FRAMES[-1].index).iloc[::-1]
    dated = backwards.set_axis(pd.to_datetime(backwards.pop("t").values, unit="D"))
    backwards["t"] = backwards.index
    for items in ([backwards.set_index("t")], [backwards.set_index(["id", "t"])], [dated], pd.Series([backwards])):
        assert dls.test_dl(items).one_batch()[0][0].tolist() == FRAMES[-1].values.T.tolist()
    with pytest.raises(KeyError, match="time_col='t'"):
        dls.test_dl([backwards.rename(columns={"t": "time"})])


@every_way
def test_a_meter_far_from_zero_keeps_its_small_steps(load):
    frames = [
        pd.DataFrame({"meter": 5e7 + n + np.arange(n) / 100, "load": np.sin(np.arange(n))}) for n in range(10, 22)
    ]
    dls = load(frames)
    learner(dls).export()
    batches = dls.valid.batch_of([1]), load_learner("export.pkl").dls.test_dl(frames[-1:]).one_batch()
    for meter, other in (batch[0].data[0] for batch in batches):
        np.testing.assert_allclose(meter.double() + dls.schema.offsets[0], frames[-1].meter, rtol=0, atol=1e-5)
        np.testing.assert_allclose(other, frames[-1].load, atol=1e-6)


def test_only_channels_that_float32_would_flatten_are_shifted_or_refused():
    usual = [
        pd.DataFrame({"pressure": RNG.normal(1e5, 10, n), "level": n / 7, "count": 2.0**20}) for n in range(10, 22)
    ]
    assert by_arrays(usual).schema.offsets is None
    meters = [pd.DataFrame({"meter": n * 1e8 + np.arange(n) / 100}) for n in range(10, 22)]
    with pytest.raises(ValueError, match="'meter'.*float32"):
        by_arrays(meters)
    assert len(by_arrays([one - one.iloc[0] for one in meters]).train_ds) == 10
    assert len(by_arrays([one.astype("float32") for one in meters]).train_ds) == 10
