"""Reading tables, splitting them, and sampling negatives."""

import io
import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from fastai.torch_core import set_seed
from scipy.stats import chisquare

from fastai_varlen.all import HistoryDataLoaders, Interactions, NegativeSampler, RankingDataLoaders
from fastai_varlen.collab import interactions


def pairs_of(data):
    return list(data.to_df().itertuples(index=False, name=None))


def table(text, **kwargs):
    return pd.read_csv(io.StringIO(text), **kwargs)


@pytest.mark.parametrize(
    "ids",
    [
        ["b", "a", "c"],
        [10**15, -3, 7],
        [("x", 1), ("x", 2), ("y", 1)],
        [1, "a", (2, 3)],
        [frozenset("a"), frozenset("b"), frozenset()],
        list(pd.date_range("2024-01-01", periods=3, tz="UTC")),
        pd.Categorical(["b", "a", "c"], categories=list("zcba")),
        pd.array([5, 2, 9], "Int64"),
    ],
)
def test_any_hashable_ids_come_back(ids):
    data = Interactions.from_df(pd.DataFrame({"u": ids, "i": ids[::-1]}, index=[7, 7, 1]), user_col="u", item_col="i")
    assert set(pairs_of(data)) == set(zip(ids, ids[::-1])) and data.n_users == 3
    users = data.catalog.users
    assert users.decode(users.encode(ids)) == list(ids)


def test_repeated_pairs_are_handled_as_chosen():
    df = pd.DataFrame({"u": 1, "i": list("abac"), "t": [5, 2, 1, 3]})

    def items(**kwargs):
        return "".join(Interactions.from_df(df, time_col="t", **kwargs).to_df().i)

    assert [items(duplicates=how) for how in ("first", "last", "all")] == ["abc", "bca", "abca"]
    assert items() == "abca"
    with pytest.raises(ValueError, match=r"1 row\(s\) repeat a pair, such as u 1 with i 'a'"):
        items(duplicates="raise")


@pytest.mark.parametrize(
    "times",
    [
        [10, 9, 100],
        ["10", " 9", "100"],
        ["2024-01-02T00:30+00:00", "2024-01-02T01:00+02:00", "2024-02-01"],
        pd.to_datetime(["2024-02-01", "2024-01-05", "2025-01-01"]).tz_localize("Asia/Tokyo"),
        pd.to_datetime(["2024-02-01", "2024-01-05", "2025-01-01"]).date,
        pd.to_timedelta([2, 1, 3], "D"),
        pd.array([2, 1, 3], "Int64"),
        pd.Categorical([10, 9, 100]),
        [2**60 + 1, 2**60, 2**60 + 2],
    ],
)
def test_times_sort_as_times(times):
    df = pd.DataFrame({"u": 0, "i": list("bac"), "t": times})
    assert "".join(Interactions.from_df(df, time_col="t").to_df().i) == "abc"


@pytest.mark.parametrize(
    "text, kwargs, message",
    [
        ("u;i\n1;2", {}, "sep="),
        (",u,i\n0,1,2", {}, "index_col="),
        ("u,i\n1,2", {"user_col": "user"}, r"`user_col='user'` must name exactly one of the columns \['u', 'i'\]"),
        ("u,i\n1,2", {"user_col": "i", "item_col": 1}, "both users and items"),
        ("u,i\n", {}, "no rows"),
        ("u,i\n1,2\n2,\n", {}, "'i' has no id in 1 row.*position 1"),
        ("u,t,i\n1,2024-01-05,2", {}, "Pass `item_col=`"),
        ("rating,u,i\n4.5,1,2", {}, "Pass `user_col=`"),
        ("u,i\n1e17,2", {}, "too large to be exact"),
        ("u,i,t\n1,2,01/02/2024", {"time_col": "t"}, "'01/02/2024' at position 0.*pd.to_datetime"),
        ("u,i,t\n1,2,", {"time_col": "t"}, "needs a time"),
        ("u,i\n1,2", {"items": [1, 3]}, "i 2 is unknown.*Add it to `items`"),
        ("u,i\n1,2", {"item_features": table("i,x\n3,1")}, "0 rows for i 2"),
        ("u,i\n1,2", {"item_features": table("i,x\n2,1\n2,5")}, "2 rows for i 2"),
        ("u,i\n1,0", {"item_features": table("id,x\n0,1")}, "a column or an index called 'i'"),
        ("u,i\n1,2", {"item_features": table("i,x\n2,inf")}, "'x' holds inf in row 2"),
    ],
)
def test_a_bad_table_is_named(text, kwargs, message):
    with pytest.raises(ValueError, match=message):
        Interactions.from_df(table(text), **kwargs)


