"""Bare Hugging Face models, against the same models called on each item alone."""

import copy
import math
from functools import partial

import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.interpret import Interpretation
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import Perplexity, accuracy
from fastai.optimizer import SGD
from torch import nn

from fastai_varlen.all import DictBlock, ModelLoss, SeqBlock, SeqTargetBlock, VarLenCallback, seq_learner
from tests import pretrained_toys as toys
from tests.pretrained_toys import KINDS, LENGTHS, N_TOKENS, alone, bert, gpt2, loaders, mean_loss, tokens
from tests.toys import Bigrams, quiet

VALID, TRAIN = LENGTHS[:6], LENGTHS[6:]
LLAMA = {"config": hf.LlamaConfig, "num_key_value_heads": 1}
SIBLINGS = {
    "positions that start at 2": (partial(bert, hf.RobertaForCausalLM, hf.RobertaConfig, is_decoder=True), toys.text),
    "rotary positions": (partial(bert, hf.LlamaForCausalLM, **LLAMA), toys.text),
    "masked language model": (partial(bert, hf.BertForMaskedLM), toys.text),
    "classes from the last token": (
        partial(gpt2, hf.GPT2ForSequenceClassification, pad_token_id=2, num_labels=3),
        toys.sentence,
    ),
    "a large vocabulary": (partial(bert, vocab_size=2**14), toys.sentence),
    "several labels": (bert, lambda n: {"input_ids": tokens(n), "labels": [1.0, 0.0, float(n % 2)]}),
    "regression": (partial(bert, num_labels=1), lambda n: {"input_ids": tokens(n), "labels": n / 10}),
    "not from transformers": (partial(Bigrams, N_TOKENS), toys.text),
    "ctc that can be masked": (
        partial(toys.wav2vec2, feat_extract_norm="layer", do_stable_layer_norm=True, ctc_loss_reduction="mean"),
        toys.speech,
    ),
}
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-5, check_dtype=False)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def as_reference(model):
    return copy.deepcopy(model).eval()


def after_one_step(model, items):
    model = as_reference(model)
    mean_loss(model, items).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return weights(model)


def learner(dls, model, **kwargs):
    return quiet(seq_learner(dls, model, opt_func=SGD, lr=0.1, **kwargs))


def logits_of(learn, **kwargs):
    return learn.get_preds(act=lambda x: x, **kwargs)[0]


def calls_of(model, name="input_ids"):
    """The shape of that input in each training call."""
    shapes, forward = [], model.forward

    def spy(**kwargs):
        shapes.extend([tuple(kwargs[name].shape)] * model.training)
        return forward(**kwargs)

    spy.__wrapped__ = forward
    model.forward = spy
    return shapes


@pytest.mark.parametrize(
    "kind, side, pack",
    [
        *((kind, "right", False) for kind in KINDS),
        *((kind, "left", None) for kind in KINDS | SIBLINGS),
        *((kind, "right", True) for kind in ("causal", "token classification")),
    ],
)
def test_outputs_losses_and_a_step_equal_those_of_each_item_alone(kind, side, pack):
    build, make = (KINDS | SIBLINGS)[kind]
    model, items = build(), list(map(make, VALID))
    reference, stepped = as_reference(model), after_one_step(model, list(map(make, TRAIN)))
    learn = learner(
        loaders(make, side),
        model,
        pack=pack,
        call_cost=3 if pack or kind.startswith("seq") or "large" in kind else None,
    )
    close(learn.validate()[0], mean_loss(reference, items).item())
    for found, loss, item in zip(logits_of(learn), learn.get_preds(with_loss=True)[2], items, strict=True):
        expected = alone(reference, item)
        close(found.as_subclass(torch.Tensor), expected.logits[0])
        close(loss, expected.loss.nan_to_num(0))
    learn.fit(1)
    close(weights(model), stepped)


