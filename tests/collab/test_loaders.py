"""The loaders for recommenders."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import DataLoaders
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat
from scipy.stats import chisquare
from torch import nn

from fastai_varlen.all import (
    FullEvalDL,
    HistoryDL,
    HitAtK,
    Interactions,
    NegSampleDL,
    SampledEvalDL,
    UserDL,
    VarLenCallback,
    check_loader,
    seq_learner,
)
from tests.toys import toy_learner


def watched(n_users=30, n_items=40):
    """User `u` watches `3 + u % 9` films in a row, starting at film `u`."""
    rows = [(f"u{u:02}", 100 + (u + t) % n_items, t) for u in range(n_users) for t in range(3 + u % 9)]
    return pd.DataFrame(rows, columns=["user", "film", "time"])


USERS = pd.DataFrame({"user": [f"u{u:02}" for u in range(30)], "age": range(30)})[::-1]
FILMS = pd.DataFrame({"genre": ["war", "noir"] * 20, "year": range(40)}, index=pd.Index(range(100, 140), name="film"))


def parts(**kwargs):
    data = Interactions.from_df(watched(), time_col="time", items=range(100, 140), **kwargs)
    return data.split("time", valid_pct=0.25, test_pct=0.1)


def decoded(dl):
    return [row for batch in dl for row in dl.decode_batch(batch, max_n=10**6)]


def films_of(*some):
    return pd.concat([part.to_df() for part in some]).groupby("user").film.agg(set).to_dict()


LOADERS = {
    "pairwise": lambda train, valid: NegSampleDL(train, 32, n_neg=3, shuffle=True, drop_last=True),
    "pointwise": lambda train, valid: NegSampleDL(train, 32, mode="pointwise", dist="popularity", ahead=True),
    "users": lambda train, valid: UserDL(train, 4),
    "held-out users": lambda train, valid: UserDL(valid, 4, with_items=True),
    "full": lambda train, valid: FullEvalDL(valid, 200),
    "sampled": lambda train, valid: SampledEvalDL(valid, 50, n_neg=5),
    "histories": lambda train, valid: HistoryDL(train, 8, max_len=4, shuffle=True),
    "held-out histories": lambda train, valid: HistoryDL(valid, budget=30, max_len=None, with_lens=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_loader_keeps_the_contract(name):
    check_loader(LOADERS[name](*parts()[:2]), num_workers=0)
    featured = LOADERS[name](*parts(user_features=USERS, item_features=FILMS)[:2])
    check_loader(featured, num_workers=2 * (name in ("pairwise", "sampled")))


@pytest.mark.parametrize("mode", ["pairwise", "pointwise"])
@pytest.mark.parametrize("bs, n_neg, rows", [(20, 1, 10), (20, 5, 3), (4, 9, 1)])
def test_a_positive_stays_with_its_negatives_within_bs_pairs(mode, bs, n_neg, rows):
    train = parts()[0]
    dl, seen = NegSampleDL(train, bs, n_neg=n_neg, mode=mode, shuffle=True), films_of(train)
    shapes = [(rows,), (rows,), (rows, n_neg)] if mode == "pairwise" else [(rows,), *[(rows, 1 + n_neg)] * 2]
    assert [field.shape for field in dl.one_batch()] == shapes and dl.epoch_plan().sizes.max() == rows
    epoch = decoded(dl)
    assert sorted([user, film] for user, (film,), _ in epoch) == sorted(train.to_df().values.tolist())
    assert all(len(negatives) == n_neg and not seen[user] & set(negatives) for user, _, negatives in epoch)


def test_training_negatives_depend_on_seed_and_epoch_alone(workers):
    train = parts()[0]
    dl = NegSampleDL(train, 64, n_neg=3, seed=0, shuffle=True)
    first, second = sorted(decoded(dl)), sorted(decoded(dl))
    assert np.mean([a == b for a, b in zip(first, second)]) < 0.05
    other = NegSampleDL(train, 20, n_neg=3, seed=0, mode="pointwise", ahead=True, num_workers=workers)
    assert [sorted(decoded(other)) for _ in range(2)] == [first, second]
    assert sorted(decoded(dl.new(seed=1, epoch=0))) != first


def test_a_loaders_negatives_are_uniform_over_the_unseen():
    data = Interactions.from_df(pd.DataFrame({"u": 0, "i": range(0, 60, 2)}), items=range(60))
    counts = np.bincount(NegSampleDL(data, 10**5, n_neg=1000, seed=0).one_batch()[2].ravel())
    assert not counts[::2].any() and chisquare(counts[1::2]).pvalue > 0.001


def test_a_user_who_has_seen_everything_is_named_at_once():
    df = pd.DataFrame({"user": ["al", "al", "bo", "bo", "bo"], "film": list("ababc")})
    with pytest.raises(ValueError, match="user 'bo', who has seen all 3 items"):
        NegSampleDL(Interactions.from_df(df))
    dl = NegSampleDL(Interactions.from_df(df[:2], items=list("abc")), n_neg=4)
    assert [negatives for *_, negatives in decoded(dl)] == [["c"] * 4] * 2


@pytest.mark.parametrize("dist", ["uniform", "popularity"])
def test_training_negatives_do_not_reveal_the_held_out_items(dist):
    df = pd.DataFrame({"user": "al", "film": ["a", "b"]})
    train, valid = Interactions.from_df(df, items=list("abcd")).split_by([0, 1])
    assert set(decoded(NegSampleDL(train, n_neg=200, dist=dist))[0][2]) == set("bcd")
    for dl in (SampledEvalDL(valid, n_neg=2, dist=dist), FullEvalDL(valid)):
        ((_, positives, negatives),) = decoded(dl)
        assert (positives, sorted(negatives)) == (["b"], ["c", "d"])


def test_sampled_candidates_are_distinct_and_fixed(workers):
    df = pd.DataFrame([(u, (u + t) % 10, t) for u in range(50) for t in range(3)], columns=["user", "film", "t"])
    train, valid = Interactions.from_df(df, time_col="t").split("leave_one_out")
    dl, seen = SampledEvalDL(valid, n_neg=4, seed=0), films_of(train, valid)
    rows = sorted(decoded(dl))
    assert all(len(set(negatives) - seen[user]) == len(negatives) == 4 for user, _, negatives in rows)
    assert len({tuple(negatives) for user, _, negatives in rows if user % 10 == 0}) > 1
    assert sorted(decoded(dl)) == sorted(decoded(dl.new(bs=35, epoch=5, shuffle=True, num_workers=workers))) == rows
    labels = dl.one_batch()[2]
    assert HitAtK(1)(torch.zeros_like(labels), labels).mean() == 0


def test_sampled_batches_stay_within_bs_and_are_padded_only_for_get_preds():
    dl = SampledEvalDL(Interactions.from_df(watched()), 40, n_neg=5)
    frozen = dl.new(get_idxs=dl.get_idxs().copy)
    assert all(labels.numel() <= 40 for *_, labels in (*dl, *frozen)) and decoded(dl) == decoded(frozen)
    assert sum(labels.isnan().sum() for *_, labels in dl) < 10
    assert {labels.shape[1] for *_, labels in frozen} == {5 + 11}


def test_too_few_unseen_items_are_all_used():
    train, valid, _ = parts()
    dl = SampledEvalDL(valid, n_neg=39)
    assert [(u, set(p), set(n)) for u, p, n in sorted(decoded(dl))] == [
        (u, set(p), set(n)) for u, p, n in decoded(FullEvalDL(valid))
    ]


@pytest.mark.parametrize("at", [1, 2])
def test_full_ranking_masks_the_earlier_parts_only(at):
    split = parts()
    dl, held_out, seen = FullEvalDL(split[at], bs=1), films_of(split[at]), films_of(*split[: at + 1])
    rows = decoded(dl)
    assert len(dl) == len(rows) == 30 and dl.n_positives.tolist() == [len(held_out[row[0]]) for row in rows]
    assert all(set(p) == held_out[user] and set(n) == set(range(100, 140)) - seen[user] for user, p, n in rows)


def test_a_repeated_item_is_one_positive_and_competes_with_the_other_seen_ones():
    df = pd.DataFrame({"user": "al", "film": list("abaa")})
    valid = Interactions.from_df(df, duplicates="all", items=list("abc")).split_by([0, 0, 1, 1])[1]
    for dl in (FullEvalDL(valid), SampledEvalDL(valid, n_neg=2)):
        ((_, positives, negatives),) = decoded(dl)
        assert (positives, sorted(negatives), dl.n_positives.tolist()) == (["a"], ["b", "c"], [1])


def test_features_join_every_user_and_item():
    train, valid, _ = parts(user_features=USERS, item_features=FILMS)
    for dl, n_fields in ((NegSampleDL(train, n_neg=3), 3), (FullEvalDL(valid), 2), (SampledEvalDL(valid, n_neg=3), 2)):
        (users, _, ages), *items = dl.one_batch()[:n_fields]
        torch.testing.assert_close(ages[:, 0], (users - 14.5) / np.arange(30).std())
        for codes, genres, years in items:
            assert genres[..., 0].equal(1 + codes % 2)
            torch.testing.assert_close(years[..., 0], (codes - 19.5) / np.arange(40).std())


def test_user_loader_gives_each_user_once_and_shuffles_in_training():
    train, valid, _ = parts()
    dl = UserDL(train, 7)
    first, second = decoded(dl), decoded(dl)
    assert first != second and sorted(first) == sorted(second) == [(f"u{u:02}",) for u in range(30)]
    assert decoded(UserDL(train, shuffle=False)) == decoded(UserDL(valid)) == decoded(dl.new(valid, shuffle=False))
    assert {user: set(films) for user, films in decoded(UserDL(train, with_items=True))} == films_of(train)


def test_a_model_of_whole_users_trains_and_predicts():
    data = Interactions.from_df(watched())
    dls = DataLoaders(UserDL(data, 8, with_items=True), UserDL(data.split()[1], with_items=True))
    learn = toy_learner(dls, nn.Embedding(30, data.n_items), loss_func=BCEWithLogitsLossFlat())
    learn.fit(4, 0.5)
    assert learn.predict("u01")[0] == [101, 102, 103, 104]


def test_what_a_loader_would_ignore_is_refused():
    with pytest.raises(TypeError, match="only `after_batch`"):
        NegSampleDL(parts()[0], after_item=abs)
    for cls in (NegSampleDL, UserDL, FullEvalDL, HistoryDL):
        with pytest.raises(TypeError, match="Interactions.from_df"):
            cls(watched())


def test_histories_hold_the_latest_items_before_each_target():
    df = pd.DataFrame({"user": list("xxxxxy"), "film": list("edcbaa"), "t": [5, 4, 3, 2, 1, 1]})
    data = Interactions.from_df(df, time_col="t")
    found = [
        sorted("".join(history) + ">" + film for history, film in decoded(HistoryDL(part, max_len=3)))
        for part in data.split("leave_one_out", test_pct=0.1)
    ]
    assert found == [["a>b", "ab>c"], ["abc>d"], ["bcd>e"]]
    with pytest.raises(ValueError, match="would hold the future"):
        HistoryDL(data.split("ratio")[0])


def test_histories_are_bucketed():
    def padding(**kwargs):
        return sum(int((x == 40).sum()) for x, _ in HistoryDL(parts()[0], 8, shuffle=True, seed=0, **kwargs))

    assert 0 < padding() == padding(before_batch=[]) < padding(mix=1) / 2


class LastFilm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding(41, 40)

    def forward(self, history, lens):
        return self.scores(history[torch.arange(len(lens)), lens - 1])


def test_a_next_item_model_trains_predicts_and_exports():
    train, valid, _ = parts()
    dls = DataLoaders(HistoryDL(train, 16, shuffle=True), HistoryDL(valid, 16))
    learn = toy_learner(dls, LastFilm(), loss_func=CrossEntropyLossFlat(), metrics=HitAtK(1), cbs=VarLenCallback())
    learn.fit(4, 0.5)
    preds, targets = learn.get_preds()
    assert targets.tolist() == valid.item_codes.tolist()
    assert learn.recorder.values[-1][-1] == pytest.approx((preds.argmax(1) == targets).float().mean().item())
    assert learn.recorder.values[-1][-1] > 0.8
    learn.show_results()
    learn.export()
    loaded = load_learner("export.pkl")
    assert loaded.predict([110, 111])[0] == 112 and not len(loaded.dls.train_ds.codes)
    assert loaded.get_preds(dl=loaded.dls.test_dl([[103, 104, 105], [120]]))[0].argmax(1).tolist() == [6, 21]
    with pytest.raises(ValueError, match="film 7 is unknown"):
        loaded.predict([7])


def test_a_built_in_model_covers_the_catalogue_and_can_be_interpreted():
    data = Interactions.from_df(watched(), time_col="time", items=range(100, 150))
    train, valid = data.split("leave_one_out")[:2]
    learn = seq_learner(DataLoaders(HistoryDL(train, 16, shuffle=True), HistoryDL(valid, 16)), "rnn")
    preds, targets = learn.get_preds()
    assert preds.shape == (30, 50) and learn.predict([149])[0] in range(100, 150)
    _, some_preds, some_targets, *_ = Interpretation.from_learner(learn)[[7, 2]]
    torch.testing.assert_close((some_preds, some_targets), (preds[[7, 2]], targets[[7, 2]]))
