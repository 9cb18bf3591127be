import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.interpret import Interpretation
from torch import nn

from fastai_varlen.all import (
    DictBlock,
    PadBatch,
    Padded,
    RepeatPad,
    SeqBlock,
    VarLenCallback,
    as_flat,
    as_jagged,
    as_packed,
    seq_learner,
)
from fastai_varlen.datablock.targets import SeqTargetBlock
from tests.dict_toys import KEYS, FromFlat, FromJagged, FromPacked, record
from tests.toys import LENGTHS, VALID, Peak, flat, itself, parity, quiet, told, toy_dls, toy_learner

MODELS = {"jagged": FromJagged, "packed": FromPacked, "flat": FromFlat}
SPLIT = IndexSplitter(range(40, 60))


def form_learner(form, dls=None, model=None, **kwargs):
    return toy_learner(dls or toy_dls(), model or MODELS[form](), cbs=VarLenCallback(form=form), **kwargs)


@pytest.mark.parametrize("form", MODELS)
def test_the_whole_learner_works(form):
    learn = quiet(seq_learner(toy_dls(), MODELS[form](), form=form))
    learn.fit(1)
    inputs, preds, _ = learn.get_preds(with_input=True, act=itself)
    assert preds[:, 0].tolist() == [x.shape[-1] for x in inputs] == VALID and learn.predict(5)[0] in ("even", "odd")
    learn.show_results(max_n=1)
    Interpretation.from_learner(learn).plot_top_losses(1)
    assert "Linear" in learn.summary()
    learn.fit(1, cbs=MixUp())


@pytest.mark.parametrize("pad", [PadBatch(9, side="left", multiple_of=8), PadBatch(dim=0), RepeatPad()], ids=repr)
def test_each_form_holds_the_real_steps_with_time_first(pad):
    items = [torch.rand(n, 2) for n in (3, 5, 1)]
    x = pad.shape([item if pad.dim == 0 else item.T for item in items], with_lens=True)
    values, offsets = as_flat(x)
    for found in (
        as_jagged(x).unbind(),
        nn.utils.rnn.unpack_sequence(as_packed(x)),
        values.tensor_split(offsets[1:-1]),
    ):
        assert [row.tolist() for row in found] == [item.tolist() for item in items]


class Steps(nn.Module):
    """A tagger that takes and returns any of the forms."""

    def __init__(self):
        super().__init__()
        self.layer, self.rnn = nn.Linear(2, 2), nn.GRU(2, 2, bidirectional=False)

    def forward(self, x, offsets=None):
        if isinstance(x, dict):
            return self.layer(x["feats"])
        return self.rnn(x)[0] if isinstance(x, nn.utils.rnn.PackedSequence) else self.layer(x)


def ramp(n):
    return torch.linspace(-1, n, 2 * n).view(2, n)


