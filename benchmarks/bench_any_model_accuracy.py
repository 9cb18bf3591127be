"""What an unchanged tsai model learns in a plain `Learner`, packed and in each way of making a rectangle."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial

from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from torch import nn
from tsai.models.FCN import FCN
from tsai.models.XResNet1d import xresnet1d18

from benchmarks.bench_sensors import Archive
from benchmarks.bench_training import N_TRAIN, pitches
from benchmarks.harness import Table
from fastai_varlen.all import Interpolate, RepeatPad, SeqDataLoaders, VarLenCallback

PITCH_EPOCHS, PLAID_EPOCHS, LR = 6, 20, 3e-3
WAYS = "Packed, the default", "Padded", "`RepeatPad()`", "`Interpolate(size)`"


def score(make: Callable[[], nn.Module], data: tuple, way: str, size: int, epochs: int, seed: int) -> float:
    """The test accuracy in percent. `data` has the items, their labels, and how many of the first are trained on."""
    set_seed(seed)
    xs, ys, n_train = data
    pad = {WAYS[2]: RepeatPad(), WAYS[3]: Interpolate(size)}.get(way)
    splits = range(n_train), [], range(n_train, len(xs))
    dls = SeqDataLoaders.from_arrays(xs, ys, splits=splits, pad=pad, bs=32, mix=1, seed=seed)
    learn = Learner(dls, make(), metrics=accuracy, cbs=[VarLenCallback(pack=False)] if way == "Padded" else [])
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, LR)
        return 100 * learn.validate(2)[1]


def listed(scores: Sequence[float]) -> str:
    return ", ".join(f"{one:.1f}" for one in scores)


def run() -> list[Table]:
    warnings.simplefilter("ignore")  # tsai's
    pitch, plaid = {"Data and model": "Pitch by length, `FCN`"}, {"Data and model": "PLAID, `xresnet1d18`"}
    archive = Archive.load("PLAID")
    archive.xs = [(x - x.mean()) / x.std() for x in archive.xs]
    size = int(statistics.median(x.shape[-1] for x in archive.xs))
    data = [(*pitches(seed, True), N_TRAIN) for seed in range(3)]
    for way in WAYS:
        fcn = partial(FCN, 1, 4, layers=[32] * 3)
        pitch[way] = listed([score(fcn, one, way, 60, PITCH_EPOCHS, seed) for seed, one in enumerate(data)])
        net, one = partial(xresnet1d18, 1, 11, widen=0.25), (archive.xs, archive.ys, archive.n_train)
        plaid[way] = listed([score(net, one, way, size, PLAID_EPOCHS, seed) for seed in range(2)])
    method = (
        f"Test accuracy in percent for each seed, of tsai's `FCN(layers=[32, 32, 32])` after {PITCH_EPOCHS} epochs and "
        f"its `xresnet1d18(widen=0.25)` after {PLAID_EPOCHS}, of `fit_one_cycle` at {LR} in a plain `Learner`. "
        "All train on random batches of 32, and are tested on batches of like length. PLAID has its official split, "
        "and each item is standardised, since their spreads span six orders of magnitude. `size` is the median length. "
        "The PLAID model is small and briefly trained, so compare the ways with each other."
    )
    return [Table("What another library's model learns", method, [pitch, plaid])]
