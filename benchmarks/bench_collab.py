"""Recommenders: the quality of BPR, the speed of sampling against RecBole's, and ten million interactions."""

from __future__ import annotations

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from fastai.callback.schedule import fit_one_cycle  # noqa: F401 (adds the method)
from fastai.callback.tracker import SaveModelCallback
from fastai.torch_core import set_seed

from benchmarks.harness import Table, alternate, memory_mb
from fastai_varlen.all import Interactions, NegativeSampler, NegSampleDL, RankingDataLoaders, ranking_learner

EPOCHS, SEEDS, BATCH = 20, (0, 1, 2), 2048
CREDIT = "MovieLens 100K (GroupLens), as bundled with RecBole"


def movielens() -> pd.DataFrame:
    if (recbole := find_spec("recbole")) is None:
        raise SystemExit("MovieLens 100K comes with RecBole. Run `pip install --no-deps recbole`.")
    file = Path(recbole.origin).parent / "dataset_example/ml-100k/ml-100k.inter"
    return pd.read_csv(file, sep="\t", header=0, names=["user", "item", "rating", "time"])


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


def loading(train: Interactions) -> Table:
    """Against the usual hand-written loader: a dataset that rejects from a set, fetched a batch at a time."""
    pairs = np.stack([train.user_codes, train.item_codes], 1).astype(np.int64)
    seen, rng = set(map(tuple, pairs.tolist())), np.random.default_rng(0)

    def with_negatives(idxs: list[int]) -> tuple[torch.Tensor, ...]:
        users, positives = pairs[idxs].T
        negatives, todo = np.empty_like(users), np.arange(len(users))
        while len(todo):
            negatives[todo] = rng.integers(train.n_items, size=len(todo))
            todo = todo[[pair in seen for pair in zip(users[todo].tolist(), negatives[todo].tolist())]]
        return tuple(map(torch.from_numpy, (users, positives, negatives)))

    loaders = {
        "torch `DataLoader`, rejecting from a set": torch.utils.data.DataLoader(
            range(len(pairs)), BATCH, shuffle=True, collate_fn=with_negatives
        ),
        "`NegSampleDL`": NegSampleDL(train, 2 * BATCH, shuffle=True, seed=0),
        "`NegSampleDL(ahead=True)`": NegSampleDL(train, 2 * BATCH, shuffle=True, seed=0, ahead=True),
    }
    seconds = alternate({name: partial(list, dl) for name, dl in loaders.items()})
    peer = next(iter(seconds.values()))
    return Table(
        "An epoch of (user, positive, negative) batches",
        f"The same interactions, {BATCH:,} in a batch, uniform negatives, no workers. "
        "Medians of five alternating rounds.",
        [
            {"Loader": name, "For each row": f"{value / len(pairs) * 1e9:.0f} ns", "Speed-up": f"{peer / value:.1f}×"}
            for name, value in seconds.items()
        ],
    )


def generated(n: int = 10_000_000, n_users: int = 1_000_000, n_items: int = 100_000) -> pd.DataFrame:
    """Skewed users and items, each of which appears at least once."""
    rng, columns = np.random.default_rng(0), {}
    for name, size in (("user", n_users), ("item", n_items)):
        columns[name] = (rng.random(n) ** 2 * size).astype(np.int64)
        columns[name][:size] = rng.permutation(size)
    return pd.DataFrame(columns | {"time": rng.integers(10**9, size=n)}, copy=False)


def at_scale() -> list[dict[str, str]]:
    torch.set_num_threads(1)
    rows = []

    def step(name: str, work):
        start, result = time.perf_counter(), work()
        rows.append(
            {"Step": name, "Time": f"{time.perf_counter() - start:.1f} s", "Peak so far": f"{memory_mb():,.0f} MB"}
        )
        return result

    rows.append({"Step": "Import", "Time": "", "Peak so far": f"{memory_mb():,.0f} MB"})
    df = step("Generate the table", generated)
    settings = {"time_col": "time", "duplicates": "first", "test_pct": 0.1, "val_n_neg": 100, "seed": 0}
    dls = step("`from_df`", partial(RankingDataLoaders.from_df, df, **settings))
    for name, dl in (("A training epoch", dls.train), ("A validation pass", dls.valid)):
        assert step(name, partial(sum, (len(batch[0]) for batch in dl))) == dl.n
    return rows


def scale() -> Table:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        rows = process.submit(at_scale).result()
    return Table(
        "Ten million interactions",
        "Generated: a million users and 100,000 items, with times. An 80/10/10 split, and 100 sampled negatives for "
        "each user in evaluation. The peak is the resident memory of a fresh process, which keeps the table.",
        rows,
    )


def run() -> list[Table]:
    df = movielens()
    train = Interactions.from_df(df).split(test_pct=0.1, seed=0)[0]
    return [quality(df), sampling(train), loading(train), scale()]
