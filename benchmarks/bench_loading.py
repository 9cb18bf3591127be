"""The time to plan and load batches, beside hand-written PyTorch, fastai's `SortedDL` and lhotse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter
from fastai.text.data import Pad_Chunk, SortedDL, TensorText
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.bench_large import write_arrow
from benchmarks.bench_planning import lhotse_buckets, our_stream
from benchmarks.data import heavy_tail
from benchmarks.harness import Table, alternate
from fastai_varlen.all import PadBatch, RepeatPad, SeqBlock, SeqDataLoaders, plan_batches

BS = 64
LENS = heavy_tail()
LABELS = (LENS % 5).tolist()
Rows = Iterator[dict[str, str]]


def one_epoch(loader: Iterable[Any], most: int | None = None) -> None:
    for _ in islice(loader, most):
        pass


def row(work: str, peer: str, ours: float, theirs: float, n: int = len(LENS)) -> dict[str, str]:
    times = {"Ours, µs an item": f"{ours / n * 1e6:.2f}", "Peer": f"{theirs / n * 1e6:.2f}"}
    return {"Work": work, "Against": peer, **times, "Ratio": f"{ours / theirs:.2f}"}


def contest(work: str, peer: Callable[[], object], name: str, ours: dict[str, Callable], n: int = len(LENS)) -> Rows:
    seconds = alternate({"peer": peer, **ours})
    return (row(work + label, name, seconds[label], seconds["peer"], n) for label in ours)


def by_pad_sequence(samples: list[Any]) -> Any:
    xs, ys = zip(*samples)
    return pad_sequence(list(xs), batch_first=True), torch.tensor(ys)


def by_repeating(samples: list[Any]) -> Any:
    xs, ys = zip(*samples)
    width = max(map(len, xs))
    return torch.stack([x.tile(-(-width // len(x)), *[1] * (x.ndim - 1))[:width] for x in xs]), torch.tensor(ys)


def copy_alone(steps: np.ndarray, batches: list[list[int]]) -> None:
    "One contiguous copy of as many bytes as each batch has real steps, the least that gathering them can cost."
    sizes = [LENS[batch].sum() for batch in batches]
    for stop, size in zip(np.cumsum(sizes), sizes):
        steps[stop - size : stop].copy()


def arrays(channels: int) -> Rows:
    steps_first = [torch.randn(n, channels) if channels > 1 else torch.randn(n) for n in LENS]
    batches = [batch.tolist() for batch in plan_batches(LENS, BS, shuffle=True)]
    dl = SeqDataLoaders.from_arrays([x.t() for x in steps_first], LABELS, valid_pct=0, bs=BS, drop_last=False).train
    for pad, collate, name in (PadBatch(), by_pad_sequence, "`pad_sequence`"), (RepeatPad(), by_repeating, "`tile`"):
        peer = DataLoader(list(zip(steps_first, LABELS)), batch_sampler=batches, collate_fn=collate)
        ours = {f"`{type(pad).__name__}`": partial(one_epoch, dl.new(before_batch=pad))}
        if channels > 1 and collate is by_pad_sequence:
            ours["a bare copy of the bytes"] = partial(copy_alone, torch.cat(steps_first).numpy(), batches)
        yield from contest(f"Arrays of {channels} channel(s), ", partial(one_epoch, peer), f"torch, {name}", ours)


def data_blocks() -> Rows:
    xs = [torch.randn(n) for n in LENS]

    def epoch_of(block: TransformBlock) -> Callable:
        getters = {"get_x": lambda i: xs[i], "get_y": lambda i: LABELS[i], "splitter": IndexSplitter([])}
        dls = DataBlock((block, CategoryBlock), **getters).dataloaders(range(len(xs)), bs=BS, num_workers=0)
        return partial(one_epoch, dls.train)

    peer = TransformBlock(lambda x: TensorText(x), dl_type=SortedDL, dls_kwargs={"before_batch": Pad_Chunk()})
    ours = {"`SeqBlock()`": epoch_of(SeqBlock()), "`SeqBlock(cache=True)`": epoch_of(SeqBlock(cache=True))}
    return contest("A `DataBlock`, ", epoch_of(peer), "`SortedDL`, `Pad_Chunk`", ours)


def arrow_file() -> Rows:
    from datasets import Dataset

    def pad_rows(rows: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
        return pad_sequence([one["x"] for one in rows], batch_first=True), torch.stack([one["y"] for one in rows])

    with TemporaryDirectory() as folder:
        write_arrow(file := Path(folder) / "data.arrow", LENS[:10_000])
        ds = Dataset.from_file(str(file))
        ours = SeqDataLoaders.from_arrays(ds["x"], ds["y"], valid_pct=0, bs=BS, drop_last=False).train
        peer = partial(one_epoch, DataLoader(ds.with_format("torch"), BS, shuffle=True, collate_fn=pad_rows))
        yield from contest("A mapped Arrow file", peer, "torch, `datasets`", {"": partial(one_epoch, ours)}, len(ds))


def stream() -> Rows:
    budget = int(32 * LENS.mean())
    ours = {"": partial(one_epoch, our_stream(LENS, budget))}
    return contest("A stream, planned and padded", partial(lhotse_buckets(LENS, budget), 0), "lhotse, planned", ours)


def planning() -> Rows:
    lens = heavy_tail(1_000_000)
    peer = SortedDL(range(len(lens)), res=lens.tolist(), bs=32, shuffle=True, num_workers=0)
    plan = partial(plan_batches, lens, shuffle=True)
    ours = {"`bs=32`": partial(plan, 32), "`budget`": partial(plan, budget=int(32 * lens.mean()))}
    return contest("Planning a million items, ", peer.get_idxs, "`SortedDL`", ours, len(lens))


def run() -> list[Table]:
    return [
        Table(
            "Planning and loading",
            "CPU time for one shuffled epoch of 20,000 Heavy tail items (10,000 in the Arrow file), float32, with a "
            "label each, at `bs=64` on one thread with no workers; medians of five alternating rounds. Our loaders' "
            "times include planning. For arrays, torch's `DataLoader` gets ready-made batches of indices, and items "
            "with time first, which suits it best. Making the loaders, which scans or caches every item once, is not "
            "timed. A budget is 32 × the mean length, and lhotse is its `DynamicBucketingSampler` with 30 buckets.",
            [*arrays(1), *arrays(32), *data_blocks(), *arrow_file(), *stream(), *planning()],
        )
    ]
