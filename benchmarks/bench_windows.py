"""Windows of long OGG recordings as mel spectrograms: time and memory."""

from __future__ import annotations

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile as sf
import soxr
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.data import installed_folder
from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import MelSpec, WindowDataLoaders, get_audio_files

SR, SECS, HOP_SECS, BS = 32_000, 5, 2.5, 64
TIMED_FILES, ROUNDS, MEMORY_BATCHES, N_FFT = 2, 3, 3, 1024


class SeekAndRead(Dataset):
    """The loader that one writes by hand."""

    def __init__(self, files: list[Path], filters: np.ndarray):
        self.filters, self.window, self.spans = torch.from_numpy(filters), torch.hann_window(N_FFT), []
        for file in files:
            info = sf.info(file)
            width, hop = SECS * info.samplerate, int(HOP_SECS * info.samplerate)
            self.spans += [(file, start, width) for start in range(0, max(info.frames - width, 0) + hop, hop)]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, idx: int) -> tuple[torch.Tensor, int]:
        file, start, width = self.spans[idx]
        samples, sr = sf.read(file, width, start, dtype="float32", always_2d=True, fill_value=0)
        mono = soxr.resample(samples @ np.full(samples.shape[1], 1 / samples.shape[1], np.float32), sr, SR)
        stft = torch.stft(torch.from_numpy(mono), N_FFT, 256, window=self.window, center=False, return_complex=True)
        mel = 10 * (self.filters @ (stft.real**2 + stft.imag**2)).clamp(min=1e-10).log10()
        return mel.clamp(min=mel.max() - 80)[None], 0


def our_loader(files: list[Path], cache: object = None):
    table = pd.DataFrame({"path": files, "label": "music"})
    settings = {"secs": SECS, "hop_secs": HOP_SECS, "spec": MelSpec(SR), "bs": BS, "seed": 0, "cache": cache}
    return WindowDataLoaders.from_df(table, valid_pct=0, drop_last=False, num_workers=0, **settings).train


def batch_sizes(dl: Iterable) -> Iterator[int]:
    for x, _ in dl:
        yield len(x)


def epochs_in_turns(loaders: dict[str, Iterable]) -> dict[str, tuple[float, int]]:
    """Seconds and windows of an epoch of each. They take turns by the batch, as a shared core's speed drifts."""
    running = {name: batch_sizes(dl) for name, dl in loaders.items()}
    totals = dict.fromkeys(loaders, (0.0, 0))
    while running:
        for name, sizes in list(running.items()):
            start, size = time.perf_counter(), next(sizes, 0)
            totals[name] = totals[name][0] + time.perf_counter() - start, totals[name][1] + size
            if not size:
                del running[name]
    return totals


def times(files: list[Path], filters: np.ndarray, scratch: Path) -> Table:
    makers = {
        "torch `DataLoader`: open, seek, read, mel": lambda: DataLoader(SeekAndRead(files, filters), BS, True),
        "No cache": lambda: our_loader(files),
        "Folder cache, first epoch": lambda: our_loader(files, scratch / "cache"),
        "Memory cache, first epoch": lambda: our_loader(files, "memory"),
    }
    seconds, counts = defaultdict(list), set()
    for _ in range(ROUNDS):
        loaders, building = {}, defaultdict(float)
        for name, make in makers.items():
            start, loaders[name] = time.perf_counter(), make()
            building[name] = time.perf_counter() - start
        cached = {name.replace("first epoch", "later epochs"): dl for name, dl in loaders.items() if "first" in name}
        for name, (secs, count) in (epochs_in_turns(loaders) | epochs_in_turns(cached)).items():
            seconds[name].append(building[name] + secs)
            counts.add(count)
        shutil.rmtree(scratch / "cache")
    (count,) = counts  # every contender gave the same number of windows
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    peer = next(iter(medians.values()))
    return Table(
        "An epoch of windows",
        f"{count} shuffled windows of {SECS} s, every {HOP_SECS} s, from {len(files)} of the Singularity OGG files "
        f"(48 kHz stereo), mixed down, resampled to 32 kHz and turned into (128, 622) mels. Batches of {BS}, one "
        f"thread, no workers, median of {ROUNDS} rounds in which the loaders take turns by the batch. First epochs "
        "include building the loader. Without a cache, both spend most of their time in the same OGG decoder. The "
        "recordings and the folder cache are in the system's page cache; a cache too large for that runs at the "
        "disk's speed.",
        [
            {"Loader": name, "ms a window": f"{1000 * secs / count:.2f}", "Speed-up": f"{peer / secs:.2f}×"}
            for name, secs in medians.items()
        ],
    )


def peak_memory(files: list[Path]) -> tuple[int, float, float]:
    torch.set_num_threads(1)
    before, start, dl = memory_mb("VmRSS"), time.process_time(), our_loader(files)
    secs = time.process_time() - start
    sum(islice(batch_sizes(dl), MEMORY_BATCHES))
    return dl.n, secs, memory_mb() - before


def from_spans(files: list[Path]) -> tuple[int, float, float]:
    rng, n = np.random.default_rng(0), 200 * len(files)
    starts, birds = rng.uniform(0, 3590, n), rng.choice([f"bird {at}" for at in range(50)], n)
    table = pd.DataFrame({"path": np.repeat(files, 200), "label": birds, "from": starts, "to": starts + 3})
    table = table.assign(confidence=rng.random(n), site=np.arange(n) // 2000, checked_by=rng.choice(list("abc"), n))
    before, start = memory_mb("VmRSS"), time.process_time()
    dls = WindowDataLoaders.from_df(table, start_col="from", end_col="to", hop_secs=SECS, group_col="site")
    return dls.train.n + dls.valid.n, time.process_time() - start, memory_mb() - before


def linked(files: list[Path], copies: int, scratch: Path) -> list[Path]:
    """Hard links, so that they count as other files and take no room."""
    links = {scratch / f"{copy} {file.name}": file for copy in range(copies) for file in files}
    for link, file in links.items():
        link.hardlink_to(file)
    return list(links)


def scale(files: list[Path], scratch: Path) -> Table:
    files = [Path(shutil.copy(file, scratch)) for file in files]
    sf.write(hour := scratch / "hour.wav", np.zeros(360_000), 100)
    corpora = {
        f"The {len(files)} Singularity files": (peak_memory, files),
        "Ten times the files": (peak_memory, linked(files, 10, scratch)),
        "800 hours, with 160,000 labelled spans": (from_spans, linked([hour], 800, scratch)),
    }
    rows = []
    for name, work in corpora.items():
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            n, secs, mb = process.submit(*work).result()
        rows.append({"Recordings": name, "Windows": f"{n:,}", "`from_df`, s": f"{secs:.1f}", "Peak MB": f"{mb:.0f}"})
    return Table(
        "Indexing and memory",
        "CPU seconds to build the loaders, and peak resident memory above the imports, each in a fresh process. The "
        f"first two also load {MEMORY_BATCHES} shuffled batches as above, without a cache. The last is a table of "
        "spans with three further columns, over silent WAV files of an hour, in windows that do not overlap.",
        rows,
    )


def run() -> list[Table]:
    import librosa

    music = installed_folder("SINGULARITY_MUSIC", "/usr/share/games/singularity/music", "singularity-music")
    files, filters = list(get_audio_files(music)), librosa.filters.mel(sr=SR, n_fft=N_FFT, n_mels=128)
    with tempfile.TemporaryDirectory() as scratch:
        return [times(files[:TIMED_FILES], filters, Path(scratch)), scale(files, Path(scratch))]
