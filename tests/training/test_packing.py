"""Packing through real learners: the batches of `mix=1`, the results of padding, and none of its cost."""

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner, load_learner
from fastai.optimizer import SGD
from fastai.torch_core import apply, set_seed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_varlen.all import (
    DictBlock,
    Interpolate,
    PadBatch,
    SeqBlock,
    SeqCNN,
    SeqDataLoaders,
    SeqNormalize,
    SeqTargetBlock,
    VarLenCallback,
    batch_report,
    find_budget,
    seq_learner,
)
from tests.toys import quiet

RNG = np.random.default_rng(0)
LENS = RNG.permutation([0, 1, 150, 200, 250, 120, *RNG.integers(4, 30, 34)])
XS = [RNG.normal(size=(2, n)).astype("f4") for n in LENS]
YS = [at % 2 for at in range(40)]
SMALL = {
    "cnn": {"channels": (6, 6), "dropout": 0},
    "rnn": {"n_hidden": 4, "dropout": 0},
    "transformer": {"n_hidden": 8, "n_layers": 1, "dropout": 0},
}


def loaders(xs=XS, ys=YS, **kwargs):
    sizing = {} if "budget" in kwargs else {"bs": 10}
    return SeqDataLoaders.from_arrays(xs, ys, splits=(range(30), range(30, 40)), seed=0, **sizing | kwargs)


