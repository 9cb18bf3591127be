"""`wgts` and `balance`: which items an epoch draws, through every way in."""

from collections import Counter

import fastai.callback.data  # noqa: F401
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import FuncSplitter, IndexSplitter
from fastai.learner import load_learner

from fastai_varlen.all import (
    AudioDataLoaders,
    BucketDL,
    BucketSampler,
    PadBatch,
    SeqBlock,
    SeqDataLoaders,
    WindowBlock,
    WindowDataLoaders,
    batch_report,
    padding_waste,
    seq_learner,
)
from tests.audio.sounds import write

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
        ({"wgts": np.ones(7)}, "7 values for 120"),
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


def test_weights_without_shuffling_are_refused():
    with pytest.raises(ValueError, match="shuffle=True"):
        BucketDL(list(zip(XS, YS)), balance=True)


def test_fastais_weighted_dataloaders_works_with_a_padder_and_else_names_wgts():
    dls = block().weighted_dataloaders(range(N), WGTS, bs=10, num_workers=0, before_batch=PadBatch())
    assert all(WGTS[idx] for idx in drawn(dls.train)) and sorted(drawn(dls.valid)) == list(VALID)
    for n_workers in (0, 1):
        with pytest.raises(RuntimeError) as caught:
            list(block().weighted_dataloaders(range(N), WGTS, bs=10, num_workers=n_workers).train)
        assert "wgts=" in str(caught.value)


def test_the_sampler_for_plain_torch_draws_by_weight():
    assert Counter(sum(BucketSampler(LENS, 8, shuffle=True, wgts=WGTS), [])) == +Counter(dict(enumerate(WGTS)))


def test_a_table_s_column_weighs_items_and_their_windows():
    df = pd.concat(
        pd.DataFrame({"id": idx, "v": [float(idx)] * 8, "y": "ab"[idx % 2], "w": idx % 3}) for idx in range(9)
    )
    for window, turns in (({}, 1), ({"window": 4, "hop": 4}, 2)):
        dls = SeqDataLoaders.from_df(df, id_col="id", y_col="y", wgts="w", splits=(range(6), [6, 7, 8]), bs=2, **window)
        assert Counter(drawn(dls.train)) == {1: turns, 2: 2 * turns, 4: turns, 5: 2 * turns}
        assert dls.schema.channels == ("v",)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_recordings_and_their_windows_are_drawn_by_weight(tmp_path):
    files = [
        write(tmp_path / "ab"[idx % 2] / f"{idx}.wav", np.full(200, float(idx)), 100, subtype="FLOAT")
        for idx in range(9)
    ]
    (broken := tmp_path / "a" / "broken.wav").touch()
    df = pd.DataFrame({"file": [broken, *files], "y": ["a", *("ab" * 5)[:9]], "w": [9, *np.arange(9) % 3]})
    df["held"], expected = df.index > 6, {1: 1, 2: 2, 4: 1, 5: 2}

    def weigh(file):
        return 9 if file == broken else int(file.stem) % 3

    held = FuncSplitter(lambda file: file != broken and int(file.stem) > 5)
    for factory, window, turns in ((AudioDataLoaders, {}, 1), (WindowDataLoaders, {"secs": 1, "hop_secs": 1}, 2)):
        settings = {"bs": 2, "num_workers": 0, **window}
        made = [factory.from_df(df, valid_col="held", wgts=wgts, **settings) for wgts in ("w", df.w.values)]
        for dls in (*made, factory.from_folder(tmp_path, splitter=held, wgts=weigh, **settings)):
            assert Counter(drawn(dls.train)) == {idx: n * turns for idx, n in expected.items()}
            assert set(drawn(dls.valid)) == {6, 7, 8}
    dblock = DataBlock((WindowBlock(1, 1), CategoryBlock), get_y=lambda file: file.parent.name, splitter=held)
    for wgts in (df.w, weigh):
        dls = dblock.dataloaders([broken, *files], bs=2, num_workers=0, wgts=wgts)
        assert Counter(drawn(dls.train.new(bs=3))) == {idx: 2 * n for idx, n in expected.items()}
    clips = AudioDataLoaders.from_df(
        df.assign(y=["a", "b", *"a" * 8]), valid_col="held", balance=True, bs=2, num_workers=0
    )
    assert drawn(clips.train).count(0) == 3
