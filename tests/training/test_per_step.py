"""Per-step targets, from the block through the loss and the metrics to predictions and plots."""

import fastai.callback.all  # noqa: F401
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, FocalLossFlat, L1LossFlat, LabelSmoothingCrossEntropy
from fastai.metrics import F1Score, F1ScoreMulti, accuracy, accuracy_multi, mae, rmse
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from sklearn.metrics import f1_score
from torch import nn

from fastai_varlen.all import (
    IGNORE_INDEX,
    BucketDL,
    CTCLoss,
    MaskedCrossEntropy,
    MaskedLoss,
    MaskedMSE,
    PadBatch,
    Ragged,
    RepeatPad,
    SeqBlock,
    SeqDataLoaders,
    SeqTargetBlock,
    TensorSteps,
    TokenErrorRate,
    masked_accuracy,
    seq_learner,
)
from fastai_varlen.nn.losses import edit_distance
from tests.toys import LENGTHS, VALID, Tagger, itself, quiet

XS = [np.random.default_rng(n).normal(size=(2, n)).astype("float32") for n in LENGTHS]
TAGS = [np.where(x[0] > 0, "up", "down").tolist() for x in XS]
TARGETS = {
    "labels": TAGS,
    "value": [x.sum(0) for x in XS],
    "values": [x.T * 2 for x in XS],
    "multi-hot": [(x.T > 0).astype(int) for x in XS],
}
SPLITS = (range(40), range(40, 60))
SMALL = {"channels": (8, 8)}
SIZINGS = [{"bs": 7}, {"budget": 130}, {"bs": 64, "pad": PadBatch(99, side="left", multiple_of=16)}]


def loaders(ys=TAGS, xs=XS, **kwargs):
    return SeqDataLoaders.from_arrays(xs, ys, **{"splits": SPLITS, "seed": 0, **kwargs})


def learner(dls, model=None, **kwargs):
    set_seed(0)
    return quiet(seq_learner(dls, model, **({"config": SMALL} if model is None else {}) | kwargs))


@pytest.mark.parametrize("model", ["cnn", "rnn", "transformer"])
def test_predictions_are_unpadded_and_in_order(model):
    xs = [np.random.rand(2, n) for n in (4, 4, 2, 5, 3)]
    ys = [np.arange(x.shape[1]) % 3 for x in xs]
    learn = learner(loaders(ys, xs, splits=([0, 1], [2, 3, 4]), bs=2), model)
    for kwargs in ({}, {"dl": learn.dls.test_dl(xs[2:])}):
        preds = learn.get_preds(**kwargs)[0]
        assert [pred.shape for pred in preds] == [(2, 3), (5, 3), (3, 3)]
    assert [y.tolist() for y in learn.get_preds()[1]] == [y.tolist() for y in ys[2:]]
    for x, pred in zip(xs[2:], preds):
        labels, ids, probs = learn.predict(x)
        torch.testing.assert_close(probs, pred)
        assert labels == ids.tolist() == pred.argmax(1).tolist()


@pytest.mark.parametrize("bs", [1, 2])
def test_a_loss_is_a_mean_of_items_and_a_metric_a_mean_of_steps(bs):
    model = Tagger(1)
    nn.init.zeros_(model.layer.weight), nn.init.zeros_(model.layer.bias)
    xs = [np.ones((2, n)) for n in (3, 1, 9)]
    dls = loaders(
        [np.zeros(3), np.ones(1), np.zeros(9)], xs, splits=([0], [1, 2]), bs=bs, y_block=SeqTargetBlock(regression=True)
    )
    learn = learner(dls, model, metrics=mae)
    assert list(learn.validate()) == pytest.approx([0.5, 0.1])
    assert learn.get_preds(with_loss=True)[2].tolist() == [1, 0]


def by_hand(learn, loss):
    preds, targs = learn.get_preds(act=itself)
    mean = np.mean([loss(pred, targ).item() for pred, targ in zip(preds, targs)])
    return mean, torch.cat(list(preds)), torch.cat(list(targs))


@pytest.mark.parametrize("sizing", SIZINGS, ids=str)
def test_tagging_scores_are_the_same_at_any_batch_size(sizing):
    loss, preds, targs = by_hand(learner(loaders(bs=1)), F.cross_entropy)
    right = (preds.argmax(1) == targs).float().mean().item()
    learn = learner(loaders(**sizing), metrics=[accuracy, F1Score()])
    assert list(learn.validate()) == pytest.approx([loss, right, f1_score(targs, preds.argmax(1))], abs=1e-5)
    learn.metrics = [masked_accuracy, accuracy]
    assert list(learn.validate()[1:]) == pytest.approx([right, right])


