"""The time that a stream and a mapped Arrow file take, beside lhotse, `Ragged` and a torch `DataLoader`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.bench_large import BUFFER, STRETCHES, lhotse_stream, our_stream, write_arrow
from benchmarks.data import heavy_tail
from benchmarks.harness import Table, alternate
from fastai_varlen.all import Ragged, SeqDataLoaders
from fastai_varlen.items.arrow import ArrowSequences
from fastai_varlen.loaders.stream import Mark, Reader

PEER_BATCHES = 150


def count(batches: Iterable, most: int | None = None) -> int:
    return sum(1 for _ in islice(batches, most))


def stream() -> list[dict[str, str]]:
    lens = heavy_tail(100_000)
    dl = our_stream(lens)
    seconds = alternate(
        {
            "lhotse, choosing the batches": partial(lhotse_stream(lens), 0),
            "StreamDL, choosing the batches": lambda: [
                plan.flat() for *_, plan in dl.planned_buffers(Reader(size=BUFFER), Mark())
            ],
            "StreamDL, also padding them": partial(count, dl),
        },
        rounds=3,
    )
    peer = next(iter(seconds.values()))
    return [
        {"Work": name, "µs an item": f"{t / len(lens) * 1e6:.1f}", "Ratio": f"{t / peer:.2f}"}
        for name, t in seconds.items()
    ]


def pad_rows(rows: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence([row["x"] for row in rows], batch_first=True), torch.stack([row["y"] for row in rows])


def mapped_files() -> Iterator[dict[str, str]]:
    for name, stretch in STRETCHES.items():
        with TemporaryDirectory() as folder:
            lens = write_arrow(file := Path(folder) / "data.arrow", stretch)
            ds = Dataset.from_file(str(file))
            store = Ragged.write(ArrowSequences(ds["x"]).views(), Path(folder) / "store")
            stores = {"Arrow": ds["x"], "mapped": store, "held": Ragged.load(Path(folder) / "store", mmap=False)}
            ours = {
                kind: SeqDataLoaders.from_arrays(xs, ds["y"], valid_pct=0.01, bs=64, seed=0).train
                for kind, xs in stores.items()
            }
            peer = DataLoader(ds.with_format("torch"), 64, shuffle=True, collate_fn=pad_rows)
            work = {kind: partial(count, dl) for kind, dl in ours.items()} | {
                "torch": partial(count, peer, PEER_BATCHES)
            }
            seconds = alternate(work, rounds=3, warm_up=False)
            arrow, mapped, held = (seconds[kind] / ours[kind].n * 1e6 for kind in ours)
            plain = seconds["torch"] / PEER_BATCHES / 64 * 1e6
            yield {
                "Lengths": name,
                "Items": f"{len(lens):,}",
                "Arrow": f"{arrow:.1f} µs",
                "Ratio to a mapped `Ragged`": f"{arrow / mapped:.2f}",
                "To one in memory": f"{arrow / held:.2f}",
                "Speed-up over torch": f"{plain / arrow:.0f}×",
            }
            del ds, store, stores, ours, peer, work


def run() -> list[Table]:
    return [
        Table(
            "The time of a stream",
            "One pass of the stream above; medians of three alternating rounds. Both get items that are already in "
            "memory. lhotse's sampler only chooses batches, so the second row is the same work.",
            stream(),
        ),
        Table(
            "The time of a mapped Arrow file",
            "Time for each item in a shuffled epoch of the 2 GB files above, which the system has cached, at `bs=64` "
            "with no workers; medians of three alternating rounds. The torch `DataLoader` "
            "reads the same `Dataset` in torch format and calls `pad_sequence`, and is timed over its first "
            f"{PEER_BATCHES} batches.",
            list(mapped_files()),
        ),
    ]
