import os
import pickle
import socket
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile as sf

from fastai_varlen.all import AudioFileError, audio_windows, get_audio_files, read_audio, read_header
from fastai_varlen.audio import decode as packets
from tests.audio.encode import RECORDINGS, encode, join, plain_decode
from tests.audio.sounds import SR, bird_dls, chirp, cut_off, tone, write

NO_NOISE = {"aac_pns": "0", "aac_coder": "fast"}


def assert_parts_are_slices(path, atol=1e-6, n=7):
    whole = read_audio(path, mono=False).numpy()
    assert read_header(path, verify=True).frames == whole.shape[1]
    for start in np.linspace(1, whole.shape[1] - 99, n).astype(int):
        part = read_audio(path, start=start, frames=3000, mono=False)
        np.testing.assert_allclose(part, whole[:, start : start + 3000], atol=atol)
    return whole


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_what_phones_browsers_and_recorders_leave_has_its_true_length(path, capfd):
    secs = int(path.stem[-2])
    whole = assert_parts_are_slices(path, atol=0.01 if path.suffix == ".m4a" else 1e-6, n=4)
    assert audio_windows([path], 1).end_secs.max() == pytest.approx(secs, abs=0.15)
    assert whole.shape[1] == read_header(path).frames and whole.std() > 0.01 and not capfd.readouterr().err


@pytest.mark.parametrize(
    "name, codec, options, atol",
    [
        ("a.mp3", "libmp3lame", {}, 1e-6),
        ("a.ogg", "vorbis", {"strict": "-2"}, 1e-6),
        ("vorbis.webm", "vorbis", {"strict": "-2"}, 1e-6),
        ("a.opus", "libopus", {"compression_level": "0"}, 1e-6),
        ("live.webm", "libopus", {"compression_level": "0", "muxer": {"live": "1"}}, 1e-6),
        ("speech.opus", "libopus", {"compression_level": "0", "b": "12k", "application": "voip"}, 0.01),
        ("a.m4a", "aac", NO_NOISE, 1e-6),
        ("a.aac", "aac", NO_NOISE, 1e-6),
        ("a.mka", "aac", NO_NOISE, 1e-6),
        ("lossless.m4a", "alac", {}, 0),
        ("mp3_inside.wav", "libmp3lame", {}, 1e-6),
    ],
)
def test_a_part_is_that_slice_of_a_full_decode(name, codec, options, atol):
    sr = 48_000 if codec == "libopus" else 24_000
    path = encode(name, [left := chirp(7, sr), left[::-1]], sr, codec, **options)
    whole = assert_parts_are_slices(path, atol)
    assert whole.shape[1] / sr == pytest.approx(7, abs=0.1)
    if "speech" not in name:
        np.testing.assert_allclose(whole, plain_decode(path)[:, : whole.shape[1]], atol=0.01)


def test_noise_that_aac_draws_anew_keeps_its_level():
    path = encode("a.m4a", chirp(6, 44_100), 44_100, "aac")
    whole, part = read_audio(path)[0, 4 * 44_100 :][:40_000], read_audio(path, start=4 * 44_100, frames=40_000)[0]
    assert 0 < (part - whole).std() < 2 * 0.05
    assert float(part.diff().std()) == pytest.approx(float(whole.diff().std()), rel=0.02)


def test_opus_keeps_the_rate_that_it_was_recorded_at():
    path = write("a.opus", original := tone(200, 6, 16_000), 16_000, format="OGG", subtype="OPUS")
    assert read_header(path)[:2] == (sf.info(path).frames, 16_000)
    assert np.corrcoef(assert_parts_are_slices(path, atol=0.01)[0], original)[0, 1] > 0.99


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_joined_files_are_read_to_the_end(suffix):
    low, high = write(f"low.{suffix}", tone(500, 5)), write(f"high.{suffix}", tone(2000, 3))
    whole = assert_parts_are_slices(join(f"all.{suffix}", low, high, low))[0]
    assert 13 <= len(whole) / SR < 13.7  # the encoders' padding stays in
    assert [np.abs(np.fft.rfft(whole[at * SR :][:SR])).argmax() for at in (2, 6, 11)] == [500, 2000, 500]


