"""The demo's comparison on the Asterisk prompts, over three seeds."""

from __future__ import annotations

import contextlib
import io
import warnings

import numpy as np

from benchmarks.data import asterisk_folder
from benchmarks.harness import Table
from fastai_varlen.demo import Trial, compare, folder_data

SEEDS = (0, 1, 2)


def run() -> list[Table]:
    trials: dict[str, list[Trial]] = {}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        xs, labels = folder_data(asterisk_folder())
        for seed in SEEDS:
            for trial in compare(xs, labels, seed=seed):
                trials.setdefault(trial.name, []).append(trial)
    seconds = {name: float(np.median([run.seconds for run in runs])) for name, runs in trials.items()}
    rows = [
        {
            "Batches": name,
            "Waste": f"{np.mean([run.report.stats.waste for run in runs]):.1%}",
            "Repeat": f"{np.mean([run.report.stats.repeat for run in runs]):.1%}",
            "Seconds": f"{seconds[name]:.1f}",
            "Speed-up": f"{seconds['random, padded'] / seconds[name]:.1f}×",
            "Accuracy": f"{np.mean([run.accuracy for run in runs]):.1%}",
            "Each seed": ", ".join(f"{100 * run.accuracy:.1f}" for run in runs),
        }
        for name, runs in trials.items()
    ]
    method = (
        f"What `varlen-demo` does on the {len(xs):,} Asterisk prompts that are not empty: the default CNN tells five "
        "voices apart from 40 mel bands, for three epochs at `bs=32` with a random fifth held out, on one thread. "
        "The buckets also have a `budget` of four mean batches, which splits the longest few. "
        "Seconds are the median of three seeds and include validation; accuracy is their mean. Interpolation goes to "
        "the median length, so it throws away most of a long recording, which this task survives."
    )
    return [Table("Three ways to batch the Asterisk prompts", method, rows)]
