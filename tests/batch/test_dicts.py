import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import TitledStr
from fasttransform import Transform
from tensordict import TensorDict
from torch import nn

from fastai_varlen.all import (
    BucketDL,
    DictBatch,
    DictBlock,
    DictItem,
    PaddedTransform,
    PadDict,
    SeqBlock,
    VarLenCallback,
    check_loader,
    collate,
    seq_learner,
)
from fastai_varlen.batch import show as show_dicts
from tests.dict_toys import KEYS, FromDict, FromKwargs, Record, as_tensorclass, as_tensordict, dict_dls, record
from tests.toys import LENGTHS, VALID, Peak, flat, itself, parity, quiet, told, toy_block, toy_learner

SPLIT = IndexSplitter(range(40, 60))


@pytest.fixture
def tables(monkeypatch):
    shown = []
    monkeypatch.setattr(show_dicts, "display_df", shown.append)
    return shown


def dict_learner(dls=None, model=None, form=None):
    return toy_learner(dls or dict_dls(), model or FromDict(), cbs=VarLenCallback(form=form))


@pytest.mark.parametrize(
    "get_x, form, model, kind",
    [
        (record, None, FromDict, dict),
        (record, "tensordict", FromDict, TensorDict),
        (record, "kwargs", FromKwargs, dict),
        (as_tensordict, None, FromDict, TensorDict),
        (as_tensordict, "dict", FromDict, dict),
        (as_tensorclass, None, FromDict, Record),
    ],
)
def test_training_and_prediction_in_each_form(get_x, form, model, kind):
    learn = dict_learner(dict_dls(get_x), model(), form)
    learn.fit(1)
    assert learn.model.got is kind
    assert told(learn) == VALID and told(learn, dl=learn.dls.test_dl([9, 2, 30])) == [9, 2, 30]
    for item in (7, get_x(7)):
        x, label, _, probabilities = learn.predict(item, with_input=True)
        assert x["ids"].tolist() == record(7)["ids"] and label in ("even", "odd") and probabilities.shape == (2,)


@pytest.mark.parametrize("cbs", [[], [VarLenCallback]], ids=["stock learner", "callback"])
def test_inputs_come_back_in_order_and_without_padding(workers, cbs):
    learn = toy_learner(dict_dls(num_workers=workers), FromDict(), cbs=cbs)
    learn.fit(1)
    inputs, preds, _ = learn.get_preds(with_input=True, act=itself)
    assert preds[:, 0].tolist() == VALID == (inputs["score"] * 2).tolist()
    assert [item["ids"].tolist() for item in inputs] == [record(n)["ids"] for n in VALID]
    assert [feats.shape for feats in inputs["feats"]] == [(70 - n, 2) for n in VALID]
    assert inputs["name"] == [f"#{n}" for n in VALID] and learn.predict(5)[0] in ("even", "odd")


def test_a_batch_holds_what_collate_gives():
    x, _ = dict_dls().valid.batch_of([0, 1, 2])
    expected = collate([record(n) for n in VALID[:3]], **KEYS)
    assert set(x) == set(expected) and "mask" in x and x["name"] == expected["name"]
    assert all(torch.equal(x[key], expected[key]) for key in ("ids", "score"))
    assert (
        torch.equal(x["mask", "ids"], expected["mask"]["ids"]) and not (x["feats"] - expected["feats"]).values().any()
    )


def test_each_entry_has_its_own_width_and_mask():
    items = [{"a": np.ones(2), "b": {"c": np.ones(4, "int32")}}, {"a": np.ones(3), "b": {"c": np.ones(1, "int32")}}]
    block = DictBlock(pad_keys={"a": 0, ("b", "c"): -1}, mask_key="mask")
    dblock = DataBlock((block, RegressionBlock), get_y=lambda item: len(item["a"]), splitter=lambda _: ([0, 1], [0, 1]))
    x, y = dblock.dataloaders(items).valid.batch_of([0, 1])
    assert (x["a"].shape, x["a"].dtype, x["b"]["c"].dtype) == ((2, 3), torch.float32, torch.int64)
    assert x["b", "c"].tolist() == [[1] * 4, [1, -1, -1, -1]] and y.tolist() == [2, 3]
    assert x["mask"]["a"].sum(1).tolist() == [2, 3] and x["mask"]["b"]["c"].sum(1).tolist() == [4, 1]


def test_left_padding_and_rounded_widths():
    samples = [{"ids": [7]}, {"ids": [1, 0, 2]}]
    x = PadDict(pad_keys={"ids": 9}, mask_key="m", side="left", multiple_of=4).collate(samples)
    assert x["ids"].tolist() == [[9, 9, 9, 7], [9, 1, 0, 2]] and torch.equal(x["m", "ids"], x["ids"] != 9)
    assert [item["ids"].tolist() for item in x.unpad()] == [[7], [1, 0, 2]]


