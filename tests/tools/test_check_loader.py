import itertools
import random

import numpy as np
import pytest
import torch
from fastai.data.load import SkipItemException

from fastai_varlen.all import BucketDL, PadBatch, PlannedDL, RepeatPad, SeqDataLoaders, SequenceDL, check_loader
from tests.toys import LENGTHS, flat, toy_dls

ITEMS = [(torch.tensor([float(i)]), i % 2) for i in range(30)]
SEQS = [(flat(n), n % 2) for n in LENGTHS]


class SkipsSevens(PlannedDL):
    def create_item(self, idx):
        if idx == 7:
            raise SkipItemException
        return super().create_item(idx)


SOUND = {
    "planned": lambda: [PlannedDL(ITEMS, 4, shuffle=True, drop_last=True), PlannedDL(ITEMS, 4)],
    "bare items": lambda: [PlannedDL(list(range(9)), 4), PlannedDL([1], 4, shuffle=True)],
    "random items": lambda: [PlannedDL(ITEMS, 4, shuffle=True, after_batch=lambda x: x + torch.rand(1))],
    "skipped items": lambda: [SkipsSevens(ITEMS, 10, shuffle=True, seed=0)],
    "sequence": lambda: [SequenceDL(SEQS, 8, shuffle=True), SequenceDL(SEQS, 8, before_batch=RepeatPad())],
    "bucket": lambda: [BucketDL(SEQS, 8, shuffle=True, lens=LENGTHS), BucketDL(SEQS, budget=200, with_lens=True)],
    "left": lambda: [BucketDL(SEQS, 8, shuffle=True, mix=0, before_batch=PadBatch(side="left", with_lens=True))],
    "block": lambda: toy_dls().loaders,
    "arrays": lambda: SeqDataLoaders.from_arrays(*zip(*SEQS), bs=8).loaders,
}


@pytest.mark.parametrize("name", SOUND)
def test_our_loaders_pass(name):
    for place, dl in enumerate(SOUND[name]()):
        assert check_loader(dl, num_workers=0 if place else 2) is None


class EmptyPlan(PlannedDL):
    def plan(self, epoch):
        return []


class OffByOne(PlannedDL):
    def plan(self, epoch):
        return self.cut(np.arange(1, self.n + 1))


class GlobalShuffle(PlannedDL):
    def plan(self, epoch):
        return self.cut(np.random.permutation(self.n))


class Frozen(PlannedDL):
    def plan(self, epoch):
        return self.cut(self.random().permutation(self.n))


class Forgetful(PlannedDL):
    def __init__(self, dataset, scale=2, **kwargs):
        super().__init__(dataset, **kwargs)


class Compounding(PlannedDL):
    def __init__(self, dataset, scale=2, **kwargs):
        self.scale = scale * 2
        super().__init__(dataset, **kwargs)

    def fetch(self, idxs):
        x, y = super().fetch(idxs)
        return x * self.scale, y


class WrongLen(PlannedDL):
    def __len__(self):
        return self.n // self.bs


class LosesBatches(PlannedDL):
    def fetch(self, idxs):
        return None if len(idxs) == 2 else super().fetch(idxs)


class Subsamples(PlannedDL):
    def plan(self, epoch):
        return super().plan(epoch)[1:]


class CutSorts(PlannedDL):
    def cut(self, order):
        return [np.sort(idxs) for idxs in super().cut(order)]


class ExtraRows(PlannedDL):
    def fetch(self, idxs):
        return tuple(field.repeat_interleave(3, 0) for field in super().fetch(idxs))


class Squeezes(PlannedDL):
    def fetch(self, idxs):
        return tuple(field.squeeze() for field in super().fetch(idxs))


class FetchSorts(PlannedDL):
    def fetch(self, idxs):
        return super().fetch(np.sort(idxs))


class FetchReverses(PlannedDL):
    def fetch(self, idxs):
        return super().fetch(idxs[::-1])


class Adds(PlannedDL):
    def fetch(self, idxs):
        x, y = super().fetch(idxs)
        return x + self.addend(), y


class RunningGenerator(Adds):
    def prepare_dataset(self):
        self.generator = self.random()

    def addend(self):
        return self.generator.random()


class KnowsItsProcess(Adds):
    def addend(self):
        return torch.utils.data.get_worker_info() is None


