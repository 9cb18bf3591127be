"""Turns the stored results into the Markdown that the benchmark page shows."""

from __future__ import annotations

import json
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
# The sections of the page, in order. A benchmark that is not listed follows under its own name.
SECTIONS = {
    "training": "What each way of batching learns",
    "packing": "The time of packing",
    "planning": "Planning",
    "loading": "Loading",
    "scale": "Scale",
    "limits": "Size limits",
    "large": "Streams, Arrow and several axes",
    "large_speed": "The time of streams and Arrow",
    "shapes": "Few shapes",
    "models": "Models",
    "sensors": "Sensor data",
    "rocket": "MiniRocket",
    "rocket_speed": "MiniRocket's time",
    "traces": "Long traces",
    "collate": "Dicts",
    "pretrained": "Pretrained models",
    "windows": "Long recordings",
    "recordings": "Compressed files, and many files",
    "events": "Events",
    "collab": "Recommenders",
    "next_item": "Next-item recommendation",
    "histories": "The time of next-item training",
    "catalogue": "A large catalogue",
}


def table_markdown(table: dict) -> str:
    columns = list(dict.fromkeys(name for row in table["rows"] for name in row))
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in table["rows"])]
    grid = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"### {table['title']}\n\n{grid}\n\n{table['method']}"


def results_markdown() -> str:
    results = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(RESULTS.glob("*.json"))}
    machines = list(dict.fromkeys(result["machine"] for result in results.values()))
    parts = [f"Measured on {machines[0]}."]
    for name in (name for name in SECTIONS | results if name in results):
        elsewhere = "" if results[name]["machine"] == machines[0] else f", on {results[name]['machine']}"
        parts.append(f"## {SECTIONS.get(name, name)}\n\n`make bench NAMES={name}`{elsewhere}")
        parts += map(table_markdown, results[name]["tables"])
    return "\n\n".join(parts)
