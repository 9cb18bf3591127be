"""The rules on a pretend GPU, which takes the ways that a CPU does not."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fastai_varlen.all import PackedTensor

from ..devices.pretend import DEVICE, pretend_gpu
from .test_rules import LENS, RULED

NAMES = [
    "conv",
    "wide conv 2d",
    "wide conv, time as height",
    "causal conv",
    "transposed",
    "pad",
    "avg pool ceil",
]
NAMES += ["adaptive max of 3", "lstm", "gru", "transformer", "causal attention", "gate", "one step", "sums", "extremes"]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", NAMES)
def test_a_rule_gives_the_same_on_a_device_and_never_waits_for_it(name):
    model, x = RULED[name](), PackedTensor.from_items([torch.randn(4, n) for n in LENS])

    def outputs(x):
        return [one.steps() if isinstance(one, PackedTensor) else one for one in tree_leaves(model(x))]

    expected = outputs(x)
    with pretend_gpu() as gpu:
        model.to(DEVICE)
        got = outputs(x.to(DEVICE))
        assert not gpu.syncs
        assert all(one.device == DEVICE for one in got)
    torch.testing.assert_close(got, expected)
