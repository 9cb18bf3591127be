"""How long MiniRocket takes, from arrays to a test score, beside aeon's."""

from __future__ import annotations

from functools import partial

from benchmarks.bench_sensors import EPOCHS, ROCKET_EPOCHS, Archive
from benchmarks.harness import Table, alternate


def run() -> list[Table]:
    sets, rows = {name: Archive.load(name) for name in EPOCHS}, []
    for name in ("GunPoint", "JapaneseVowels"):  # numba compiles one version for one channel, and one for several
        sets[name].aeon(0)
    for name, data in sets.items():
        seconds = alternate({"ours": partial(data.rocket, 0), "aeon": partial(data.aeon, 0)}, rounds=1, warm_up=False)
        rows.append({"Set": name, '`"rocket"`': f"{seconds['ours']:.1f} s", "aeon": f"{seconds['aeon']:.1f} s"})
    return [
        Table(
            "Seconds for MiniRocket",
            f"One run on one thread, from arrays to the test score, with {ROCKET_EPOCHS} epochs for ours. aeon's time "
            "leaves out numba's compiling.",
            rows,
        )
    ]
