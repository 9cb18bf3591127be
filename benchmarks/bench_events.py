"""Events from a trained model, on generated soundscapes whose calls are known."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import fastai.callback.all  # noqa: F401
import numpy as np
import pandas as pd
import soundfile as sf
from fastai.torch_core import set_seed
from torch import nn

from benchmarks.harness import Table
from fastai_varlen.all import MelSpec, WindowDataLoaders, detect_events, predict_recordings, seq_learner

SR, SECS = 8000, 30
TRAIN_FILES, TEST_FILES, EPOCHS = 24, 16, 5
# The pitch of each call over its course, as a multiple of a base that is drawn from a range
CALLS = {
    "rise": lambda time: 0.8 + 0.4 * (4 * time % 1),
    "fall": lambda time: 1.2 - 0.4 * (4 * time % 1),
    "trill": lambda time: 1 + 0.1 * np.sin(2 * np.pi * 14 * time),
}
PITCHES = (900, 2800)


def soundscape(path: Path, rng: np.random.Generator) -> list[tuple]:
    """Write noise with a hum, knocks and calls, which may overlap. Gives the calls."""
    clock, calls = np.arange(SECS * SR) / SR, []
    sound = rng.standard_normal(len(clock)) + np.sin(2 * np.pi * rng.uniform(100, 3000) * clock)
    for at in rng.integers(len(clock) - 400, size=10):
        sound[at : at + 400] += 8 * rng.standard_normal(400) * np.exp(-np.arange(400) / 80)
    for label, pitch in CALLS.items():
        start = rng.uniform(0, 8)
        while (end := start + rng.uniform(0.6, 2)) < SECS:
            time = np.arange(int((end - start) * SR)) / SR
            wave = np.sin(2 * np.pi * np.cumsum(rng.uniform(*PITCHES) * pitch(time)) / SR)
            sound[int(start * SR) :][: len(wave)] += np.sqrt(2) * 10 ** (rng.uniform(-3, 10) / 20) * wave
            calls.append((path, label, start, end))
            start = end + rng.uniform(2, 12)
    sf.write(path, sound * rng.uniform(0.005, 0.03), SR)
    return calls


def soundscapes(folder: Path, count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    calls = [call for at in range(count) for call in soundscape(folder / f"{seed} {at}.flac", rng)]
    return pd.DataFrame(calls, columns=["path", "label", "start_secs", "end_secs"])


def matches(found: pd.DataFrame, truth: pd.DataFrame) -> int:
    """The events that share at least half of their union with a call of their class. No call can have two."""
    pairs = found.merge(truth, on=["path", "label"])
    starts, ends = pairs.filter(like="start_secs"), pairs.filter(like="end_secs")
    shared, union = ends.min(axis=1) - starts.max(axis=1), ends.max(axis=1) - starts.min(axis=1)
    return len(pairs[shared >= union / 2].drop_duplicates(["path", "label", "start_secs_y"]))


def f1(found: pd.DataFrame, truth: pd.DataFrame) -> float:
    return 2 * matches(found, truth) / (len(found) + len(truth))


def image_model() -> nn.Module:
    """It convolves over pitch too, so a shape is the same to it at any height."""
    sizes = ((1, 16), (16, 32), (32, 32))
    layers = [one for a, b in sizes for one in (nn.Conv2d(a, b, 5, 2, 2), nn.BatchNorm2d(b), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, len(CALLS)))


def trial(folder: Path, make_model: Callable[[], nn.Module | None], seed: int) -> dict[str, float]:
    set_seed(seed)
    calls = soundscapes(folder, TRAIN_FILES, 2 * seed)
    truth = soundscapes(folder, TEST_FILES, 2 * seed + 1)
    spec = MelSpec(SR, n_fft=256, hop_length=128, n_mels=40)
    settings = {"secs": 0.5, "spec": spec, "cache": "memory", "level_db": -25, "valid_pct": 0, "bs": 32, "seed": seed}
    dls = WindowDataLoaders.from_df(calls, start_col="start_secs", end_col="end_secs", **settings)
    learn = seq_learner(dls, make_model())
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(EPOCHS, 1e-2)
        windows = predict_recordings(learn, truth.path.unique(), agg=None, num_workers=0)
    found, longer = detect_events(windows), detect_events(windows, min_secs=0.75)
    right = matches(found, truth)
    shares = {"Precision": right / len(found), "Recall": right / len(truth), "F1": f1(found, truth)}
    return shares | {"F1 with `min_secs=0.75`": f1(longer, truth)}


def run() -> list[Table]:
    rows = []
    for name, make_model in {"The default": lambda: None, "Three `Conv2d` layers": image_model}.items():
        with tempfile.TemporaryDirectory() as folder:
            found = trial(Path(folder), make_model, seed=0)
        rows.append({"Model": name} | {measure: f"{value:.2f}" for measure, value in found.items()})
    method = (
        "One seed; others move F1 by several points. "
        f"Generated files of {SECS} s: white noise, a hum, knocks, and three kinds of call of 0.6 to 2 s, "
        "which may overlap, and lie from 3 dB below the noise to 10 dB above it. Each call has a pitch of its own. "
        f"`seq_learner` trains for {EPOCHS} epochs on the labelled spans of {TRAIN_FILES} files, in windows of 0.5 s "
        f"with `level_db=-25`. `detect_events` runs with its defaults on {TEST_FILES} other files, "
        f"which hold about 160 "
        "calls. An event is right if it shares at least half of their union with a call of its class."
    )
    return [Table("Events in soundscapes", method, rows)]
