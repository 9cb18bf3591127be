"""Padding reaches neither the output nor the gradient of any layer or model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

from fastai_varlen import all as varlen
from fastai_varlen.all import (
    MaskedBatchNorm,
    MaskedConv,
    MaskedRNN,
    MaskedSequential,
    PackedTensor,
    SeqCNN,
    SeqModel,
    SeqRNN,
    SeqTransformer,
)

FILLS = (0, 99, torch.nan)
CHANNELS = 4


def mixed_body(n_in, n_out, **kwargs):
    body = MaskedSequential(
        MaskedConv(n_in, 12, 4, dilation=2, act_cls=nn.Sigmoid),
        nn.Sigmoid(),
        varlen.MaskedResBlock(12, 8, 3, stride=3, causal=True),
        MaskedRNN(8, 4, cell="rnn"),
        varlen.MaskedAttention(8, 2, causal=True),
        varlen.MaskedResBlock(8, 8, 5, norm="batch", act_cls=nn.GELU),
    )
    return SeqModel(body, n_in, 8, n_out, **kwargs)


MODELS = {
    "mixed": (mixed_body, {}),
    "cnn": (SeqCNN, {}),
    "cnn with batch norm": (SeqCNN, {"norm": "batch"}),
    "cnn without norm": (SeqCNN, {"norm": None, "ks": 4, "stride": 3, "pool": ("last", "attention")}),
    "lstm": (SeqRNN, {}),
    "gru": (SeqRNN, {"cell": "gru", "n_layers": 2, "pool": "last"}),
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


@pytest.mark.parametrize("per_step", [False, True], ids=["per item", "per step"])
@pytest.mark.parametrize("name", MODELS)
def test_an_items_output_is_the_same_alone_and_in_any_batch(name, per_step):
    tokens = (len(name) + per_step) % 2
    rng, model = np.random.default_rng(0), build(name, per_step, tokens)
    model(*padded(random_items(rng, tokens), 0, 0))  # moves the running statistics off their start
    model.eval().requires_grad_(False)
    items = random_items(rng, tokens)
    items.append(items[0][..., :0])
    alone = [model(item[None])[0] for item in items]
    assert_same(list(model(PackedTensor.from_items(items)).unbind()), alone)
    for side in ("right", "left"):
        x, lens = padded(items, 150, -1 if tokens else torch.nan, side)
        outputs = [model(x, lens, side, pack=pack) for pack in (True, False)]
        assert outputs[0].shape == outputs[1].shape
        for output in outputs:
            assert_same(real_rows(model, output, lens, 1, side), alone)


def loss_and_gradients(module, x, lens, time_axis, packed=False):
    module = copy.deepcopy(module).train()
    x = x.requires_grad_(x.is_floating_point())
    if packed:
        rows = [
            row.movedim(time_axis - 1, 0) if row.ndim > 1 else row for row in module(PackedTensor.from_padded(x, lens))
        ]
    else:
        rows = real_rows(module, module(x, lens), lens, time_axis)
    loss = sum((row - 1).square().mean() for row in rows) / len(rows)
    loss.backward()
    found = [loss, *(weights.grad for weights in module.parameters()), *module.buffers()]
    return found + ([x.grad[..., : lens.max()]] if x.requires_grad else [])


@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_buffers_are_the_same_padded_and_packed(name):
    per_step, tokens = len(name) % 2, name == "gru"
    model, items = build(name, per_step, tokens), random_items(np.random.default_rng(1), tokens, least=1)
    batch = padded(items, 13, 99 if tokens else torch.nan)
    assert_same(loss_and_gradients(model, *batch, 1), loss_and_gradients(model, *padded(items, 0, 0), 1, packed=True))


@pytest.mark.parametrize("name", ["cnn", "lstm", "transformer"])
def test_a_nan_reaches_its_own_item_and_no_other(name):
    x, lens = torch.randn(6, CHANNELS, 200), torch.tensor([200, 9, 0, 12, 7, 30])
    x[3, 0, 11] = torch.nan
    for pool in ("max", "mean"):
        model = MODELS[name][0](CHANNELS, 2, pool=pool)
        assert model(x, lens).isnan().any(1).tolist() == [row == 3 for row in range(6)]


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_one_long_item_costs_its_own_length(name):
    model, x, lens, flops = (
        build(name, False, False),
        torch.randn(32, CHANNELS, 200),
        torch.tensor([200] + [5] * 31),
        [],
    )
    for pack in (True, False):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(x, lens, pack=pack)
        flops.append(counter.get_total_flops())
    assert 0 < flops[0] < flops[1] / 8


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_safe_by_itself(name):
    rng, layer = np.random.default_rng(2), LAYERS[name]()
    items = random_items(rng, least=1)
    tight = loss_and_gradients(layer, *padded(items, 0, 0), 2, packed=True)
    alone = [real_rows(layer, layer.eval()(item[None]), torch.tensor([item.shape[1]]), 2)[0] for item in items]
    for fill in FILLS[1:]:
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


@pytest.mark.parametrize("kind, config", [(SeqRNN, {"n_hidden": 3, "n_layers": 2}), (SeqCNN, {"stride": 2})])
def test_long_items_of_very_different_lengths_get_their_own_outputs_and_gradients(kind, config):
    torch.manual_seed(0)
    model = kind(CHANNELS, 2, per_step=True, **config).double().eval()
    items = [torch.randn(CHANNELS, n, dtype=torch.float64) for n in (3, 150, 0, 701, 1, 143, 690, 10, 7, 149, 2)]
    together = model(PackedTensor.from_items(items)).steps()
    alone = torch.cat([model(item[None])[0] for item in items])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in (together, alone))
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


@pytest.mark.parametrize("kind", [SeqCNN, SeqRNN, SeqTransformer])
def test_a_causal_model_reads_neither_later_steps_nor_the_end(kind):
    x = torch.randn(1, 2, 30)
    for causal in (True, False):
        model = kind(2, 3, per_step=True, causal=causal).eval()
        assert torch.allclose(model(x)[:, :12], model(x[..., :12]), atol=1e-5) == causal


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
