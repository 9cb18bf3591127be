"""What the padders share, and what subclasses of the first release rely on."""

import cloudpickle
import numpy as np
import pytest
import torch

from fastai_varlen.all import BucketDL, PadBatch, PadDict, collate

PADDERS = {
    "PadBatch": lambda items, value: PadBatch(value).collate(items),
    "collate": lambda items, value: collate([{"a": x} for x in items], pad_keys={"a": value})["a"],
    "PadDict": lambda items, value: PadDict(pad_keys={"a": value}).shape([{"a": x} for x in items])["a"],
}


@pytest.mark.parametrize("pad", PADDERS.values(), ids=PADDERS)
@pytest.mark.parametrize(
    "dtype, misfit, fit",
    [
        (torch.float16, -1e9, -np.inf),
        (torch.bfloat16, 1e39, -(2.0**30)),
        (torch.float32, 1e300, -1e9),
        (torch.uint8, -1, 255),
        (torch.int64, 0.5, 2**62 + 1),
        (torch.int32, np.nan, np.int64(-7)),
        (torch.bool, -100, True),
    ],
)
def test_every_padder_refuses_a_value_that_the_dtype_cannot_hold(pad, dtype, misfit, fit):
    items = [torch.ones(n, dtype=dtype) for n in (1, 2)]
    with pytest.raises(ValueError, match="does not fit") as caught:
        pad(items, misfit)
    assert isinstance(caught.value, RuntimeError)
    assert pad(items, fit)[0, 1].item() == fit


def test_overrides_of_the_released_names_still_measure():
    class Doubled(PadBatch):
        def outline(self, value):
            return (2 * super().outline(value)[0],)

    class PlusOne(PadDict):
        def outline_lens(self, outlines):
            return super().outline_lens(outlines) + 1

    for doubled in Doubled(), cloudpickle.loads(cloudpickle.dumps(Doubled())):
        assert BucketDL([torch.ones(2), torch.ones(3)], before_batch=doubled).lens.tolist() == [4, 6]
        assert doubled.size_of(torch.ones(2)) == (4,)
    assert PlusOne(pad_keys={"a": 0}).lens_from_sizes([2]).tolist() == [3]
