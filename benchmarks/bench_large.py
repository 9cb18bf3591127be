"""The memory that data takes when it is streamed, or mapped from disk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.data import heavy_tail
from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import Ragged, SeqDataLoaders

N_ITEMS = 1_000_000
NOISE = np.random.default_rng(0).random(8_000, dtype=np.float32)


def write_arrow(file: Path, lens: np.ndarray) -> None:
    """A file in the format of Hugging Face `datasets`."""
    schema = pa.schema({"x": pa.list_(pa.float32()), "y": pa.int64()})
    with pa.ipc.new_stream(str(file), schema) as writer:
        for part in np.split(lens, range(1000, len(lens), 1000)):
            offsets = np.concatenate([[0], np.cumsum(part)])
            x = pa.ListArray.from_arrays(offsets.astype(np.int32), np.resize(NOISE, offsets[-1]))
            writer.write_batch(pa.record_batch([x, pa.array(part % 5)], schema))


def from_stream(folder: Path) -> SeqDataLoaders:
    def read() -> Iterator[tuple[np.ndarray, int]]:
        return ((NOISE[:n].copy(), int(n) % 5) for n in heavy_tail(N_ITEMS))

    return SeqDataLoaders.from_stream(read, None, n_batches=N_ITEMS // 64)


def from_arrow(folder: Path) -> SeqDataLoaders:
    ds = datasets.Dataset.from_file(str(folder / "data.arrow"))
    return SeqDataLoaders.from_arrays(ds["x"], ds["y"], valid_pct=0)


def from_store(folder: Path) -> SeqDataLoaders:
    store = Ragged.load(folder / "store")
    return SeqDataLoaders.from_arrays(store, store.lens % 5, valid_pct=0)


def memory(make: Callable[[Path], SeqDataLoaders], folder: Path) -> float:
    before = memory_mb("RssAnon")
    return max(memory_mb("RssAnon") for step, _ in enumerate(make(folder).train) if step % 20 == 0) - before


def run() -> list[Table]:
    lens, rows = heavy_tail(N_ITEMS), []
    sources = {"A generator": from_stream, "A mapped Arrow file": from_arrow, "A mapped `Ragged`": from_store}
    with TemporaryDirectory() as folder:
        write_arrow(Path(folder) / "data.arrow", lens)
        Ragged.write((NOISE[:n] for n in lens), Path(folder) / "store")
        for name, make in sources.items():
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
                used = process.submit(memory, make, Path(folder)).result()
            rows.append({"Source": name, "Data": f"{lens.sum() * 4 / 1e6:,.0f} MB", "Memory": f"{used:.0f} MB"})
    return [
        Table(
            "Data that is not held in memory",
            "One shuffled epoch of a million Heavy tail items through `from_stream` or `from_arrays` with default "
            "settings, each in a fresh process. Memory is the most `RssAnon` after every 20th batch, less that after "
            "the imports.",
            rows,
        )
    ]
