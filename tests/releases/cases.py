"""The learners that a release exports, and the question that each is asked then and now."""

from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import ItemGetter, parent_label
from fastai.metrics import accuracy

from fastai_varlen import all as varlen
from tests.releases.inputs import MeanOfTokens, checkpoint_tasks, clicks, long_table, series, token_dicts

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


def seeded_plan():
    plan = varlen.plan_batches([x.shape[-1] for x in XS], 8, shuffle=True, seed=1, epoch=2)
    return [batch.tolist() for batch in plan]


def sequence_learners():
    item_tfms, batch_tfms = [varlen.TimeCrop(), varlen.TimeStretch()], [varlen.SeqNormalize(), varlen.TimeMask()]
    augmented = arrays(item_tfms=item_tfms, batch_tfms=batch_tfms)
    spoken = arrays([list("ab" if y == "odd" else "ba") for y in YS], y_block=varlen.SeqTargetBlock(aligned=False))
    table = varlen.SeqDataLoaders.from_df(long_table(), id_col="id", y_col="y", time_col="t", bs=8, seed=0)
    return {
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
    }
    return {name: varlen.seq_learner(dls, config=SMALL) for name, dls in loaders.items()}


def collab_learners():
    def ranking(**kwargs):
        return varlen.ranking_learner(varlen.RankingDataLoaders.from_df(clicks(), seed=0, bs=32, **kwargs), n_factors=4)

    train, valid, *_ = varlen.Interactions.from_df(clicks(), time_col="time").split("leave_one_out")
    histories = DataLoaders(varlen.HistoryDL(train, 16, shuffle=True, seed=0), varlen.HistoryDL(valid, 16))
    return {
        "ranking": ranking(),
        "sampled": ranking(val_n_neg=5, mode="pointwise"),
        "history": varlen.seq_learner(histories, "rnn", config={"n_hidden": 4}),
    }


def ask(name, learn):
    if name in ("windows", "cached"):
        return varlen.predict_recordings(learn, RECORDING)[["a", "b"]].values.tolist()
    if name in ("ranking", "sampled"):
        return varlen.recommend(learn, [0], k=3)["item"].tolist()
    items = {
        "table": long_table().query("id == 0"),
        "recordings": RECORDING,
        "dicts": token_dicts()[3],
        "history": [0, 3, 6],
    }
    return learn.predict(items.get(name, XS[0]))[2].tolist()
