"""Ranking metrics, losses, the learner and its recommendations."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from torch import nn

from fastai_varlen.all import (
    BPRLoss,
    HitAtK,
    MRRAtK,
    NDCGAtK,
    PrecisionAtK,
    RankingBCELoss,
    RankingDataLoaders,
    RankingDot,
    RecallAtK,
    ranking_learner,
    recommend,
)
from tests.toys import quiet, toy_learner

METRICS = RecallAtK, PrecisionAtK, HitAtK, MRRAtK, NDCGAtK
NAN = math.nan


def at_k(k, scores, labels):
    return [metric(k)(torch.as_tensor(scores), torch.as_tensor(labels)).tolist() for metric in METRICS]


def test_metrics_match_a_worked_example():
    scores = [[9.0, 5, 4, 3, 2, 1]] * 3
    labels = [[NAN, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, NAN]]  # ranks 2, 3, 5; no positive; rank 4
    np.testing.assert_allclose(
        at_k(3, scores, labels), [[2 / 3, 0], [2 / 3, 0], [1, 0], [1 / 2, 0], [1.13093 / 2.13093, 0]], 1e-5
    )
    np.testing.assert_allclose(at_k(10, scores[:1], [3]), [[1], [0.1], [1], [1 / 4], [0.430677]], 1e-5)


def test_ties_and_nan_never_help():
    assert at_k(2, [[0.0] * 3], [[1, 0, 0]]) == at_k(2, [[NAN] * 3], [[1, 0, 0]]) == [[0]] * 5
    assert MRRAtK(9)(torch.tensor([[1, NAN, 0.0]]), torch.tensor([0])).item() == 1 / 2


def by_sorting(k, scores, labels):
    ranked = [label for _, label in sorted((-s, label) for s, label in zip(scores, labels) if label in (0, 1))]
    ranks, n = [rank for rank, label in enumerate(ranked[:k], 1) if label], sum(ranked)
    ideal = sum(1 / math.log2(1 + rank) for rank in range(1, min(k, int(n)) + 1))
    dcg = sum(1 / math.log2(1 + rank) for rank in ranks)
    return [len(ranks) / n, len(ranks) / k, bool(ranks), 1 / min(ranks, default=math.inf), dcg / ideal]


@pytest.mark.parametrize("k", [1, 3, 20])
def test_metrics_agree_with_a_plain_sort(k):
    rng = np.random.default_rng(k)
    scores, labels = rng.choice([-np.inf, 0, 1, 2, np.inf], (200, 8)), rng.choice([0, 0, 1, NAN], (200, 8))
    expected = [by_sorting(k, *row) for row in zip(scores, labels) if 1 in row[1]]
    np.testing.assert_allclose(np.transpose(at_k(k, scores, labels)), expected, 1e-5)


def test_losses_average_within_a_row_and_skip_masked_places():
    scores = torch.tensor([[2.0, 1, 0, NAN], [1, 3, 0, 5], [1, 2, 3, 4]], requires_grad=True)
    labels = torch.tensor([[1, 0, 0, NAN], [1, 1, 0, NAN], [NAN] * 4])
    expected = [F.softplus(-torch.tensor(margins)).mean() for margins in ([1.0, 2], [1.0, 3])]
    torch.testing.assert_close(BPRLoss("none")(scores, labels), torch.tensor([*expected, 0]))
    expected = F.binary_cross_entropy_with_logits(scores[:2, :3], labels[:2, :3], reduction="none").mean(1)
    torch.testing.assert_close(RankingBCELoss("none")(scores, labels)[:2], expected)
    (BPRLoss()(scores, labels) + RankingBCELoss()(scores, labels)).backward()
    assert ((scores.grad == 0) == labels.isnan()).all() and scores.grad.isfinite().all()


def tastes():
    """Even users watch 7 of the films f0 to f9, and odd users 7 of f10 to f19."""
    rows = [(f"u{u}", f"f{u % 2 * 10 + (u // 2 + t) % 10}", t) for u in range(40) for t in range(7)]
    return pd.DataFrame(rows, columns=["user", "film", "time"])


FEATURES = {
    "user_features": pd.DataFrame({"user": [f"u{u}" for u in range(40)], "side": ["even", "odd"] * 20}),
    "item_features": pd.DataFrame({"film": [f"f{i}" for i in range(20)], "late": [0.0] * 10 + [1.0] * 10}),
}


def learner(model=None, **kwargs):
    dls = RankingDataLoaders.from_df(tastes(), **{"bs": 64, "seed": 0, "export_seen": True, **kwargs})
    return quiet(ranking_learner(dls, model, **({} if model else {"n_factors": 4})))


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"mode": "pointwise", "n_neg": 2, "bs": 96}, {"val_n_neg": 13, "ahead": True, "dist": "popularity"}, FEATURES],
    ids=["pairwise", "pointwise", "sampled", "features"],
)
def test_a_learner_finds_each_users_taste(kwargs):
    learn = learner(**kwargs)
    learn.fit_one_cycle(8, 0.05)
    assert learn.recorder.metric_names[3:5] == ["recall@10", "ndcg@10"] and learn.recorder.values[-1][2] == 1
    best = recommend(learn, ["u1", "u0"], 3)
    assert best.columns.tolist() == ["user", "rank", "film", "score"] and best["rank"].tolist() == [1, 2, 3] * 2
    assert best.groupby("user").film.agg(set).to_dict() == {"u0": {"f7", "f8", "f9"}, "u1": {"f17", "f18", "f19"}}
    assert learn.predict("u1", 3)[0] == best.film[:3].tolist()
    shown = learn.show_results(max_n=5, k=4, show=False)
    assert len(shown) == 5 and all(set(row.positives) < set(row.recommended) for row in shown.itertuples())
    learn.export()
    pd.testing.assert_frame_equal(recommend(load_learner("export.pkl"), ["u1", "u0"], 3), best)


@pytest.mark.parametrize("kwargs", [{}, {"val_n_neg": 5}, FEATURES], ids=["full", "sampled", "features"])
def test_results_do_not_depend_on_the_batches(kwargs, workers):
    dls = RankingDataLoaders.from_df(tastes().sample(200, random_state=0), valid_pct=0.5, **kwargs)
    learn = quiet(ranking_learner(dls))
    nn.init.normal_(learn.model.users.own.weight)
    small = learn.dls.valid.new(bs=50, shuffle=True, num_workers=workers)
    np.testing.assert_allclose(learn.validate(dl=small), learn.validate(), 1e-5)
    torch.testing.assert_close(
        learn.get_preds(dl=small, with_input=True, with_loss=True),
        learn.get_preds(with_input=True, with_loss=True),
        equal_nan=True,
    )


def test_training_predictions_follow_the_interactions():
    learn = learner(n_neg=2)
    (users, items), scores, labels = learn.get_preds(ds_idx=0, with_input=True)
    train = learn.dls.parts[0]
    assert users.tolist() == train.user_codes.tolist() and items[:, 0].tolist() == train.item_codes.tolist()
    assert scores.shape == labels.shape == (240, 3)
    torch.testing.assert_close(scores[:, 0], learn.model(users, items[:, 0]))


def test_the_given_loaders_keep_their_layout_and_a_plain_learner_is_told_which_it_needs():
    dls = RankingDataLoaders.from_df(tastes(), user_name="user", item_name="film")
    quiet(ranking_learner(dls)).fit(2)
    assert dls.one_batch()[1].ndim == 1 and dls.train.epoch == 2
    with pytest.raises(ValueError, match='mode="pointwise"'):
        toy_learner(dls, RankingDot(dls.catalog), loss_func=BPRLoss()).fit(1)
    dls = RankingDataLoaders.from_df(tastes(), mode="pointwise", bs=64)
    learn = toy_learner(dls, RankingDot(dls.catalog, 4), loss_func=BPRLoss(), metrics=HitAtK(4))
    learn.fit(6, 0.05)
    assert learn.recorder.values[-1][-1] > 0.9 and len(recommend(learn, "u3", 2)) == 2


class ByCode(nn.Module):
    """Prefers the items that sort first: f0, f1, f10, f11 and so on."""

    def __init__(self, scale=-1.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, user, items):
        return items * self.scale


def test_recommend_leaves_out_what_it_is_told_to():
    learn = learner(ByCode(), time_col="time", split="leave_one_out", test_pct=0.1)  # u0 holds out f5 and f6

    def films(**kwargs):
        return [film for film in recommend(learn, "u0", 99, **kwargs).film if len(film) == 2]

    assert films() == ["f7", "f8", "f9"] and films(exclude="train") == ["f5", "f6", *films()]
    assert len(films(exclude=None)) == 10 and learn.model.training
    assert recommend(learn, []).empty
    assert recommend(learn, ["u2", "u0", "u2"], 1).user.tolist() == ["u2", "u0", "u2"]
    with pytest.raises(ValueError, match="NaN scores for user 'u4'"):
        recommend(learner(ByCode(NAN)), "u4")


def test_an_unknown_user_gets_an_error_or_the_popular_items():
    df = pd.DataFrame({"user": [("a", 1), ("a", 2), ("b", 1), ("b", 1)], "film": [7, 7, 8, 9]})
    learn = quiet(ranking_learner(RankingDataLoaders.from_df(df, valid_pct=0), ByCode()))
    learn.fit(1)
    with pytest.raises(ValueError, match=r"user \('c', 1\) is unknown.*popular"):
        recommend(learn, ("c", 1))
    best = recommend(learn, [("c", 1), ("a", 1)], 2, unknown="popular")
    assert best.film.tolist() == [7, 8, 8, 9] and best.score.isna().tolist() == [True, True, False, False]
    assert best.user.tolist() == [("c", 1)] * 2 + [("a", 1)] * 2


def test_interpretation_names_users_by_their_ids(monkeypatch):
    df = pd.DataFrame({"user": [2, 2, 1, 1, 9, 9, 9], "film": list("abadabc"), "late": [0, 1, 0, 1, 0, 0, 1]})
    learn = quiet(ranking_learner(RankingDataLoaders.from_df(df, valid_col="late"), ByCode()))
    interp = Interpretation.from_learner(learn)
    _, places, users = interp.top_losses(1, items=True)
    assert users == [1]
    shown = []
    monkeypatch.setattr("fastai_varlen.collab.loaders.display_df", shown.append)
    interp.show_results(places)
    assert shown[0].values.tolist() == [["1", "d", "b, c, d"]]


def test_held_out_rows_can_be_marked_or_come_later():
    df = tastes().assign(late=lambda df: df.time > 4)
    marked = quiet(ranking_learner(RankingDataLoaders.from_df(df, valid_col="late"), ByCode()))
    early = quiet(ranking_learner(RankingDataLoaders.from_df(df[~df.late], valid_pct=0), ByCode()))
    assert marked.dls.valid.n_positives.tolist() == [2] * 40
    np.testing.assert_allclose(early.validate(dl=early.dls.test_dl(df[df.late][::-1])), marked.validate())
    with pytest.raises(ValueError, match="only True and False"):
        RankingDataLoaders.from_df(df, valid_col="time")
    with pytest.raises(ValueError, match="to spare for validation"):
        RankingDataLoaders.from_df(df[df.time == 0])


def test_an_export_holds_no_interaction_unless_asked_and_says_what_to_pass(tmp_path):
    sizes = []
    for n_seen in (2, 90):
        df = pd.DataFrame([(u, (u + t) % 100) for u in range(100) for t in range(n_seen)])
        (learn := quiet(ranking_learner(RankingDataLoaders.from_df(df, val_n_neg=5, ahead=True)))).export()
        sizes.append((tmp_path / "export.pkl").stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 1000
    loaded = load_learner("export.pkl")
    with pytest.raises(ValueError, match="`exclude=`.*`exclude=None`.*`export_seen=True`"):
        recommend(loaded, 0)
    pd.testing.assert_frame_equal(recommend(loaded, [3, 0], exclude=df), recommend(learn, [3, 0]))
    pd.testing.assert_frame_equal(recommend(loaded, 0, exclude=None), recommend(learn, 0, exclude=None))
