"""Lengths that travel for `VarLenCallback` stay right, whatever the user's own batch transforms do."""

import pytest
import torch
from fasttransform import ItemTransform, Transform

from fastai_varlen.all import PadBatch, SeqBlock, TensorSeq, VarLenCallback
from tests.toys import VALID, Lens, Peak, told, toy_dls, toy_learner


class Shift(ItemTransform):
    def encodes(self, batch):
        return ((batch[0] - 5).clamp(min=-99), *batch[1:])


class Double(Transform):
    def encodes(self, x: torch.Tensor):
        return x * 2 if x.ndim > 1 or x.max() > 1 else x

    def decodes(self, x: torch.Tensor):
        return x // 2 if x.ndim > 1 or x.max() > 1 else x


class Halve(Transform):
    def encodes(self, x: TensorSeq):
        return x[..., ::2]


class DeclaredHalve(Halve):
    def out_lens(self, lens):
        return (lens + 1) // 2


def lower(samples):
    return [(x - 1, y) for x, y in samples]


def learner(model, **kwargs):
    return toy_learner(toy_dls(**kwargs), model, cbs=VarLenCallback())


@pytest.mark.parametrize(
    "kwargs",
    [
        {"batch_tfms": Shift()},
        {"batch_tfms": Double()},
        {"batch_tfms": Double(), "block": SeqBlock(PadBatch(with_lens=True))},
        {"before_batch": [PadBatch(), lower]},
    ],
)
def test_transforms_do_not_touch_the_lengths(kwargs):
    learn = learner(Lens(), **kwargs)
    assert told(learn) == VALID
    assert [x.shape[-1] for x, _ in learn.dls.valid.show_batch(show=False)[2]] == VALID[:9]


def test_a_transform_that_changes_the_width_must_say_how():
    assert told(learner(Lens(), batch_tfms=DeclaredHalve())) == [(n + 1) // 2 for n in VALID]
    with pytest.raises(ValueError, match="out_lens"):
        told(learner(Lens(), batch_tfms=Halve()))
    with pytest.raises(ValueError, match="`Halve` changes the batch's time axis"):
        toy_dls(batch_tfms=Halve(), with_lens=True)
    assert told(learner(Peak(), batch_tfms=Halve())) == VALID