@pytest.mark.parametrize("suffix", ["flac", "aiff", "rf64", "caf", "au"])
def test_joined_lossless_files_are_refused(suffix):
    long, short = write(f"long.{suffix}", chirp(60)), write(f"short.{suffix}", chirp(1))
    assert read_header(long).frames == 60 * SR
    for at, parts in enumerate([(long, long), (long, short), (short, long), (long, short, long)]):
        with pytest.raises(AudioFileError, match="joins several"):
            read_header(join(f"{at}.{suffix}", *parts))


@pytest.mark.parametrize("name, codec", [("a.opus", "libopus"), ("a.ogg", "vorbis")])
def test_a_stream_whose_timestamps_start_late_is_read_whole(name, codec):
    samples, options = [chirp(2.01, 48_000)] * 2, {"strict": "-2"}
    late = assert_parts_are_slices(encode(name, samples, 48_000, codec, start=240_000, **options), n=3)
    usual = read_audio(encode(f"usual{name}", samples, 48_000, codec, **options), mono=False)
    np.testing.assert_allclose(late, usual, atol=1e-6)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac"])
def test_a_tag_in_front_is_passed_over(suffix):
    bare, tag = write(f"a.{suffix}", chirp(1)), b"ID3\3\0\0\0\0\1\0" + bytes(128)
    assert np.array_equal(assert_parts_are_slices(join(f"b.{suffix}", tag, tag, bare)), read_audio(bare))


def test_joined_mp3s_may_differ_in_cover_art_and_channels_but_not_in_rate():
    covered = next(path for path in RECORDINGS if "cover" in path.name)
    stereo = write("stereo.mp3", np.stack([tone(500, 1, 44_100)] * 2, 1), 44_100)
    assert assert_parts_are_slices(join("a.mp3", covered, stereo, covered)).shape[1] / 44_100 == pytest.approx(
        9.1, 0.01
    )
    with pytest.raises(AudioFileError, match="b.mp3.*44100 Hz and at 8000 Hz"):
        read_header(join("b.mp3", covered, write("slow.mp3", chirp(3))))


@pytest.mark.parametrize("name", ["a.ogg", "a.mp3", "a.opus", "a.webm", "a.m4a"])
def test_damage_in_the_middle_is_named_and_the_rest_is_read(name):
    if name in ("a.ogg", "a.mp3"):
        write(name, chirp(12))
    else:
        encode(name, chirp(12), SR, *(["aac"] if name == "a.m4a" else ["libopus"]))
    data = bytearray(Path(name).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = np.random.default_rng(0).bytes(2000)
    with pytest.warns(UserWarning, match=name):
        audio = read_audio(join(name, bytes(data)), SR)
    assert audio.shape[1] > 5 * SR and (name not in ("a.ogg", "a.m4a") or audio.shape[1] == 12 * SR)


def test_a_cut_off_m4a_is_indexed_as_far_as_it_goes_or_named():
    playable = cut_off(encode("a.m4a", chirp(6), SR, "aac", muxer={"movflags": "faststart"}), 0.5)
    with pytest.warns(UserWarning, match="a.m4a"):
        assert 2 < audio_windows([playable], 1).end_secs.max() < 4
    with pytest.raises(AudioFileError, match="b.m4a.*damaged"):
        read_header(cut_off(encode("b.m4a", chirp(6), SR, "aac"), 0.5))


def test_a_video_gives_its_audio_track_or_says_that_it_has_none():
    for name, has_audio in (("loud.mp4", True), ("mute.mp4", False)):
        with av.open(name, "w") as out:
            picture, sound = out.add_stream("mpeg4", 1, width=16, height=16), has_audio and out.add_stream("aac", SR)
            out.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode(None)])
            if sound:
                frame = av.AudioFrame.from_ndarray(tone(500, 2)[None], "fltp", "mono")
                frame.sample_rate, frame.pts = SR, 0
                out.mux([*sound.encode(frame), *sound.encode(None)])
    assert read_audio("loud.mp4").shape == (1, 2 * SR)
    with pytest.raises(AudioFileError, match="mute.mp4.*no audio track"):
        read_audio("mute.mp4")


