"""What every benchmark shares: the table it reports, and timing that is fair to each contender."""

from __future__ import annotations

import gc
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from multiprocessing import set_start_method


@dataclass
class Table:
    """One result. A module `bench_NAME.py` has a function `run()` that returns a list of these."""

    title: str
    method: str  # Markdown: the data, the settings, and what was measured
    rows: list[dict[str, str]]  # Column name to formatted value


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    warm_up: bool = True,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """Each contender's median seconds. They take turns, so that drift in the machine's speed reaches all alike.

    The default clock counts this process's CPU time. Pass `time.perf_counter` for work that waits or has workers.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, work in contenders.items():
            gc.collect()
            start = clock()
            work()
            seconds[name].append(clock() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def memory_mb(kind: str = "VmHWM") -> float:
    """This process's peak (`VmHWM`), resident (`VmRSS`) or anonymous (`RssAnon`) memory. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(kind)) / 1024


def measure(name: str) -> list[dict]:
    """Run one benchmark. A spawned process cannot import `__main__.py`, so this lives here."""
    import torch

    torch.set_num_threads(1)
    set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)  # the platform's usual workers
    return [asdict(table) for table in importlib.import_module(f"benchmarks.bench_{name}").run()]
