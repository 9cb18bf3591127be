"""One table means the same to the factories for sequences, recordings and interactions."""

import datetime as dt
import unicodedata
from decimal import Decimal
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from fastai.data.transforms import ColSplitter, FuncSplitter

from fastai_varlen.all import (
    AudioDataLoaders,
    GroupSplitter,
    Interactions,
    RankingDataLoaders,
    SeqDataLoaders,
    WindowDataLoaders,
)
from tests.audio.sounds import ramp


def sequences(df, label="label", **kwargs):
    dls = SeqDataLoaders.from_df(df, id_col="file", y_col=label, value_cols="x", **{"valid_pct": 0, **kwargs})
    return list(dls.vocab), set(dls.ids[dls.splits[1]])


def recordings(df, label="label", factory=WindowDataLoaders, **kwargs):
    for name in df.file.dropna():
        ramp(name, 100)
    dls = factory.from_df(df, fn_col="file", label_col=label, **{"valid_pct": 0, **kwargs})
    return list(dls.vocab), {path.name for path in dls.valid.items.path}


def clips(df, label="label", **kwargs):
    return recordings(df, label, AudioDataLoaders, **kwargs)


def interactions(df, label="label", **kwargs):
    settings = {"items": df.file.dropna(), **kwargs} if kwargs else {"valid_pct": 0}
    dls = RankingDataLoaders.from_df(df, user_col=label, item_col="file", **settings)
    return dls.catalog.users.values.tolist(), set(dls.parts[1].to_df().file)


every_factory = pytest.mark.parametrize("load", [sequences, recordings, clips, interactions])


def table(**columns):
    return pd.DataFrame({"file": ["a.wav", "b.wav", "c.wav", "d.wav"], "label": list("xyxy"), "x": 0.5, **columns})


def with_a_blank_row(df):
    lines = df.to_csv(index=False).splitlines()
    return pd.read_csv(StringIO("\n".join([*lines[:2], "," * (df.shape[1] - 1), *lines[2:]])))


@every_factory
@pytest.mark.parametrize("name", ["Label", " label ", "\ufeffLABEL"])
def test_a_column_is_found_whatever_its_case_and_spaces(load, name):
    assert load(table().rename(columns={"label": name}))[0] == ["x", "y"]


@every_factory
def test_an_exact_name_wins_and_an_unclear_one_is_refused(load):
    both = table(Label=list("pqpq"))
    assert (load(both)[0], load(both, "Label")[0], load(both, 3)[0]) == (["x", "y"], ["p", "q"], ["p", "q"])
    for released_type in (KeyError, ValueError):
        with pytest.raises(released_type, match=r"='LABEL'` must name.*\['label', 'Label'\]. Rename"):
            load(both, "LABEL")
        with pytest.raises(released_type, match="='lable'` must name.*Did you mean 'label'"):
            load(table(), "lable")


@pytest.mark.parametrize("factory", [WindowDataLoaders, RankingDataLoaders, SeqDataLoaders])
def test_a_path_is_no_table(factory):
    with pytest.raises(TypeError, match="must be a DataFrame.*read_csv"):
        factory.from_df("table.csv", **({"id_col": "id", "y_col": "y"} if factory is SeqDataLoaders else {}))


@every_factory
@pytest.mark.parametrize("flags", [[False, False, False, True], [0, 0, 0, 1], ["no", "No", " FALSE", "Yes"]])
def test_flags_and_blank_rows(load, flags):
    df = with_a_blank_row(table(held=flags, label=[0, 1, 0, 1]))
    assert str(load(df, valid_col="held")) == str(([0, 1], {"d.wav"}))


@every_factory
def test_folds_are_no_flags(load):
    with pytest.raises(ValueError, match="'fold' holds 2 at position 2.*`fold_col`"):
        load(table(fold=range(4)), valid_col="fold")
    assert load(table(fold=range(4)), fold_col="fold", fold=3)[1] == {"d.wav"}


@every_factory
def test_a_splitter_is_used(load):
    df = with_a_blank_row(table(site=[3, 3, 4, 4]))
    assert load(df, splitter=ColSplitter("site", on=4))[1] == {"c.wav", "d.wav"}
    assert load(df, splitter=GroupSplitter("site", valid_pct=0.5))[1] in ({"a.wav", "b.wav"}, {"c.wav", "d.wav"})
    with pytest.raises(ValueError, match="`splitter` and `valid_col` each say how to split"):
        load(table(held=[0, 0, 0, 1]), splitter=GroupSplitter("file"), valid_col="held")


