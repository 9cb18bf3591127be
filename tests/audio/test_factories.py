import io
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import MultiCategoryBlock
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.metrics import accuracy

from fastai_varlen.all import (
    AddNoise,
    AudioDataLoaders,
    SeqTargetBlock,
    WindowDataLoaders,
    check_loader,
    predict_recordings,
    seq_learner,
)
from tests.audio.encode import RECORDINGS, encode
from tests.audio.sounds import SPEC, SR, birds, ramp, tone, write
from tests.toys import quiet

both = pytest.mark.parametrize("factory", [AudioDataLoaders, WindowDataLoaders], ids=["clips", "windows"])
SPANS = {"start_col": "from", "end_col": "to"}


def load(factory, table, **kwargs):
    """Files of one window each, in the order of the table."""
    table = pd.read_csv(io.StringIO(table)) if isinstance(table, str) else table
    for name in table.iloc[:, 0].dropna():
        ramp(name, 500)
    return factory.from_df(table, **{"valid_pct": 0, "shuffle": False, "seed": 0, **kwargs})


def hissing(hz, secs):
    return tone(hz, secs) + 0.02 * np.random.default_rng(1).standard_normal(secs * SR)


def targets(dl):
    return dl.batch_of(range(dl.n))[1].tolist()


@both
def test_a_class_of_phone_memos_is_read_and_any_other_file_is_named(factory):
    for at in range(2):
        write(f"top/low/{at}.wav", tone(500, 1)), encode(f"top/high/{at}.m4a", tone(2500, 1), SR, "aac")
    strays = [Path("top/other/a.dss")]
    for stray in (*strays, Path("top/export.pkl"), Path("top/README.md"), Path("top/high/notes.txt")):
        stray.parent.mkdir(exist_ok=True), stray.write_text("?")
    with pytest.warns(UserWarning, match="(?s)1 file.*a.dss") as warned:
        dls = factory.from_folder("top", valid_pct=0)
    assert (dls.vocab, dls.train.n, list(dls.skipped), len(warned)) == (["high", "low"], 4, strays, 1)


def test_all_nine_kinds_of_recording_make_one_set():
    shutil.copytree(RECORDINGS[0].parent, "all")
    dl = AudioDataLoaders.from_folder("all", sr=SR, valid_pct=0, with_lens=True).train
    assert dl.batch_of(range(9))[0].lens.tolist() == dl.lens.tolist()
    np.testing.assert_allclose(dl.lens / SR, [int(path.stem[-2]) for path in dl.items.path], atol=0.15)


def test_clips_train_export_and_predict_from_paths_and_waveforms():
    Path(birds(), "low/junk.mp3").write_text("not audio")
    with pytest.warns(UserWarning, match="junk.mp3"):
        settings = {"bs": 4, "seed": 0, "cache": True, "on_error": "skip"}
        dls = AudioDataLoaders.from_folder("birds", spec=SPEC, item_tfms=AddNoise(30), **settings)
    check_loader(dls.train, max_batches=2, num_workers=0)
    learn = quiet(seq_learner(dls, metrics=accuracy))
    learn.fit(5, 0.01)
    learn.export()
    assert learn.validate()[1] == 1 and b".flac" not in Path("birds/export.pkl").read_bytes()
    loaded, files = load_learner("birds/export.pkl"), ["birds/low/4.flac", "birds/low/junk.mp3", hissing(2500, 1)]
    with pytest.warns(UserWarning, match="junk.mp3"):
        table = predict_recordings(loaded, files)
    assert table.path.tolist() == [*files[:2], 2] and table.prediction.fillna("").tolist() == ["low", "", "high"]
    assert table.low[0] == pytest.approx(float(loaded.predict(files[0])[2][1]), abs=1e-5)
    assert predict_recordings(loaded, files[0], agg=None).iloc[0, 1:4].tolist() == [0, 4.2, "low"]

    medley = np.concatenate([hissing(500, 2), hissing(2500, 1)])
    slid = predict_recordings(loaded, medley, agg=None, secs=1, hop_secs=1)
    assert slid[["start_secs", "prediction"]].to_numpy().tolist() == [[0, "low"], [1, "low"], [2, "high"]]
    with pytest.warns(UserWarning, match="waveform broken.*NaN"):
        table = predict_recordings(loaded, {"broken": np.full(999, np.nan), "fine": files[0]})
    assert table.path.tolist() == ["broken", "fine"] and table.prediction.isna().tolist() == [True, False]


def test_clips_split_by_group_and_take_a_budget_in_seconds():
    dls = AudioDataLoaders.from_folder(
        birds(), spec=SPEC, group_func=lambda path: path.stem, test_pct=0.2, budget_secs=5, seed=0
    )
    assert sum(len(set(dl.items.group)) for dl in dls.loaders) == 5 and dls.test.n == 2
    assert 3 < max(len(x) * x.shape[-1] for x, _ in dls.train) * SPEC.frame_secs <= 5
    assert dls.test_dl("birds/low").n == 5 and targets(dls.test_dl(dls.test.items, with_labels=True)) == [0, 1]
    with pytest.raises(TypeError, match="`secs=`"):
        AudioDataLoaders.from_folder("birds", secs=5)


