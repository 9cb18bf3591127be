"""A million items, and a store that is read from disk."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.bench_loading import one_epoch
from benchmarks.data import heavy_tail
from benchmarks.harness import Table, alternate, memory_mb
from fastai_varlen.all import Ragged, SeqDataLoaders

STORE_BYTES = 4e9
NOISE = np.random.default_rng(0).random((32, 8000), dtype=np.float32)


def mapped_store(channels: int) -> dict[str, str]:
    lens = heavy_tail(int(STORE_BYTES / 4 / channels / heavy_tail().mean() * 1.02))
    with TemporaryDirectory() as folder:
        store = Path(folder) / "store"
        Ragged.write((NOISE[:channels, :n] for n in lens), store)
        dls = SeqDataLoaders.from_arrays(Ragged.load(store), lens % 5, valid_pct=0, bs=64)
        peak = max(memory_mb("RssAnon") for _ in dls.train)
        size = sum(file.stat().st_size for file in store.iterdir())
    return {"Channels": str(channels), "Items": f"{len(lens):,}", "Store": f"{size / 1e9:.2f} GB", "peak": str(peak)}


def growth() -> list[dict[str, str]]:
    loaders = {}
    for n in (100_000, 1_000_000):
        lens = heavy_tail(n)
        loaders[n] = SeqDataLoaders.from_arrays([NOISE[0, :k] for k in lens], lens % 5, valid_pct=0, bs=64).train
    seconds = alternate({str(n): partial(one_epoch, dl) for n, dl in loaders.items()})
    times = {n: seconds[str(n)] / n * 1e6 for n in loaders}
    return [
        {"Items": f"{n:,}", "µs an item": f"{t:.2f}", "Ratio": f"{t / times[100_000]:.2f}"} for n, t in times.items()
    ]


def run() -> list[Table]:
    imports, stores = memory_mb("RssAnon"), [mapped_store(32), mapped_store(1)]
    for row in stores:
        row["Anonymous memory"] = f"{float(row.pop('peak')) - imports:.0f} MB"
    return [
        Table(
            "A memory-mapped store",
            "Heavy tail items are streamed to disk with `Ragged.write`, and `from_arrays` then runs one shuffled epoch "
            "at `bs=64`. The figure is the most `RssAnon` after any batch, less that after the imports.",
            stores,
        ),
        Table(
            "From 100,000 items to a million",
            "One epoch of `from_arrays` on Heavy tail items with one axis, at `bs=64` with no workers, planning "
            "included; medians of five alternating rounds.",
            growth(),
        ),
    ]
