"""What a fastai user does with a `Learner` works on our loaders, whether or not its model takes lengths."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.layers import Lambda
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from fastai_varlen.all import BucketDL, PadBatch, SeqBlock, SeqDataLoaders, VarLenCallback, seq_learner
from tests.toys import (
    LENGTHS,
    VALID,
    Lens,
    Peak,
    flat,
    itself,
    parity,
    quiet,
    told,
    toy_block,
    toy_dls,
    toy_learner,
)

SPLITS = (range(40), range(40, 60))


def plain_dls(**kwargs):
    data = [(flat(n), n % 2) for n in LENGTHS]
    return DataLoaders.from_dsets(data[:40], data[40:], bs=8, dl_type=BucketDL, **kwargs)


SOURCES = {
    "block": toy_dls,
    "budget": lambda **kwargs: toy_dls(budget=150, **kwargs),
    "cached": lambda **kwargs: toy_dls(SeqBlock(cache=True), **kwargs),
    "arrays": lambda **kwargs: SeqDataLoaders.from_arrays(
        map(flat, LENGTHS), list(map(parity, LENGTHS)), splits=SPLITS, bs=8, **kwargs
    ),
    "plain": plain_dls,
}


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]


@pytest.fixture
def make(source):
    model = Lens if source in (toy_dls, plain_dls) else Peak
    return lambda dls: toy_learner(dls, model(), loss_func=CrossEntropyLossFlat())


def test_training_and_predictions_in_the_callers_order(source, make):
    learn = make(source())
    learn.fit_one_cycle(2)
    assert learn.pct_train == pytest.approx(1)
    assert told(learn) == VALID
    assert told(learn, ds_idx=0) == told(learn, dl=learn.dls.train) == LENGTHS[:40]
    assert told(learn, dl=learn.dls.test_dl([flat(n) for n in (2, 5, 3)])) == [2, 5, 3]


def test_the_rest_of_the_learner(workers):
    learn = toy_learner(toy_dls(budget=200, num_workers=workers))
    assert told(learn) == VALID
    assert learn.lr_find(num_it=20, stop_div=False, show_plot=False).valley > 0
    learn.fine_tune(1)
    assert "Total params: 2" in learn.summary()
    preds, _ = learn.tta(n=2)
    torch.testing.assert_close(preds, learn.get_preds()[0])


def test_inputs_and_losses_line_up(source, make):
    inputs, preds, targets, losses = make(source()).get_preds(with_input=True, with_loss=True)
    assert [int(x.max()) for x in inputs] == VALID
    assert targets.tolist() == [n % 2 for n in VALID]
    torch.testing.assert_close(losses, -preds[range(20), targets].log(), atol=1e-3, rtol=1e-3)


def test_predict_agrees_with_get_preds_before_and_after_export(source, make):
    from fastai.learner import load_learner

    learn = make(source())
    learn.export()
    for one in (learn, load_learner("export.pkl")):
        x, label, index, probabilities = one.predict(flat(VALID[3]), with_input=True)
        assert x.shape == (2, VALID[3]) and label in ("even", 0)
        torch.testing.assert_close(probabilities, learn.get_preds()[0][3])


def test_an_export_does_not_grow_with_the_data(tmp_path):
    def size(n, cache):
        lens = [1 + idx % 7 for idx in range(n)]
        if cache:
            dls = SeqDataLoaders.from_arrays([torch.ones(k) for k in lens], lens)
        else:
            dls = DataBlock((SeqBlock(), CategoryBlock), get_x=flat, get_y=parity).dataloaders(lens, lens=lens)
        learn = toy_learner(dls, cbs=VarLenCallback())
        learn.export()
        return (tmp_path / "export.pkl").stat().st_size

    for cache in (False, True):
        assert size(10_000, cache) < 1.05 * size(100, cache)


def titles():
    return [ax.get_title() for ax in plt.gcf().axes]


def drawn_lengths():
    return [len(ax.lines[0].get_ydata()) for ax in plt.gcf().axes]


def test_show_batch_draws_items_without_padding(source):
    source().valid.show_batch(max_n=5)
    assert drawn_lengths() == VALID[:5]
    assert titles() in ([parity(n) for n in VALID[:5]], [str(n % 2) for n in VALID[:5]])


def test_show_results(source, make):
    make(source()).show_results(max_n=2)
    assert len(titles()) == 2 and all("predicted" in title for title in titles())


@pytest.mark.parametrize("with_lens", [False, True])
def test_a_stock_loader_shows_and_trains(with_lens):
    dls = toy_block(SeqBlock(PadBatch(with_lens=with_lens)), dl_type=TfmdDL).dataloaders(LENGTHS, bs=4)
    learn = toy_learner(dls, Lens() if with_lens else Peak(), cbs=VarLenCallback())
    learn.fit(1)
    assert told(learn) == VALID and learn.predict(9)[0] == "even"
    learn.show_results(shuffle=False)
    assert drawn_lengths() == VALID[:4]


def test_top_losses_show_the_right_item_beside_each_loss(source, make):
    learn = make(source())
    if not hasattr(learn.dls, "vocab"):
        learn.dls.valid.dataset.vocab = ["even", "odd"]
    interp = ClassificationInterpretation.from_learner(learn)
    losses, idxs = interp.top_losses(6)
    expected = sorted((n for n in VALID if n % 2), reverse=True)[:6]
    assert [VALID[idx] for idx in idxs] == expected
    interp.plot_top_losses(6)
    assert [int(ax.lines[0].get_ydata()[0]) for ax in plt.gcf().axes] == expected
    assert [title.split("loss: ")[1] for title in titles()] == [f"{loss:.3g}" for loss in losses.tolist()]
    interp.show_results([3, 0, 7])
    assert [int(ax.lines[0].get_ydata()[0]) for ax in plt.gcf().axes] == [VALID[3], VALID[0], VALID[7]]
    assert interp.confusion_matrix().sum() == 20


def test_tta_crops_anew_for_each_pass():
    dblock = toy_block(SeqBlock(PadBatch(max_len=2)), get_x=lambda n: torch.arange(float(n))[None])
    learn = toy_learner(dblock.dataloaders(LENGTHS, bs=8), loss_func=nn.CrossEntropyLoss())
    (one, centre), _ = learn.tta(n=1, beta=None)
    (many, _), _ = learn.tta(n=8, beta=None)
    assert (many - centre)[:, 0].abs().mean() < 0.7 * (one - centre)[:, 0].abs().mean()


def test_stock_mixup_works_on_default_batches():
    learn = toy_learner(toy_dls(), cbs=MixUp())
    learn.fit(1)
    assert torch.isfinite(learn.smooth_loss)


def test_it_stands_in_for_sorted_dl():
    from fastai.text.all import AWD_LSTM, BaseTokenizer, TextBlock, awd_lstm_clas_config, text_classifier_learner

    frame = pd.DataFrame({"text": [" ".join([parity(n)] * n) for n in LENGTHS], "label": map(parity, LENGTHS)})
    block = TextBlock.from_df("text", tok=BaseTokenizer(), rules=[itself], n_workers=0, seq_len=8)
    getters = {"get_x": ColReader("text"), "get_y": ColReader("label"), "splitter": IndexSplitter(SPLITS[1])}
    stock = DataBlock((block, CategoryBlock), **getters).dataloaders(frame, bs=4)
    dls = DataBlock((block, CategoryBlock), BucketDL, **getters).dataloaders(frame, bs=4)
    assert dls.valid.lens.tolist() == VALID
    assert torch.equal(dls.valid.one_batch()[0], stock.valid.one_batch()[0])
    config = awd_lstm_clas_config | {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, seq_len=8)
    learn.fit(1)
    assert learn.get_preds()[1].tolist() == [n % 2 for n in VALID]
    assert learn.predict("odd odd odd")[0] in ("even", "odd")
    assert str(dls.valid.show_batch(show=False)[2][0][0]).count(parity(VALID[0])) == VALID[0]
    assert told(toy_learner(dls, Lens(), cbs=VarLenCallback())) == VALID
    assert told(toy_learner(stock, Lens(), cbs=VarLenCallback())) == VALID  # from fastai's pad id
    tokens = nn.Sequential(nn.Embedding(len(stock.vocab[0]), 2), Lambda(lambda x: x.cumsum(1).mean(1)))
    learn = quiet(seq_learner(stock, tokens))
    alone = torch.cat([tokens(x[None].as_subclass(torch.Tensor)) for x, _ in stock.valid_ds])
    torch.testing.assert_close(learn.get_preds(act=itself)[0], alone)
