"""What the padders share."""

import numpy as np
import pytest
import torch

from fastai_varlen.all import PadBatch, PadDict, collate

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
