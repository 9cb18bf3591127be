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
    defaults |= {} if "splits" in kwargs else {"group_col": ["patient", "visit"]}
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


@pytest.mark.parametrize(
    "freq, zone",
    [(freq, None) for freq in ("2D", "W-WED", "2W", "SMS", "ME", "2ME", "BMS", "2MS", "QS", "QE-NOV", "YE", "C")]
    + [("D", "Europe/Berlin"), ("B", "Asia/Tokyo"), ("MS", "America/New_York")],
)
def test_a_calendar_grid_is_the_one_that_pandas_makes(freq, zone):
    rng = np.random.default_rng(0)
    hours = [pd.date_range(start, periods=9000, freq="h", tz=zone) for start in ("2023-02-07", "2023-03-15")]
    series = [pd.Series(rng.normal(size=300), t[np.sort(rng.choice(9000, 300, replace=False))]) for t in hours]
    df = pd.concat(pd.DataFrame({"id": at, "t": one.index, "v": one.values, "y": "a"}) for at, one in enumerate(series))
    for table in [df, df.assign(t=df.t.astype(str))][: 1 + bool(zone)]:
        for (x, _), item in zip(load(table, freq=freq, nan="keep").train_ds, series, strict=True):
            wanted = item.resample(freq).mean()
            np.testing.assert_allclose(x[0], wanted[wanted.first_valid_index() : wanted.last_valid_index()], atol=1e-6)


