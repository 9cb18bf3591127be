import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter
from fastai.interpret import Interpretation
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from torch import nn

from fastai_varlen.all import BucketDL, PadBatch, Padded, SeqBlock, SeqList, TensorSteps, VarLenCallback
from tests.toys import LENGTHS, VALID, Lens, Peak, Tagger, flat, itself, parity, told, toy_block, toy_dls, toy_learner


class Spy(Peak):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x, lens, mask):
        self.calls.append((x, lens, mask))
        return super().forward(x)


class Batches(Callback):
    """Notes the lengths and the learning rate of each training batch, and can stop the fit."""

    order, run_valid = 100, False

    def __init__(self, stop_after=None):
        self.seen, self.rates, self.stop_after = [], [], stop_after

    def after_batch(self):
        self.seen.append(self.x.amax((1, 2)).long().tolist())
        self.rates.append(self.opt.hypers[-1]["lr"])
        if len(self.seen) == self.stop_after:
            self.state = self.dls.train.state_dict()
            raise CancelFitException


def test_the_model_gets_lengths_and_the_given_dls_stay_plain():
    dls, model = toy_dls(), Spy()
    toy_learner(dls, model, cbs=VarLenCallback()).fit(1)
    for x, lens, mask in model.calls:
        assert type(x) is type(lens) is torch.Tensor and lens.dtype == torch.int64
        assert lens.tolist() == x[:, 0, 0].tolist() and torch.equal(mask, x[:, 0] > 0)
    assert isinstance(dls.one_batch()[0], torch.Tensor) and dls.train.epoch == 1


def test_the_callback_can_be_added_later():
    learn = toy_learner(toy_dls(), Lens())
    learn.fit(1, cbs=VarLenCallback())
    learn.add_cb(VarLenCallback())
    assert told(learn) == VALID and learn.predict(5)[0] == "even"


def test_a_compiled_model_is_seen_through():
    assert told(toy_learner(toy_dls(), torch.compile(Lens(), backend="eager"), cbs=VarLenCallback())) == VALID


def test_two_inputs_get_a_tuple_of_lengths():
    class Sum(Peak):
        def forward(self, first, second, lens):
            return super().forward((lens[0] + lens[1])[:, None].float())

    getters = {"get_x": [flat, lambda n: flat(2 * n)], "get_y": parity, "splitter": IndexSplitter(range(40, 60))}
    dls = DataBlock((SeqBlock(), SeqBlock(), CategoryBlock), **getters).dataloaders(LENGTHS, budget=300)
    learn = toy_learner(dls, Sum(), cbs=VarLenCallback())
    assert told(learn, dl=dls.test_dl([2, 5, 3])) == [6, 15, 9] and learn.predict(4)[0] == "even"
    assert all(len(second) * second.shape[-1] <= 300 for _, second, _ in dls.train)
    Interpretation.from_learner(learn).plot_top_losses(2)
    assert len(plt.gcf().axes[0].lines) == 4


def test_a_model_that_took_padded_still_does():
    class TakesPair(Peak):
        def forward(self, x):
            return super().forward(x[1][:, None].float())

    dls = toy_dls(SeqBlock(PadBatch(with_lens=True)))
    for cbs in ([], [VarLenCallback()]):
        learn = toy_learner(dls, TakesPair(), cbs=cbs)
        assert told(learn) == VALID and learn.predict(3)[0] == "even"
    assert told(toy_learner(dls, Peak(), cbs=VarLenCallback(form="data"))) == VALID
    assert isinstance(dls.one_batch()[0], Padded)


def test_left_padding_is_refused_with_lens_alone():
    left = toy_dls(SeqBlock(PadBatch(side="left")))
    with pytest.raises(ValueError, match="padded on the left"):
        toy_learner(left, Lens(), cbs=VarLenCallback()).fit(1)
    toy_learner(left, model := Spy(), cbs=VarLenCallback()).validate()
    assert all(torch.equal(mask, x[:, 0] > 0) for x, _, mask in model.calls)


def steps(n):
    return TensorSteps(torch.arange(n) % 3)


def tagging_learner(lens, model=None, **kwargs):
    dblock = DataBlock((SeqBlock(), TransformBlock), get_x=flat, get_y=steps, splitter=IndexSplitter(range(1, 4)))
    dls = dblock.dataloaders([4, *lens], **{"bs": 2, **kwargs})
    return toy_learner(dls, model or Tagger(), loss_func=CrossEntropyLossFlat(), cbs=VarLenCallback())


