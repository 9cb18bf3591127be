"""The built-in models on JapaneseVowels, and what bucketing costs in accuracy with and without BatchNorm."""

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
STUDY_EPOCHS, STUDY_SEEDS = 6, 5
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


def tones(n: int, seed: int, tied: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Noisy sines in four classes of pitch. A share `tied` of the items has a length typical of its class."""
    rng = np.random.default_rng(seed)
    ys = rng.integers(0, 4, n)
    length_class = np.where(rng.random(n) < tied, ys, rng.integers(0, 4, n))
    lens = (16 * 1.6 ** (length_class + rng.random(n))).astype(int)
    pitches, phases = 0.5 + 0.3 * ys, rng.uniform(0, 2 * np.pi, n)
    return [np.sin(np.arange(k) * w + phi) + rng.normal(0, 0.8, k) for k, w, phi in zip(lens, pitches, phases)], ys


def norms() -> Table:
    rows, n_train, n_test = [], 640, 1000
    for tied in (0, 0.8, 1):
        for norm in ("step", "batch"):
            learner = {"config": {"norm": norm, "channels": (16, 16, 32)}}
            scores = {
                name: np.array(
                    [
                        train(*tones(n_train + n_test, seed, tied), n_train, seed, STUDY_EPOCHS, learner, bs=32, mix=mix)[0]
                        for seed in range(STUDY_SEEDS)
                    ]
                )
                for name, mix in (("Random batches", 1), ("Bucketed", None))
            }
            change = scores["Bucketed"] - scores["Random batches"]
            rows.append(
                {
                    "Length tied to the label": f"{tied:.0%} of items",
                    "Norm": f'`"{norm}"`',
                    **{name: spread(values) for name, values in scores.items()},
                    "Change, in points": f"{change.mean():+.1f} ± {change.std(ddof=1):.1f}",
                }
            )
    return Table(
        "What bucketing costs when length predicts the label",
        f"Generated noisy sines in four classes of pitch, {n_train} to train on and {n_test} to test, 16 to 104 steps "
        "long. For the given share of items, the length is in the class's own quarter of that range, on a log scale; for "
        'the rest it is in any. `SeqCNN` with 16, 16 and 32 channels, with `StepNorm` (`"step"`, the default) or '
        f'`MaskedBatchNorm` (`"batch"`); `bs=32`, `mix=1` or the default, and `fit_one_cycle({STUDY_EPOCHS}, {LR})`. '
        f"Test accuracy: mean and standard deviation of {STUDY_SEEDS} seeds, paired for the change.",
        rows,
    )


def run() -> list[Table]:
    return [vowels(), norms()]
