"""Default forecasts of the M1 competition's yearly series, beside the naive one."""

from __future__ import annotations

import statistics
from pathlib import Path

import aeon
import fastai.callback.schedule  # noqa: F401
import numpy as np
from aeon.datasets import load_from_tsf_file
from fastai.torch_core import set_seed

from benchmarks.harness import Table
from fastai_varlen.all import SeqDataLoaders, predict_sequences, seq_learner

HORIZON, WINDOW, EPOCHS, SEEDS = 6, 12, 10, range(3)


def smape(forecasts: np.ndarray, actual: np.ndarray) -> float:
    return float(np.mean(200 * np.abs(forecasts - actual) / (np.abs(forecasts) + np.abs(actual))))


def default_forecasts(histories: list[np.ndarray], seed: int) -> np.ndarray:
    set_seed(seed)
    learn = seq_learner(SeqDataLoaders.from_arrays(histories, window=WINDOW, horizon=HORIZON, seed=seed))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(EPOCHS)
        return np.stack(predict_sequences(learn, histories))


def run() -> list[Table]:
    table, _ = load_from_tsf_file(Path(aeon.__file__).parent / "datasets/data/m1_yearly_dataset/m1_yearly_dataset.tsf")
    series = [np.asarray(values, np.float64) for values in table.series_value]
    histories, actual = [one[:-HORIZON] for one in series], np.stack([one[-HORIZON:] for one in series])
    last, slopes = np.array([[one[-1], (one[-1] - one[0]) / (len(one) - 1)] for one in histories]).T[:, :, None]
    ours = [smape(default_forecasts(histories, seed), actual) for seed in SEEDS]
    drift = last + slopes * np.arange(1, HORIZON + 1)
    scores = {
        "Naive: the last value": f"{smape(last, actual):.1f}",
        "Drift: the line through the first and last values": f"{smape(drift, actual):.1f}",
        "`seq_learner(dls)`": f"{statistics.mean(ours):.1f} ({min(ours):.1f} to {max(ours):.1f})",
    }
    method = (
        f"The {len(series)} yearly series of the M1 competition (Makridakis et al., 1982), from aeon's copy of the "
        f"Monash archive. The last {HORIZON} years of each are forecast from the {min(map(len, histories))} to "
        f"{max(map(len, histories))} before. Ours is `from_arrays(histories, window={WINDOW}, horizon={HORIZON})` and "
        f"`fit_one_cycle({EPOCHS})`, with default settings otherwise, over {len(SEEDS)} seeds. Lower is better."
    )
    return [Table("Forecasts", method, [{"Forecast": name, "sMAPE": score} for name, score in scores.items()])]
