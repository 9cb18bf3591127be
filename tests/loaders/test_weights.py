"""`wgts` and `balance`: which items an epoch draws, through every way in."""

from collections import Counter

import fastai.callback.data  # noqa: F401
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter
from fastai.learner import load_learner

from fastai_varlen.all import (
    BucketDL,
    BucketSampler,
    SeqBlock,
    SeqDataLoaders,
    batch_report,
    padding_waste,
    seq_learner,
)

N = 120
LENS = np.random.default_rng(0).integers(2, 60, N)
XS = [np.full(n, idx, np.float32) for idx, n in enumerate(LENS)]
YS = ["rare" if idx % 10 == 0 else "usual" for idx in range(N)]
TRAIN, VALID = np.arange(N)[:19:-1], np.arange(20)
WGTS = np.array([3, 1, 0, 0] * (N // 4))


def drawn(dl):
    return [int(idx) for x, *_ in dl for idx in x.flatten(1)[:, 0]]


def from_arrays(ys=YS, **kwargs):
    return SeqDataLoaders.from_arrays(XS, ys, splits=(TRAIN, VALID), **{"bs": 10, "seed": 0} | kwargs)


def from_df(**kwargs):
    df = pd.concat(
        pd.DataFrame({"id": idx, "v": x, "y": y, "held": idx < 20}) for idx, (x, y) in enumerate(zip(XS, YS))
    )
    return SeqDataLoaders.from_df(df, id_col="id", y_col="y", valid_col="held", bs=10, **kwargs)


def block():
    getters = {"get_x": lambda idx: XS[idx], "get_y": lambda idx: YS[idx]}
    return DataBlock((SeqBlock(), CategoryBlock), splitter=IndexSplitter(VALID), **getters)


def from_block(**kwargs):
    return block().dataloaders(range(N), bs=10, num_workers=0, **kwargs)


@pytest.mark.parametrize("factory", [from_arrays, from_df, from_block])
def test_training_follows_the_weights_and_validation_does_not(factory):
    weighted, balanced = factory(wgts=WGTS), factory(balance=True)
    assert Counter(drawn(weighted.train)) == {idx: WGTS[idx] for idx in TRAIN if WGTS[idx]}
    assert Counter(YS[idx] for idx in drawn(balanced.train)) == {"rare": 50, "usual": 50}
    assert sorted(drawn(weighted.valid)) == sorted(drawn(balanced.valid)) == list(VALID)


def test_weights_may_be_for_the_training_set_or_a_function_and_may_change():
    expected = Counter(drawn(from_arrays(wgts=WGTS).train))
    for dls in (from_arrays(wgts=torch.tensor(WGTS[TRAIN])), from_block(wgts=WGTS.__getitem__)):
        assert Counter(drawn(dls.train)) == Counter(drawn(dls.train.new(bs=5))) == expected
    len(dls.train)
    dls.train.wgts = np.arange(100) == 0
    assert set(drawn(dls.train)) == {20}


def test_each_epoch_is_drawn_anew_and_then_bucketed():
    dl = from_arrays(balance=True, budget=300, bs=64).train
    plans = [dl.plan(epoch) for epoch in range(12)]
    assert len({tuple(np.sort(plan.flat())) for plan in plans}) == 12
    assert len(set(np.concatenate([plan.flat() for plan in plans]))) == 100
    assert all(padding_waste(dl.lens, plan) < 0.25 and dl.batch_costs(plan).max() <= 300 for plan in plans)


def test_balance_takes_label_sets_plain_datasets_and_weights_within_a_class():
    sets = [["owl"] * (idx % 10 == 0) + ["wren"] * (idx % 2) for idx in range(N)]
    counts = Counter(tuple(sets[idx]) for idx in drawn(from_arrays(sets, balance=True).train))
    assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 2
    plain = BucketDL(list(zip(XS, YS)), bs=10, shuffle=True, balance=True, wgts=np.arange(N) < 50)
    assert Counter(YS[idx] for idx in drawn(plain)) == {"rare": 60, "usual": 60} and max(drawn(plain)) < 50


def test_a_packing_learner_trains_on_the_draws_and_predicts_each_item_once(tmp_path):
    dls = from_arrays(balance=True, wgts=np.ones(N), path=tmp_path)
    learn = seq_learner(dls)
    assert Counter(y for _, ys in learn.dls.train for y in ys.tolist()) == {0: 50, 1: 50}
    learn.fit(1)
    assert [dls.vocab[y] for y in learn.get_preds(0)[1]] == [YS[idx] for idx in TRAIN]
    assert batch_report(dls).stats.repeat <= 1
    resumed = from_arrays(balance=True, wgts=np.ones(N))
    resumed.train.load_state_dict(dls.train.state_dict())
    assert drawn(resumed.train) == drawn(dls.train)
    learn.export()
    assert load_learner(tmp_path / "export.pkl").predict(XS[0])[0] in dls.vocab


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"wgts": np.ones(7)}, "7 values, but there are 120"),
        ({"wgts": np.where(np.arange(N) == 33, np.nan, 1)}, "nan for item 33"),
        ({"wgts": -np.ones(N)}, "-1.0 for item 0"),
        ({"wgts": np.arange(N) < 20}, "weight of 0"),
        ({"wgts": "w"}, "not a list of numbers"),
        ({"ys": np.linspace(0.1, 5, N), "balance": True}, "`wgts=`"),
        ({"ys": [np.arange(n) % 2 for n in LENS], "balance": True}, "`wgts=`"),
    ],
)
def test_bad_weights_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(**kwargs).train.one_batch()


def test_weights_without_shuffling_are_reported():
    with pytest.warns(UserWarning, match="shuffle=True"):
        BucketDL(list(zip(XS, YS)), balance=True)


def test_fastais_weighted_dataloaders_takes_our_blocks():
    dls = block().weighted_dataloaders(range(N), WGTS, bs=10, num_workers=0)
    assert all(WGTS[idx] for idx in drawn(dls.train)) and sorted(drawn(dls.valid)) == list(VALID)
    seq_learner(dls).fit(1)


def test_the_sampler_for_plain_torch_draws_by_weight():
    assert Counter(sum(BucketSampler(LENS, 8, shuffle=True, wgts=WGTS), [])) == +Counter(dict(enumerate(WGTS)))
