"""Streams: every item once, in bounded memory, with any workers, and an exact resume."""

import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import datasets
import numpy as np
import pytest
import torch
from fastai.data.load import SkipItemException
from fasttransform import ItemTransform
from huggingface_hub import HfFileSystem
from torch.utils.data import IterableDataset, get_worker_info

from fastai_varlen.all import StreamDL, TimeCrop, padding_waste
from fastai_varlen.loaders.stream import Stream

N = 230
LENS = np.random.default_rng(0).lognormal(3, 0.8, N).astype(int) + 1


def item(idx):
    return np.full(LENS[idx % N], idx + 1, np.float32), idx


def read():
    return map(item, range(N))


class DividesItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        cuts = (0, N) if info is None or info.num_workers == 1 else (0, 50, N)[info.id :]  # one share is short
        return map(item, range(*cuts[:2]))


class Unseeded(IterableDataset):
    def __iter__(self):
        return map(item, random.SystemRandom().sample(range(N), N))


class Resumable:
    def __init__(self):
        self.at = self.n_read = 0

    def __iter__(self):
        while self.at < N:
            self.at, self.n_read = self.at + 1, self.n_read + 1
            yield item(self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def in_shards():
    rows = {"x": [item(idx)[0] for idx in range(N)], "y": range(N)}
    return datasets.Dataset.from_dict(rows).to_iterable_dataset(num_shards=4)


def pairs(source):
    return Stream(source, lambda row: (np.float32(row["x"]), row["y"]))


def ids(batches):
    return [y.tolist() for _, y in batches]


def flat(batches):
    return [idx for batch in ids(batches) for idx in batch]


@pytest.mark.parametrize("limit", [{"bs": 8}, {"budget": 400}, {"budget": 900, "min_bs": 3, "max_bs": 9}])
def test_a_pass_gives_each_item_once_within_the_limits(limit):
    dl = StreamDL(read, buffer_size=57, shuffle=True, seed=0, **limit)
    first, second = list(dl), list(dl)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(N)) and ids(first) != ids(second)
    for x, y in first:
        assert (x > 0).sum(1).tolist() == LENS[y.numpy()].tolist() and x[:, 0].tolist() == (y + 1).tolist()
        assert x.numel() <= limit.get("budget", np.inf) and limit.get("min_bs", 1) <= len(x) <= limit.get("max_bs", 57)
    assert padding_waste(LENS, ids(first)) < 0.8 * padding_waste(LENS, np.array_split(np.arange(N), len(first)))


@pytest.mark.parametrize("limit", [{"bs": 8}, {"budget": 400}])
@pytest.mark.parametrize("source", [read, DividesItself()])
def test_validation_keeps_the_order_and_knows_its_length(source, limit):
    dl = StreamDL(source, buffer_size=57, num_workers=2, **limit)
    assert len(dl) == len(batches := [batch for batch in dl]) and flat(batches) == list(range(N))  # noqa: C416


def test_epochs_carry_on_into_the_next_pass():
    dl = StreamDL(read, bs=10, n_batches=9, buffer_size=40, shuffle=True)
    epochs = [list(dl) for _ in range(6)]
    assert [len(dl), *map(len, epochs)] == [9] * 7
    seen = flat(batch for epoch in epochs for batch in epoch)
    assert sorted(seen[:N]) == sorted(seen[N : 2 * N]) == list(range(N))
    later = StreamDL(read, bs=10, n_batches=9, buffer_size=40, shuffle=True, seed=dl.seed)
    later.set_epoch(4)
    assert ids(later) == ids(epochs[4])


def test_an_endless_stream_is_read_no_further_than_the_buffer():
    furthest = []
    dl = StreamDL(lambda: (furthest.append(idx) or item(idx) for idx in count()), bs=5, n_batches=30, buffer_size=50)
    for n_given, _ in enumerate(dl):
        assert furthest[-1] <= 5 * n_given + 52


@pytest.mark.parametrize("source", [read, DividesItself(), list(read()), pairs(in_shards())])
def test_workers_share_out_the_items(source):
    assert sorted(flat(StreamDL(source, bs=8, buffer_size=64, shuffle=True, num_workers=2))) == list(range(N))


class IgnoresWorkers(IterableDataset):
    def __iter__(self):
        return read()


def test_a_source_that_cannot_be_strided_or_does_not_shard_is_refused_with_advice_that_works():
    def one_pass(source, **kwargs):
        return sorted(flat(StreamDL(source, bs=8, buffer_size=64, shuffle=True, **{"num_workers": 2} | kwargs)))

    with pytest.raises(ValueError, match="num_workers=1"):
        one_pass(Unseeded())
    with pytest.raises(ValueError, match='sharded="processes"'):
        one_pass(IgnoresWorkers(), sharded=True)
    assert one_pass(Unseeded(), num_workers=1) == one_pass(IgnoresWorkers(), sharded="processes") == list(range(N))
    assert one_pass(DividesItself(), sharded=True) == list(range(N))


def by_index(source, is_valid):
    return source.filter(lambda row, idx: (idx % 5 == 0) == is_valid, with_indices=True)


