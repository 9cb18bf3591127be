"""The pretend device objects to what CUDA objects to. If it did not, the tests that use it would show nothing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from tests.devices.pretend import DEVICE


def there(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda: there(1.0) + torch.ones(1), "same device"),
        (lambda: nn.Linear(1, 1)(there(1.0)), "same device"),
        (lambda: torch.ones(2)[there(0)], "indices should be"),
        (lambda: np.asarray(there(1)), "to numpy"),
        (lambda: pack_padded_sequence(there([1.0]), there(1)), "CPU int64"),
        (lambda: nn.Embedding(2, 1).to(DEVICE)(there(2)), "device-side assert"),
        (lambda: list(DataLoader([0], collate_fn=there, num_workers=1, multiprocessing_context="fork")), "forked"),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, misuse, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse()


def test_it_records_each_sync_and_nothing_else(gpu):
    x = there(1, 2)
    assert (x * 2 + torch.tensor(1))[torch.tensor([0])].device == DEVICE and not gpu.syncs
    x.tolist(), x.cpu(), bool(x.any()), x[x > 1], x[: x[0]], x.repeat_interleave(x)
    assert len(gpu.syncs) == 6 and all("test_pretend.py" in line for line in gpu.syncs)


def test_the_hosts_seed_does_not_reach_it(gpu):
    draws = []
    for _ in range(2):
        torch.default_generator.manual_seed(0)
        draws.append(torch.randn_like(there(0.0)).item())
    assert draws[0] != draws[1]
