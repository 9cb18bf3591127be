"""Forecast windows, and predictions that join back to the user's table."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import Learner, load_learner
from fastai.losses import MSELossFlat
from torch import nn

from fastai_varlen.all import SeqDataLoaders, SeqNormalize, embed_sequences, predict_sequences, seq_learner

SMALL = {"channels": (4,)}


class Naive(nn.Module):
    "Repeats the last step of some channels."

    def __init__(self, horizon, channels=(0,)):
        super().__init__()
        self.horizon, self.channels, self.unused = horizon, list(channels), nn.Parameter(torch.ones(1))

    def forward(self, x, lens):
        return x[torch.arange(len(x)), :, lens - 1][:, self.channels].repeat(1, self.horizon)


def naive_learner(dls, **kwargs):
    model = Naive(dls.schema.horizon, dls.schema.forecast_channels)
    return Learner(dls, model, loss_func=MSELossFlat(), **kwargs)


def sales(lens=(30, 12, 5, 2), freq="MS", **kwargs):
    "Each value is 100 times its shop plus its step."
    return pd.concat(
        pd.DataFrame({"shop": f"s{at}", "day": pd.date_range("2024-01-01", periods=n, freq=freq, **kwargs)}).assign(
            price=0.5, sold=100.0 * at + np.arange(n)
        )
        for at, n in enumerate(lens)
    ).reset_index(drop=True)


def forecasts(df, **kwargs):
    columns = {"id_col": "shop", "time_col": "day", "y_col": "sold"}
    return SeqDataLoaders.from_df(df, **columns | {"window": 8, "horizon": 3, "bs": 4} | kwargs)


def targets(dataset):
    return {value for *_, y in dataset for value in y.tolist()}


def test_series_that_count_their_own_steps_are_each_split_at_their_end():
    dls = forecasts(sales().assign(day=lambda df: df.sold.astype(int) % 100))
    assert dls.schema.channels == ("price", "sold") and dls.schema.forecast_channels == (1,)
    for x, y in [*dls.train_ds, *dls.valid_ds]:
        assert torch.cat([x[1], y]).diff().eq(1).all() and len(y) == 3 and x.shape[1] == min(8, y[0] % 100)
    assert targets(dls.valid_ds) == {*range(24, 30), 109, 110, 111, 202, 203, 204}
    assert targets(dls.train_ds) == {*range(8, 24), 106, 107, 108}
    last = dls.windows.iloc[-1]
    assert last[["shop", "start", "end", "day_end"]].tolist() == ["s2", 0, 2, 1]


@pytest.mark.parametrize("unit, test_pct", [("D", 0), (None, 0.1), ("h", 0.1)])
def test_series_on_one_clock_are_split_at_one_time(unit, test_pct):
    spans = [(1900, 1990), (1960, 1990), (1920, 1950), (1940, 1980), (1988, 1995)]
    df = pd.concat(pd.DataFrame({"shop": at, "day": range(*span)}) for at, span in enumerate(spans))
    df = df.assign(sold=df.day + 0.0, day=pd.to_datetime(df.day, unit=unit, utc=True) if unit else df.day)
    times = [targets(dl.dataset) for dl in forecasts(df, test_pct=test_pct)]
    assert len(times) == 2 + bool(test_pct) and all(max(a) + 1 == min(b) for a, b in zip(times, times[1:]))
    assert df.sold.isin(times[1]).mean() == pytest.approx(0.2, abs=0.03)


def test_groups_and_folds_hold_out_whole_series():
    for kwargs in ({"group_col": "shop"}, {"n_folds": 2}):
        dls = forecasts(sales([12] * 4), **kwargs)
        train, valid = ({value // 100 for value in targets(ds)} for ds in (dls.train_ds, dls.valid_ds))
        assert len(train | valid) == 4 and not train & valid


@pytest.mark.parametrize("nan", ["linear", "mean", "carry"])
def test_a_gap_is_no_target_and_is_not_filled_from_one(nan):
    df = sales([20])
    df.loc[10, "sold"] = np.nan
    dls = forecasts(df, nan=nan, valid_pct=0, window=4, horizon=1)
    assert targets(dls.train_ds) == {*range(4, 20)} - {10}
    assert next(x[1, -1] for x, y in dls.train_ds if y == 11) <= 9


@pytest.mark.parametrize(
    "freq, zone, grid",
    [("MS", None, None), ("B", None, None), ("C", None, "C"), ("D", "Europe/Paris", "D"), ("h", "UTC", "h")],
)
def test_a_forecast_has_the_times_after_each_series(freq, zone, grid):
    longer = sales([92, 15, 5], freq, tz=zone)
    is_future = longer.groupby("shop").cumcount(ascending=False) < 3
    learn = naive_learner(forecasts(df := longer[~is_future], freq=grid))
    found = predict_sequences(learn, df.iloc[::-1])
    assert found.ids.tolist() == ["s2", "s1", "s0"] and found[0].tolist() == [201] * 3
    joined = found.to_frame().merge(longer[is_future], on=["shop", "day"])
    assert len(joined) == 9 and (joined.sold - joined.prediction == joined.ahead).all()


@pytest.mark.parametrize("freq", [None, "MS"])
@pytest.mark.parametrize("written", [lambda day: day.dt.strftime("%Y-%m-%d"), lambda day: day.dt.to_period("M")])
def test_dates_as_text_or_periods_come_back_so(written, freq):
    longer = sales([30, 20]).assign(day=lambda df: written(df.day))
    learn = naive_learner(forecasts(df := longer[longer.sold % 100 < 15], freq=freq))
    joined = predict_sequences(learn, df, agg=None).to_frame().merge(longer)
    assert len(joined) == 2 * 8 * 3 and (joined.sold - joined.prediction == joined.ahead).all()


def test_times_of_another_kind_or_rate_are_not_continued():
    with pytest.raises(ValueError, match="these are closer"):
        predict_sequences(naive_learner(forecasts(sales())), sales([5], "h"))
    learn = naive_learner(forecasts(sales(), freq=False))
    for df in (sales([5], "h"), sales([5]).assign(day=range(5))):
        assert predict_sequences(learn, df).to_frame().step.tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    "freq, write",
    [
        ("BME", lambda days: days),
        ("D", lambda days: days.dt.date),
        ("250ms", lambda days: days.dt.strftime("%Y-%m-%dT%H:%M:%S.%f").str[:-3] + "Z"),
    ],
)
def test_future_times_join_back_as_the_user_writes_them(freq, write):
    df = sales([30], freq).assign(day=lambda df: write(df.day))
    assert len(predict_sequences(naive_learner(forecasts(df[:-3])), df[:-3]).to_frame().merge(df)) == 3


def test_a_forecast_from_normalised_inputs_is_in_the_users_units():
    df = sales().assign(sold=lambda df: df.sold % 100 + 1000)
    learn = seq_learner(forecasts(df, batch_tfms=SeqNormalize()), config=SMALL)
    assert predict_sequences(learn, df)[0].tolist() == pytest.approx([1020] * 3, abs=30)


def test_an_export_forecasts_and_backtests():
    naive_learner(forecasts(df := sales().assign(day=lambda df: 1990 + df.sold.astype(int) % 100))).export()
    learn = load_learner("export.pkl")
    assert learn.predict(df[df.shop == "s0"])[2].tolist() == [29] * 3
    assert learn.get_preds(dl=learn.dls.test_dl(df))[0][:, 0].tolist() == [29, 111, 204, 301]
    joined = predict_sequences(learn, df, agg=None).to_frame().merge(df, on=["shop", "day"])
    assert len(joined) == 63 + 9 and (joined.sold - joined.prediction == joined.ahead).all()


@pytest.mark.parametrize("ys, channels", [(None, [0, 1]), (1, [1]), ([1, 0], [1, 0]), ("xs", [0, 1])])
def test_arrays_forecast_the_channels_that_are_asked_for(ys, channels):
    xs = [np.stack([np.arange(n), -np.arange(n)]) for n in (20, 14)]
    ys = xs if ys == "xs" else ys
    dls = SeqDataLoaders.from_arrays(xs, ys, window=5, horizon=2, bs=4)
    x, y = dls.valid_ds[-1]
    assert x.dtype == torch.float32 and y.tolist() == xs[1][channels, -2:].T.ravel().tolist()
    found = predict_sequences(naive_learner(dls), xs)
    assert found[1].reshape(2, -1).tolist() == [xs[1][channels, -1].tolist()] * 2
    assert found.to_frame().step.tolist() == [20, 21, 14, 15]


def test_a_meter_is_forecast_in_its_own_units():
    df = sales().assign(sold=lambda df: 5e7 + df.sold / 100)
    learn = naive_learner(forecasts(df), metrics=lambda pred, y: (pred / y - 1).abs().max())
    for forecast in (predict_sequences(learn, df)[0], learn.predict(df[:30])[2]):
        assert forecast.tolist() == pytest.approx([5e7 + 0.29] * 3, abs=1e-4)
    for found, wanted in zip(learn.get_preds(), ([0.26] * 3, [0.27, 0.28, 0.29])):
        assert (found[-1] - 5e7).tolist() == pytest.approx(wanted, abs=1e-4)
    assert learn.validate()[1] < 1e-9
    assert embed_sequences(seq_learner(learn.dls, config=SMALL), df).abs().max() < 1e4


def test_a_meter_of_whole_counts_keeps_its_steps():
    dls = SeqDataLoaders.from_arrays([10**9 + np.arange(40)], window=4, horizon=2)
    assert torch.cat(dls.valid_ds[0]).diff().eq(1).all()


def visits():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"Patient": np.repeat([7, 8, 9], 20), "stay": np.tile(np.repeat(["x", "y"], 10), 3)})
    df["at"] = [f"2024-01-{day + 1:02}" for day in range(10)] * 6
    return df.assign(pulse=rng.normal(size=60), ill=np.where(df.stay == "x", "no", "yes"))


def by_visit(df, **kwargs):
    columns = {
        "id_col": ["Patient", "stay"],
        "time_col": "at",
        "y_col": "ill",
        "group_col": "Patient",
        "value_cols": "pulse",
    }
    return seq_learner(SeqDataLoaders.from_df(df, **columns | kwargs, bs=4), config=SMALL)


@pytest.mark.parametrize(
    "kwargs, keys, n",
    [
        ({}, [], 6),
        ({"window": 4}, [], 6),
        ({"per_step": True}, ["at"], 60),
        ({"per_step": True, "window": 4}, ["at"], 60),
        ({"window": 5, "hop": 5, "window_label": "last"}, ["at", "start", "end"], 12),
    ],
)
def test_predictions_join_back_to_the_table(kwargs, keys, n):
    learn = by_visit(df := visits(), **kwargs)
    found = predict_sequences(learn, df.drop(columns="ill").sample(frac=1, random_state=0))
    frame = pickle.loads(pickle.dumps(found)).to_frame()
    assert list(frame) == ["Patient", "stay", *keys, "no", "yes", "prediction"] and len(frame) == n
    assert (frame.prediction == frame[["no", "yes"]].idxmax(axis=1)).all()
    joined = df.merge(frame).query("Patient == 8 and stay == 'y'").drop_duplicates(["stay", *keys])
    alone = predict_sequences(learn, [df[30:40]])[0].reshape(-1, 2)
    np.testing.assert_allclose(joined.yes, alone[:, 1], atol=1e-6)


def test_amounts_label_sets_and_arrays_have_their_columns():
    df = visits().assign(cost=lambda df: df.Patient / 7, days=lambda df: df.Patient * 1.5)
    frame = predict_sequences(by_visit(df, y_col=["cost", "days"]), df).to_frame()
    assert list(frame) == ["Patient", "stay", "prediction_cost", "prediction_days"]
    xs = [np.arange(n) / 9 for n in range(3, 9)]
    learn = seq_learner(SeqDataLoaders.from_arrays(xs, [{"item"}, {"item", "b"}] * 3), config=SMALL)
    frame = predict_sequences(learn, xs).to_frame()
    assert list(frame) == ["item", "b", "item_score", "prediction"] and frame.prediction[2] == list(
        learn.predict(xs[2])[0]
    )


@pytest.mark.parametrize("kwargs", [{}, {"per_step": True}, {"window": 5, "hop": 5}])
def test_embeddings_are_what_the_head_reads_in_the_callers_order(kwargs):
    learn = by_visit(df := visits(), **kwargs)
    features = embed_sequences(learn, df.iloc[::-1])
    scores = predict_sequences(learn, df.iloc[::-1])
    torch.testing.assert_close(features[1], embed_sequences(learn, [df[40:50]])[0])
    assert len(features) == 6 and len(features.unique(dim=0)) == 6 and scores[0].shape[-1] == 2
    if not kwargs:
        torch.testing.assert_close(learn.model.head(features).softmax(1), torch.stack(scores))


def test_a_model_of_ones_own_gives_embeddings_and_stays_as_it_is():
    xs = [np.sin(np.arange(n))[None] for n in (9, 4, 30, 7, 12)]
    model = nn.Sequential(nn.Conv1d(1, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(5, 2))
    learn = seq_learner(SeqDataLoaders.from_arrays(xs, list("ababa")), model)
    alone = torch.cat([model[:4](torch.tensor(x).float()[None]) for x in xs])
    torch.testing.assert_close(embed_sequences(learn, xs), alone)
    assert learn.model is model and learn.predict(xs[0])[2].shape == (2,)


def test_several_label_columns_name_the_classes_of_windows():
    df = visits().assign(fast=lambda df: df.pulse > 1, slow=lambda df: df.pulse < -1)
    dls = by_visit(df, y_col=["fast", "slow"], window=5, hop=5, window_label="any").dls
    first = dls.windows.iloc[0]
    rows = df[(df.Patient == first.Patient) & (df.stay == first.stay)][first.start : first.end]
    assert list(dls.vocab) == ["fast", "slow"] and dls.train_ds[0][1].tolist() == [rows.fast.any(), rows.slow.any()]
