"""The built-in models through `torch.export` and ONNX, on other sizes than those of the example."""

import numpy as np
import onnxruntime
import pytest
import torch

from fastai_varlen.all import MaskedRNN, SeqDataLoaders, seq_learner

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.14", reason="Older exporters have not been tried"),
    pytest.mark.filterwarnings("ignore:.*axis name.*will not be used"),
]
LENGTHS = [5, 19, 8, 23, 6, 12, 30, 9]
XS = [np.random.default_rng(n).normal(100 + n, 7, (2, n)).astype("f4") for n in LENGTHS]
VALUES = [n / 3 + 0.1 for n in LENGTHS]
MODELS = {
    "cnn": ("cnn", {"channels": (4, 4), "pool": ("max", "last")}, "channel", VALUES),
    "rnn": ("rnn", {"n_hidden": 4}, "channel", VALUES),
    "transformer": ("transformer", {"n_hidden": 8, "n_layers": 1, "stride": 2}, "channel", VALUES),
    "rocket": ("rocket", {"n_features": 168}, "channel", list("abababab")),
    "strided steps": ("cnn", {"channels": (4, 4), "stride": 2}, "item", [x[0] > 110 for x in XS]),
}
BATCH, STEPS = torch.export.Dim("batch"), torch.export.Dim("steps")
SHAPES = {"x": {0: BATCH, 2: STEPS}, "lens": {0: BATCH}}
EXAMPLE = torch.zeros(3, 2, 16), torch.tensor([16, 9, 4])


def scaled_model(name):
    kind, config, normalize, ys = MODELS[name]
    dls = SeqDataLoaders.from_arrays(XS, ys, bs=4, seed=0)
    model = seq_learner(dls, kind, config=config, normalize=normalize).model
    torch.nn.init.normal_(model.head[1].weight, std=0.1)
    return model.eval()


def assert_same_answers(run, model):
    for lens in [33, 1, 20, 7, 32], [3] if getattr(model, "per_step", False) else [1], [4, 1]:
        x, lens = 110 + 7 * torch.randn(len(lens), 2, max(lens)), torch.tensor(lens)
        found, expected = torch.as_tensor(run(x, lens)), model(x, lens)
        assert found.shape == expected.shape
        for row, n in enumerate(model.out_lens(lens)):
            real = slice(n) if getattr(model, "per_step", False) else slice(None)
            torch.testing.assert_close(found[row, real], expected[row, real], atol=1e-4, rtol=0)


def through_onnx(model, **kwargs):
    torch.onnx.export(model, EXAMPLE, "model.onnx", verbose=False, optimize=False, **kwargs)
    session = onnxruntime.InferenceSession("model.onnx")
    return lambda x, lens: session.run(None, {"x": x.numpy(), "lens": lens.numpy()})[0]


def test_torch_export():
    model = scaled_model("strided steps")
    shapes = SHAPES | {"x": {0: BATCH, 2: torch.export.Dim.DYNAMIC}}
    torch.export.save(torch.export.export(model, EXAMPLE, dynamic_shapes=shapes), "model.pt2")
    assert_same_answers(torch.export.load("model.pt2").module(), model)


@pytest.mark.parametrize("name", ["cnn", "rocket"])
def test_onnx(name):
    model = scaled_model(name)
    assert_same_answers(through_onnx(model, dynamic_shapes=SHAPES), model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Exporting a model to ONNX with a batch_size")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning:torch", "ignore:Constant folding")
@pytest.mark.parametrize("name", MODELS)
def test_onnx_by_tracing(name):
    model, axes = scaled_model(name), {"x": {0: "batch", 2: "steps"}, "lens": {0: "batch"}}
    assert_same_answers(through_onnx(model, dynamo=False, input_names=list(axes), dynamic_axes=axes), model)


class Cells(torch.nn.ModuleList):
    def __init__(self):
        super().__init__(MaskedRNN(2, 3, cell=cell, bidirectional=False) for cell in ("lstm", "gru", "rnn"))

    def out_lens(self, lens):
        return lens

    def forward(self, x, lens):
        return torch.cat([layer(x / 100 - 1, lens) for layer in self], 1)


def test_recurrent_cells_are_not_unrolled():
    model = Cells().eval()
    assert_same_answers(torch.export.export(model, EXAMPLE, dynamic_shapes=SHAPES).module(), model)
    assert_same_answers(through_onnx(model, dynamic_shapes=SHAPES), model)