@pytest.mark.parametrize("bs", [1, 2, 3])
def test_per_step_outputs_come_unpadded_and_in_order(bs):
    learn = tagging_learner([2, 5, 3], bs=bs)
    inputs, preds, targets, decoded = learn.get_preds(with_input=True, with_decoded=True)
    assert isinstance(preds, SeqList) and [pred.shape for pred in preds] == [(2, 3), (5, 3), (3, 3)]
    assert [x.shape[1] for x in inputs] == [len(labels) for labels in decoded] == [2, 5, 3]
    assert [y.tolist() for y in targets] == [steps(n).tolist() for n in (2, 5, 3)]
    torch.testing.assert_close(learn.predict(5)[2], preds[1])


@pytest.mark.parametrize("use_max", [False, True])
def test_tta_on_per_step_outputs(use_max):
    learn = tagging_learner([2, 5, 3])
    torch.testing.assert_close(list(learn.tta(n=2, use_max=use_max)[0]), list(learn.get_preds()[0]))


def test_class_scores_are_not_mistaken_for_steps():
    learn = toy_learner(toy_dls(), cbs=VarLenCallback())
    assert learn.get_preds(dl=learn.dls.test_dl([1, 2]))[0].shape == (2, 2)


def test_strided_outputs_need_out_lens_only_when_padded():
    class Strided(Tagger):
        def forward(self, x):
            return super().forward(x[..., ::2])

    class Declared(Strided):
        def out_lens(self, lens):
            return (lens + 1) // 2

    def shapes(model, pack=None):
        learn = tagging_learner([2, 5, 3], model).add_cb(VarLenCallback(pack=pack))
        return [len(pred) for pred in learn.get_preds(dl=learn.dls.test_dl([2, 9, 7]))[0]]

    assert shapes(Strided()) == shapes(Declared(), pack=False) == [1, 5, 4]
    with pytest.raises(ValueError, match="out_lens"):
        shapes(Strided(), pack=False)


def test_a_sequence_target_of_plain_tensors_is_unpadded():
    data = [(flat(n), flat(n)) for n in (2, 5, 3)]
    dls = DataLoaders.from_dsets(data, data, bs=3, dl_type=BucketDL, before_batch=PadBatch(fields=(0, 1)))
    preds, targets = toy_learner(dls, nn.Conv1d(2, 2, 1), loss_func=nn.MSELoss(), cbs=VarLenCallback()).get_preds()
    assert [pred.shape for pred in preds] == [y.shape for y in targets] == [(2, 2), (2, 5), (2, 3)]


def test_accumulation_divides_by_what_it_saw():
    def gradients(**sizing):
        dblock = DataBlock((SeqBlock(), RegressionBlock), get_x=flat, get_y=itself, splitter=IndexSplitter([0]))
        torch.manual_seed(0)
        model = nn.Sequential(Peak(), nn.Linear(2, 1))
        before = model[1].weight.detach().clone()
        cbs = [VarLenCallback(), GradientAccumulation(9)]
        dls = dblock.dataloaders([1, *range(1, 13)], drop_last=False, **sizing)
        toy_learner(dls, model, opt_func=SGD, cbs=cbs).fit(1, lr=1e-3)
        return model[1].weight.detach() - before

    torch.manual_seed(0)
    reference = nn.Sequential(Peak(), nn.Linear(2, 1))
    values = torch.arange(1.0, 13)
    nn.functional.mse_loss(reference(values[:, None])[:, 0], values).backward()
    for bs in (4, 6, 12):  # each steps once, on all 12 items
        torch.testing.assert_close(gradients(bs=bs), -1e-3 * reference[1].weight.grad)


def test_mixup_keeps_the_longer_of_two_lengths():
    model = Spy()
    with pytest.warns(UserWarning, match="exceed the budget"):
        dls = toy_dls(SeqBlock(PadBatch(99)), budget=58, mix=1)
    toy_learner(dls, model, cbs=[VarLenCallback(), MixUp(5.0)]).fit(2)
    assert all(torch.equal(mask, x[:, 0] > 0) for x, _, mask in model.calls if x.max() < 99)
    assert any((x[:, 0, 0] != x[:, 0, 0].round()).any() for x, _, _ in model.calls)


