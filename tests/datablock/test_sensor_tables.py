"""What `from_df` makes of time, gaps, categories, static values and groups."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

from fastai_varlen.all import IGNORE_INDEX, Interpolate, SeqBlock, SeqDataLoaders

NAN = np.nan


def stays(n=20, rows=6):
    return pd.DataFrame(
        {"patient": f"p{i // 2}", "visit": i % 2, "t": t, "pulse": 60.0 + i + t, "y": "ab"[i // 2 % 2]}
        | {"age": 20 + i // 2, "site": ["Leeds", "York"][i % 2], "ward": ["A", "ICU"][t > 2]}
        for i in range(n)
        for t in range(rows)
    )


def load(df, **kwargs):
    return SeqDataLoaders.from_df(df, **{"id_col": "id", "time_col": "t", "y_col": "y", "valid_pct": 0} | kwargs)


def load_stays(df=None, **kwargs):
    defaults = {"id_col": ["patient", "visit"], "value_cols": "pulse", "valid_pct": 0.2, "seed": 0, "bs": 4}
    return load(stays() if df is None else df, **defaults | kwargs)


def one(t, v, y="a", **kwargs):
    return load(pd.DataFrame({"id": 1, "t": t, "v": v, "y": y}), **kwargs).train_ds[0]


HOURS = pd.Timestamp("2024-03-30", tz="Europe/London") + pd.to_timedelta([23, 24, 27, 28], "h")


@pytest.mark.parametrize(
    "t, freq",
    [
        ([0, 1, 4, 5], 1),
        ([0.1, 0.2, 0.5, 0.6], 0.1),
        ([0, 0.98, 4.03, 4.9], 1),
        (HOURS, "1h"),
        (HOURS, 3600),
        (HOURS.astype(str), pd.Timedelta(hours=1)),
        (pd.to_timedelta([0, 20, 80, 100], "ms"), "20ms"),
        (["2024-01-31", "2024-02-29", "2024-05-31", "2024-06-30"], "MS"),
        (["2024-03-01", "2024-03-04", "2024-03-07", "2024-03-08"], "B"),
        (["2024-03-01", "2024-03-08", "2024-03-29", "2024-04-05"], "W"),
        (["2024-03-01", "2024-03-02", "2024-03-05", "2024-03-06"], "D"),
    ],
)
def test_a_grid_has_a_step_for_each_missing_row(t, freq):
    assert one(t, [0, 1, 4, 5], freq=freq)[0].tolist() == [[0, 1, 1, 1, 4, 5]]
    assert one(t, [0, 1, 4, 5], freq=freq, nan="linear")[0].tolist() == [[0, 1, 2, 3, 4, 5]]


def test_a_coarser_grid_takes_means_and_the_last_label():
    x, y = one([0, 1, 2, 3, 3, 4, 5, 9], [1, 2, 3, 4, 4, NAN, 7, 9], list("aabbbbab"), freq=3, per_step=True)
    assert x.tolist() == [[2, 5, 5, 9]] and y.tolist() == [1, 0, IGNORE_INDEX, 1]


@pytest.mark.parametrize("y", [[0, 1, 1], [0.5, 1.5, 2.5], [True, False, True]])
def test_an_added_step_has_no_target(y):
    target = one([0, 1, 3], [1, 2, 3], y, freq=1, per_step=True)[1]
    assert target[[0, 1, 3]].tolist() == y and (target[2].isnan() or target[2] == IGNORE_INDEX)


def test_no_gap_on_a_grid_is_filled_from_a_later_step():
    dls = load(pd.DataFrame({"id": 1, "t": [0, 1, 2], "v": [1, 2, 3], "y": list("aab")}), freq=1, per_step=True)
    (x,) = dls.test_dl(pd.DataFrame({"id": 2, "t": [0, 1, 3], "v": [NAN, 50, 90]})).one_batch()
    assert x.tolist() == [[[2, 50, 50, 90]]]


def test_time_deltas_and_flags_are_channels():
    x, _ = one([0, 1, 4], [5, NAN, 7], time_delta=True, missing_flags=True)
    assert x.tolist() == [[5, 5, 7], [0, 1, 3], [0, 1, 0]]
    x, _ = one([0, 1, 4], [5, 6, 7], time_delta=True, missing_flags=True, freq=1, dim=0)
    assert x.T.tolist() == [[5, 6, 6, 6, 7], [0, 1, 1, 2, 3], [0, 0, 1, 1, 0]]


def test_missing_rows_are_reported_only_on_an_evident_grid():
    t = np.delete(pd.date_range("2024-01-01", periods=40, freq="15min"), [9, 10, 30])
    with pytest.warns(UserWarning, match='3 row.* item 1 after 2024-01-01 02:00:00.*freq="15min"'):
        one(t, 1.0)
    assert one(t, 1.0, freq=False)[0].shape == (1, 37)
    assert one(np.random.default_rng(0).exponential(size=50).cumsum(), 1.0)[0].shape == (1, 50)


@pytest.mark.parametrize(
    "t, kwargs, message",
    [
        ([0, 1, 2], {"freq": "1h"}, "plain numbers"),
        ([0, 1, 2], {"freq": 0}, "above 0"),
        (HOURS[:3], {"freq": "often"}, "no length of time"),
        ([0, 1, 1e12], {"freq": 1}, "3 rows of item 1 into 1,000,000,000,001 steps"),
        ([0, 1, 2], {"freq": 1, "time_col": None}, "Pass `time_col=`"),
        ([0, 1, 2], {"window": "2s"}, "Pass `freq=`"),
    ],
)
def test_an_unusable_grid_is_refused(t, kwargs, message):
    with pytest.raises(ValueError, match=message):
        one(t, 1.0, **kwargs)


@pytest.mark.parametrize("nan", ["linear", "ffill", "carry", "mean"])
def test_a_channel_that_an_item_lacks_gets_the_training_mean(nan):
    df = pd.DataFrame({"id": [0, 0, 1, 1, 2, 2], "t": [0, 1] * 3, "a": 1.0, "b": [2, 4, NAN, NAN, 90, 90], "y": "a"})
    dls = load(df, nan=nan, splits=([0, 1], [2]))
    assert dls.train_ds[1][0][1].tolist() == [3, 3]
    assert dls.test_dl(df[2:4]).one_batch()[0][0, 1].tolist() == [3, 3]
    with pytest.raises(ValueError, match="Column 'b' has no values"):
        load(df.assign(b=NAN), nan=nan)


def test_a_block_fills_a_lacking_channel_too():
    from fastai.data.block import DataBlock
    from fastai.data.transforms import IndexSplitter

    xs = [np.array([[1.0, 1], [NAN, NAN]]), np.array([[1.0, 1], [2, 4]]), np.array([[1.0], [90]])]
    dsets = DataBlock((SeqBlock(nan="linear"),), splitter=IndexSplitter([2])).datasets(xs)
    assert dsets[0][0][1].tolist() == [3, 3]


def test_nan_tails_are_padding_on_request():
    xs, ys = np.ones((3, 2, 5)), np.array([[0, 1, 0, 1, 0]] * 3)
    xs[1, :, 2:] = NAN
    with pytest.raises(ValueError, match='item 1.*pass `nan="trim"`'):
        SeqDataLoaders.from_arrays(xs, list("aba"), valid_pct=0)
    dls = SeqDataLoaders.from_arrays(xs, ys, nan="trim", valid_pct=0)
    assert [(x.shape[1], len(y)) for x, y in dls.train_ds] == [(5, 5), (2, 2), (5, 5)]
    assert dls.test_dl(xs[1:2]).one_batch()[0].shape == (1, 2, 2)
    assert dls.test_dl([(xs[1], ys[1])], with_labels=True).one_batch()[1].tolist() == [[0, 1]]
    xs[2, 0, 4] = NAN
    with pytest.raises(ValueError, match="item 2.*only NaN at the end, in every channel"):
        SeqDataLoaders.from_arrays(xs, list("aba"), nan="trim", valid_pct=0)


def test_several_columns_name_an_item_and_groups_stay_together():
    dls = load_stays(group_col="patient", stratify=True)
    train, valid = ({patient for patient, _ in dls.ids[split]} for split in dls.splits)
    assert dls.ids[3] == ("p1", 1) and not train & valid
    assert sorted(int(y) for _, y in dls.valid_ds) == [0, 0, 1, 1]
    assert dls.test_dl(stays(4)).ids.tolist() == dls.ids[:4].tolist()


@pytest.mark.parametrize(
    "ys, is_rare",
    [
        (["rare"] * 10 + ["usual"] * 90, lambda y: y == 0),
        (np.arange(100) ** 3 / 7, lambda y: y > 79.5**3 / 7),
        ([{"rare", "usual"}] * 10 + [{"usual"}] * 90, lambda y: y[0] == 1),
        ([list("aab")] * 10 + [list("aaa")] * 90, lambda y: y[2] == 1),
    ],
)
def test_stratified_sets_have_equal_shares(ys, is_rare):
    for seed in range(3):
        dls = SeqDataLoaders.from_arrays([np.ones(3)] * 100, ys, stratify=True, seed=seed)
        train, valid = (sum(bool(is_rare(y)) for _, y in ds) for ds in (dls.train_ds, dls.valid_ds))
        assert (train, len(dls.valid_ds)) == (4 * valid, 20)


def test_static_values_are_a_second_input():
    dls = load_stays(static_cols=["age", "site", "visit"], cat_cols="visit", splits=(range(16), range(16, 20)))
    assert dls.valid.batch_of([0, 1])[1].tolist() == [[28, 1, 0, 1, 0], [28, 0, 1, 0, 1]]
    later = pd.read_csv(io.StringIO(stays(1).assign(site="Hull", age=None).iloc[:, ::-1].to_csv(index=False)))
    with pytest.warns(UserWarning, match="no 'Hull' in 'site'"):
        assert dls.test_dl(later).one_batch()[1].tolist() == [[23.5, 0.5, 0.5, 1, 0]]


@pytest.mark.parametrize(
    "static",
    [
        np.array([[30, 1.5], [50, 2.5]]),
        torch.tensor([[30, 1.5], [50, 2.5]]),
        [[30, 1.5], (50, 2.5)],
        {"age": [30, 50], "dose": [1.5, 2.5]},
        [{"age": 30, "dose": 1.5}, {"dose": 2.5, "age": 50}],
        pd.DataFrame({"age": [30, 50], "dose": [1.5, 2.5]}, index=[9, 4]).convert_dtypes(),
    ],
)
def test_static_values_come_in_any_form(static):
    xs = [np.ones(3), np.ones(4)]
    dls = SeqDataLoaders.from_arrays(xs, ["a", "b"], static=static, valid_pct=0)
    for dl in (dls.train, dls.test_dl(xs, static=static), dls.test_dl([(xs[0], [30, 1.5]), (xs[1], [50, 2.5])])):
        assert dl.batch_of([0, 1])[1].tolist() == [[30, 1.5], [50, 2.5]]
    with pytest.raises(ValueError, match=r"Give each item as `\(x, static\)`"):
        dls.test_dl(xs)


@pytest.mark.parametrize(
    "kwargs, error, message",
    [
        ({"static_cols": "ward"}, ValueError, r"'ward' changes within item \('p0', 0\): 'A', 'ICU'. .*cat_cols"),
        ({"group_col": "ward"}, ValueError, r"'ward' changes within item \('p0', 0\).*one group"),
        ({"static_cols": "agee"}, KeyError, "Did you mean 'age'"),
        ({"cat_cols": "y"}, ValueError, "'y' is the target"),
        ({"value_cols": None}, TypeError, "'site' is not numeric.*cat_cols"),
        ({"group_col": "patient", "splits": ([0], [1])}, ValueError, "Pass only one"),
        ({"id_col": None}, TypeError, "Pass `window=`"),
    ],
)
def test_a_misused_column_is_named(kwargs, error, message):
    with pytest.raises(error, match=message):
        load_stays(**kwargs)


def test_a_stray_word_among_ages_is_reported():
    with pytest.raises(TypeError, match="'age' is not numeric: row 3 holds 'old'"):
        ages = [*"123", "old", *map(str, range(20, 36))]
        SeqDataLoaders.from_arrays([np.ones(2)] * 20, ["a"] * 20, static={"age": ages}, valid_pct=0)


@pytest.mark.parametrize("dim", [-1, 0])
def test_categories_become_channels_of_the_training_set(dim):
    df = stays()
    df.loc[df.patient.eq("p9") & df.t.eq(0), "ward"] = "roof"
    dls = load_stays(df, cat_cols="ward", splits=(range(18), [18, 19]), dim=dim)
    expected = [[0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]
    for x in (dls.valid.batch_of([0])[0][0], dls.valid_ds[0][0], dls.test_dl(df[-6:]).one_batch()[0][0]):
        assert x.movedim(dim, -1)[1:].tolist() == expected
    with pytest.warns(UserWarning, match="no 'cellar' in 'ward'"):
        assert not dls.test_dl(df[-6:].assign(ward="cellar")).one_batch()[0][0].movedim(dim, -1)[1:].any()


def test_resizing_makes_no_other_category():
    xs = [np.array([[1.0, 3, 1, 3]]), np.array([[2.0, 2]])]
    dls = SeqDataLoaders.from_arrays(xs, ["a", "b"], cat_channels=[0], pad=Interpolate(9), valid_pct=0)
    x = dls.train.batch_of([0])[0][0]
    assert not x[1].any() and torch.allclose(x.sum(0), torch.ones(9))


def test_show_batch_shows_static_values_and_categories():
    import matplotlib.pyplot as plt

    load_stays(static_cols=["age", "site"], cat_cols="ward", splits=(range(1, 20), [0])).valid.show_batch()
    (ax,) = plt.gcf().axes
    assert (ax.get_title(), ax.get_xlabel(), len(ax.lines)) == ("a", "age 20, site Leeds", 1)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["ward: A", "ward: ICU"]
