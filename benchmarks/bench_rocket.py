"""The accuracy of `"rocket"` beside aeon's MiniRocket."""

from __future__ import annotations

import numpy as np

from benchmarks.bench_models import spread
from benchmarks.bench_sensors import BS, EPOCHS, ROCKET_EPOCHS, SEEDS, Archive
from benchmarks.harness import Table

OTHER_SETS = ("BasicMotions", "ItalyPowerDemand", "OSULeaf", "PickupGestureWiimoteZ")


def rocket() -> Table:
    rows = []
    for names in (EPOCHS, OTHER_SETS):
        sets = {name: Archive.load(name) for name in names}
        scores = {name: [[run(seed) for seed in SEEDS] for run in (one.rocket, one.aeon)] for name, one in sets.items()}
        scores["**Mean of these four**"] = np.mean(list(scores.values()), 0)
        rows += [{"Set": name, '`"rocket"`': spread(a), "aeon": spread(b)} for name, (a, b) in scores.items()]
    return Table(
        "MiniRocket beside aeon's",
        f'Test accuracy on the official splits. Ours is `seq_learner(dls, "rocket")` at `bs={BS}` after '
        f"`fit_one_cycle({ROCKET_EPOCHS})`. aeon's `MiniRocketClassifier` has its defaults, and gets the items padded "
        f"with zeros to one length. Mean and standard deviation of {len(SEEDS)} seeds. The head's few constants were "
        "chosen with all these sets in view, and are the same for each.",
        rows,
    )


def run() -> list[Table]:
    return [rocket()]
