"""`by="shape"` and `min_bs` in a loader."""

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock

from fastai_varlen.all import (
    BucketDL,
    PadBatch,
    PadDict,
    SeqBlock,
    SeqDataLoaders,
    SeqTargetBlock,
    batch_report,
    seq_learner,
)
from fastai_varlen.planning.plan import Batching, LengthTable

SIDES = np.random.default_rng(0).integers(1, 60, (640, 2))
PAIRS = [(torch.ones(a), torch.ones(b), 0) for a, b in SIDES]


def pairs(**kwargs):
    return BucketDL(PAIRS, before_batch=PadBatch(fields=(0, 1)), **kwargs)


def source_and_target(**kwargs):
    ys = [np.ones(b, int) for b in SIDES[:, 1]]
    splits, y_block = (range(640), []), SeqTargetBlock(aligned=False)
    return SeqDataLoaders.from_arrays([x for x, *_ in PAIRS], ys, splits=splits, y_block=y_block, **kwargs).train


def dict_entries(**kwargs):
    rows = [({"ids": a, "mask": a, "labels": b}, 0) for a, b, _ in PAIRS]
    return BucketDL(rows, before_batch=PadDict(pad_keys=dict.fromkeys(rows[0][0], 0)), **kwargs)


def sums(dl):
    return np.array([len(batch) * SIDES[batch].max(0).sum() for batch in dl.plan(0)])


@pytest.mark.filterwarnings("ignore:The validation set is empty")
@pytest.mark.parametrize("make", [pairs, source_and_target, dict_entries])
def test_every_field_counts(make):
    by_length, by_shape = (make(bs=8, shuffle=True, seed=0, by=by) for by in ("length", "shape"))
    assert 1 - SIDES.sum() / sums(by_shape).sum() < 0.5 * (1 - SIDES.sum() / sums(by_length).sum())
    assert 400 < sums(make(budget=500, shuffle=True, by="shape")).max() <= 500
    assert any('by="shape"' in tip for tip in batch_report(by_length).advice)
    assert not any('by="shape"' in tip for tip in batch_report(by_shape).advice)


def test_given_lengths_have_a_column_for_each_axis():
    measured = pairs(bs=8, by="shape").plan(0).flat().tolist()
    for given in ({"lens": SIDES}, {"length_func": lambda item: (len(item[0]), len(item[1]))}, {"lens": SIDES[:, 0]}):
        assert pairs(bs=8, by="shape", **given).plan(0).flat().tolist() == measured


def test_portraits_and_landscapes_part_and_predictions_keep_their_order():
    heights = [10, 30, 11, 29, 12, 28, 9, 31] * 4
    getters = {"get_x": lambda height: np.ones((1, height, 40 - height)), "get_y": lambda height: height > 20}
    dblock = DataBlock((SeqBlock(dim=(1, 2)), CategoryBlock), splitter=lambda _: (range(16), range(16, 32)), **getters)
    dls = dblock.dataloaders(heights, bs=4, by="shape", num_workers=0)
    assert all(len(set(y.tolist())) == 1 for dl in dls.loaders for _, y in dl)
    model = torch.nn.Sequential(torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten(), torch.nn.Linear(1, 2))
    assert seq_learner(dls, model).get_preds()[1].tolist() == [0, 1] * 8


def test_any_settings_take_each_item_once_within_the_limits():
    rng = np.random.default_rng(0)
    for seed in range(250):
        n, min_bs = rng.choice([1, 2, 5, 33, 200]), int(rng.choice([1, 1, 3]))
        fields = [rng.integers(0, 30, shape) for shape in ([(n, 2)], [n, n], [n, (n, 3), n])[seed % 3]]
        table = LengthTable.of_shapes(fields, [None, np.sqrt][seed % 2])
        budget = [None, float(table.sides.shape[1] * table.cost_at(table.sides.max(0)[None])[0] + 1) * 3][seed % 4 > 1]
        settings = {"max_bs": [None, 7][seed % 5 == 0], "shuffle": seed % 7 > 0, "mix": rng.choice([None, 0, 0.5, 1])}
        batching = Batching(8, budget, by="shape", min_bs=min_bs, packed=seed % 11 == 0, **settings)
        for plan in (batching.plan(table, seed, 0), batching.cut(np.arange(n), table)):
            assert sorted(plan.flat()) == list(range(n)) and plan.sizes.min() >= min(min_bs, n)
            assert budget is None or batching.batch_costs(plan, table).max() <= budget
            assert plan.sizes.max() <= (settings["max_bs"] or (n if budget else 8))


def test_min_bs_lets_batch_norm_train_under_a_budget():
    xs = [np.random.default_rng(n).normal(size=(1, n)) for n in (90, 70, *range(5, 24))]
    layers = [torch.nn.AdaptiveAvgPool1d(1), torch.nn.Flatten(), torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 2)]

    def fit(**kwargs):
        dls = SeqDataLoaders.from_arrays(xs, list("ab" * 11)[:21], splits=(range(19), [19, 20]), budget=100, **kwargs)
        seq_learner(dls, torch.nn.Sequential(*layers), pack=False).fit(2)

    with pytest.raises(ValueError, match="more than 1 value"):
        fit()
    with pytest.warns(UserWarning, match="2 item.* exceed the budget of 100 when 2"):
        fit(min_bs=2)
    with pytest.raises(ValueError, match="`min_bs=9` exceeds"):
        pairs(bs=8, min_bs=9)