@pytest.mark.parametrize(
    "key, length", [(None, lambda n: max(n, 70 - n)), ("ids", itself), ("feats", lambda n: 70 - n)]
)
def test_bucketing_follows_the_chosen_key_or_the_longest(key, length):
    dls = dict_dls(block=DictBlock(**KEYS, length_key=key), budget=200)
    assert dls.valid.lens.tolist() == [length(n) for n in VALID]
    batches = [[length(n) for n in x.lens["ids"].tolist()] for x, _ in dls.train]
    assert all(len(lens) * max(lens) <= 200 for lens in batches) and sum(map(len, batches)) == 40


def test_a_length_function_saves_the_scan():
    loaded = []
    dict_dls(lambda n: loaded.append(n) or record(n), block=DictBlock(**KEYS, length_key="ids", length_func=itself))
    assert len(set(loaded)) <= 2


def test_interpretation_and_the_tables(tables):
    learn = dict_learner()
    interp = ClassificationInterpretation.from_learner(learn)
    assert interp.confusion_matrix().sum() == 20
    losses, idxs = interp.top_losses(3)
    interp.plot_top_losses(3)
    interp.show_results([4, 0])
    learn.dls.valid.show_batch(max_n=2)
    learn.dls.test_dl([3]).show_batch()
    learn.show_results(max_n=3)
    top, chosen, batch, unlabelled, results = tables
    assert top["name"].tolist() == [f"#{VALID[idx]}" for idx in idxs]
    assert top["loss"].astype(float).tolist() == pytest.approx(losses.tolist(), rel=0.01)
    assert chosen["name"].tolist() == [f"#{VALID[4]}", f"#{VALID[0]}"]
    assert batch["target"].tolist() == [parity(n) for n in VALID[:2]]
    assert unlabelled.to_dict("records") == [{"ids": "3 3 0", "feats": "67 × 2", "score": "1.5", "name": "#3"}]
    assert len(results) == 3 and list(results)[-2:] == ["target", "predicted"]
    assert "Linear" in learn.summary()


def test_items_are_drawn_by_the_users_function():
    learn = dict_learner(dict_dls(block=DictBlock(**KEYS, draw=lambda item, ax: ax.plot(item["ids"]))))
    learn.dls.valid.show_batch(max_n=2)
    assert [(len(ax.lines[0].get_xdata()), ax.get_title()) for ax in plt.gcf().axes] == [
        (n, parity(n)) for n in VALID[:2]
    ]
    ClassificationInterpretation.from_learner(learn).plot_top_losses(3)
    assert ["loss" in ax.get_title() for ax in plt.gcf().axes] == [True] * 3


class Encode(Transform):
    def encodes(self, n):
        return record(n)

    def decodes(self, item):
        return TitledStr(f"{len(item['ids'])} tokens")


def test_an_earlier_transform_decodes_what_is_shown(tables):
    dict_dls(Encode()).valid.show_batch(max_n=2)
    assert tables[0]["input"].tolist() == [f"{n} tokens" for n in VALID[:2]]


@pytest.mark.parametrize("split", [0, 1])
def test_the_loaders_keep_the_contract(split):
    check_loader(dict_dls(budget=300)[split], max_batches=3)


def test_seq_learner_takes_a_module_and_a_form():
    learn = quiet(seq_learner(dict_dls(), FromKwargs(), form="kwargs"))
    learn.fit(1)
    assert told(learn) == told(quiet(seq_learner(dict_dls(), FromDict()))) == VALID
    with pytest.raises(ValueError, match="your own as `model`"):
        seq_learner(dict_dls())


def test_lens_and_mask_are_dicts_and_text_comes_only_when_named():
    class Asks(Peak):
        def forward(self, ids, name, lens, mask, **rest):
            assert set(rest) == {"feats", "score"} and name == [f"#{n}" for n in lens["ids"].tolist()]
            assert torch.equal(mask["ids"].sum(1), 70 - lens["feats"])
            return super().forward(lens["ids"][:, None].float())

    dls = dict_dls(block=DictBlock(pad_keys={"ids": 0}, nested_keys=["feats"]))
    assert told(dict_learner(dls, Asks(), "kwargs")) == VALID


def test_a_dict_beside_a_sequence(tables):
    class Two(FromDict):
        def forward(self, seq, x, lens):
            assert torch.equal(lens[0], lens[1]["ids"]) and seq.shape[-1] == lens[0].max()
            return super().forward(x)

    dblock = DataBlock((SeqBlock(), DictBlock(**KEYS), CategoryBlock), getters=[flat, record, parity], splitter=SPLIT)
    learn = dict_learner(dblock.dataloaders(LENGTHS, bs=8), Two())
    (seqs, dicts), _, _ = learn.get_preds(with_input=True)
    assert [seq.shape[-1] for seq in seqs] == [len(ids) for ids in dicts["ids"]] == VALID
    learn.show_results(max_n=2)
    assert list(tables[0])[:2] == ["input", "ids"] and learn.predict(4)[0] in ("even", "odd")


