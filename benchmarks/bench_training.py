"""What each way of batching learns: on the Asterisk prompts, and where length gives the label away."""

from __future__ import annotations

import contextlib
import io
import warnings

import numpy as np
from fastai.metrics import accuracy
from fastai.torch_core import set_seed

from benchmarks.data import asterisk_folder
from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, seq_learner
from fastai_varlen.demo import WAYS, Trial, compare, folder_data

N_TRAIN, N_TEST, PITCH_EPOCHS = 640, 1000, 6


def voices() -> Table:
    trials: dict[str, list[Trial]] = {}
    xs, labels = folder_data(asterisk_folder())
    for seed in range(3):
        for trial in compare(xs, labels, seed=seed, ways=WAYS):
            trials.setdefault(trial.name, []).append(trial)
    rows = [
        {
            "Batches": name,
            "Waste": f"{np.mean([run.report.stats.waste for run in runs]):.1%}",
            "Repeat": f"{np.mean([run.report.stats.repeat for run in runs]):.1%}",
            "Accuracy": f"{np.mean([run.accuracy for run in runs]):.1%}",
            "Each seed": ", ".join(f"{100 * run.accuracy:.1f}" for run in runs),
        }
        for name, runs in trials.items()
    ]
    method = (
        f"What `varlen-demo` does on the {len(xs):,} Asterisk prompts that are not empty: the default CNN tells five "
        "voices apart from 40 mel bands, for three epochs of `fit_one_cycle` at 0.003, at `bs=32`, with a random fifth "
        "held out. Packed is the default, and its waste is the gaps between items. Interpolation goes to the median "
        "length, so it throws away most of a long recording, which this task survives."
    )
    return Table("Four ways to batch the Asterisk prompts", method, rows)


def pitches(seed: int, tied: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Noisy sines in four classes of pitch. If `tied`, each class has a range of lengths to itself."""
    rng = np.random.default_rng(seed)
    ys, unrelated = rng.integers(0, 4, (2, N_TRAIN + N_TEST))
    lens = 16 + 22 * (ys if tied else unrelated) + rng.integers(0, 22, len(ys))
    waves = (np.sin((0.5 + 0.12 * y) * np.arange(n) + rng.uniform(0, 2 * np.pi)) for y, n in zip(ys, lens))
    return [wave + rng.normal(0, 0.7, len(wave)) for wave in waves], ys


def pitch_accuracy(seed: int, tied: bool, norm: str, pack: bool | None) -> float:
    set_seed(seed)
    splits = range(N_TRAIN), [], range(N_TRAIN, N_TRAIN + N_TEST)
    dls = SeqDataLoaders.from_arrays(*pitches(seed, tied), splits=splits, bs=32, seed=seed)
    learn = seq_learner(dls, config={"norm": norm}, metrics=accuracy, pack=pack)
    learn.fit_one_cycle(PITCH_EPOCHS, 3e-3)
    return 100 * learn.validate(2)[1]


def pitch_by_length() -> Table:
    rows = []
    for tied, norm in ((True, "step"), (True, "batch"), (False, "step")):
        row = {"Length gives the label": "yes" if tied else "no", "Norm": f'`"{norm}"`'}
        for name, pack in (("Packed, the default", None), ("Bucketed, `pack=False`", False)):
            row[name] = ", ".join(f"{pitch_accuracy(seed, tied, norm, pack):.1f}" for seed in range(5))
        rows.append(row)
    method = (
        "Pitch by length, generated: class `y` of 0 to 3 has `16 + 22y + (0..21)` steps of "
        f"`sin((0.5 + 0.12y) t + phase)`, plus noise of 0.7, with {N_TRAIN} items to train on and {N_TEST:,} to test. "
        'In the last row the lengths are drawn apart from the class. The default CNN (`"step"`) at `bs=32` '
        f"for {PITCH_EPOCHS} epochs of `fit_one_cycle` at 0.003. Test accuracy in percent, for each of five seeds."
    )
    return Table("What bucketing costs when length predicts the label", method, rows)


def run() -> list[Table]:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return [pitch_by_length(), voices()]
