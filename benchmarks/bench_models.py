"""The built-in models on JapaneseVowels."""

from __future__ import annotations

import time
from typing import Any

import fastai.callback.schedule  # noqa: F401  Adds `fit_one_cycle`
import numpy as np
from fastai.metrics import accuracy
from fastai.torch_core import set_seed

from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, seq_learner

VOWEL_EPOCHS, VOWEL_SEEDS = 20, 3
LR = 3e-3


def train(xs: Any, ys: Any, n_train: int, seed: int, epochs: int, learner: dict, **loader: Any) -> tuple[float, float]:
    """Test accuracy in percent after the last epoch, and the seconds from the arrays to that figure."""
    start = time.perf_counter()
    set_seed(seed)
    test = np.arange(n_train, len(xs))
    dls = SeqDataLoaders.from_arrays(xs, ys, splits=(range(n_train), [], test), seed=seed, **loader)
    learn = seq_learner(dls, metrics=accuracy, **learner)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, LR)
        return 100 * learn.validate(2)[1], time.perf_counter() - start


def spread(values: Any) -> str:
    return f"{np.mean(values):.1f}% ± {np.std(values, ddof=1):.1f}"


def vowels() -> Table:
    from aeon.datasets import load_japanese_vowels

    (train_xs, train_ys), (test_xs, test_ys) = (load_japanese_vowels(split=split) for split in ("train", "test"))
    xs, ys, rows = [*train_xs, *test_xs], [*train_ys, *test_ys], []
    for model in ("cnn", "rnn", "transformer"):
        runs = [train(xs, ys, len(train_xs), seed, VOWEL_EPOCHS, {"model": model}) for seed in range(VOWEL_SEEDS)]
        scores, seconds = zip(*runs)
        rows.append(
            {
                "Model": f'`"{model}"`',
                "Test accuracy": spread(scores),
                "Worst seed": f"{min(scores):.1f}%",
                "Seconds a run": f"{np.median(seconds):.1f}",
            }
        )
    return Table(
        "Models on JapaneseVowels",
        f"The official split of {len(train_xs)} training and {len(test_xs)} test utterances by nine speakers (Kudo, "
        "Toyama and Shimbo, 1999, as bundled with aeon), through `from_arrays` and `seq_learner` with their defaults, "
        f"then `fit_one_cycle({VOWEL_EPOCHS}, {LR})`. Mean and standard deviation of {VOWEL_SEEDS} seeds.",
        rows,
    )


def run() -> list[Table]:
    return [vowels()]
