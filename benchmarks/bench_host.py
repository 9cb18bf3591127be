"""The host's time for a training step, on models so small that the arithmetic hardly counts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import set_seed
from torch import nn

from benchmarks.harness import Table, alternate
from fastai_varlen.all import SeqCNN, SeqDataLoaders, SeqNormalize

N_ITEMS, BS, WIDTH = 1280, 32, 32


def stock_layers() -> nn.Module:
    body = [nn.Conv1d(2, 8, 5, padding=2), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 8, 5, 2, 2), nn.BatchNorm1d(8)]
    return nn.Sequential(*body, nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 2))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "The built-in CNN": lambda: SeqCNN(2, 2, channels=(8, 8)),
    "A CNN of stock layers": stock_layers,
}


def learners(make: Callable[[], nn.Module], device: str = "cpu") -> dict[str, Learner]:
    set_seed(0)
    ys, everything = [at % 2 for at in range(N_ITEMS)], (range(N_ITEMS), [])
    ragged = [torch.randn(2, n) for n in np.random.default_rng(0).integers(WIDTH // 4, 2 * WIDTH - WIDTH // 4, N_ITEMS)]
    rows = [(torch.randn(2, WIDTH), y) for y in ys]
    block = DataBlock(
        (TransformBlock, CategoryBlock), getters=[ItemGetter(0), ItemGetter(1)], splitter=IndexSplitter([])
    )
    settings = {"bs": BS, "device": device, "num_workers": 0}
    loaders = {
        "list": DataLoaders.from_dsets(rows, [], **settings),
        "block": block.dataloaders(rows, **settings),
        "packed": SeqDataLoaders.from_arrays(ragged, ys, splits=everything, **settings),
        "normalised": SeqDataLoaders.from_arrays(ragged, ys, splits=everything, batch_tfms=SeqNormalize(), **settings),
    }
    return {name: Learner(dls, make(), CrossEntropyLossFlat()) for name, dls in loaders.items()}


def epoch(learn: Learner) -> Callable[[], None]:
    def fit() -> None:
        with learn.no_logging(), learn.no_mbar():
            learn.fit(1)

    for bar in [cb for cb in learn.cbs if cb.name == "progress"]:
        learn.remove_cb(bar)
    return fit


def run(device: str = "cpu", rounds: int = 7, **timing: Callable[[], float]) -> list[Table]:
    rows = []
    for name, make in MODELS.items():
        seconds = alternate({way: epoch(learn) for way, learn in learners(make, device).items()}, rounds, **timing)
        rows.append(
            {
                "Model": name,
                "Stock fastai, on a list": f"{seconds['list'] / (N_ITEMS // BS) * 1000:.2f} ms",
                "Stock fastai, on a `DataBlock`": f"{seconds['block'] / seconds['list']:.2f}×",
                "Packed": f"{seconds['packed'] / seconds['list']:.2f}×",
                "Packed, with `SeqNormalize`": f"{seconds['normalised'] / seconds['list']:.2f}×",
            }
        )
    method = (
        f"A whole training step in a plain `Learner` at `bs={BS}`: planning, fetching, callbacks, the model and Adam. "
        f"Each model has two layers of 8 channels. Stock fastai gets the same model and tensors of {WIDTH} steps, "
        f"from a plain list, which is its fastest way. Packed items have {WIDTH // 4} to {2 * WIDTH - WIDTH // 4 - 1} "
        "steps, with the same mean. On an accelerator, a small model waits for this time. Part of the cost of packing "
        "is won back, since a learner on our loaders offers each event only to the callbacks that have a method for "
        "it. On a CPU, batches this small take ways with fewer calls than an accelerator gets."
    )
    return [Table("The host's time for a step", method, rows)]
