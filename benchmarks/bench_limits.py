"""Inputs that could take all memory: each either runs or is refused, and soon."""

from __future__ import annotations

import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import soundfile
from fastai.interpret import Interpretation

import fastai_varlen.all as varlen
from benchmarks.harness import Table, memory_mb


def loaders(n_steps: int, channels: int = 1, **kwargs: object) -> varlen.SeqDataLoaders:
    rng = np.random.default_rng(0)
    xs = [rng.random((channels, n), dtype=np.float32) for n in [n_steps, *rng.integers(20, 200, 199)]]
    return varlen.SeqDataLoaders.from_arrays(xs, [0, 1] * 100, splits=(range(160), range(160, 200)), seed=0, **kwargs)


def fit(dls: varlen.SeqDataLoaders) -> None:
    with (learn := varlen.seq_learner(dls)).no_bar(), learn.no_logging():
        learn.fit(1)


def token(largest: int) -> None:
    xs = [np.arange(n) % 50 for n in range(20, 220)]
    xs[0][0] = largest
    fit(varlen.SeqDataLoaders.from_arrays(xs, [0, 1] * 100))


def top_losses() -> None:
    xs = [np.ones(n, np.float32) for n in [100_000, *range(20, 220)]]
    splits = range(41, 201), range(41)
    dls = varlen.SeqDataLoaders.from_arrays(xs, np.arange(201) % 2, splits=splits, budget=100_000)
    with varlen.seq_learner(dls).no_bar() as learn:
        Interpretation.from_learner(learn).plot_top_losses(41)


def windows(**kwargs: float) -> None:
    with TemporaryDirectory() as folder:
        for at in range(10):
            Path(folder, "ab"[at % 2]).mkdir(exist_ok=True)
            soundfile.write(Path(folder, "ab"[at % 2], f"{at}.wav"), np.zeros(160_000), 16_000)
        varlen.WindowDataLoaders.from_folder(folder, bs=8, num_workers=0, **kwargs).one_batch()


def windows_of_arrays(window: int) -> None:
    fit(loaders(1000, window=window))


INPUTS: dict[str, Callable[[], object]] = {
    "One item of 10M steps: `SeqNormalize`": partial(loaders, 10**7, batch_tfms=varlen.SeqNormalize()),
    "The same with 6 channels": partial(loaders, 10**7, 6, batch_tfms=varlen.SeqNormalize()),
    "One item of 10M steps: `seq_learner`": lambda: varlen.seq_learner(loaders(10**7)),
    "One item of 10M steps: a padded batch of 64": lambda: loaders(10**7).train.batch_of(range(64)),
    "One item of 10M steps: `fit`": lambda: fit(loaders(10**7)),
    "One item of 10M steps: `fit` with `max_len=500`": lambda: fit(loaders(10**7, pad=varlen.PadBatch(max_len=500))),
    "One item of 10M steps: `show_batch`": lambda: (dl := loaders(10**7).train).show_batch(dl.batch_of([0, 1])),
    "A token id of 10⁷: `fit`": partial(token, 10**7),
    "A token id of 10⁹: `fit`": partial(token, 10**9),
    "`plot_top_losses` of 41 items, one as long as the budget of 100,000": top_losses,
    "Windows with `secs=1e9`": partial(windows, secs=1e9),
    "Windows with `secs=86_400`, on recordings of 10 s": partial(windows, secs=86_400),
    "Arrays with `window=10**9`: `fit`": partial(windows_of_arrays, 10**9),
    "Windows with `hop_secs=1e-9`": partial(windows, secs=1, hop_secs=1e-9),
}


def attempt(name: str) -> dict[str, str]:
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))  # an input that runs away ends the benchmark
    warnings.simplefilter("ignore")
    plt.switch_backend("Agg")
    start, outcome = time.process_time(), "Runs"
    try:
        INPUTS[name]()
    except ValueError as error:
        outcome = "Refused"
        print(f"{name}: {error}")
    seconds = time.process_time() - start
    return {"Input": name, "Outcome": outcome, "Peak memory": f"{memory_mb():,.0f} MB", "CPU seconds": f"{seconds:.1f}"}


def run() -> list[Table]:
    rows = []
    for name in INPUTS:
        with ProcessPoolExecutor(1, mp_context=get_context("fork")) as process:
            rows.append(process.submit(attempt, name).result())
    method = (
        "Each input has a forked process of its own, and default settings unless the row says otherwise. The long item "
        "lies among 199 of 20 to 200 steps. Memory is the process's peak resident size, with the imports and the data."
    )
    return [Table("Inputs that could take all memory", method, rows)]