def transcripts(**kwargs):
    getters = {"get_x": lambda at: XS[at], "get_y": lambda at: [0, 1, 0][: LENS[at] // 10]}
    dblock = DataBlock((SeqBlock(), SeqTargetBlock(aligned=False)), splitter=IndexSplitter(range(30, 40)), **getters)
    return dblock.dataloaders(range(40), bs=10, seed=0, **kwargs)


TASKS = {
    "classes": loaders,
    "amounts, time first": lambda **kw: loaders([x.T for x in XS], [at / 7 for at in range(40)], dim=0, **kw),
    "tokens, left": lambda **kw: loaders([np.arange(n) % 7 for n in LENS], pad=PadBatch(side="left"), **kw),
    "steps": lambda **kw: loaders(ys=[np.arange(n) % 3 for n in LENS], **kw),
    "steps, left": lambda **kw: loaders(ys=[x[0] for x in XS], pad=PadBatch(9, side="left", multiple_of=8), **kw),
    "ctc": transcripts,
}


def trained(dls, model, cbs=None, **kwargs):
    set_seed(0)
    config = {"config": SMALL[model] | kwargs.pop("config", {})} if isinstance(model, str) else {}
    learn = quiet(seq_learner(dls, model if config else model(), opt_func=SGD, cbs=cbs, **config, **kwargs))
    learn.fit(1, 0.1)
    return learn


def assert_same_training(packed, padded):
    torch.testing.assert_close(packed.recorder.losses, padded.recorder.losses, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(packed.model.state_dict(), padded.model.state_dict(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(list(packed.get_preds(0)[0]), list(padded.get_preds(0)[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model, task", list(zip([*SMALL] * 2, TASKS)))
def test_the_default_learner_learns_what_padded_random_batches_teach(model, task):
    assert_same_training(trained(TASKS[task](), model), trained(TASKS[task](mix=1), model, pack=False))


@pytest.mark.parametrize("cbs", [MixUp, lambda: GradientAccumulation(15)])
def test_with_mixing_accumulation_and_batch_norm(cbs):
    settings = {"model": "cnn", "config": {"norm": "batch"}}
    assert_same_training(
        trained(loaders(), cbs=cbs(), **settings), trained(loaders(mix=1), cbs=cbs(), pack=False, **settings)
    )


class Own(nn.Module):
    def __init__(self, per_step=False):
        super().__init__()
        self.layer, self.per_step, self.cells = nn.Linear(2, 3 if per_step else 2), per_step, []

    def forward(self, x, mask):
        self.cells.append(mask.numel())
        steps = self.layer(x.mT).tanh() * mask[..., None]
        return steps if self.per_step else steps.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("per_step", [False, True])
def test_any_model_is_regrouped(per_step, side):
    data = {"ys": [np.arange(n) % 3 for n in LENS] if per_step else YS, "pad": PadBatch(side=side, multiple_of=4)}
    packed = trained(loaders(**data), lambda: Own(per_step), pack=True, call_cost=20)
    padded = trained(loaders(mix=1, **data), lambda: Own(per_step), pack=False)
    assert type(packed.model) is Own and sum(packed.model.cells) < sum(padded.model.cells) / 2
    assert_same_training(packed, padded)


class ReadsDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cells = nn.Embedding(7, 2), []

    def forward(self, ids, points, weight, mask):
        self.cells.append(ids.numel())
        return (self.embed(ids) * mask["ids"][..., None]).sum(1) * weight[:, None] / 50 + points.amax(1)


def test_dicts_are_regrouped():
    def item(at):
        return {"ids": np.arange(LENS[at] + 1) % 7, "points": torch.full((at % 3 + 1, 2), at / 40), "weight": at / 40}

    def dls(**kwargs):
        block = DictBlock(pad_keys={"ids": 0}, nested_keys=["points"], length_key="ids")
        dblock = DataBlock(
            (block, CategoryBlock), get_x=item, get_y=lambda at: YS[at], splitter=IndexSplitter(range(10))
        )
        return dblock.dataloaders(range(40), bs=10, seed=0, **kwargs)

    packed = trained(dls(), ReadsDict, form="kwargs", call_cost=20)
    padded = trained(dls(mix=1), ReadsDict, form="kwargs", pack=False)
    assert sum(packed.model.cells) < sum(padded.model.cells) / 2
    assert_same_training(packed, padded)


def test_a_model_that_reads_a_dicts_mask_runs_in_groups():
    class Whole(ReadsDict):
        def forward(self, batch):
            return super().forward(batch["ids"], torch.zeros(1, 1, 2), torch.ones(1), batch["mask"])

    getters = {"get_x": lambda at: {"ids": np.arange(LENS[at] + 1) % 7}, "get_y": lambda at: YS[at]}
    dls = DataBlock((DictBlock(pad_keys={"ids": 0}, mask_key="mask"), CategoryBlock), **getters).dataloaders(range(40))
    learn = trained(dls, Whole, call_cost=20)
    assert len(learn.model.cells) > 2


class Seen(Callback):
    """The lengths in each training batch, read from the padded tensor as any callback may."""

    order, run_valid = 100, False

    def __init__(self, stop_after=None):
        self.batches, self.stop_after = [], stop_after

    def after_batch(self):
        self.batches.append((self.x[:, 0] != 0).sum(1).tolist())
        if len(self.batches) == self.stop_after:
            raise CancelFitException


def seen(dls, n_epoch=1, stop_after=None, start_epoch=0, **kwargs):
    learn = quiet(seq_learner(dls, "cnn", config=SMALL["cnn"], **kwargs))
    learn.fit(n_epoch, cbs=(callback := Seen(stop_after)), start_epoch=start_epoch)
    return callback.batches


def planned(dls):
    return [LENS[batch].tolist() for batch in dls.train.epoch_plan()]


@pytest.mark.parametrize(
    "settings, pack, like",
    [
        ({}, None, {"mix": 1}),
        ({}, False, {}),
        ({"mix": 0.2}, True, {"mix": 0.2}),
        ({"n_widths": 3}, None, {"n_widths": 3}),
        ({"budget": 500}, False, {"budget": 500}),
    ],
)
def test_which_batches_a_learner_trains_on(settings, pack, like):
    dls = loaders(**settings)
    assert seen(dls, pack=pack) == planned(loaders(**like))
    dls.train.set_epoch(0)
    assert planned(dls) == planned(loaders(**settings))


def test_items_are_not_stretched_to_the_longest_of_a_random_batch():
    def dls():
        return loaders([np.ones((1, n + 1)) for n in LENS], pad=Interpolate())

    assert seen(dls()) == seen(dls(), pack=False)


def test_a_budget_bounds_the_sum_of_the_lengths():
    batches = seen(loaders(budget=300))
    assert sorted(sum(batches, [])) == sorted(LENS[:30]) and max(map(sum, batches)) <= 300
    assert max(len(lens) * max(lens) for lens in batches) > 600


@pytest.mark.parametrize("settings, pack", [({"bs": 5}, None), ({"budget": 250}, True)])
@pytest.mark.parametrize("stop_after", [2, 8])
def test_exact_resume(settings, pack, stop_after):
    unbroken, stopped, resumed = seen(loaders(**settings), 3, pack=pack), loaders(**settings), loaders(**settings)
    seen(stopped, 3, stop_after, pack=pack)
    resumed.train.load_state_dict(state := stopped.train.state_dict())
    assert seen(resumed, 3, start_epoch=state["epoch"], pack=pack) == unbroken[stop_after:]
    resumed.train.load_state_dict(state | {"batches": 1})
    with pytest.raises(ValueError, match="packing learner"):
        seen(resumed, pack=False)


def test_a_run_that_resumes_from_a_bucketed_state_stays_bucketed():
    unbroken, stopped, resumed = seen(loaders(), 3, pack=False), loaders(), loaders()
    seen(stopped, 3, stop_after=4, pack=False)
    resumed.train.load_state_dict(stopped.train.state_dict())
    assert seen(resumed, 3, start_epoch=1) == unbroken[4:]


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if type(result) is torch.Tensor else 0)
        return result


@pytest.mark.parametrize("model", ["cnn", "stock"])
def test_one_long_item_builds_no_rectangle(model):
    xs = [np.ones((2, 5_000 if at in (0, 70) else 5), "f4") for at in range(128)]
    dls = SeqDataLoaders.from_arrays(
        xs, [0, 1] * 64, splits=(range(64), range(64, 128)), bs=64, batch_tfms=SeqNormalize()
    )
    stock = nn.Sequential(nn.Conv1d(2, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    models = {"cnn": SeqCNN(2, 2, channels=(4,)), "stock": stock}
    learn = quiet(Learner(dls, models[model]))
    with Largest() as largest:
        learn.fit(1)
    assert 10_000 <= largest.size < 64 * 2 * 5_000 / 10


@pytest.mark.parametrize("change", ["in place", "new tensor", "apply"])
def test_a_callbacks_change_to_the_batch_counts(change):
    class Double(Callback):
        def before_batch(self):
            if change == "in place":
                self.x.mul_(2)
            else:
                self.learn.xb = (self.x * 2,) if change == "new tensor" else apply(lambda x: x * 2, self.xb)

    doubled = trained(loaders([2 * x for x in XS]), "cnn", normalize=False)
    assert_same_training(trained(loaders(), "cnn", Double(), normalize=False), doubled)


def test_predictions_interpretation_and_export():
    learn = trained(loaders(), "cnn")
    inputs, preds, _ = learn.get_preds(0, with_input=True)
    assert [x.shape[-1] for x in inputs] == LENS[:30].tolist()
    ClassificationInterpretation.from_learner(learn).plot_top_losses(4)
    learn.show_results()
    assert "Conv1d" in learn.summary()
    learn.export()
    loaded = load_learner("export.pkl")
    torch.testing.assert_close(loaded.get_preds(dl=loaded.dls.test_dl(XS[:30]))[0], preds)
    torch.testing.assert_close(loaded.predict(XS[3])[2], preds[3])


def test_a_compiled_model():
    def model():
        return torch.compile(SeqCNN(2, 2, channels=(4,), dropout=0), backend="eager")

    packed = trained(loaders(), model, call_cost=100)
    padded = trained(loaders(mix=1), lambda: SeqCNN(2, 2, channels=(4,), dropout=0), pack=False)
    torch.testing.assert_close(packed.recorder.losses, padded.recorder.losses, atol=1e-4, rtol=1e-4)


def test_find_budget_bounds_the_sum():
    class Hungry(Own):
        def forward(self, x, mask):
            self.total += int(mask.sum())
            if self.total > 600:
                raise torch.OutOfMemoryError
            return super().forward(x, mask)

    class Frees(Callback):
        def before_batch(self):
            self.model.total = 0

    learn = quiet(seq_learner(loaders(), Hungry(), pack=True, cbs=Frees()))
    assert 550 < (budget := find_budget(learn, margin=0, max_budget=5_000)) < 620
    quiet(seq_learner(loaders(budget=min(budget, 600)), Hungry(), pack=True, cbs=Frees())).fit(2)


def test_the_report_tells_what_a_learner_computes():
    learn = trained(loaders(), Own, pack=True, call_cost=20)
    learn.model.cells.clear()
    learn.dls.train.set_epoch(0)
    report = batch_report(learn)
    learn.fit(5, cbs=Callback(before_validate=lambda cb: setattr(cb.learn, "dl", [])))
    assert report.stats.steps == pytest.approx(sum(learn.model.cells) / 5, abs=1)
    assert batch_report(seq_learner(loaders(), "cnn")).stats.waste == 0 < 0.2 < report.random.waste
    assert batch_report(seq_learner(loaders(), "cnn", pack=False)).stats.waste == batch_report(loaders()).stats.waste
    report.plot()


def test_pack_beside_a_callback_of_ones_own_is_refused():
    with pytest.raises(ValueError, match="pass `pack`"):
        seq_learner(loaders(), pack=True, cbs=VarLenCallback())
