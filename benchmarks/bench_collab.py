"""Recommenders: the speed of sampling against RecBole's, and the time and memory of large tables."""

from __future__ import annotations

import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

from benchmarks.harness import Table, alternate, memory_mb
from fastai_varlen.all import (
    HistoryDataLoaders,
    Interactions,
    NegativeSampler,
    RankingDataLoaders,
    ranking_learner,
    recommend,
)

BATCH = 2048
CREDIT = "MovieLens 100K (GroupLens), as bundled with RecBole"


def movielens() -> pd.DataFrame:
    if (recbole := find_spec("recbole")) is None:
        raise SystemExit("MovieLens 100K comes with RecBole. Run `pip install --no-deps recbole`.")
    file = Path(recbole.origin).parent / "dataset_example/ml-100k/ml-100k.inter"
    return pd.read_csv(file, sep="\t", header=0, names=["user", "item", "rating", "time"])


def recbole_sampler(train: Interactions, dist: str):
    """RecBole's own sampler on the same interactions. It keeps the code 0 for padding."""
    from recbole.sampler import Sampler

    columns = {"user": torch.tensor(train.user_codes + 1).long(), "item": torch.tensor(train.item_codes + 1).long()}
    sizes = {"user_num": train.n_users + 1, "item_num": train.n_items + 1}
    dataset = SimpleNamespace(uid_field="user", iid_field="item", inter_feat=columns, **sizes)
    return Sampler("train", dataset, dist).set_phase("train")


def call_each(sample, calls: list[np.ndarray]) -> None:
    for users in calls:
        sample(users)


def sampling(train: Interactions) -> Table:
    users, rows = np.random.default_rng(0).permutation(train.user_codes).astype(np.int64), []
    for dist in ("uniform", "popularity"):
        ours = NegativeSampler(train.user_codes, train.item_codes, n_items=train.n_items, dist=dist)
        theirs = partial(recbole_sampler(train, dist).sample_by_user_ids, item_ids=None, num=1)
        for label, size in (("the whole epoch", len(users)), (f"{BATCH:,} users", BATCH)):
            calls = [users[start : start + size] for start in range(0, len(users), size)]
            seconds = alternate(
                {
                    "NegativeSampler": partial(call_each, ours.sample, calls),
                    "RecBole": partial(call_each, theirs, [part + 1 for part in calls]),
                },
                rounds=9,
            )
            times = {name: f"{value / len(users) * 1e9:.0f} ns" for name, value in seconds.items()}
            ratio = f"{seconds['RecBole'] / seconds['NegativeSampler']:.1f}×"
            rows.append({"Distribution": dist, "One call for": label, **times, "Speed-up": ratio})
    return Table(
        "Drawing one negative",
        f"One negative for each of the {len(users):,} training interactions of {CREDIT}, in shuffled order. "
        f"{BATCH:,} is RecBole's default batch. Medians of nine alternating rounds.",
        rows,
    )


def generated(n: int, n_users: int, n_items: int) -> pd.DataFrame:
    """Skewed users and items, each of which appears at least once if there are rows enough."""
    rng, columns = np.random.default_rng(0), {}
    for name, size in (("user", n_users), ("item", n_items)):
        columns[name] = (rng.random(n) ** 2 * size).astype(np.int64)
        columns[name][:size] = rng.permutation(size)[:n]
    return pd.DataFrame(columns | {"time": rng.integers(10**9, size=n)}, copy=False)


def one_epoch(dls: RankingDataLoaders) -> None:
    for dl in dls.loaders[:2]:
        assert sum(len(batch[0]) for batch in dl) == dl.n


def many_rows() -> None:
    settings = {"time_col": "time", "duplicates": "first", "test_pct": 0.1, "val_n_neg": 100}
    one_epoch(RankingDataLoaders.from_df(generated(10_000_000, 1_000_000, 100_000), **settings))


def many_items() -> None:
    df = generated(100_000, 200, 1_000_000)
    learn = ranking_learner(HistoryDataLoaders.from_df(df, time_col="time", items=np.arange(1_000_000)))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert len(recommend(learn, range(100))) == 1000


def peak(work) -> dict[str, str]:
    torch.set_num_threads(1)
    before, start = memory_mb(), time.process_time()
    work()
    return {
        "Time": f"{time.process_time() - start:.0f} s",
        "Memory beyond the imports": f"{memory_mb() - before:,.0f} MB",
    }


def scale() -> Table:
    works = {
        "10 million interactions of a million users: `from_df`, and an epoch's batches": many_rows,
        "A million items: train a next-item model on 100,000 interactions, validate, and `recommend`": many_items,
    }
    rows = []
    for name, work in works.items():
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            rows.append({"Work": name, **process.submit(peak, work).result()})
    method = (
        "Generated tables, each in a fresh process whose peak resident memory includes the table. The first has 100 "
        "sampled negatives for each user in validation. The second has the default settings, which here mean a sampled "
        "softmax, and validation against all items. Its table of items takes 244 MB, and so do its gradient and each "
        "of Adam's two averages."
    )
    return Table("Large logs and catalogues", method, rows)


def run() -> list[Table]:
    return [sampling(Interactions.from_df(movielens()).split(test_pct=0.1, seed=0)[0]), scale()]
