"""Batches, lengths, random draws and a learner's state end up where users expect them."""

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.data.core import DataLoaders
from fasttransform import Transform
from torch.utils.data._utils.pin_memory import pin_memory

import fastai_varlen.all as varlen
from tests.devices.learners import SMALL, XS, YS, arrays, built_in, dicts
from tests.devices.pretend import DEVICE, on_device, tensors_in
from tests.toys import quiet


def pin_as_old_torch(data):
    """Up to 2.9, torch pins a tuple before it looks for a method, and keeps the type only of one with fields."""
    if isinstance(data, tuple):
        parts = [pin_as_old_torch(part) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else parts
    return data.pin_memory()


@pytest.mark.parametrize("pin", [pin_memory, pin_as_old_torch])
def test_pinning_keeps_the_lengths(gpu, pin):
    x, _ = varlen.PadBatch(dim=0, side="left", with_lens=True).collate([(torch.ones(n, 2), 0) for n in (1, 3)])
    pinned, _ = pin((x, torch.zeros(2)))
    assert type(pinned) is type(x) and pinned.mask.tolist() == [[False, False, True], [True] * 3]
    batch = varlen.PadDict(pad_keys={"a": 0}).collate([({"a": [1] * n}, 0) for n in (1, 3)])
    assert pin(batch)[0].item_lens == [1, 3]


class Noise(Transform):
    split_idx = 0

    def encodes(self, x: varlen.TensorSeq):
        assert on_device(x)
        return torch.randn_like(x)


def test_draws_on_the_device_repeat_and_leave_its_generator_alone(gpu):
    def noise(epoch):
        dl = arrays(batch_tfms=Noise()).train
        dl.set_epoch(epoch)
        torch.rand(3, device=DEVICE)  # as dropout would
        before = gpu.backend.state
        values = [x.flatten()[0].item() for x, _ in dl]
        assert torch.equal(before, gpu.backend.state)
        return values

    assert noise(0) == noise(0) and len({*noise(0), *noise(1)}) == 4


@pytest.mark.parametrize(
    "pad", [varlen.PadBatch(with_lens=True, max_len=2), varlen.RepeatPad(with_lens=True)], ids=repr
)
def test_items_on_the_device_get_their_lengths_there(gpu, pad):
    x = pad.collate([torch.ones(2, n, device=DEVICE) for n in (1, 2)])
    assert on_device(x.lens) and (x.data * x.data_mask).sum().item() == 6


def test_gathered_dicts_do_not_pile_up_on_the_device(gpu):
    class Watch(Callback):
        def after_batch(self):
            held.extend(on_device(entry) for (x,) in self.gather_preds.inputs for entry in tensors_in(x.entries))

    held = []
    quiet(dicts()[0]).get_preds(0, with_input=True, cbs=Watch())
    assert held and not any(held)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_loaders_put_together_by_hand_use_the_device_unless_told(gpu, device):
    items = [(torch.from_numpy(x), int(y == "odd")) for x, y in zip(XS, YS)]
    dls = DataLoaders(varlen.BucketDL(items, 4, shuffle=True), varlen.BucketDL(items, 4), device=device)
    learn = quiet(varlen.seq_learner(dls, "cnn", config=SMALL["cnn"]))
    learn.show_results(max_n=1)
    learn.fit(1)
    assert len(learn.get_preds()[0]) == len(items) and not on_device(dls.one_batch()[0])
    assert {on_device(weights) for weights in learn.model.parameters()} == {device is None}


@pytest.mark.parametrize("error", ["CUDA out of memory", "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"])
def test_find_budget_leaves_a_fresh_learner_whole(gpu, error):
    class Small(Callback):
        def after_pred(self):
            if len(self.y) > 2:
                raise RuntimeError(error)

    learn = quiet(built_in(config={"norm": "batch"}, loaders={"budget": 200}, cbs=Small())[0])
    before = {name: value.clone() for name, value in learn.model.state_dict().items()}
    assert 10 <= varlen.find_budget(learn, margin=0) < 200
    torch.testing.assert_close(learn.model.state_dict(), before)
    learn.remove_cb(Small).fit(1)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("model, task", [("cnn", "tags"), ("transformer", "transcripts")])
def test_mixed_precision_gives_nearly_the_same_loss(gpu, model, task, precision):
    learn = quiet(built_in(model, task)[0])
    exact = learn.validate()[0]
    learn.add_cb(MixedPrecision(precision)).fit(1, 0.0)
    assert learn.recorder.values[0][1] == pytest.approx(exact, rel=0.05) and learn.recorder.values[0][1] != exact