@pytest.mark.parametrize(
    "targets, loss, metrics",
    [
        ("value", None, [mae, rmse]),
        ("values", L1LossFlat(), [mae, rmse]),
        ("values", nn.HuberLoss(), []),
        ("multi-hot", None, [accuracy_multi, F1ScoreMulti()]),
        ("labels", CrossEntropyLossFlat(weight=torch.tensor([1.0, 3])), []),
        ("labels", FocalLossFlat(), []),
        ("labels", LabelSmoothingCrossEntropy(), []),
    ],
)
def test_stock_losses_and_metrics_count_no_padding(targets, loss, metrics):
    alone, batched = (
        learner(loaders(TARGETS[targets], **one), loss_func=loss, metrics=metrics).validate()
        for one in ({"bs": 1}, {"budget": 300, "pad": PadBatch(99, side="left", multiple_of=16)})
    )
    assert list(batched) == pytest.approx(alone, abs=1e-5)


def test_steps_without_a_label_are_skipped():
    pred = torch.tensor([[[1.0, 5], [torch.nan, torch.nan]], [[0, 0], [0, 0]]], requires_grad=True)
    losses = MaskedMSE(reduction="none")(pred, torch.tensor([[[3, torch.nan], [torch.nan] * 2], [[torch.nan] * 2] * 2]))
    losses.sum().backward()
    assert losses.tolist() == [4, 0] and pred.grad.flatten().tolist() == [-4] + [0] * 7
    for gap in (None, np.nan, IGNORE_INDEX):
        dls = loaders([[gap, *tags[1:]] for tags in TAGS])
        assert list(dls.vocab) == ["down", "up"] and (dls.one_batch()[1][:, 0] == IGNORE_INDEX).all()
    own = MaskedLoss(nn.CrossEntropyLoss(ignore_index=0))(torch.zeros(1, 2, 2), torch.tensor([[0, 1]]))
    assert own.item() == pytest.approx(np.log(2))


@pytest.mark.parametrize("bs", [3, 7])
def test_accumulated_gradients_equal_those_of_one_batch(bs):
    def weights(dls, cbs):
        learn = learner(dls, config=SMALL | {"dropout": 0}, opt_func=SGD, cbs=cbs)
        learn.fit(1, 0.5)
        return list(learn.model.parameters())

    steps = weights(loaders(bs=bs, drop_last=False), GradientAccumulation(39))
    torch.testing.assert_close(steps, weights(loaders(bs=40), None))


@pytest.mark.parametrize("targets", ["labels", "values", "multi-hot"])
def test_everything_a_user_does(targets):
    dblock = DataBlock(
        (SeqBlock(cache=True), SeqTargetBlock()),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=IndexSplitter(range(40, 60)),
    )
    learn = learner(dblock.dataloaders(list(zip(XS, TARGETS[targets])), bs=8))
    before = learn.validate()[0]
    learn.fit_one_cycle(2, 5e-2)
    assert learn.validate()[0] < 0.8 * before
    preds, targs, decoded = learn.get_preds(with_decoded=True)
    assert [len(one) for one in preds] == [len(one) for one in targs] == [len(one) for one in decoded] == VALID
    assert np.shape(learn.predict(XS[0])[0]) == np.shape(TARGETS[targets][0])
    assert [len(one) for one in learn.tta(n=1)[0]] == VALID
    learn.dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    interp = Interpretation.from_learner(learn)
    interp.plot_top_losses(3)
    losses, idxs = interp.top_losses(3)
    for ax, loss, idx in zip(plt.gcf().axes, losses, idxs):
        assert f"loss: {loss:.3g}" in ax.get_title()
        assert ax.lines[0].get_ydata().tolist() == XS[40 + idx][0].tolist()
        strips, lines = [len(strip.patches) for strip in ax.child_axes], [len(one.get_ydata()) for one in ax.lines[2:]]
        drawn = strips if targets == "labels" else lines
        assert len(drawn) >= 2 and set(drawn) == {VALID[idx]}


def test_the_confusion_matrix_counts_each_real_step_once():
    matrix = ClassificationInterpretation.from_learner(learner(loaders(bs=8))).confusion_matrix()
    steps = sum(TAGS[40:], [])
    assert matrix.sum(1).tolist() == [steps.count("down"), steps.count("up")]


class ChannelsFirst(Tagger):
    def forward(self, x):
        return super().forward(x).mT


