"""Fine-tuning pretrained models on real sentences: padded, grouped by length, and packed."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

import fastai.callback.progress  # noqa: F401
import torch
import transformers
from fastai.data.core import DataLoaders
from fastai.optimizer import Adam
from fastai.torch_core import trainable_params
from torch import nn

from benchmarks.data import ud_english
from benchmarks.harness import Table, alternate
from fastai_varlen.all import BucketDL, PadDict, collate, seq_learner

ROUNDS, LR = 2, 1e-6
Items = list[dict[str, list[int]]]


def epoch_of_learner(model: nn.Module, items: Items, bs: int, pack: bool = False, **plan: float) -> Callable[[], None]:
    pad = PadDict(pad_keys={name: -100 if name == "labels" else 0 for name in items[0]})
    dls = DataLoaders(
        BucketDL(items, bs, shuffle=True, seed=0, before_batch=pad, **plan), BucketDL(items[:1], before_batch=pad)
    )
    learn = seq_learner(dls, model, pack=pack, lr=LR)

    def epoch() -> None:
        dls.train.set_epoch(0)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, reset_opt=True)

    return epoch


def epoch_of_loop(model: nn.Module, items: Items, bs: int, collator: Callable) -> None:
    opt = Adam(trainable_params(model.train()), LR)
    for batch in BucketDL(items, bs, shuffle=True, seed=0, mix=1, collate_fn=collator):
        model(**batch).loss.backward()
        opt.step()
        opt.zero_grad()


def timed_rows(contenders: dict[str, Callable[[], None]]) -> list[dict[str, str]]:
    seconds = alternate(contenders, ROUNDS, warm_up=False)
    ours = seconds["Random, `pack=True`"]
    return [
        {"Batches": name, "Seconds": f"{one:.1f}", "Time, against packed": f"{one / ours:.2f}"}
        for name, one in seconds.items()
    ]


def tagging(
    sentences: list[tuple[list[str], list[str]]], name: str = "sentence-transformers/all-MiniLM-L6-v2"
) -> Table:
    tokenizer, tags = transformers.AutoTokenizer.from_pretrained(name), sorted({t for _, ts in sentences for t in ts})
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))
    items = []
    for words, their_tags in sentences:
        tokens = tokenizer(words, is_split_into_words=True)
        labels = [-100 if word is None else tags.index(their_tags[word]) for word in tokens.word_ids()]
        items.append({**tokens, "labels": labels})
    epoch_of_learner(model, items[:4], 4)()  # the first call of a model is slow
    epoch = partial(epoch_of_learner, model, items, 32)
    contenders = {"Random, padded": epoch(mix=1), "Sorted by length": epoch(mix=0), "Random, `pack=True`": epoch(True)}
    method = (
        f"One epoch of part-of-speech tagging on {len(items)} random sentences of UD English, at `bs=32` with Adam, on "
        f"one thread. The median of {ROUNDS} rounds. The sorted batches have the least padding that grouping can give."
    )
    return Table("Fine-tuning all-MiniLM-L6-v2", method, timed_rows(contenders))


def language_model(sentences: list[tuple[list[str], list[str]]], name: str = "distilbert/distilgpt2") -> Table:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    items = [dict.fromkeys(("input_ids", "labels"), tokenizer.encode(" ".join(words))) for words, _ in sentences]
    collators = {
        "Random, `collate(flatten=True)` in a plain loop": partial(collate, flatten=True),
        "Random, `DataCollatorWithFlattening` in a plain loop": transformers.DataCollatorWithFlattening(),
    }
    with torch.no_grad():
        alone = torch.cat([model(torch.tensor([item["input_ids"]])).logits[0] for item in items[:3]])
        errors = [(model(**one(items[:3])).logits[0] - alone).abs().max() for one in collators.values()]
    epoch = partial(epoch_of_learner, model, items, 16)
    contenders = {"Random, padded": epoch(mix=1), "Random, `pack=True`": epoch(True)}
    contenders |= {name: partial(epoch_of_loop, model, items, 16, one) for name, one in collators.items()}
    method = (
        f"One epoch on {len(items)} of those sentences at `bs=16`, with the model as loaded. On three of them, the "
        f"logits differ from those of each alone by up to {errors[0]:.0e} with `collate`, and by {errors[1]:.2g} with "
        "transformers' collator, which leaves it to you to turn the cache off."
    )
    return Table("Fine-tuning distilgpt2", method, timed_rows(contenders))


def run() -> list[Table]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sentences = random.Random(0).sample(ud_english(), 320)
    return [tagging(sentences), language_model(sentences[:48])]
