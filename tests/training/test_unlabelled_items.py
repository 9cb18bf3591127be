"""Items that have no labelled step count for nothing."""

import numpy as np
import pytest
import torch

from fastai_varlen.all import MaskedCrossEntropy, SeqDataLoaders, VarLenCallback
from tests.toys import LENGTHS, Tagger, flat, toy_learner

TARGETS = {
    "labels": (lambda n: np.array(list("abc") * n, dtype=object)[:n], None, 3),
    "values": (lambda n: np.full(n, 0.5), np.nan, 1),
}


@pytest.mark.parametrize("bs", [1, 7])
@pytest.mark.parametrize("target, gap, n_out", TARGETS.values(), ids=TARGETS)
def test_the_reported_losses_are_those_without_them(target, gap, n_out, bs):
    def losses(lengths):
        ys = [np.where(n % 2, gap, target(n)) for n in lengths]
        twice = list(range(len(lengths))), list(range(len(lengths), 2 * len(lengths)))
        dls = SeqDataLoaders.from_arrays([flat(n) / n for n in lengths] * 2, ys * 2, splits=twice, bs=bs)
        learn = toy_learner(dls, model, cbs=VarLenCallback())
        learn.fit(1, 0.0, wd=0.0)
        return learn.recorder.values[0]

    model = Tagger(n_out)
    (train, valid), (train_alone, valid_alone) = losses(LENGTHS), losses([n for n in LENGTHS if n % 2 == 0])
    assert valid == pytest.approx(valid_alone, rel=1e-5) and train == pytest.approx(train_alone, rel=0.1)


def test_the_gradient_is_that_without_them():
    pred, targ = torch.randn(4, 5, 3, requires_grad=True), torch.randint(3, (4, 5))
    targ[2:] = -100
    (whole,), (alone,) = (torch.autograd.grad(MaskedCrossEntropy()(pred[:n], targ[:n]), pred) for n in (4, 2))
    torch.testing.assert_close(whole, alone)
    assert MaskedCrossEntropy()(pred[2:], targ[2:]) == 0
