"""transformers' collators in our loaders, and our flattening in its place."""

from functools import partial

import datasets
import pytest
import torch
import transformers as hf
from fastai.data.core import DataLoaders
from fastai.learner import load_learner
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence

from fastai_varlen.all import BucketDL, PadDict, collate, seq_learner
from tests import pretrained_toys as toys
from tests.pretrained_toys import LENGTHS, alone, mean_loss
from tests.toys import quiet


def tokenizer(side):
    words = Tokenizer(models.WordLevel({str(at): at for at in range(toys.N_TOKENS)}, "1"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", padding_side=side)


COLLATORS = {
    "sequence classification": hf.DataCollatorWithPadding,
    "token classification": partial(hf.DataCollatorForTokenClassification, pad_to_multiple_of=8),
    "causal": partial(hf.DataCollatorForLanguageModeling, mlm=False),
    "sequence to sequence": hf.DataCollatorForSeq2Seq,
}


def two_loaders(items, **kwargs):
    return DataLoaders(BucketDL(items, 4, shuffle=True, **kwargs), BucketDL(items, 4, **kwargs))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", COLLATORS)
def test_a_learner_takes_the_batches_of_a_collator(kind, side):
    build, make = toys.KINDS[kind]
    model, items = build().eval(), list(map(make, LENGTHS))
    given = [{"input_ids": item["input_ids"]} for item in items] if kind == "causal" else items
    learn = quiet(seq_learner(two_loaders(given, collate_fn=COLLATORS[kind](tokenizer(side))), model, pack=True))
    assert learn.validate()[0] == pytest.approx(mean_loss(model, items).item(), abs=1e-4)
    for found, item in zip(learn.get_preds()[0], items, strict=True):
        torch.testing.assert_close(found, alone(model, item).logits[0].softmax(-1), atol=1e-4, rtol=0)
    learn.fit(1)


def test_the_loader_gives_what_the_collator_returns(workers):
    items = [{"input_ids": toys.tokens(n)} for n in (3, 20, 4, 21)]
    batches = list(BucketDL(items, budget=45, collate_fn=hf.DataCollatorWithFlattening(), num_workers=workers))
    assert [batch["input_ids"].shape for batch in batches] == [(1, 41), (1, 7)]

    def padded(samples):
        return pad_sequence([x for x, _ in samples], True, -1), [name for _, name in samples]

    pairs = [(torch.ones(n), str(n)) for n in (3, 20, 4, 21)]
    assert [names for _, names in BucketDL(pairs, 2, collate_fn=padded, num_workers=workers)] == [
        ["21", "20"],
        ["4", "3"],
    ]


def test_a_learner_refuses_a_collator_that_flattens():
    dls = two_loaders(list(map(toys.text, LENGTHS)), collate_fn=hf.DataCollatorWithFlattening())
    with pytest.raises(ValueError, match="a row for each"):
        seq_learner(dls, toys.gpt2())


@pytest.mark.parametrize("how", ["collate_fn", "before_batch"])
def test_a_dataset_of_bare_dicts_trains_predicts_and_exports(how):
    ways = {
        "collate_fn": hf.DataCollatorForTokenClassification(tokenizer("right")),
        "before_batch": PadDict(pad_keys={"input_ids": 0, "labels": -100}),
    }
    model, items = toys.KINDS["token classification"][0](), list(map(toys.tagged, LENGTHS))
    learn = quiet(seq_learner(two_loaders(datasets.Dataset.from_list(items), **{how: ways[how]}), model))
    learn.fit(1)
    learn.show_results(max_n=2)
    assert learn.validate()[0] == pytest.approx(mean_loss(model, items).item(), abs=1e-4)
    learn.export("model.pkl")
    item = {"input_ids": toys.tokens(6)}
    assert load_learner("model.pkl").predict(item)[1].tolist() == alone(model, item).logits[0].argmax(-1).tolist()
    unlabelled = learn.dls.test_dl(datasets.Dataset.from_list(items).remove_columns("labels"))
    assert [len(one) for one in learn.get_preds(dl=unlabelled)[0]] == LENGTHS


def test_one_row_gives_the_loss_of_each_item_alone():
    model, items = toys.gpt2().eval(), list(map(toys.text, LENGTHS))
    row = collate([item | {"name": "x", "attention_mask": [1] * len(item["labels"])} for item in items], flatten=True)
    theirs = hf.DataCollatorWithFlattening()(items)
    assert all(torch.equal(row[name], entry) for name, entry in theirs.items())
    torch.testing.assert_close(model(**row).loss, mean_loss(model, items))
    with pytest.raises(ValueError, match="item 1 of the batch has zeros"):
        collate([{"input_ids": [1, 2], "attention_mask": mask} for mask in ([1, 1], [1, 0])], flatten=True)
    with pytest.raises(ValueError, match="'labels' must be as long"):
        collate([{"input_ids": [1, 2], "labels": [1]}], flatten=True)


def test_the_trainer_takes_one_row():
    model, items = toys.gpt2(), list(map(toys.text, LENGTHS))
    expected = mean_loss(model, items).item()
    arguments = hf.TrainingArguments(
        "out", per_device_train_batch_size=12, max_steps=1, use_cpu=True, save_strategy="no"
    )
    trainer = hf.Trainer(model, arguments, partial(collate, flatten=True), items)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
