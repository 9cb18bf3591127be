"""What differs on platforms that spawn their workers."""

import multiprocessing

import pytest
import torch

from fastai_varlen.all import BucketDL, SeqDataLoaders, check_loader


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_a_lambda_is_a_fault_only_in_a_loader_that_asks_for_spawned_workers(spawning):
    items = [(torch.full((n,), float(n)), n % 2) for n in range(1, 13)]
    options = {"bs": 4, "shuffle": True, "length_func": lambda item: len(item[0])}
    check_loader(BucketDL(items, num_workers=0, **options))
    with pytest.raises(AssertionError, match="(?i)pickl"):
        check_loader(BucketDL(items, num_workers=1, **options), num_workers=1)


def test_a_spawned_worker_gives_the_same_batches(spawning):
    dl = SeqDataLoaders.from_arrays([torch.randn(2, n) for n in range(1, 13)], list("ab") * 6, bs=4).train
    assert [x.tolist() for x, _ in dl.new(num_workers=1)] == [x.tolist() for x, _ in dl]
