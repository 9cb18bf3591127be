"""`BucketDL` by itself: lengths, limits, epochs, workers and clones."""

import pickle
import pickletools
import random

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.data.transforms import IndexSplitter, Normalize
from fastai.torch_core import TensorImage, set_seed
from fastai.vision.augment import Resize, aug_transforms
from fasttransform import ItemTransform, Transform

from fastai_varlen.all import (
    BucketDL,
    Interpolate,
    PackedTensor,
    PadBatch,
    PlannedDL,
    RepeatPad,
    SeqBlock,
    SeqDataLoaders,
    SeqNormalize,
    TensorSeq,
)
from tests.toys import LENGTHS, VALID, batch_lengths, flat, itself, parity, toy_block, toy_dls

DATA = [(flat(n), n % 2) for n in LENGTHS]


def ramp(n):
    return torch.arange(float(n))


@pytest.mark.filterwarnings("ignore:.*exceed the budget")
@pytest.mark.parametrize("seed", range(4))
def test_len_is_exact_every_item_comes_once_and_the_budget_holds(seed):
    rng = np.random.default_rng(seed)
    lens = rng.integers(1, 60, rng.integers(1, 80)).tolist()
    pad = PadBatch(multiple_of=int(rng.choice([1, 8])), max_len=[None, 30][rng.integers(2)])
    budget = int(rng.integers(40, 300))
    data = [(flat(n), idx) for idx, n in enumerate(lens)]
    dl = BucketDL(data, budget=budget, shuffle=True, before_batch=pad, num_workers=2 * (seed % 4 == 0))
    for _ in range(3):
        expected, batches = len(dl), list(dl)
        assert len(batches) == expected
        assert sorted(torch.cat([y for _, y in batches]).tolist()) == list(range(len(lens)))
        assert all(len(x) * x.shape[-1] <= budget or len(x) == 1 for x, _ in batches)


def test_batches_are_as_wide_as_their_own_longest():
    assert [x.shape for x in BucketDL([torch.ones(3, n) for n in (10, 12, 500, 510)], bs=2)] == [
        (2, 3, 510),
        (2, 3, 12),
    ]


def test_two_axes_keep_the_budget():
    rng = np.random.default_rng(0)
    images = [torch.ones(3, *rng.integers(2, 30, 2)) for _ in range(80)]
    dl = BucketDL(images, budget=2000, shuffle=True, before_batch=PadBatch(dim=(1, 2), with_lens=True))
    batches = list(dl)
    areas = [x.data[:, 0].numel() for x in batches]
    assert areas[0] == max(areas) <= 2000
    assert sum(x.mask.sum() for x in batches) == sum(image[0].numel() for image in images)


@pytest.mark.parametrize(
    "block, kwargs",
    [(SeqBlock(), {"lens": LENGTHS}), (SeqBlock(), {"length_func": itself}), (SeqBlock(length_func=itself), {})],
)
def test_known_lengths_save_the_scan(block, kwargs):
    loaded = []
    dls = toy_block(block, get_x=lambda n: loaded.append(n) or flat(n)).dataloaders(LENGTHS, bs=8, **kwargs)
    assert len(set(loaded)) <= 2
    assert (dls.train.lens.tolist(), dls.valid.lens.tolist()) == (LENGTHS[:40], VALID)


def test_a_long_scan_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("fastprogress.fastprogress.FLUSH", False)
    monkeypatch.setattr("fastprogress.fastprogress.printing", lambda: True)
    assert BucketDL(DATA * 3).lens.tolist() == LENGTHS * 3
    assert "Measuring lengths" in capsys.readouterr().out


def test_the_scan_runs_once_however_many_clones():
    loaded = []
    dls = toy_block(get_x=lambda n: loaded.append(n) or flat(n)).dataloaders(LENGTHS)
    dls.valid.new(shuffle=True).new(bs=3)
    assert max(map(loaded.count, VALID[1:])) == 1


