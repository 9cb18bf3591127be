"""A training step of our models keeps the device busy: the host never waits for it before the backward pass."""

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback

import fastai_varlen.all as varlen
from tests.devices.learners import SMALL, TASKS, TOKENS, YS, arrays, augmented, built_in, scaled
from tests.devices.pretend import DEVICE
from tests.toys import quiet


def syncs_before_backward(gpu, learn):
    """The lines that made the host wait, from fetching each batch of an epoch to its backward pass."""

    class Count(Callback):
        order, run_valid = 1000, False

        def before_train(self):
            gpu.syncs.clear()

        after_batch = before_train

        def before_backward(self):
            found.append(list(gpu.syncs))

    found = []
    quiet(learn).fit(1, cbs=Count())
    assert len(found) > 1
    return [line for step in found for line in step]


@pytest.mark.parametrize("pack", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", SMALL)
def test_no_model_or_task_has_one(gpu, model, task, pack):
    assert syncs_before_backward(gpu, built_in(model, task, pack=pack)[0]) == []


@pytest.mark.parametrize("pack", [True, False], ids=["packed", "padded"])
def test_nor_have_augmentation_batch_norm_and_left_padding(gpu, pack):
    assert syncs_before_backward(gpu, augmented(cbs=None, pack=pack)[0]) == []
    left = {"pad": varlen.PadBatch(side="left")}
    assert syncs_before_backward(gpu, built_in("rnn", "tags", loaders=left, pack=pack)[0]) == []


@pytest.mark.parametrize("pack", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("task", ["values", "tags"])
def test_nor_have_scaling_and_static_values(gpu, task, pack):
    assert syncs_before_backward(gpu, scaled("cnn", task=task, pack=pack)[0]) == []


def test_a_sync_would_be_counted(gpu):
    class Look(Callback):
        def after_pred(self):
            self.pred.tolist()

    assert len(syncs_before_backward(gpu, built_in(cbs=Look())[0])) == 2


@pytest.mark.parametrize("pack", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("unknown", [7, -1])
def test_an_unknown_token_gets_our_error_and_changes_no_weight(gpu, pack, unknown):
    message = f"Token id {unknown} is outside the model's 0 to 6"
    dls = arrays([np.append(ids, unknown) for ids in TOKENS], YS)
    learn = quiet(varlen.seq_learner(dls, config=SMALL["cnn"] | {"n_tokens": 7}, pack=pack))
    before = [weights.tolist() for weights in learn.model.parameters()]
    ids = torch.tensor([[1, unknown]], device=DEVICE)
    for attempt in (lambda: learn.fit(1), lambda: learn.predict(np.array([1, unknown])), lambda: learn.model(ids)):
        with pytest.raises(IndexError, match=message):
            attempt()
    assert [weights.tolist() for weights in learn.model.parameters()] == before
    assert all(weights.grad is None for weights in learn.model.parameters())
