import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastai_varlen.all import BucketSampler, PadBatch, batch_repeat, padding_waste, plan_batches


def as_sets(plan):
    return {frozenset(batch.tolist()) for batch in plan}


def random_lens(rng):
    n = int(rng.integers(1, 300))
    return [rng.integers(0, 50, n), rng.lognormal(3, 1, n).astype(int), np.full(n, 7)][rng.integers(3)]


@pytest.mark.filterwarnings("ignore:.*exceed the budget")
@pytest.mark.parametrize("seed", range(20))
def test_every_index_appears_once_and_the_limits_hold(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        lens, mix = random_lens(rng), [None, 0, 0.3, 1][rng.integers(4)]
        budget, max_bs = [None, int(rng.integers(10, 600))][rng.integers(2)], [None, 5][rng.integers(2)]
        bs = 64 if budget else int(rng.integers(1, 40))
        settings = {"budget": budget, "max_bs": max_bs, "shuffle": bool(rng.integers(2)), "mix": mix}
        plan = plan_batches(lens, bs, seed=seed, epoch=int(rng.integers(9)), **settings)
        assert sorted(np.concatenate(list(plan))) == list(range(len(lens)))
        costs = [len(batch) * lens[batch].max() for batch in plan]
        assert costs[0] == max(costs)
        for batch, cost in zip(plan, costs):
            assert len(batch) <= min(max_bs or np.inf, np.inf if budget else bs)
            assert budget is None or cost <= budget or len(batch) == 1


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_small_dataset_is_one_batch(drop_last):
    assert plan_batches([1, 2, 3, 4, 5], 8, shuffle=True, drop_last=drop_last).sizes.tolist() == [5]


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_remainder_is_never_a_batch_of_one_and_never_the_same_items(drop_last):
    plans = [plan_batches(range(1, 10), 4, shuffle=True, drop_last=drop_last, epoch=epoch) for epoch in range(50)]
    assert min(plan.sizes.min() for plan in plans) > 1
    assert np.bincount(np.concatenate([plan.flat() for plan in plans]), minlength=9).min() >= 44


def test_no_avoidable_batch_of_one_under_a_budget():
    for n in range(2, 40):
        assert plan_batches([5] * n, budget=20, shuffle=True).sizes.min() > 1


def test_the_budget_counts_padding():
    assert as_sets(plan_batches([2, 2, 2, 9], budget=20)) == {frozenset({3, 0}), frozenset({1, 2})}
    rounded = plan_batches([2, 2, 2, 9], budget=20, cost=PadBatch(multiple_of=8).widths)
    assert sorted(rounded.sizes) == [1, 1, 2]


def test_an_item_over_the_budget_goes_alone_with_a_warning():
    with pytest.warns(UserWarning, match="item 1, at 30"):
        assert plan_batches([2, 30, 2], budget=20)[0].tolist() == [1]


def test_max_bs_caps_a_budget():
    assert plan_batches([1] * 100, budget=1000, max_bs=8).sizes.max() == 8


def test_a_cost_function_bounds_attention():
    lens = np.arange(1, 100)
    plan = plan_batches(lens, budget=20_000, shuffle=True, cost=np.square)
    assert (plan.sizes * plan.maxima(lens) ** 2 <= 20_000).all()
    assert plan.sizes.max() > 4 * plan.sizes.min()


def test_bs_beside_a_budget_is_refused_and_drop_last_drops_nothing():
    with pytest.raises(ValueError, match="max_bs=4"):
        plan_batches([3] * 11, 4, budget=9)
    assert len(plan_batches([3] * 11, max_bs=4, budget=9, drop_last=True, shuffle=True).flat()) == 11


def test_batch_mates_change_with_the_epoch_and_repeat_with_the_seed():
    first, again, second = (plan_batches(range(1, 65), 4, shuffle=True, epoch=epoch) for epoch in (0, 0, 1))
    assert first.flat().tolist() == again.flat().tolist()
    assert len(as_sets(first) & as_sets(second)) < 4


def test_the_order_of_batches_is_not_tied_to_length():
    lens = np.arange(1, 1001)
    widths = plan_batches(lens, 10, shuffle=True).maxima(lens)
    assert widths[0] == 1000
    assert abs(np.corrcoef(widths[1:-1], widths[2:])[0, 1]) < 0.3


def test_mix_runs_from_a_frozen_sort_to_random_batches():
    lens = np.random.default_rng(0).integers(1, 1000, 2000)
    runs = [[plan_batches(lens, 20, shuffle=True, mix=mix, epoch=e) for e in range(5)] for mix in (0, 0.3, 0.6, 1)]
    waste, repeat = [padding_waste(lens, run[0]) for run in runs], [batch_repeat(run) for run in runs]
    assert waste == sorted(waste) and repeat == sorted(repeat, reverse=True)
    assert repeat[0] == 1 and repeat[-1] == pytest.approx(19 / 1999, abs=0.002)


def test_waste_and_repeat_match_worked_examples():
    assert padding_waste([1, 3, 2], [[0, 1], [2]]) == pytest.approx(1 - 6 / 8)
    assert batch_repeat([[[0, 1, 2], [3, 4, 5]], [[0, 1, 3], [2, 4, 5]]]) == pytest.approx(2 / 6)


@pytest.mark.parametrize(
    "lens, message",
    [([], "empty"), ([3, -1], "-1 for item 1"), ([3, np.nan], "nan for item 1"), ([1.5], "1.5"), (["a"], "dtype")],
)
def test_bad_lengths_are_named(lens, message):
    with pytest.raises(ValueError, match=message):
        plan_batches(lens)


@pytest.mark.parametrize(
    "setting", [{"bs": 0}, {"budget": -1}, {"mix": 2}, {"max_bs": 0}, {"seed": -1}, {"epoch": 0.5}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        plan_batches([1, 2], **setting)


def test_a_torch_loader_needs_no_fastai_object(workers):
    data = [(torch.ones(3, n), n) for n in range(1, 41)]
    sampler = BucketSampler(range(1, 41), 4, shuffle=True, seed=0)
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=PadBatch().collate, num_workers=workers)
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == 10
    assert all(type(x) is torch.Tensor and x[:, 0].sum(-1).tolist() == y.tolist() for x, y in first)
    assert [y.tolist() for _, y in first] != [y.tolist() for _, y in second]
    sampler.set_epoch(0)
    assert [y.tolist() for _, y in loader] == [y.tolist() for _, y in first]