@pytest.mark.parametrize("suffix", ["m3u8", "m4a", "mp3"])
def test_a_playlist_is_refused_and_nothing_that_it_names_is_opened(suffix):
    encode("part.aac", chirp(1), SR, "aac")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/part.aac"
        lists = [
            *(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{to}\n#EXT-X-ENDLIST\n" for to in (address, "part.aac")),
            "ffconcat version 1.0\nfile part.aac\n",
        ]
        for at, text in enumerate(lists):
            Path(f"{at}.{suffix}").write_text(text)
            with pytest.raises(AudioFileError, match=f"{at}.{suffix}"):
                read_audio(f"{at}.{suffix}")
        with pytest.raises(AudioFileError, match="no such file"):
            read_audio(address)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a name")
def test_a_name_is_never_taken_for_an_address_or_a_pattern():
    for name in ("concat:a.mp3", "06:30 50%d.mp3"):
        write("a.mp3", tone(500, 2)).rename(name)
        assert read_audio(name).shape == (1, 2 * SR)


def test_other_files_are_named_unless_they_are_plainly_no_audio():
    for name in ("a.M4A", "b.webm", "notes.txt", "export.pkl", "c.dss", "d.dss"):
        Path(name).touch()
    with pytest.warns(UserWarning, match="(?s)2 file.*c.dss.*d.dss") as warned:
        assert get_audio_files(".") == [Path("a.M4A"), Path("b.webm")]
    assert len(warned) == 1


def test_packets_are_counted_once_also_for_a_spawned_worker(monkeypatch):
    header = read_header(path := write("one/a.mp3", chirp(6)))
    sent = pickle.dumps(bird_dls("one", valid_pct=0).train)
    packets.FILE_FACTS.clear()
    monkeypatch.setattr(packets, "_mapped", None)
    pickle.loads(sent)
    assert read_header(path) == header and read_audio(path, start=5 * SR).shape == (1, SR)


@pytest.mark.parametrize("amplitude", [0.5, 1e-4])
def test_channels_that_cancel_are_refused_and_one_can_be_picked(amplitude):
    left = tone(440, 1, amplitude=amplitude)
    moment = write("b.wav", np.stack([np.tile(left, 3), np.concatenate([left, -left, left])], 1), subtype="FLOAT")
    assert not read_audio(moment, start=SR, frames=SR).any()
    path = write("a.wav", np.stack([left, -0.9 * left], 1), subtype="FLOAT")
    with pytest.raises(AudioFileError, match="a.wav.*opposite phase.*channel=0"):
        read_audio(path, start=99, frames=999)
    np.testing.assert_allclose(read_audio(path, channel=1)[0], -0.9 * left)
    with pytest.raises(ValueError, match="a.wav has 2 channel"):
        read_audio(path, channel=2)


def test_a_level_is_that_of_the_whole_recording_and_silence_stays_silent():
    path = write("a.wav", np.concatenate([tone(440, 1, amplitude=0.02), tone(440, 1, amplitude=0.002)]))
    whole = read_audio(path, level_db=-20)
    assert float(whole.std()) == pytest.approx(0.1, rel=1e-3)
    np.testing.assert_allclose(read_audio(path, start=SR, level_db=-20), whole[:, SR:])
    assert not read_audio(write("none.wav", np.zeros(99)), level_db=-20).any()
    with pytest.raises(ValueError, match="level_db"):
        read_audio(path, level_db=20)


def test_a_wav_is_read_past_stale_sizes_and_joins_but_not_into_its_tags():
    short, whole = write("short.wav", chirp(3)[:SR]), write("whole.wav", chirp(3))
    stale = join("stale.wav", short.read_bytes()[:44], whole.read_bytes()[44:])
    assert np.array_equal(assert_parts_are_slices(stale), read_audio(whole))
    assert read_header(join("joined.wav", short, whole)).frames / SR == pytest.approx(4, abs=0.01)
    for trailer in (b"ID3" + b"picture" * 999, bytes(9999)):
        assert read_header(join("tagged.wav", short, trailer)).frames == SR
    with pytest.raises(AudioFileError, match="mixed.wav.*joins several"):
        read_header(join("mixed.wav", short, write("fast.wav", chirp(1), 2 * SR)))