def test_outputs_may_have_their_classes_before_time():
    set_seed(1)
    first, last = ChannelsFirst(2), Tagger(2)
    last.load_state_dict(first.state_dict())
    ours = learner(loaders(bs=8), first, loss_func=CrossEntropyLossFlat(axis=1), metrics=accuracy)
    usual = learner(loaders(bs=8), last, metrics=accuracy)
    assert list(ours.validate()) == pytest.approx(usual.validate())
    assert ours.predict(XS[0])[0] == usual.predict(XS[0])[0]
    for pack in (None, False):  # the default loss finds the time axis by itself
        found = learner(loaders(bs=8), first, metrics=accuracy, pack=pack)
        assert list(found.validate()) == pytest.approx(usual.validate())
        assert found.predict(XS[0][:, :2])[0] == usual.predict(XS[0][:, :2])[0]  # as many steps as classes


@pytest.mark.parametrize("pad", [PadBatch(max_len=9), RepeatPad(), PadBatch(side="left")], ids=str)
def test_labels_stay_with_their_steps(pad):
    for x, y in loaders(pad=pad, bs=8).train:
        assert torch.equal((x[:, 0] > 0)[y >= 0].long(), y[y >= 0])


@pytest.mark.parametrize(
    "ys, loss, n_out",
    [
        ([np.arange(n) % 3 for n in LENGTHS], MaskedCrossEntropy, 3),
        ([torch.arange(n) % 2 == 0 for n in LENGTHS], MaskedCrossEntropy, 2),
        ([pd.Series(tags, dtype="category") for tags in TAGS], MaskedCrossEntropy, 2),
        ([np.tile(x, (2, 1)) for x in XS], MaskedMSE, 4),
        (Ragged.from_list(TARGETS["value"]), MaskedMSE, 1),
        (TARGETS["multi-hot"], MaskedLoss, 2),
    ],
    ids=["integers", "booleans", "series", "time last", "ragged", "multi-hot"],
)
def test_from_arrays_recognises_targets_for_each_step(ys, loss, n_out):
    learn = learner(loaders(ys))
    assert type(learn.loss_func) is loss
    assert [pred.shape for pred in learn.get_preds()[0]] == [(n, n_out) for n in VALID]


def test_label_sets_are_not_taken_for_steps():
    assert list(loaders([["a", "b"][: n % 3] for n in LENGTHS]).one_batch()[1].shape) == [40, 2]


def test_a_given_vocabulary_keeps_its_order():
    dls = loaders(y_block=SeqTargetBlock(["up", "level", "down"]))
    assert dls.valid_ds[0][1].tolist() == [0 if tag == "up" else 2 for tag in TAGS[40]]
    assert learner(dls).predict(XS[0])[2].shape == (LENGTHS[0], 3)


def test_a_plain_dataset_with_tensor_steps():
    items = [(torch.from_numpy(x), TensorSteps(torch.from_numpy(x[0] > 0).long())) for x in XS]
    learn = learner(DataLoaders(BucketDL(items[:40], 8, shuffle=True), BucketDL(items[40:], 8)), metrics=accuracy)
    assert list(learn.validate()) == pytest.approx(learner(loaders(), metrics=accuracy).validate())


def swapped(ys, idx, y):
    return [*ys[:idx], y, *ys[idx + 1 :]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: loaders(swapped(TAGS, 7, TAGS[7][1:])), "Item 7 has .* steps"),
        (lambda: loaders([np.ones(n + 1) for n in LENGTHS]), "Item 0 has .*aligned=False"),
        (lambda: loaders(swapped(TAGS, 7, TAGS[7][1:]), y_block=SeqTargetBlock).one_batch(), "item 7 has"),
        (
            lambda: loaders(swapped(TAGS, 7, ["?"] * LENGTHS[7]), y_block=SeqTargetBlock(["up", "down"])),
            "'.' of item 7",
        ),
        (lambda: loaders(swapped(TARGETS["value"], 7, np.full(LENGTHS[7], np.inf))), "item 7 has an infinite"),
        (lambda: loaders(LENGTHS, y_block=SeqTargetBlock()), "item 0 has shape .*CategoryBlock"),
        (lambda: loaders(TARGETS["value"], y_block=SeqTargetBlock(aligned=False)), "transcript holds labels"),
        (lambda: learner(loaders(), config={"stride": 2}).validate(), "without striding"),
        (lambda: learner(loaders(), cbs=MixUp()).fit(1), "per-step targets do not allow"),
        (lambda: learner(DataBlock((SeqBlock, SeqBlock)).dataloaders(XS, bs=8)), "`SeqTargetBlock`"),
    ],
)
def test_bad_targets_name_the_item_and_the_way_out(call, message):
    with pytest.raises((ValueError, KeyError), match=message):
        call()