@pytest.mark.parametrize("kwargs", [{}, {"lens": LENGTHS}, {"length_func": itself}])
@pytest.mark.parametrize("size", [1, 3, 20, 60])
def test_a_test_loader_has_its_own_lengths(size, kwargs):
    dls, items = toy_dls(**kwargs), list(range(100, 100 + size))
    assert dls.test_dl(items).lens.tolist() == items
    assert dls.test_dl([flat(n) for n in items]).lens.tolist() == items


def test_lengths_can_come_for_each_split():
    dls = toy_dls(lens=LENGTHS[:40], val_lens=VALID)
    assert dls.valid.lens.tolist() == VALID
    dls = DataLoaders.from_dsets(DATA[:40], DATA[40:], dl_type=BucketDL, lens=(np.array(LENGTHS[:40]), np.array(VALID)))
    assert dls.valid.lens.tolist() == VALID


@pytest.mark.parametrize(
    "lens, message",
    [
        (LENGTHS[:-1], "59 values"),
        (LENGTHS + [1], "61 values"),
        (LENGTHS[:40], "40 values"),
        ([-1] * 60, "-1 for item 0"),
    ],
)
def test_wrong_lens_are_refused(lens, message):
    with pytest.raises(ValueError, match=message):
        toy_dls(lens=lens)


def test_lens_that_understate_still_pad_right():
    batches = batch_lengths(BucketDL(DATA, lens=[1] * 60, budget=10))
    assert sorted(sum(batches, [])) == sorted(LENGTHS)


def test_an_item_over_the_budget_is_named_once():
    with pytest.warns(UserWarning, match=f"item {LENGTHS.index(61)}, at 61") as caught:
        toy_dls(budget=60).valid.new()
    assert len(caught) == 1


def test_arguments_are_never_ignored_in_silence():
    for typo in ("bugdet", "val_bugdet"):
        with pytest.raises(TypeError, match=f"`{typo}=`.*Did you mean `budget`"):
            toy_dls(**{typo: 10})
    with pytest.raises(TypeError, match="Did you mean `max_bs`"):
        toy_dls().test_dl([3], maxbs=2)
    for make in (
        lambda: toy_dls(bs=8, budget=500),
        lambda: toy_dls(budget=500, val_bs=8),
        lambda: toy_dls(budget=500).test_dl([3, 4], bs=8),
    ):
        with pytest.raises(ValueError, match="max_bs=8"):
            make()
    assert max(map(len, batch_lengths(toy_dls(budget=500, max_bs=8).train))) == 8
    for name in ("sampler", "batch_sampler", "sort_func", "shuffle_fn"):
        with pytest.raises(TypeError, match=name):
            BucketDL(DATA, **{name: [[3], [2, 1, 0]]})


def test_val_arguments_reach_the_validation_loader_only():
    dls = toy_dls(budget=200, val_budget=400)
    assert (dls.train.budget, dls.valid.budget, dls.test_dl([5]).budget) == (200, 400, 400)


def test_unusable_datasets_are_refused():
    with pytest.raises(ValueError, match="no items"):
        BucketDL([])
    with pytest.raises(TypeError, match="length and indexing"):
        BucketDL(iter(DATA))
    with pytest.raises(ValueError, match=r"item 1 has \(5, 2\).*`dim=0`"):
        BucketDL([torch.ones(3, 2), torch.ones(5, 2)])


def test_an_item_that_fails_to_load_is_named():
    with pytest.raises(ZeroDivisionError, match="while loading item 45"):
        toy_block(get_x=lambda n: flat(n) * (1 / (n - LENGTHS[45]))).dataloaders(LENGTHS)


def test_passes_reshuffle_and_looking_does_not():
    dl, reference = (BucketDL(DATA, 4, shuffle=True, seed=1) for _ in range(2))
    dl.one_batch(), len(dl), next(iter(dl)), dl.show_batch(), dl.show_batch(unique=True)
    first, second = batch_lengths(dl), batch_lengths(dl)
    assert first == batch_lengths(reference) != second
    for _ in zip(range(3), dl):
        pass
    assert dl.epoch == 3
    dl.set_epoch(1)
    assert batch_lengths(dl) == second


