"""An epoch of data in memory: our loaders beside hand-written PyTorch and fastai's `SortedDL`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter
from fastai.text.data import Pad_Chunk, SortedDL, TensorText
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.data import heavy_tail
from benchmarks.harness import Table, alternate
from fastai_varlen.all import PadBatch, RepeatPad, SeqBlock, SeqDataLoaders, plan_batches

BS = 64
LENS = heavy_tail()
LABELS = (LENS % 5).tolist()
SETTING = "One epoch of 20,000 Heavy tail items, float32, with a label each, at `bs=64` on one thread."


def one_epoch(loader: Iterable[Any]) -> None:
    for _ in loader:
        pass


def per_item(loaders: dict[str, Any], rounds: int) -> dict[str, float]:
    seconds = alternate({name: partial(one_epoch, loader) for name, loader in loaders.items()}, rounds)
    return {name: value / len(LENS) * 1e6 for name, value in seconds.items()}


def by_pad_sequence(samples: list[Any]) -> Any:
    xs, ys = zip(*samples)
    return pad_sequence(list(xs), batch_first=True), torch.tensor(ys)


def by_repeating(samples: list[Any]) -> Any:
    xs, ys = zip(*samples)
    width = max(map(len, xs))
    return torch.stack([x.tile(-(-width // len(x)), *[1] * (x.ndim - 1))[:width] for x in xs]), torch.tensor(ys)


def against_torch(channels: int, ours: Any, collate: Callable[[list[Any]], Any], peer: str) -> dict[str, str]:
    steps_first = [torch.randn(n, channels) if channels > 1 else torch.randn(n) for n in LENS]
    batches = [batch.tolist() for batch in plan_batches(LENS, BS, shuffle=True)]
    dls = SeqDataLoaders.from_arrays(
        [x.t() for x in steps_first], LABELS, valid_pct=0, bs=BS, drop_last=False, pad=ours
    )
    torch_loader = DataLoader(list(zip(steps_first, LABELS)), batch_sampler=batches, collate_fn=collate)
    times = per_item({"ours": dls.train, "peer": torch_loader}, rounds=9)
    return {
        "Ours": type(ours).__name__,
        "Peer": peer,
        "Channels": str(channels),
        "Ours, µs an item": f"{times['ours']:.1f}",
        "Peer, µs an item": f"{times['peer']:.1f}",
        "Speed-up": f"{times['peer'] / times['ours']:.2f}×",
    }


def as_text(x: torch.Tensor) -> TensorText:
    return TensorText(x)


def data_blocks() -> list[dict[str, str]]:
    xs = [torch.randn(n) for n in LENS]
    sorted_block = TransformBlock(as_text, dl_type=SortedDL, dls_kwargs={"before_batch": Pad_Chunk()})
    blocks = {
        "SortedDL + Pad_Chunk": sorted_block,
        "SeqBlock()": SeqBlock(),
        "SeqBlock(cache=True)": SeqBlock(cache=True),
    }
    getters = {"get_x": lambda i: xs[i], "get_y": lambda i: LABELS[i], "splitter": IndexSplitter([])}
    loaders = {
        name: DataBlock((block, CategoryBlock), **getters).dataloaders(range(len(xs)), bs=BS, num_workers=0).train
        for name, block in blocks.items()
    }
    times = per_item(loaders, rounds=5)
    peer = times["SortedDL + Pad_Chunk"]
    return [{"Block": name, "µs an item": f"{t:.1f}", "Speed-up": f"{peer / t:.1f}×"} for name, t in times.items()]


def workers() -> list[dict[str, str]]:
    rows = []
    for channels in (1, 32):
        xs = [torch.randn(channels, n) for n in LENS]
        train = SeqDataLoaders.from_arrays(xs, LABELS, valid_pct=0, bs=BS).train
        times = per_item({"none": train, "two": train.new(num_workers=2)}, rounds=3)
        rows.append(
            {"Channels": str(channels), "No workers": f"{times['none']:.1f}", "2 workers": f"{times['two']:.1f}"}
        )
    return rows


def run() -> list[Table]:
    contests = [(PadBatch(), by_pad_sequence, "pad_sequence"), (RepeatPad(), by_repeating, "tile and stack")]
    return [
        Table(
            "Arrays, against a torch DataLoader",
            f"{SETTING} Ours is `SeqDataLoaders.from_arrays`, planning included. The peer gets ready-made batches of "
            "indices, and items with time first, which suits it best. No workers; medians of nine alternating rounds.",
            [against_torch(channels, *contest) for contest in contests for channels in (1, 32)],
        ),
        Table(
            "A general DataBlock, against SortedDL",
            f"{SETTING} Items have one axis, and `get_x` and `get_y` look them up in lists. Building the loaders, "
            "which scans or caches every item once, is not timed. No workers; medians of five alternating rounds.",
            data_blocks(),
        ),
        Table(
            "Workers for data in memory",
            f"{SETTING} `from_arrays`, in µs an item. This is why such loaders start no workers by default.",
            workers(),
        ),
    ]
