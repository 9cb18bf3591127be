"""Other libraries' models in a plain `Learner`: the time and memory of an epoch, beside the least possible."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import timm
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelValidException
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import IndexSplitter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.data import SortedDL
from fastai.torch_core import set_seed
from torch import Tensor, nn
from tsai.models.FCN import FCN
from tsai.models.InceptionTime import InceptionTime
from tsai.models.TCN import TCN
from tsai.models.XResNet1d import xresnet1d18

from benchmarks.harness import Table, memory_mb
from fastai_varlen.all import SeqBlock

BS, N_ITEMS = 32, 128
LENS = np.random.default_rng(0).lognormal(4.6, 0.9, N_ITEMS).astype(int) + 1
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "FCN": (lambda: FCN(3, 4), (3,)),
    "InceptionTime": (lambda: InceptionTime(3, 4), (3,)),
    "TCN": (lambda: TCN(3, 4), (3,)),
    "xresnet1d18": (lambda: xresnet1d18(3, 4), (3,)),
    "resnet18, 32 bands": (lambda: timm.create_model("resnet18", in_chans=1, num_classes=4), (1, 32)),
}


class TrainOnly(Callback):
    def before_validate(self) -> None:
        raise CancelValidException


def pad(samples: list[tuple[Tensor, int]]) -> list[tuple[Tensor, int]]:
    width = max(x.shape[-1] for x, _ in samples)
    return [(F.pad(x, (0, width - x.shape[-1])), y) for x, y in samples]


def loaders(way: str, shape: tuple[int, ...], lens: Sequence[int]) -> DataLoaders:
    samples = [(torch.randn(*shape, n), at % 4) for at, n in enumerate(lens)]
    if way == "Packed":
        getters = {"get_x": lambda at: samples[at][0], "get_y": lambda at: samples[at][1]}
        blocks = DataBlock((SeqBlock(), CategoryBlock), splitter=IndexSplitter([]), **getters)
        return blocks.dataloaders(range(N_ITEMS), bs=BS, num_workers=0, seed=0)
    kind, extra = (SortedDL, {"sort_func": lambda one: one[0].shape[-1]}) if way == "`SortedDL`" else (TfmdDL, {})
    dl = kind(samples, bs=BS, shuffle=way != "Limit", before_batch=lambda batch: pad(batch), num_workers=0, **extra)
    return DataLoaders(dl, dl)


def epoch(name: str, way: str, lens: Sequence[int]) -> tuple[float, float, list[int]]:
    """An epoch's seconds, the megabytes by which it raises the process's peak, and each packed batch's mean length."""
    warnings.simplefilter("ignore")  # tsai's
    set_seed(0)
    (make, shape), means = MODELS[name], []
    learn = Learner(loaders(way, shape, lens), make(), loss_func=CrossEntropyLossFlat(), cbs=TrainOnly())
    if way == "Packed":
        first = next(layer for layer in learn.model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: means.append(round(inputs[0].lens.numpy().mean())))
    with learn.no_bar(), learn.no_logging():
        memory, start = memory_mb("VmRSS"), time.process_time()
        learn.fit(1)
        return time.process_time() - start, memory_mb() - memory, means


def in_new_process(name: str, way: str, lens: Sequence[int] = LENS) -> tuple[float, float, list[int]]:
    with ProcessPoolExecutor(1, mp_context=get_context("fork")) as process:
        return process.submit(epoch, name, way, lens).result()


def run() -> list[Table]:
    rows = []
    for name in MODELS:
        found = {way: in_new_process(name, way) for way in ("Packed", "`SortedDL`", "Random, padded")}
        seconds, memory, _ = in_new_process(name, "Limit", np.repeat(found["Packed"][2], BS))
        ratios = {way: f"{one[0] / seconds:.2f}× time, {one[1] / memory:.2f}× memory" for way, one in found.items()}
        rows.append({"Model": name, "Limit": f"{seconds:.1f} s, {memory:.0f} MB"} | ratios)
    method = (
        f"One training epoch of an unchanged tsai or timm model in a plain `Learner`, on {N_ITEMS} items of lognormal "
        f"length (4.6, 0.9) at `bs={BS}`, each in its own process. The limit is stock fastai on rectangles, each with "
        "as many steps as one packed batch has real ones. Time is CPU time on one thread, and memory the rise of the "
        "peak resident size. `SortedDL` pads less on a larger set, where the lengths in a batch are closer."
    )
    return [Table("Other libraries' models", method, rows)]
