"""Learners on streams."""

import datasets
import fastai.callback.hook  # noqa: F401  # for `summary`
import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from torch import nn

from fastai_varlen.all import DictBlock, SeqDataLoaders, SeqNormalize, VarLenCallback, batch_report, seq_learner

RNG = np.random.default_rng(0)
YS = [["down", "up"][bit] for bit in RNG.integers(2, size=160)]
XS = [RNG.normal(2.0 if y == "up" else -2.0, 1, (2, RNG.integers(3, 40))) for y in YS]


def train():
    return zip(XS[:120], YS[:120])


def valid():
    return zip(XS[120:], YS[120:])


def loaders(**kwargs):
    return SeqDataLoaders.from_stream(train, valid, **{"n_batches": 6, "bs": 8, "buffer_size": 32, "seed": 0} | kwargs)


@pytest.mark.parametrize("kwargs", [{}, {"budget": 300, "bs": 64, "num_workers": 2, "batch_tfms": SeqNormalize()}])
def test_a_learner_trains_predicts_in_order_and_exports(kwargs, tmp_path):
    learn = seq_learner(dls := loaders(path=tmp_path, **kwargs), metrics=accuracy)
    learn.fit(2, 0.01)
    assert learn.recorder.values[-1][-1] > 0.9 and dls.train.epoch == 2
    preds, targets = learn.get_preds()
    assert [dls.vocab[code] for code in targets] == YS[120:]
    assert [dls.vocab[code] for code in learn.get_preds(0)[1]] == YS[:120]
    assert torch.allclose(preds, learn.get_preds(dl=dls.test_dl(XS[120:]))[0], atol=1e-4)
    learn.export()
    loaded = load_learner(tmp_path / "export.pkl")
    assert loaded.predict(XS[-1])[0] == YS[-1]
    for source in (valid, lambda: iter(XS[120:])):
        assert torch.allclose(preds, loaded.get_preds(dl=loaded.dls.test_dl(source, buffer_size=16))[0], atol=1e-4)
    assert torch.equal(loaded.get_preds(dl=loaded.dls.test_dl(valid, with_labels=True))[1], targets)


def test_the_tools_that_look_at_a_learner_work():
    learn = seq_learner(dls := loaders(val_buffer_size=16))
    dls.show_batch(), learn.show_results(), learn.summary()
    assert batch_report(dls).facts["Items"] == "32"
    interpretation = ClassificationInterpretation.from_learner(learn)
    inputs, preds, *_ = interpretation[[39, 2]]
    assert torch.allclose(preds, learn.get_preds()[0][[39, 2]], atol=1e-4)
    assert len(learn.tta(n=1)[0]) == 40


def weights_after(fit):
    set_seed(0)
    learn = seq_learner(loaders(), Mean(), pack=True)
    fit(learn)
    return learn.model.head.weight.detach()


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, x, lens):
        return self.head(x.sum(-1) / lens[:, None])


def test_looks_and_a_rate_search_take_nothing_from_training(tmp_path):
    def looking(learn):
        learn.path = tmp_path
        learn.fit(1)
        learn.dls.one_batch(), learn.get_preds(0), learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
        learn.fit(2)

    assert torch.allclose(weights_after(looking), weights_after(lambda learn: (learn.fit(1), learn.fit(2))))


def test_a_packing_learner_gets_random_batches_within_the_sum():
    class Sees(Mean):
        def forward(self, x, lens):
            seen.append(lens.tolist())
            return super().forward(x, lens)

    seen, steps = [], []
    learn = seq_learner(loaders(budget=200, bs=64, buffer_size=120, n_batches=10), Sees(), pack=True)
    note = Callback(
        before_batch=lambda _: seen.clear(), after_pred=lambda cb: cb.training and steps.append(sum(seen, []))
    )
    learn.fit(1, cbs=note)
    assert np.mean([sum(lens) for lens in steps]) > 160 and max(map(sum, steps)) <= 200
    assert np.mean([np.std(lens) for lens in steps]) > 8


