"""`SeqDataLoaders.from_df`, on tables as pandas reads them from files."""

from io import StringIO

import pandas as pd
import pytest
import torch
from fastai.learner import load_learner

from fastai_varlen.all import SeqDataLoaders
from tests.toys import told, toy_learner

CSV = "trip,t,speed,height,mode\nb,10,3,30,1\na,1,7,70,2\nb,2,2,20,1\nb,1,1,10,1\nc,5,4,40,2\nc,6,5,50,2\n"
EXPECTED = [([[1, 2, 3], [10, 20, 30]], 0), ([[7], [70]], 1), ([[4, 5], [40, 50]], 1)]


def read(text=CSV, **kwargs):
    return pd.read_csv(StringIO(text), **kwargs)


def from_df(df, **kwargs):
    return SeqDataLoaders.from_df(df, **{"id_col": "trip", "y_col": "mode", "time_col": "t", "valid_pct": 0, **kwargs})


def items(dls):
    return [(x.tolist(), y.tolist()) for x, y in dls.train_ds]


SAME_TABLES = {
    "as it is": read(),
    "all text": read(dtype=str),
    "nullable": read(dtype_backend="numpy_nullable"),
    "categories": read().astype({"trip": "category", "mode": "category"}),
    "blank rows": read(CSV + ",,,,\n"),
    "trailing commas": read(CSV.replace("\n", ",\n")),
    "label given once": read(CSV.replace("20,1", "20,")),
    "spaces around ids": read(CSV.replace("b,2,", "b ,2,")),
    "index levels": read().set_index(["trip", "t"]),
    "repeated index": read().set_axis([0] * 6),
    "ISO dates": read().assign(t=lambda df: [f"2020-01-{day:02}" for day in df.t]),
    "datetimes": read().assign(t=lambda df: pd.to_datetime(df.t, unit="s", utc=True)),
}


@pytest.mark.parametrize("name", SAME_TABLES)
def test_rows_are_grouped_and_sorted(name):
    dls = from_df(SAME_TABLES[name])
    assert items(dls) == EXPECTED and list(dls.ids) == ["b", "a", "c"] and len(dls.vocab) == 2


def test_options():
    assert items(from_df(read(), time_col=None, value_cols="speed"))[0][0] == [[3, 2, 1]]
    assert items(from_df(read(), dim=0))[2][0] == [[4, 40], [5, 50]]
    assert items(from_df(read(CSV.replace("b,2,2", "b,2,").replace("b,10", "b,3")), nan="linear")) == EXPECTED
    assert items(from_df(read().assign(size=0.5), y_col=["mode", "size"]))[1] == ([[7], [70]], [2, 0.5])
    dls = from_df(read().assign(held=lambda df: df.trip == "a"), valid_col="held")
    assert dls.ids[dls.splits[1]].tolist() == ["a"] and items(dls) == [EXPECTED[0], EXPECTED[2]]


def test_a_target_in_every_row():
    dls = from_df(read().assign(mode=lambda df: df.speed.gt(2).map({True: "fast", False: "slow"})), per_step=True)
    assert [y for _, y in items(dls)] == [[1, 1, 0], [0], [0, 0]]


def test_an_export_reads_new_tables():
    toy_learner(from_df(read())).export()
    learn, new = load_learner("export.pkl"), read().drop(columns="mode").iloc[::-1, ::-1]
    dl = learn.dls.test_dl(new)
    assert dict(zip(dl.ids, told(learn, dl=dl))) == {"c": 50, "b": 30, "a": 70}
    assert learn.get_preds(dl=learn.dls.test_dl(read(), with_labels=True))[1].tolist() == [0, 1, 1]
    x, *_ = learn.predict(new[new.trip == "b"].drop(columns="trip"), with_input=True)
    assert torch.as_tensor(x).tolist() == EXPECTED[0][0]
    with pytest.raises(ValueError, match="one item"):
        learn.predict(new)


@pytest.mark.parametrize(
    "df, message",
    [
        (read().assign(note="calm"), "Column 'note' is not numeric.*`value_cols=`"),
        (read(CSV.replace("7,70", '"7,5",70')), "row 1 holds '7,5'"),
        (read(CSV.replace(",", ";")), "`sep`"),
        (read(CSV.replace("trip", "Trips ")), "Did you mean 'Trips '"),
        (read(read().to_csv()), "saved index"),
        (read().reset_index(), "saved index"),
        (read().assign(__index_level_0__=lambda df: df.index), "saved index"),
        (read(CSV.replace("a,1,7", "a,1,")), "'speed' is nan in row 1, of item 'a'"),
        (read(CSV.replace("a,1,7", ",1,7")), "'trip' is empty in row 1"),
        (read(CSV.replace("b,2,", "B,2,")), "'b' and 'B'"),
        (read(CSV.replace("b,2,", "b,1,")), "two rows at t = 1 in item 'b'"),
        (read(CSV.replace("20,1", "20,2")), "per_step"),
        (read(CSV.replace("70,2", "70,")), "row 1.*y_col"),
        (read().assign(t=lambda df: [f"{day}/02/2020" for day in df.t]), "neither a number nor an ISO date"),
        (read().iloc[:0], "no rows"),
        (read()[["trip", "t", "mode"]], "no column of values"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(df, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        from_df(df)
