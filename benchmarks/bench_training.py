"""What each way of batching learns where length gives the label away."""

from __future__ import annotations

import contextlib
import io

import numpy as np
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed

from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, VarLenCallback
from fastai_varlen.demo import stock_model

N_TRAIN, N_TEST, PITCH_EPOCHS, SEEDS = 640, 1000, 6, range(3)


def pitches(seed: int, tied: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Noisy sines in four classes of pitch. If `tied`, each class has a range of lengths to itself."""
    rng = np.random.default_rng(seed)
    ys, unrelated = rng.integers(0, 4, (2, N_TRAIN + N_TEST))
    lens = 16 + 22 * (ys if tied else unrelated) + rng.integers(0, 22, len(ys))
    waves = (np.sin((0.5 + 0.12 * y) * np.arange(n) + rng.uniform(0, 2 * np.pi)) for y, n in zip(ys, lens))
    return [wave + rng.normal(0, 0.7, (1, len(wave))) for wave in waves], ys


def pitch_accuracy(seed: int, tied: bool, pack: bool | None, mix: float | None) -> float:
    set_seed(seed)
    splits = range(N_TRAIN), [], range(N_TRAIN, N_TRAIN + N_TEST)
    dls = SeqDataLoaders.from_arrays(*pitches(seed, tied), splits=splits, bs=32, seed=seed, mix=mix)
    learn = Learner(dls, stock_model(1, 4), metrics=accuracy, cbs=VarLenCallback(pack=pack))
    learn.fit_one_cycle(PITCH_EPOCHS, 3e-3)
    return 100 * learn.validate(2)[1]


def pitch_by_length() -> Table:
    ways = {"Packed, the default": (None, None), "Bucketed": (False, None), "Random, padded": (False, 1)}
    rows = [
        {"Length gives the label": "yes" if tied else "no"}
        | {name: ", ".join(f"{pitch_accuracy(seed, tied, *way):.1f}" for seed in SEEDS) for name, way in ways.items()}
        for tied in (True, False)
    ]
    method = (
        "Pitch by length, generated: class `y` of 0 to 3 has `16 + 22y + (0..21)` steps of "
        f"`sin((0.5 + 0.12y) t + phase)`, plus noise of 0.7, with {N_TRAIN} items to train on and {N_TEST:,} to test. "
        "In the last row the lengths are drawn apart from the class. The demo's CNN, which has BatchNorm, in "
        f"a plain `Learner` at `bs=32`, for {PITCH_EPOCHS} epochs of `fit_one_cycle` at 0.003. The last two columns "
        "have `pack=False`. Test accuracy in percent, for each of three seeds."
    )
    return Table("What padding and bucketing cost when length predicts the label", method, rows)


def run() -> list[Table]:
    with contextlib.redirect_stdout(io.StringIO()):
        return [pitch_by_length()]
