import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import parent_label

from fastai_varlen.all import (
    AudioFileError,
    WindowBlock,
    aggregate_windows,
    get_audio_files,
    play_audio,
    predict_recordings,
    read_audio,
    seq_learner,
    show_scores,
    show_windows,
)
from tests.audio.sounds import SPEC, SR, FirstSample, bird_dls, birds, chirp, claim, write
from tests.toys import itself, quiet, run_python, toy_learner


def scored(path, *scores):
    """A recording whose windows of a second get these scores from `FirstSample`."""
    return write(path, np.repeat(scores, SR), subtype="PCM_24")


@pytest.fixture
def predict():
    learn = toy_learner(bird_dls(spec=None, hop_secs=1), FirstSample())
    return lambda files, **kwargs: predict_recordings(learn, files, act=itself, **kwargs)


def test_windows_add_up_to_files(predict, workers):
    files = [scored("z.wav", 0.1, 0.9), scored("a.wav", 0.3)]
    windows = predict(files, agg=None, num_workers=workers, bs=2)
    assert list(windows) == ["path", "start_secs", "end_secs", "prediction", "high", "low"]
    assert windows.iloc[:, :4].to_numpy().tolist() == [
        [files[0], 0, 1, "low"],
        [files[0], 1, 2, "high"],
        [files[1], 0, 1, "low"],
    ]
    assert np.allclose(windows.high, [0.1, 0.9, 0.3])
    for agg, expected in (("max", [0.9, 0.3]), ("mean", [0.5, 0.3])):
        table = predict(files, agg=agg)
        assert table.path.tolist() == files and np.allclose(table.high, expected)
        pd.testing.assert_frame_equal(aggregate_windows(windows, agg), table)


def test_topk_is_taken_for_each_class(predict):
    table = predict([scored("a.wav", 0.1, 0.9, 0.7, 0.2), scored("b.wav", 0.3)], agg="topk", k=2)
    assert np.allclose(table[["high", "low"]], [[0.8, 0.85], [0.3, 0.7]]) and table.prediction.tolist() == ["low"] * 2


def test_bad_and_repeated_files_keep_their_rows_and_shift_nothing(predict):
    Path("junk.wav").write_text("not audio")
    write("nan.wav", np.full(99, np.nan), subtype="FLOAT")
    files = ["junk.wav", scored("a.wav", 0.8), "nan.wav", "gone.ogg", str(scored("b.wav", 0.3, 0.3)), Path("a.wav")]
    with pytest.warns(UserWarning, match="junk.wav|nan.wav"):
        table = predict(files)
    assert table.path.tolist() == files
    np.testing.assert_allclose(table.high, [np.nan, 0.8, np.nan, np.nan, 0.3, 0.8], atol=1e-5)
    assert table.prediction.isna().tolist() == [True, False, True, True, False, False]
    with pytest.warns(UserWarning, match="junk.wav"):
        assert predict("junk.wav").high.isna().tolist() == [True]
    for bad in ("junk.wav", "nan.wav"):
        with pytest.raises(AudioFileError, match=bad):
            predict(["a.wav", bad], on_error="raise")


def test_no_files_give_an_empty_table(predict):
    Path("none").mkdir()
    assert list(predict([])) == ["path", "prediction", "high", "low"] and not len(predict("none", agg=None))


def test_windows_past_the_real_end_do_not_count(predict, workers):
    path = claim(write("liar.flac", np.full(SR * 3 // 2, 0.75)), 6 * SR)
    with pytest.warns(UserWarning, match="liar.flac"):
        assert predict(path, agg=None, num_workers=workers).end_secs.tolist() == [1, 1.5]
        assert predict(path).high.tolist() == [0.75]


def test_an_export_predicts_in_a_new_process_and_holds_nothing_of_the_training_files():
    write("new.ogg", chirp(3, 22_050), 22_050)
    dblock = DataBlock((WindowBlock(1, spec=SPEC), CategoryBlock), get_y=parent_label)
    expected = []
    for at, dls in enumerate([bird_dls(cache="cache", balance=True), dblock.dataloaders(get_audio_files(birds()))]):
        learn = quiet(seq_learner(dls))
        learn.path = Path()
        learn.export(f"{at}.pkl")
        expected.append(predict_recordings(learn, "new.ogg").high[0])
        assert b".flac" not in Path(f"{at}.pkl").read_bytes()
    shutil.rmtree("birds"), shutil.rmtree("cache")
    code = """
from fastai.learner import load_learner
learners = [load_learner(f"{at}.pkl") for at in range(2)]
from fastai_varlen.all import predict_recordings
print(*(predict_recordings(learn, ["new.ogg"]).high[0] for learn in learners))
"""
    assert np.allclose(list(map(float, run_python(code).split())), expected) and not Path("cache").exists()


def test_plots_and_playback(predict):
    path = scored("a.wav", 0.1, 0.9, 0.5)
    windows = predict([path, scored("b.wav", 0.3)], agg=None)
    line = show_scores(windows, "a.wav", max_n=1).lines[0]
    assert line.get_xdata().tolist() == [0.5, 1.5, 2.5] and line.get_label() in ("high", "low")
    with pytest.raises(ValueError, match="as `path`"):
        show_scores(windows)
    _, real, padding = show_windows(path, 2, 1.5).collections
    assert [bar[:, 0].tolist() for bar in (*real.get_segments(), *padding.get_segments())] == [
        [0, 2],
        [1.5, 3],
        [3, 3.5],
    ]
    assert play_audio(path, 1, 2).data == read_audio(path, start=SR, frames=SR).play().data
    with pytest.raises(ValueError, match="lasts 3 s"):
        play_audio(path, 4)
