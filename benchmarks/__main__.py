"""Runs benchmarks, each in a fresh process, and writes their tables to results/ for the benchmark page."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

from benchmarks.harness import measure
from benchmarks.page import RESULTS

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py"))


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    software = ", ".join(f"{name} {version(name)}" for name in ("torch", "fastai", "numpy"))
    return f"{cpu}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, {software}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--no-save", action="store_true", help="print the tables and leave results/ alone")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    for name in args.names or NAMES:
        print(f"Running {name}", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            tables = process.submit(measure, name).result()
        for table in tables:
            print(f"\n{table['title']}\n{pd.DataFrame(table['rows']).fillna('').to_string(index=False)}", flush=True)
        if not args.no_save:
            result = json.dumps({"machine": machine(), "tables": tables}, indent=1, ensure_ascii=False)
            (RESULTS / f"{name}.json").write_text(result + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
