"""Hugging Face models under default settings, against the same models called on each item alone."""

import copy
import json
from functools import partial
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.learner import Learner, load_learner
from fastai.metrics import CorpusBLEUMetric, accuracy
from fastai.optimizer import SGD
from torch import nn

from fastai_varlen.all import TokenErrorRate, TokenizerBlock, generate, seq_learner
from fastai_varlen.training import huggingface
from tests import pretrained_toys as toys
from tests.pretrained_toys import LENGTHS, alone, bert, gpt2, loaders, tiny, tokens, words
from tests.toys import quiet
from tests.training.test_pretrained import after_one_step, close, learner, logits_of, weights

SIZES = [70, 9, 33, 12, 31, 5]  # and as many to train on


def ended(make):
    return lambda n: make(n) | {"input_ids": [*tokens(n - 1), 2]}


MAKE = {
    "SequenceClassification": ended(toys.sentence),
    "TokenClassification": ended(toys.tagged),
    "MaskedLM": toys.text,
    "CausalLM": toys.text,
    "Seq2SeqLM": toys.pair,
}
TRANSLATORS = [
    "bart",
    "blenderbot",
    "blenderbot-small",
    "led",
    "m2m_100",
    "marian",
    "mbart",
    "mt5",
    "mvp",
    "pegasus",
    "plbart",
    "t5",
    "umt5",
]
ARCHITECTURES = [
    *((family, "Seq2SeqLM") for family in [*TRANSLATORS, "bigbird_pegasus"]),
    *((family, "TokenClassification") for family in huggingface._MASKING if family not in (*TRANSLATORS, "whisper")),
    *(
        (family, "TokenClassification")
        for family in ["big_bird", "convbert", "fnet", "mobilebert", "nystromformer", "gpt2"]
    ),
    *((family, "CausalLM") for family in [*huggingface._ROW_DECODERS, "bloom", "opt", "mamba", "phi3", "bart"]),
    *(
        (family, "SequenceClassification")
        for family in ["bert", "roberta", "modernbert", "llama", "xlnet", "bart", "t5"]
    ),
    ("roberta", "MaskedLM"),
]


def assert_as_alone(model, make, shifts=False, sizes=SIZES):
    items, config = list(map(make, sizes)), model.config.to_dict()
    with torch.no_grad():
        expected = [alone(copy.deepcopy(model), item) for item in items]
    counts = [(torch.tensor(item["labels"]).flatten()[shifts:] != -100).sum() for item in items]
    learn = learner(loaders(make, lengths=sizes * 2, n_valid=len(sizes)), model)
    for found, one in zip(logits_of(learn), expected, strict=True):
        close(found.as_subclass(torch.Tensor), one.logits[0, -len(found) :])
    close(learn.validate()[0], (sum(one.loss * n for one, n in zip(expected, counts)) / sum(counts)).item())
    assert model.config.to_dict() | {"problem_type": None} == config | {"problem_type": None}
    return learn


@pytest.mark.parametrize("family, head", ARCHITECTURES)
def test_logits_and_losses_are_those_of_each_item_alone(family, head):
    is_limited = family in (*huggingface._ROW_ENCODERS, *huggingface._ROW_DECODERS, "blenderbot", "blenderbot-small")
    model = tiny(family, head, **{"max_position_embeddings": 73} if is_limited else {})  # a shared row is longer
    layers, settings = [type(one) for one in model.modules()], getattr(model.base_model, "attention_type", None)
    assert_as_alone(model, MAKE[head], shifts=head == "CausalLM" and family != "bart")
    assert layers == [type(one) for one in model.modules()]
    assert settings == getattr(model.base_model, "attention_type", None)


def test_a_rope_that_scales_with_the_width_does_not_see_the_batch():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0} | factors
    assert_as_alone(tiny("llama", "CausalLM", rope_parameters=rope, max_position_embeddings=128), toys.text, True)


def test_a_decoder_without_a_pad_id_classifies():
    model = gpt2(hf.GPT2ForSequenceClassification, num_labels=3).eval()
    assert_as_alone(model, toys.sentence, sizes=[9, 9, 5, 20]).fit(1)
    assert model.config.pad_token_id is None


def test_documents_that_the_user_packed_stay_apart():
    def two(n):
        return {"input_ids": tokens(n) + tokens(4), "position_ids": [*range(n), *range(4)]} | {
            "labels": [*tokens(n), -100, *tokens(4)[1:]]
        }

    model = tiny("llama", "CausalLM")
    found = logits_of(learner(loaders(two), model))
    for n, logits in zip(LENGTHS, found):
        close(logits[n:].as_subclass(torch.Tensor), alone(model, toys.text(4)).logits[0])


def test_a_test_split_may_mark_its_labels_as_missing():
    learn = learner(loaders(toys.sentence), bert().eval(), metrics=accuracy)
    dl = learn.dls.test_dl([{"input_ids": tokens(n), "label": -1} for n in LENGTHS[:6]])
    close(logits_of(learn, dl=dl), logits_of(learn))


