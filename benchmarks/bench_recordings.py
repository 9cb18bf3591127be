"""Uncached windows of an hour of MP3 and of M4A."""

from __future__ import annotations

import tempfile
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import soundfile as sf

from benchmarks.data import installed_folder
from benchmarks.harness import Table, alternate
from fastai_varlen.all import get_audio_files, read_audio, read_header

SR, SECS, WINDOWS, LOOP_SECS, LOOPS = 44_100, 5, 15, 20, 180


def an_hour(music: np.ndarray, path: Path, codec: str) -> Path:
    """Encoding an hour is slow, so the same packets are written over and over."""
    with av.open(path, "w") as out:
        stream = out.add_stream(codec, SR, layout="stereo", bit_rate=128_000)
        frame = av.AudioFrame.from_ndarray(music, "fltp", "stereo")
        frame.sample_rate, frame.pts = SR, 0
        packets, at = [bytes(packet) for packet in stream.encode(frame)], 0
        for data in packets * LOOPS:
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.duration = stream, stream.codec_context.time_base, stream.frame_size
            packet.pts = packet.dts = at
            at += stream.frame_size
            out.mux(packet)
    return path


def seek_with_pyav(path: Path, start: int) -> np.ndarray:
    """What one writes by hand. It lands near the start, not on it."""
    with av.open(path) as container:
        container.seek(start * av.time_base // SR)
        frames, count = [], 0
        for frame in container.decode(audio=0):
            frames.append(frame.to_ndarray())
            if (count := count + frame.samples) >= SECS * SR:
                break
    return np.concatenate(frames, axis=1).mean(0)


def seek_with_soundfile(path: Path, start: int) -> np.ndarray:
    return sf.read(path, SECS * SR, start, dtype="float32")[0] @ np.full(2, 0.5, np.float32)


def ours(path: Path, start: int) -> object:
    return read_audio(path, start=start, frames=SECS * SR)


def read_all(reader, path: Path, starts: list[int]) -> None:
    for start in starts:
        reader(path, start)


def long_files(scratch: Path) -> Table:
    source = get_audio_files(
        installed_folder("SINGULARITY_MUSIC", "/usr/share/games/singularity/music", "singularity-music")
    )[0]
    music, rows = read_audio(source, SR, start=48_000 * 60, frames=48_000 * LOOP_SECS, mono=False).numpy(), []
    for name, codec in (("MP3", "libmp3lame"), ("M4A", "aac")):
        path, began = an_hour(music, scratch / f"hour.{name.lower()}", codec), time.perf_counter()
        frames, indexing = read_header(path).frames, time.perf_counter() - began
        starts = np.random.default_rng(0).integers(frames - SECS * SR, size=WINDOWS).tolist()
        readers = {"Ours": ours, "PyAV": seek_with_pyav} | ({"soundfile": seek_with_soundfile} if name == "MP3" else {})
        secs = alternate({key: partial(read_all, reader, path, starts) for key, reader in readers.items()}, rounds=3)
        times = {f"{key}, ms": f"{1000 * value / WINDOWS:.1f}" for key, value in secs.items()}
        rows.append({"File": name, "Counting packets, once": f"{indexing:.2f} s", **times})
    return Table(
        "A window of an hour-long file, uncached",
        f"{WINDOWS} random windows of {SECS} s, each opened, decoded and mixed down by itself; median of 3 rounds. "
        f"The files are {LOOP_SECS} s of Singularity music, looped for an hour at 44.1 kHz and 128 kb/s. "
        "The peers open the file, seek and read, with no run-up to make the samples exact. soundfile cannot read M4A.",
        rows,
    )


def run() -> list[Table]:
    with tempfile.TemporaryDirectory() as scratch:
        return [long_files(Path(scratch))]
