"""How long MiniRocket takes, from arrays to a test score, beside aeon's."""

from __future__ import annotations

from functools import partial

import numpy as np

from benchmarks.bench_sensors import EPOCHS, Archive
from benchmarks.harness import Table, alternate


def sines(n_train: int, n_channels: int, n_steps: int) -> Archive:
    rng = np.random.default_rng(0)
    ys, shape = rng.integers(4, size=2 * n_train), (n_channels, n_steps)
    xs = [np.sin(np.arange(n_steps) * (0.5 + 0.03 * y) + rng.uniform(0, 7)) + rng.normal(0, 1.5, shape) for y in ys]
    return Archive(xs, ys, n_train)


def run() -> list[Table]:
    for n_channels in (1, 2):  # numba compiles one version for one channel, and one for several
        sines(20, n_channels, 20).aeon(0)
    sets, rows = {name: Archive.load(name) for name in ("ArrowHead", "PLAID", "ACSF1")}, []
    sets |= {"Generated, short": sines(1000, 1, 100), "Generated, 3 channels": sines(400, 3, 250)}
    for name, data in sets.items():
        ways = {"ours": partial(data.ours, 0, "rocket"), "aeon": partial(data.aeon, 0)}
        ours, aeon = alternate(ways, rounds=3, warm_up=False).values()
        n_steps = sum(x.shape[1] for x in data.xs[: data.n_train])
        times = {'`"rocket"`': f"{ours:.1f} s", "aeon": f"{aeon:.1f} s", "Ratio": f"{ours / aeon:.2f}×"}
        rows.append({"Set": name, "Training steps": f"{n_steps:,}"} | times)
    method = (
        f"From arrays to the test score on one thread, with default settings and {EPOCHS} epochs for ours: the median "
        "of three runs, taken in turns. aeon's time leaves out numba's compiling, and it gets PLAID padded with zeros."
    )
    return [Table("Seconds for MiniRocket", method, rows)]