VIRTUAL = {"num_virtual_tokens": 3}
ADAPTERS = {
    "lora with no task": (gpt2, toys.text, partial(peft.LoraConfig, fan_in_fan_out=True, init_lora_weights=False)),
    "lora for classes": (bert, toys.sentence, partial(peft.LoraConfig, task_type="SEQ_CLS")),
    "ia3": (toys.t5, toys.pair, partial(peft.IA3Config, task_type="SEQ_2_SEQ_LM")),
    "prefix": (gpt2, toys.text, partial(peft.PrefixTuningConfig, task_type="CAUSAL_LM", **VIRTUAL)),
    "prompt": (gpt2, toys.text, partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", **VIRTUAL)),
    "prompt for text": (toys.t5, toys.pair, partial(peft.PromptTuningConfig, task_type="SEQ_2_SEQ_LM", **VIRTUAL)),
    "prompt for classes": (
        partial(gpt2, hf.GPT2ForSequenceClassification, pad_token_id=0, num_labels=3),
        toys.sentence,
        partial(peft.PromptEncoderConfig, task_type="SEQ_CLS", **VIRTUAL),
    ),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_trains_with_the_models_own_loss(kind):
    build, make, config = ADAPTERS[kind]
    model = peft.get_peft_model(build(), config()).eval()
    learn = assert_as_alone(model, make, shifts=make is toys.text and kind != "prompt", sizes=[5, 19, 8, 23])
    before = {name: one.clone() for name, one in model.named_parameters()}
    learn.fine_tune(1, 0.1)
    changed = {name for name, one in model.named_parameters() if not torch.equal(one, before[name])}
    assert changed and all(any(mark in name for mark in ("lora", "ia3", "prompt", "to_save")) for name in changed)


def test_a_module_of_ones_own_around_an_encoder():
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = tiny("convbert", "MaskedLM").base_model, nn.Linear(16, 2)

        def forward(self, input_ids, attention_mask):
            return self.head(self.body(input_ids, attention_mask).last_hidden_state[:, 0])

    model = Mine().eval()
    learn = quiet(seq_learner(texts(CategoryBlock, "label"), model))
    close(logits_of(learn)[1], model(*map(encoded(TABLE.text[1]).get, ("input_ids", "attention_mask")))[0])


TABLE = pd.DataFrame(
    {
        "text": words(n),
        "other": words(n % 5 + 1),
        "label": ["pos", "neg"][n % 2],
        "tags": ["ab", "b"][n % 2],
        "score": n / 9,
    }
    for n in LENGTHS
)


def encoded(*parts, **settings):
    return toys.tokenizer()(*parts, return_tensors="pt", **settings)


def texts(y_block, y_col, x_cols="text", x_block=None, **kwargs):
    blocks = [x_block or TokenizerBlock(toys.tokenizer()), *[y_block] * bool(y_col)]
    get_y = {"get_y": (lambda row: list(row.tags)) if y_col == "tags" else ColReader(y_col)} if y_col else {}
    dblock = DataBlock(blocks, get_x=ColReader(x_cols), splitter=IndexSplitter(range(6)), **get_y)
    return dblock.dataloaders(TABLE, **{"bs": 4, "seed": 0} | kwargs)


@pytest.mark.parametrize("columns, item", [("text", words(7)), (["text", "other"], (words(7), words(3)))])
def test_strings_and_pairs_are_classified_also_from_an_export(columns, item):
    model = bert(num_labels=2)
    learn = quiet(Learner(texts(CategoryBlock, "label", columns), model, metrics=accuracy))
    learn.fit(1)
    learn.show_results(max_n=2)
    learn.export("model.pkl")
    assert words(30).encode() not in Path("model.pkl").read_bytes()
    expected = model.eval()(**encoded(*[item] if columns == "text" else item)).logits[0].softmax(0)
    for one in learn, load_learner("model.pkl"):
        label, _, found = one.predict(item)
        close(found.as_subclass(torch.Tensor), expected)
        assert label == ["neg", "pos"][expected.argmax()]


def test_texts_are_tokenized_once_in_batches_and_shown_as_texts(monkeypatch):
    block, sizes, call = TokenizerBlock(toys.tokenizer(model_max_length=16)), [], hf.BertTokenizer.__call__
    monkeypatch.setattr(
        hf.BertTokenizer, "__call__", lambda self, **kw: sizes.append(len(kw["text"])) or call(self, **kw)
    )
    dls = texts(CategoryBlock, "label", x_block=block)
    sizes_at_first = list(sizes)
    quiet(seq_learner(dls, bert(num_labels=2, max_position_embeddings=16))).fit(2)
    assert sizes == sizes_at_first and sizes.count(6) == 2 and sum(sizes) < 18
    assert dls.valid.lens.tolist() == [min(n + 2, 16) for n in LENGTHS[:6]]
    assert dls.valid.show_batch(show=False)[2][0] == (words(5), "neg")


def test_a_missing_text_is_named():
    with pytest.raises(TypeError, match="item 3"):
        DataBlock(TokenizerBlock(toys.tokenizer()), splitter=IndexSplitter([1])).dataloaders(["w1", "w2", "w3", None])


@pytest.mark.parametrize(
    "block, column, n_out, problem",
    [
        (CategoryBlock, "label", 2, "single_label_classification"),
        (MultiCategoryBlock, "tags", 2, "multi_label_classification"),
        (RegressionBlock, "score", 1, "regression"),
    ],
)
def test_a_saved_model_and_a_pipeline_agree_with_the_learner(block, column, n_out, problem):
    learn = quiet(seq_learner(texts(block, column), model := bert(num_labels=n_out)))
    learn.fit(1)
    model.save_pretrained("saved")
    assert json.loads(Path("saved/config.json").read_text())["problem_type"] == problem
    scores = hf.pipeline("text-classification", "saved", tokenizer=toys.tokenizer(), top_k=None)(words(8))[0]
    names = ["LABEL_0"] if n_out == 1 else learn.dls.vocab
    expected = dict(zip(names, learn.predict(words(8))[2].tolist()))
    assert {one["label"]: one["score"] for one in scores} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("names", [{"label2id": {"pos": 0, "neg": 1}}, {"id2label": {0: "POS", 1: "NEG"}}])
def test_a_head_that_does_not_fit_the_labels_is_refused_at_once(names):
    (model := bert(num_labels=2).eval()).config.update(names)
    with pytest.raises(ValueError, match=r"vocab=\['pos', 'neg'\], sort=False"):
        seq_learner(texts(CategoryBlock, "label"), model)
    with pytest.raises(ValueError, match="num_labels=2"):
        seq_learner(texts(CategoryBlock, "label"), bert(num_labels=5))
    with pytest.raises(ValueError, match="num_labels=1"):
        seq_learner(texts(RegressionBlock, "score"), bert())
    learn = quiet(seq_learner(texts(CategoryBlock(["pos", "neg"], sort=False), "label"), model))
    assert learn.predict("w1")[0] == ["pos", "neg"][model(**encoded("w1")).logits.argmax()]


def test_a_causal_model_learns_from_texts_alone_and_continues_them():
    model = gpt2()
    items = [dict.fromkeys(("input_ids", "labels"), toys.tokenizer().encode(text)) for text in TABLE.text]
    stepped, block = after_one_step(model, items[6:]), TokenizerBlock(toys.tokenizer(model_input_names=["input_ids"]))
    learn = learner(texts(None, None, x_block=block, bs=6), model)
    learn.fit(1)
    close(weights(model), stepped)
    options = {"max_new_tokens": 3, "pad_token_id": 0, "repetition_penalty": 2.0}
    ids = [torch.tensor([item["input_ids"]]) for item in items[:4]]
    written = [model.generate(one, attention_mask=one > 0, **options)[0, one.shape[1] :] for one in ids]
    assert generate(learn, TABLE[:4], **options) == toys.tokenizer().batch_decode(written, skip_special_tokens=True)
    with pytest.raises(IndexError, match="32 positions, and item 1"):
        generate(learn, ["w1", "w1 " * 40], **options)
    with pytest.raises(ValueError, match="Join each prompt"):
        seq_learner(texts(block, "other"), model)


def test_a_translator_learns_from_two_texts_and_writes_in_the_callers_order():
    block, model = TokenizerBlock(tokenizer := toys.tokenizer()), tiny("bart", "Seq2SeqLM", dropout=0.0)
    items = [{"input_ids": tokenizer.encode(a), "labels": tokenizer.encode(b)} for a, b in zip(TABLE.text, TABLE.other)]
    stepped = after_one_step(model, items[6:])
    learn = quiet(Learner(texts(block, "other", x_block=block, bs=6), model, opt_func=SGD, metrics=TokenErrorRate()))
    learn.fit(1, 0.1)
    close(weights(model), stepped)
    assert learn.dls.valid.show_batch(show=False)[2][0] == (TABLE.text[0], TABLE.other[0])
    learn.show_results(max_n=2)
    model.generation_config.update(suppress_tokens=list(range(5)), forced_eos_token_id=None)
    learn.export("model.pkl")
    written = [model.generate(torch.tensor([item["input_ids"]]), max_new_tokens=3)[0] for item in items]
    expected = tokenizer.batch_decode(written, skip_special_tokens=True)
    assert len(set(expected)) > 2
    for one in learn, load_learner("model.pkl"):
        assert generate(one, list(TABLE.text), max_new_tokens=3) == expected
    with pytest.raises(ValueError, match="generate"):
        learn.predict("w1")


@pytest.mark.parametrize("bs", [1, 6])
def test_a_translator_that_is_always_right_has_perfect_scores(bs):
    model = tiny("t5", "Seq2SeqLM", eos_token_id=None)
    written = {n: model.generate(torch.tensor([tokens(n)]), max_new_tokens=4 + n % 5)[0, 1:] for n in LENGTHS[:6]}
    dls = loaders(lambda n: {"input_ids": tokens(n), "labels": written.get(n, [1])}, lengths=LENGTHS[:6] * 2, bs=bs)
    learn = learner(dls, model, metrics=[TokenErrorRate(), CorpusBLEUMetric(), accuracy])
    assert list(learn.validate())[1:] == pytest.approx([0, 1, 1])
