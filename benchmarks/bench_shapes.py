"""What few widths save in compilations, and what they cost in padding."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from benchmarks.data import heavy_tail
from benchmarks.harness import Table
from fastai_varlen.all import PadBatch, SeqDataLoaders, batch_repeat

BS, EPOCHS = 64, 3
LENS = heavy_tail()
BUDGET = int(BS * LENS.mean())
SETTINGS: dict[str, dict[str, Any]] = {
    "`bs=64`": {"bs": BS},
    "`bs=64`, `multiple_of=256`": {"bs": BS, "pad": PadBatch(multiple_of=256)},
    "`bs=64`, powers of two": {"bs": BS, "pad": PadBatch(snap_to=2 ** np.arange(6, 14))},
    "`bs=64`, `n_widths=8`": {"bs": BS, "n_widths": 8},
    "`bs=64`, `n_widths=16`": {"bs": BS, "n_widths": 16},
    "budget": {"budget": BUDGET},
    "budget, `n_widths=8`": {"budget": BUDGET, "n_widths": 8},
}


class CountingBackend:
    """A `torch.compile` backend that runs each graph as it is."""

    def __init__(self) -> None:
        self.graphs = 0

    def __call__(self, graph: Any, inputs: Any) -> Any:
        self.graphs += 1
        return graph.forward


def compilations(settings: dict[str, Any]) -> dict[str, str]:
    noise = np.random.default_rng(0).random(LENS.max(), dtype=np.float32)
    dl = SeqDataLoaders.from_arrays(
        [noise[:n] for n in LENS], LENS % 5, valid_pct=0, seed=0, with_lens=True, **settings
    )[0]
    torch.compiler.reset()
    static, automatic = CountingBackend(), CountingBackend()
    models = [
        torch.compile(lambda x: x.relu().sum(-1), backend=static, dynamic=False),
        torch.compile(lambda x: x.relu().sum(-1), backend=automatic),
    ]
    real = padded = 0
    with torch._dynamo.config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
        for _ in range(EPOCHS):
            for x, _ in dl:
                real, padded = real + int(x.lens.sum()), padded + x.data.numel()
                for model in models:
                    model(x.data.as_subclass(torch.Tensor))
    return {
        "Graphs, static shapes": str(static.graphs),
        "Graphs, torch's default": str(automatic.graphs),
        "Waste": f"{1 - real / padded:.1%}",
        "Repeat": f"{batch_repeat([dl.plan(epoch) for epoch in range(10)]):.1%}",
    }


def run() -> list[Table]:
    return [
        Table(
            "Compilations with few widths",
            f"{EPOCHS} training epochs of 20,000 Heavy tail items through `torch.compile` on CPU, with a backend that "
            "counts graphs and no limit on their number. Static shapes (`dynamic=False`) need a graph for each batch "
            "shape, as cuDNN autotuning and CUDA graphs need a search or a recording. By default torch moves to "
            "symbolic shapes after the first change, and then gains nothing from few widths. The budget is 64 × the "
            "mean length. The powers of two run from 64 to 8,192.",
            [{"Batches": name, **compilations(settings)} for name, settings in SETTINGS.items()],
        ),
    ]
