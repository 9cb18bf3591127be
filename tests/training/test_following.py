"""A learner follows its loaders."""

import copy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import TfmdDL
from fastai.interpret import Interpretation
from fasttransform import Pipeline, Transform

from fastai_varlen.all import RepeatPad, TensorSeq, VarLenCallback, seq_learner
from tests.toys import LENGTHS, VALID, Lens, Peak, quiet, told, toy_block, toy_dls, toy_learner


class Sizes(Callback):
    def __init__(self):
        self.train, self.valid = [], []

    def after_batch(self):
        (self.train if self.training else self.valid).append(len(self.x))


class Negate(Transform):
    def encodes(self, x: TensorSeq):
        return -x


class Halve(Transform):
    def encodes(self, x: TensorSeq):
        return x[..., : max(x.shape[-1] // 2, 1)]


class Least(Peak):
    def forward(self, x, lens):
        return super().forward(x[:, :1, :1])


@pytest.mark.parametrize("through_learner", [False, True])
def test_replaced_loaders_are_followed_and_stay_plain(through_learner):
    dls = toy_dls()
    learn = toy_learner(dls, Lens(), cbs=[VarLenCallback(), Sizes()])
    changed = learn.dls if through_learner else dls
    changed.train = changed.train.new(bs=4)
    changed.valid = changed.test_dl([7, 3, 5], with_labels=True)
    learn.fit(1)
    assert (learn.sizes.train, learn.sizes.valid[:1], told(learn)) == ([4] * 10, [3], [7, 3, 5])
    assert (dls.train.bs, dls.valid.n) == (4, 3)
    assert all(isinstance(dl.one_batch()[0], torch.Tensor) for dl in dls.loaders)
    assert isinstance(learn.dls.one_batch()[0], torch.Tensor)


def test_new_transforms_are_followed():
    dls = toy_dls()
    lengths, first_values = (toy_learner(dls, model, cbs=VarLenCallback()) for model in (Lens(), Least()))
    dls.valid.after_item = Pipeline([Halve()])
    assert told(lengths) == [n // 2 for n in VALID]
    dls.valid.after_batch = Negate()
    assert told(first_values) == [-n for n in VALID]
    dls.valid.before_batch = RepeatPad(max_len=3)
    assert told(lengths) == [min(n // 2, 3) for n in VALID]


def test_the_device_and_the_path_are_followed():
    dls = toy_dls()
    learn = toy_learner(dls, Lens(), cbs=VarLenCallback())
    dls.to("meta")
    dls.path = Path("elsewhere")
    assert (str(learn.dls.device), learn.dls.valid.device.type, learn.dls.path) == ("meta", "meta", dls.path)
    assert learn.dls.one_batch()[0].data.is_meta


def test_a_stock_loader_is_followed():
    dls = toy_block(dl_type=TfmdDL).dataloaders(LENGTHS, bs=8)
    learn = toy_learner(dls, Lens(), cbs=[VarLenCallback(form="data"), Sizes()])
    dls.train.bs = 20
    learn.fit(1)
    assert learn.sizes.train == [20, 20] and isinstance(dls.one_batch()[0], torch.Tensor)


def test_a_copy_of_a_learner_has_loaders_of_its_own():
    learn = toy_learner(toy_dls(), Lens(), cbs=VarLenCallback())
    other = copy.deepcopy(learn)
    other.dls.valid.bs = 3
    assert told(other) == VALID and learn.dls.valid.bs == 8


def test_results_and_summary_straight_after_replacing_the_loaders():
    learn = quiet(seq_learner(toy_dls(), "cnn"))
    learn.dls = toy_dls(bs=2)
    learn.show_results()
    assert len(plt.gcf().axes) == 2
    learn.dls = toy_dls(bs=3)
    assert "3 x 64 x" in learn.summary()


def test_a_test_set_with_n_is_no_split():
    dls = toy_block().dataloaders(LENGTHS, bs=8, lens=LENGTHS)
    dl = dls.test_dl([3, 9, 5], n=2)
    assert dl.origin == "test" and dl.lens.tolist() == [3, 9]
    assert told(toy_learner(dls), dl=dl) == [3, 9]


def test_only_interpretation_gets_one_ordered_batch():
    dls = toy_dls(budget=200)
    assert all(len(x) * x.shape[-1] <= 200 for (x,) in dls.test_dl(range(30, 60)))
    inputs = Interpretation.from_learner(toy_learner(dls))[[2, 0, 1]][0]
    assert inputs[0].data[:, 0, 0].tolist() == [VALID[2], VALID[0], VALID[1]]


def test_a_nan_item_is_named_and_leaves_no_gradient():
    class Spoil(Transform):
        def encodes(self, x: TensorSeq):
            return x * torch.nan if x.shape[-1] == LENGTHS[3] else x

    learn = quiet(seq_learner(toy_dls(item_tfms=Spoil()), "cnn", normalize=False))
    with pytest.raises(ValueError, match="NaN or an infinite value in item 3"):
        learn.fit(1)
    assert all(weights.grad is None and weights.isfinite().all() for weights in learn.model.parameters())
