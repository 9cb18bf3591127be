"""`make gpu-check`: the contract tests and a training benchmark on whatever accelerator is there.

It prints tables, and changes no file. Without an accelerator it runs on the CPU, and says so.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.learner import Learner
from fastai.torch_core import default_device, set_seed
from torch import nn

from benchmarks import bench_host
from benchmarks.harness import Table, alternate
from fastai_varlen.all import SeqCNN, SeqDataLoaders, SeqRNN, SeqTransformer, VarLenCallback, batch_report
from fastai_varlen.demo import stock_model
from fastai_varlen.packed.run import default_call_cost

DEVICE, CHANNELS, BS = default_device(), 32, 32
TEST_SECONDS = 240
MODELS: dict[str, Callable[[], nn.Module]] = {
    "Stock layers": lambda: stock_model(CHANNELS, 2),
    "`SeqCNN`": lambda: SeqCNN(CHANNELS, 2),
    "`SeqRNN`": lambda: SeqRNN(CHANNELS, 2),
    "`SeqTransformer`": lambda: SeqTransformer(CHANNELS, 2, stride=2),
}


def clock() -> float:
    """The time, once the device has done all that it was given."""
    if DEVICE.type != "cpu":
        torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def contract() -> Table:
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "tests/test_contract.py"]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=TEST_SECONDS
        )
        print(done.stdout if done.returncode else "", end="")
        row = {"Passed": "no" if done.returncode else "yes", "Summary": (done.stdout.splitlines() or [done.stderr])[-1]}
    except subprocess.TimeoutExpired:
        row = {"Passed": "no", "Summary": f"No end after {TEST_SECONDS} s"}
    return Table("The contract", "Every kind of learner trains, answers as for each item alone, and exports.", [row])


def training(n_items: int) -> Table:
    lens = np.random.default_rng(0).lognormal(4.6, 0.9, n_items).clip(8, 2000).astype(int)
    ragged, even = ([torch.randn(CHANNELS, n) for n in one] for one in (lens, [round(lens.mean())] * n_items))
    ways = {"Packed": (ragged, None, None), "Random, padded": (ragged, 1, False), "Bucketed": (ragged, None, False)}
    rows = []
    for name, make in MODELS.items():
        learners = {}
        for way, (xs, mix, pack) in (ways | {"limit": (even, None, None)}).items():
            set_seed(0)
            dls = SeqDataLoaders.from_arrays(xs, np.arange(n_items) % 2, splits=(range(n_items), []), bs=BS, mix=mix)
            learners[way] = Learner(dls, make(), cbs=VarLenCallback(pack=pack))
        seconds = alternate({way: bench_host.epoch(learn) for way, learn in learners.items()}, 2, clock=clock)
        row = {
            "Model": name,
            "Level": str(batch_report(learners["Packed"]).level),
            "Limit": f"{seconds['limit']:.2f} s",
        }
        rows.append(row | {way: f"{seconds[way] / seconds['limit']:.2f}×" for way in ways})
    method = (
        f"An epoch of {n_items:,} items of lognormal length, over the limit: equal lengths with as many real steps."
    )
    return Table("Training", method, rows)


def call_cost(n_steps: int) -> Table:
    rows = []
    for name, make in MODELS.items():
        model, width = make().to(DEVICE), 64
        batches = {bs: torch.randn(bs, CHANNELS, width, device=DEVICE) for bs in (2, n_steps // width)}
        calls = {str(bs): lambda x=x, model=model: model(x).sum().backward() for bs, x in batches.items()}
        small, large = alternate(calls, 7, clock=clock).values()
        per_step = max(large - small, 1e-9) / (n_steps - 2 * width)
        measured = max(small / per_step - 2 * width, 0)
        rows.append({"Model": name, "A call": f"{1000 * small:.2f} ms", "In steps": f"{measured:,.0f}"})
        rows[-1]["Assumed"] = f"{default_call_cost(model):,.0f}"
    method = (
        "One more call, forward and backward, as the steps that take as long. It decides how many groups a batch gets. "
        "Where the assumed cost is far off, pass the measured one as `call_cost=`."
    )
    return Table("The cost of a call", method, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="leave out the contract tests")
    args, on_cpu = parser.parse_args(), DEVICE.type == "cpu"
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else DEVICE.type
    print(
        "No accelerator was found, so this runs on the CPU." if on_cpu else f"On {name}.", f"torch {torch.__version__}"
    )
    parts = [
        *([] if args.no_tests else [contract]),
        lambda: training(128 if on_cpu else 1024),
        lambda: call_cost(2**12 if on_cpu else 2**18),
        lambda: bench_host.run(str(DEVICE), 3, clock=clock)[0],
    ]
    failed = False
    for table in (part() for part in parts):
        print(f"\n{table.title}\n{table.method}\n{pd.DataFrame(table.rows).to_string(index=False)}", flush=True)
        failed |= table.rows[0].get("Passed") == "no"
    sys.exit(failed)


if __name__ == "__main__":
    main()