def tags(n):
    return ["ab"[step % 2] for step in range(n)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("form", MODELS)
def test_a_per_step_output_in_the_same_form_meets_its_target(form, side):
    blocks = SeqBlock(PadBatch(side=side, multiple_of=4)), SeqTargetBlock()
    dls = DataBlock(blocks, get_x=ramp, get_y=tags, splitter=SPLIT).dataloaders(LENGTHS, bs=8)
    learn = quiet(seq_learner(dls, model := Steps(), form=form))
    learn.fit(1)
    preds, targets, losses = learn.get_preds(act=itself, with_loss=True)
    for n, pred, target, loss in zip(VALID, preds, targets, losses):
        alone = model.rnn(ramp(n).T)[0] if form == "packed" else model.layer(ramp(n).T)
        assert torch.allclose(pred, alone, atol=1e-5)
        assert loss.item() == pytest.approx(
            nn.functional.cross_entropy(alone, torch.tensor(target.tolist())).item(), 1e-4
        )
    assert [len(learn.predict(n)[0]) for n in (1, 4)] == [1, 4]
    learn.show_results(max_n=1)


@pytest.mark.parametrize("form", MODELS)
def test_a_per_step_output_loses_its_padding_in_a_single_batch_without_targets(form):
    learn = form_learner(form, model=Steps())
    assert [len(pred) for pred in learn.get_preds(dl=learn.dls.test_dl([2, 5, 3]))[0]] == [2, 5, 3]


@pytest.mark.parametrize("pad_feats", [False, True])
def test_per_step_targets_follow_a_dicts_length_key(pad_feats, monkeypatch):
    monkeypatch.setattr("fastai_varlen.batch.show.display_df", (tables := []).append)
    keys = {"pad_keys": {"ids": 0, "feats": 0}, "side": "left"} if pad_feats else KEYS
    blocks = DictBlock(**keys, length_key="feats", multiple_of=4), SeqTargetBlock()
    dblock = DataBlock(blocks, get_x=record, get_y=lambda n: tags(70 - n), splitter=SPLIT)
    learn = quiet(seq_learner(dblock.dataloaders(LENGTHS, bs=8), model := Steps()))
    learn.fit(1)
    preds, targets = learn.get_preds(act=itself)
    assert all(torch.allclose(pred, model(record(n)), atol=1e-4) for n, pred in zip(VALID, preds))
    assert [len(target) for target in targets] == [70 - n for n in VALID] and len(learn.predict(67)[0]) == 3
    Interpretation.from_learner(learn).show_results([0, 1])
    for column in ("target", "predicted"):
        assert [text.split("(")[1] for text in tables[0][column]] == [f"{70 - n})" for n in VALID[:2]]


def test_two_jagged_inputs_can_be_combined():
    class Difference(FromJagged):
        def forward(self, x, y):
            return super().forward(x - y)

    dblock = DataBlock((SeqBlock(), SeqBlock(), CategoryBlock), getters=[flat, ramp, parity], splitter=SPLIT)
    assert told(form_learner("jagged", dblock.dataloaders(LENGTHS, bs=8), Difference())) == VALID


def test_lens_come_beside_any_form_even_with_left_padding():
    class Both(Peak):
        def forward(self, values, offsets, lens):
            assert torch.equal(offsets.diff(), lens) and len(values) == lens.sum()
            return super().forward(lens[:, None].float())

    assert told(form_learner("flat", toy_dls(SeqBlock(PadBatch(side="left"))), Both())) == VALID


def test_an_empty_item_is_kept_or_named():
    for form in ("jagged", "flat"):
        learn = form_learner(form)
        assert told(learn, dl=learn.dls.test_dl([0, 3])) == [0, 3]
    learn = form_learner("packed")
    with pytest.raises(ValueError, match="cannot hold item 2.*empty"):
        learn.get_preds(dl=learn.dls.test_dl([3, 4, 0]))


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_packing_works_with_the_batch_off_the_cpu(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    lens = torch.tensor([2, 3], device="cpu" if device == "meta" else device)  # a meta tensor has no values
    packed = as_packed(Padded.create(torch.ones(2, 4, 3, device=device), lens))
    assert packed.data.device.type == device and packed.batch_sizes.tolist() == [2, 2, 1]


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: VarLenCallback(form="ragged"), "'jagged'"),
        (lambda: form_learner("kwargs", model=Peak()).validate(), "DictBlock"),
        (lambda: form_learner("flat", toy_dls(SeqBlock(dim=(0, 1)))).validate(), "one ragged axis"),
        (lambda: seq_learner(toy_dls(), "rnn", form="packed"), "your own module"),
    ],
)
def test_a_form_that_does_not_fit_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_jagged_input_is_what_torch_makes_and_passes_gradients(needs_grad):
    data, layer = torch.arange(12.0).view(2, 3, 2).requires_grad_(needs_grad), nn.Linear(2, 2)
    x = as_jagged(Padded.create(data, [2, 3], dim=0))
    theirs = torch.nested.as_nested_tensor([data[0, :2], data[1]], layout=torch.jagged)
    assert type(x) is type(theirs) and torch.equal(x.to_padded_tensor(-1), theirs.to_padded_tensor(-1))
    steps = layer(x)
    (steps.amax(1) + torch.segment_reduce(steps.values(), "mean", offsets=steps.offsets())).sum().backward()
    assert layer.bias.grad.tolist() == pytest.approx([4, 4])
    assert not needs_grad or data.grad.any(2).tolist() == [[True, True, False], [True] * 3]