def test_mixing_says_why_it_cannot():
    with pytest.raises(ValueError, match="per-step targets"):
        tagging_learner([2, 5, 3]).fit(1, cbs=MixUp())
    with pytest.raises(ValueError, match="Only `MixUp`"):
        toy_learner(toy_dls(), Lens(), cbs=[VarLenCallback(), CutMix()]).fit(1)


def fitted(n_epoch, dls=None, stop_after=None, **kwargs):
    learn = toy_learner(dls or toy_dls(bs=4), cbs=[VarLenCallback(), Batches(stop_after)])
    learn.fit_one_cycle(n_epoch, **kwargs)
    return learn


def test_start_epoch_gives_the_batches_of_an_unbroken_run():
    unbroken = fitted(3).batches.seen
    assert fitted(3, start_epoch=2).batches.seen == unbroken[20:] != unbroken[:10]
    learn = fitted(3, stop_after=15)
    learn.fit(3, start_epoch=1)
    assert learn.batches.seen[15:] == unbroken[10:]


def test_epochs_go_on_across_fits_and_lr_find_counts_for_none():
    learn = fitted(1)
    with learn.removed_cbs(batches := learn.batches):
        learn.lr_find(num_it=25, stop_div=False, show_plot=False)
    learn.fit(2)
    assert batches.seen == fitted(3).batches.seen


def test_resuming_mid_epoch_loads_no_skipped_item(workers, tmp_path):
    unbroken, state = fitted(3).batches, fitted(3, stop_after=13).batches.state
    assert (state["epoch"], state["batches"]) == (1, 3)

    def load(n):
        (tmp_path / f"loaded {n}").touch()
        return flat(n)

    dls = toy_block(get_x=load).dataloaders(LENGTHS, bs=4, num_workers=workers)
    dls.train.load_state_dict(state)
    resumed = fitted(3, dls, start_epoch=1).batches
    assert resumed.seen == unbroken.seen[13:] and resumed.rates == pytest.approx(unbroken.rates[13:])

    dls.train.load_state_dict(state)
    for mark in tmp_path.glob("loaded *"):
        mark.unlink()
    train = toy_learner(dls).dls.train  # the state is that of a learner's random batches
    assert len(train) == len(list(train)) == 7 and len(train) == 10
    assert {int(mark.name.split()[1]) for mark in tmp_path.glob("loaded *")} == set(sum(unbroken.seen[13:20], []))


def test_a_state_is_checked():
    state = toy_dls().train.state_dict()
    for other, change, message in [(4, {}, "other items or settings"), (8, {"format": 2}, "Upgrade")]:
        with pytest.raises(ValueError, match=message):
            toy_dls(bs=other).train.load_state_dict(state | change)
    with pytest.raises(ValueError, match="no loader state"):
        toy_dls().train.load_state_dict({})


@pytest.mark.parametrize("bs", [1, 2, 4])
@pytest.mark.parametrize("time_last", [False, True])
def test_a_time_axis_is_found_without_per_step_targets(time_last, bs):
    learn = toy_learner(toy_dls(), nn.Conv1d(2, 3, 1) if time_last else Tagger(), cbs=VarLenCallback())
    preds, _ = learn.get_preds(dl=learn.dls.test_dl([2, 3, 5, 4], bs=bs))  # one width equals the 3 classes
    assert [pred.shape for pred in preds] == [(3, n) if time_last else (n, 3) for n in (2, 3, 5, 4)]


def test_the_learner_follows_changes_to_the_loaders():
    dls = toy_dls()
    learn = toy_learner(dls, Lens(), cbs=[VarLenCallback(), Batches()])
    dls.train.bs = 20
    learn.fit(1)
    assert list(map(len, learn.batches.seen)) == [20, 20]
    learn.dls = toy_dls(bs=2)
    learn.validate()
    learn.show_results()
    assert len(plt.gcf().axes) == 2


def test_start_epoch_in_a_second_fit_and_validation_leave_the_epochs_right():
    unbroken, resumed = fitted(1), fitted(1)
    unbroken.fit(3)
    resumed.validate(0)
    resumed.fit(3, start_epoch=2)
    assert resumed.batches.seen[10:] == unbroken.batches.seen[30:]
