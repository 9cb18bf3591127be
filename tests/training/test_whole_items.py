"""A per-step prediction has every step of its item, in place, whatever the loader does to items in training."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock, RegressionBlock
from fastai.data.core import TfmdDL
from fastai.data.transforms import IndexSplitter
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fasttransform import ItemTransform
from torch import nn

from fastai_varlen.all import (
    Interpolate,
    PadBatch,
    RepeatPad,
    SeqBlock,
    SeqDataLoaders,
    SeqTargetBlock,
    TimeCrop,
    TimeStretch,
    VarLenCallback,
    seq_learner,
)
from tests.toys import itself, quiet, toy_learner

LENGTHS = [30, 44, 12, 70, 26, 25, 100, 1, 57, 8]
SPLITS = list(range(4)), list(range(4, 10))


def ramp(n):
    """Each step holds its own number."""
    return np.arange(n, dtype="f4")[None]


def steps(n):
    return np.arange(n) + 0.0


class Echo(nn.Module):
    """Gives back each step, and notes the widths that it sees."""

    def __init__(self):
        super().__init__()
        self.gain, self.shapes = nn.Parameter(torch.ones(())), []

    def forward(self, x, offset=None):
        self.shapes.append((len(x), 1, max(one.shape[-1] for one in x.unbind())))
        return x.mT * self.gain + (0 if offset is None else offset[:, None, None])


def echo_learner(model=None, **kwargs):
    sizing = {} if "budget" in kwargs else {"bs": 4}
    dls = SeqDataLoaders.from_arrays(
        list(map(ramp, LENGTHS)), list(map(steps, LENGTHS)), splits=SPLITS, **sizing, **kwargs
    )
    return quiet(seq_learner(dls, model or Echo()))


def assert_in_place(preds, lengths=LENGTHS[4:], atol=0.0):
    assert [len(pred) for pred in preds] == lengths
    for pred in preds:
        np.testing.assert_allclose(pred.flatten(), np.arange(len(pred)), atol=atol)


SETTINGS = {
    "max_len": ({"pad": PadBatch(max_len=25)}, 0),
    "fixed width, left": ({"pad": PadBatch(max_len=25, width=25, side="left", with_lens=True)}, 0),
    "repeated, budget": ({"pad": RepeatPad(max_len=25), "budget": 60}, 0),
    "widths": ({"pad": PadBatch(max_len=25), "n_widths": 2}, 0),
    "resized": ({"pad": Interpolate(25)}, 1.6),
    "cropped": ({"item_tfms": TimeCrop(0.3, max_len=25)}, 0),
    "stretched": ({"pad": PadBatch(max_len=25), "item_tfms": TimeStretch(0.5, 2)}, 0.6),
}


@pytest.mark.parametrize("options, atol", SETTINGS.values(), ids=SETTINGS)
def test_every_way_to_predict_covers_the_whole_item(options, atol):
    learn = echo_learner(**options)
    preds, targets, losses = learn.get_preds(with_loss=True)
    assert_in_place(preds, atol=atol)
    assert_in_place(targets)
    assert losses.max() <= atol**2
    assert_in_place(learn.get_preds(0)[0], LENGTHS[:4], atol)
    assert_in_place(learn.tta(n=2, beta=0.0)[0], atol=atol)
    assert_in_place(learn.tta(dl=learn.dls.test_dl([ramp(90), ramp(3)]), n=1, use_max=True)[0], [90, 3], atol)
    if "pad" in options:
        assert max(width for *_, width in learn.model.shapes) == 25
        assert max(rows * width for rows, _, width in learn.model.shapes) <= options.get("budget", 100)
    learn.export("model.pkl")
    with load_learner("model.pkl").no_bar() as exported:
        assert_in_place([exported.predict(ramp(100))[0]], [100], atol)
    assert max(x[0].shape[-1] if isinstance(x, tuple) else x.shape[-1] for x, _ in learn.dls.train) <= 25


def test_tta_does_stretch_anew_in_each_pass():
    learn = echo_learner(item_tfms=TimeStretch(0.5, 2))
    learn.model.shapes.clear()
    learn.tta(dl=learn.dls.test_dl([ramp(100)]), n=3)
    assert len(set(learn.model.shapes)) == 4


def test_windows_agree_with_the_whole_item_for_a_local_model(workers):
    xs = [np.sin(np.arange(n) / 3) for n in LENGTHS]
    dls = SeqDataLoaders.from_arrays(
        xs, [x > 0 for x in xs], splits=SPLITS, pad=PadBatch(max_len=40), bs=4, num_workers=workers
    )
    learn = quiet(seq_learner(dls, config={"channels": (4,)}))
    for pred, x in zip(learn.get_preds(act=itself)[0], xs[4:], strict=True):
        torch.testing.assert_close(pred, learn.model.eval()(torch.tensor(x).float()[None, None])[0])
    Interpretation.from_learner(learn).show_results([2])
    (ax,) = plt.gcf().axes
    assert [len(ax.lines[0].get_xdata()), *(len(strip.patches) for strip in ax.child_axes)] == [100] * 3


@pytest.mark.parametrize("dl_type", [None, TfmdDL])
def test_other_inputs_go_with_each_window_on_any_loader(dl_type):
    blocks = SeqBlock(pad=PadBatch(max_len=25, with_lens=True)), RegressionBlock, SeqTargetBlock()
    getters = [ramp, itself, lambda n: steps(n) + n]
    dblock = DataBlock(blocks, dl_type, getters, n_inp=2, splitter=IndexSplitter(SPLITS[1]))
    learn = toy_learner(
        dblock.dataloaders(LENGTHS, bs=4), Echo(), loss_func=lambda *_: torch.zeros(()), cbs=VarLenCallback(form="data")
    )
    assert_in_place([pred - len(pred) for pred in learn.get_preds()[0]])
    assert len(learn.predict(100)[2]) == 100


def test_outputs_keep_their_axes_and_their_parts():
    class Two(Echo):
        def forward(self, x):
            return x.repeat(1, 2, 1), x.amax(-1)

    dls = echo_learner(pad=PadBatch(max_len=25)).dls
    learn = toy_learner(dls, Two(), loss_func=lambda *_: torch.zeros(()), cbs=VarLenCallback())
    each_step, each_item = learn.get_preds()[0]
    assert_in_place([pred[1] for pred in each_step])
    assert each_item.shape == (6, 1)


def test_a_transcript_is_of_the_whole_item():
    options = {"y_block": SeqTargetBlock(aligned=False), "pad": PadBatch(max_len=150), "item_tfms": TimeStretch()}
    dls = SeqDataLoaders.from_arrays([ramp(n + 10) for n in LENGTHS], ["ab"] * 10, splits=SPLITS, bs=4, **options)
    learn = quiet(seq_learner(dls, config={"channels": (4,)}))
    assert len(learn.predict(ramp(400))[2]) == learn.model.out_lens(torch.tensor(400))
    torch.testing.assert_close(list(learn.tta(n=1)[0]), list(learn.get_preds()[0]))


class DropFirst(ItemTransform):
    split_idx = 0

    def encodes(self, sample):
        return [sample[0][..., 1:], *(y[1:] for y in sample[1:])]

    def out_lens(self, lens):
        return lens - 1


def test_tta_refuses_an_augmentation_that_it_cannot_undo():
    with pytest.raises(ValueError, match="would average different steps, since `DropFirst`"):
        echo_learner(item_tfms=DropFirst()).tta(n=1)
