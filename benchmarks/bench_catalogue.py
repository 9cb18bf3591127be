"""The memory that next-item recommendation takes with a million items."""

from __future__ import annotations

import numpy as np
import pandas as pd
from fastai.torch_core import set_seed

from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import HistoryDataLoaders, ranking_learner, recommend

N_ITEMS, N_USERS, N_ROWS, N_ASKED = 1_000_000, 200, 100_000, 100


def generated() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    users, items = ((rng.random(N_ROWS) ** 2 * size).astype(np.int64) for size in (N_USERS, N_ITEMS))
    return pd.DataFrame({"user": users, "item": items, "time": np.arange(N_ROWS)})


def run() -> list[Table]:
    set_seed(0)
    rows = []

    def note(step: str) -> None:
        rows.append({"Step": step, "Peak so far": f"{memory_mb():,.0f} MB"})

    note("Import")
    df = generated()
    dls = HistoryDataLoaders.from_df(df, time_col="time", duplicates="first", items=np.arange(N_ITEMS))
    learn = ranking_learner(dls)
    note("`from_df` and `ranking_learner`")
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    note("An epoch, and validation against all items")
    histories = dls.parts[0].to_df().groupby("user").item.agg(list)[:N_ASKED]
    for who, asked in (("users", histories.index), ("histories", histories)):
        assert len(recommend(learn, **{who: asked})) == 10 * N_ASKED
        note(f"`recommend` for {N_ASKED} {who}")
    method = (
        f"Generated: {N_ROWS:,} interactions of {N_USERS} users with a catalogue of {N_ITEMS:,} items. Default "
        f"settings, which here mean a sampled softmax with {dls.train.n_neg} negatives. The peak is the resident "
        "memory of a fresh process. The table of items takes 244 MB, and so do its gradient and each of Adam's two "
        "averages."
    )
    return [Table("A million items", method, rows)]