@pytest.mark.parametrize(
    "target",
    [
        lambda x: float(x.mean()),
        lambda x: x.mean(1),
        lambda x: ["up", "long"][: int(x.mean() > 0) + (x.shape[1] > 20)],
        lambda x: np.where(x[0] > 0, "hi", "lo"),
    ],
)
def test_every_kind_of_target_is_what_from_arrays_makes_of_it(target):
    ys = list(map(target, XS))
    streamed = SeqDataLoaders.from_stream(list(zip(XS, ys)), list(zip(XS, ys)), n_batches=2, bs=8, buffer_size=40)
    held = SeqDataLoaders.from_arrays(XS, ys, splits=(range(100), range(100, 160)))
    (x, y), (same_x, same_y) = list(streamed.valid)[-1], held.valid.batch_of(range(52, 60))
    assert torch.equal(x, same_x) and torch.equal(y, same_y) and type(y) is type(same_y)
    assert streamed.schema == held.schema


def test_token_dicts_stream_from_datasets_with_their_class_names():
    features = datasets.Features(
        ids=datasets.List(datasets.Value("int32")), y=datasets.ClassLabel(names=["z", "a", "q"])
    )
    rows = {"ids": [[5] * (n % 7 + 1) for n in range(40)], "y": [n % 2 for n in range(39)] + [2]}
    source = datasets.Dataset.from_dict(rows, features).to_iterable_dataset(2)
    getters = {"get_x": lambda row: {"ids": row["ids"]}, "get_y": "y", "x_block": DictBlock(pad_keys={"ids": 0})}
    dls = SeqDataLoaders.from_stream(source, source, n_batches=3, bs=4, buffer_size=12, **getters)

    class Counts(nn.Linear):
        def forward(self, ids):
            return super().forward(ids.sum(1, keepdim=True).float())

    learn = Learner(dls, Counts(1, 3), cbs=VarLenCallback(form="kwargs"))
    learn.fit(1)
    assert list(dls.vocab) == ["z", "a", "q"] and learn.get_preds()[1].tolist() == rows["y"]
    assert torch.allclose(learn.get_preds(dl=dls.test_dl(source))[0], learn.get_preds()[0])


@pytest.mark.parametrize(
    "bad, message",
    [
        ((XS[0], "flat"), "label 'flat' of item 100 of the stream .* `vocab=`"),
        ((XS[0], None), "target of item 100 of the stream"),
        ((XS[0] * np.nan, "up"), "NaN .* item 100 of the stream"),
        ((XS[0][:1], "up"), "item 100 of the stream has"),
        ({"x": XS[0]}, "`get_x=`"),
    ],
)
def test_a_bad_item_far_into_the_stream_is_named(bad, message):
    items = [*zip(XS[:100], YS), bad, *valid()]
    dls = SeqDataLoaders.from_stream(items, None, n_batches=20, bs=8, buffer_size=32)
    with pytest.raises((ValueError, TypeError), match=message):
        list(dls.train)


def test_a_vocabulary_keeps_its_order_and_settles_numbers():
    assert list(loaders(vocab=["up", "flat", "down"]).vocab) == ["up", "flat", "down"]
    ages = [(x, 20 + at % 70) for at, x in enumerate(XS)]
    assert len(SeqDataLoaders.from_stream(ages, ages, n_batches=1, vocab=range(20, 90)).vocab) == 70
    with pytest.raises(ValueError, match="'down' of item .* of the training stream"):
        loaders(vocab=["up"])
    with pytest.raises(TypeError, match="only once"):
        SeqDataLoaders.from_stream(train, valid(), n_batches=1)


@pytest.mark.parametrize("vocab, valid_sorted", [(None, False), (["down", "up"], True)])
def test_a_stream_that_is_sorted_by_class_is_refused(vocab, valid_sorted):
    train_items = sorted(train(), key=lambda item: item[1])
    valid_items = train_items if valid_sorted else valid
    with pytest.raises(ValueError, match="no 'up'.*`buffer_size`"):
        SeqDataLoaders.from_stream(train_items, valid_items, n_batches=2, buffer_size=32, vocab=vocab)
    assert SeqDataLoaders.from_stream(train_items, valid_items, n_batches=2, buffer_size=120, vocab=vocab).c == 2
