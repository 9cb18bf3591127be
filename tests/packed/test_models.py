"""Whole models on packed batches: random ones, and those of other libraries."""

import importlib
import random

import pytest
import torch
import torch.nn.functional as F
from fastai.data.block import CategoryBlock, DataBlock
from fastai.learner import Learner
from torch import nn

from fastai_varlen.all import PackedTensor, SeqBlock
from fastai_varlen.packed.run import Runner

from .test_rules import Op, check


def conv(rng, n):
    size, stride = rng.randint(1, 5), rng.choice([1, 1, 2, 3])
    dilation = rng.choice([1, 1, 2, 7])
    padding = (size - 1) * dilation // 2 + rng.choice([1, 1, 2, 9])
    return nn.Conv1d(n, n, size, stride, padding, dilation, rng.choice([1, 1, 2, n]), rng.random() < 0.5)


def pool(rng, n):
    size, stride, ceil = rng.randint(2, 4), rng.randint(1, 3), rng.random() < 0.5
    if rng.random() < 0.5:
        return nn.MaxPool1d(size, stride, size // 2, ceil_mode=ceil)
    return nn.AvgPool1d(size, stride, size // 2, ceil, rng.random() < 0.5)


def same(rng, n):
    size = rng.choice([1, 3, 9])
    return nn.Conv1d(n, n, size, padding=size // 2)


def recurrent(rng, n):
    return rng.choice([nn.GRU, nn.LSTM, nn.RNN])(n, n // 2, batch_first=True, bidirectional=True)


def image_conv(rng, n):
    return nn.Conv2d(n, n, (2, rng.randint(1, 3)), (1, rng.randint(1, 2)), (0, 1))


def call(x, layer):
    return layer(x)


def in_place(x, layer):
    out = layer(x)
    out += x
    return out.tanh_()


# Each takes and gives `(bs, n, time)`: a function of the input and a layer, and what makes the layer
BLOCKS = [
    *[(call, conv)] * 4,
    *[(call, pool)] * 2,
    (call, lambda rng, n: nn.ConvTranspose1d(n, n, rng.randint(3, 5), rng.randint(1, 2), rng.randint(0, 1))),
    (call, lambda rng, n: nn.GroupNorm(2, n)),
    (call, lambda rng, n: nn.BatchNorm1d(n).eval()),
    (call, lambda rng, n: nn.ConstantPad1d((rng.randint(0, 4), rng.randint(0, 4)), rng.choice([0, 0.5]))),
    (call, lambda rng, n: nn.ReplicationPad1d((rng.randint(0, 4), 1))),
    (call, lambda rng, n: nn.Upsample(scale_factor=2, mode="linear")),
    (in_place, same),
    (lambda x, layer: x + layer(x.flip(-1)).flip(-1), same),
    (lambda x, layer: F.glu(torch.cat([layer(x), x], 1), 1), same),
    (lambda x, layer: x * layer(x.mean(-1, keepdim=True)).sigmoid(), same),
    (lambda x, layer: x * layer(x).softmax(-1) - x.amax(-1, True), same),
    (lambda x, layer: layer(x.cumsum(-1).sin()[..., ::2]), same),
    (lambda x, layer: layer(x) / x.shape[-1] + torch.arange(x.size(2)).cos(), same),
    (lambda x, layer: layer(x) if x.shape[-1] % 2 else x, same),
    (lambda x, layer: layer(x.mT)[0].mT, recurrent),
    (lambda x, layer: layer(x.mT).mT, lambda rng, n: nn.LayerNorm(n)),
    (
        lambda x, layer: layer(x.permute(2, 0, 1)).permute(1, 2, 0),
        lambda rng, n: nn.TransformerEncoderLayer(n, 2, 8, 0),
    ),
    (lambda x, layer: layer(torch.stack([x, x.cos()], 2)).squeeze(2), image_conv),
]


def random_model(rng):
    n, blocks = rng.choice([4, 12]), rng.choices(BLOCKS, k=rng.randint(2, 6))

    def run(model, x, first, *layers):
        x = first(x)
        for (block, _), layer in zip(blocks, layers):
            x = block(x, layer)
        return x, x.mean(-1) + x[..., -1]

    return Op(run, nn.Conv1d(4, n, 1), *(make(rng, n) for _, make in blocks))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_model_gives_each_item_its_own_outputs_and_gradients(seed, monkeypatch):
    if seed % 3:  # as for large rows
        monkeypatch.setattr("fastai_varlen.packed.tensor.SMALL", 0)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    check(random_model(rng), [rng.choice([1, 2, rng.randint(3, 40)]) for _ in range(rng.randint(1, 4))] + [17])


def tsai(module, name=None, **kwargs):
    return lambda: getattr(importlib.import_module(f"tsai.models.{module}"), name or module)(3, 2, **kwargs)


def timm(name, **kwargs):
    return lambda: importlib.import_module("timm").create_model(name, in_chans=1, num_classes=2, **kwargs)


MODELS = {
    "tsai FCN": tsai("FCN", layers=[16, 16, 16]),
    "tsai ResNet": tsai("ResNet"),
    "tsai InceptionTime": tsai("InceptionTime", nf=4),
    "tsai XceptionTime": tsai("XceptionTime", nf=2),
    "tsai TCN": tsai("TCN", layers=[8] * 5),
    "tsai xresnet1d18": tsai("XResNet1d", "xresnet1d18", widen=0.125),
    "tsai LSTM": tsai("RNN", "LSTM", hidden_size=8),
    "tsai MLSTM_FCN": tsai("RNN_FCN", "MLSTM_FCN", hidden_size=8, conv_layers=[16, 16, 16], shuffle=False),
    "tsai TransformerModel": tsai("TransformerModel", d_model=8),
    "timm resnet18": timm("resnet18", channels=(8, 8, 16, 16)),
    "timm efficientnet_b0": timm("efficientnet_b0"),
    "timm convnext_atto": timm("convnext_atto", dims=(8, 8, 16, 16), depths=(1, 1, 1, 1), drop_path_rate=0.1),
}


@pytest.mark.filterwarnings("ignore")  # of those libraries
@pytest.mark.parametrize("name", MODELS)
def test_another_librarys_model_trains_unchanged_in_a_plain_learner(name):
    pytest.importorskip(name.split()[0])
    shape = (3,) if "tsai" in name else (1, 32)
    xs = [torch.randn(*shape, n) for n in torch.randint(32, 90, (20,))]
    blocks = DataBlock((SeqBlock(), CategoryBlock), get_x=lambda at: xs[at], get_y=lambda at: at % 2)
    dls = blocks.dataloaders(range(20), bs=8, seed=0)
    learn = Learner(dls, model := MODELS[name]())
    before = [weights.clone() for weights in model.parameters()]
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        scores, _ = learn.get_preds(dl=dls.test_dl(range(6)), act=nn.Identity())
    assert not torch.equal(before[0], next(model.parameters()))
    alone = torch.cat([model.eval()(x[None]) for x in xs[:6]])
    torch.testing.assert_close(scores.as_subclass(torch.Tensor), alone, atol=1e-4, rtol=0)
    runner = Runner(model)
    runner(model, PackedTensor.from_items(xs[:3]))
    assert runner.level == 1
