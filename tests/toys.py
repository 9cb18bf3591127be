"""Small data and models. They live in a module so that exported learners and spawned workers can import them."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import fastai.callback.all  # noqa: F401
import numpy as np
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.learner import Learner
from torch import nn

from fastai_varlen.all import SeqBlock

LENGTHS = np.random.default_rng(0).permutation(np.arange(2, 62)).tolist()  # 40 to train on, then 20 to validate on
VALID = LENGTHS[40:]


def flat(n):
    """An item that tells its own length: two channels, with `n` at each of `n` steps."""
    return torch.full((2, n), float(n))


def parity(n):
    return "odd" if n % 2 else "even"


def itself(n):
    return n


def toy_block(block=None, **kwargs):
    blocks = (block or SeqBlock(), CategoryBlock)
    return DataBlock(blocks, **{"get_x": flat, "get_y": parity, "splitter": IndexSplitter(range(40, 60)), **kwargs})


def toy_dls(block=None, *, item_tfms=None, batch_tfms=None, **kwargs):
    sizing = {} if "budget" in kwargs else {"bs": 8}
    dblock = toy_block(block, item_tfms=item_tfms, batch_tfms=batch_tfms)
    return dblock.dataloaders(LENGTHS, **{"seed": 0, **sizing, **kwargs})


class Peak(nn.Module):
    """Ignores lengths. Its first output is an item's largest value, which for `flat` is its length."""

    def __init__(self):
        super().__init__()
        self.other = nn.Linear(1, 1)

    def forward(self, x):
        peak = x.flatten(1).amax(1, keepdim=True)
        return torch.cat([peak, self.other(peak)], 1)


class Lens(Peak):
    """Its first output is the length that it was told."""

    def forward(self, x, lens):
        return super().forward(lens[:, None].float())


class Tagger(nn.Module):
    def __init__(self, n_out=3):
        super().__init__()
        self.layer = nn.Linear(2, n_out)

    def forward(self, x):
        return self.layer(x.transpose(1, 2))


def quiet(learn):
    learn.remove_cb(learn.progress)
    learn.logger = itself
    return learn


def toy_learner(dls, model=None, **kwargs):
    return quiet(Learner(dls, Peak() if model is None else model, **kwargs))


def told(learn, **kwargs):
    """The lengths that `Peak` or `Lens` gives, in the order of `get_preds`."""
    return learn.get_preds(act=itself, **kwargs)[0][:, 0].long().tolist()


def batch_lengths(dl):
    """The lengths of the `flat` items in each batch of one pass."""
    return [(x[0] if isinstance(x, tuple) else x).flatten(1).amax(1).long().tolist() for x, *_ in dl]


def run_python(code):
    """What `code` prints in a new process that can import these toys."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "MPLBACKEND": "Agg"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Bigrams(nn.Embedding):
    """A causal language model that is called as Hugging Face's are."""

    def __init__(self, n_tokens):
        super().__init__(n_tokens, n_tokens)

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        logits = super().forward(input_ids)
        loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return SimpleNamespace(logits=logits, loss=loss)