@pytest.mark.parametrize("limit", [{"bs": 1}, {"bs": 4}, {"bs": 64, "budget": 40}])
def test_perplexity_and_accuracy_are_over_tokens_at_any_batch_size(limit):
    model, items = gpt2().eval(), list(map(toys.text, VALID))
    loss, perplexity, share = learner(loaders(toys.text, **limit), model, metrics=[Perplexity(), accuracy]).validate()
    right = torch.cat([alone(model, one).logits[0, :-1].argmax(-1) == torch.tensor(one["labels"][1:]) for one in items])
    close([loss, math.log(perplexity)], [mean_loss(model, items).item()] * 2)
    close(share, right.float().mean().item())


@pytest.mark.parametrize("pack", [False, True])
def test_accumulated_batches_give_the_step_of_one_batch(pack):
    model = gpt2()
    stepped = after_one_step(model, list(map(toys.text, TRAIN)))
    learner(loaders(toys.text, bs=2), model, cbs=GradientAccumulation(5), pack=pack).fit(1)
    close(weights(model), stepped)


def next_tokens(vocab):
    blocks = DictBlock(pad_keys={"input_ids": 0}, side="left"), SeqTargetBlock(vocab, regression=False)
    getters = {"get_x": lambda n: {"input_ids": tokens(n + 1)[:-1]}, "get_y": lambda n: tokens(n + 1)[1:]}
    return DataBlock(blocks, **getters, splitter=IndexSplitter(range(6))).dataloaders(LENGTHS, bs=4)


def test_perplexity_is_over_tokens_with_a_target_block_too():
    model = gpt2().eval()
    found = learner(next_tokens(range(N_TOKENS)), model, metrics=Perplexity()).validate()[1]
    close(math.log(found), mean_loss(model, [toys.text(n + 1) for n in VALID]).item())


def test_ids_are_not_renumbered_in_silence():
    with pytest.raises(ValueError, match=r"renumbered.*vocab=range\(0, 40\)"):
        learner(next_tokens(None), gpt2()).fit(1)


def sentences(get_y, block=CategoryBlock, x_block=None, get_x=lambda n: {"input_ids": tokens(n), "index": n}):
    blocks = x_block or DictBlock(pad_keys={"input_ids": 0}), block
    return DataBlock(blocks, get_x=get_x, get_y=get_y, splitter=IndexSplitter(range(6))).dataloaders(LENGTHS, bs=4)


@pytest.mark.parametrize("pack", [False, True])
def test_a_target_block_trains_through_the_logits(pack):
    model = gpt2()
    reference = as_reference(model)
    sum(alone(reference, toys.text(n + 1)).loss for n in TRAIN).div(6).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    dls = next_tokens(range(N_TOKENS))
    dls.train.bs = 6
    learner(dls, model, pack=pack).fit(1)
    close(weights(model), weights(reference))


def test_plain_tokens_and_a_plain_learner_need_no_wrapper():
    model, dls = bert().eval(), sentences(lambda n: n % 3, x_block=SeqBlock(), get_x=tokens)
    expected = mean_loss(model, list(map(toys.sentence, VALID))).item()
    close(learner(dls, model).validate()[0], expected)
    close(quiet(Learner(dls, model, cbs=VarLenCallback())).validate()[0], expected)
    close(quiet(Learner(loaders(toys.sentence), model, ModelLoss(), cbs=VarLenCallback())).validate()[0], expected)
    close(learner(loaders(toys.sentence), model, loss_func=CrossEntropyLossFlat()).validate()[0], expected)
    close(learner(loaders(toys.sentence), model, form="kwargs").validate()[0], expected)


def test_an_output_text_may_come_from_a_target_block():
    model = toys.t5().eval()
    dls = sentences(lambda n: toys.pair(n)["labels"], SeqTargetBlock(range(N_TOKENS), aligned=False))
    learn = learner(dls, model, metrics=accuracy)
    close(learn.validate()[0], mean_loss(model, list(map(toys.pair, VALID))).item())
    close(logits_of(learn)[1], alone(model, toys.pair(VALID[1])).logits[0])


