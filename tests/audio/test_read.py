import os
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import soxr

from fastai_varlen.all import AudioFileError, get_audio_files, read_audio, read_header
from tests.audio.sounds import FORMATS, SR, chirp, claim, cut_off, ramp, tone, write
from tests.toys import run_python


def test_files_are_found_whatever_their_case_and_names_but_not_hidden_ones():
    wanted = ["a/Côte d'Azur 1.WAV", "a/deep/b.Flac", "c.mp3", "d.ogg"]
    for name in [*wanted, "a/._b.wav", ".git/c.wav", "__MACOSX/a/d.wav", "notes.txt", "folder.wav/readme.md"]:
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        Path("top", name).touch()
    assert get_audio_files("top") == [Path("top", name) for name in wanted]
    assert get_audio_files("top", recurse=False) == [Path("top", name) for name in wanted[2:]]
    assert get_audio_files("top", folders="a") == [Path("top", name) for name in wanted[:2]]
    with pytest.raises(FileNotFoundError, match="missing"):
        get_audio_files("missing")


def test_links_are_followed_but_list_no_file_twice_and_yield_to_real_paths():
    real, outside = write("top/z/a.wav", tone(1, 0.1)), write("elsewhere/b.wav", tone(1, 0.1))
    for name, target in {"alias": real.parent, "a.wav": real, "loop": Path("top"), "out": outside.parent}.items():
        Path("top", name).symlink_to(target.resolve())
    assert get_audio_files("top") == [Path("top/out/b.wav"), real]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_depth_has_the_same_scale_and_channels_are_averaged(subtype):
    left = tone(440, 0.1)
    path = write("Ünï cödé.WAV", np.stack([left, left * 0, left / 2], 1), subtype=subtype)
    assert np.allclose(read_audio(path), left[None] / 2, atol=0.01)
    assert np.allclose(read_audio(str(path), mono=False), [left, left * 0, left / 2], atol=0.01)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_part_is_that_slice_of_a_full_decode_up_to_the_very_end(suffix, capfd):
    path = write(f"chirp.{suffix}", chirp(7, 44_100), 44_100)  # longer than a block of the decoder
    whole = read_audio(path)[0].numpy()
    # Two MP3 decoders round differently
    assert np.allclose(whole, sf.read(path, dtype="float32")[0], atol=5e-6 if suffix == "mp3" else 1e-6)
    for start in [*np.random.default_rng(0).integers(len(whole), size=25), *range(len(whole), 260_000, -7001)]:
        part = read_audio(path, start=start, frames=3000)[0].numpy()
        np.testing.assert_allclose(part, whole[start : start + 3000], atol=1e-6)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("old, new", [(48_000, 32_000), (44_100, 32_000), (8000, 22_050), (96_000, 8000), (8001, 8000)])
def test_a_resampled_part_is_that_slice_of_the_resampled_whole(old, new):
    path = write("chirp.wav", chirp(3, old), old, subtype="FLOAT")
    whole = soxr.resample(sf.read(path, dtype="float32")[0], old, new)
    np.testing.assert_allclose(read_audio(path, new)[0], whole, atol=1e-5)
    for start in (0, 7, old + 1235, 3 * old - 1003):
        first, count = int(start * new / old + 0.5), int(2000 * new / old + 0.5)
        part = read_audio(path, new, start=start, frames=2000)[0]
        np.testing.assert_allclose(part, whole[first : first + count], atol=1e-5)


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_a_file_that_ends_early_gives_what_it_has_and_is_named(suffix):
    path = write(f"cut.{suffix}", chirp(6))
    whole = read_audio(path)
    with pytest.warns(UserWarning, match=f"cut.{suffix} ends before"):
        part = read_audio(cut_off(path, 0.6))
    assert 2 * SR < part.shape[1] < 5 * SR and np.allclose(part, whole[:, : part.shape[1]], atol=1e-6)
    assert read_header(path) == read_header(path, verify=True) == (part.shape[1], SR, 1, True)


@pytest.mark.filterwarnings("ignore:.*ends before")
@pytest.mark.parametrize("loud_first", [True, False])
def test_a_variable_rate_mp3_without_its_length_tag_is_read_whole(loud_first, capfd):
    parts = [0.2 * np.random.default_rng(0).standard_normal(44_100), tone(440, 3, 44_100, amplitude=1e-4)]
    path = write(
        "a.mp3",
        np.concatenate(parts if loud_first else parts[::-1]),
        44_100,
        bitrate_mode="VARIABLE",
        compression_level=0.3,
    )
    tagged, data = read_audio(path), path.read_bytes()
    path.write_bytes(data[data.index(b"\xff\xfb", 200) :])
    assert abs(sf.info(path).frames / tagged.shape[1] - 1) > 0.05
    whole = read_audio(path)
    assert np.allclose(
        whole[:, 1105:][:, : tagged.shape[1]], tagged, atol=1e-6
    )  # only the tag tells the encoder's delay
    assert np.allclose(read_audio(path, start=150_000, frames=999), whole[:, 150_000:150_999], atol=1e-6)
    assert read_header(path).frames >= read_header(path, verify=True).frames == whole.shape[1]
    assert not capfd.readouterr().err


def test_a_header_without_a_length_is_counted():
    path = write("stream.flac", chirp(3))
    whole = read_audio(path)
    assert read_header(claim(path, 0)).frames == 3 * SR
    assert np.array_equal(read_audio(path, start=20_000, frames=9000), whole[:, 20_000:])


@pytest.mark.parametrize("frames", [2**36 - 1, 10**9])
def test_a_length_that_the_file_does_not_hold_is_not_believed(frames):
    assert read_header(claim(write("liar.flac", chirp(1)), frames)) == (SR, SR, 1, True)


def test_bad_files_and_arguments_are_named():
    Path("junk.ogg").write_text("not audio")
    write("nan.wav", np.array([0, np.nan]), subtype="FLOAT")
    os.mkdir("folder.wav")
    for name, why in {"junk.ogg": "damaged", "gone.wav": "no such", "nan.wav": "NaN", "folder.wav": "folder"}.items():
        with pytest.raises(AudioFileError, match=f"{name}.*{why}"):
            read_audio(name)
    for wrong in ({"start": 11}, {"start": -1}, {"start": 0.5}, {"frames": -1}, {"sr": 0}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            read_audio(ramp("ten.wav", 10), **wrong)
    with pytest.raises(AudioFileError, match="slow.wav.*absurd rate"):
        read_audio(ramp("slow.wav", 10, sr=1), 32_000)


def test_audio_needs_no_torchaudio_librosa_or_ffmpeg():
    for suffix in FORMATS:
        write(f"a.{suffix}", tone(440, 1))
    code = """
import os, sys
os.environ["PATH"] = ""
sys.modules.update(dict.fromkeys(["torchaudio", "torchcodec", "librosa", "audioread"]))
from fastai_varlen.all import *
print([tuple(MelSpec(16000)(read_audio(file, 16000)).shape) for file in get_audio_files(".")])
"""
    assert run_python(code).strip() == str([(1, 128, 61)] * 4)
