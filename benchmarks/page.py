"""Turns the stored results into the chart and the tables of the benchmark page."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

RESULTS = Path(__file__).with_name("results")
# The sections of the page, with their benchmarks
SECTIONS = {
    "Any model": ("any_model", "any_model_accuracy", "host"),
    "The built-in models": ("packing", "training"),
    "Sensor data": ("sensors", "rocket_speed", "forecast", "traces"),
    "Text": ("pretrained", "collate"),
    "Audio": ("windows", "recordings", "events"),
    "Recommenders": ("next_item", "collab"),
    "Loaders": ("loading", "planning", "shapes", "large"),
}


def table_markdown(table: dict) -> str:
    columns = list(dict.fromkeys(name for row in table["rows"] for name in row))
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in table["rows"])]
    grid = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"### {table['title']}\n\n{grid}\n\n{table['method']}"


def read_results() -> dict[str, dict]:
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob("*.json"))}


def results_markdown() -> str:
    results = read_results()
    if unlisted := results.keys() - {name for names in SECTIONS.values() for name in names}:
        raise ValueError(f"Give {sorted(unlisted)} a place in SECTIONS, in {Path(__file__).name}.")
    usual = Counter(result["machine"] for result in results.values()).most_common(1)[0][0]
    parts = [f"Measured on {usual}."]
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name in (name for name in names if name in results):
            elsewhere = "" if results[name]["machine"] == usual else f", on {results[name]['machine']}"
            command = f"(`make bench NAMES={name}`{elsewhere})"
            parts += [f"{table_markdown(table)} {command}" for table in results[name]["tables"]]
    return "\n\n".join(parts)


def plot_headline() -> None:
    """An epoch of other libraries' models, over the least possible time."""
    rows, ways = read_results()["any_model"]["tables"][0]["rows"], ("Packed", "`SortedDL`", "Random, padded")
    _, ax = plt.subplots(figsize=(7.5, 3), layout="constrained")
    for at, (way, color) in enumerate(zip(ways, ("C0", "0.7", "0.45"))):
        times = [float(row[way].partition("×")[0]) for row in rows]
        bars = ax.bar(np.arange(len(rows)) + 0.28 * (at - 1), times, 0.27, color=color, label=way.strip("`"))
        ax.bar_label(bars, fmt="%.1f", fontsize=9, label_type="center", color="white" if at != 1 else "black")
    ax.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    ax.set_xticks(range(len(rows)), [row["Model"].partition(",")[0] for row in rows])
    ax.set_ylabel("Time of an epoch, over the limit")
    ax.spines[["top", "right"]].set_visible(False)
    ax.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    plt.show()
