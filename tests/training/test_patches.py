"""Each change that `training.patches` makes to fastai or to a live object. Those for several processes are in
`test_distributed.py`."""

import copy
from pathlib import Path

import fastai.callback.fp16
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.hook import ActivationStats, hook_output
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner, load_learner
from fastcore.basics import defaults
from torch import nn

from fastai_varlen.all import SeqDataLoaders, VarLenCallback, seq_learner
from tests.toys import LENGTHS, VALID, Lens, flat, quiet, told, toy_block, toy_dls, toy_learner


def test_only_a_learner_on_our_loaders_gets_the_callback():
    assert [type(cb) for cb in toy_learner(toy_dls()).cbs].count(VarLenCallback) == 1
    assert [type(cb) for cb in toy_learner(toy_dls(), cbs=VarLenCallback()).cbs].count(VarLenCallback) == 1
    rows = [(torch.ones(1), torch.zeros(1))] * 4
    other = Learner(DataLoaders.from_dsets(rows, rows, bs=2), nn.Linear(1, 1), loss_func=nn.MSELoss())
    assert len(other.cbs) == len(defaults.callbacks) - 1
    other.dls.new_empty = lambda: None  # a list has no empty clone
    other.export()
    assert b"varlen" not in Path("export.pkl").read_bytes().lower()


def test_the_latest_callback_acts_and_without_one_fastai_does():
    shapes, model = [], nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.PReLU())
    model.register_forward_pre_hook(lambda _, args: shapes.append(type(args[0]).__name__))
    learn = toy_learner(toy_dls(), model)
    with learn.added_cbs(VarLenCallback(pack=False)):
        padded = told(learn)
    assert set(shapes) == {"Tensor"} and padded != VALID
    assert learn.get_preds(act=torch.round)[0][:, 0].tolist() == VALID and "PackedTensor" in shapes
    assert told(learn.remove_cb(VarLenCallback)) == padded


def test_overridden_methods_keep_those_of_a_subclass_and_of_the_instance():
    class Counting(Learner):
        def _do_one_batch(self):
            calls.append(self.model.training)
            super()._do_one_batch()

    calls, learn = [], quiet(Counting(toy_dls(), Lens(), default_cbs=True))
    assert told(learn) == VALID and calls == [False] * 3
    learn.one_batch = lambda i, b: calls.append(i) or Learner.one_batch(learn, i, b)
    assert told(learn) == VALID and calls[3::2] == [0, 1, 2]
    assert told(copy.deepcopy(toy_learner(toy_dls(), Lens()))) == VALID


def test_callbacks_get_the_events_that_they_get_in_a_stock_learner():
    class Every(Callback):
        def __call__(self, name):
            seen.append(name)

    class Late(Callback):
        order = 99

        def after_pred(self):
            seen.append("late")

    runs = []
    for dl_type in (TfmdDL, None):
        seen, dls = [], toy_block(dl_type=dl_type).dataloaders(LENGTHS, bs=20)
        toy_learner(dls, cbs=[Late(), Every(), Callback(after_pred=lambda _: seen.append("own"))]).fit(1)  # noqa: B023
        runs.append(seen)
    assert runs[0] == runs[1] and {"late", "own", "after_step"} <= set(runs[0])


def test_a_callback_may_predict_in_the_middle_of_a_batch():
    class Peek(Callback):
        order, run_valid = 20, False

        def before_batch(self):
            learn, state = self.learn, {name: vars(self.learn)[name] for name in ("dl", "xb", "yb", "iter", "n_iter")}
            seen.append(told(learn, inner=True))
            vars(learn).update(state, training=True)

    seen = []
    toy_learner(toy_dls(bs=20), Lens(), cbs=Peek()).fit(1)
    assert seen == [VALID] * 2


@pytest.mark.filterwarnings("ignore:You are shadowing")
def test_fastais_hooks_get_plain_tensors_and_statistics_count_no_padding():
    model = nn.Sequential(nn.PReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    learn = toy_learner(toy_dls(bs=40), model, cbs=ActivationStats(modules=[model[0]]))
    with hook_output(model[0]) as hook:
        learn.fit(1, 0)
    assert type(hook.stored) is torch.Tensor and hook.stored.shape == (20, 2, max(VALID))
    real = torch.cat([x.flatten() for x, _ in learn.dls.train_ds])
    assert learn.activation_stats.stats[0][0]["mean"] == pytest.approx(real.mean().item())
    assert learn.var_len.runner.level == 1 and not model[0]._forward_hooks


class Fails(Callback):
    order = 20

    def __init__(self, event, error):
        def fail():
            raise error

        setattr(self, event, fail)


@pytest.mark.parametrize("event", ["before_batch", "after_pred", "after_backward"])
def test_an_interrupted_batch_leaves_nothing_behind(event):
    secret = 12345.678
    dls = SeqDataLoaders.from_arrays([torch.full((2, 500 + n), secret) for n in range(10)], [0, 1] * 5, bs=4)
    learn = toy_learner(dls, Lens(), cbs=VarLenCallback())
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Fails(event, KeyboardInterrupt))
    assert learn.model(flat(3)[None], torch.tensor([7]))[0, 0] == 7
    assert "forward" not in vars(learn.model) and not learn.model._forward_pre_hooks
    learn.export()
    assert torch.tensor(secret).numpy().tobytes() * 100 not in Path("export.pkl").read_bytes()
    loaded = load_learner("export.pkl")
    assert told(loaded, dl=loaded.dls.test_dl([flat(4)])) == [4]


@pytest.mark.parametrize("error", [ValueError("on purpose"), KeyboardInterrupt(), CancelBatchException()])
def test_autocast_is_unwound(error, monkeypatch):
    monkeypatch.setattr(fastai.callback.fp16, "autocast", lambda _, dtype: torch.autocast("cpu", dtype=dtype))
    monkeypatch.setattr(fastai.callback.fp16, "GradScaler", lambda *_, **__: torch.amp.GradScaler("cpu", enabled=False))
    xs = [torch.randn(1, 6 + n % 5) + 3 * (n % 2) for n in range(40)]
    learn = quiet(
        seq_learner(SeqDataLoaders.from_arrays(xs, [0, 1] * 20, bs=8), "cnn", config={"channels": [8]})
    ).to_bf16()
    with pytest.raises(type(error)) if type(error) is not CancelBatchException else learn.no_logging():
        learn.fit(1, cbs=Fails("after_pred", error) if type(error) is not CancelBatchException else CancelsSecond())
    assert not torch.is_autocast_enabled("cpu")
    learn.fit(10, 3e-2)
    assert learn.validate()[0] < 0.1


class CancelsSecond(Callback):
    order, run_valid = 20, False

    def after_pred(self):
        if self.iter == 1:
            raise CancelBatchException
