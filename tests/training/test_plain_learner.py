"""A plain `Learner` gives any model's items the answers that they get alone."""

from collections import OrderedDict

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import CutMix, MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.interpret import Interpretation
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from torch import nn

import fastai_varlen.all as varlen
from tests.toys import itself, quiet, run_python

LENS = np.random.default_rng(0).lognormal(2.7, 0.8, 36).astype(int) + 3
XS = [torch.randn(2, n, generator=torch.Generator().manual_seed(at)) + 1 for at, n in enumerate(LENS)]
YS, VALID = [at % 2 for at in range(36)], XS[24:]


def loaders(xs=XS, ys=YS, **kwargs):
    return varlen.SeqDataLoaders.from_arrays(xs, ys, splits=(range(24), range(24, 36)), bs=6, seed=0, **kwargs)


def mean(x):
    return x.mean(-1)


def without_a_rule(x):
    return x.kthvalue(2, -1).values


def by_its_size(x):
    return x.sum(-1) * (1 if x.shape[-1] > 12 else 2)


class Net(nn.Module):
    def __init__(self, pool=mean, norm=nn.BatchNorm1d):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), norm(4), nn.ReLU())
        self.pool, self.head = pool, nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.pool(self.body(x)))


class WithLens(Net):
    def forward(self, x, mask):
        return self.head((self.body(x * mask[:, None]) * mask[:, None]).sum(-1) / mask.sum(1, keepdim=True))


def assert_as_alone(learn, xs=VALID, **kwargs):
    preds, model = learn.get_preds(act=itself, **kwargs)[0], learn.model.eval()
    masks = [[torch.ones(1, x.shape[-1])] * isinstance(model, WithLens) for x in xs]
    with torch.no_grad():
        alone = [model(x[None], *mask)[0] for x, mask in zip(xs, masks)]
    torch.testing.assert_close([torch.tensor(pred.tolist()) for pred in preds], alone, atol=1e-4, rtol=1e-4)


