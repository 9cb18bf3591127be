"""A pickle knows its store, a killed write leaves nothing for long, and a cast changes no value in silence."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from fastai.learner import load_learner

from fastai_varlen.all import Ragged, SeqDataLoaders, seq_learner
from fastai_varlen.items import ragged as ragged_module

ITEMS = [np.full(n, n, "f4") for n in (3, 1, 4, 2, 5)]
EVEN = [np.full(3, n, "f4") for n in range(5)]


def as_lists(items):
    return [item.tolist() for item in items]


def without_checksum():
    meta = json.loads(Path("store/ragged.json").read_text())
    del meta["checksum"]
    Path("store/ragged.json").write_text(json.dumps(meta))


@pytest.mark.parametrize("delete", [True, False], ids=["deleted", "overwritten"])
@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("items", [ITEMS, EVEN], ids=["other lengths", "the same lengths"])
def test_pickled_loaders_refuse_another_store(items, checksum, delete):
    Ragged.write(items, "store")
    checksum or without_checksum()
    pickled = pickle.dumps(SeqDataLoaders.from_arrays(Ragged.load("store"), list("abbab"), bs=2))
    assert len(list(pickle.loads(pickled).train)) == 2
    delete and shutil.rmtree("store")
    Ragged.write(items[::-1], "store", overwrite=True)
    checksum or without_checksum()
    with pytest.raises(ValueError, match="written anew"):
        pickle.loads(pickled)


def test_the_same_items_written_again_still_open_and_a_missing_store_is_named():
    pickled = pickle.dumps(Ragged.write(ITEMS, "store")[1:])
    Ragged.write(ITEMS, "store", overwrite=True)
    assert as_lists(pickle.loads(pickled)) == as_lists(ITEMS[1:])
    shutil.rmtree("store")
    with pytest.raises(FileNotFoundError, match="put it back"):
        pickle.loads(pickled)


def test_a_pickle_without_a_fingerprint_opens(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ragged_module._Buffer, "__reduce__", lambda self: (type(self), (self.file,)))
        pickled = pickle.dumps(Ragged.write(ITEMS, "store"))
    assert as_lists(pickle.loads(pickled)) == as_lists(ITEMS)
    Ragged.write(ITEMS[1:], "store", overwrite=True)
    with pytest.raises(ValueError, match="written anew"):
        pickle.loads(pickled)


def test_an_export_needs_no_store():
    seq_learner(SeqDataLoaders.from_arrays(Ragged.write(ITEMS, "store"), list("abbab"), bs=2)).export("model.pkl")
    shutil.rmtree("store")
    with load_learner("model.pkl").no_bar() as learn:
        assert learn.predict(ITEMS[0])[0] in "ab"


def write_until_killed(name, started):
    def items():
        yield ITEMS[0]
        started.set()
        signal.pause()

    Ragged.write(items(), name)


@pytest.mark.parametrize("name", ["store", "other [1]"])
def test_the_next_write_clears_a_killed_one_and_spares_a_live_one(name):
    context = multiprocessing.get_context("fork")
    writer = context.Process(target=write_until_killed, args=(name, started := context.Event()), daemon=True)
    writer.start()
    assert started.wait(60)
    Ragged.write(ITEMS, "store")
    assert len(list(Path().glob(".*.partial"))) == 1
    os.kill(writer.pid, signal.SIGKILL)
    writer.join()
    Path(".notes.0123abcd.partial").mkdir()  # not ours
    Path(".store.0123abcd.partial").mkdir()  # as the first release left them
    Ragged.write(ITEMS, "store", overwrite=True)
    assert sorted(os.listdir()) == [".notes.0123abcd.partial", "store"]


def test_a_mapped_store_is_overwritten_where_open_files_cannot_be_deleted(monkeypatch):
    def as_on_windows(path, **kwargs):
        raise PermissionError(f"{path} is in use")

    old = Ragged.write(ITEMS, "store")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", as_on_windows)
        new = Ragged.write(old[::-1], "store", overwrite=True)
    assert as_lists(new) == as_lists(old)[::-1] == as_lists(ITEMS[::-1])
    new.save("store", overwrite=True)
    assert sorted(os.listdir("store")) == ["offsets.3.npy", "ragged.json", "values.3.npy"]


CASTS = {
    "write": lambda items, dtype: Ragged.write(items, "store", dtype=dtype, overwrite=True),
    "from_list": lambda items, dtype: Ragged.from_list(items, dtype=dtype),
    "astype": lambda items, dtype: Ragged.from_list(items).astype(dtype),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize(
    "dtype, misfit, fit",
    [
        ("u1", 300, 255),
        ("u1", -1, 0.0),
        ("i8", 2.0**63, -5.0),
        ("i2", np.nan, 7),
        ("f2", 1e5, np.inf),
        ("?", 2, 1),
        ("f4", 1j, 2),
    ],
)
def test_a_dtype_that_cannot_hold_a_value_is_refused(cast, dtype, misfit, fit):
    with pytest.raises(ValueError, match="Item 1 holds"):
        cast([[0], [0, misfit]], dtype)
    assert as_lists(cast([[0], [0, fit]], dtype)) == [[0], [0, fit]]


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_cutting_off_fractions_is_refused(cast):
    with pytest.raises(ValueError, match="fractions"):
        cast([[1.5]], "i2")
    assert as_lists(cast([[2.0]], "i2")) == [[2]]
