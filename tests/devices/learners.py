"""One small learner of each kind. Each function gives the learner, and an item to predict from."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import parent_label
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, Perplexity, accuracy
from torch import nn

import fastai_varlen.all as varlen
from tests import pretrained_toys
from tests.toys import Bigrams, Tagger, flat, parity

LENGTHS = [5, 89, 8, 9, 6, 12, 90, 9, 84, 7, 11, 10]  # uneven enough for the models to pack
XS = [np.random.default_rng(n).normal(size=(2, n)).astype("f4") for n in LENGTHS]
YS = list(map(parity, LENGTHS))
TOKENS = [np.arange(n) % 7 for n in LENGTHS]
TAGS = [x[0] > 0 for x in XS]
SPLITS = list(range(8)), list(range(8, 12))
SMALL = {"cnn": {"channels": (4, 4)}, "rnn": {"n_hidden": 4}, "transformer": {"n_hidden": 8}}
TASKS = {
    "classes": (XS, YS, {}),
    "values": (XS, [n + 0.5 for n in LENGTHS], {}),
    "tags": (XS, TAGS, {}),
    "tokens": (TOKENS, YS, {}),
    "transcripts": (
        XS,
        [list("ab" if n % 2 else "b") for n in LENGTHS],
        {"y_block": partial(varlen.SeqTargetBlock, aligned=False)},
    ),
}
CLICKS = pd.DataFrame(
    [(u, i, u + i) for u in range(8) for i in range(12) if (u + i) % 2], columns=["user", "item", "time"]
)


def arrays(xs=XS, ys=YS, y_block=None, **kwargs):
    kwargs |= {} if y_block is None else {"y_block": y_block()}
    return varlen.SeqDataLoaders.from_arrays(
        xs, ys, splits=SPLITS, seed=0, **({} if "budget" in kwargs else {"bs": 4}), **kwargs
    )


def built_in(model="cnn", task="classes", config=None, loaders=None, **kwargs):
    xs, ys, options = TASKS[task]
    dls = arrays(xs, ys, **options, **(loaders or {}))
    return varlen.seq_learner(dls, model, config=SMALL.get(model, {}) | (config or {}), **kwargs), xs[0]


def augmented(cbs=MixUp, **kwargs):
    batch_tfms = [varlen.SeqNormalize(), varlen.TimeMask(), varlen.ChannelMask()]
    loaders = {"item_tfms": [varlen.TimeCrop(), varlen.TimeStretch()], "batch_tfms": batch_tfms, "budget": 250}
    return built_in(config={"norm": "batch"}, loaders=loaders, cbs=cbs, metrics=[accuracy, F1Score()], **kwargs)


def scaled(model, config=None, task="values", **kwargs):
    learn, x = built_in(model, task, config, {"static": LENGTHS}, normalize="item", **kwargs)
    return learn, (x, 5)


class Steps(Tagger):
    """Takes a batch in any form."""

    def forward(self, x):
        if isinstance(x, nn.utils.rnn.PackedSequence):
            return x._replace(data=self.layer(x.data))
        return self.layer(x.values if isinstance(x, varlen.Flat) else x)


def in_form(form):
    return varlen.seq_learner(arrays(XS, TAGS), Steps(2), form=form), XS[0]


class MeanOfTokens(nn.Embedding):
    def forward(self, batch):
        mask = batch["mask"]["ids"][..., None]
        return (super().forward(batch["ids"]) * mask).sum(1) / mask.sum(1)


def record(n):
    return {"ids": np.arange(n) % 7, "name": f"number {n}"}


def dicts(**kwargs):
    dblock = DataBlock(
        (varlen.DictBlock(pad_keys={"ids": 0}, mask_key="mask"), CategoryBlock), get_x=record, get_y=parity
    )
    return varlen.seq_learner(dblock.dataloaders(LENGTHS, bs=4), MeanOfTokens(7, 2), **kwargs), 5


def text(n):
    return {"input_ids": np.arange(n) % 7, "labels": np.arange(n) % 7}


def language_model(**kwargs):
    block = varlen.DictBlock(pad_keys={"input_ids": 0, "labels": -100}, side="left")
    dls = DataBlock(block, get_x=text).dataloaders(LENGTHS, bs=4)
    return varlen.seq_learner(dls, Bigrams(7), metrics=[Perplexity(), accuracy], **kwargs), 5


def stock_loader():
    dblock = DataBlock(
        (varlen.SeqBlock(pad=varlen.PadBatch(with_lens=True)), CategoryBlock), dl_type=TfmdDL, get_x=flat, get_y=parity
    )
    return varlen.seq_learner(dblock.dataloaders(LENGTHS, bs=4), config=SMALL["cnn"]), 5


def recordings():
    for at in range(6):
        Path("audio", "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        tone = np.sin(np.arange(600 + 100 * at) * (0.3 + at % 2)) / 2
        noise = np.random.default_rng(at).normal(0, 0.02, len(tone))  # empty bands would hold only the FFT's rounding
        soundfile.write(f"audio/{'ab'[at % 2]}/{at}.wav", tone + noise, 2000)
    return varlen.MelSpec(2000, n_fft=64, hop_length=64, n_mels=8)


def windows(in_batch=False):
    spec = {"batch_tfms": recordings(), "sr": 2000} if in_batch else {"spec": recordings()}
    dls = varlen.WindowDataLoaders.from_folder("audio", secs=0.25, valid_pct=0.34, bs=4, seed=0, **spec)
    return varlen.seq_learner(dls, config=SMALL["cnn"]), None


def whole_recordings():
    blocks = varlen.AudioBlock(spec=recordings()), CategoryBlock
    dls = DataBlock(blocks, get_items=varlen.get_audio_files, get_y=parent_label).dataloaders("audio", bs=2)
    return varlen.seq_learner(dls, config=SMALL["cnn"]), Path("audio/a/0.wav")


def clips():
    augmentations = [varlen.AddNoise(10), varlen.Gain(3), varlen.TimeShift(0.05)]
    spec = recordings()
    dls = varlen.AudioDataLoaders.from_folder(
        "audio", sr=2000, valid_pct=0.34, bs=2, seed=0, batch_tfms=[*augmentations, spec]
    )
    return varlen.seq_learner(dls, config=SMALL["cnn"]), Path("audio/a/0.wav")


def with_static(model):
    static = pd.DataFrame({"age": LENGTHS, "site": YS})
    return varlen.seq_learner(arrays(static=static), model, config=SMALL.get(model)), (XS[0], static.iloc[0])


def stream(ys=YS, **kwargs):
    pairs = list(zip(XS, ys))
    dls = varlen.SeqDataLoaders.from_stream(pairs[:8], pairs[8:], n_batches=2, bs=4, seed=0, **kwargs)
    return varlen.seq_learner(dls, config=SMALL["cnn"]), XS[1]


def histories(model=None, **kwargs):
    dls = varlen.HistoryDataLoaders.from_df(CLICKS, time_col="time", bs=4, seed=0, **kwargs)
    return varlen.ranking_learner(dls, model, n_factors=8), None


def pretrained(kind, **kwargs):
    build, make = pretrained_toys.KINDS[kind]
    return varlen.seq_learner(
        pretrained_toys.loaders(make, "left" if kind == "causal" else "right"), build(), **kwargs
    ), 7


def ranking(**kwargs):
    return varlen.ranking_learner(varlen.RankingDataLoaders.from_df(CLICKS, seed=0, bs=16, **kwargs), n_factors=4), None


def loose_histories():
    train, valid, *_ = varlen.Interactions.from_df(CLICKS, time_col="time").split("leave_one_out")
    dls = DataLoaders(
        varlen.HistoryDL(train, 16, shuffle=True, max_len=None), varlen.HistoryDL(valid, 16, max_len=None)
    )
    return varlen.seq_learner(dls, "rnn", config=SMALL["rnn"], loss_func=CrossEntropyLossFlat()), [1, 3]


def plain(task="classes", **kwargs):
    """A model of stock layers, which knows nothing of lengths, in a plain `Learner`."""
    xs, ys, _ = TASKS[task]
    body = [nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU()]
    head = (
        [nn.Conv1d(4, 2, 1), Tagger(2)] if task == "tags" else [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2)]
    )
    return Learner(arrays(xs, ys), nn.Sequential(*body, *head), **kwargs), xs[0]


def forecast():
    dls = varlen.SeqDataLoaders.from_arrays(XS, window=8, horizon=2, bs=32)
    return varlen.seq_learner(dls, "cnn", config=SMALL["cnn"]), XS[1]


def backbone():
    dls = varlen.AudioDataLoaders.from_folder("audio", spec=recordings(), valid_pct=0.34, bs=2)
    return varlen.seq_learner(dls, "timm/test_resnet", config={"pretrained": False}), Path("audio/a/0.wav")


def answer(learn, name, item):
    """What a user would ask of that kind of learner, as a tensor."""
    with learn.no_bar():
        if "ranking" in name:
            return torch.tensor(varlen.recommend(learn, histories=[[1, 3], [0, 2]], k=3)["score"].tolist())
        if name == "sliding windows":
            return varlen.predict_sequences(learn, [np.tile(item, 20)])[0]
        if item is None:
            return torch.tensor(varlen.predict_recordings(learn, "audio/a/0.wav")[["a", "b"]].values)
        return learn.predict(item)[2]


LEARNERS = {
    "cnn": built_in,
    "rnn for values": partial(built_in, "rnn", "values", loaders={"pad": varlen.RepeatPad()}),
    "transformer for tokens": partial(built_in, "transformer", "tokens", loaders={"pad": varlen.PadBatch(side="left")}),
    "tagger": partial(built_in, task="tags", metrics=accuracy),
    "ctc": partial(built_in, "rnn", "transcripts", metrics=varlen.TokenErrorRate()),
    "augmented": augmented,
    "scaled, with static values": partial(scaled, "cnn"),
    **{form: partial(in_form, form) for form in ("jagged", "packed", "flat")},
    "cropped tagger": partial(built_in, task="tags", loaders={"pad": varlen.PadBatch(max_len=8), "budget": 40}),
    "resized tagger": partial(built_in, task="tags", loaders={"pad": varlen.Interpolate(8)}),
    "sliding windows": partial(built_in, loaders={"window": 32}),
    "scaled by item": partial(built_in, normalize="item"),
    "labels for windows": partial(built_in, task="tags", loaders={"window": 4, "window_label": "last"}),
    "forecast": forecast,
    "default": lambda: (varlen.seq_learner(arrays()), XS[0]),
    "stock layers": plain,
    "stock layers for tags": partial(plain, "tags", metrics=accuracy),
    "timm backbone": backbone,
    "rocket": partial(built_in, "rocket"),
    "static values": partial(with_static, "cnn"),
    "stream": stream,
    "stream of tags": partial(stream, TAGS, pad=varlen.PadBatch(max_len=8)),
    "dicts": dicts,
    "language model": language_model,
    "language model in one row": partial(language_model, pack=True),
    "dicts, regrouped": partial(dicts, pack=True, form="dict"),
    "pretrained, for classes": partial(pretrained, "sequence classification", pack=True),
    "pretrained, causal": partial(pretrained, "causal"),
    "pretrained, for speech": partial(pretrained, "ctc"),
    "stock loader": stock_loader,
    "windows": windows,
    "spectrograms in the batch": partial(windows, in_batch=True),
    "whole recordings": whole_recordings,
    "clips": clips,
    "ranking": ranking,
    "ranking by histories": histories,
    "ranking by histories, sampled": partial(histories, "transformer", n_neg=3, val_n_neg=3),
    "pointwise ranking": partial(ranking, mode="pointwise", val_n_neg=3),
    "loose histories": loose_histories,
}
