import errno
import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from fastai_varlen.all import MelSpec, SeqNormalize, WindowCache
from fastai_varlen.audio import blocks as source
from fastai_varlen.audio import cache as cache_module
from fastai_varlen.audio.decode import open_audio
from tests.audio.sounds import SPEC, SR, bird_dls, birds, chirp, in_order, inputs, tone, write


def train_dl(folder="birds", **kwargs):
    return bird_dls(folder, valid_pct=0, drop_last=False, **kwargs).train


def entries():
    return sorted(Path("cache").glob("*.windows"))


@pytest.fixture
def decodes(monkeypatch, tmp_path):
    """A function that gives the files opened for decoding since its last call, by any process."""
    log = tmp_path / "decodes.log"

    def logged(path):
        with log.open("a") as out:
            print(path, file=out)
        return open_audio(path)

    def taken():
        paths = log.read_text().splitlines()
        log.write_text("")
        return paths

    log.touch()
    monkeypatch.setattr(source, "open_audio", logged)
    return taken


@pytest.mark.parametrize("cache", ["cache", "memory"])
@pytest.mark.parametrize("kwargs", [{}, {"random_offsets": True}, {"spec": None}])
def test_each_file_is_decoded_once_and_batches_are_as_without_a_cache(cache, kwargs, workers, decodes):
    plain = train_dl(birds(), **kwargs)
    expected, dl = [inputs(plain), inputs(plain)], train_dl(cache=cache, num_workers=workers, **kwargs)
    decodes()
    assert torch.equal(inputs(dl), expected[0])
    assert len(paths := decodes()) == len(set(paths)) == 9  # building the loader touched the tenth
    assert torch.equal(inputs(dl), expected[1]) and not decodes()


def test_nothing_is_written_by_default_and_a_folder_serves_the_next_run(decodes):
    inputs(train_dl(birds()))
    assert sorted(os.listdir()) == ["birds", "decodes.log"]
    train_dl(cache="cache").fill_cache()
    dl = train_dl(cache="cache")
    decodes()
    assert len(inputs(dl)) == 38 and not decodes()


def test_statistics_do_not_add_a_second_kind_of_entry():
    inputs(train_dl(birds(), cache="cache", random_offsets=True, batch_tfms=SeqNormalize()))
    assert len(entries()) == 10


def test_transforms_that_work_in_place_do_not_reach_the_cache():
    def louder(x):
        return x.add_(1) if x.ndim else x

    dl = train_dl(birds(), cache="memory", item_tfms=louder)
    assert torch.equal(in_order(dl), in_order(dl))


def test_entries_depend_on_every_setting_and_the_format(monkeypatch):
    write("birds/a.wav", chirp(2.2))
    other_spec = MelSpec(SR, n_fft=256, hop_length=128, n_mels=16, top_db=20)
    variants = [{}, {"secs": 0.9}, {"hop_secs": 0.4}, {"tail": "shift"}, {"fill": "repeat"}, {"spec": other_spec}]
    for kwargs in [*variants, {"spec": None}, {"spec": None, "sr": 4000}]:
        assert torch.equal(in_order(train_dl(cache="cache", **kwargs)), in_order(train_dl(**kwargs)))
    monkeypatch.setattr(cache_module, "CACHE_FORMAT", 0)
    in_order(train_dl(cache="cache"))
    assert len(entries()) == 9


@pytest.mark.parametrize("cache", ["cache", "memory"])
def test_a_replaced_file_is_read_anew_even_with_the_same_size_and_date(cache):
    path = write("birds/a.wav", tone(500, 2))
    dl, stat = train_dl(cache=cache), path.stat()
    before = in_order(dl)
    write("new.wav", tone(2500, 2)).replace(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert torch.equal(in_order(dl), in_order(train_dl())) and not torch.equal(in_order(dl), before)


@pytest.mark.parametrize("spec", [SPEC, None])
def test_damaged_entries_are_rebuilt(spec):
    dl = train_dl(birds(secs=(3, 3, 3)), cache="cache", spec=spec)
    expected, sound = in_order(dl), [entry.read_bytes() for entry in entries()]
    flipped = bytearray(sound[2])
    flipped[len(flipped) // 3] ^= 1
    for entry, data in zip(entries(), [b"", sound[1][:-9], flipped, bytes(len(sound[3])), sound[0], b"junk"]):
        entry.write_bytes(data)
    assert torch.equal(in_order(dl), expected) and [entry.read_bytes() for entry in entries()] == sound


def failing_after(n_rows, fail, monkeypatch):
    """Call `fail` when `n_rows` of an entry have been written."""
    checksum = cache_module._checksum
    monkeypatch.setattr(cache_module, "_checksum", lambda *args: fail() if args[1] == n_rows else checksum(*args))


def test_a_kill_leaves_no_entry_and_no_lock_behind(monkeypatch):
    def killed():
        failing_after(3, lambda: os.kill(os.getpid(), signal.SIGKILL), monkeypatch)
        train_dl(cache="cache")

    write("birds/a.wav", chirp(4))
    (process := multiprocessing.get_context("fork").Process(target=killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not entries() and list(Path("cache").glob("*partial"))
    assert torch.equal(in_order(train_dl(cache="cache")), in_order(train_dl()))
    assert len(entries()) == 1 and not list(Path("cache").glob("*partial"))


def test_a_full_disk_warns_once_and_leaves_no_half_entry(monkeypatch, workers):
    def no_space():
        raise OSError(errno.ENOSPC, "No space left on device")

    failing_after(4, no_space, monkeypatch)
    with pytest.warns(UserWarning, match="No space left") as warned:
        dl = train_dl(birds(), cache="cache", num_workers=workers)
        assert torch.equal(in_order(dl), in_order(train_dl())) and len(in_order(dl)) == 38
    assert len(warned) == 1 and len(entries()) == 6 and not list(Path("cache").glob("*partial"))


@pytest.mark.parametrize("folder", ["cache", None])
def test_the_cap_holds_and_the_rest_is_read_directly(folder, workers):
    cache = WindowCache(folder, max_mb=0.06)
    with pytest.warns(UserWarning, match="reached its 0.06 MB") as warned:
        assert torch.equal(in_order(train_dl(birds(), cache=cache, num_workers=workers)), in_order(train_dl()))
    assert len(warned) == 1 and 0.04 < cache.size_mb <= 0.06


def test_clearing_spares_other_files_and_test_sets_and_pickles_hold_nothing():
    dls = bird_dls(cache="cache")
    Path("cache/notes.txt").write_text("mine")
    dls.train.cache.clear()
    assert len(inputs(dls.test_dl(["birds/low/4.flac"]))) == 8 and os.listdir("cache") == ["notes.txt"]
    dl = train_dl(cache="memory")
    dl.fill_cache()
    assert dl.cache.size_mb > 0.1 and len(pickle.dumps(dl.cache)) < 200
    with pytest.raises(NotADirectoryError, match="notes.txt"):
        WindowCache("cache/notes.txt")


def test_a_long_file_is_cached_in_bounded_memory():
    import tracemalloc

    write("birds/a.wav", np.zeros(1200 * SR, np.int16))  # 38 MB as floats
    tracemalloc.start()
    train_dl(cache="cache", secs=5, spec=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6 < 38e6 < entries()[0].stat().st_size