WORDS = ["".join(np.random.default_rng(n).choice(list("abc"), n % 5 + 1)) for n in range(60)]


def spoken(word):
    """A channel for each letter, which is on for four steps and then off for two."""
    return np.concatenate([np.outer([letter == one for one in "abc"], [1.0] * 4 + [0] * 2) for letter in word], axis=1)


def transcripts(words=WORDS, **kwargs):
    return loaders(words, [spoken(word) for word in WORDS], y_block=SeqTargetBlock(aligned=False), **kwargs)


@pytest.mark.parametrize("sizing", SIZINGS, ids=str)
def test_ctc_is_torchs_loss_of_each_item_alone(sizing):
    def ctc(pred, targ):
        return F.ctc_loss(pred.log_softmax(1), targ, [len(pred)], [len(targ)], blank=3)

    alone = learner(transcripts(bs=1), config=SMALL | {"stride": 2})
    edits = sum(edit_distance(alone.predict(spoken(word))[0], word) for word in WORDS[40:])
    learn = learner(transcripts(**sizing), config=SMALL | {"stride": 2}, metrics=TokenErrorRate())
    assert list(learn.validate()) == pytest.approx([by_hand(alone, ctc)[0], edits / len("".join(WORDS[40:]))], abs=1e-5)


def test_ctc_learns_to_transcribe():
    learn = learner(transcripts(bs=8), config={"channels": (16, 16), "stride": 2})
    learn.fit_one_cycle(12, 5e-2)
    _, targs, decoded = learn.get_preds(with_decoded=True)
    assert [one.tolist() for one in decoded] == [one.tolist() for one in targs]
    learn.show_results(max_n=2, shuffle=False)
    Interpretation.from_learner(learn).plot_top_losses(2)
    target, predicted, _ = (line.split(": ")[1] for line in plt.gcf().axes[0].get_title().splitlines())
    assert target == predicted and target in WORDS[40:]


def test_an_empty_transcript_is_a_target_like_any_other():
    alone, batched = (learner(transcripts(swapped(WORDS, 45, ""), bs=bs)).get_preds(with_loss=True) for bs in (1, 8))
    assert len(alone[1][5]) == 0 and alone[2][5] > 0
    torch.testing.assert_close(alone[2], batched[2])


def test_ctc_names_an_item_that_is_too_short_for_its_target():
    words = swapped(WORDS, 45, "aaaa")
    with pytest.raises(ValueError, match="item 45 needs 7 steps, and the model gives 6"):
        learner(transcripts(words, bs=8)).validate()
    learn = learner(transcripts(words, bs=8), loss_func=CTCLoss(zero_infinity=True))
    assert (learn.get_preds(with_loss=True)[2] == 0).nonzero().tolist() == [[5]]


def test_a_strided_model_needs_out_lens_for_ctc_only_when_it_is_padded():
    model = nn.Conv1d(3, 4, 1, stride=2)
    alone, packed = (quiet(Learner(transcripts(bs=bs), model)) for bs in (1, 8))
    expected = [
        F.ctc_loss(model(x).T.log_softmax(1), y, [x.shape[1] // 2], [len(y)], 3).item() for x, y in plain_items()
    ]
    assert packed.validate()[0] == pytest.approx(np.mean(expected), abs=1e-5)
    assert alone.validate()[0] == pytest.approx(np.mean(expected), abs=1e-5)
    with pytest.raises(ValueError, match="Use our `CTCLoss`"):
        Learner(transcripts(), model, loss_func=nn.CTCLoss())
    with pytest.raises(ValueError, match="out_lens"):
        learner(transcripts(), model, pack=False).validate()


def plain_items():
    return [(torch.tensor(spoken(word)).float(), torch.tensor(list(map("abc".index, word)))) for word in WORDS[40:]]


def test_edit_distance_equals_the_textbook_table():
    rng = np.random.default_rng(0)
    for _ in range(50):
        a, b = (rng.integers(0, 3, rng.integers(0, 7)).tolist() for _ in range(2))
        table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
        for i, j in np.ndindex(len(a), len(b)):
            table[i + 1, j + 1] = min(table[i, j] + (a[i] != b[j]), table[i, j + 1] + 1, table[i + 1, j] + 1)
        assert edit_distance(a, b) == table[-1, -1]
