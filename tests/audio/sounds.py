"""Recordings for tests, sound and damaged."""

import os
from pathlib import Path

import numpy as np
import soundfile as sf
import torch
from torch import nn

from fastai_varlen.all import MelSpec, WindowDataLoaders

SR = 8000
SPEC = MelSpec(SR, n_fft=256, hop_length=128, n_mels=16)
FORMATS = ["wav", "flac", "ogg", "mp3"]


def tone(hz, secs, sr=SR, amplitude=0.5):
    return (amplitude * np.sin(2 * np.pi * hz * np.arange(round(secs * sr)) / sr)).astype(np.float32)


def chirp(secs, sr=SR):
    """Never the same twice, with bursts of noise that vary a compressed file's bit rate."""
    time = np.arange(round(secs * sr)) / sr
    noise = 0.05 * np.random.default_rng(0).standard_normal(len(time)) * (time % 2 < 1)
    return (0.4 * np.sin(2 * np.pi * (100 + 100 * time) * time) + noise).astype(np.float32)


def write(path, samples, sr=SR, **kwargs):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, samples, sr, **kwargs)
    return path


def ramp(path, n, sr=100):
    """A file whose samples count from 1, so that a window tells where it came from."""
    return write(path, np.arange(1, n + 1, dtype=np.float32), sr, subtype="FLOAT")


def cut_off(path, keep):
    os.truncate(path, int(os.path.getsize(path) * keep))
    return path


def claim(flac, frames):
    """Make a FLAC file's header claim that length."""
    data = bytearray(flac.read_bytes())
    data[18:26] = (int.from_bytes(data[18:26]) >> 36 << 36 | frames).to_bytes(8)
    flac.write_bytes(data)
    return flac


def birds(folder="birds", secs=(0.5, 1.5, 2, 3, 4.2), suffix="flac"):
    """A folder for each of two pitches. Each file has its own noise."""
    rng = np.random.default_rng(0)
    for label, hz in (("high", 2500), ("low", 500)):
        for at, length in enumerate(secs):
            samples = tone(hz, length)
            write(f"{folder}/{label}/{at}.{suffix}", samples + 0.02 * rng.standard_normal(len(samples)))
    return Path(folder)


def bird_dls(folder=None, **kwargs):
    return WindowDataLoaders.from_folder(folder or birds(), **{"secs": 1, "spec": SPEC, "seed": 0, "bs": 4, **kwargs})


def inputs(dl):
    """The inputs of one pass, as one plain tensor."""
    return torch.cat([x.as_subclass(torch.Tensor) for x, *_ in dl])


def in_order(dl, **kwargs):
    return inputs(dl.new(shuffle=False, drop_last=False, **kwargs))


class FirstSample(nn.Module):
    """Scores a window by its first sample for the first class, and by the rest of 1 for the second."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return torch.stack([x[:, 0, 0], 1 - x[:, 0, 0]], 1)