def growing(n_users=25):
    """User `u` has the items 0 to `u`, in that order of time, and the rows are shuffled."""
    rows = [(user, item, item) for user in range(n_users) for item in range(user + 1)]
    return pd.DataFrame(rows, columns=["u", "i", "t"]).sample(frac=1, random_state=0)


@pytest.mark.parametrize("how", ["ratio", "time", "leave_one_out"])
def test_a_split_shares_out_each_users_interactions(how):
    data = Interactions.from_df(growing(), time_col="t")
    parts = data.split(how, valid_pct=0.2, test_pct=0.1, seed=0)
    assert sorted(itertools.chain(*map(pairs_of, parts))) == pairs_of(data)
    sizes = np.stack([part.counts for part in parts], 1)
    assert sizes[:3].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert sizes[24].tolist() == ([23, 1, 1] if how == "leave_one_out" else [18, 5, 2])
    in_turn = [item for part in parts for user, item in pairs_of(part) if user == 24]
    assert (in_turn == list(range(25))) == (how != "ratio")


def test_a_random_split_follows_its_seed_and_favours_no_place():
    data = Interactions.from_df(pd.DataFrame(itertools.product(range(2000), range(5))))
    first, again, other = (data.split("leave_one_out", seed=seed)[1].item_codes for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert chisquare(np.bincount(first)).pvalue > 0.001
    with pytest.raises(ValueError, match="time_col="):
        data.split("time")
    with pytest.raises(ValueError, match="sum to under 1"):
        data.split(valid_pct=20)


@pytest.fixture(params=["table", "search"])
def both_ways(request, monkeypatch):
    """Small data has a table of seen pairs, and large data has none."""
    if request.param == "search":
        monkeypatch.setattr(interactions, "_MAX_TABLE", 0)


COUNTS = np.array([40, 1, 25, 3, 9, 14, 2, 6])
SEEN = {0: [0, 2], 1: [7], 2: [1, 3, 4, 5], 3: []}


def skewed(**kwargs):
    """`SEEN`, and other users who bring each item up to `COUNTS`."""
    pairs = [(user, item) for user, items in SEEN.items() for item in items]
    rest = np.repeat(np.arange(8), COUNTS - np.bincount([item for _, item in pairs], minlength=8))
    return NegativeSampler(*zip(*pairs, *enumerate(rest, 4)), **kwargs)


@pytest.mark.parametrize("dist, alpha", [("uniform", 1), ("popularity", 1), ("popularity", 0.5), ("popularity", 0)])
def test_draws_follow_the_stated_distribution(both_ways, dist, alpha):
    drawn = skewed(dist=dist, alpha=alpha).sample(list(SEEN), 40_000, seed=0)
    for row, seen in zip(drawn, SEEN.values()):
        counts, weights = np.bincount(row, minlength=8), np.delete(COUNTS ** (alpha * (dist != "uniform")), seen)
        assert not counts[seen].any()
        assert chisquare(np.delete(counts, seen), weights / weights.sum() * len(row)).pvalue > 0.001


@pytest.mark.parametrize("n_items", [2, 255, 256, 257, 65_536, 65_537])
def test_uniform_draws_are_the_same_with_a_table_and_without(monkeypatch, n_items):
    rng = np.random.default_rng(n_items)
    users, items = rng.integers(4, size=300), rng.integers(n_items - 1, size=300)
    uniforms = np.hstack([rng.random((6, 200)), np.full((6, 1), 1 - 2**-53)])
    looked_up = NegativeSampler(users, items, n_items=n_items).draw(np.arange(6), uniforms)
    monkeypatch.setattr(interactions, "_MAX_TABLE", 0)
    assert (NegativeSampler(users, items, n_items=n_items).draw(np.arange(6), uniforms) == looked_up).all()
    assert looked_up.dtype == np.int64 and (looked_up[:, -1] == n_items - 1).all()


def test_distinct_draws_are_successive_draws_without_replacement(both_ways):
    found = Counter(map(tuple, skewed(dist="popularity").sample([2] * 20_000, 2, seed=0, distinct=True).tolist()))
    total, orders = COUNTS[[0, 2, 6, 7]].sum(), list(itertools.permutations([0, 2, 6, 7], 2))
    expected = [20_000 * COUNTS[a] / total * COUNTS[b] / (total - COUNTS[a]) for a, b in orders]
    assert set(found) == set(orders)
    assert chisquare([found[order] for order in orders], expected).pvalue > 0.001


@pytest.mark.parametrize("dist", ["uniform", "popularity"])
def test_no_draw_is_a_given_interaction(both_ways, dist):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        seen = rng.random(rng.integers(1, 12, 2)) < rng.random()
        seen[np.arange(len(seen)), rng.integers(seen.shape[1], size=len(seen))] = False
        users, items = np.tile(seen.nonzero(), 2).astype(np.uint8)
        sampler = NegativeSampler(users, items, n_items=seen.shape[1], dist=dist)
        everyone = np.arange(len(seen))
        edges = sampler.draw(everyone, np.tile([0, 0.5, 1 - 2**-53], (len(seen), 1)))
        assert not np.take_along_axis(seen, np.hstack([sampler.sample(everyone, 50), edges]), 1).any()
        for user, row in enumerate(seen):
            assert sorted(sampler.sample(user, (~row).sum(), distinct=True)) == np.flatnonzero(~row).tolist()


@pytest.mark.parametrize("dist", ["uniform", "popularity"])
def test_the_last_unseen_item_is_found_and_a_user_with_none_is_named(both_ways, dist):
    n = 50_000
    items = np.delete(np.arange(n), 123)
    assert (NegativeSampler(0 * items, items, dist=dist).sample([0] * 1000, 50) == 123).all()
    sampler = NegativeSampler([0, 0, 1, 1, 1], [0, 1, 0, 1, 2], dist=dist)
    assert sampler.sample([0, 0], 2).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(ValueError, match="user 1, who has seen all 3 items"):
        sampler.sample([0, 1])
    with pytest.raises(ValueError, match="user 0 has fewer than 2 unseen"):
        sampler.sample([0], 2, distinct=True)


def test_sampling_follows_the_seed_or_set_seed():
    sampler = skewed()
    assert (sampler.sample([0], 50, seed=1) == sampler.sample([0], 50, seed=1)).all()
    runs = []
    for _ in range(2):
        set_seed(3)
        runs.append([sampler.sample([0], 50).tolist() for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]
    assert sampler.sample([], 3).shape == (0, 3)
    assert set(sampler.sample(10**6, 200)) == set(range(8))


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((["a"], [0]), {}, "integer codes"),
        (([0], [-1]), {}, "integer codes"),
        (([0, 1], [0]), {}, "one length"),
        (([0], [5]), {"n_items": 5}, "at least 6"),
        (([0], [0]), {"dist": "zipf"}, "must be one of"),
        (([0], [0]), {"alpha": 0.5}, "applies only"),
        (([0], [0]), {"dist": "popularity", "alpha": -1}, "0 or more"),
    ],
)
def test_bad_sampler_arguments_are_refused(args, kwargs, message):
    with pytest.raises(ValueError, match=message):
        NegativeSampler(*args, **kwargs)