def test_set_seed_governs_without_a_seed():
    def batches(seed):
        set_seed(seed)
        return batch_lengths(BucketDL(DATA, 4, shuffle=True))

    assert batches(1) == batches(1) != batches(2)


def jitter(x: TensorSeq):
    return x + random.random() + np.random.rand() + torch.rand(())


def test_the_seed_fixes_crops_and_foreign_transforms_for_any_number_of_workers():
    def run(**kwargs):
        dblock = toy_block(SeqBlock(PadBatch(max_len=9)), get_x=ramp, item_tfms=jitter, batch_tfms=jitter)
        dl = dblock.dataloaders(LENGTHS, bs=8, seed=3, **kwargs).train
        return [[x.tolist() for x, _ in dl] for _ in range(2)]

    first, second = run(num_workers=0)
    assert first != second and [first, second] == run(num_workers=2)


def test_a_crop_does_not_depend_on_the_batch_and_validation_crops_repeat():
    def starts(dl):
        return {idx: x[0].item() for xs, idxs in dl for x, idx in zip(xs, idxs.tolist())}

    data, settings = [(ramp(50), idx) for idx in range(30)], {"seed": 0, "before_batch": PadBatch(max_len=10)}
    small, large = (starts(BucketDL(data, bs, shuffle=True, **settings)) for bs in (2, 7))
    assert small == large and len(set(small.values())) > 10
    assert set(starts(BucketDL(data, **settings)).values()) == {20}


def test_loading_leaves_the_global_generators_alone():
    state = torch.get_rng_state()
    list(BucketDL(DATA, 4, shuffle=True, seed=0))
    assert torch.equal(state, torch.get_rng_state())


def test_an_imposed_order_is_followed_and_stays_with_its_dataset(workers):
    dl = BucketDL(DATA, budget=130, num_workers=workers).new(get_idxs=lambda: [5, 5, 0, 9, 2])
    assert sum(batch_lengths(dl), []) == [LENGTHS[idx] for idx in (5, 5, 0, 9, 2)]
    assert len(dl) == len(list(dl))
    assert sorted(dl.new(DATA[:3]).get_idxs()) == [0, 1, 2]


class SkipShort(ItemTransform):
    def encodes(self, sample):
        if sample[0].shape[-1] < 20:
            raise SkipItemException
        return sample


def test_items_can_be_skipped_in_training_only(workers):
    data = sorted(DATA, key=lambda sample: sample[0].shape[-1])  # so that the first is skipped too
    dl = BucketDL(data, 4, shuffle=True, after_item=SkipShort(), num_workers=workers)
    assert sorted(sum(batch_lengths(dl.new()), [])) == list(range(20, 62))
    with pytest.raises(ValueError, match="skipped item .* outside training"):
        list(BucketDL(data, 4, after_item=SkipShort(), num_workers=workers))


def test_a_loader_pickles_even_in_the_middle_of_a_pass():
    dl = toy_dls().train
    batches = iter(dl)
    next(batches)
    assert batch_lengths(pickle.loads(pickle.dumps(dl))) == batch_lengths(dl)


def test_batch_transforms_are_set_up_on_a_working_loader():
    class Peek(Transform):
        def setups(self, dl):
            self.width = dl.one_batch()[0].shape[-1]

    assert BucketDL(DATA, after_batch=Peek()).after_batch.fs[0].width == 61


def test_functions_run_on_either_side_of_the_padding():
    def before(samples):
        return [(x[:, :5], y) for x, y in samples]

    def after(samples):
        return [(x + 1, y) for x, y in samples]

    x, _ = BucketDL([(flat(9), 0), (flat(2), 0)], before_batch=[before, PadBatch(), after]).one_batch()
    assert x[:, 0].tolist() == [[10] * 5, [3, 3, 1, 1, 1]]