@pytest.mark.parametrize(
    "split, num_workers",
    [
        (lambda source: (source.skip(40), source.take(40)), 2),
        (lambda source: ((mixed := source.shuffle(seed=1, buffer_size=50)).skip(40), mixed.take(40)), 0),
        (lambda source: ((mixed := source.shuffle(seed=1, buffer_size=50)).take(190), mixed.skip(190)), 2),
        (lambda source: (by_index(source, False), by_index(source, True)), 2),
    ],
)
def test_a_split_by_position_stays_apart_in_every_pass(split, num_workers):
    train, valid = split(in_shards())
    dl = StreamDL(pairs(train), bs=8, buffer_size=64, shuffle=True, num_workers=num_workers)
    held_out = flat(StreamDL(pairs(valid), bs=8, num_workers=num_workers // 2))
    for _ in range(2):
        assert sorted(flat(dl) + held_out) == list(range(N))


def test_a_buffer_draws_by_class_and_by_weight():
    def labelled():
        return ((x, int(idx % 10 == 0)) for x, idx in read())

    counts = Counter(flat(StreamDL(labelled, bs=10, buffer_size=100, shuffle=True, balance=True)))
    assert counts == {0: N / 2, 1: N / 2}
    assert min(flat(StreamDL(read, bs=10, buffer_size=50, shuffle=True, wgts=lambda item: item[1] >= 120))) == 120


def test_transforms_draw_anew_in_each_pass_and_may_skip_items():
    def skip_some(sample):
        if sample[1] % 2 or 40 <= sample[1] < 140:
            raise SkipItemException
        return sample

    dl = StreamDL(read, bs=8, buffer_size=24, shuffle=True, after_item=ItemTransform(skip_some))
    assert sorted(flat(dl)) == [*range(0, 40, 2), *range(140, N, 2)]
    ramps = [(torch.arange(99.0), idx) for idx in range(8)]
    dl = StreamDL(ramps, bs=4, buffer_size=4, shuffle=True, after_item=TimeCrop(0.1, p=1))
    starts = [tuple(x[y.argsort(), 0].tolist()) for _ in range(2) for x, y in dl]
    assert len(set(starts)) == 4


def resumable(make, n_workers=0, **kwargs):
    return StreamDL(make(), budget=400, n_batches=7, buffer_size=60, shuffle=True, num_workers=n_workers, **kwargs)


@pytest.mark.parametrize(
    "make, n_workers",
    [
        (Resumable, 0),
        (Resumable, 2),
        (lambda: list(read()), 0),
        (lambda: pairs(in_shards()), 2),
        (lambda: pairs(in_shards().shuffle(seed=0, buffer_size=20)), 0),
    ],
)
def test_a_state_resumes_exactly_at_any_batch(make, n_workers):
    dl, batches, states = resumable(make, n_workers), [], []
    for _ in range(5):
        for batch in dl:
            batches.append(batch)
            states.append(pickle.loads(pickle.dumps(dl.state_dict())))
    for at in (8, 20) if n_workers else (0, 6, 11, 17, 20, 26):
        resumed = resumable(make, n_workers)
        resumed.load_state_dict(states[at])
        assert len(resumed) == 7 - (at + 1) % 7
        rest = [*resumed, *resumed]
        assert ids(rest)[:8] == ids(batches)[at + 1 : at + 9]


def test_a_source_with_a_state_is_not_read_again():
    dl, resumed = resumable(Resumable, seed=0), resumable(Resumable)
    list(dl), list(dl), list(dl)
    resumed.load_state_dict(state := dl.state_dict())
    source, skipped = resumed.stream.source, state["stream"]["marks"][0]["n_read"]
    source.n_read = 0
    assert ids(islice(resumed, 1)) == ids(islice(dl, 1)) and 0 < skipped == source.at - source.n_read


def test_a_source_without_a_state_is_read_again_and_one_that_changed_is_refused():
    for source in (read, Unseeded()):
        dl, resumed = (resumable(lambda: source) for _ in range(2))  # noqa: B023
        list(dl)
        resumed.load_state_dict(dl.state_dict())
        if source is read:
            assert ids(resumed) == ids(dl)
    with pytest.raises(RuntimeError, match="cannot resume exactly"):
        list(resumed)
    other = resumable(Resumable, 2)
    other.load_state_dict(dl.state_dict())
    with pytest.raises(ValueError, match="same `num_workers`"):
        list(other)
    with pytest.raises(ValueError, match="other items or settings"):
        resumable(Resumable, max_bs=3).load_state_dict(dl.state_dict())


class Wraps(IterableDataset):
    def __init__(self):
        self.items = read()

    def __iter__(self):
        return self.items


def test_what_cannot_be_a_stream_is_refused():
    made = read()
    for source, message in [
        (read(), "only once"),
        (lambda: made, "same map each time"),
        ([], "empty"),
        ("a.csv", "not a str"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            StreamDL(source)
    with pytest.raises(ValueError, match="used up"):
        list(StreamDL(Wraps(), n_batches=3))
    with pytest.raises(TypeError, match="n_batches"):
        len(StreamDL(read, shuffle=True))
    with pytest.raises(TypeError, match="a function of the item"):
        StreamDL(read, shuffle=True, wgts=np.ones(N))


def test_an_error_names_the_item_by_its_place_in_the_stream():
    def one_bad():
        return ((np.ones((2, 3)) if idx == 150 else x, idx) for x, idx in read())

    with pytest.raises(ValueError, match="item 150 of the stream"):
        list(StreamDL(one_bad, bs=8, buffer_size=40, shuffle=True))


def test_a_stream_of_datasets_opens_after_another_thread_has_used_the_hubs_file_system(monkeypatch):
    monkeypatch.setattr(HfFileSystem, "_cache", {})  # which each stream holds, and which a copy would add to
    with ThreadPoolExecutor(1) as pool:
        pool.submit(HfFileSystem).result()
    source = datasets.Dataset.from_dict({"x": [1, 2, 3]}).to_iterable_dataset()
    assert list(Stream(source)) == [{"x": 1}, {"x": 2}, {"x": 3}]
