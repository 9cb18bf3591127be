"""Streams, Arrow files and shapes: the figures that do not depend on the machine's load."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from benchmarks.data import heavy_tail, uniform
from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import BucketDL, PadBatch, SeqDataLoaders, StreamDL, batch_repeat, padding_waste

BUFFER, BUDGET = 10_000, int(32 * heavy_tail().mean())
FILE_BYTES = 2e9
NOISE = np.random.default_rng(0).random(128_000, dtype=np.float32)
STRETCHES = {"Heavy tail": 1, "16 times as long": 16}


def in_a_fresh_process(work: Callable[..., float], *args: object) -> float:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        return process.submit(work, *args).result()


def our_stream(lens: np.ndarray) -> StreamDL:
    items = [(NOISE[:n], idx) for idx, n in enumerate(lens)]
    return StreamDL(lambda: iter(items), budget=BUDGET, buffer_size=BUFFER, shuffle=True, seed=0)


def lhotse_stream(lens: np.ndarray) -> Callable[[int], list[list[int]]]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(idx), 0, float(n), 0) for idx, n in enumerate(lens)])
    with warnings.catch_warnings(action="ignore"):  # that the cuts are in memory, which spares it their parsing
        sampler = DynamicBucketingSampler(
            cuts, max_duration=BUDGET, num_buckets=30, buffer_size=BUFFER, shuffle=True, seed=0
        )

    def batches(epoch: int) -> list[list[int]]:
        sampler.set_epoch(epoch)
        return [[int(cut.id) for cut in batch] for batch in sampler]

    return batches


def stream_quality() -> list[dict[str, str]]:
    lens, rows = heavy_tail(100_000), []
    dl = our_stream(lens)
    for name, one_pass in {"lhotse": lhotse_stream(lens), "StreamDL": lambda _: [y.numpy() for _, y in dl]}.items():
        passes = [one_pass(epoch) for epoch in range(3)]
        waste, repeat = np.mean([padding_waste(lens, batches) for batches in passes]), batch_repeat(passes)
        rows.append(
            {"Method": name, "Waste": f"{waste:.1%}", "Repeat": f"{repeat:.1%}", "Batches": f"{len(passes[0]):,}"}
        )
    return rows


def stream_memory(n: int) -> float:
    def read() -> Iterator[tuple[np.ndarray, int]]:
        lens = heavy_tail().tolist()
        return ((NOISE[: lens[idx % len(lens)]].copy(), idx % 5) for idx in range(n))

    before = memory_mb("RssAnon")
    dls = SeqDataLoaders.from_stream(read, None, n_batches=n // 29, budget=BUDGET, buffer_size=BUFFER, seed=0)
    return max(memory_mb("RssAnon") for step, _ in enumerate(dls.train) if step % 20 == 0) - before


def write_arrow(file: Path, stretch: int) -> np.ndarray:
    """A file in the format of Hugging Face `datasets`, and its items' lengths."""
    lens = heavy_tail(int(FILE_BYTES / 4 / stretch / heavy_tail().mean() * 1.02)) * stretch
    schema = pa.schema({"x": pa.list_(pa.float32()), "y": pa.int64()})
    with pa.ipc.new_stream(str(file), schema) as writer:
        for part in np.split(lens, range(1000, len(lens), 1000)):
            offsets = np.concatenate([[0], np.cumsum(part)])
            x = pa.ListArray.from_arrays(offsets.astype(np.int32), np.resize(NOISE, offsets[-1]))
            writer.write_batch(pa.record_batch([x, pa.array(part // stretch % 5)], schema))
    return lens


def arrow_memory(file: Path) -> float:
    from datasets import Dataset

    before, ds = memory_mb("RssAnon"), Dataset.from_file(str(file))
    dls = SeqDataLoaders.from_arrays(ds["x"], ds["y"], valid_pct=0.01, bs=64, seed=0)
    return max(memory_mb("RssAnon") for step, _ in enumerate(dls.train) if step % 20 == 0) - before


def mapped_files() -> Iterator[dict[str, str]]:
    for name, stretch in STRETCHES.items():
        with TemporaryDirectory() as folder:
            lens = write_arrow(file := Path(folder) / "data.arrow", stretch)
            row = {"Lengths": name, "Items": f"{len(lens):,}", "File": f"{file.stat().st_size / 1e9:.2f} GB"}
            yield row | {"Anonymous memory": f"{in_a_fresh_process(arrow_memory, file):.0f} MB"}


def shapes() -> Iterator[dict[str, str]]:
    rng = np.random.default_rng(0)
    for n in (2_000, 20_000):
        area, ratio = rng.uniform(0.8, 1.2, n) * 200**2, rng.uniform(1.3, 1.9, n) ** rng.choice([-1, 1], n)
        data = {
            "Portrait and landscape images": np.sqrt([area * ratio, area / ratio]).T.astype(np.int64),
            "Two Uniform fields": uniform(2 * n).reshape(n, 2),
            "Two Heavy tail fields": heavy_tail(2 * n).reshape(n, 2),
        }
        for name, sides in data.items():
            is_image, row = "images" in name, {"Data": name, "Items": f"{n:,}"}
            cost = (lambda sides: sides.prod(-1)) if is_image else (lambda sides: sides.sum(-1))
            items = [
                (np.broadcast_to(NOISE[0], one), 0) if is_image else (NOISE[: one[0]], NOISE[: one[1]], 0)
                for one in sides
            ]
            pad = PadBatch(dim=(0, 1)) if is_image else PadBatch(fields=(0, 1))
            for by in ("length", "shape"):
                plans = list(map(BucketDL(items, 16, shuffle=True, seed=0, before_batch=pad, by=by).plan, range(5)))
                waste = 1 - cost(sides).sum() / np.mean([plan.sizes @ cost(plan.maxima(sides)) for plan in plans])
                row[f'`by="{by}"`'] = f"{waste:.1%} / {batch_repeat(plans):.0%}"
            yield row


def run() -> list[Table]:
    sizes = (100_000, 1_000_000)
    return [
        Table(
            "Bucketing a stream",
            f"Three shuffled passes over 100,000 Heavy tail items, with a buffer of {BUFFER:,} and a budget of 32 × "
            "the mean length. lhotse is its `DynamicBucketingSampler` with 30 buckets.",
            stream_quality(),
        ),
        Table(
            "A stream's memory",
            "About one pass of `from_stream` over a generator of such items, in a fresh process. The figure is the "
            "most `RssAnon` after every 20th batch, less that after the imports.",
            [{"Items": f"{n:,}", "Anonymous memory": f"{in_a_fresh_process(stream_memory, n):.0f} MB"} for n in sizes],
        ),
        Table(
            "A mapped Arrow file",
            "`Dataset.from_file`, `from_arrays` and one shuffled epoch at `bs=64`, with memory measured as above.",
            list(mapped_files()),
        ),
        Table(
            "Several axes or fields",
            "Waste / repeat over five shuffled epochs at `bs=16` and the default `mix`, counting every axis and field. "
            "The images' areas are within 20% of 200 × 200, and their long side is 1.3 to 1.9 times the short one. "
            "The two fields' lengths are unrelated.",
            list(shapes()),
        ),
    ]
