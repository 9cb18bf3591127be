"""fastai's own batch transforms act on the real steps, or are refused."""

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import Normalize
from fastai.vision.augment import aug_transforms
from fastai.vision.data import ImageBlock
from PIL import Image

from fastai_varlen.all import BucketDL, PadBatch, RepeatPad, SeqBlock, SeqTargetBlock

STATS = torch.tensor([1.0, 3.0]), torch.tensor([2.0, 4.0])


def batch_of(block, tfm, shape=lambda n: (2, n), **kwargs):
    getters = {"get_x": lambda n: torch.full(shape(n), 5.0), "get_y": lambda n: np.arange(n) / 7}
    dblock = DataBlock(
        (block, SeqTargetBlock(regression=True)), batch_tfms=tfm, splitter=lambda _: ([0, 1], [0, 1]), **getters
    )
    dl = dblock.dataloaders([2, 3], bs=2, **kwargs).valid
    return dl, dl.batch_of([0, 1])


@pytest.mark.parametrize("ndim", [3, 4])
def test_normalize_scales_each_channel_and_leaves_padding_and_targets(ndim):
    dl, (x, y) = batch_of(SeqBlock(), Normalize.from_stats(*STATS, ndim=ndim, cuda=False))
    assert x[0].tolist() == [[2, 2, 0], [0.5, 0.5, 0]] and y[1].tolist() == pytest.approx([0, 1 / 7, 2 / 7])
    assert dl.show_batch(show=False)[2][0][0].tolist() == [[5, 5], [5, 5]]


def test_normalize_follows_the_time_axis_and_scales_copies_of_real_steps():
    norm = Normalize.from_stats(*STATS, cuda=False)
    assert batch_of(SeqBlock(dim=0), norm, lambda n: (n, 2))[1][0][0].tolist() == [[2, 0.5], [2, 0.5], [0, 0]]
    assert batch_of(SeqBlock(RepeatPad()), norm)[1][0][0].tolist() == [[2, 2, 2], [0.5, 0.5, 0.5]]
    with pytest.raises(ValueError, match="SeqNormalize"):
        batch_of(SeqBlock(), norm, lambda n: (3, n))


def test_a_warp_of_padded_images_is_refused():
    getters = {"get_x": lambda n: Image.new("RGB", (n, 9)), "get_y": lambda n: n % 2}
    dblock = DataBlock((ImageBlock, CategoryBlock), dl_type=BucketDL, batch_tfms=aug_transforms(), **getters)
    with pytest.raises(ValueError, match="FlipItem"):
        dblock.dataloaders(range(8, 20), before_batch=PadBatch(dim=(1, 2), with_lens=True), bs=4).one_batch()
