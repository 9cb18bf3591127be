"""Plots show the user's text as written, and tell inputs from targets."""

import IPython.display
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.interpret import Interpretation
from fastai.losses import CrossEntropyLossFlat
from matplotlib.text import Text

from fastai_varlen.all import DictBlock, SeqBlock, SeqDataLoaders, TensorSeq, VarLenCallback, seq_learner
from tests.toys import LENGTHS, Peak, flat, quiet, toy_learner

AWKWARD = ["$5-$10", "$x^$", "_other"]


def shown_as_written(labels=AWKWARD):
    """Those of `labels` that the open figures show. Drawing them must work, and typeset none."""
    texts = []
    for figure in map(plt.figure, plt.get_fignums()):
        figure.canvas.draw()
        texts += figure.findobj(Text)
    plt.close("all")
    assert not [text for text in texts if text.get_parse_math() and any(one in text.get_text() for one in labels[:2])]
    return {label for label in labels for text in texts if label in text.get_text()}


def awkward(n):
    return AWKWARD[n % 3]


@pytest.mark.parametrize(
    "block, get_y",
    [(CategoryBlock, awkward), (MultiCategoryBlock, lambda n: [awkward(n)]), (None, lambda n: [awkward(n)] * n)],
    ids=["category", "several", "per step"],
)
def test_labels_are_shown_as_written(block, get_y):
    if block is None:
        dls = SeqDataLoaders.from_arrays(list(map(flat, LENGTHS)), list(map(get_y, LENGTHS)), bs=8, seed=0)
    else:
        dls = DataBlock((SeqBlock(), block), get_x=flat, get_y=get_y).dataloaders(LENGTHS, bs=8, seed=0)
    learn = quiet(seq_learner(dls))
    dls.valid.show_batch(max_n=4)
    learn.show_results(max_n=2)
    Interpretation.from_learner(learn).plot_top_losses(2)
    dls.valid.show_batch(ctxs=plt.subplots(1, 2)[1], max_n=2)
    dls.train_ds.show(next(dls.train_ds[at] for at in range(40) if dls.train_ds[at][0].shape[-1] % 3 == 1))
    assert shown_as_written() == set(AWKWARD)


def test_a_title_and_the_entries_of_a_dict_are_shown_as_written(monkeypatch):
    TensorSeq(torch.ones(3)).show(title="$x^$")
    assert shown_as_written() == {"$x^$"}
    monkeypatch.setattr(IPython.display, "display", (tables := []).append)
    dblock = DataBlock(DictBlock(pad_keys={"ids": 0}), get_x=lambda n: {"ids": [1] * n, "price": "$5-$10 <b>"})
    dblock.dataloaders(LENGTHS, bs=8).show_batch()
    assert "$5-$10 &lt;b&gt;" in tables[0].data and "mathjax_ignore" in tables[0].data


class Two(Peak):
    def forward(self, x, other):
        return super().forward(x) * torch.tensor([1, 0])  # always the first class


@pytest.mark.parametrize("second, shown", [(RegressionBlock, "1"), (CategoryBlock, "1.0")])
def test_a_second_input_is_no_target(second, shown):
    blocks = SeqBlock(), second, CategoryBlock
    dblock = DataBlock(blocks, n_inp=2, getters=[flat, lambda n: 1.0, lambda n: "ab"[n % 2]])
    learn = toy_learner(
        dblock.dataloaders(LENGTHS, bs=8, seed=0), Two(), loss_func=CrossEntropyLossFlat(), cbs=VarLenCallback()
    )
    learn.show_results(max_n=6)
    Interpretation.from_learner(learn).plot_top_losses(2)
    titles = [(ax.get_title(), ax.title.get_color()) for at in plt.get_fignums() for ax in plt.figure(at).axes]
    assert {(title.partition("\nloss")[0], color) for title, color in titles} == {
        (f"input: {shown}\ntarget: a\npredicted: a", "green"),
        (f"input: {shown}\ntarget: b\npredicted: a", "red"),
    }


def test_long_labels_that_start_alike_are_told_apart():
    dblock = DataBlock((SeqBlock(), CategoryBlock), get_x=flat, get_y=lambda n: "x" * 50 + str(n % 2))
    learn = toy_learner(dblock.dataloaders(LENGTHS, bs=8, seed=0), cbs=VarLenCallback())
    learn.show_results(max_n=8)
    assert {ax.title.get_color() for ax in plt.gcf().axes} == {"green", "red"}


def test_a_long_item_is_thinned_and_keeps_its_peaks():
    x = np.zeros(1_000_003, "f4")
    x[777_777], x[-1] = 9, -4
    (line,) = TensorSeq(x).show().lines
    assert len(line.get_xdata()) <= 4000 and (line.get_ydata().max(), line.get_ydata().min()) == (9, -4)
    assert line.get_xdata()[line.get_ydata().argmax()] == pytest.approx(777_777, abs=600)
