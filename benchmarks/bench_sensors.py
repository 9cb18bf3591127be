"""The accuracy of the default learner on small sensor sets, beside aeon's MiniRocket."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import fastai.callback.schedule  # noqa: F401  Adds `fit_one_cycle`
import numpy as np
import torch
from fastai.metrics import accuracy
from fastai.torch_core import set_seed

from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, seq_learner

SETS = ("ACSF1", "ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand", "JapaneseVowels", "OSULeaf")
SETS += ("PickupGestureWiimoteZ", "PLAID")
SEEDS, EPOCHS = range(3), 10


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

    def ours(self, seed: int, model: str | None = None) -> float:
        """Test accuracy after the last epoch, which is the only time that the learner sees that set."""
        set_seed(seed)
        splits = (range(self.n_train), [], range(self.n_train, len(self.xs)))
        learn = seq_learner(SeqDataLoaders.from_arrays(self.xs, self.ys, splits=splits), model, metrics=accuracy)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(EPOCHS)
            return 100 * learn.validate(2)[1]

    def aeon(self, seed: int) -> float:
        from aeon.classification.convolution_based import MiniRocketClassifier

        width, n = max(x.shape[1] for x in self.xs), self.n_train
        xs = np.stack([np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in self.xs])
        score = MiniRocketClassifier(random_state=seed).fit(xs[:n], self.ys[:n]).score(xs[n:], self.ys[n:])
        torch.set_num_threads(1)  # numba changes the setting that it shares with torch
        return 100 * score


def run() -> list[Table]:
    sets = {name: Archive.load(name) for name in SETS}
    scores = {name: [[way(seed) for seed in SEEDS] for way in (one.ours, one.aeon)] for name, one in sets.items()}
    scores["**Mean**"] = np.mean(list(scores.values()), 0)
    rows = [
        {"Set": name}
        | {way: f"{np.mean(runs):.1f}% ± {np.std(runs, ddof=1):.1f}" for way, runs in zip(("Default", "aeon"), both)}
        for name, both in scores.items()
    ]
    method = (
        "Test accuracy on the official splits of the UCR and UEA sets that aeon and sktime bundle. Ours is "
        f"`seq_learner(dls)` and `fit_one_cycle({EPOCHS})`, with default settings, which choose MiniRocket for each of "
        "these. aeon's `MiniRocketClassifier` has its defaults, and gets the items padded with zeros to one length. "
        f"Mean and standard deviation of {len(SEEDS)} seeds."
    )
    return [Table("The default model on small sensor sets", method, rows)]