class CountsBatches(Adds):
    def before_iter(self):
        self.count = 0

    def addend(self):
        self.count += 1
        return self.count


class CostsItems(PlannedDL):
    def batch_costs(self, plan):
        return np.ones(self.n)


class DictBatches(PlannedDL):
    def fetch(self, idxs):
        x, y = super().fetch(idxs)
        return {"x": x}, y


class HoldsGenerator(PlannedDL):
    def prepare_epoch(self, epoch):
        self.numbers = (number for number in itertools.count())


class NeedsItems(PlannedDL):
    def prepare_dataset(self):
        self.largest = max(x for x, _ in self.dataset)


class KeepsWeights(PlannedDL):
    def __init__(self, dataset, weights=None, **kwargs):
        self.weights = np.ones(len(dataset)) if weights is None else weights
        super().__init__(dataset, **kwargs)


BROKEN = {
    EmptyPlan: "planning: The plan has no batches",
    OffByOne: r"planning: .*\[30\]",
    GlobalShuffle: "planning: Epoch 0 was planned in two ways",
    Frozen: "shuffling: ",
    Forgetful: "TypeError: Forgetful takes `scale` and does not keep it",
    Compounding: "cloning: A clone gives other batches",
    WrongLen: "length: `len` is 7, but 8",
    LosesBatches: "length: A pass does not give the 8",
    Subsamples: "coverage: ",
    CutSorts: "imposed order: ",
    ExtraRows: r"rows: A batch of 4 item\(s\) has the shapes \[\(12, 1\)",
    Squeezes: "rows: A batch of 1 item",
    FetchSorts: "row order: The rows",
    FetchReverses: "row order: The rows",
    RunningGenerator: "repeating: Two passes",
    KnowsItsProcess: "workers: 2 workers gave other batches",
    CountsBatches: "resuming: A resumed pass differs",
    CostsItems: "costs: `batch_costs`",
    DictBatches: "decoding: RecursionError",
    HoldsGenerator: "pickling: TypeError: cannot pickle 'generator'",
    NeedsItems: "exporting: ValueError",
    KeepsWeights: "exporting: `weights` has an entry for each item",
}


@pytest.mark.parametrize("cls", BROKEN, ids=lambda cls: cls.__name__)
def test_each_fault_is_named(cls):
    with pytest.raises(AssertionError, match=BROKEN[cls]):
        check_loader(cls(ITEMS, bs=4, shuffle=True, seed=0), num_workers=2 * (cls is KnowsItsProcess))


def test_the_loader_and_the_generators_are_left_as_they_were():
    dl, untouched = (BucketDL(SEQS, 8, shuffle=True, seed=0, epoch=3, num_workers=0) for _ in range(2))
    rest, expected = iter(dl), iter(untouched)
    next(rest), next(expected)
    state, names = dl.state_dict(), set(vars(dl))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    check_loader(dl)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert (dl.state_dict(), set(vars(dl)), dl.fake_l.num_workers) == (state, names, 0)
    torch.testing.assert_close([*rest, *dl], [*expected, *untouched])


def test_even_a_broken_loader_is_left_as_it_was():
    dl = RunningGenerator(ITEMS, 4, seed=0)
    with pytest.raises(AssertionError):
        check_loader(dl, num_workers=0)
    assert dl.generator.random() == dl.random().random()


def test_what_cannot_be_checked_is_refused():
    dls = toy_dls()
    with pytest.raises(TypeError, match="dls.train"):
        check_loader(dls)
    with pytest.raises(ValueError, match="no items"):
        check_loader(dls.new_empty().train)


class LettersDL(PlannedDL):
    """Takes a text, and its `bs` counts bits."""

    def as_dataset(self, source):
        return list(source.encode()) if isinstance(source, str) else source

    @property
    def items_per_batch(self):
        return self.bs // 8


def test_a_subclass_chooses_its_items_and_what_bs_counts():
    dl = LettersDL("abcdefg", bs=24, drop_last=True)
    assert [len(batch) for batch in dl] == [3, 3]
    assert [bytes(batch.tolist()) for batch in dl.new("wxyz", drop_last=False)] == [b"wxy", b"z"]
    check_loader(dl, num_workers=0)
