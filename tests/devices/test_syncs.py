"""A training step of our models keeps the device busy: the host never waits for it before the backward pass."""

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner

import fastai_varlen.all as varlen
from tests.devices.learners import SMALL, TASKS, TOKENS, YS, arrays, augmented, built_in, plain, scaled
from tests.devices.pretend import DEVICE
from tests.toys import quiet


def syncs_before_backward(gpu, learn):
    """The lines that made the host wait, from fetching the second batch of an epoch to its backward pass."""
    found = []
    learn._backward = lambda: found.append(list(gpu.syncs)) or learn.loss_grad.backward()
    learn.one_batch = lambda *args: (
        Learner.one_batch(learn, *args) or gpu.syncs.clear()
    )  # a callback would have the batch padded
    quiet(learn).fit(1)
    return found[1]


@pytest.mark.parametrize("pack", [None, False], ids=["packed", "padded"])
@pytest.mark.parametrize("model, task", list(zip([*SMALL] * 2, TASKS)))
def test_no_model_or_task_has_one_but_for_the_check_of_token_ids(gpu, model, task, pack):
    found = syncs_before_backward(gpu, built_in(model, task, pack=pack)[0])
    assert len(found) <= (task == "tokens"), found  # an unknown id must not reach the device's embedding


@pytest.mark.parametrize("pack", [None, False], ids=["packed", "padded"])
def test_nor_have_augmentation_batch_norm_and_left_padding(gpu, pack):
    assert syncs_before_backward(gpu, augmented(cbs=None, pack=pack)[0]) == []
    left = {"pad": varlen.PadBatch(side="left")}
    assert syncs_before_backward(gpu, built_in("rnn", "tags", loaders=left, pack=pack)[0]) == []


@pytest.mark.parametrize("pack", [None, False], ids=["packed", "padded"])
@pytest.mark.parametrize("task", ["values", "tags"])
def test_nor_have_scaling_and_static_values(gpu, task, pack):
    assert syncs_before_backward(gpu, scaled("cnn", task=task, pack=pack)[0]) == []


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_nor_has_a_packed_model_of_stock_layers(gpu, task):
    assert syncs_before_backward(gpu, plain(task)[0]) == []


def test_a_sync_would_be_counted(gpu):
    class Look(Callback):
        def after_pred(self):
            self.pred.tolist()

    assert len(syncs_before_backward(gpu, built_in(cbs=Look())[0])) == 1


@pytest.mark.parametrize("pack", [None, False], ids=["packed", "padded"])
@pytest.mark.parametrize("unknown", [7, -1])
def test_an_unknown_token_gets_our_error_and_changes_no_weight(gpu, pack, unknown):
    message = f"Token id {unknown} is outside the model's 0 to 6"
    dls = arrays([np.append(ids, unknown) for ids in TOKENS], YS)
    learn = quiet(varlen.seq_learner(dls, "cnn", config=SMALL["cnn"] | {"n_tokens": 7}, pack=pack))
    before = [weights.tolist() for weights in learn.model.parameters()]
    ids = torch.tensor([[1, unknown]], device=DEVICE)
    for attempt in (lambda: learn.fit(1), lambda: learn.predict(np.array([1, unknown])), lambda: learn.model(ids)):
        with pytest.raises(IndexError, match=message):
            attempt()
    assert [weights.tolist() for weights in learn.model.parameters()] == before
    assert all(weights.grad is None for weights in learn.model.parameters())