@pytest.mark.parametrize("dl_type", [BucketDL, TfmdDL])
def test_each_block_pads_its_own_field(dl_type):
    blocks = (SeqBlock(PadBatch(-1, width=70)), SeqBlock(RepeatPad(multiple_of=100), dim=0), CategoryBlock)
    dblock = DataBlock(blocks, dl_type, get_x=[flat, lambda n: flat(n).T], get_y=parity, splitter=IndexSplitter([0]))
    dls = dblock.dataloaders(LENGTHS, bs=4)
    for first, second, *_ in (dls.one_batch(), dls.valid.one_batch(), dls.test_dl([3, 4]).one_batch()):
        assert first.shape[1:] == (2, 70) and first[..., -1].eq(-1).all()
        assert second.shape[1:] == (100, 2) and second.gt(0).all()


def test_before_batch_takes_over_from_the_block():
    assert toy_dls(before_batch=Interpolate(7)).valid.one_batch()[0].shape == (8, 2, 7)
    assert toy_dls().test_dl([3], before_batch=Interpolate(7)).one_batch()[0].shape == (1, 2, 7)


def test_datablock_summary_runs(capsys):
    toy_block().summary(LENGTHS)
    assert "ShapeFields(0: PadBatch())" in capsys.readouterr().out


def test_a_subclass_keeps_its_arguments_in_clones():
    class EveryNth(PlannedDL):
        def __init__(self, dataset, step=1, forgotten=None, **kwargs):
            self.step = step
            if forgotten is None:
                self.forgotten = None
            super().__init__(dataset, **kwargs)

        def plan(self, epoch):
            return [range(0, self.n, self.step)]

    assert EveryNth(range(9), step=3).new(range(10, 15)).one_batch().tolist() == [10, 13]
    with pytest.raises(TypeError, match="self.forgotten"):
        EveryNth(range(9), forgotten=1).new()


def test_a_changed_setting_changes_the_plan():
    dl = BucketDL(DATA, budget=400)
    before, dl.cost = len(dl), lambda width: 3 * width
    assert len(dl) == len(dl.new()) > before


def test_lens_beside_n():
    dl = toy_dls(lens=LENGTHS, n=8, bs=4).train
    assert sorted(sum(batch_lengths(dl.new()), [])) == sorted(LENGTHS[:8])


def test_fields_that_pick_nothing_are_refused():
    with pytest.raises(ValueError, match="picks none of a sample's 2 fields"):
        BucketDL(DATA, before_batch=PadBatch(fields=3))


def test_the_budget_holds_for_each_field_of_an_unlabelled_pair():
    dl = BucketDL([(ramp(2), ramp(n)) for n in LENGTHS], budget=130, before_batch=PadBatch(fields=(0, 1)))
    assert max(second.numel() for _, second in dl) <= 130


@pytest.mark.parametrize("sample, fields", [([[1, 2, 3], 0], None), ([0, torch.tensor([1, 2, 3])], 1)])
def test_a_sample_may_be_a_list(sample, fields):
    batch = BucketDL([sample], before_batch=PadBatch(width=4, fields=fields)).one_batch()
    assert type(batch) is tuple and batch[fields or 0].tolist() == [[1, 2, 3, 0]]


def test_a_foreign_item_transform_does_not_depend_on_the_batch():
    def values(bs):
        dl = BucketDL([(TensorSeq(ramp(n)), n) for n in LENGTHS], bs, shuffle=True, seed=0, after_item=jitter)
        return {n: x[0].item() for xs, ns in dl for x, n in zip(xs, ns.tolist())}

    assert values(2) == values(7) and len(set(values(2).values())) == 60


