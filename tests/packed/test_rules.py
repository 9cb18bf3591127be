"""Each operation on a packed batch, against each item alone, in outputs and gradients."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fastai_varlen.packed.run import Runner
from fastai_varlen.packed.tensor import PackedTensor

LENS = 13, 6, 29, 8  # as many items as channels, so that no axis is told by its size


class Op(nn.Module):
    """`run(x, *layers)`, after a convolution that in a large row leaves gaps with other values than zero."""

    def __init__(self, run, *layers):
        super().__init__()
        self.stem, self.run, self.layers = nn.Conv1d(4, 4, 3, padding=1), run, nn.ModuleList(layers)
        self.w = nn.Parameter(torch.rand(4, 1) + 0.5)

    def forward(self, x):
        return self.run(self, self.stem(x), *self.layers)


def item_of(out, at, alone):
    if isinstance(out, PackedTensor):
        return out.unbind(out.batch_dim)[at].unsqueeze(out.batch_dim)
    axis = next(axis for axis, n in enumerate(alone.shape) if n == 1 != out.shape[axis])
    return out.narrow(axis, at, 1)[tuple(slice(n) for n in alone.shape)]


def check(model, lens=LENS, shape=(4,)):
    """Assert that outputs and gradients are those of each item alone, and return the runner."""
    model, runner = model.double(), Runner(model)
    items = [torch.randn(*shape, n, dtype=torch.double, requires_grad=True) for n in lens]
    outs, got, expected = tree_leaves(runner(model, PackedTensor.from_items(items))), [], []
    for at, item in enumerate(items):
        for out, alone in zip(outs, tree_leaves(model(item[None].clone())), strict=True):
            got.append(item_of(out, at, alone))
            expected.append(alone)
    torch.testing.assert_close(got, expected)
    weights = [torch.randn(one.shape, dtype=torch.double) for one in got]
    losses = [sum((one * w).sum() for one, w in zip(side, weights)) for side in (got, expected)]
    grads = [torch.autograd.grad(loss, [*items, *model.parameters()], materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*grads)
    return runner


def layer(make):
    return lambda: Op(lambda m, x, layer: layer(x), make())


def image(make):
    return lambda: Op(lambda m, x, layer: layer(torch.stack([x, x.sin(), x.cos()], 2)), make())


def tall(make):
    return lambda: Op(lambda m, x, layer: layer(torch.stack([x, x.sin(), x.cos()], 3)), make())


def steps(make):
    return lambda: Op(lambda m, x, layer: layer(x.mT), make())


def op(run, *makes):
    return lambda: Op(run, *(make() for make in makes))


def wide(conv):
    return nn.Sequential(type(conv)(4, 16, 1), conv)


def attend(x, **kwargs):
    q = x.unflatten(1, (2, 2)).mT
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), **kwargs)


def residual_in_place(m, x, conv):
    out = conv(x)
    out += x
    out.mul_(m.w)
    return F.relu(out, inplace=True)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)


def mha(**kwargs):
    return lambda: nn.MultiheadAttention(4, 2, batch_first=True, **kwargs)


RULED = {
    "conv": layer(lambda: nn.Conv1d(4, 6, 5, padding=2)),
    "conv unpadded": layer(lambda: nn.Conv1d(4, 6, 4, stride=3)),
    "conv overpadded": layer(lambda: nn.Conv1d(4, 6, 2, stride=2, padding=7, dilation=3, groups=2)),
    "conv same": layer(lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2)),
    "conv of one step": layer(lambda: nn.Conv1d(4, 6, 1)),
    "conv 2d": image(lambda: nn.Conv2d(4, 2, 3, stride=2, padding=1)),
    "conv 2d, time as height": tall(lambda: nn.Conv2d(4, 2, (5, 2), stride=(2, 1), padding=(2, 0))),
    "wide conv": layer(lambda: wide(nn.Conv1d(16, 3, 4, stride=2, padding=5, dilation=2))),
    "wide conv same": layer(lambda: wide(nn.Conv1d(16, 3, 4, padding="same", bias=False))),
    "wide conv 2d": image(lambda: wide(nn.Conv2d(16, 3, (2, 3), stride=(2, 1), padding=2, dilation=(2, 1)))),
    "wide conv, time as height": tall(lambda: wide(nn.Conv2d(16, 3, (3, 2), stride=(3, 1), padding=1))),
    "conv as long as the items": layer(lambda: nn.Conv1d(4, 3, 3, padding=12, dilation=12)),
    "causal conv": op(lambda m, x, conv: conv(x)[..., :-20] + x, lambda: nn.Conv1d(4, 4, 3, padding=20, dilation=10)),
    "depthwise conv": image(lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4)),
    "transposed": layer(lambda: nn.ConvTranspose1d(4, 2, 5, stride=3, padding=1, output_padding=2)),
    "transposed 2d": image(lambda: nn.ConvTranspose2d(4, 2, 3, stride=2, dilation=2)),
    "max pool": layer(lambda: nn.MaxPool1d(3, 2, 1)),
    "max pool ceil": image(lambda: nn.MaxPool2d(2, 3, 1, dilation=(1, 2), ceil_mode=True)),
    "avg pool": layer(lambda: nn.AvgPool1d(3, 2, 1)),
    "avg pool ceil": image(lambda: nn.AvgPool2d(2, ceil_mode=True)),
    "avg pool of real steps": tall(lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "adaptive avg": layer(lambda: nn.AdaptiveAvgPool1d(1)),
    "adaptive avg of 7": layer(lambda: nn.AdaptiveAvgPool1d(7)),
    "adaptive max": image(lambda: nn.AdaptiveMaxPool2d(1)),
    "adaptive max of 3": image(lambda: nn.AdaptiveMaxPool2d((2, 3))),
    "batch norm": layer(lambda: nn.BatchNorm1d(4).eval()),
    "group norm": image(lambda: nn.GroupNorm(2, 4)),
    "instance norm": layer(lambda: nn.InstanceNorm1d(4, affine=True)),
    "layer norm": steps(lambda: nn.LayerNorm(4)),
    "rms norm": steps(lambda: nn.RMSNorm(4)),
    "prelu": layer(lambda: nn.PReLU(4)),
    "glu": layer(lambda: nn.GLU(1)),
    "linear": steps(lambda: nn.Linear(4, 3)),
    "embedding": op(lambda m, x, table: table((x > 0).long().sum(1)), lambda: nn.Embedding(5, 3)),
    "lstm": steps(lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True, proj_size=2)),
    "gru": steps(lambda: nn.GRU(4, 3, 2, batch_first=True)),
    "gru both ways": steps(lambda: nn.GRU(4, 3, 2, bias=False, batch_first=True, bidirectional=True)),
    "rnn from a state": op(lambda m, x, rnn: rnn(x.permute(2, 0, 1), x.mean(-1)[None]), lambda: nn.RNN(4, 4)),
    "attention": op(lambda m, x: attend(x, scale=0.3)),
    "causal attention": op(lambda m, x: attend(x, is_causal=True)),
    "multi-head attention": op(lambda m, x, a: a(x.mT, x.mT, x.mT[..., :3])[0], mha(vdim=3)),
    "transformer": steps(encoder),
    "transformer in evaluation": steps(lambda: encoder().eval()),
    "weights": op(lambda m, x: (x * m.w + m.w) / m.w + x.abs() ** m.w - m.w / x),
    "poles in the gaps": op(lambda m, x, conv: conv((x * x).sqrt().log()), lambda: nn.Conv1d(4, 2, 3, padding=1)),
    "gate": op(lambda m, x: x * x.mean(-1, keepdim=True).sigmoid() + x.amax(2)[..., None].expand_as(x)),
    "where": op(lambda m, x: torch.where(x > 0, x, m.w).masked_fill(x < -1, 2.0).clamp(max=1) + torch.max(x, -x)),
    "in place": op(residual_in_place, lambda: nn.Conv1d(4, 4, 7, padding=3)),
    "cat": op(lambda m, x, conv: torch.cat([x, conv(x), 1 - x], 1), lambda: nn.Conv1d(4, 2, 9, padding=4)),
    "views": op(lambda m, x: x.view(len(x), 2, 2, -1).movedim(3, 0).flatten(2).reshape(x.size(2), -1, 4, 1).squeeze(3)),
    "parts": op(lambda m, x: (*x.chunk(2, 1), *x.split([1, 3], dim=1), *x.unbind(1), x[:, None, 1:3], x[:, 0])),
    "slices": op(lambda m, x: (x[..., 1:] - x[..., :-1], x[..., 1::3], x[:, 1, -5:], x.flip(-1), x.flip(1, 2))),
    "one step": op(lambda m, x: (x[..., -1], x[:, 1:, 2], x.permute(2, 0, 1)[0])),
    "pad": op(lambda m, x: (F.pad(x, (3, 0)), F.pad(x, (1, 2, 1, 0), value=2.0))),
    "sums": op(lambda m, x: (x.sum(-1), x.mean((1, 2), True), x.mT.mean(1), x.sum(1), x.cumsum(-1), x.cumsum(1))),
    "spread": op(lambda m, x: (x.std(-1), x.var((1, 2), unbiased=False), *torch.std_mean(x, 2, correction=2))),
    "extremes": op(lambda m, x: (*x.max(-1), *x.min(2, True), x.amin((1, 2)), x.argmax(-1), x.max(1).values)),
    "checkpoint": op(
        lambda m, x, net: checkpoint(net, x, use_reentrant=False), lambda: wide(nn.Conv1d(16, 2, 7, 2, 3))
    ),
    "softmax": op(lambda m, x: (x.softmax(-1), F.log_softmax(x, 2), F.softmax(x, dim=1), F.normalize(x, dim=1))),
    "sizes that cancel": op(lambda m, x: F.pad(x, (0, x.shape[-1] + 2 - x.size(2))) if x.shape[-1] > 2 else None),
}


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", RULED)
def test_a_rule_gives_what_each_item_gets_alone(name, any_size):
    torch.manual_seed(0)
    runner = check(RULED[name]())
    assert runner.level == 1, (runner.reason, runner.without_rule)


def set_large_values(m, x):
    x[x > 0.5] = 0
    x[:, 0] = x.mean(-1)[:, :1].detach().sum() * 0
    return x


BY_ITEM = {
    "conv reflect": layer(lambda: nn.Conv1d(4, 6, 5, padding=2, padding_mode="reflect")),
    "adaptive over bands": image(lambda: nn.AdaptiveAvgPool2d((1, None))),
    "cat in time": op(lambda m, x: torch.cat([m.w.expand(len(x), -1, -1), x, x[..., 2:]], -1)),
    "attention pool": op(lambda m, x, a: a(x.mean(-1)[:, None], x.mT, x.mT, need_weights=False)[0], mha()),
    "causal cross attention": op(
        lambda m, x: F.scaled_dot_product_attention(x.mT, *[x.mT[:, ::2]] * 2, is_causal=True)
    ),
    "table of positions": op(lambda m, x: x + torch.linspace(0, 1, 50)[: x.shape[-1]]),
    "sort": op(lambda m, x: x.sort(-1).values),
    "interpolate": op(lambda m, x: (F.interpolate(x, scale_factor=1.5), F.interpolate(x, 5, mode="linear"))),
    "fft": op(lambda m, x: torch.fft.rfft(x).abs()),
    "unfold": op(lambda m, x: x.unfold(2, 3, 2)),
    "flatten time": op(lambda m, x: x.view(len(x), -1)),
    "own attention": op(lambda m, x: (x.mT @ x).softmax(-1) @ x.mT),
    "product with a pooled value": op(lambda m, x: x.mean(-1)[:, None] @ x),
    "whole mean": op(lambda m, x: (x - x.mean()) / (x.std() + 1)),
    "mean over the batch": op(lambda m, x: x - x.mean(0)),
    "divided by the length": op(lambda m, x: x / x.shape[-1] ** 0.5),
    "causal mask": op(lambda m, x, net: net(x.mT, torch.ones((x.size(2),) * 2).triu(1).bool()), encoder),
    "positions": op(lambda m, x: x + torch.arange(x.shape[-1]).sin()),
    "repeated mean": op(lambda m, x: torch.cat([x, x.mean(-1, keepdim=True).expand(-1, -1, x.shape[-1])], 1)),
    "pool of the length": op(lambda m, x: F.avg_pool1d(x, x.shape[-1])),
    "assignment": op(set_large_values),
    "check for NaN": op(lambda m, x: None if x.isnan().any() else x),
}


@pytest.mark.parametrize("name", BY_ITEM)
def test_other_operations_run_item_by_item(name, any_size):
    torch.manual_seed(0)
    runner = check(BY_ITEM[name]())
    assert runner.level == 2, runner.reason


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Reverse(Double):
    @staticmethod
    def forward(ctx, x):
        return x


def through_a_view(m, x):
    x[..., 1:].mul_(2)
    return x


def through_an_unruled_view(m, x):
    torch.einsum("bct->btc", x).mul_(2)
    return x


def after_an_expansion(m, x):
    wide = (gate := x.mean(-1, True)).expand_as(x)
    gate += 1
    return wide + x


def through_a_step(m, x):
    x[..., -1].zero_()
    return x


def after_a_step(m, x):
    last = x[..., -1]
    x += 1
    return last


def catches(m, x):
    try:
        return x * float(x.shape[-1])
    except Exception:
        return x


def fills(m, x):
    out = torch.zeros(len(x), 4, 40, dtype=x.dtype)
    out[..., : x.shape[-1]] = x
    return out


IN_GROUPS = {
    "attention weights": op(lambda m, x, a: a(x.mT, x.mT, x.mT), mha()),
    "sum over the length": op(lambda m, x: x.sum(-1) / x.shape[-1]),
    "sum over numel": op(lambda m, x: x.sum(-1) / (x.numel() // len(x))),
    "branch": op(lambda m, x: x.mean(-1) if x.shape[-1] > 10 else x.amax(-1)),
    "branch on a value": op(lambda m, x: x if x.sum() > 0 else -x),
    "loop": op(lambda m, x: sum(x[..., at] * at for at in range(x.size(2)))),
    "len": op(lambda m, x: x * len(x.permute(2, 0, 1))),
    "folded batch": op(
        lambda m, x, conv: conv(x.reshape(-1, 1, x.shape[-1])).view(len(x), 8, -1), lambda: nn.Conv1d(1, 2, 3)
    ),
    "folded time": op(lambda m, x: x.mT.reshape(-1, 4).cumsum(1).view(len(x), -1, 4)),
    "batch axis in doubt": op(lambda m, x: torch.einsum("bct,cb->bt", x, x.mean(-1).T)),
    "batch size in a statistic": op(lambda m, x: x / torch.arange(x.size(2)).double().repeat(len(x), 1, 1).std()),
    "custom function": op(lambda m, x: Double.apply(x)),
    "reversed gradient": op(lambda m, x: Reverse.apply(x)),
    "write through a view": op(through_a_view),
    "write through an unruled view": op(through_an_unruled_view),
    "write after an expansion": op(after_an_expansion),
    "another item": op(lambda m, x: x - x[0].mean()),
    "write through a step": op(through_a_step),
    "write after a step": op(after_a_step),
    "write into a plain tensor": op(fills),
    "caught refusal": op(catches),
    "last state": op(lambda m, x, rnn: rnn(x.mT * int(x.shape[-1]))[1], lambda: nn.GRU(4, 3, batch_first=True)),
}


@pytest.mark.parametrize("lens", [LENS, (13, 6, 13, 8, 6)])
@pytest.mark.parametrize("name", IN_GROUPS)
def test_the_rest_runs_on_items_of_equal_length(name, lens):
    torch.manual_seed(0)
    assert check(IN_GROUPS[name](), lens).level > 1


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("bands", [(), (3,)])
def test_batch_norm_trains_on_the_real_steps_of_the_whole_batch(bands, affine, any_size):
    torch.manual_seed(0)
    conv = (nn.Conv2d if bands else nn.Conv1d)(4, 4, 3, padding=1).double()
    norm = (nn.BatchNorm2d if bands else nn.BatchNorm1d)(4, affine=affine).double()
    other = pickle.loads(pickle.dumps(norm))
    items = [torch.randn(4, *bands, n, dtype=torch.double) + 5 for n in LENS]
    hidden = conv(PackedTensor.from_items(items))
    got = torch.cat((conv(hidden) + norm(hidden)).unbind(), -1)
    hidden = [conv(item) for item in items]
    expected = torch.cat([conv(one) for one in hidden], -1) + other(torch.cat(hidden, -1)[None])[0]
    torch.testing.assert_close(got, expected)
    weights = torch.randn_like(got)
    grads = [
        torch.autograd.grad((out * weights).sum(), [*conv.parameters(), *own.parameters()])
        for out, own in ((got, norm), (expected, other))
    ]
    torch.testing.assert_close(*grads)
    torch.testing.assert_close(norm.state_dict(), other.state_dict())
