"""Plots show the user's text as written, and tell inputs from targets."""

from functools import partial
from itertools import combinations
from pathlib import Path

import IPython.display
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.core import show_batch
from fastai.interpret import Interpretation
from fastai.losses import CrossEntropyLossFlat
from matplotlib.dates import date2num
from matplotlib.text import Text

from fastai_varlen.all import (
    AudioDataLoaders,
    DictBlock,
    HistoryDataLoaders,
    RankingDataLoaders,
    SeqBlock,
    SeqDataLoaders,
    TensorSeq,
    VarLenCallback,
    WindowDataLoaders,
    predict_recordings,
    ranking_learner,
    seq_learner,
    show_scores,
    show_windows,
)
from fastai_varlen.batch.show import draw_tokens
from tests.toys import LENGTHS, Peak, flat, quiet, toy_learner

AWKWARD = ["$5-$10", "$x^$", "_other"]


def shown_as_written(labels=AWKWARD):
    """Those of `labels` that the open figures show. Drawing them must work, and typeset none."""
    texts = []
    for figure in map(plt.figure, plt.get_fignums()):
        figure.canvas.draw()
        texts += [text for text in figure.findobj(Text) if text.get_visible()]
    plt.close("all")
    assert not [text for text in texts if text.get_parse_math() and any(one in text.get_text() for one in labels[:2])]
    return {label for label in labels for text in texts if label in text.get_text()}


def awkward(n):
    return AWKWARD[n % 3]


@pytest.mark.parametrize(
    "block, get_y",
    [(MultiCategoryBlock, lambda n: [awkward(n)]), (None, lambda n: [awkward(n)] * n)],
    ids=["several", "per step"],
)
def test_labels_are_shown_as_written(block, get_y):
    if block is None:
        dls = SeqDataLoaders.from_arrays(list(map(flat, LENGTHS)), list(map(get_y, LENGTHS)), bs=8, seed=0)
    else:
        dls = DataBlock((SeqBlock(), block), get_x=flat, get_y=get_y).dataloaders(LENGTHS, bs=8, seed=0)
    learn = quiet(seq_learner(dls, "cnn"))
    dls.valid.show_batch(max_n=3)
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


def test_tokens_categories_and_static_values_are_shown_as_written():
    rows = [(n, step, step / 9, awkward(step), awkward(n), "ab"[n % 2]) for n in range(3, 13) for step in range(n)]
    table = pd.DataFrame(rows, columns=["id", "time", "value", "$x^$", "site", "y"])
    columns = {"static_cols": "site", "cat_cols": ["$x^$", "site"]}
    SeqDataLoaders.from_df(table, id_col="id", y_col="y", time_col="time", bs=4, seed=0, **columns).show_batch(max_n=3)
    assert shown_as_written() == set(AWKWARD)
    draw_tokens(AWKWARD, plt.subplots()[1])
    assert shown_as_written() == set(AWKWARD)


@pytest.mark.parametrize("loaders", [partial(WindowDataLoaders.from_folder, secs=0.25), AudioDataLoaders.from_folder])
def test_the_labels_and_names_of_recordings_are_shown_as_written(loaders):
    for at in range(9):
        Path("audio", awkward(at)).mkdir(parents=True, exist_ok=True)
        soundfile.write(file := f"audio/{awkward(at)}/{at} $x^$.wav", np.sin(np.arange(900.0)) / 2, 2000)
    learn = quiet(seq_learner(loaders("audio", bs=3, seed=0, valid_pct=0.34), config={"channels": (2,)}))
    learn.show_results(max_n=2)
    Interpretation.from_learner(learn).plot_top_losses(2)
    show_windows(file, 0.25, ctx=plt.subplots()[1])
    if isinstance(learn.dls, WindowDataLoaders):
        spans = pd.DataFrame({"label": ["$5-$10"], "start_secs": [0.0], "end_secs": [0.1]})
        show_scores(predict_recordings(learn, file, agg=None), spans=spans)
        assert shown_as_written() == set(AWKWARD)
    else:
        assert "$x^$" in shown_as_written()


def test_the_ids_of_a_recommender_are_shown_as_written(monkeypatch):
    monkeypatch.setattr(IPython.display, "display", (tables := []).append)
    clicks = pd.DataFrame(
        [(user, f"$5-${(user + at) % 7}", at) for user in range(9) for at in range(5)], columns=["user", "item", "time"]
    )
    for dls in (
        RankingDataLoaders.from_df(clicks, seed=0, bs=8),
        HistoryDataLoaders.from_df(clicks, time_col="time", bs=4),
    ):
        dls.show_batch()
        quiet(ranking_learner(dls, n_factors=4)).show_results()
    assert len(tables) == 4 and all("$5-$" in table.data and "mathjax_ignore" in table.data for table in tables)


def test_a_users_own_method_for_a_subclass_is_chosen():
    class Mine(TensorSeq):
        pass

    def show_mine(x: Mine, y, samples, ctxs=None, max_n=9, **kwargs):
        return "mine"

    show_batch.dispatch(show_mine)
    assert show_batch(Mine([1.0]), None, [(Mine([1.0]),)]) == "mine"
    assert len(show_batch(TensorSeq([1.0]), None, [(TensorSeq([1.0]),)], None, 1)) == 1


def test_each_channel_of_a_table_is_named_and_readable_along_its_times():
    start = pd.Timestamp("2024-03-01 08:00")
    rows = [
        (n, start + pd.Timedelta(hours=at), 60.0 + at, 36 + at / 10, at % 2, "a label that goes on " * 3 + "ab"[n % 2])
        for n in range(5, 15)
        for at in range(n)
    ]
    table = pd.DataFrame(rows, columns=["id", "time", "pulse", "temperature", "flag", "y"])
    SeqDataLoaders.from_df(table, id_col="id", y_col="y", time_col="time", bs=4).show_batch(max_n=3)
    (figure := plt.gcf()).canvas.draw()
    pulse, temperature, flag = lanes = figure.axes[0].child_axes
    assert [lane.get_ylabel() for lane in lanes] == ["pulse", "temperature", "flag"]
    assert pulse.lines[0].get_xdata()[:2] == pytest.approx(date2num([start, start + pd.Timedelta(hours=1)]))
    assert temperature.lines[0].get_ydata()[1] == pytest.approx(36.1) and np.ptp(temperature.get_ylim()) < 3
    boxes = [ax.title.get_window_extent() for ax in figure.axes] + [lane.bbox for lane in lanes]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
