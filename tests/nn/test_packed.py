"""The packed computation against the padded one, which is its reference."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fastai_varlen.all import (
    MaskedAttention,
    MaskedConv,
    MaskedResBlock,
    MaskedRNN,
    MaskedSequential,
    SeqCNN,
    SeqModel,
    SeqRNN,
    SeqTransformer,
    lens_to_mask,
)
from fastai_varlen.nn.packed import convolve_row


def mixed_body(n_in, n_out, **kwargs):
    body = MaskedSequential(
        MaskedConv(n_in, 12, 4, dilation=2, act_cls=nn.Sigmoid),
        nn.Sigmoid(),
        MaskedResBlock(12, 8, 3, stride=3, causal=True),
        MaskedRNN(8, 4, cell="rnn"),
        MaskedConv(8, 8, 2, stride=2, norm=None),
        MaskedAttention(8, 2, causal=True),
        MaskedResBlock(8, 8, 5, norm="batch", act_cls=nn.GELU),
    )
    return SeqModel(body, n_in, 8, n_out, **kwargs)


MODELS = {
    "cnn": partial(SeqCNN, channels=(12, 12, 8)),
    "strided cnn": partial(SeqCNN, channels=(13, 8), stride=3, ks=4, norm=None),
    "batch norm": partial(SeqCNN, channels=(12, 8), norm="batch"),
    "lstm": partial(SeqRNN, n_hidden=5, n_layers=2),
    "gru": partial(SeqRNN, n_hidden=5, cell="gru", bidirectional=False),
    "transformer": partial(SeqTransformer, n_hidden=8, n_heads=2),
    "strided transformer": partial(SeqTransformer, n_hidden=8, n_layers=1, stride=2),
    "mixed": mixed_body,
}


def random_case(name, seed):
    rng = np.random.default_rng(seed)
    per_step, tokens, dim, side = seed % 2 == 1, seed % 3 == 2, int(rng.choice([0, -1])), rng.choice(["left", "right"])
    pools = rng.permutation(["mean", "max", "last", "attention"])[:3].tolist()
    settings = {"per_step": per_step, "dim": dim, "pool": pools, "dropout": 0, "n_tokens": 5 if tokens else None}
    lens = torch.tensor(rng.permutation([0, 1, *rng.integers(2, 30, 5), rng.integers(50, 70), 300]))
    mask = lens_to_mask(lens, 300 + int(rng.integers(0, 4)), side)
    if tokens:
        x = torch.where(mask, torch.randint(0, 5, mask.shape), -7)
    else:
        x = torch.where(mask[:, None], torch.randn(len(lens), 3, mask.shape[1]), torch.nan)
        x = (x.mT if dim == 0 else x).requires_grad_()
    return MODELS[name](3, 2, **settings), x, lens, str(side)


def results(model, x, lens, side, pack):
    model = copy.deepcopy(model)
    output = model(x, lens, side, pack=pack)
    if model.per_step:
        output = output[lens_to_mask(model.out_lens(lens), output.shape[1], side)]
    loss = (output - torch.linspace(-1, 1, output.numel()).view_as(output)).square().mean()
    gradients = torch.autograd.grad(loss, [*model.parameters(), *[x] * x.requires_grad])
    return output, loss, gradients, model.state_dict()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", MODELS)
def test_outputs_losses_gradients_and_buffers_are_those_of_the_padded_run(name, seed):
    torch.manual_seed(seed)
    model, x, lens, side = random_case(name, seed)
    assert model.computed_steps(lens.numpy(), 300) < 300 * len(lens)
    packed, padded = (results(model, x, lens, side, pack) for pack in (True, False))
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["cnn", "lstm", "transformer"])
@pytest.mark.parametrize("pool", ["max", "mean"])
def test_a_nan_reaches_its_own_item_and_no_other(name, pool):
    x, lens = torch.randn(6, 3, 200), torch.tensor([200, 9, 0, 12, 7, 30])
    x[3, 0, 11] = torch.nan
    assert MODELS[name](3, 2, pool=pool)(x, lens).isnan().any(1).tolist() == [row == 3 for row in range(6)]


def test_equal_steps_share_the_gradient_of_their_maximum():
    model, lens = SeqCNN(1, 2, channels=(4,), dropout=0), torch.tensor([100, 20, 20])
    packed, padded = (results(model, torch.ones(3, 1, 100), lens, "right", pack) for pack in (True, False))
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("n_steps", [1, 2, 7])
@pytest.mark.parametrize("causal", [False, True])
def test_the_rows_convolution_has_first_and_second_derivatives(n_steps, causal):
    layer = MaskedConv(12, 2, 4, stride=2, dilation=3, causal=causal, norm=None, act_cls=None).double()
    steps = torch.randn(n_steps, 12, dtype=torch.float64, requires_grad=True)
    convolve = partial(convolve_row, layer.conv, extra_padding=layer.extra_padding)
    torch.testing.assert_close(convolve(steps), layer(steps.T[None])[0].T)
    assert torch.autograd.gradcheck(convolve, steps) and torch.autograd.gradgradcheck(convolve, steps)


def flops(model, *args, **kwargs):
    products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        model(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["cnn", "gru", "transformer"])
def test_one_long_item_costs_its_own_length(name):
    model, x, lens = MODELS[name](3, 2), torch.randn(32, 3, 400), torch.tensor([400] + [10] * 31)
    assert flops(model, x, lens) < flops(model, x, lens, pack=False) / 10


def test_hooks_and_foreign_layers_get_the_padded_batch():
    class Doubled(MaskedConv):
        def forward(self, x, lens=None):
            return 2 * super().forward(x, lens)

    x, lens, shapes = torch.randn(4, 3, 100), torch.tensor([100, 5, 6, 7]), []
    for body in (Doubled(3, 4), nn.Conv1d(3, 4, 1), MaskedConv(3, 4, act_cls=partial(nn.Softmax, 1))):
        model = SeqModel(body, 3, 4, 2).eval()
        assert not model.can_pack() and torch.equal(model(x, lens), model(x, lens, pack=False))
    model = SeqCNN(3, 2)
    model.body.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    model(x, lens)
    assert shapes == [(4, 128, 25)]


@pytest.mark.parametrize("name", ["cnn", "gru", "transformer", "mixed"])
def test_under_autocast(name):
    model, x, lens, side = random_case(name, 0)
    with torch.autocast("cpu", torch.bfloat16):
        packed, padded = (results(model, x, lens, side, pack)[0].float() for pack in (True, False))
    torch.testing.assert_close(packed, padded, atol=0.1, rtol=0.1)