def test_outer_spaces_go_and_other_lookalikes_need_a_word():
    assert Interactions.from_df(pd.DataFrame({"u": ["a", " a"], "i": [0, 1]})).n_users == 1
    for ids in (["a", "A"], [1, "1"], ["a b", "a\xa0b"], ["\xe9", "e\u0301"], ["u", "v"]):
        df = pd.DataFrame({"u": ids, "i": 0})
        with pytest.raises(ValueError, match=r'astype\("category"\)'):
            Interactions.from_df(df)
        assert Interactions.from_df(df.astype({"u": "category"})).n_users == 2
    log = table("u,i\n1,2\n1,3")
    assert Interactions.from_df(
        log, item_features=table("i,genre\n2,war\n3,war \n")
    ).catalog.item_features.cat_sizes == [2]
    with pytest.raises(ValueError, match="'genre' holds both 'War' and 'war'"):
        Interactions.from_df(log, item_features=table("i,genre\n2,war\n3,War\n"))


@pytest.mark.parametrize(
    "columns", [("item", "user"), ("movieId", "userId"), ("product_id", "who"), ("what", "Customer ID")]
)
def test_names_tell_users_from_items_before_positions_do(columns):
    df = pd.DataFrame([("f1", "al"), ("f2", "al")], columns=columns)
    assert pairs_of(Interactions.from_df(df)) == [("al", "f1"), ("al", "f2")]
    assert pairs_of(Interactions.from_df(df, user_col=0, item_col=1)) == [("f1", "al"), ("f2", "al")]


