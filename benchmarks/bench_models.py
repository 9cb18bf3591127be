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
STUDY_SEEDS, STUDY_TRAIN, STUDY_TEST = 5, 640, 1000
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


def tones(n: int, seed: int, tied: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Noisy sines in four classes of pitch. If `tied`, each class has a range of lengths to itself."""
    rng = np.random.default_rng(seed)
    ys, unrelated = rng.integers(0, 4, (2, n))
    lens = (16 * 1.6 ** ((ys if tied else unrelated) + rng.random(n))).astype(int)
    pitches, phases = 0.5 + 0.3 * ys, rng.uniform(0, 2 * np.pi, n)
    return [np.sin(np.arange(k) * w + phi) + rng.normal(0, 0.8, k) for k, w, phi in zip(lens, pitches, phases)], ys


def study_scores(tied: bool, epochs: int, norm: str, mix: float | None) -> np.ndarray:
    learner, scores = {"config": {"norm": norm, "channels": (16, 16, 32)}}, []
    for seed in range(STUDY_SEEDS):
        xs, ys = tones(STUDY_TRAIN + STUDY_TEST, seed, tied)
        scores.append(train(xs, ys, STUDY_TRAIN, seed, epochs, learner, bs=32, mix=mix)[0])
    return np.array(scores)


def norms() -> Table:
    rows = []
    for tied, epochs in ((False, 6), (True, 6), (True, 18)):
        for norm in ("step", "batch"):
            random, bucketed = (study_scores(tied, epochs, norm, mix) for mix in (1, None))
            change = bucketed - random
            rows.append(
                {
                    "Length gives the label": "yes" if tied else "no",
                    "Epochs": str(epochs),
                    "Norm": f'`"{norm}"`',
                    "Random batches": spread(random),
                    "Bucketed": spread(bucketed),
                    "Change, in points": f"{change.mean():+.1f} ± {change.std(ddof=1):.1f}",
                }
            )
    return Table(
        "What bucketing costs when length predicts the label",
        f"Generated noisy sines in four classes of pitch, {STUDY_TRAIN} to train on and {STUDY_TEST} to test, 16 to "
        "104 steps long. Lengths are either unrelated to the class or, in the worst case, each class has its own range "
        'of them. `SeqCNN` with 16, 16 and 32 channels, with `StepNorm` (`"step"`, the default) or `MaskedBatchNorm` '
        f'(`"batch"`); `bs=32`, `mix=1` or the default, and `fit_one_cycle` at {LR}. Test accuracy: mean and standard '
        f"deviation of {STUDY_SEEDS} seeds, paired for the change.",
        rows,
    )


def run() -> list[Table]:
    return [vowels(), norms()]
