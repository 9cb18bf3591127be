"""The same labels, splits and unknown arguments mean the same to every factory, and each error's advice works."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.data.block import CategoryBlock, RegressionBlock
from fastai.data.transforms import IndexSplitter
from fastai.torch_core import set_seed

from fastai_varlen.all import (
    AudioDataLoaders,
    HistoryDataLoaders,
    RankingDataLoaders,
    SeqDataLoaders,
    WindowDataLoaders,
)
from fastai_varlen.datablock.targets import kind_of
from tests.audio.sounds import ramp

N = 40


def items(ys=("cat", "dog"), **columns):
    """A row for each of `N` items, two of which share a patient."""
    ids = np.arange(N)
    return pd.DataFrame({"id": ids, "y": [ys[at % len(ys)] for at in ids], "patient": ids // 2, **columns})


@dataclass
class Made:
    dls: object
    sets: list  # The ids in each


def arrays(df, group_col=None, valid_col=None, **kwargs):
    kwargs |= {} if group_col is None else {"groups": df[group_col]}
    kwargs |= {} if valid_col is None else {"splits": (~df[valid_col], df[valid_col])}
    dls = SeqDataLoaders.from_arrays([np.full(3 + at % 4, at, "f") for at in df.id], df.y, **kwargs)
    return Made(dls, [{int(x[0]) for x, _ in dl.dataset} for dl in dls.loaders])


def tables(df, **kwargs):
    rows = pd.concat([df.assign(x=df.id * 1.0)] * 3, ignore_index=True)
    dls = SeqDataLoaders.from_df(rows, id_col="id", y_col="y", value_cols="x", **kwargs)
    return Made(dls, [{int(x[0, 0]) for x, _ in dl.dataset} for dl in dls.loaders])


def streams(df, **kwargs):
    pairs = [(np.ones(3 + at % 4, "f"), y) for at, y in enumerate(df.y)]
    return Made(SeqDataLoaders.from_stream(pairs, pairs[:4], n_batches=1, **kwargs), [])


def clips(df, factory=AudioDataLoaders, **kwargs):
    names = [f"{at}.wav" for at in df.id]
    for name in () if Path(names[0]).exists() else names:
        ramp(name, 50)
    dls = factory.from_df(df.assign(id=names), **kwargs)
    return Made(dls, [{int(path.stem) for path in dl.items.path} for dl in dls.loaders])


def windows(df, **kwargs):
    return clips(df, WindowDataLoaders, **kwargs)


def ranking(df, **kwargs):
    """An item of the split is one interaction."""
    dls = RankingDataLoaders.from_df(
        df.drop(columns="y").assign(user="al"), item_col="id", items=range(N + 1), **kwargs
    )
    return Made(dls, [set(part.to_df().id) for part in dls.parts])


def history(df, **kwargs):
    """An item of the split is a user."""
    rows = pd.concat([df.assign(film=(df.id + time) % 5, time=time) for time in range(4)], ignore_index=True)
    kwargs = {"test_pct": 0, "group_col": "id"} | kwargs
    dls = HistoryDataLoaders.from_df(rows, user_col="id", time_col="time", **kwargs)
    return Made(dls, [set(part.to_df().id) for part in dls.parts])


WITH_ROWS = [arrays, tables, clips, windows, ranking]
with_labels = pytest.mark.parametrize("make", [arrays, tables, streams, clips, windows])
with_splits = pytest.mark.parametrize("make", [*WITH_ROWS, history])
with_own_splits = pytest.mark.parametrize("make", WITH_ROWS)


def task(made):
    kind = kind_of(made.dls)
    return kind if kind == "regression" else (kind, list(made.dls.vocab))


@with_labels
def test_clear_labels_need_no_argument(make):
    for ys, expected in [
        (["dog", "cat ", " cat"], ("classification", ["cat", "dog"])),
        ([0, 1, 2], ("classification", [0, 1, 2])),
        ([1.0, 2.0, 3.0], ("classification", [1, 2, 3])),
        ([True, False], ("classification", [False, True])),
        ([0.5, 1.25, 3.0], "regression"),
        (np.random.default_rng(0).integers(18, 90, N).tolist(), "regression"),
        ([{"owl", "jay"}, {"owl"}], ("multi-label", ["jay", "owl"])),
    ]:
        assert task(make(items(ys))) == expected


@with_labels
def test_whole_numbers_in_doubt_are_refused_until_a_block_says(make):
    for df in (items([40, 77, 114]), items([40.0, 77.0, 114.0])):
        with pytest.raises(ValueError, match="y_block=CategoryBlock.*y_block=RegressionBlock"):
            make(df)
        assert task(make(df, y_block=CategoryBlock)) == ("classification", [40, 77, 114])
        assert task(make(df, y_block=RegressionBlock)) == "regression"


@with_labels
def test_labels_that_look_alike_are_refused_until_a_vocabulary_lists_them(make):
    df = items(["walk", "Walk", "run"])
    with pytest.raises(ValueError, match="both 'walk' and 'Walk'.*`vocab=`"):
        make(df)
    assert task(make(df, vocab=["walk", "run", "Walk"]))[1] == ["walk", "run", "Walk"]
    assert task(make(df.assign(y=df.y.astype(str).str.normalize("NFKC").str.lower())))[1] == ["run", "walk"]
    with pytest.raises(ValueError, match="'run'.*`vocab=`"):
        make(df, vocab=["walk", "Walk"])


@pytest.mark.parametrize("make", [*WITH_ROWS, streams, history])
def test_an_unknown_argument_is_refused_with_the_nearest_name(make):
    near = {"num_worker": "num_workers"} | ({} if make is streams else {"valid_pc": "valid_pct", "nfolds": "n_folds"})
    near |= {} if make is streams else {"group_cols": "groups" if make is arrays else "group_col"}
    for given, meant in near.items():
        with pytest.raises(TypeError, match=f"`{given}=`.*`{meant}`"):
            make(items(), **{given: 2})


@with_splits
def test_the_default_split_is_the_same_in_every_run_and_a_seed_changes_it(make):
    runs = []
    for seed in (1, 2):
        set_seed(seed)
        runs.append(make(items()).sets)
    assert runs[0] == runs[1] != make(items(), seed=1).sets


@with_splits
def test_shares_give_three_sets_that_keep_groups_whole(make):
    made = make(items(), valid_pct=0.3, test_pct=0.2, group_col="patient")
    assert list(map(len, made.sets)) == [20, 12, 8] and made.dls.test is made.dls[2]
    assert sum(len({at // 2 for at in one}) for one in made.sets) == N // 2
    assert make(items()).dls.test is None


@with_splits
@pytest.mark.parametrize("kwargs", [{}, {"group_col": "patient", "test_pct": 0.2}], ids=["plain", "grouped"])
def test_each_item_is_validated_in_exactly_one_fold(make, kwargs):
    folds = [make(items(), n_folds=4, fold=fold, **kwargs).sets for fold in range(4)]
    tested = folds[0][2] if kwargs else set()
    assert sorted(at for sets in folds for at in sets[1]) == sorted(set(range(N)) - tested)
    for train, valid, *test in folds:
        assert len(valid) == (8 if kwargs else 10) and train == set(range(N)) - valid - tested
        assert not kwargs or (test == [tested] and len({at // 2 for at in valid}) == 4)
    with pytest.raises(ValueError, match="`fold` must be from 0 to 3"):
        make(items(), n_folds=4, fold=4)
    with pytest.raises(ValueError, match="`n_folds=`"):
        make(items(), fold=1)


@with_splits
def test_stratify_gives_each_set_its_share_of_a_rare_label(make):
    df = items(["rare", *["usual"] * 9]).assign(kind=lambda df: df.y)
    for kwargs in ({"valid_pct": 0.25, "seed": 1}, {"valid_pct": 0.25, "seed": 2}, {"n_folds": 4, "fold": 3}):
        valid = make(df, stratify="kind" if make in (ranking, history) else True, **kwargs).sets[1]
        assert (len(valid), sum(at % 10 == 0 for at in valid)) == (10, 1)


@with_own_splits
def test_a_split_of_your_own_is_checked_against_the_groups(make):
    def ways(first):
        held = np.arange(N) >= first
        yield items(held=held), {"valid_col": "held"}
        yield items(), {"splitter": IndexSplitter(np.flatnonzero(held))}
        yield items(), {"splits": (range(first), range(first, N))}

    for df, way in ways(30):
        assert make(df, group_col="patient", **way).sets[1] == set(range(30, N))
    for df, way in ways(31):
        with pytest.raises(ValueError, match="the group 15 in both.*leave out `group_col`"):
            make(df, group_col="patient", **way)
        assert make(df, **way).sets[1] == set(range(31, N))


@with_own_splits
def test_overlapping_sets_and_two_ways_to_split_are_refused(make):
    with pytest.raises(ValueError, match="such as item 30, are in both"):
        make(items(), splits=(range(N), range(30, N)))
    for other in ({"valid_pct": 0.3}, {"n_folds": 3}, {"splitter": IndexSplitter([0])}):
        with pytest.raises(ValueError, match="each say how to split"):
            make(items(), splits=(range(30), range(30, N)), **other)


@with_splits
def test_groups_that_differ_in_spaces_are_one_and_other_lookalikes_are_refused(make):
    df = items(patient=[f"P{at // 2}{' ' * (at % 2)}" for at in range(N)])
    assert sum(len({at // 2 for at in one}) for one in make(df, group_col="patient").sets) == N // 2
    df.loc[0, "patient"] = "p0"
    with pytest.raises(ValueError, match=r"both 'p0' and 'P0'.*pd.factorize"):
        make(df, group_col="patient")
    assert make(df.assign(patient=pd.factorize(df.patient)[0]), group_col="patient").sets[1]


@pytest.mark.parametrize("make", [tables, ranking])
@pytest.mark.parametrize("kwargs", [{}, {"n_folds": 3, "test_pct": 0.2}])
def test_the_default_split_of_a_table_does_not_depend_on_the_order_of_its_rows(make, kwargs):
    assert make(items(), **kwargs).sets == make(items().sample(frac=1, random_state=0), **kwargs).sets


@pytest.mark.parametrize("make", [tables, clips, ranking])
@pytest.mark.parametrize("kwargs", [{"valid_col": "set"}, {"fold_col": "set", "fold": "val"}])
def test_a_column_may_name_the_sets(make, kwargs):
    sets = make(items(set=np.repeat(["train", "val", "Test"], [30, 6, 4])), **kwargs).sets
    assert sets == [set(range(30)), set(range(30, 36)), set(range(36, 40))]


def test_amounts_are_stratified_in_bands():
    valid = tables(items(age=np.arange(N) + 0.5), stratify="age", valid_pct=0.25).sets[1]
    assert np.bincount([at // 8 for at in valid]).tolist() == [2] * 5


@pytest.mark.parametrize("name", ["ys", "groups", "stratify"])
def test_the_keys_of_a_dict_are_not_taken_for_its_values(name):
    with pytest.raises(ValueError, match=f"`{name}` is a dict"):
        SeqDataLoaders.from_arrays([np.ones(3)] * N, **{"ys": items().y, name: items().y.to_dict()})
