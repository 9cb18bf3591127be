"""Windows of long OGG recordings as mel spectrograms: time, memory and values."""

from __future__ import annotations

import shutil
import statistics
import tempfile
import time
import warnings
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
from fastai_varlen.all import MelSpec, WindowDataLoaders, get_audio_files, read_audio

SR, SECS, HOP_SECS, BS = 32_000, 5, 2.5, 64
TIMED_FILES, ROUNDS, MEMORY_BATCHES = 4, 5, 6
warnings.filterwarnings("ignore", ".*mel bands fall between")  # the peers have the same empty bands


class SeekAndRead(Dataset):
    """The loader that one writes by hand."""

    def __init__(self, files: list[Path], filters: np.ndarray):
        self.filters, self.window, self.spans = torch.from_numpy(filters), torch.hann_window(512), []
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
        stft = torch.stft(torch.from_numpy(mono), 512, 256, window=self.window, center=False, return_complex=True)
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
        f"(48 kHz stereo), mixed down, resampled to 32 kHz and turned into (128, 624) mels. Batches of {BS}, one "
        f"thread, no workers, median of {ROUNDS} rounds in which the loaders take turns by the batch. First epochs "
        "include building the loader. Without a cache, both spend most of their time in the same OGG decoder. The "
        "recordings and the folder cache are in the system's page cache; a cache too large for that runs at the "
        "disk's speed.",
        [
            {"Loader": name, "ms a window": f"{1000 * secs / count:.2f}", "Speed-up": f"{peer / secs:.2f}×"}
            for name, secs in medians.items()
        ],
    )


def peak_memory(files: list[Path]) -> tuple[int, float]:
    torch.set_num_threads(1)
    before, dl = memory_mb("VmRSS"), our_loader(files)
    sum(islice(batch_sizes(dl), MEMORY_BATCHES))
    return dl.n, memory_mb() - before


def three_hours(source: Path, path: Path) -> Path:
    minute = read_audio(source, 8000)[0, : 60 * 8000].numpy()
    with sf.SoundFile(path, "w", 8000, 1) as out:
        for second in np.tile(np.arange(60), 180):
            out.write(minute[second * 8000 :][:8000])
    return path


def memory(files: list[Path], scratch: Path) -> Table:
    copies = [Path(shutil.copy(file, scratch / f"{copy} {file.name}")) for copy in range(9) for file in files]
    corpora = {
        f"The {len(files)} Singularity files": files,
        "Ten times the files": [*files, *copies],
        "With a three-hour file": [*files, three_hours(files[0], scratch / "long.ogg")],
    }
    found = {}
    for name, corpus in corpora.items():
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            found[name] = process.submit(peak_memory, corpus).result()
    base = next(iter(found.values()))[1]
    return Table(
        "Memory without a cache",
        f"Peak resident memory above the imports, in a fresh process that indexes the files and loads {MEMORY_BATCHES} "
        "shuffled batches as above. The three-hour file is a looped minute, as 8 kHz mono OGG.",
        [
            {"Recordings": name, "Windows": f"{n:,}", "Peak MB": f"{mb:.0f}", "Growth": f"{mb / base - 1:+.0%}"}
            for name, (n, mb) in found.items()
        ],
    )


def values(files: list[Path], librosa) -> Table:
    dl, gaps = our_loader(files).new(shuffle=False), []
    for file, windows in dl.items.groupby("path", observed=True):
        samples, sr = sf.read(file, dtype="float32")
        whole = np.pad(soxr.resample(samples.mean(1), sr, SR), (0, SECS * SR))
        for idx, start_secs in windows.start_secs.items():
            wave = whole[round(start_secs * SR) :][: SECS * SR]
            power = librosa.feature.melspectrogram(y=wave, sr=SR, n_fft=512, hop_length=256, center=False)
            gaps.append(np.abs(dl.dataset[idx][0][0].numpy() - librosa.power_to_db(power)).max())
    return Table(
        "Mel values against librosa",
        f"Each window of {len(files)} Singularity files, read by itself, against librosa {librosa.__version__} on that "
        "slice of the whole decoded and resampled file.",
        [{"Windows": str(len(gaps)), "Largest difference": f"{max(gaps):.4f} dB"}],
    )


def run() -> list[Table]:
    import librosa

    warnings.filterwarnings("ignore", "Empty filters")
    files = list(
        get_audio_files(
            installed_folder("SINGULARITY_MUSIC", "/usr/share/games/singularity/music", "singularity-music")
        )
    )
    filters = librosa.filters.mel(sr=SR, n_fft=512, n_mels=128)
    with tempfile.TemporaryDirectory() as scratch:
        checked = values(files[-3:], librosa)  # also warms up the libraries
        return [times(files[:TIMED_FILES], filters, Path(scratch)), memory(files, Path(scratch)), checked]
