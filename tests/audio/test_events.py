import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from fastai_varlen.all import (
    TensorAudio,
    WindowDataLoaders,
    aggregate_windows,
    audio_windows,
    detect_events,
    predict_recordings,
    read_audio,
    seq_learner,
    show_scores,
)
from tests.audio.sounds import SPEC, SR, FirstSample, bird_dls, birds, chirp, ramp, tone, write
from tests.toys import itself, quiet, toy_learner

SPANS = {"start_col": "start_secs", "end_col": "end_secs"}


def scores(hop=1, secs=1, path="a.wav", **classes):
    starts = hop * np.arange(len(next(iter(classes.values()))))
    return pd.DataFrame({"path": path, "start_secs": starts, "end_secs": starts + secs, **classes})


def rows(events):
    return events.drop(columns="path").to_numpy().tolist()


@pytest.mark.parametrize("hop_secs", [1, 0.5])
@pytest.mark.parametrize("agg", ["mean", "max", "topk"])
def test_a_few_more_samples_hardly_move_a_files_score(agg, hop_secs):
    learn = toy_learner(bird_dls(birds(secs=(1, 1, 1)), spec=None, hop_secs=hop_secs), FirstSample())
    samples = np.repeat([0.87, 0.05], [SR // 2 if hop_secs < 1 else SR, SR])
    files = [write(f"{n}.wav", samples[:n]) for n in (SR, SR + 5)]
    table = predict_recordings(learn, files, agg=agg, act=itself, min_tail_secs=0)
    np.testing.assert_allclose(table[["high", "low"]], [[0.87, 0.13]] * 2, atol=0.002)
    unweighted = predict_recordings(learn, files[1], act=itself, weighted=False, min_tail_secs=0)
    assert unweighted.high[0] == pytest.approx(0.46, abs=1e-3)


@pytest.mark.parametrize("tail", ["pad", "shift", "all"])
def test_a_recorder_that_runs_20_ms_over_adds_no_window(tail):
    files = [ramp(f"minute/{n}.wav", n, sr=1000) for n in (59_980, 60_020)]
    assert audio_windows(files, 5, 5, tail=tail).groupby("path", observed=True).size().tolist() == [12, 12]
    dls = WindowDataLoaders.from_folder("minute", hop_secs=5, tail=tail, valid_pct=0)
    learn = toy_learner(dls, FirstSample())
    assert [len(predict_recordings(learn, files, agg=None, min_tail_secs=secs)) for secs in (None, 0)] == [24, 25]
    assert dls.train.n == 24


def test_a_multi_label_prediction_is_the_labels_over_the_threshold():
    files = [write(f"{at}.wav", np.full(SR, score), subtype="FLOAT") for at, score in enumerate((-0.8, 0.5, 2.0))]
    dls = WindowDataLoaders.from_df(pd.DataFrame({"f": files, "y": [["a"], ["path"], []]}), secs=1, valid_pct=0)
    learn = toy_learner(dls, FirstSample())
    for learn.loss_func.thresh, expected in ((0.8, [["path"], [], ["a"]]), (0.5, [["path"], ["a", "path"], ["a"]])):
        windows = predict_recordings(learn, files, agg=None)
        assert windows.prediction.tolist() == expected == [list(learn.predict(file)[0]) for file in files]
        assert predict_recordings(learn, files).prediction.tolist() == aggregate_windows(windows).prediction.tolist()
        assert aggregate_windows(windows).prediction.tolist() == expected
    assert aggregate_windows(pd.read_csv(io.StringIO(windows.to_csv(index=False)))).prediction.tolist() == expected
    assert predict_recordings(learn, files, threshold={"a": 0.1}).prediction.tolist() == [["a"]] * 3
    assert set(detect_events(windows).label) == {"a", "path"}


def test_waveforms_score_as_their_files_do(workers):
    learn = quiet(seq_learner(bird_dls(birds(secs=(1, 1, 1)))))
    samples = (np.stack([chirp(2.2, 16_000), tone(99, 2.2, 16_000)], 1) * 2**15).astype(np.int16)
    path, floats = write("a.wav", samples, 16_000), samples / 2**15
    forms = [(samples, 16_000), TensorAudio(floats.T, sr=16_000), {"array": floats, "sampling_rate": 16_000}]
    table = predict_recordings(learn, [path, *forms, read_audio(path, SR).numpy()[0]], num_workers=workers)
    assert table.path.tolist() == [path, 1, 2, 3, 4] and np.ptp(table.low) < 1e-4
    assert predict_recordings(learn, torch.tensor(floats.T), sr=16_000).low[0] == pytest.approx(table.low[0])
    for wrong, message in ((np.zeros((32, 999)), "list of waveforms"), (np.zeros(99, int), "full scale")):
        with pytest.raises((ValueError, TypeError), match=message):
            predict_recordings(learn, wrong)


def test_events_are_thresholded_then_merged_then_filtered():
    table = scores(owl=[0.9, 0.6, 0.5, 0.7, 0, 0, 0.8], wren=[0, 0.3, 0, 0, 0, 0, 0])
    assert rows(detect_events(table)) == [["owl", 0, 2, 0.9], ["owl", 3, 4, 0.7], ["owl", 6, 7, 0.8]]
    assert rows(detect_events(table, merge_secs=1, min_secs=3)) == [["owl", 0, 4, 0.9]]
    assert rows(detect_events(table, {"owl": 0.85, "wren": 0.2})) == [["owl", 0, 1, 0.9], ["wren", 1, 2, 0.3]]
    assert rows(detect_events(scores(0.1, 0.1, owl=[1] * 30), min_secs=3)) == [["owl", 0, pytest.approx(3), 1]]
    for none in (detect_events(table, 0.95), detect_events(table[:0])):
        assert list(none) == ["path", "label", "start_secs", "end_secs", "score"] and not len(none)


@pytest.mark.parametrize("overlap", ["max", "mean"])
def test_events_are_the_runs_of_moments_over_the_threshold(overlap):
    rng = np.random.default_rng(0)
    for _ in range(20):
        secs, hop = rng.integers(1, 5, 2)
        parts = {path: scores(hop, secs, path, owl=rng.random(15)) for path in "ba"}
        unread = pd.DataFrame({"path": ["c"]})
        events = detect_events(pd.concat([*parts.values(), unread]).sample(frac=1).assign(site="x"), overlap=overlap)
        for path, table in parts.items():
            moments, own = np.arange(15 * hop + secs) + 0.5, events[events.path == path]
            over = [table.owl[(table.start_secs < at) & (at < table.end_secs)].agg(overlap) > 0.5 for at in moments]
            edges = np.flatnonzero(np.diff([0, *over, 0]))
            assert own[["start_secs", "end_secs"]].to_numpy().ravel().tolist() == edges.tolist()


def test_a_sliver_of_audio_starts_no_event_and_mistakes_are_refused():
    table = scores(5, 5, owl=[0, 0.9]).assign(end_secs=[5, 5.003])
    assert not len(detect_events(table))
    for wrong, message in (
        ({"threshold": {"bat": 1}}, "'bat'"),
        ({"min_secs": -1}, "min_secs"),
        ({"threshold": "1"}, "number"),
    ):
        with pytest.raises(ValueError, match=message):
            detect_events(table, **wrong)
    with pytest.raises(ValueError, match="agg=None"):
        detect_events(aggregate_windows(table))


def test_scores_are_drawn_over_the_spectrogram_with_the_true_spans():
    path = write("top/a.wav", np.concatenate([np.zeros(40 * SR), tone(2000, 1), np.zeros(39 * SR)]))
    spans = pd.DataFrame({"path": ["a.wav", "a.wav", "b.wav"], "label": ["$x^$", "_bat", "owl"], "start_secs": 40.0})
    table = scores(path=path, **{"$x^$": np.arange(80) == 40})
    for ax in (
        show_scores(table, spans=spans.assign(end_secs=41)),
        show_scores(
            table.assign(path=0), spans=spans[:2].drop(columns="path").assign(end_secs=41), audio=read_audio(path)
        ),
    ):
        ax.figure.canvas.draw()
        image, (left, right, *_) = ax.images[0].get_array(), ax.images[0].get_extent()
        loud = left + np.flatnonzero(image.max(0) > -50) / image.shape[1] * (right - left)
        np.testing.assert_allclose(loud[[0, -1]], [40, 41], atol=0.1)
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$x^$", "_bat"]
        assert [bars.get_paths()[0].get_extents().intervalx.tolist() for bars in ax.collections] == [[40, 41]] * 2
    assert show_scores(table, start_secs=38, end_secs=44).get_xlim() == (38, 44)
    assert not show_scores(table.assign(path="gone.wav"), ctx=plt.subplots()[1]).images


def test_a_trained_model_finds_the_calls_in_a_soundscape():
    rng, calls = np.random.default_rng(0), []
    for name in "abcd":
        sound = 0.05 * rng.standard_normal(24 * SR)
        for label, hz in (("owl", 600), ("wren", 2500)):
            for start in np.arange(0, 24, 4) + rng.uniform(0, 1.5, 6):
                call = tone(hz * rng.uniform(0.95, 1.05), rng.uniform(0.8, 1.5), amplitude=rng.uniform(0.1, 0.3))
                sound[int(start * SR) :][: len(call)] += call
                calls.append((f"{name}.wav", label, start, start + len(call) / SR))
        write(f"{name}.wav", sound)
    calls = pd.DataFrame(calls, columns=["path", "label", "start_secs", "end_secs"])
    dls = WindowDataLoaders.from_df(
        calls[:36], secs=0.5, spec=SPEC, valid_pct=0, bs=16, seed=0, cache="memory", **SPANS
    )
    learn = quiet(seq_learner(dls, config={"channels": (16, 16)}))
    learn.fit(3, 0.01)
    events = detect_events(predict_recordings(learn, "d.wav", agg=None)).sort_values(["label", "start_secs"])
    assert events.label.tolist() == calls.label[36:].tolist()
    np.testing.assert_allclose(events[list(SPANS.values())], calls[list(SPANS.values())][36:], atol=0.6)
