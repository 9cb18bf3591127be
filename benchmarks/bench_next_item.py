"""Recommenders under one protocol: popularity, BPR with uniform and with hard negatives, and the next-item models."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
import torch
from fastai.callback.schedule import fit_one_cycle  # noqa: F401 (adds the method)
from fastai.learner import Learner
from fastai.torch_core import set_seed
from torch import nn

from benchmarks.bench_collab import CREDIT, SEEDS, movielens
from benchmarks.harness import Table
from fastai_varlen.all import HistoryDataLoaders, HitAtK, NDCGAtK, RankingDataLoaders, ranking_learner


class Popularity(nn.Module):
    def __init__(self, counts: np.ndarray):
        super().__init__()
        self.counts = nn.Parameter(torch.tensor(counts, dtype=torch.float32))

    def forward(self, user: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return self.counts[items]


def by_user(df: pd.DataFrame, seed: int, popular: bool = False, **kwargs) -> Learner:
    dls = RankingDataLoaders.from_df(df, time_col="time", split="leave_one_out", test_pct=0.1, seed=seed, **kwargs)
    return ranking_learner(dls, Popularity(dls.popularity) if popular else None, metrics=[HitAtK(), NDCGAtK()])


def by_history(df: pd.DataFrame, seed: int, model: str | None = None) -> Learner:
    return ranking_learner(HistoryDataLoaders.from_df(df, time_col="time", seed=seed), model)


MODELS = {
    "Most popular": (partial(by_user, popular=True), 0),
    "BPR, a uniform negative": (by_user, 20),
    "BPR, the hardest of 2 (`n_candidates=2`)": (partial(by_user, n_candidates=2), 20),
    "Next item, transformer (the default)": (by_history, 8),
    'Next item, `"gru"`': (partial(by_history, model="gru"), 8),
}


def scores(df: pd.DataFrame, make, epochs: int, seed: int) -> list[float]:
    """Hit@10 on validation, then Hit@10 and NDCG@10 on the test part."""
    set_seed(seed)
    learn = make(df, seed)
    with learn.no_bar(), learn.no_logging():
        if epochs:
            learn.fit_one_cycle(epochs)
        return [learn.validate()[1], *learn.validate(ds_idx=2)[1:]]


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
        "three seeds. With 943 users, the standard error of a Hit@10 is about 0.012."
    )
    return [Table("The next film on MovieLens 100K", method, rows)]
