"""Recommendations for histories and among candidates, splits at a date, and ids with no training row."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.transforms import IndexSplitter
from fastai.learner import load_learner

from fastai_varlen.all import (
    FullEvalDL,
    HistoryDataLoaders,
    Interactions,
    RankingDataLoaders,
    SampledEvalDL,
    ranking_learner,
    recommend,
)
from tests.collab.test_learner import FEATURES, ByCode, learner, tastes
from tests.toys import quiet

FACTORIES = pytest.mark.parametrize("factory", [RankingDataLoaders, HistoryDataLoaders])


def untrained(factory, df=None, **kwargs):
    dls = factory.from_df(tastes() if df is None else df, time_col="time", seed=0, export_seen=True, **kwargs)
    learn = quiet(ranking_learner(dls, n_factors=8))
    torch.nn.init.normal_(learn.model.items.own.weight)
    return learn


def lists(best):
    return best.groupby(best.columns[0], sort=False).film.agg(list).to_dict()


@FACTORIES
def test_users_can_come_as_a_table_or_in_any_collection(factory):
    learn = untrained(factory)
    expected = recommend(learn, ["u7", "u3"], 2)
    for users in (
        pd.DataFrame({"age": [1, 2], "user": ["u7", "u3"]}),
        pd.DataFrame({"User": ["u7", "u3"]}),
        {"user": ["u7", "u3"]},
        pd.Series(["u7", "u3"], [5, 6]),
        np.array(["u7", "u3"]),
        iter(["u7", "u3"]),
    ):
        pd.testing.assert_frame_equal(recommend(learn, users, 2, unknown="popular"), expected)
    for users in (pd.DataFrame({"name": ["u7"]}), {"name": ["u7"]}):
        with pytest.raises(ValueError, match="must name exactly one of the columns"):
            recommend(learn, users, unknown="popular")
    with pytest.raises(TypeError, match="histories="):
        recommend(learn, [["f1", "f2"], ["f3"]])
    assert recommend(learn, k=1).user.tolist() == sorted(tastes().user.unique())


@FACTORIES
def test_histories_come_back_in_order_without_their_items_and_whatever_their_company(factory):
    learn = untrained(factory, **({"max_len": 2, "val_bs": 2} if factory is HistoryDataLoaders else {"val_bs": 40}))
    histories = [["f3"], [f"f{i}" for i in range(18)], ("f9", "f1", "f12"), np.array(["f3"]), ["f0", "f5"]]
    best = recommend(learn, histories=histories, k=30)
    assert best.user.unique().tolist() == list(range(5))
    for at, history in enumerate(histories):
        alone, rows = recommend(learn, histories=[history], k=30), best[best.user == at]
        assert sorted([*rows.film, *history]) == sorted(tastes().film.unique())
        assert rows.film.tolist() == alone.film.tolist() and np.allclose(rows.score, alone.score, atol=1e-5)
    assert len(recommend(learn, histories=[["f3"]], k=30, exclude=None)) == 20
    assert recommend(learn, histories=[]).empty
    named = {"bo": ["f0", "f5"], "al": ["f3"]}
    for given in (named, pd.Series(named)):
        assert list(lists(recommend(learn, histories=given, k=30)).items()) == [
            ("bo", lists(best)[4]),
            ("al", lists(best)[0]),
        ]


def test_ids_of_another_type_are_found_or_reported():
    pa = pytest.importorskip("pyarrow")
    learn = untrained(
        HistoryDataLoaders,
        tastes().assign(user=lambda df: df.user.str[1:].astype(int), film=lambda df: df.film.str[1:]),
    )
    for users in (pa.array([7, 3]), pa.table({"user": [7, 3]}), list(torch.tensor([7, 3])), [7.0, 3.0]):
        assert recommend(learn, users, 1, unknown="popular").dropna().user.tolist() == [7, 3]
    with pytest.raises(TypeError, match="user '7' is unknown, although user 7 is known"):
        recommend(learn, ["7"], unknown="popular")
    with pytest.raises(TypeError, match="film 3 is unknown, although film '3' is known"):
        recommend(learn, histories=[[3]], unknown="popular")


def test_a_known_users_history_gives_what_the_id_gives():
    learn = untrained(HistoryDataLoaders, max_len=3)
    histories = tastes().groupby("user").film.agg(list)
    pd.testing.assert_frame_equal(recommend(learn, histories=histories), recommend(learn, histories.index))


@pytest.mark.parametrize("kwargs", [{}, FEATURES], ids=["ids", "features"])
def test_a_factorisation_folds_in_a_new_user(kwargs):
    learn = learner(**kwargs)
    learn.fit_one_cycle(8, 0.05)
    learn.export()
    best = recommend(
        load_learner("export.pkl"), histories=[[f"f{i}" for i in range(at, at + 7)] for at in (10, 0)], k=3
    )
    assert list(map(set, lists(best).values())) == [{"f17", "f18", "f19"}, {"f7", "f8", "f9"}]
    with pytest.raises(TypeError, match="cannot take `histories`"):
        recommend(learner(ByCode()), histories=[["f1"]])


@FACTORIES
@pytest.mark.parametrize("who", [{"users": ["u0", "u1"]}, {"histories": [["f0", "f1"], ["f10"]]}])
def test_candidates_give_the_full_ranking_without_the_other_items(factory, who):
    learn = untrained(factory)
    full, some = recommend(learn, k=20, **who), ["f1", "f10", "f8", "f8", "f19"]
    for candidates in (some, set(some), pd.DataFrame({"film": some}), [some, np.array(some)]):
        best, expected = recommend(learn, candidates=candidates, **who), full[full.film.isin(some)]
        assert lists(best) == lists(expected) and np.allclose(best.score, expected.score, atol=1e-5)
    assert list(lists(recommend(learn, candidates=[["f8"], ["f10", "f9"]], **who)).values()) == [["f8"], ["f9"]]
    by_name = dict(zip(full.user.unique()[::-1].tolist(), [["f9"], ["f8"]]))
    for given in (by_name, pd.Series(list(by_name.values()), pd.Index(np.array(list(by_name)), dtype=object))):
        assert lists(recommend(learn, candidates=given, **who)) == by_name
    assert recommend(learn, candidates=[], **who).empty and len(recommend(learn, candidates="f8", **who)) == 2
    with pytest.raises(ValueError, match="or 2 lists"):
        recommend(learn, candidates=[some], **who)


@FACTORIES
def test_unknown_items_are_named_or_passed_over(factory):
    df = pd.concat([tastes(), pd.DataFrame({"user": [f"u{u}" for u in range(0, 40, 2)], "film": "f15", "time": -1})])
    learn = untrained(factory, df)
    with pytest.raises(ValueError, match="film 'new' is unknown.*history 1.*popular"):
        recommend(learn, histories=[["f1"], ["f2", "new"]])
    with pytest.raises(ValueError, match="film 'new' is unknown.*`candidates`"):
        recommend(learn, "u0", candidates=["f1", "new"])
    with pytest.raises(ValueError, match="History 1 is empty"):
        recommend(learn, histories=[["f1"], []])
    best = recommend(learn, histories=[["new"], ["f2", "new"], []], k=1, unknown="popular")
    assert best.film.tolist() == ["f15", learn.predict(["f2"], 1)[0][0], "f15"]
    assert best.score.isna().tolist() == [True, False, True]
    best = recommend(learn, "nobody", candidates=["f3", "new", "f15"], unknown="popular")
    assert best.film.tolist() == ["f15", "f3"]


@pytest.mark.parametrize(
    "histories", [["f1", "f2"], "f1", tastes(), [{"f1", "f2"}]], ids=["flat", "id", "table", "set"]
)
def test_what_is_no_list_of_histories_is_refused(histories):
    with pytest.raises(TypeError, match="list"):
        recommend(untrained(HistoryDataLoaders), histories=histories, unknown="popular")


LATE = pd.DataFrame({"user": ["new", "new", "newer", "u0"], "film": ["f1", "f2", "f3", "sequel"], "time": [5, 6, 6, 5]})
GROWN = pd.concat([tastes(), LATE], ignore_index=True).assign(late=lambda df: df.time >= 5)


def check_cold_ids_are_unknown(learn):
    learn.export()
    for one in (learn, load_learner("export.pkl")):
        with pytest.raises(ValueError, match="user 'new' is unknown"):
            recommend(one, "new")
        with pytest.raises(ValueError, match="film 'sequel' is unknown"):
            recommend(one, histories=[["sequel"]])
        best = recommend(one, ["new", "u1"], 99, unknown="popular")
        assert best.groupby("user").score.count().tolist() == [0, 13] and "sequel" not in set(best.film)
        assert recommend(one, k=1).user.nunique() == 40


@FACTORIES
@pytest.mark.parametrize("how", [{"valid_col": "late"}, {"splitter": IndexSplitter(np.flatnonzero(GROWN.late))}])
def test_users_with_no_training_row_are_counted_and_unknown(factory, how):
    with pytest.raises(ValueError, match=r"2 user\(s\), such as user 'new'.*cold=.drop"):
        untrained(factory, GROWN, **how)
    learn = untrained(factory, GROWN, cold="drop", **how)
    assert len(learn.get_preds()[0]) == 40
    check_cold_ids_are_unknown(learn)


@FACTORIES
def test_a_split_at_one_time_leaves_out_cold_users_and_items(factory):
    with pytest.raises(ValueError, match=r"2 user\(s\).* and 1 item\(s\), such as film 'sequel'"):
        untrained(factory, GROWN.drop(columns="late"), split_at=(5, 6))
    learn = untrained(factory, GROWN.drop(columns="late"), split_at=(5, 6), cold="drop")
    assert [len(part) for part in learn.dls.parts] == [200, 40, 40]
    without = untrained(factory, split_at=(5, 6))
    without.model = learn.model
    assert learn.validate(2) == without.validate(2)
    check_cold_ids_are_unknown(learn)
    listed = untrained(
        factory, GROWN.drop(columns="late"), split_at=5, cold="drop", items=GROWN.film.unique(), wgts="time"
    )
    check_cold_ids_are_unknown(listed)


def test_cold_ids_can_be_kept_and_features_make_them_known():
    ages = pd.DataFrame({"user": GROWN.user.unique(), "age": range(42)})
    for kwargs in (
        {"cold": "keep"},
        {"user_features": ages, "item_features": GROWN[["film", "time"]].groupby("film").min()},
    ):
        for how in ({"split_at": 5}, {"valid_col": "late"}):
            learn = untrained(RankingDataLoaders, GROWN, **how, **kwargs)
            assert learn.dls.valid.n == 42 and "sequel" in set(recommend(learn, "new", 99).dropna().film)


def test_evaluation_loaders_of_your_own_leave_out_cold_users():
    valid = Interactions.from_df(GROWN).split_by(GROWN.late)[1]
    with pytest.raises(ValueError, match=r"2 user\(s\)"):
        FullEvalDL(valid)
    assert SampledEvalDL(valid, n_neg=3, cold="drop").n == 40 and FullEvalDL(valid, cold="keep").n == 42
    with pytest.raises(ValueError, match="None of the 1 held-out user"):
        FullEvalDL(Interactions.from_df(GROWN).split_by(GROWN.user == "new")[1])


DAYS = pd.Timestamp("2024-03-01") + pd.to_timedelta(tastes().time, unit="D")


@pytest.mark.parametrize(
    "times, at",
    [
        (DAYS, "2024-03-06"),
        (DAYS, np.datetime64("2024-03-05T12")),
        (DAYS.astype(str), pd.Timestamp("2024-03-06").date()),
        (DAYS.dt.tz_localize("Asia/Tokyo"), "2024-03-06"),
        (DAYS.dt.tz_localize("Asia/Tokyo"), "2024-03-05T15:00Z"),
        (DAYS.dt.to_period("D"), "2024-03-06"),
        (tastes().time / 2, 2.25),
    ],
)
def test_the_time_of_a_split_is_read_as_the_column_is(times, at):
    dls = RankingDataLoaders.from_df(tastes().assign(time=times), time_col="time", split_at=at)
    assert [len(part) for part in dls.parts] == [200, 80]


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"split_at": 5}, "in the same form"),
        ({"split_at": "03/06/2024"}, "ISO date"),
        ({"split_at": "2025-01-01"}, "no row for validation"),
        ({"split_at": "2020-01-01"}, "no row for training"),
        ({"split_at": ["2024-03-06", "2024-03-04"]}, "the later start of the test"),
        ({"split_at": "2024-03-06", "test_pct": 0.2}, "replaces `split`"),
        ({"split_at": "2024-03-06", "time_col": None}, "Pass `time_col=`"),
    ],
)
def test_an_unusable_time_is_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        RankingDataLoaders.from_df(tastes().assign(time=DAYS), **{"time_col": "time", **kwargs})


def test_a_table_of_pairs_gives_each_user_their_own_rows():
    learn = untrained(RankingDataLoaders)
    pairs = pd.DataFrame({"user": ["u1", "new", "u0", "new"], "film": ["f8", "f3", "f9", "f4"]})
    own = recommend(learn, ["u0", "u1", "u2"], candidates=pairs, exclude=None)
    assert lists(own) == {"u0": ["f9"], "u1": ["f8"]}
    assert own.equals(recommend(learn, ["u0", "u1"], candidates={"u1": "f8", "u0": "f9"}, exclude=None))
    best = recommend(learn, ["new", "newer"], candidates=["f3", "f4", "f5"], exclude=pairs, unknown="popular")
    assert lists(best)["new"] == ["f5"] and len(lists(best)["newer"]) == 3
