"""The learners that a release exports, and the question that each is asked then and now."""

from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import ItemGetter, parent_label
from fastai.learner import Learner
from fastai.metrics import accuracy
from torch import nn

from fastai_varlen import all as varlen
from tests.releases.inputs import MeanOfTokens, checkpoint_tasks, clicks, hourly_table, long_table, series, token_dicts

XS, YS = series()
SMALL = {"channels": (4, 4)}
RECORDING = "audio/a/0.wav"


def arrays(ys=YS, xs=XS, **kwargs):
    return varlen.SeqDataLoaders.from_arrays(xs, ys, bs=8, seed=0, **kwargs)


def checkpoint_learner(name):
    xs, ys, model, config = checkpoint_tasks()[name]
    return varlen.seq_learner(arrays(ys, xs), model, config=config)


def dict_loaders():
    blocks = varlen.DictBlock(pad_keys={"ids": 0}, mask_key="mask"), CategoryBlock
    block = DataBlock(blocks, get_x=ItemGetter(0), get_y=ItemGetter(1))
    return block.dataloaders(token_dicts(), bs=8, num_workers=0)


def stream_loaders():
    pairs = list(zip(XS, YS))
    return varlen.SeqDataLoaders.from_stream(pairs[:40], pairs[40:], n_batches=3, bs=4, buffer_size=16, seed=0)


def seeded_plan():
    plan = varlen.plan_batches([x.shape[-1] for x in XS], 8, shuffle=True, seed=1, epoch=2)
    return [batch.tolist() for batch in plan]


def sequence_learners():
    item_tfms, batch_tfms = [varlen.TimeCrop(), varlen.TimeStretch()], [varlen.SeqNormalize(), varlen.TimeMask()]
    augmented = arrays(item_tfms=item_tfms, batch_tfms=batch_tfms)
    spoken = arrays([list("ab" if y == "odd" else "ba") for y in YS], y_block=varlen.SeqTargetBlock(aligned=False))
    table = varlen.SeqDataLoaders.from_df(long_table(), id_col="id", y_col="y", time_col="t", bs=8, seed=0)
    columns = {"id_col": "id", "time_col": "t", "y_col": "y", "static_cols": ["age", "site"], "cat_cols": "high"}
    hourly = varlen.SeqDataLoaders.from_df(hourly_table(), **columns, freq="1h", missing_flags=True, bs=8, seed=0)
    masked = [varlen.MaskedConv(2, 4, stride=2), varlen.MaskedResBlock(4, 4), varlen.MaskedConcatPool(4)]
    stock = [nn.Conv1d(2, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2)]
    return {
        "hourly": varlen.seq_learner(hourly, config=SMALL),
        "rocket": varlen.seq_learner(arrays(), "rocket", config={"n_features": 168}),
        "amounts": varlen.seq_learner(arrays([900.5 + x.shape[1] for x in XS]), config=SMALL, normalize="item"),
        "layers": varlen.seq_learner(arrays(), varlen.MaskedSequential(*masked, nn.Linear(12, 2)), pack=True),
        "stock": Learner(arrays(), nn.Sequential(*stock)),
        "by_length": varlen.seq_learner(arrays(), varlen.ByLength(varlen.SeqCNN(2, 2, **SMALL))),
        "windowed": varlen.seq_learner(arrays([x[0] > 0 for x in XS], window=8, hop=4), config=SMALL),
        "stream": varlen.seq_learner(stream_loaders(), config=SMALL),
        "cnn": varlen.seq_learner(augmented, config=SMALL | {"norm": "batch"}, metrics=accuracy),
        "rnn": varlen.seq_learner(arrays(pad=varlen.RepeatPad()), "rnn", config={"n_hidden": 4}),
        "transformer": varlen.seq_learner(arrays(pad=varlen.Interpolate(16)), "transformer", config={"n_hidden": 8}),
        "tagger": varlen.seq_learner(arrays([x[0] > 0 for x in XS]), config=SMALL, metrics=accuracy),
        "ctc": varlen.seq_learner(spoken, config=SMALL, metrics=varlen.TokenErrorRate()),
        "table": varlen.seq_learner(table, config=SMALL),
        "dicts": varlen.seq_learner(dict_loaders(), MeanOfTokens()),
    }


def audio_learners():
    mel = varlen.MelSpec(2000, n_fft=64, hop_length=64, n_mels=8)
    shared = {"secs": 0.25, "spec": mel, "bs": 4, "seed": 0, "num_workers": 0}
    whole = DataBlock(
        (varlen.AudioBlock(spec=mel), CategoryBlock), get_items=varlen.get_audio_files, get_y=parent_label
    )
    loaders = {
        "windows": varlen.WindowDataLoaders.from_folder("audio", valid_pct=0.34, **shared),
        "cached": varlen.WindowDataLoaders.from_folder("audio", cache="memory", balance=True, **shared),
        "recordings": whole.dataloaders("audio", bs=2, num_workers=0),
        "clips": varlen.AudioDataLoaders.from_folder("audio", spec=mel, item_tfms=varlen.Gain(6), valid_pct=0.34, bs=2),
    }
    return {name: varlen.seq_learner(dls, config=SMALL) for name, dls in loaders.items()}


def collab_learners():
    def ranking(**kwargs):
        return varlen.ranking_learner(
            varlen.RankingDataLoaders.from_df(clicks(), seed=0, bs=32, export_seen=True, **kwargs), n_factors=4
        )

    train, valid, *_ = varlen.Interactions.from_df(clicks(), time_col="time").split("leave_one_out")
    histories = DataLoaders(varlen.HistoryDL(train, 16, shuffle=True, seed=0), varlen.HistoryDL(valid, 16))
    next_item = varlen.HistoryDataLoaders.from_df(clicks(), time_col="time", seed=0, bs=8, export_seen=True)
    return {
        **{f"next_{name}": varlen.ranking_learner(next_item, name, n_factors=4) for name in ("gru", "transformer")},
        "ranking": ranking(),
        "sampled": ranking(val_n_neg=5, mode="pointwise"),
        "history": varlen.seq_learner(histories, "rnn", config={"n_hidden": 4}),
    }


def ask(name, learn):
    if name in ("windows", "cached"):
        return varlen.predict_recordings(learn, RECORDING)[["a", "b"]].values.tolist()
    if name in ("ranking", "sampled", "next_gru", "next_transformer"):
        return varlen.recommend(learn, [0], k=3)["item"].tolist()
    if name == "windowed":
        return varlen.predict_sequences(learn, XS[-1:])[0].tolist()
    items = {
        "table": long_table().query("id == 0"),
        "hourly": hourly_table().query("id == 0"),
        "recordings": RECORDING,
        "clips": RECORDING,
        "dicts": token_dicts()[3],
        "history": [0, 3, 6],
    }
    return learn.predict(items.get(name, XS[0]))[2].tolist()


def checkpoint_answer(learn):
    return [row.flatten()[:8].tolist() for row in learn.get_preds()[0]]
