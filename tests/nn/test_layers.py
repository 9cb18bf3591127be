"""Padding reaches neither the output nor the gradient of any layer or model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastai_varlen import all as varlen
from fastai_varlen.all import MaskedBatchNorm, MaskedConv, MaskedRNN, MaskedSequential, SeqCNN, SeqRNN, SeqTransformer

FILLS = (0, 99, torch.nan)
CHANNELS = 4

MODELS = {
    "cnn": (SeqCNN, {}),
    "cnn with batch norm": (SeqCNN, {"norm": "batch"}),
    "cnn without norm": (SeqCNN, {"norm": None, "ks": 4, "stride": 3, "pool": ("last", "attention")}),
    "lstm": (SeqRNN, {}),
    "gru": (SeqRNN, {"cell": "gru", "n_layers": 2, "pool": "last"}),
    "one-way rnn": (SeqRNN, {"cell": "rnn", "bidirectional": False}),
    "transformer": (SeqTransformer, {}),
    "strided transformer": (SeqTransformer, {"stride": 2, "pool": "attention"}),
}
LAYERS = {
    "mean": varlen.MaskedMeanPool,
    "max": varlen.MaskedMaxPool,
    "last": varlen.MaskedLastPool,
    "attention pool": lambda: varlen.MaskedAttentionPool(CHANNELS),
    "concat": lambda: varlen.MaskedConcatPool(CHANNELS),
    "batch norm": lambda: MaskedBatchNorm(CHANNELS),
    "step norm": lambda: varlen.StepNorm(CHANNELS),
    "even kernel": lambda: MaskedConv(CHANNELS, 3, 4, stride=2, dilation=3),
    "causal": lambda: MaskedConv(CHANNELS, 3, 3, causal=True, norm="batch", stride=2),
    "residual": lambda: varlen.MaskedResBlock(CHANNELS, 5, stride=3, dilation=2),
    "rnn": lambda: MaskedRNN(CHANNELS, 3, n_layers=2),
    "attention": lambda: varlen.MaskedAttention(CHANNELS, 2),
}


def padded(items, extra, fill, side="right"):
    """A batch of `items`, time last, that is `extra` wider than the longest."""
    lens = torch.tensor([item.shape[-1] for item in items])
    width = int(lens.max()) + extra
    batch = torch.full((len(items), *items[0].shape[:-1], width), fill, dtype=items[0].dtype)
    for row, item, n in zip(batch, items, lens):
        row[..., slice(0, n) if side == "right" else slice(width - n, width)] = item
    return batch, lens


def real_rows(module, out, lens, time_axis, side="right"):
    if out.ndim == 2:
        return list(out)
    lens = module.out_lens(lens) if hasattr(module, "out_lens") else lens
    rows = out.movedim(time_axis, 1)
    return [row[:n] if side == "right" else row[len(row) - n :] for row, n in zip(rows, lens)]


def random_items(rng, tokens=False, least=0):
    lens = [*rng.integers(least, 24, rng.integers(1, 5)), 1]
    return [torch.randint(0, 20, (n,)) if tokens else torch.randn(CHANNELS, n) * 2 + 1 for n in lens]


def build(name, per_step, tokens):
    kind, config = MODELS[name]
    return kind(CHANNELS, 3, per_step=per_step, n_tokens=20 if tokens else None, dropout=0, **config)


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=1e-5, rtol=0)


@pytest.mark.parametrize("tokens", [False, True], ids=["values", "tokens"])
@pytest.mark.parametrize("per_step", [False, True], ids=["per item", "per step"])
@pytest.mark.parametrize("name", MODELS)
def test_an_items_output_is_the_same_alone_and_in_any_batch(name, per_step, tokens):
    rng, model = np.random.default_rng(0), build(name, per_step, tokens)
    model(*padded(random_items(rng, tokens), 0, 0))  # moves the running statistics off their start
    model.eval().requires_grad_(False)
    for _ in range(3):
        items = random_items(rng, tokens)
        alone = [model(item[None])[0] for item in items]
        for fill in (0, 99, -1) if tokens else FILLS:
            for side in ("right", "left"):
                x, lens = padded(items, rng.integers(0, 40), fill, side)
                assert_same(real_rows(model, model(x, lens, side), lens, 1, side), alone)


def loss_and_gradients(module, x, lens, time_axis):
    module = copy.deepcopy(module).train()
    x = x.requires_grad_(x.is_floating_point())
    rows = real_rows(module, module(x, lens), lens, time_axis)
    loss = sum((row - 1).square().mean() for row in rows) / len(rows)
    loss.backward()
    found = [loss, *(weights.grad for weights in module.parameters()), *module.buffers()]
    return found + ([x.grad[..., : lens.max()]] if x.requires_grad else [])


@pytest.mark.parametrize("tokens", [False, True], ids=["values", "tokens"])
@pytest.mark.parametrize("per_step", [False, True], ids=["per item", "per step"])
@pytest.mark.parametrize("name", MODELS)
def test_extra_padding_changes_neither_loss_nor_gradients(name, per_step, tokens):
    model, items = build(name, per_step, tokens), random_items(np.random.default_rng(1), tokens, least=1)
    tight = loss_and_gradients(model, *padded(items, 0, 0), 1)
    for fill in (0, 99) if tokens else FILLS:
        assert_same(loss_and_gradients(model, *padded(items, 13, fill), 1), tight)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_safe_by_itself(name):
    rng, layer = np.random.default_rng(2), LAYERS[name]()
    items = random_items(rng, least=1)
    tight = loss_and_gradients(layer, *padded(items, 0, 0), 2)
    alone = [real_rows(layer, layer.eval()(item[None]), torch.tensor([item.shape[1]]), 2)[0] for item in items]
    for fill in FILLS:
        x, lens = padded(items, 7, fill)
        assert layer(x, lens).isfinite().all()
        assert_same(real_rows(layer, layer(x, lens), lens, 2), alone)
        assert_same(loss_and_gradients(layer, x, lens, 2), tight)


@pytest.mark.parametrize("fill", FILLS)
def test_pooling_of_negative_values(fill):
    x, lens = padded([torch.tensor([[-1.0, -3]]), torch.ones(1, 5), torch.ones(1, 0)], 0, fill)
    assert varlen.MaskedConcatPool(1)(x, lens).tolist() == [[-2, -1, -3], [1, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("fill", FILLS)
def test_batch_norm_is_torchs_on_the_real_steps(fill):
    ours, theirs = MaskedBatchNorm(1, momentum=1.0), nn.BatchNorm1d(1, momentum=1.0)
    out = ours(*padded([torch.tensor([[1.0, 2, 3]]), torch.tensor([[4.0, 5]])], 2, fill))
    assert_same(torch.cat([out[0, 0, :3], out[1, 0, :2]]), theirs(torch.arange(1.0, 6)[:, None])[:, 0])
    assert (ours.norm.running_mean.item(), ours.norm.running_var.item()) == (3, theirs.running_var.item())


def test_batch_norm_trains_on_a_single_step():
    assert_same(
        MaskedBatchNorm(1, eps=1e-12)(torch.tensor([[[2.0, 9]]]), torch.tensor([1])), torch.tensor([[[2.0, 0]]])
    )


@pytest.mark.parametrize("cell", [nn.RNN, nn.GRU, nn.LSTM])
def test_rnn_equals_a_packed_bidirectional_one(cell):
    ours = MaskedRNN(CHANNELS, 3, cell=cell.__name__.lower(), n_layers=2)
    theirs = cell(CHANNELS, 3, 2, batch_first=True, bidirectional=True)
    theirs.load_state_dict(
        {
            f"{name[:-1]}{depth}{suffix}": weights
            for suffix, layers in (("", ours.ahead), ("_reverse", ours.back))
            for depth, layer in enumerate(layers)
            for name, weights in layer.state_dict().items()
        }
    )
    x, lens = padded([torch.randn(CHANNELS, n) for n in (2, 5, 3)], 0, torch.nan)
    expected = pad_packed_sequence(theirs(pack_padded_sequence(x.mT, lens, True, False))[0], True)[0]
    assert_same(real_rows(ours, ours(x, lens), lens, 2), real_rows(ours, expected, lens, 1))


@pytest.mark.parametrize("causal", [False, True])
def test_out_lens_is_the_width_of_an_item_alone(causal):
    for ks, stride, dilation in np.random.default_rng(0).integers(1, 5, (25, 3)).tolist():
        conv = MaskedConv(1, 2, ks, stride=stride, dilation=dilation, causal=causal)
        assert [conv(torch.ones(1, 1, n)).shape[-1] for n in range(1, 9)] == conv.out_lens(torch.arange(1, 9)).tolist()


def test_a_causal_convolution_cannot_see_ahead():
    conv, x = MaskedConv(1, 8, 3, dilation=2, causal=True), torch.randn(1, 1, 9)
    assert_same(conv(x)[..., :4], conv(x[..., :4]))


@pytest.mark.parametrize("name", ["cnn", "lstm", "transformer"])
def test_models_follow_the_time_axis_and_flatten_other_axes(name):
    model, x, lens = build(name, False, False).eval(), torch.randn(2, CHANNELS, 9), torch.tensor([9, 4])
    expected = model(x, lens)
    assert_same(model(x.view(2, 2, 2, 9), lens), expected)
    model.dim = 0
    assert_same(model(x.mT, lens), expected)


@pytest.mark.parametrize("name", ["cnn", "gru", "transformer"])  # torch has no bfloat16 LSTM on many CPUs
def test_models_run_under_autocast(name):
    model, (x, lens) = build(name, False, False).eval(), padded([torch.randn(CHANNELS, n) for n in (300, 2)], 3, 99)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x, lens)
    torch.testing.assert_close(rough.float(), model(x, lens), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: SeqCNN(3, 2)(torch.ones(1, 7, 3)), "takes 3 channel.*`dim`"),
        (lambda: SeqCNN(3, 2)(torch.ones(2, 3, 4), torch.tensor([0.5, 1])), "`lens` must be 2 integers"),
        (lambda: SeqCNN(3, 2)(torch.ones(2, 3, 4), torch.tensor([1])), "`lens` must be 2 integers"),
        (lambda: SeqCNN(3, 2, n_tokens=5)(torch.tensor([[1, 7]])), "Token id 7.*`n_tokens`"),
        (lambda: SeqCNN(3, 2, norm="layer"), "`norm` must be one of"),
        (lambda: SeqCNN(3, 2, pool="sum"), "`pool` must be one of"),
        (lambda: SeqTransformer(3, 2, n_heads=5), "5 heads"),
        (lambda: MaskedSequential(nn.MaxPool1d(2))(torch.ones(1, 1, 4), torch.tensor([3])), "`out_lens`"),
    ],
)
def test_bad_arguments_say_what_to_do(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