def test_index_levels_are_read_as_columns():
    df = growing().rename(columns={"u": "user", "i": "item"}).query("user < 20")
    flat, indexed = (
        RankingDataLoaders.from_df(one, time_col="t", items=range(30))
        for one in (df, df.set_index(["item", "user", "t"]))
    )
    assert list(map(pairs_of, flat.parts)) == list(map(pairs_of, indexed.parts))


@pytest.mark.parametrize("factory", [RankingDataLoaders, HistoryDataLoaders])
@pytest.mark.parametrize("values", [(0, 1), (False, True), (-1.0, 1.0), ("No", "Yes")])
def test_rows_that_are_no_clicks_are_not_taken_for_positives(factory, values):
    df = growing().assign(clicked=lambda df: np.array(values)[df.i % 2])
    for kwargs in ({}, {"wgts": df.i % 2}):
        with pytest.raises(ValueError, match="'clicked' says yes or no"):
            factory.from_df(df, time_col="t", items=range(30), **kwargs)
    clicks = df[df.clicked == values[1]]
    assert sum(map(len, factory.from_df(clicks, time_col="t", items=range(30)).parts)) == len(clicks)
    assert sum(map(len, factory.from_df(df.drop(columns="clicked"), time_col="t", items=range(30)).parts)) == len(df)


def test_with_times_no_validation_row_precedes_its_users_training_rows():
    train, valid = (part.to_df() for part in RankingDataLoaders.from_df(growing(), time_col="t", items=range(30)).parts)
    assert (valid.groupby("u").i.min() > train.groupby("u").i.max()[1:]).all() and valid.u.nunique() == 24
    for kwargs in ({"n_folds": 3}, {"group_col": "i"}):
        with pytest.raises(ValueError, match='split="ratio"'):
            RankingDataLoaders.from_df(growing(), time_col="t", items=range(30), **kwargs)
        assert RankingDataLoaders.from_df(
            growing(), time_col="t", items=range(30), split="ratio", cold="drop", **kwargs
        )


def test_a_random_split_keeps_the_events_of_a_pair_together():
    once = growing()
    thrice = Interactions.from_df(pd.concat([once] * 3)).split(valid_pct=0.3, seed=1)
    for part, single in zip(thrice, Interactions.from_df(once).split(valid_pct=0.3, seed=1)):
        assert Counter(pairs_of(part)) == dict.fromkeys(pairs_of(single), 3)


@pytest.mark.parametrize("name, values", [("review_id", range(325)), ("event_type", ["view", "buy", "cart"] * 109)])
def test_a_column_that_is_no_item_is_not_guessed_to_be_one(name, values):
    df = growing().rename(columns={"u": "user"})
    df.insert(1, name, values[: len(df)])
    with pytest.raises(ValueError, match="Pass `item_col=`"):
        Interactions.from_df(df)
    assert Interactions.from_df(df, item_col="i").n_items == 25
