"""Per-step targets keep their meaning through every resize and crop."""

import numpy as np
import pytest
import torch

from fastai_varlen.all import (
    IGNORE_INDEX,
    BucketDL,
    Interpolate,
    SeqDataLoaders,
    TensorSeq,
    TensorSteps,
    TimeCrop,
    TimeStretch,
)


def resized(how, y, size):
    """`y` at `size` steps, beside an input that tells which step each came from."""
    sample = TensorSeq(torch.arange(len(y)).float()), TensorSteps(y)
    if how == "stretch":
        x, y = TimeStretch(size / len(y), size / len(y))(sample, split_idx=0)
    else:
        x, y = (field[0] for field in Interpolate(size, mode=how).collate([sample]))
    assert type(y) is TensorSteps and len(x) == len(y) == size
    return torch.tensor(x.tolist()), torch.tensor(y.tolist())


every_way = pytest.mark.parametrize("how", ["linear", "area", "nearest", "stretch"])


@every_way
@pytest.mark.parametrize("n", [20, 65, 100, 160, 320, 1000])
@pytest.mark.parametrize("gap", [torch.nan, IGNORE_INDEX])
def test_sparse_labels_keep_their_share_and_their_place(how, n, gap):
    steps = torch.arange(n)
    x, y = resized(how, torch.where(steps % 5 == 0, steps, gap), 64)
    known = y >= 0
    assert known.float().mean() == pytest.approx(0.2, abs=0.02)
    assert (y[known] % 5 == 0).all() and ((y - x)[known].abs() <= n / 64 + 1).all()


@every_way
def test_each_column_of_values_keeps_its_own_gaps(how):
    y = torch.stack([torch.linspace(0, 1, 320), torch.full((320,), torch.nan)], 1)
    y[200, 1] = 0.25
    _, y = resized(how, y, 64)
    assert not y[:, 0].isnan().any() and y[:, 1].nansum() == 0.25 == y[40, 1]


@every_way
@pytest.mark.parametrize("n", [20, 150])
def test_multi_hot_labels_never_blend(how, n):
    _, y = resized(how, torch.eye(3)[torch.arange(n) // 2 % 3], 64)
    assert set(y.flatten().tolist()) == {0, 1} and (y.sum(1) == 1).all()


def test_real_values_still_blend():
    assert resized("linear", torch.tensor([0.5, 4.5]), 4)[1].tolist() == [0.5, 1.5, 3.5, 4.5]


def test_gaps_in_an_input_do_not_spread():
    x = torch.where(torch.arange(100) % 5 == 0, 0.5, torch.nan)
    assert (Interpolate(64).collate([x]) == 0.5).sum() == 13


def test_sparse_targets_survive_a_factory():
    ys = [np.where(np.arange(n) % 5 == 0, 1.5, np.nan) for n in range(100, 120)]
    dls = SeqDataLoaders.from_arrays([np.ones(len(y), "f4") for y in ys], ys, pad=Interpolate(64), bs=4)
    y = torch.cat([y for _, y in dls.train])
    assert float((y == 1.5).float().mean()) == pytest.approx(0.21, abs=0.02)


@pytest.mark.parametrize("tfm", [TimeCrop(max_len=5), TimeCrop(0.1), TimeStretch(0.1, 0.1)], ids=repr)
@pytest.mark.parametrize("off", [-1, 1])
def test_a_target_of_another_length_is_refused_before_it_is_augmented(tfm, off):
    items = [(torch.ones(40), TensorSteps(torch.zeros(40 + off * (idx == 2)))) for idx in range(4)]
    with pytest.raises(ValueError, match=f"item 2.* has 40 steps and its target {40 + off}"):
        list(BucketDL(items, bs=2, shuffle=True, after_item=tfm))
