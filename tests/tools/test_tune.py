import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.optimizer import Adam, OptimWrapper
from fastai.torch_core import set_seed
from torch import nn

from fastai_varlen.all import PadBatch, SeqDataLoaders, VarLenCallback, find_budget
from tests.toys import toy_learner

LENS = np.random.default_rng(0).integers(5, 101, 400)
EXACT = {"margin": 0, "tolerance": 0, "max_budget": 10**9}


class Limited(nn.Module):
    """Runs out of memory when `memory(items, width)` exceeds `limit`."""

    def __init__(self, limit, memory=lambda items, width: items * width, error=torch.OutOfMemoryError):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(), nn.Conv1d(1, 2, 1))
        self.limit, self.memory, self.error = limit, memory, error

    def check(self, x):
        if self.memory(*x.shape) > self.limit:
            raise self.error

    def forward(self, x, lens):
        self.check(x)
        return self.layers(x[:, None]).sum(-1) / lens[:, None]


class LimitedBackward(Limited):
    def forward(self, x, lens):
        out = self.layers(x[:, None]).mean(-1)
        if out.requires_grad:
            out.register_hook(lambda grad: self.check(x))
        return out


def learner(model, lens=LENS, cbs=(), opt_func=Adam, **kwargs):
    xs = [np.linspace(0, n, n) for n in lens]
    dls = SeqDataLoaders.from_arrays(xs, np.arange(len(xs)) % 2, splits=(range(300), range(300, 400)), seed=0, **kwargs)
    return toy_learner(dls, model, cbs=[VarLenCallback(pack=False), *cbs], opt_func=opt_func)


@pytest.mark.parametrize(
    "model",
    [
        Limited(1000),
        LimitedBackward(1000),
        Limited(1000, error=MemoryError),
        Limited(1000, error=RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")),
    ],
)
def test_finds_the_known_limit(model):
    assert find_budget(learner(model), **EXACT) == 1000
    assert 0.98 * 900 - 1 <= find_budget(learner(model), max_budget=10**9) <= 900


@pytest.mark.parametrize(
    "memory, limit",
    [(lambda n, w: n * w * w, 55_000), (lambda n, w: n * (w + 200), 9000), (lambda n, w: n, 12)],
    ids=["attention", "a large head", "items alone"],
)
@pytest.mark.filterwarnings("ignore:.*go in batches of their own")
def test_the_budget_found_trains_and_a_larger_one_allows_a_batch_that_fails(memory, limit):
    budget = find_budget(learner(Limited(limit, memory)), **EXACT | {"margin": 0.05})
    learner(Limited(limit, memory), budget=budget).fit(2)
    sizes = np.minimum(int(budget * 1.2) // LENS[:300], [(LENS[:300] <= n).sum() for n in LENS[:300]])
    assert memory(sizes, LENS[:300]).max() > limit


def test_the_loader_s_settings_count():
    assert find_budget(learner(Limited(55_000, lambda n, w: n * w * w), cost=np.square), **EXACT) // 1000 == 55
    assert find_budget(learner(Limited(1000), pad=PadBatch(width=300)), **EXACT) == 1199
    assert find_budget(learner(Limited(1000), max_bs=4), max_budget=10**9) == 400
    assert find_budget(learner(Limited(1000)), max_budget=555) == 555


def test_an_item_that_fits_under_no_budget_is_named():
    for place in (7, 350):
        with pytest.raises(MemoryError, match=f"item {place} does not fit"):
            find_budget(learner(Limited(1000), np.where(np.arange(400) == place, 1001, LENS)), **EXACT)


def torch_adam(params, lr):
    return OptimWrapper(params, torch.optim.Adam, lr=lr)


@pytest.mark.parametrize("opt_func", [Adam, torch_adam])
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_training_goes_on_as_if_nothing_had_happened(opt_func, epochs_before):
    def run(search):
        set_seed(0)
        learn = learner(Limited(1000), cbs=[MixUp(), GradientAccumulation(70)], opt_func=opt_func, budget=900)
        if epochs_before:
            learn.fit(epochs_before)
        if search:
            before = list(learn.cbs), learn.loss_func, learn.model.training, copy.copy(learn.recorder.__dict__)
            find_budget(learn, max_budget=10**9)
            assert before == (list(learn.cbs), learn.loss_func, learn.model.training, learn.recorder.__dict__)
        learn.fit(1)
        return [tensor.tolist() for tensor in learn.model.state_dict().values()], random.random(), np.random.rand()

    assert run(search=True) == run(search=False)


def test_other_errors_pass_through_and_nothing_is_written():
    learn = learner(Limited(1000, error=RuntimeError("shapes differ")), cbs=[CSVLogger(), SaveModelCallback()])
    before = copy.deepcopy(learn.model.state_dict())
    with pytest.raises(RuntimeError, match="shapes differ"):
        find_budget(learn, **EXACT)
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)
    assert learn.opt is None and not learn.model._forward_pre_hooks and not list(Path().iterdir())


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_mixed_precision_leaves_its_context():
    assert find_budget(learner(Limited(1000)).to_fp16(), **EXACT) == 1000
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


def test_bad_arguments_and_the_risk_on_a_cpu():
    with pytest.warns(UserWarning, match="max_budget"):
        find_budget(learner(Limited(1000)))
    with pytest.raises(ValueError, match="margin"):
        find_budget(learner(Limited(1000)), margin=10)
    rows = [(torch.ones(3), 0)] * 4
    with pytest.raises(TypeError, match="Only a `BucketDL`"):
        find_budget(toy_learner(DataLoaders.from_dsets(rows, rows, bs=2), loss_func=nn.MSELoss()))
