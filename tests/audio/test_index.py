import os
from pathlib import Path

import numpy as np
import pytest

from fastai_varlen.all import AudioFileError, audio_windows
from tests.audio.sounds import SR, chirp, cut_off, ramp, tone, write


@pytest.mark.parametrize(
    "n, tail, starts",
    [
        *((300, tail, [0]) for tail in ("pad", "all", "shift", "drop")),
        *((1000, tail, [0, 250, 500]) for tail in ("pad", "shift", "drop")),
        (1000, "all", [0, 250, 500, 750]),
        (1001, "pad", [0, 250, 500, 750]),
        (1001, "all", [0, 250, 500, 750, 1000]),
        (1001, "shift", [0, 250, 500, 501]),
        (1001, "drop", [0, 250, 500]),
    ],
)
def test_tails(n, tail, starts):
    windows = audio_windows([ramp("a.wav", n)], tail=tail, min_tail_secs=0)
    assert list(windows) == ["path", "start", "frames", "start_secs", "end_secs"]
    assert windows.start.tolist() == starts and windows.frames.tolist() == [min(500, n - at) for at in starts]
    assert windows.end_secs.tolist() == [min(at + 500, n) / 100 for at in starts]


def test_seconds_become_whole_samples_without_drift():
    windows = audio_windows([write("a.wav", tone(440, 1, 22_050), 22_050)], 0.3, 0.1)
    assert windows.start.tolist() == [2205 * at for at in range(8)] and set(windows.frames) == {6615}


def test_any_grid_stays_inside_its_files_and_pad_is_the_fewest_that_cover():
    files, rng = {ramp(f"{n}.wav", n): n for n in (1, 2, 17, 40, 41)}, np.random.default_rng(0)
    for width, hop in rng.integers(1, 25, (12, 2)):
        for tail in ("pad", "all", "shift", "drop"):
            windows = audio_windows(files, width / 100, hop / 100, tail=tail, min_tail_secs=0)
            for path, n in files.items():
                starts, frames = windows.loc[windows.path == path, ["start", "frames"]].to_numpy().T
                assert starts[0] == 0 and (np.diff(starts) > 0).all() and (frames > 0).all()
                assert (starts + frames <= n).all()
                if tail in ("pad", "shift") and hop <= width:
                    assert (starts + frames == n).tolist() == [False] * (len(starts) - 1) + [True]
                if tail in ("shift", "drop"):
                    assert set(frames) == {min(width, n)}


def test_own_starts():
    a, b = ramp("a.wav", 1000), ramp("b.wav", 300)
    windows = audio_windows([a, b], starts={"./a.wav": [7.5, 0.25], b.resolve(): []})
    assert windows[["path", "start", "frames"]].to_numpy().tolist() == [[a, 750, 250], [a, 25, 500]]
    assert audio_windows([a, b], starts=[1]).frames.tolist() == [500, 200]
    with pytest.raises(ValueError, match="4 s is outside b.wav, which lasts 3 s"):
        audio_windows([a, b], starts=[4])
    with pytest.raises(KeyError, match="b.wav"):
        audio_windows([a, b], starts={a: [0]})


def test_a_million_windows_are_compact():
    windows = audio_windows([write("a.wav", np.zeros(10**6, np.int16))], 1 / SR, 1 / SR)
    assert len(windows) == 10**6 and windows.memory_usage(deep=True).sum() < 40e6


def test_bad_files_are_all_named_at_once_and_cost_no_others():
    Path("junk.ogg").write_text("not audio")
    Path("nothing.mp3").touch()
    bad = ["junk.ogg", "nothing.mp3", "gone.wav", write("silent.wav", [])]
    files, names = [*bad[:2], ramp("good.wav", 700), *bad[2:]], "(?s)" + ".*".join(map(str, bad))
    with pytest.warns(UserWarning, match=names) as warned:
        assert audio_windows(files, on_error="skip").path.tolist() == [Path("good.wav")] * 2
    assert len(warned) == 1
    with pytest.raises(AudioFileError, match=names):
        audio_windows(files)


def test_a_wav_that_was_cut_off_is_named_and_indexed_as_far_as_it_goes():
    os.truncate(path := ramp("cut.wav", 1000), path.stat().st_size - 400)
    with pytest.warns(UserWarning, match="cut.wav: 9 s"):
        assert audio_windows([path], 4, 4).frames.tolist() == [400, 400, 100]


def test_an_mp3_that_was_cut_off_is_indexed_as_far_as_it_goes():
    path = cut_off(write("cut.mp3", chirp(10), bitrate_mode="VARIABLE", compression_level=0.5), 0.5)
    with pytest.warns(UserWarning, match="cut.mp3"):
        assert 3 < audio_windows([path], 1).end_secs.max() < 6


@pytest.mark.parametrize("wrong", [{"secs": 0}, {"secs": np.nan}, {"hop_secs": -1}, {"tail": "x"}, {"on_error": "x"}])
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        audio_windows([ramp("a.wav", 10)], **wrong)
