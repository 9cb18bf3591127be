"""Padding against randomness, beside fastai's `SortedDL` and lhotse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile
from fastai.text.data import SortedDL
from fastai.torch_core import set_seed

from benchmarks.data import asterisk_folder, heavy_tail, uniform
from benchmarks.harness import Table
from fastai_varlen.all import StreamDL, batch_repeat, get_audio_files, padding_waste, plan_batches

BS, EPOCHS = 32, 10
Planner = Callable[[int], Any]  # From the epoch to its batches


def sorted_dl(lens: np.ndarray, drop_last: bool = False) -> Planner:
    dl = SortedDL(range(len(lens)), res=lens.tolist(), bs=BS, shuffle=True, drop_last=drop_last, num_workers=0)
    return lambda epoch: list(dl.chunkify(dl.get_idxs()))


def lhotse_buckets(lens: np.ndarray, budget: int) -> Planner:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(idx), 0, float(n), 0) for idx, n in enumerate(lens)])
    sampler = DynamicBucketingSampler(cuts, max_duration=budget, num_buckets=30, shuffle=True, seed=0)

    def batches(epoch: int) -> list[list[int]]:
        sampler.set_epoch(epoch)
        return [[int(cut.id) for cut in batch] for batch in sampler]

    return batches


def our_stream(lens: np.ndarray, budget: int) -> StreamDL:
    zeros = np.zeros(lens.max(), np.float32)
    return StreamDL([(zeros[:n], idx) for idx, n in enumerate(lens)], budget=budget, shuffle=True, seed=0)


def planners(lens: np.ndarray) -> dict[str, Planner]:
    def ours(**settings: Any) -> Planner:
        return lambda epoch: plan_batches(lens, shuffle=True, epoch=epoch, **settings)

    budget = int(BS * lens.mean())
    stream = our_stream(lens, budget)
    return {
        "Random batches": ours(bs=BS, mix=1),
        "Frozen sort": ours(bs=BS, mix=0),
        "fastai SortedDL": sorted_dl(lens),
        "Ours": ours(bs=BS),
        "fastai SortedDL, drop_last": sorted_dl(lens, drop_last=True),
        "Ours, drop_last": ours(bs=BS, drop_last=True),
        "lhotse, budget": lhotse_buckets(lens, budget),
        "Ours, budget": ours(budget=budget),
        "Ours as a stream, budget": lambda epoch: [y.numpy() for _, y in stream],
    }


def quality() -> list[dict[str, str]]:
    asterisk = np.array([soundfile.info(file).frames for file in get_audio_files(asterisk_folder())])
    rows: dict[str, dict[str, str]] = {}
    for data, lens in {"Heavy tail": heavy_tail(), "Uniform": uniform(), "Asterisk": asterisk[asterisk > 0]}.items():
        set_seed(0)
        for method, planner in planners(lens).items():
            epochs = [planner(epoch) for epoch in range(EPOCHS)]
            waste = np.mean([padding_waste(lens, batches) for batches in epochs])
            count = f" ({np.mean(list(map(len, epochs))):.0f})" if "budget" in method else ""
            rows.setdefault(method, {"Method": method})[data] = f"{waste:.1%} / {batch_repeat(epochs):.1%}{count}"
    return list(rows.values())


def run() -> list[Table]:
    return [
        Table(
            "Waste and repeat",
            "Each cell is waste / repeat over ten epochs at `bs=32` with the default `mix`; less of both is better. "
            "The budget is 32 × the mean length, and the number of batches follows in brackets. lhotse is its "
            "`DynamicBucketingSampler` with 30 buckets, which also reads a stream; "
            "ours has its default buffer of 10,000 items. `drop_last`, the default for training, makes every batch "
            "full; without it our planner puts the one short batch where it saves the most padding.",
            quality(),
        ),
    ]