def test_a_stored_state_of_format_1_gives_the_same_batches():
    """A change to the planner that fails this needs a new state format, and must still read this one."""
    dl = BucketDL([(torch.ones(n), n) for n in range(1, 13)], 3, shuffle=True)
    dl.load_state_dict({"format": 1, "seed": 5, "epoch": 1, "batches": 2, "plan": 140335003})
    assert [y.tolist() for _, y in dl] == [[11, 9, 8], [6, 1, 5]]


class ForImages(Transform):
    def encodes(self, x: TensorImage):
        return -x


@pytest.mark.parametrize(
    "tfms",
    [
        {"item_tfms": Resize(8)},
        {"batch_tfms": aug_transforms()},
        {"batch_tfms": [jitter, ForImages()]},
        {"batch_tfms": Normalize()},
    ],
)
def test_a_transform_that_could_never_act_is_refused(tfms):
    with pytest.raises(TypeError, match="SeqNormalize"):
        toy_block(**tfms).dataloaders(LENGTHS, num_workers=0)


def test_a_transform_is_checked_when_it_is_added_and_on_what_those_before_it_give():
    def as_image(x: TensorSeq) -> TensorImage:
        return TensorImage(x)

    dls = toy_dls(num_workers=0)
    expected = -dls.valid.one_batch()[0]
    dls.add_tfms([ForImages()], "after_batch")
    with pytest.raises(TypeError, match="`ForImages` would never act"):
        dls.valid.one_batch()
    with pytest.raises(TypeError, match="would never act"):
        toy_dls(num_workers=0).test_dl([3], after_batch=ForImages())
    dls.valid.after_batch = [as_image, ForImages()]
    assert dls.valid.one_batch()[0].tolist() == expected.tolist()


@pytest.mark.parametrize("shape, dim, channels", [((3, -1), -1, 3), ((-1, 5), 0, 5), ((-1,), -1, 1)])
def test_the_loaders_tell_their_channels_and_width(shape, dim, channels):
    xs = [torch.randn([n if size < 0 else size for size in shape]) for n in (4, 9, 6)]
    dls = SeqDataLoaders.from_arrays(xs, list("aba"), dim=dim, valid_pct=0)
    assert (dls.vars, dls.len) == (channels, 9)


def test_tsai_builds_a_learner_from_the_loaders():
    tsai = pytest.importorskip("tsai.models.utils")
    from tsai.models.FCN import FCN

    model = tsai.build_ts_model(FCN, dls=toy_dls(), layers=[4, 4, 4])
    assert model(torch.ones(3, 2, 20)).shape == (3, 2)


def test_an_exported_loader_holds_its_settings_and_no_helper_class():
    dl = BucketDL(DATA, budget=300, n_widths=3, shuffle=True, wgts=np.ones(60), seed=7)
    stored = pickle.dumps(dl.new([]), protocol=2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert [name.split()[1] for name in names if name.startswith("fastai_varlen.loaders")] == ["BucketDL"]
    again = pickle.loads(stored).new(DATA, shuffle=True)
    assert (again.budget, again.widths, again.seed, again.wgts) == (300, dl.widths, 7, None)


@pytest.mark.parametrize("dim, per_step, workers", [(-1, False, 0), (0, False, 0), (-1, True, 1)])
def test_a_packed_pass_gives_the_real_steps_of_the_padded_one(dim, per_step, workers):
    xs = [(5 + torch.randn(3, n)).movedim(-1, dim) for n in LENGTHS]
    ys = [np.arange(n) % 2 for n in LENGTHS] if per_step else list("ab") * 30
    dl = SeqDataLoaders.from_arrays(xs, ys, dim=dim, bs=8, batch_tfms=SeqNormalize(), num_workers=workers).valid
    for (x, y), (padded, expected) in zip(dl.view(lens=True, steps=True), dl.view(lens=True), strict=True):
        assert isinstance(x, PackedTensor) and x.steps().untyped_storage().nbytes() == 12 * x.lens.sum()
        assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(x.unbind(), padded.unpad(), strict=True))
        assert torch.equal(y, expected)