@pytest.mark.parametrize("freq", ["bh", pd.DateOffset(months=1), pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue")])
def test_any_offset_makes_a_grid(freq):
    t = pd.date_range("2024-01-15 09:00", periods=20, freq=freq).delete([7, 8])
    assert one(t, np.delete(np.arange(20), [7, 8]), freq=freq, nan="linear")[0].tolist() == [list(range(20))]


def test_a_later_table_is_read_in_the_training_time_zone():
    df = pd.DataFrame({"id": 1, "t": pd.date_range("2024-03-30", periods=71, freq="h", tz="Europe/Berlin"), "y": "a"})
    dls = load(df := df.assign(v=df.t.dt.day), freq="D")
    assert dls.test_dl(df.assign(t=df.t.dt.tz_convert("UTC"))).one_batch()[0].tolist() == [[[30, 31, 1]]]


@pytest.mark.parametrize("kwargs", [{"freq": 1}, {"time_delta": True}])
def test_later_times_must_be_of_the_training_kind(kwargs):
    dated = pd.DataFrame({"id": 1, "t": pd.date_range("2024-01-01", periods=32, freq="s"), "v": 0.5, "y": "a"})
    numbered = dated.assign(t=np.arange(32))
    for trained, asked, kind in ((dated, numbered, "dates"), (numbered, dated, "numbers")):
        assert (dls := load(trained, **kwargs)).schema.times == kind
        with pytest.raises(ValueError, match=f"`time_col` held {kind}"):
            dls.test_dl(asked)


def test_hours_and_minutes_as_text_are_not_guessed():
    t = [f"{hour:02}:00" for hour in range(48)]
    with pytest.raises(ValueError, match="'00:00'"):
        one(t, 1.0, freq="1h")
    assert one(t, 1.0)[0].shape == one([f"{text}:00" for text in t], 1.0, freq="1h")[0].shape == (1, 48)


DAY = pd.date_range("2024-01-01", periods=24, freq="h")


@pytest.mark.parametrize(
    "t, freq, n",
    [
        (DAY[[0, 1, 3, 4, 7, 8, 9, 13, 15, 18, 19, 23]], "h", 24),
        (DAY.delete(range(6, 18)), "h", 24),
        (np.delete(np.arange(40) / 2, [7, 8]), 0.5, 40),
        (pd.date_range("2020-01-01", periods=30, freq="ME").delete(7), "MS", 30),
        (pd.bdate_range("2024-01-01", periods=60).delete(range(10, 30)), "B", 60),
    ],
)
def test_a_grid_with_holes_is_refused_and_each_way_out_works(t, freq, n):
    with pytest.raises(ValueError, match=f"item 1 .*`freq={freq!r}`.*`time_delta=True`.*`freq=False`"):
        one(t, 1.0)
    shapes = [one(t, 1.0, **way)[0].shape for way in ({"freq": freq}, {"time_delta": True}, {"freq": False})]
    assert shapes == [(1, n), (2, len(t)), (1, len(t))]


def test_business_days_months_and_irregular_events_need_no_argument():
    rng = np.random.default_rng(0)
    events = [rng.exponential(size=50).cumsum(), rng.integers(1, 8, 50).cumsum(), rng.uniform(0.5, 2, 50).cumsum()]
    dates = [pd.date_range("2024-01-01", periods=50, freq=freq, tz="Europe/London") for freq in ("B", "MS", "D")]
    for t in [*events, *dates, pd.bdate_range("2024-01-01", periods=52).delete([9, 30])]:
        assert one(t, 1.0)[0].shape == (1, 50)


def test_holes_in_a_later_table_are_refused_too():
    df = pd.DataFrame({"id": 1, "t": DAY, "v": 1.0, "y": "a"})
    with pytest.raises(ValueError, match="train with `freq='h'`"):
        load(df).test_dl(df.drop(index=5))


@pytest.mark.parametrize("row, shift", [(17, "-365D"), (40, "1D")])
def test_a_stray_date_is_named(row, shift):
    t = pd.Series(pd.date_range("2024-01-01", periods=60, freq="s"))
    t[row] += pd.Timedelta(shift)
    with pytest.raises(ValueError, match=f"row {row} is at"):
        one(t, 1.0, freq="1s")


def test_the_limit_on_added_steps_counts_channels():
    df = pd.DataFrame(np.ones((3, 100))).assign(id=1, t=[0, 10**6, 2 * 10**6], y="a")
    with pytest.raises(ValueError, match="100 channel.*`freq`"):
        load(df, freq=1)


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
        ({"static_cols": "ward"}, ValueError, "'ward'.*cat_cols"),
        ({"group_col": "ward"}, ValueError, "'ward'.*group_col"),
        ({"static_cols": "agee"}, KeyError, "Did you mean 'age'"),
        ({"cat_cols": "y"}, ValueError, "'y' is the target"),
        ({"value_cols": None}, TypeError, "'site' is not numeric.*cat_cols"),
        ({"group_col": "patient", "splits": ([0], [1])}, ValueError, "group 'p0' in both"),
        ({"group_col": None}, ValueError, "group_col='patient'"),
        ({"value_cols": ["pulse", "Y"]}, ValueError, "'Y' is the target.*horizon"),
        ({"group_cols": "patient"}, TypeError, "group_col`"),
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
    assert not dls.test_dl(df[-6:].assign(ward="cellar")).one_batch()[0][0].movedim(dim, -1)[1:].any()


def test_resizing_makes_no_other_category():
    xs = [np.array([[1.0, 3, 1, 3]]), np.array([[2.0, 2]])]
    dls = SeqDataLoaders.from_arrays(xs, ["a", "b"], cat_channels=[0], pad=Interpolate(9), valid_pct=0)
    x = dls.train.batch_of([0])[0][0]
    assert not x[1].any() and torch.allclose(x.sum(0), torch.ones(9))


def test_a_decoded_item_has_its_channel_names_and_times():
    dls = load(pd.DataFrame({"id": 1, "t": DAY, "pulse": 60.0, "temperature": 37.0, "y": "a"}), window=6, hop=12)
    x, _ = dls.train.show_batch(show=False)[2][0]
    assert x.channels == ["pulse", "temperature"] and any(np.array_equal(x.times, DAY[at : at + 6]) for at in (0, 12))


@pytest.mark.parametrize("form", ["%H:%M", "%H:%M:%S"])
def test_times_of_day_are_not_sorted_across_midnight(form):
    night = pd.date_range("2024-01-01 22:00", periods=5, freq="h")
    with pytest.raises(ValueError, match="at position 2.*midnight"):
        one(night.strftime(form), range(5))
    assert one(night.strftime(form)[:1:-1], [2.0, 1, 0])[0].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("t, form, freq", [([20240131, 20240201], "%Y%m%d", "D"), ([202312, 202401], "%Y%m", "MS")])
def test_dates_as_digits_are_no_numbers_of_steps(t, form, freq):
    with pytest.raises(ValueError, match=f"format='{form}'"):
        one(t, [1.0, 2], freq=1)
    dates = pd.to_datetime(pd.Index(t).astype(str), format=form)
    assert one(dates, [1.0, 2], freq=freq)[0].tolist() == one(t, [1.0, 2])[0].tolist()


def test_a_second_time_column_is_not_ignored():
    with pytest.raises(ValueError, match="`time_col` one column"):
        load_stays(time_col=["visit", "t"])
