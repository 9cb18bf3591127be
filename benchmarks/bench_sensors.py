"""The default learner on sensor data, and regression in any unit."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fastai.callback.schedule  # noqa: F401  Adds `fit_one_cycle`
import numpy as np
from fastai.learner import Learner
from fastai.metrics import R2Score, accuracy
from fastai.torch_core import set_seed

from benchmarks.bench_models import spread
from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, seq_learner

EPOCHS = {"PLAID": 40, "JapaneseVowels": 40, "GunPoint": 100, "ArrowHead": 100}
SEEDS, BS, LR, ROCKET_EPOCHS = range(3), 16, 3e-3, 20


@dataclass
class Archive:
    """A set's official training items, and then its test items."""

    xs: list[np.ndarray]
    ys: np.ndarray
    n_train: int

    @classmethod
    def load(cls, name: str) -> Archive:
        from aeon.datasets import load_from_ts_file

        package = Path(find_spec("sktime" if name == "PLAID" else "aeon").origin).parent
        files = [package / "datasets" / "data" / name / f"{name}_{split}.ts" for split in ("TRAIN", "TEST")]
        (train_xs, train_ys), (test_xs, test_ys) = (load_from_ts_file(str(file)) for file in files)
        return cls([*train_xs, *test_xs], np.concatenate([train_ys, test_ys]), len(train_xs))

    def trained(self, seed: int, epochs: int, **kwargs: Any) -> tuple[float, Learner]:
        """The test set's metric after the last epoch, which is the only time that the learner sees that set."""
        set_seed(seed)
        splits = (range(self.n_train), [], range(self.n_train, len(self.xs)))
        dls = SeqDataLoaders.from_arrays(self.xs, self.ys, splits=splits, seed=seed, bs=BS)
        learn = seq_learner(dls, metrics=R2Score() if self.ys.dtype.kind == "f" else accuracy, **kwargs)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(epochs, None if kwargs.get("model") == "rocket" else LR)
            return learn.validate(2)[1], learn

    def rocket(self, seed: int) -> float:
        return 100 * self.trained(seed, ROCKET_EPOCHS, model="rocket")[0]

    def aeon(self, seed: int) -> float:
        from aeon.classification.convolution_based import MiniRocketClassifier

        width, n = max(x.shape[1] for x in self.xs), self.n_train
        xs = np.stack([np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in self.xs])
        return 100 * MiniRocketClassifier(random_state=seed).fit(xs[:n], self.ys[:n]).score(xs[n:], self.ys[n:])


def default_learner() -> Table:
    rows = []
    for name, epochs in EPOCHS.items():
        data = Archive.load(name)
        scores, learners = zip(*(data.trained(seed, epochs) for seed in SEEDS))
        by_item = learners[0].model.item_scale is not None
        plain = f"{data.trained(0, epochs, normalize='channel')[0]:.1%}" if by_item else "the same run"
        rows.append(
            {
                "Set": name,
                "Epochs": str(epochs),
                "The default chooses": '`"item"`' if by_item else '`"channel"`',
                "Default": spread(100 * np.array(scores)),
                '`normalize="channel"`': plain,
            }
        )
    return Table(
        "The default learner",
        f"Test accuracy on the official splits, of `seq_learner(dls)` at `bs={BS}` after `fit_one_cycle` at {LR}. Mean "
        f"and standard deviation of {len(SEEDS)} seeds; the last column is one seed. Two ways to tell the head an "
        "item's level and spread were tried on PLAID, and the better one was kept.",
        rows,
    )


def regression() -> Table:
    rng = np.random.default_rng(0)
    pitches, lens = rng.uniform(0.3, 1.3, 800), rng.integers(20, 80, 800)
    xs = [np.sin(np.arange(n) * pitch + rng.uniform(0, 7)) + rng.normal(0, 0.5, n) for n, pitch in zip(lens, pitches)]
    unit, rows = (pitches - pitches.mean()) / pitches.std(), []
    for mean, std in ((0, 1), (5000, 100), (0, 1e-4)):
        data = Archive(xs, mean + std * unit, 400)
        scaled, bare = ([data.trained(seed, 5, scale_targets=on)[0] for seed in SEEDS] for on in (None, False))
        row = {"Default": f"{np.mean(scaled):.3f}", "`scale_targets=False`": f"{np.mean(bare):,.3f}"}
        rows.append({"Targets": f"{mean:,} ± {std:g}", **row})
    return Table(
        "Regression in any unit",
        "Test R² for the pitch of generated noisy sines, 400 to train on and 400 to test, with the target in three "
        f"units. The default learner at `bs={BS}` after `fit_one_cycle(5, {LR})`; mean of {len(SEEDS)} seeds.",
        rows,
    )


def run() -> list[Table]:
    return [default_learner(), regression()]