@pytest.mark.parametrize("cells", [["abba", "b a"], [list("abba"), list("b a")]], ids=["text", "lists"])
def test_transcripts_keep_their_repeats(cells):
    table = pd.DataFrame({"file": ["a.wav", "b.wav"], "text": cells})
    dls = load(AudioDataLoaders, table, y_block=SeqTargetBlock(aligned=False))
    assert list(dls.vocab) == [" ", "a", "b"] and [row[:3] for row in targets(dls.train)] == [[1, 2, 2], [2, 0, 1]]


COMPETITION = """file,primary,secondary,fold,rating,start
a.wav,owl,"['wren', 'bat']",0,4.5,dawn
b.wav,wren,[],1,3.0,dusk
,,,,,
c.wav,bat,"['bat']",2,,noon
"""


@both
def test_secondary_labels_a_fold_and_the_other_columns(factory):
    labels = {"label_col": ["primary", "secondary"], "fold_col": "fold"}
    dls = load(factory, COMPETITION, fold=1, **labels)
    assert (targets(dls.train), targets(dls.valid)) == ([[1, 1, 1], [1, 0, 0]], [[0, 0, 1]])
    assert dls.valid.items[["primary", "rating", "start_given"]].to_numpy().tolist() == [["wren", 3, "dusk"]]
    dls = load(factory, COMPETITION, fold=1, label_wgts=(1, 0.25), balance=True, shuffle=True, **labels)
    assert list(dls.vocab) == ["bat", "owl", "wren"] and targets(dls.train) == [[0.25, 1, 0.25], [1, 0, 0]]
    learn = quiet(seq_learner(dls))
    learn.fit(1)
    learn.show_results(ds_idx=0, shuffle=False)
    assert any("bat 0.25" in ax.get_title() for ax in plt.gcf().axes)
    learn.export()
    loaded = load_learner("export.pkl")
    assert predict_recordings(loaded, "a.wav").prediction[0] == list(loaded.predict("a.wav")[0])


@both
def test_a_column_for_each_class_soft_or_hard(factory):
    columns = {"label_col": ["wren", "owl"]}
    dls = load(factory, "f,wren,owl\na.wav,1,\nb.wav,,\nc.wav,1,1\n", **columns)
    assert list(dls.vocab) == ["wren", "owl"] and targets(dls.train) == [[1, 0], [0, 0], [1, 1]]
    soft = "f,wren,owl\na.wav,0.5,0\nb.wav,0.25,1\n"
    dls = load(factory, soft, y_block=MultiCategoryBlock, **columns)
    assert list(dls.vocab) == ["wren", "owl"] and targets(dls.train) == [[0.5, 0], [0.25, 1]]
    dls = load(factory, soft, **columns)
    assert not hasattr(dls, "vocab") and targets(dls.train) == [[0.5, 0], [0.25, 1]]
    dicts = pd.DataFrame({"f": ["a.wav", "a.wav", "b.wav"], "y": [{"owl": 0.5}, {"owl": 0.75}, {"wren": 1}]})
    assert targets(load(factory, dicts).train) == [[0.75, 0], [0, 1]]


def test_a_column_that_differs_between_spans_follows_them():
    csv = "f,y,from,to,site,sure\na.wav,owl,0,2,x,0.9\na.wav,wren,1,2,x,0.4\n"
    items = load(WindowDataLoaders, csv, secs=1, hop_secs=1, **SPANS).train.items
    assert items.sure.tolist() == [[0.9], [0.9, 0.4], [], [], []] and set(items.site) == {"x"}
    assert load(WindowDataLoaders, csv, secs=1, start_col="from").train.items.sure.tolist() == [0.9, 0.4]


@both
def test_folders_named_after_the_sets_are_the_split(factory):
    def sets(**kwargs):
        dls = factory.from_folder("top", **kwargs)
        assert dls.vocab == ["high", "low"]
        return [sorted(path.parts[1] for path in dl.items.path) for dl in dls.loaders]

    birds("top/train", secs=[0.1] * 5), birds("top/Test", secs=[0.1]), write("top/Test/unknown.wav", tone(9, 0.1))
    assert sets() == [["train"] * 8, ["train"] * 2, ["Test"] * 2] == sets(n_folds=5, fold=1)
    birds("top/val", secs=[0.1])
    assert sets() == [["train"] * 10, ["val"] * 2, ["Test"] * 2]
    with pytest.raises(ValueError, match="valid_pct"):
        sets(valid_pct=0.5)
    for name in ("train", "bus"):
        write(f"vehicles/{name}/a.wav", tone(9, 0.1))
    assert factory.from_folder("vehicles", valid_pct=0).vocab == ["bus", "train"]


@both
def test_top_losses_name_the_file_and_the_offset(factory):
    folder, cut = birds("$x^$", secs=(1, 2, 3)), {"secs": 1} if factory is WindowDataLoaders else {}
    dls = factory.from_folder(
        folder, spec=SPEC, valid_pct=0.67, seed=0, label_func=lambda p: f"${p.parent.name}^$", **cut
    )
    interp = Interpretation.from_learner(quiet(seq_learner(dls)))
    interp.plot_top_losses(3)
    plt.gcf().canvas.draw()
    for ax, row in zip(plt.gcf().axes, interp.top_losses(3, items=True)[2].itertuples(), strict=True):
        where = f"\n{row.start_secs:g} to {row.end_secs:g} s" if cut else ""
        assert ax.get_title().startswith(f"{row.path.parent.name}/{row.path.name}{where}\ntarget: {row.label}")
    assert torch.isfinite(interp.losses).all()
