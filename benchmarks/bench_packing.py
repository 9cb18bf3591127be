"""The time of packed training, beside padded random batches and beside sorted ones."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.learner import Learner
from fastai.text.data import SortedDL
from fastai.torch_core import set_seed
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.data import asterisk_folder
from benchmarks.harness import Table, alternate
from fastai_varlen.all import SeqDataLoaders, seq_learner
from fastai_varlen.demo import folder_data

BS = 32


class PlainCNN(nn.Module):
    """The default CNN as one would write it in PyTorch alone, with masks so that it gives the same answers."""

    def __init__(self, n_in: int, n_out: int):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(a, b, 5, s, 2) for a, b, s in ((n_in, 64, 1), (64, 64, 2), (64, 128, 2)))
        self.norms = nn.ModuleList(nn.LayerNorm(conv.out_channels) for conv in self.convs)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(256, n_out))

    def forward(self, x: Tensor, lens: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms):
            x, lens = norm(conv(x).mT).mT.relu(), -(-lens // conv.stride[0])
            x = x * (torch.arange(x.shape[-1]) < lens[:, None, None])
        return self.head(torch.cat([x.sum(-1) / lens[:, None], x.amax(-1)], 1))


def plain_epoch(items: list[tuple[Tensor, int]], order: Callable[[], Iterable[int]]) -> Callable[[], None]:
    model = PlainCNN(items[0][0].shape[1], 5)
    optimizer = torch.optim.AdamW(model.parameters())

    def epoch() -> None:
        for batch in torch.tensor(list(order()))[: len(items) // BS * BS].view(-1, BS).tolist():
            xs, ys = zip(*(items[idx] for idx in batch))
            output = model(pad_sequence(list(xs), batch_first=True).mT, torch.tensor(list(map(len, xs))))
            nn.functional.cross_entropy(output, torch.tensor(ys)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


class TrainOnly(Callback):
    def before_validate(self) -> None:
        raise CancelValidException


def learner(xs: Sequence, ys: Sequence, **kwargs: object) -> Learner:
    set_seed(0)
    dls = SeqDataLoaders.from_arrays(xs, ys, bs=BS, seed=0)
    learn = seq_learner(dls, cbs=TrainOnly(), **kwargs)
    return learn.remove_cb(learn.progress)


def cnn(xs: Sequence, ys: Sequence) -> Table:
    ours = {"Packed, the default": learner(xs, ys), "Bucketed, `pack=False`": learner(xs, ys, pack=False)}
    items = [
        (torch.as_tensor(x).as_subclass(Tensor).T.contiguous(), int(y))
        for x, y in ours["Packed, the default"].dls.train_ds
    ]
    sorted_dl = SortedDL(items, res=[len(x) for x, _ in items], bs=BS, shuffle=True, drop_last=True, num_workers=0)
    plain = {
        "Plain PyTorch, on `SortedDL`'s batches": plain_epoch(items, sorted_dl.get_idxs),
        "Plain PyTorch, on random batches": plain_epoch(items, partial(np.random.permutation, len(items))),
    }
    seconds = alternate({name: partial(learn.fit, 1) for name, learn in ours.items()}, rounds=3, warm_up=False)
    seconds |= alternate(plain, rounds=1, warm_up=False)
    best = seconds["Packed, the default"]
    rows = [
        {"Batches": name, "Seconds": f"{took:.1f}", "Times packed": f"{took / best:.1f}×"}
        for name, took in seconds.items()
    ]
    method = (
        f"An epoch over the {len(items):,} training prompts as 40 mel bands, at `bs=32` on one thread, without "
        "validation: the median of three for ours, and one for the others. Ours go through `from_arrays`, "
        "`seq_learner` and `fit`. The plain rows are the same network with masks, in a bare loop with `pad_sequence` "
        "and AdamW."
    )
    return Table("The default CNN on the Asterisk prompts", method, rows)


def run() -> list[Table]:
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return [cnn(*folder_data(asterisk_folder()))]
