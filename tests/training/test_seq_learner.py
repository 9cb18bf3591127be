"""`seq_learner` on every kind of loader and target, and its normalisation."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from fasttransform import ItemTransform
from torch import nn

from fastai_varlen.all import (
    BucketDL,
    ChannelMask,
    Interpolate,
    MaskedConcatPool,
    MaskedStats,
    PadBatch,
    Padded,
    RepeatPad,
    SeqBlock,
    SeqCNN,
    SeqDataLoaders,
    SeqNormalize,
    TimeCrop,
    TimeMask,
    VarLenCallback,
    seq_learner,
)
from tests.toys import LENGTHS, VALID, Lens, Peak, itself, quiet, told, toy_dls

MODELS = ["cnn", "rnn", "transformer"]
SPLITS = (range(40), range(40, 60))
LABELS = [n % 3 for n in LENGTHS]
XS = [(np.random.default_rng(n).normal(size=(2, n)) * 0.2 + n % 3).astype("float32") * 50 + 1000 for n in LENGTHS]
TOKENS = [np.random.default_rng(n).integers(0, 3, n) + 3 * (n % 3) for n in LENGTHS]
SAMPLES = [(torch.from_numpy(x), y) for x, y in zip(XS, LABELS)]


def loaders(xs=XS, ys=LABELS, **kwargs):
    sizing = {} if "budget" in kwargs else {"bs": 8}
    return SeqDataLoaders.from_arrays(xs, ys, **{"splits": SPLITS, "seed": 0, **sizing, **kwargs})


def plain_loaders(kind, samples=SAMPLES, **kwargs):
    kwargs |= {"bs": 8, "num_workers": 0}
    return DataLoaders(kind(samples[:40], shuffle=True, **kwargs), kind(samples[40:], **kwargs))


def learner(dls, model=None, **kwargs):
    set_seed(0)
    return quiet(seq_learner(dls, model, **kwargs))


@pytest.mark.parametrize("model, xs", [("cnn", TOKENS), ("rnn", XS), ("transformer", XS)], ids=MODELS)
def test_each_model_learns_and_predicts_as_it_validates(model, xs):
    learn = learner(loaders(xs), model, metrics=accuracy)
    learn.fit_one_cycle(5, 1e-2)
    assert learn.validate()[1] == 1
    preds = learn.get_preds()[0]
    for at in (0, 7):
        label, _, probs = learn.predict(xs[40 + at])
        assert label == str(LABELS[40 + at])
        torch.testing.assert_close(probs, preds[at])


@pytest.mark.parametrize(
    "ys, loss, n_out",
    [
        (LABELS, nn.CrossEntropyLoss, 3),
        (np.array(LENGTHS, "float32"), nn.MSELoss, 1),
        (np.random.default_rng(0).random((60, 4), "float32"), nn.MSELoss, 4),
        (np.eye(5, dtype="float32")[LABELS], nn.BCEWithLogitsLoss, 5),
    ],
)
@pytest.mark.parametrize("blocks", [True, False], ids=["blocks", "plain dataset"])
def test_the_loss_and_the_sizes_come_from_the_loaders(ys, loss, n_out, blocks):
    samples = [(torch.from_numpy(x), torch.tensor(y)) for x, y in zip(XS, ys)]
    learn = learner(loaders(ys=ys) if blocks else plain_loaders(BucketDL, samples), "cnn")
    assert type(learn.loss_func.func) is loss and learn.get_preds()[0].shape == (20, n_out)


def test_integers_are_read_as_ids_or_as_measurements_or_refused():
    rng = np.random.default_rng(0)
    zipf = 1 / np.arange(1, 201)
    ids = [[rng.integers(0, k, n) for n in LENGTHS] for k in (4, 8, 500)]
    ids.append([rng.choice(200, n, p=zipf / zipf.sum()) for n in LENGTHS])
    for xs in ids:
        assert learner(loaders(xs)).model.stem.embedding.num_embeddings == max(map(max, xs)) + 1
    for xs in [x - 1 for x in TOKENS], [80 + rng.integers(-2, 3, n).cumsum() for n in LENGTHS]:
        assert learner(loaders(xs), "cnn").model.stem.mean.item() == pytest.approx(np.concatenate(xs[:40]).mean())
    for rate in (1, 3, 12):
        counts = loaders([rng.poisson(rate, n) for n in LENGTHS])
        with pytest.raises(ValueError, match="n_tokens"):
            learner(counts)
        assert learner(counts, config={"n_tokens": None}).model.stem.mean.item() == pytest.approx(rate, rel=0.2)
        assert learner(counts, config={"n_tokens": 50}).model.stem.embedding.num_embeddings == 50


def test_label_sets_and_a_range_for_regression():
    assert learner(loaders(ys=[list("abc"[: n % 4]) for n in LENGTHS])).get_preds()[0].shape == (20, 3)
    preds = learner(loaders(ys=np.array(LENGTHS, float)), y_range=(10, 11)).get_preds()[0]
    assert 10 < preds.min() < preds.max() < 11


OTHER_LOADERS = {
    "budget": lambda: loaders(budget=150),
    "left": lambda: loaders(pad=PadBatch(99, side="left", multiple_of=16)),
    "repeated": lambda: loaders(pad=RepeatPad()),
    "with lens": lambda: loaders(pad=PadBatch(np.nan, with_lens=True)),
    "time first": lambda: loaders([x.T for x in XS], dim=0),
    "three axes": lambda: loaders([x[None] for x in XS]),
    "plain dataset": lambda: plain_loaders(BucketDL),
    "stock loader": lambda: plain_loaders(TfmdDL, before_batch=PadBatch()),
    "stock loader with blocks": lambda: DataBlock(
        (SeqBlock, CategoryBlock), TfmdDL, [lambda at: XS[at], lambda at: LABELS[at]], splitter=IndexSplitter(SPLITS[1])
    ).dataloaders(range(60), bs=8, num_workers=0),
}


@pytest.mark.parametrize("name", OTHER_LOADERS)
def test_answers_do_not_depend_on_the_loader(name):
    dls = OTHER_LOADERS[name]()
    kind = type(dls.one_batch()[0])
    learn, usual = (learner(one, config={"channels": (4, 4)}) for one in (dls, loaders(bs=3)))
    torch.testing.assert_close(learn.get_preds()[0], usual.get_preds()[0])
    assert list(learn.validate()) == pytest.approx(usual.validate(), abs=1e-5)
    assert type(dls.one_batch()[0]) is kind and not dls.after_batch.fs


def test_a_stock_loader_predicts_and_shows():
    dls = OTHER_LOADERS["stock loader with blocks"]()
    learn = learner(dls)
    preds = learn.get_preds()[0]
    torch.testing.assert_close(learn.predict(41)[2], preds[1])
    torch.testing.assert_close(learn.get_preds(dl=dls.test_dl(range(40, 45)))[0], preds[:5])
    learn.show_results(max_n=2, shuffle=False)
    assert [len(ax.lines[0].get_ydata()) for ax in plt.gcf().axes] == VALID[:2]


@pytest.mark.parametrize("make", [TfmdDL, torch.utils.data.DataLoader])
def test_items_of_one_size_need_no_lengths(make):
    samples = [(x[:, :2], y) for x, y in SAMPLES]
    learn = learner(DataLoaders(make(samples[:40], 8), make(samples[40:], 8)), metrics=accuracy)
    learn.fit_one_cycle(1)
    assert learn.validate()[1] > 0.9


def test_items_that_training_skips_do_not_stop_the_survey():
    def only_the_longest(sample):
        if sample[0].shape[1] < 55:
            raise SkipItemException
        return sample

    train = BucketDL(SAMPLES[:40], 8, shuffle=True, after_item=ItemTransform(only_the_longest))
    learn = learner(DataLoaders(train, BucketDL(SAMPLES[40:], 8)))
    kept = np.concatenate([x for x in XS[:40] if x.shape[1] >= 55], axis=1)
    assert learn.model.stem.mean.flatten().tolist() == pytest.approx(kept.mean(1))


def test_interpolated_items_train():
    learn = learner(loaders(pad=Interpolate(16)), metrics=accuracy)
    learn.fit_one_cycle(1)
    assert learn.validate()[1] == 1


def test_text_blocks():
    from fastai.text.core import BaseTokenizer
    from fastai.text.data import TextBlock

    df = pd.DataFrame({"text": [" ".join(f"w{token}" for token in tokens) for tokens in TOKENS], "label": LABELS})
    blocks = TextBlock.from_df("text", tok=BaseTokenizer(), n_workers=0), CategoryBlock
    getters = [ColReader("text"), ColReader("label")]
    dls = DataBlock(blocks, BucketDL, getters, splitter=IndexSplitter(SPLITS[1])).dataloaders(df, bs=8, num_workers=0)
    learn = learner(dls)
    assert learn.model.stem.embedding.num_embeddings == len(dls.vocab[0])
    torch.testing.assert_close(learn.predict(df.text[43])[2], learn.get_preds()[0][3])


@pytest.mark.parametrize("model", ["cnn", None])
def test_the_rest_of_fastai(model):
    learn = learner(loaders(), model, cbs=MixUp())
    assert learn.summary().startswith("SeqCNN" if model else "SeqRocket")
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=())
    learn.freeze()
    frozen = {name.split(".")[0] for name, weights in learn.model.named_parameters() if not weights.requires_grad}
    assert frozen == ({"body"} if model else set())
    learn.fine_tune(1)
    assert all(weights.requires_grad for weights in learn.model.parameters())
    torch.testing.assert_close(learn.tta(n=1)[0], learn.get_preds()[0])


def test_top_losses_show_the_right_item_beside_each_loss():
    learn = learner(loaders())
    interp = ClassificationInterpretation.from_learner(learn)
    assert interp.confusion_matrix().sum(1).tolist() == np.bincount(LABELS[40:]).tolist()
    interp.plot_top_losses(4)
    for ax, idx in zip(plt.gcf().axes, interp.top_losses(4)[1].tolist(), strict=True):
        loss = -learn.predict(XS[40 + idx])[2][LABELS[40 + idx]].log()
        assert ax.lines[0].get_ydata().tolist() == XS[40 + idx][0].tolist()
        assert ax.get_title().endswith(f"loss: {loss:.3g}")


class Masked(Peak):
    def forward(self, x, mask):
        return super().forward(mask.sum(1, keepdim=True).float())


@pytest.mark.parametrize("model", [Peak, Lens, Masked])
def test_your_own_model_gets_what_it_asks_for(model):
    learn = learner(toy_dls(SeqBlock(PadBatch(with_lens=True))), model())
    assert told(learn) == VALID and told(learn, ds_idx=0) == LENGTHS[:40]
    assert told(learn, dl=learn.dls.test_dl([2, 5, 3])) == [2, 5, 3]


def test_left_padding_is_refused_for_a_model_that_takes_only_lens():
    dls = toy_dls(SeqBlock(PadBatch(side="left")))
    assert told(learner(dls, Masked())) == VALID
    with pytest.raises(ValueError, match="padded on the left"):
        learner(dls, Lens()).validate()


def test_your_own_callback_replaces_ours():
    ours = VarLenCallback(per_step=False)
    assert [cb for cb in learner(toy_dls(), cbs=ours).cbs if isinstance(cb, VarLenCallback)] == [ours]


class Pools(Peak):
    pool = MaskedConcatPool(1)

    def forward(self, x, lens):
        return self.pool(x, lens)


def test_pooled_values_are_the_same_alone_and_in_a_batch():
    xs = [[[1.0]], [[-1.0, -3]], [[1.0] * 5]]
    learn = learner(loaders(xs, np.full((3, 3), 0.5), splits=([0], [1, 2])), Pools())
    assert learn.get_preds()[0][0].tolist() == learn.predict(xs[1])[2].tolist() == [-2, -1, -3]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: learner(loaders(), "resnet"), '"cnn", "rnn", "transformer"'),
        (lambda: learner(loaders(), form="padded"), "take padded data"),
        (lambda: learner(loaders(), "timm/resnet18"), "MelSpec"),
        (lambda: learner(loaders(), "rocket", causal=True), "`causal`"),
        (lambda: learner(loaders(), "rnn", causal=True, config={"bidirectional": True}), "`causal=False`"),
        (lambda: learner(loaders(), Peak), "an instance of"),
        (lambda: learner(loaders(), Peak(), n_out=2), "n_out would set up a built-in model"),
        (lambda: learner(loaders(), Peak(), normalize=True), "SeqNormalize"),
        (lambda: learner(loaders(TOKENS)).predict([1, 9]), "Token id 9"),
        (lambda: learner(toy_dls(SeqBlock(dim=(0, 1)))), "one time axis"),
        (lambda: learner(loaders(TOKENS), normalize=True), "cannot be normalised"),
        (lambda: learner(plain_loaders(BucketDL, [(x, "a") for x, _ in SAMPLES])), "`loss_func` and `n_out`"),
        (lambda: loaders(TOKENS, batch_tfms=SeqNormalize()), "no real-valued input"),
        (lambda: loaders(batch_tfms=SeqNormalize([1, 2, 3], 1)).one_batch(), "3 means"),
        (lambda: SeqNormalize(0, 0), "above 0"),
    ],
)
def test_bad_arguments_say_what_to_do(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()


@pytest.mark.parametrize("fill, bs", [(99, 1), (np.nan, 2)])
def test_statistics_count_no_padding_and_no_validation_item(fill, bs):
    xs, kwargs = [[1.0, 2, 3], [4.0, 5], [70.0]], {"splits": ([0, 1], [2]), "pad": PadBatch(fill, width=6), "bs": bs}
    stem, tfm = learner(loaders(xs, [0, 1, 0], **kwargs)).model.stem, SeqNormalize()
    loaders(xs, [0, 1, 0], batch_tfms=tfm, **kwargs)
    for mean, std in ((stem.mean, stem.std), tfm.stats[0]):
        assert (mean.item(), std.item() ** 2) == pytest.approx((3, 2))


def test_statistics_are_exact_far_from_zero_and_safe_for_a_constant():
    stats = MaskedStats()
    for values in ([1.0, 2, 3], [4.0, 5]):
        data = torch.tensor([[values, [0.1] * len(values)]], dtype=torch.float64) + torch.tensor([[1e9], [0]])
        stats.add(Padded.create(data, [len(values)]))
    assert stats.std.flatten().tolist() == pytest.approx([2**0.5, 1])


@pytest.mark.parametrize("max_items", [None, 10])
def test_statistics_ignore_augmentation_batching_and_seed(max_items):
    plain, augmented = SeqNormalize(max_items=max_items), SeqNormalize(max_items=max_items)
    loaders(batch_tfms=plain)
    dls = loaders(batch_tfms=[augmented, TimeMask(value=0), ChannelMask(1)], item_tfms=TimeCrop(0.1), budget=99, seed=1)
    torch.testing.assert_close(augmented.stats, plain.stats)
    assert dls.train.training and dls.train.epoch == 0 and (dls.train.batch_of(range(40))[0] < -5).any()


@pytest.mark.parametrize("dim", [0, -1])
def test_seq_normalize_standardises_keeps_padding_and_decodes(dim):
    dls = loaders([x.T if dim == 0 else x for x in XS], dim=dim, batch_tfms=SeqNormalize(), with_lens=True)
    batch = dls.train.batch_of(range(40))
    steps = torch.cat(batch[0].unpad(), dim).movedim(dim, 0)
    assert [*steps.mean(0).tolist(), *steps.std(0, correction=0).tolist()] == pytest.approx([0, 0, 1, 1], abs=1e-4)
    assert not batch[0].data.masked_select(~batch[0].data_mask).any()
    np.testing.assert_allclose(dls.decode_batch(batch)[0][0].movedim(dim, -1), XS[0], rtol=1e-5)


def test_repeated_padding_is_normalised_with_its_item():
    dl = BucketDL([torch.tensor([1.0, 3]), torch.ones(4)], before_batch=RepeatPad(), after_batch=SeqNormalize(1, 2))
    assert dl.batch_of([0, 1])[0].tolist() == [0, 1, 0, 1]


def test_seq_normalize_measures_a_stock_loader_without_its_padding():
    samples = [(torch.tensor(x), 0) for x in ([1.0, 2, 3], [4.0, 5])]
    dl = TfmdDL(samples, 2, num_workers=0, before_batch=PadBatch(), after_batch=(tfm := SeqNormalize()))
    assert tfm.stats[0][0].item() == 3 and dl.one_batch()[0][0, 2] == 0


def test_a_model_is_normalised_once_and_only_when_it_is_new_or_you_ask():
    assert not learner(loaders(batch_tfms=SeqNormalize())).model.stem.mean.any()
    assert not learner(loaders(), normalize=False).model.stem.mean.any()
    assert not learner(loaders(), SeqCNN(2, 3)).model.stem.mean.any()
    assert (learner(loaders(), SeqCNN(2, 3), normalize=True).model.stem.mean > 1000).all()


def with_gap(idx):
    xs = [x.copy() for x in XS]
    xs[idx][1, 1] = np.nan
    return xs


def test_nan_in_a_dataset_without_blocks_is_reported_with_its_item():
    def dls(idx):
        return plain_loaders(BucketDL, [(torch.from_numpy(x), y) for x, y in zip(with_gap(idx), LABELS)])

    with pytest.raises(ValueError, match="NaN .* in item 7"):
        learner(dls(7))
    with pytest.raises(ValueError, match="NaN .* in item 7"):
        learner(dls(7), normalize=False).fit(1)
    with pytest.raises(ValueError, match="NaN .* in item 5"):
        learner(dls(45)).validate()


def test_nan_that_the_user_keeps_is_read_as_the_mean():
    learn, xs = learner(loaders(with_gap(7), nan="keep")), with_gap(7)
    learn.fit(1)
    filled = np.where(np.isnan(xs[7]), learn.model.stem.mean.numpy(), xs[7])
    torch.testing.assert_close(learn.predict(xs[7])[2], learn.predict(filled)[2])
    assert learn.get_preds(0, act=itself)[0].isfinite().all()
