"""Hard negatives, weights, and a ranking learner that follows its loaders."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner

from fastai_varlen.all import (
    BPRLoss,
    Interactions,
    NegSampleDL,
    RankingDataLoaders,
    RankingDot,
    check_loader,
    ranking_learner,
    recommend,
)
from tests.collab.test_learner import FEATURES, ByCode, learner, tastes
from tests.collab.test_loaders import decoded
from tests.toys import quiet, toy_learner


class Batches(Callback):
    """Keeps the training batches as the model gets them."""

    def before_fit(self):
        self.seen = []

    def after_pred(self):
        if self.training:
            self.seen.append((*self.xb, *self.yb))


def trained_on(learn, lr=0):
    learn.fit(1, lr, cbs=(batches := Batches()))
    return batches.seen


def test_a_ranking_learner_follows_later_changes_to_its_loaders():
    dls = RankingDataLoaders.from_df(tastes(), bs=64)
    learn = quiet(ranking_learner(dls))
    assert learn.dls.one_batch()[1].shape == (32, 2) and dls.one_batch()[1].shape == (32,)
    dls.train.bs = 120
    assert [items.shape for _, items, _ in trained_on(learn)] == [(60, 2)] * 4
    dls.train = dls.train.new(bs=480, n_neg=3)
    assert [items.shape for _, items, _ in trained_on(learn)] == [(120, 4)] * 2
    dls.train.after_batch = lambda field: field * 0
    assert not any(user.any() for user, *_ in trained_on(learn))
    dls.valid = dls.test_dl(pd.DataFrame({"user": ["u0"], "film": ["f7"]}))
    assert len(learn.get_preds()[0]) == 1
    assert dls.to("meta") is dls and learn.dls.train.device == torch.device("meta")
    learn.dls = RankingDataLoaders.from_df(tastes(), bs=240)
    assert [items.shape for _, items, _ in trained_on(learn)] == [(120, 2)] * 2
    assert len(learn.show_results(0, max_n=3, show=False)) == 3


@pytest.mark.parametrize("kwargs", [{}, {"mode": "pointwise", "ahead": True}, {"num_workers": 2}])
def test_the_negatives_are_the_candidates_that_the_model_scores_highest(kwargs):
    dls = RankingDataLoaders.from_df(tastes(), bs=90, n_neg=2, n_candidates=6, seed=0, **kwargs)
    drawn = torch.cat([negatives for *_, negatives in dls.train.new(mode="pairwise")])
    _, items, labels = map(torch.cat, zip(*trained_on(quiet(ranking_learner(dls, ByCode())))))
    assert drawn.shape == (240, 6) and items[:, 1:].equal(drawn.sort().values[:, :2])
    assert labels.tolist() == [[1, 0, 0]] * 240 and len(dls.train) == 8


def test_hard_negatives_keep_their_features_train_and_export():
    learn = learner(n_candidates=3, **FEATURES)
    for _, (codes, _, late), _ in trained_on(learn):
        assert late.numpy().tolist() == learn.dls.catalog.item_features.conts[codes].tolist()
    learn.fit_one_cycle(8, 0.05)
    learn.export()
    assert set(recommend(load_learner("export.pkl"), "u0", 3).film) == {"f7", "f8", "f9"}


def test_candidates_that_nothing_picks_among_are_refused():
    dls = RankingDataLoaders.from_df(tastes(), mode="pointwise", n_candidates=4)
    with pytest.raises(TypeError, match="RankingCallback"):
        toy_learner(dls, RankingDot(dls.catalog), loss_func=BPRLoss()).fit(1)
    with pytest.raises(ValueError, match="`n_candidates` must be an integer of at least 3"):
        RankingDataLoaders.from_df(tastes(), n_neg=3, n_candidates=2)


PLAYS = pd.DataFrame({"user": list("bababa"), "song": list("uvwxyz"), "plays": [3, 0, 1, 0.5, 1, 0.5]})


def test_an_epoch_takes_each_interaction_as_often_as_its_weight_asks():
    dl = NegSampleDL(Interactions.from_df(PLAYS), 4, wgts=PLAYS.plays, n_neg=1, shuffle=True, seed=0)
    epochs = [Counter(song for _, (song,), _ in decoded(dl)) for _ in range(100)]
    assert all((one["u"], one["v"], one["w"], one["x"] + one["z"]) == (3, 0, 1, 1) for one in epochs)
    assert 30 < sum(one["x"] for one in epochs) < 70
    assert sorted(dl.new(shuffle=False).get_idxs()) == list(range(6))
    check_loader(dl.new(bs=8, drop_last=True, n_candidates=3))
    dl.wgts = PLAYS.song == "z"
    assert {song for _, (song,), _ in decoded(dl)} == {"z"}


def test_an_interaction_that_comes_again_has_new_negatives():
    data = Interactions.from_df(PLAYS, items=[*"abcdefghuvwxyz"])
    rows, ahead = (
        decoded(NegSampleDL(data, 20, wgts=PLAYS.plays, n_neg=9, shuffle=True, seed=0, ahead=ahead))
        for ahead in (False, True)
    )
    assert rows == ahead and len({tuple(negatives) for _, songs, negatives in rows if songs == ["u"]}) == 3


@pytest.mark.parametrize(
    "wgts, message",
    [
        ([1, 2], "each of the table's 6 rows, and has 2"),
        ([1] * 7, "and has 7"),
        ([1, 1, -1, 1, 1, 1], "-1.0 for row 2, user 'b' with song 'w'"),
        ([1, 1, 1, np.nan, 1, 1], "nan for row 3"),
        ([0] * 6, "0 in every training row"),
    ],
)
def test_unusable_weights_are_named(wgts, message):
    with pytest.raises(ValueError, match=message):
        NegSampleDL(Interactions.from_df(PLAYS), wgts=wgts, shuffle=True)
