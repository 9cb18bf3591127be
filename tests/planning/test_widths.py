from itertools import combinations

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from fasttransform import Transform

from fastai_varlen.all import (
    BucketDL,
    Interpolate,
    PadBatch,
    RepeatPad,
    SeqBlock,
    SeqDataLoaders,
    TensorSeq,
    TensorSteps,
    VarLenCallback,
    batch_repeat,
    choose_widths,
)
from fastai_varlen.tfms.dicts import PadDict
from tests.toys import LENGTHS, VALID, Lens, Peak, told, toy_dls, toy_learner

TRAIN = np.array(LENGTHS[:40])


def padded_cost(lens, widths, power=1):
    return int((np.take(widths, np.searchsorted(widths, lens)) ** power).sum())


def least_cost(lens, n):
    """By the textbook recurrence, in quadratic time."""
    widths, counts = np.unique(lens, return_counts=True)
    below = np.cumsum([0, *counts])
    totals = [0, *(widths * below[1:])]
    for _ in range(n - 1):
        totals = [0, *(min(totals[: j + 1] + w * (below[j + 1] - below[: j + 1])) for j, w in enumerate(widths))]
    return totals[-1]


def widths_of(dl):
    return {x.shape[-1] for x, *_ in dl}


@pytest.mark.parametrize("power", [1, 2])
def test_no_other_widths_cost_less(power):
    rng = np.random.default_rng(power)
    for _ in range(150):
        lens, n = rng.integers(1, rng.integers(2, 14), rng.integers(1, 25)) ** rng.integers(1, 3), rng.integers(1, 6)
        *shorter, longest = np.unique(lens)
        best = min(padded_cost(lens, [*some, longest], power) for k in range(n) for some in combinations(shorter, k))
        widths = choose_widths(lens, n, cost=lambda w: w**power)
        assert len(widths) <= n and list(widths) == sorted(set(widths)) and padded_cost(lens, widths, power) == best


@pytest.mark.parametrize("n", [2, 7, 20])
def test_exact_for_large_lengths_and_for_ties(n):
    for lens in (np.random.default_rng(n).lognormal(13, 1, 400).astype(int), np.arange(1, 300)):
        assert padded_cost(lens, choose_widths(lens, n)) == least_cost(lens, n)


def test_a_million_distinct_lengths():
    assert choose_widths(np.arange(1, 10**6 + 1), 4) == (250_000, 500_000, 750_000, 10**6)


def test_edge_cases_and_bad_arguments():
    assert choose_widths([0, 0, 5], 3) == (1, 5) and choose_widths([3, 9], 1) == (9,)
    assert choose_widths([1, 2, 3], 2, cost=lambda w: w * 0 + 1)[-1] == 3
    with pytest.raises(ValueError, match="empty"):
        choose_widths([], 2)
    with pytest.raises(ValueError, match="must not fall"):
        choose_widths([1, 2, 3], 2, cost=lambda w: 1 / w)
    with pytest.raises(ValueError, match="n_widths"):
        toy_dls(n_widths=0)
    with pytest.raises(ValueError, match="one time axis"):
        BucketDL([torch.ones(2, 3), torch.ones(4, 5)], before_batch=PadBatch(dim=(0, 1)), n_widths=2)


@pytest.mark.parametrize("pad", [PadBatch, RepeatPad, Interpolate])
def test_every_loader_inherits_the_training_widths(pad, workers):
    pad, widths = pad(), choose_widths(TRAIN, 3)
    dls = toy_dls(SeqBlock(pad), n_widths=3, bs=2, num_workers=workers)
    assert widths_of(dls.train) == set(widths) and widths_of(dls.valid) <= {*widths, max(VALID)}
    assert widths_of(dls.test_dl([2, 3])) == {widths[0]} and widths_of(dls.test_dl([100])) == {100}
    assert pad.snap_to is None


def test_predictions_and_exports():
    learn = toy_learner(toy_dls(n_widths=3, before_batch=PadBatch(side="right")), Lens(), cbs=VarLenCallback())
    assert told(learn) == VALID
    learn.export()
    loaded = load_learner("export.pkl")
    assert loaded.dls.test_dl([2]).one_batch()[0].data.shape[-1] == choose_widths(TRAIN, 3)[0]
    assert told(loaded, dl=loaded.dls.test_dl([7, 2, 30])) == [7, 2, 30]


class Halve(Transform):
    def encodes(self, x: TensorSeq):
        return x[:, ::2]

    def out_lens(self, lens):
        return (lens + 1) // 2


def test_widths_follow_transforms_cropping_and_rounding():
    dls = toy_dls(SeqBlock(PadBatch(max_len=24, multiple_of=4)), item_tfms=Halve(), n_widths=3, bs=2)
    assert widths_of(dls.train) == set(choose_widths(-(-np.minimum((TRAIN + 1) // 2, 24) // 4) * 4, 3))


def test_a_clone_may_choose_anew():
    train = toy_dls(n_widths=2, bs=1).train
    assert [len(widths_of(dl)) for dl in (train.new(n_widths=5), train.new(n_widths=None), train)] == [5, 40, 2]


def test_step_targets_and_dicts_take_the_same_widths():
    widths = set(choose_widths(TRAIN, 3))
    tagged = BucketDL([(torch.ones(n), TensorSteps(torch.arange(n))) for n in TRAIN], bs=2, n_widths=3)
    assert {(x.shape[1], y.shape[1]) for x, y in tagged} == {(width, width) for width in widths}
    samples, pad = [({"ids": torch.arange(n)}, 0) for n in TRAIN], PadDict(pad_keys={"ids": 0})
    assert {x["ids"].shape[1] for x, _ in BucketDL(samples, bs=2, before_batch=pad, n_widths=3)} == widths


@pytest.mark.parametrize("sizing, more", [({"bs": 7}, 0), ({"bs": 7, "drop_last": False}, 2), ({"budget": 2500}, 2)])
def test_shapes_stay_few_over_epochs_and_batch_mates_change(sizing, more):
    for seed in range(5):
        lens = np.random.default_rng(seed).lognormal(4, 0.8, 1000 + seed).clip(1, 1000).astype(int)
        dls = SeqDataLoaders.from_arrays([np.ones(n) for n in lens], lens % 2, n_widths=5, seed=seed, **sizing)
        plans = [dls.train.plan(epoch) for epoch in range(8)]
        shapes = {shape for plan in plans for shape in zip(plan.sizes, plan.maxima(dls.train.costs()))}
        assert {x.shape for x, _ in dls.train} <= shapes and len(shapes) <= 5 + more
        assert len({x.shape for x, _ in dls.valid if x.shape[1] <= dls.train.widths[0][-1]}) <= 5 + 1
        assert max(size * width for size, width in shapes) <= sizing.get("budget", np.inf)
        assert batch_repeat(plans) < 0.3


def test_torch_compile_makes_one_graph_for_each_width():
    graphs = []
    model = torch.compile(Peak(), backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=False)
    dls = SeqDataLoaders.from_arrays([np.ones(n) for n in LENGTHS], [0, 1] * 30, valid_pct=0, bs=4, n_widths=3)
    toy_learner(dls, model, cbs=VarLenCallback()).fit(2)
    assert len(graphs) == 3
