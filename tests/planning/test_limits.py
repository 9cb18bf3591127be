"""The limits that cut an order: a budget of real steps, and a least batch size."""

import zlib

import numpy as np
import pytest

from fastai_varlen.all import batch_repeat, plan_batches
from fastai_varlen.planning.plan import Batching, LengthTable


def random_cases(n_cases):
    rng = np.random.default_rng(0)
    for seed in range(n_cases):
        lens = rng.lognormal(3, 1, rng.choice([1, 2, 3, 7, 50, 300])).astype(np.int64)
        settings = {"shuffle": seed % 4 > 0, "mix": [None, 0, 0.4, 1, 1][seed % 5], "max_bs": [None, 6, None][seed % 3]}
        yield seed, lens, settings | {"budget": max(lens.max(), 1) * rng.choice([0.6, 1, 3, 12])}


def test_a_packed_budget_bounds_the_sum_and_takes_every_item_once():
    for seed, lens, settings in random_cases(300):
        batching = Batching(packed=True, **settings)
        order = np.random.default_rng(seed).integers(len(lens), size=40)
        plan, cut = batching.plan(lens, seed, 1), batching.cut(order, lens)
        assert sorted(plan.flat()) == list(range(len(lens))) and cut.flat().tolist() == order.tolist()
        for batch in [*plan, *cut]:
            assert len(batch) == 1 or lens[batch].sum() <= settings["budget"]
            assert 0 < len(batch) <= (settings["max_bs"] or 300)
        totals = batching.batch_costs(plan, LengthTable(lens))
        assert totals.tolist() == [lens[batch].sum() for batch in plan] and totals[0] == totals.max()


def test_packed_batches_are_random_and_full():
    lens = np.random.default_rng(0).lognormal(5, 0.9, 4000).astype(np.int64).clip(1, 3000)
    batching = Batching(budget=32 * lens.mean(), shuffle=True, mix=1, packed=True)
    plans = [batching.plan(lens, 0, epoch) for epoch in range(3)]
    assert len(plans[0]) < 1.05 * 4000 / 32 and plans[0].sizes.min() > 1 and batch_repeat(plans) < 0.012
    assert np.mean([np.log(lens[batch]).std() for batch in plans[0]]) > 0.85


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("min_bs", [2, 3, 5])
def test_no_batch_is_under_min_bs(min_bs, packed):
    for seed, lens, settings in random_cases(120):
        batching = Batching(6, packed=packed, min_bs=min_bs, **settings | ({"budget": None} if seed % 7 == 0 else {}))
        for plan in (batching.plan(lens, seed, 0), batching.cut(np.arange(len(lens)), lens)):
            assert sorted(plan.flat()) == list(range(len(lens))) and plan.sizes.min() >= min(min_bs, len(lens))
            if batching.budget and lens.max() * (2 * min_bs - 1) <= batching.budget:
                assert batching.batch_costs(plan, LengthTable(lens)).max() <= batching.budget


def test_released_settings_keep_their_plans():
    lens, digest = np.arange(1, 301) ** 2 % 211, 0
    for limit in ({"bs": 7}, {"bs": 7, "drop_last": True}, {"budget": 400}, {"budget": 900, "max_bs": 9}):
        for shuffle, mix in ((False, None), (True, None), (True, 0), (True, 0.4), (True, 1)):
            plan = plan_batches(lens, shuffle=shuffle, mix=mix, seed=3, epoch=2, **limit)
            digest = zlib.crc32(repr([batch.tolist() for batch in plan]).encode(), digest)
    assert digest == 65767286