def test_a_jagged_output_meets_a_jagged_target(workers):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x["feats"])

    def loss(pred, y):
        return (pred - y["feats"]).values().abs().mean()

    dblock = DataBlock((DictBlock(**KEYS), DictBlock(**KEYS)), getters=[record, record], splitter=SPLIT)
    learn = toy_learner(dblock.dataloaders(LENGTHS, bs=8, num_workers=workers), Scale(), loss_func=loss)
    learn.add_cb(VarLenCallback()).fit(1)
    preds, targets = learn.get_preds()
    assert [len(pred) for pred in preds] == [len(y["feats"]) for y in targets] == [70 - n for n in VALID]
    assert learn.predict(60)[2].shape == (10, 2)


class Centre(Transform):
    def encodes(self, item: DictItem):
        item["feats"] -= 1  # in place
        return {**item}


class Restore(Transform):
    def encodes(self, x: DictBatch):
        return x.with_entry("feats", x["feats"] + 1)


def test_item_and_batch_transforms_leave_the_source_and_its_type_alone():
    source = {n: as_tensordict(n) for n in LENGTHS}
    learn = dict_learner(dict_dls(source.get, item_tfms=Centre(), batch_tfms=Restore()))
    assert told(learn) == told(learn) == VALID and learn.model.got is TensorDict
    with pytest.raises(ValueError, match="must start with"):
        learn.dls.one_batch()[0].with_entry("ids", torch.ones(8, 1))


def test_a_later_before_batch_transform_and_the_blocks_summary(capsys):
    dls = dict_dls(before_batch=[PadDict(**KEYS), Transform(lambda samples: samples)])
    assert told(dict_learner(dls)) == VALID
    toy_block(DictBlock(**KEYS), get_x=record).summary(LENGTHS)
    assert "Collating items in a batch" in capsys.readouterr().out


def test_the_loader_moves_the_batch_to_its_device():
    x, _ = dict_dls(device=torch.device("meta")).one_batch()
    assert {entry.device.type for entry in (x["ids"], x["feats"], x["score"], x["mask", "ids"])} == {"meta"}


def test_a_plain_dataset_works_with_pad_dict_and_otherwise_points_to_it():
    train, valid = ([(record(n), n % 2) for n in part] for part in (LENGTHS[:40], VALID))
    dls = DataLoaders(
        *(BucketDL(part, 8, shuffle=part is train, before_batch=PadDict(**KEYS)) for part in (train, valid))
    )
    learn = toy_learner(dls, FromDict(), loss_func=CrossEntropyLossFlat(), cbs=VarLenCallback())
    learn.fit(1)
    assert told(learn) == VALID
    bare = BucketDL([record(n) for n in (2, 3)], before_batch=PadDict(**KEYS))
    assert sorted(bare.one_batch()["name"]) == ["#2", "#3"]
    for dataset in (train, [as_tensordict(2)]):
        with pytest.raises(TypeError, match="DictBlock.*PadDict"):
            BucketDL(dataset)


def test_a_stock_loaders_dicts_can_be_keyword_arguments():
    loader = torch.utils.data.DataLoader([(record(n), 0) for n in VALID], 8, collate_fn=lambda b: collate(b, **KEYS))
    learn = toy_learner(DataLoaders(loader, loader), FromKwargs(), loss_func=CrossEntropyLossFlat())
    assert told(learn.add_cb(VarLenCallback(form="kwargs")), dl=loader) == VALID


def lacks_ids(n):
    return {key: value for key, value in record(n).items() if n != VALID[3] or key != "ids"}


@pytest.mark.parametrize(
    "attempt, error, message",
    [
        (lambda: dict_dls(lacks_ids), KeyError, "no 'ids' in item 43"),
        (lambda: dict_dls(flat), TypeError, "item 0.*SeqBlock"),
        (lambda: list(dict_dls(block=DictBlock(pad_keys={"ids": 0})).valid), ValueError, "'feats' has shape"),
        (lambda: DictBlock(**KEYS, length_key="score"), ValueError, "length_key"),
        (lambda: DictBlock(mask_key="mask"), ValueError, "pad_keys"),
        (lambda: dict_dls(dl_type=TfmdDL), TypeError, "dl_type=BucketDL"),
        (lambda: dict_dls(batch_tfms=PaddedTransform()), TypeError, "DictBatch"),
        (lambda: dict_learner(model=FromKwargs()).validate(), ValueError, 'form="kwargs"'),
        (lambda: dict_learner(form="jagged").validate(), ValueError, "nested_keys"),
        (lambda: dict_learner().fit(1, cbs=MixUp()), ValueError, "dicts"),
    ],
)
def test_mistakes_get_a_way_out(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
