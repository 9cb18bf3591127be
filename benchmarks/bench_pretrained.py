"""Fine-tuning pretrained models on real sentences, beside padded batches and transformers' `Trainer`."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import fastai.callback.progress  # noqa: F401
import transformers
from fastai.data.core import DataLoaders
from torch import nn

from benchmarks.data import ud_english
from benchmarks.harness import Table, alternate
from fastai_varlen.all import BucketDL, PadDict, seq_learner
from fastai_varlen.packed.run import default_call_cost

LR = 1e-6
Items = list[dict[str, list[int]]]
Sentences = list[tuple[list[str], list[str]]]


def epoch_of_learner(model: nn.Module, items: Items, bs: int, plan: dict[str, int], **options: Any) -> None:
    pad = PadDict(pad_keys={name: -100 if name == "labels" else 0 for name in items[0]})
    train = BucketDL(items, bs, shuffle=True, seed=0, before_batch=pad, **plan)
    learn = seq_learner(DataLoaders(train, BucketDL(items[:1], before_batch=pad)), model, lr=LR, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)


def epoch_of_trainer(model: nn.Module, items: Items, bs: int, tokenizer: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=bs,
            num_train_epochs=1,
            learning_rate=LR,
            max_grad_norm=0,
            use_cpu=True,
            train_sampling_strategy="group_by_length",
            **quiet,
        )
        trainer = transformers.Trainer(model, args, transformers.DataCollatorForTokenClassification(tokenizer), items)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def compare(name: str, model: nn.Module, items: Items, bs: int, tokenizer: Any, skip: str = "none") -> dict[str, str]:
    epoch = partial(epoch_of_learner, model, items, bs)
    contenders: dict[str, Callable[[], None]] = {
        "Ours": partial(epoch, {}),
        "Ours, in groups": partial(epoch, {}, call_cost=default_call_cost(model)),
        "Random, padded": partial(epoch, {"mix": 1}, pack=False),
        "Sorted, padded": partial(epoch, {"mix": 0}, pack=False),
        "`Trainer`, grouped by length": partial(epoch_of_trainer, model, items, bs, tokenizer),
    }
    epoch_of_learner(model, items[:4], 4, {})  # the first calls are slow
    epoch_of_trainer(model, items[:4], 4, tokenizer)
    seconds = alternate({key: one for key, one in contenders.items() if skip not in key}, 1, warm_up=False)
    ratios = {key: f"{seconds[key] / seconds['Ours']:.2f}×" if key in seconds else "" for key in list(contenders)[1:]}
    return {"Model": name, "Ours, seconds": f"{seconds['Ours']:.1f}"} | ratios


def tagging(sentences: Sentences, name: str = "sentence-transformers/all-MiniLM-L6-v2") -> dict[str, str]:
    tokenizer, tags = transformers.AutoTokenizer.from_pretrained(name), sorted({t for _, ts in sentences for t in ts})
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))
    items = []
    for words, their_tags in sentences:
        tokens = tokenizer(words, is_split_into_words=True)
        labels = [-100 if word is None else tags.index(their_tags[word]) for word in tokens.word_ids()]
        items.append({**tokens, "labels": labels})
    return compare("all-MiniLM-L6-v2, as a tagger", model, items, 32, tokenizer)


def language_model(sentences: Sentences, name: str = "distilbert/distilgpt2") -> dict[str, str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    items = [dict.fromkeys(("input_ids", "labels"), tokenizer.encode(" ".join(words))) for words, _ in sentences]
    return compare(
        "distilgpt2", transformers.AutoModelForCausalLM.from_pretrained(name), items, 16, tokenizer, "padded"
    )


def run() -> list[Table]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sentences = random.Random(0).sample(ud_english(), 256)
    method = (
        "One epoch on random sentences of UD English, on one thread: 256 at `bs=32` for the tagger, and 32 at `bs=16` "
        "for the language model. Each ratio is a time over ours with default settings, which puts the sentences of a "
        "random batch in shared rows. Models that cannot share rows run in groups, which `call_cost=` asks for here. "
        "Padded is `pack=False`, with `mix=1` or `mix=0`. `Trainer` uses its fused AdamW, unclipped, and fastai its "
        "own Adam. On so few items `Trainer` sorts pools of one or two batches; on many it nears the sorted time."
    )
    return [Table("Fine-tuning Hugging Face models", method, [tagging(sentences), language_model(sentences[:32])])]
