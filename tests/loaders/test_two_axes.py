"""Items that are ragged on two axes, from `DataBlock` to an exported learner."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter, Normalize
from fastai.interpret import ClassificationInterpretation
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import TensorImage
from fastai.vision.all import ImageBlock, MaskBlock, Resize
from PIL import Image
from torch import nn

from fastai_varlen.all import BucketDL, Interpolate, PadBatch, SeqBlock, VarLenCallback, check_loader, seq_learner
from tests.toys import itself, quiet, toy_learner

SIZES = [tuple(size) for size in np.random.default_rng(0).integers(2, 20, (24, 2)).tolist()]
VALID, AXES = SIZES[16:], (1, 2)


def pixels(size):
    return np.full((*size, 3), 200, np.uint8)


def planes(size):
    return pixels(size).transpose(2, 0, 1) / 255


def shape_name(size):
    return "tall" if size[0] > size[1] else "wide"


class Sizes:
    """A getter for items that are numbers, since fastai maps a transform over a tuple."""

    def __init__(self, func):
        self.func = func

    def __call__(self, idx):
        return self.func(SIZES[idx])


def picture(size):
    return Image.fromarray(pixels(size))


def image_dls(block, pad=None, item_tfms=None, batch_tfms=None, **kwargs):
    dblock = DataBlock(
        (ImageBlock if block == "image" else SeqBlock(pad, dim=AXES), CategoryBlock),
        dl_type=BucketDL,
        get_x=Sizes(picture if block == "image" else planes),
        get_y=Sizes(shape_name),
        splitter=IndexSplitter(range(16, 24)),
        item_tfms=item_tfms,
        batch_tfms=batch_tfms,
    )
    kwargs |= {"before_batch": pad or PadBatch(dim=AXES)} if block == "image" else {}
    return dblock.dataloaders(range(24), **{"budget": 700, "seed": 0, **kwargs})


class Measure(nn.Module):
    """Its outputs are an image's height and width, once training has been undone."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, x, lens, mask):
        assert x.is_floating_point() and torch.equal(x[:, 0] > 0, mask) and torch.equal(mask.sum((1, 2)), lens.prod(1))
        return lens + 0 * self.shift


class Pooled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def shown_sizes():
    return [ax.images[0].get_array().shape[:2] for ax in plt.gcf().axes if ax.images]


@pytest.fixture(params=["seq", "image"])
def block(request):
    return request.param


def test_batches_are_grouped_by_area_within_the_budget(block):
    dls = image_dls(block)
    assert [tuple(size) for size in dls.valid.lens.tolist()] == VALID
    shapes = [x.shape for x, _ in dls.train]
    assert all(n * h * w <= 700 for n, _, h, w in shapes) and sum(shape[0] for shape in shapes) == 16 > len(shapes)
    check_loader(dls.train, num_workers=0, max_batches=2)


def test_lens_masks_predictions_and_export(block, workers, tmp_path):
    learn = quiet(seq_learner(image_dls(block, num_workers=workers), Measure()))
    learn.fit(1)
    inputs, preds, _ = learn.get_preds(with_input=True, act=itself)
    assert [tuple(x.shape[1:]) for x in inputs] == [tuple(pred) for pred in preds.tolist()] == VALID
    learn.export(tmp_path / "model.pkl")
    x, label, _, _ = load_learner(tmp_path / "model.pkl").predict(3, with_input=True)
    assert tuple(x.shape[-2:]) == SIZES[3] and label == shape_name(SIZES[3])


def test_images_are_shown_without_padding(block):
    learn = toy_learner(image_dls(block), Measure(), cbs=VarLenCallback())
    image_dls(block).valid.show_batch(max_n=2)
    assert shown_sizes() == VALID[:2]
    learn.show_results(max_n=2)
    assert shown_sizes() and set(shown_sizes()) <= set(VALID)
    interp = ClassificationInterpretation.from_learner(learn)
    interp.plot_top_losses(2)
    assert shown_sizes() == [VALID[idx] for idx in interp.top_losses(2)[1]]


@pytest.mark.parametrize("size", [None, (6, 8)])
def test_interpolated_images_train_a_stock_learner(block, size):
    learn = toy_learner(image_dls(block, Interpolate(size, dim=AXES)), Pooled())
    learn.fit(1)
    x, _ = learn.dls.valid.batch_of([0, 1])
    assert tuple(x.shape[2:]) == (size or tuple(np.max(VALID[:2], 0))) and np.allclose(x, 200 / 255)
    assert torch.allclose(learn.get_preds()[0][1], learn.predict(17)[2], atol=1e-5)


def test_fastais_image_transforms_still_apply():
    normalize = Normalize.from_stats([0.5] * 3, [2.0] * 3, cuda=False)
    dls = image_dls("image", PadBatch(dim=AXES, with_lens=True), batch_tfms=normalize)
    x, _ = dls.valid.batch_of([0, 1])
    assert type(x.data) is TensorImage and x.lens.tolist() == [list(size) for size in VALID[:2]]
    assert np.allclose(x.unpad()[0], (200 / 255 - 0.5) / 2)
    assert image_dls("image", item_tfms=Resize(8)).valid.lens.tolist() == [[8, 8]] * 8


def test_interpolating_an_image_blends_its_pixels():
    image = TensorImage(torch.tensor([[[0, 200]]], dtype=torch.uint8))
    assert Interpolate((1, 4), dim=AXES).collate([image]).flatten().tolist() == [0, 50, 150, 200]


def test_images_without_a_transform_are_told_the_axes():
    dblock = DataBlock((ImageBlock, CategoryBlock), dl_type=BucketDL, get_x=Sizes(picture), get_y=Sizes(shape_name))
    with pytest.raises(ValueError, match=r"dim=\(1, 2\)"):
        dblock.dataloaders(range(24), bs=4)


def regions(size):
    return np.ones(size, np.uint8)


def test_segmentation_masks_are_padded_with_their_own_value_and_come_back_whole():
    dblock = DataBlock(
        (ImageBlock, MaskBlock(["off", "on"])),
        dl_type=BucketDL,
        get_x=Sizes(picture),
        get_y=Sizes(regions),
        splitter=IndexSplitter(range(16, 24)),
    )
    pads = [PadBatch(dim=AXES, fields=0), PadBatch(255, dim=(0, 1), fields=1)]
    dls = dblock.dataloaders(range(24), bs=4, before_batch=pads)
    loss = CrossEntropyLossFlat(axis=1, ignore_index=255)
    learn = quiet(seq_learner(dls, nn.Conv2d(3, 2, 1), loss_func=loss))
    learn.fit(1)
    preds, targets = learn.get_preds()
    assert [tuple(pred.shape[1:]) for pred in preds] == [tuple(target.shape) for target in targets] == VALID
    assert learn.predict(3)[0].shape == SIZES[3]


def test_a_batch_that_pads_past_the_budget_is_split_evenly():
    images = [torch.ones(1, 4, 5)] * 5 + [torch.ones(1, 5, 4)]
    dl = BucketDL(images, budget=120, before_batch=PadBatch(dim=AXES))
    assert [len(x) for x in dl] == [3, 3]
