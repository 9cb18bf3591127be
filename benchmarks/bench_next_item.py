"""Recommenders under one protocol: popularity, BPR with uniform and with hard negatives, and the next-item models."""

from __future__ import annotations

import tempfile
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import pandas as pd
from fastai.callback.schedule import fit_one_cycle  # noqa: F401 (adds the method)
from fastai.callback.tracker import SaveModelCallback
from fastai.learner import Learner
from fastai.torch_core import set_seed

from benchmarks.bench_collab import CREDIT, movielens
from benchmarks.harness import Table
from fastai_varlen.all import HistoryDataLoaders, HitAtK, NDCGAtK, RankingDataLoaders, ranking_learner

EPOCHS, SEEDS = 20, (0, 1)


def by_user(df: pd.DataFrame, seed: int, model: str | None = None, **kwargs) -> Learner:
    dls = RankingDataLoaders.from_df(df, time_col="time", split="leave_one_out", test_pct=0.1, seed=seed, **kwargs)
    return ranking_learner(dls, model, metrics=[HitAtK(), NDCGAtK()])


def by_history(df: pd.DataFrame, seed: int, model: str | None = None) -> Learner:
    return ranking_learner(HistoryDataLoaders.from_df(df, time_col="time", seed=seed), model)


MODELS = {
    'Most popular (`"popular"`)': (partial(by_user, model="popular"), 0),
    "BPR, a uniform negative": (by_user, 20),
    "BPR, the hardest of 2 (`n_candidates=2`)": (partial(by_user, n_candidates=2), 20),
    'Next item, `"transformer"`': (partial(by_history, model="transformer"), 8),
    'Next item, `"gru"` (the default)': (by_history, 8),
}


def scores(df: pd.DataFrame, make, epochs: int, seed: int) -> list[float]:
    """Hit@10 on validation, then Hit@10 and NDCG@10 on the test part."""
    set_seed(seed)
    learn = make(df, seed)
    with learn.no_bar(), learn.no_logging():
        if epochs:
            learn.fit_one_cycle(epochs)
        return [learn.validate()[1], *learn.validate(ds_idx=2)[1:]]


def train_bpr(df: pd.DataFrame, seed: int) -> tuple[int, float, float]:
    """The epoch with the best validation NDCG, and its Recall and NDCG on the test part."""
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        dls = RankingDataLoaders.from_df(df, valid_pct=0.1, test_pct=0.1, seed=seed, path=folder)
        learn = ranking_learner(dls, n_factors=64)
        with learn.no_bar(), learn.no_logging(), redirect_stdout(None):
            learn.fit_one_cycle(EPOCHS, cbs=SaveModelCallback("ndcg@10"))
            best = int(np.argmax([values[-1] for values in learn.recorder.values]))
            _, recall, ndcg = learn.validate(ds_idx=2)
    return best + 1, recall, ndcg


def quality(df: pd.DataFrame) -> Table:
    runs = {seed: train_bpr(df, seed) for seed in SEEDS}
    results = [(f"Seed {seed}", *run) for seed, run in runs.items()]
    results.append(("Mean", "", *np.mean([run[1:] for run in runs.values()], 0)))
    results.append(("RecBole's BPR, as its README reports", "", 0.2368, 0.2768))
    return Table(
        "BPR on MovieLens 100K",
        f"{CREDIT}. `ranking_learner` with its defaults and 64 factors, {EPOCHS} epochs of `fit_one_cycle`, a random "
        "80/10/10 split of each user's interactions, and full ranking. The epoch with the best validation NDCG@10 is "
        "tested. RecBole's figures were not rerun, and come from another random split.",
        [
            {"Run": name, "Epoch": str(epoch), "Test Recall@10": f"{recall:.4f}", "Test NDCG@10": f"{ndcg:.4f}"}
            for name, epoch, recall, ndcg in results
        ],
    )


def run() -> list[Table]:
    df, rows = movielens(), []
    for name, (make, epochs) in MODELS.items():
        valid, hit, ndcg = np.transpose([scores(df, make, epochs, seed) for seed in (SEEDS if epochs else SEEDS[:1])])
        rows.append(
            {
                "Model": name,
                "Epochs": str(epochs or ""),
                "Validation Hit@10": f"{valid.mean():.3f}",
                "Test Hit@10": f"{hit.mean():.3f}",
                "By seed": ", ".join(f"{one:.3f}" for one in hit) if epochs else "",
                "Test NDCG@10": f"{ndcg.mean():.3f}",
            }
        )
    method = (
        f"{CREDIT}. Each user's last film is for the test, and the one before for validation. All films are ranked, "
        "but for those that the user has in an earlier part, and a tie counts against the model. `ranking_learner` "
        "with its defaults, which were chosen on validation, and `fit_one_cycle`. The last epoch is tested. Means of "
        "two seeds. With 943 users, the standard error of a Hit@10 is about 0.012."
    )
    return [Table("The next film on MovieLens 100K", method, rows), quality(df)]