def test_the_splitter_of_a_folder_gets_its_files():
    for name in ("x/a.wav", "x/b.wav", "y/c.wav"):
        ramp(f"root/{name}", 100)
    dls = WindowDataLoaders.from_folder("root", splitter=FuncSplitter(lambda path: path.stem == "b"))
    assert [path.name for path in dls.valid.items.path] == ["b.wav"]


@pytest.mark.parametrize("load", [sequences, interactions])
def test_ids_that_look_alike_or_have_merged_are_named(load):
    with pytest.raises(ValueError, match="'P1' and 'p1'"):
        load(table(file=["P1", "p1", "P2", "p2"]))
    with pytest.raises(ValueError, match=r"'\\xe9' and 'e\\u0301'"):
        load(table(file=["é", unicodedata.normalize("NFD", "é"), "a", "b"]))
    with pytest.raises(ValueError, match="too large to be exact"):
        load(with_a_blank_row(table(file=[2**53, 2**53 + 1, 1, 2])))
    load(table(file=[2**53, 2**53 + 1, 1, 2]))


def test_groups_that_look_alike_or_have_merged_are_named():
    with pytest.raises(ValueError, match="'site' holds both 'N' and 'n'"):
        GroupSplitter("site")(table(site=list("NnSW")))
    with pytest.raises(ValueError, match="too large to be exact"):
        recordings(with_a_blank_row(table(site=[2**53, 2**53 + 1, 1, 2])), group_col="site")


ORDER = [1, 0, 2]
DAYS = pd.Series(pd.to_datetime(["2024-02-01", "2024-01-05", "2025-01-01"]))
TIMES = {
    "periods": DAYS.dt.to_period("M"),
    "durations": DAYS - DAYS.min(),
    "boxed durations": (DAYS - DAYS.min()).astype(object),
    "saved durations": pd.Series(pd.to_timedelta([10, 9, 100], "D")).map(str),
    "clock times": [dt.time(10), dt.time(9, 59), dt.time(23)],
    "clock text": ["10:00:00", "9:59:00", "23:00:00"],
    "ordered categories": pd.Categorical(["noon", "dawn", "dusk"], ["dawn", "noon", "dusk"], ordered=True),
    "decimals": [Decimal("10"), Decimal("9.5"), Decimal("100")],
    "Arrow dates": lambda: DAYS.dt.date.astype("date32[pyarrow]"),
    "Arrow timestamps": lambda: DAYS.astype("timestamp[us][pyarrow]"),
    "Arrow durations": lambda: (DAYS - DAYS.min()).astype("duration[s][pyarrow]"),
}


@pytest.mark.parametrize("name", TIMES)
def test_times_of_every_type_sort_as_times(name):
    df = pd.DataFrame({"id": 0, "x": ORDER, "t": TIMES[name]() if callable(TIMES[name]) else TIMES[name], "y": "a"})
    dls = SeqDataLoaders.from_df(df, id_col="id", y_col="y", time_col="t", valid_pct=0)
    assert dls.train_ds[0][0].tolist() == [[0, 1, 2]]
    assert Interactions.from_df(df, time_col="t").to_df().x.tolist() == [0, 1, 2]


@pytest.mark.parametrize("arrow", [False, True])
def test_decimals_are_numbers(arrow):
    prices = pd.Series([Decimal("1.50"), Decimal("2.50")])
    prices = prices.astype(pd.ArrowDtype(pytest.importorskip("pyarrow").decimal128(5, 2))) if arrow else prices
    df = pd.DataFrame({"id": [0, 1], "item": [0, 1], "price": prices})
    features = Interactions.from_df(df, item_features=df[["item", "price"]]).catalog.item_features
    assert (features.cat_names, features.conts.tolist()) == ([], [[-1], [1]])
    dls = SeqDataLoaders.from_df(df.assign(y=prices), id_col="id", y_col="y", value_cols="price", valid_pct=0)
    assert [(x.tolist(), y.item()) for x, y in dls.train_ds] == [([[1.5]], 1.5), ([[2.5]], 2.5)]
    dls = SeqDataLoaders.from_arrays([df[["price"]], df[["price"]]], prices, valid_pct=0)
    assert np.allclose(dls.train_ds[1][0], [[1.5, 2.5]]) and dls.train_ds[1][1] == 2.5


@every_factory
def test_spaces_after_the_separator_change_nothing(load):
    assert load(pd.read_csv(StringIO(table().to_csv(index=False).replace(",", ", "))))[0] == ["x", "y"]


def test_a_label_that_changes_only_its_spelling_is_not_taken_for_a_step_label():
    with pytest.raises(ValueError, match="'X'.*'x'.*Make them agree"):
        sequences(table(file="a.wav", label=list("xXxx")))
