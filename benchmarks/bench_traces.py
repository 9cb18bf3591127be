"""The memory that windows over a mapped trace take."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import Ragged, SeqDataLoaders

TRACE_BYTES, WINDOW = 10**9, 512


def window_epoch(folder: Path, per_step: bool) -> dict[str, str]:
    before = memory_mb("RssAnon")
    ys = [np.load(folder / "labels.npy", mmap_mode="r")] if per_step else ["walking"]
    dls = SeqDataLoaders.from_arrays(Ragged.load(folder / "trace"), ys, window=WINDOW, valid_pct=0, num_workers=0)
    peak = max(memory_mb("RssAnon") for _ in dls.train)
    return {
        "Labels": "One at each step, mapped" if per_step else "One for the trace",
        "Windows": f"{dls.train.n:,}",
        "After the imports": f"{before:.0f} MB",
        "Peak": f"{peak:.0f} MB",
        "Added": f"{peak - before:.0f} MB",
    }


def window_memory() -> Table:
    steps, rows = TRACE_BYTES // (8 * 4), []
    with TemporaryDirectory() as name:
        Ragged.write([np.ones((8, steps), np.float32)], Path(name) / "trace")
        np.save(Path(name) / "labels.npy", np.arange(steps) // 1000 % 2)
        for per_step in (False, True):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
                rows.append(process.submit(window_epoch, Path(name), per_step).result())
    return Table(
        "Windows over a mapped trace",
        f"Anonymous memory (`RssAnon`) of a fresh process, read after every batch of one epoch of windows of "
        f"{WINDOW} steps over a `Ragged` store of {TRACE_BYTES / 1e9:g} GB: one trace of 8 channels.",
        rows,
    )


def run() -> list[Table]:
    return [window_memory()]
