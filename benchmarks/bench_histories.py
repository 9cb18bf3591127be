"""An epoch of next-item training: a target at every step, against a row for each prefix."""

from __future__ import annotations

from functools import partial

import torch
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from benchmarks.bench_collab import CREDIT, movielens
from benchmarks.harness import Table, alternate
from fastai_varlen.all import HistoryDataLoaders, HistoryDL, NextItemTransformer, VarLenCallback, ranking_learner

EVERY, PREFIX_BS = 4, 128


class AfterLastStep(nn.Module):
    """The same network, scoring the catalogue only after each row's last step."""

    def __init__(self, model: NextItemTransformer):
        super().__init__()
        self.model = model

    def forward(self, history: torch.Tensor, lens: torch.Tensor) -> torch.Tensor:
        self.model.training = False  # its layers go on with their dropout
        return self.model(history, history[:, :0], lens)


def train_epoch(learn: Learner) -> None:
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-3)


def run() -> list[Table]:
    df = movielens()
    some = df[df.user % EVERY == 0]
    dls = HistoryDataLoaders.from_df(some, time_col="time", items=df.item.unique(), seed=0)
    train, valid, _ = dls.parts
    prefixes = DataLoaders(HistoryDL(train, PREFIX_BS, shuffle=True, seed=0), HistoryDL(valid, PREFIX_BS))
    model = AfterLastStep(NextItemTransformer(dls.catalog))
    learners = {
        "A row for each prefix (`HistoryDL`)": Learner(prefixes, model, CrossEntropyLossFlat(), cbs=VarLenCallback()),
        "A target at every step (`HistoryDataLoaders`)": ranking_learner(dls),
    }
    steps = prefixes.train.lens.sum(), dls.train.windows.lens.sum()
    seconds = alternate({name: partial(train_epoch, learn) for name, learn in learners.items()}, 3, warm_up=False)
    peer = next(iter(seconds.values()))
    rows = [
        {"Rows": name, "Steps in an epoch": f"{n:,}", "An epoch": f"{time:.1f} s", "Speed-up": f"{peer / time:.0f}×"}
        for (name, time), n in zip(seconds.items(), steps)
    ]
    method = (
        f"Every fourth user of {CREDIT}, with all films. Both train the default transformer on the same targets, "
        f"with histories of up to 50 films and a full softmax. Prefixes are bucketed, {PREFIX_BS} in a batch. An epoch "
        "includes validation. Medians of three alternating rounds."
    )
    return [Table("An epoch of next-item training", method, rows)]