@pytest.mark.parametrize(
    "build, make, n_calls",
    [(gpt2, toys.text, 1), (partial(bert, hf.BertForTokenClassification), toys.tagged, 1), (bert, toys.sentence, 3)],
)
def test_hardly_any_padding_is_computed(build, make, n_calls):
    shapes = calls_of(model := build())
    learner(loaders(make), model, call_cost=3 if n_calls > 1 else None).fit(1)
    assert sum(bs * width for bs, width in shapes) < 1.15 * sum(TRAIN) and (len(shapes) == 1) == (n_calls == 1)


def test_only_a_model_that_reads_its_padding_gets_one_item_at_a_time():
    for build, n_calls in (toys.wav2vec2, 6), (SIBLINGS["ctc that can be masked"][0], 1):
        shapes = calls_of(model := build(), "input_values")
        learner(loaders(toys.speech), model).fit(1)
        assert len(shapes) == n_calls


def test_a_callback_may_add_to_the_loss_from_the_logits():
    class OnlyTheLogits(Callback):
        def after_loss(self):
            self.learn.loss_grad = self.pred.square().sum() / 1000

    model = gpt2()
    reference = as_reference(model)
    sum(alone(reference, toys.text(n)).logits.square().sum() / 1000 for n in TRAIN).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    learner(loaders(toys.text), model, pack=True, cbs=OnlyTheLogits()).fit(1)
    close(weights(model), weights(reference))


@pytest.mark.parametrize("kind", KINDS)
def test_prediction_plots_and_export(kind):
    build, make = KINDS[kind]
    learn = learner(loaders(make), build(), pack=True)
    learn.fit(1)
    learn.show_results(max_n=2)
    Interpretation.from_learner(learn).plot_top_losses(2)
    item = {name: entry for name, entry in make(9).items() if name != "labels" or kind == "sequence to sequence"}
    expected = alone(learn.model.eval(), item).logits[0].softmax(-1)
    learn.export("model.pkl")
    for one in learn, load_learner("model.pkl"):
        close(one.predict(item)[2].as_subclass(torch.Tensor), expected)


def test_fine_tune_begins_with_the_head():
    model = bert()
    before, learn = weights(model.bert.encoder.layer[0].intermediate), learner(loaders(toys.sentence), model)
    head = model.classifier.weight.detach().clone()
    learn.freeze()
    learn.fit(1)
    close(model.bert.encoder.layer[0].intermediate.dense.weight.detach().flatten(), before[:256])
    assert not torch.equal(head, model.classifier.weight)


def test_labels_in_the_dict_train_a_wrapper_too():
    class OwnLoss(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            return self.model(**inputs).loss

    before = weights(model := bert())
    learner(loaders(toys.sentence), OwnLoss(model), form="kwargs", loss_func=lambda loss, labels: loss).fit(1)
    assert not torch.equal(before, weights(model))


def test_a_batch_without_any_labelled_token_changes_nothing():
    before = weights(model := gpt2())
    learner(loaders(lambda n: toys.text(n) | {"labels": [-100] * n}), model, pack=True).fit(1)
    close(weights(model), before)


@pytest.mark.parametrize(
    "build, make, message",
    [
        (bert, lambda n: {"input_ids": tokens(n)}, "no target"),
        (gpt2, lambda n: {"ids": tokens(n), "labels": tokens(n)}, "takes `input_ids`.*Rename"),
        (gpt2, lambda n: {"input_ids": tokens(n), "labels": tokens(n - (n == 9))}, "9 tokens and 8 labels in item 7"),
        (gpt2, lambda n: toys.text(n + 10), "32 positions, and item 6 has 40 tokens"),
        (bert, lambda n: toys.sentence(n * (n != 9)), "nothing of item 7, which has 0 steps"),
        (toys.wav2vec2, lambda n: toys.speech(n) | {"input_values": toys.wave(n)[: 7 + n]}, "which has 1. steps"),
        (partial(bert, hf.BertModel), toys.sentence, "no `logits`. Load it with a head"),
    ],
)
def test_what_cannot_train_is_refused(build, make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        learner(loaders(make), build()).fit(1)
