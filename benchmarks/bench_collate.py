"""`collate` on plain dicts, beside `tensordict.collate` on the same samples as TensorDicts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tensordict
import torch
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves

from benchmarks.data import heavy_tail
from benchmarks.harness import Table, alternate
from fastai_varlen.all import collate, plan_batches

BS = 64
LENS = heavy_tail(3200)


def one_sequence(n: int) -> dict[str, Any]:
    return {"x": torch.randn(n)}


def tokens(n: int) -> dict[str, Any]:
    return {"ids": torch.randint(1000, (n,)), "labels": torch.randint(9, (n,)), "score": torch.rand(())}


def cloud(n: int) -> dict[str, Any]:
    return {"points": torch.randn(n, 3), "normals": torch.randn(n, 3), "label": torch.randint(9, ())}


def mixed(n: int) -> dict[str, Any]:
    return {"text": tokens(n), "cloud": cloud(n // 2 + 1)}


CASES: dict[str, tuple[Callable[[int], dict[str, Any]], dict[str, Any]]] = {
    "One padded entry and its mask": (one_sequence, {"pad_keys": {"x": 0}, "mask_key": "mask"}),
    "Ids and labels padded, their masks, a score": (
        tokens,
        {"pad_keys": {"ids": 0, "labels": -100}, "mask_key": "mask"},
    ),
    "Two jagged entries and a label": (cloud, {"nested_keys": ["points", "normals"]}),
    "The last two together, in nested dicts": (
        mixed,
        {
            "pad_keys": {("text", "ids"): 0, ("text", "labels"): -100},
            "nested_keys": [("cloud", "points"), ("cloud", "normals")],
            "mask_key": "mask",
        },
    ),
}


def collate_all(func: Callable[..., Any], batches: list[list[Any]], options: dict[str, Any]) -> None:
    for batch in batches:
        func(batch, **options)


def join_alone(columns: list[list[torch.Tensor]]) -> None:
    for column in columns:
        torch.cat(column) if column[0].ndim else torch.stack(column)


def compare(name: str) -> dict[str, str]:
    make, options = CASES[name]
    plan = plan_batches(LENS, BS, shuffle=True, mix=1)
    dicts = [[make(n) for n in LENS[batch].tolist()] for batch in plan]
    tensordicts = [[TensorDict(sample) for sample in batch] for batch in dicts]
    columns = [list(column) for batch in dicts for column in zip(*map(tree_leaves, batch))]
    seconds = alternate(
        {
            "floor": partial(join_alone, columns),
            "ours": partial(collate_all, collate, dicts, options),
            "peer": partial(collate_all, tensordict.collate, tensordicts, options),
        }
    )
    return {
        "Sample": name,
        "Ours, µs a sample": f"{seconds['ours'] / len(LENS) * 1e6:.1f}",
        "tensordict, µs a sample": f"{seconds['peer'] / len(LENS) * 1e6:.1f}",
        "Time, over tensordict's": f"{seconds['ours'] / seconds['peer']:.2f}",
        "`torch.cat` alone, over tensordict's": f"{seconds['floor'] / seconds['peer']:.2f}",
    }


def run() -> list[Table]:
    method = (
        f"{len(LENS):,} samples with Heavy tail lengths, {BS} to a random batch, on one thread. `collate` gets plain "
        "dicts, and `tensordict.collate` the same tensors as TensorDicts, whose making is not timed. Medians of five "
        "turns each. The last column only joins each entry's tensors: no padding, mask, check or dict."
    )
    return [Table("Collating dicts", method, list(map(compare, CASES)))]