MODELS = {
    "level 1": (Net, 1),
    "level 2": (lambda: Net(without_a_rule), 2),
    "level 3": (lambda: Net(by_its_size, nn.Identity), 3),
    "level 3, with BatchNorm": (lambda: Net(by_its_size), 3),
    "told the lengths": (WithLens, None),
    "ours": (lambda: varlen.SeqCNN(2, 2, channels=(4,)), 1),
    "scripted": (
        lambda: torch.jit.script(nn.Sequential(nn.Conv1d(2, 2, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())),
        None,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_and_answers_as_alone_and_the_report_tells_how(name):
    make, level = MODELS[name]
    learn = quiet(Learner(loaders(), make()))
    report = varlen.batch_report(learn)
    assert report.level == level and report.without_rule == ["kthvalue"] * (level == 2)
    assert f"level {level}" in repr(report) or level is None
    assert learn.model.training and all(one.grad is None for one in learn.model.parameters())
    learn.fit(1, 1e-2)
    assert_as_alone(learn)
    torch.testing.assert_close(learn.predict(VALID[3])[2], learn.get_preds()[0][3])


@pytest.mark.parametrize("pad", [varlen.PadBatch(9, side="left"), varlen.PadBatch(max_len=500)], ids=str)
def test_the_padding_does_not_matter(pad):
    assert_as_alone(quiet(Learner(loaders(pad=pad), Net())))


@pytest.mark.parametrize("pad", [varlen.RepeatPad(), varlen.PadBatch(width=99), varlen.Interpolate(7)], ids=str)
def test_a_padding_that_was_chosen_reaches_the_model(pad):
    learn, seen = quiet(Learner(dls := loaders(pad=pad), Net())), []
    learn.model.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    learn.validate()
    assert seen == [x.tolist() for x, _ in dls.valid]


def test_it_trains_on_random_batches_and_leaves_the_loaders_as_they_were():
    dls, seen = loaders(), []
    buckets, learn = dls.train.epoch_plan().flat().tolist(), quiet(Learner(dls, Net()))
    assert dls.train.epoch_plan().flat().tolist() == buckets
    assert isinstance(learn.dls.one_batch()[0], varlen.TensorSeq)
    learn.model.register_forward_pre_hook(lambda _, args: seen.extend(args[0].lens.tolist()))
    learn.fit(1)
    assert seen[:24] == LENS[loaders(mix=1).train.epoch_plan().flat()].tolist() != LENS[buckets].tolist()


def test_the_rest_of_fastai_works_on_a_packed_model():
    learn = quiet(Learner(loaders(), Net(), metrics=accuracy))
    assert learn.lr_find(num_it=20, stop_div=False, show_plot=False).valley > 0
    assert "Conv1d" in learn.summary() and "Input shape: 6 x 2 x" in learn.summary()
    learn.fit(1, cbs=MixUp())
    with torch.autocast("cpu", torch.bfloat16):
        learn.fit(1)
    assert learn.var_len.runner.level == 1
    assert_as_alone(learn)
    learn.export()
    loaded = load_learner("export.pkl")
    assert_as_alone(loaded, XS[:9], dl=loaded.dls.test_dl(XS[:9]))


def test_cutmix_gets_padded_buckets():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    learn = quiet(Learner(loaders([x[None] for x in XS]), model, cbs=CutMix()))
    learn.fit(1)
    assert not learn.dls.train.plans_packed
    assert_as_alone(learn, [x[None] for x in VALID])


def test_items_with_two_ragged_axes_are_evaluated_as_alone():
    xs = [torch.rand(1, 2 + at % 3, 3 + at % 4) for at in range(36)]
    blocks, split = (varlen.SeqBlock(dim=(1, 2)), CategoryBlock), IndexSplitter(range(24, 36))
    dls = DataBlock(blocks, getters=[ItemGetter(0), ItemGetter(1)], splitter=split).dataloaders(list(zip(xs, YS)), bs=6)
    learn = quiet(Learner(dls, nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())))
    learn.fit(1)
    assert_as_alone(learn, xs[24:])


def test_a_dicts_entries_are_packed_for_a_model_that_takes_no_mask():
    class Bag(nn.Embedding):
        def forward(self, batch):
            return super().forward(batch["ids"]).mean(1) * batch["weight"][:, None]

    items = [{"ids": torch.arange(n) % 5, "weight": torch.tensor(n / 9)} for n in LENS]
    blocks, split = (varlen.DictBlock(pad_keys={"ids": 0}), CategoryBlock), IndexSplitter(range(24, 36))
    dls = DataBlock(blocks, getters=[ItemGetter(0), ItemGetter(1)], splitter=split).dataloaders(
        list(zip(items, YS)), bs=6
    )
    learn = quiet(Learner(dls, model := Bag(5, 2)))
    learn.fit(1)
    alone = torch.cat([model({key: value[None] for key, value in item.items()}) for item in items[24:]])
    torch.testing.assert_close(learn.get_preds(act=itself)[0], alone)
    assert varlen.batch_report(learn).level == 1


@pytest.mark.parametrize(
    "loss", [None, CrossEntropyLossFlat(), nn.CrossEntropyLoss()], ids=["default", "flat", "torch"]
)
def test_a_perfect_tagger_scores_one_and_gives_only_real_steps(loss):
    model = nn.Conv1d(2, 2, 1, bias=False)
    model.weight.data = torch.tensor([[[-1.0], [0]], [[1], [0]]])
    learn = quiet(Learner(loaders(ys=[(x[0] > 0).long() for x in XS]), model, loss_func=loss, metrics=accuracy))
    assert learn.validate()[1] == 1
    preds, targets = learn.get_preds()
    assert [one.shape for one in preds] == [(n, 2) for n in LENS[24:]] and list(map(len, targets)) == LENS[24:].tolist()


def test_plots_and_gathered_inputs_hold_no_padding():
    def drawn():
        return [len(ax.lines[0].get_ydata()) for ax in plt.gcf().axes if ax.lines]

    learn = quiet(Learner(dls := loaders(), Net()))
    assert [x.shape[-1] for x in learn.get_preds(with_input=True)[0]] == LENS[24:].tolist()
    learn.show_results(dl=dls.test_dl([torch.ones(2, n) for n in (9, 4)]))
    assert sorted(drawn()) == [4, 9]
    interp = Interpretation.from_learner(learn)
    interp.plot_top_losses(3)
    assert drawn() == LENS[24:][interp.top_losses(3)[1]].tolist()


def test_a_callback_that_reads_the_batch_gets_a_plain_one():
    kinds = set()
    quiet(Learner(loaders(), Net(), cbs=Callback(after_pred=lambda cb: kinds.add(type(cb.x))))).fit(1)
    assert kinds == {torch.Tensor}


@pytest.mark.parametrize("model", [Net, WithLens])
def test_static_values_need_an_argument(model):
    class WithStatic(Net):
        def forward(self, x, static):
            return super().forward(x) + static

    dls = loaders(static=LENS / 7)
    with pytest.raises(TypeError, match=r"forward\(self, x, static\)"):
        quiet(Learner(dls, model())).validate()
    quiet(Learner(dls, WithStatic())).fit(1)


def test_tsais_learner():
    """In a process of its own, since importing tsai's learners replaces methods of `Learner`."""
    assert "as alone" in run_python("""
from tsai.learner import ts_learner
from tsai.models.FCN import FCN
from tests.training.test_plain_learner import assert_as_alone, loaders, quiet
learn = quiet(ts_learner(loaders(), FCN, arch_config={"layers": [4, 4, 4]}))
learn.fit(1)
assert_as_alone(learn)
print("as alone")
""")


def test_a_planned_loader_of_anything_else_trains():
    rows = [(x.mean(1), y) for x, y in zip(XS, YS)]
    dls = DataLoaders(varlen.PlannedDL(rows[:24], 6, shuffle=True), varlen.PlannedDL(rows[24:], 6))
    learn = quiet(Learner(dls, nn.Linear(2, 2), loss_func=CrossEntropyLossFlat()))
    learn.fit(3, start_epoch=2)
    assert dls.train.epoch == 3


def test_a_model_that_mixes_its_batch_answers_as_alone_on_equal_lengths_too():
    learn = quiet(Learner(dls := loaders(), Net(lambda x: (x - x.mean()).amax(-1), nn.Identity)))
    learn.fit(1)
    xs = [x[:, :3] for x in XS[:5]]
    assert_as_alone(learn, xs, dl=dls.test_dl(xs))


@pytest.mark.parametrize("pack", [None, False])
def test_a_callback_that_a_release_stored_still_gives_the_users_model_its_padding(pack):
    stored = object.__new__(varlen.VarLenCallback)
    stored.__setstate__({"_per_step": None, "_form": "data", "_pack": pack, "_call_cost": None})
    learn = quiet(Learner(dls := loaders(), model := Net().eval(), cbs=stored))
    padded = torch.cat([model(x) for x, _ in dls.valid]).tolist()
    torch.testing.assert_close(learn.get_preds(act=itself, reorder=False)[0].tolist(), padded)


def test_packed_outputs_in_any_mapping_reach_the_loss_padded():
    class Named(nn.Conv1d):
        def forward(self, x):
            return OrderedDict(steps=super().forward(x))

    kinds = set()
    learn = Learner(loaders(), Named(2, 1, 1), lambda out, _: kinds.add(type(out["steps"])) or out["steps"].mean())
    quiet(learn).fit(1)
    assert kinds == {torch.Tensor}
