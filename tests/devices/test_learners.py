"""Every kind of learner trains, predicts, draws and exports on the pretend device."""

import pytest
import torch
from fastai.callback.core import Callback
from fastai.interpret import Interpretation
from fastai.learner import load_learner

from tests.devices.learners import LEARNERS, answer
from tests.devices.pretend import DEVICE, on_device, tensors_in
from tests.toys import quiet


class OnlyOnTheDevice(Callback):
    def after_pred(self):
        assert all(map(on_device, [*tensors_in(self.pred), *self.model.parameters(), *self.model.buffers()]))


@pytest.mark.parametrize("name", LEARNERS)
def test_a_learner_works_there_and_its_export_gives_the_same_on_the_host(gpu, name):
    learn, item = LEARNERS[name]()
    quiet(learn).fit(1, cbs=OnlyOnTheDevice())
    results = learn.get_preds(with_input=name != "stock loader", with_loss=True, with_decoded=True)
    assert not any(map(on_device, tensors_in([list(one) for one in results])))
    learn.dls.show_batch(max_n=1)
    learn.show_results(max_n=1)
    if name != "stock loader" and "ranking" not in name:
        Interpretation.from_learner(learn).plot_top_losses(1)
    there = answer(learn, name, item)
    learn.export("model.pkl")
    exported = load_learner(learn.path / "model.pkl")
    torch.testing.assert_close(answer(exported, name, item), there, atol=1e-4, rtol=0)
    assert not any(map(on_device, exported.model.parameters()))
    exported.dls.to(DEVICE)
    torch.testing.assert_close(answer(exported, name, item), there, atol=1e-4, rtol=0)
