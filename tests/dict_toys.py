"""Dict items, and models for them and for the padding-free forms. Each model's first output is an item's length."""

import torch
from tensordict import TensorDict, tensorclass
from torch import nn

from fastai_varlen.all import DictBlock
from tests.toys import LENGTHS, Peak, toy_block

KEYS = {"pad_keys": {"ids": 0}, "nested_keys": ["feats"], "mask_key": "mask"}


def record(n):
    """`n` ids that end with the padding value, up to 70 rows of features, a score and a name."""
    return {"ids": [*[n] * (n - 1), 0], "feats": torch.full((70 - n, 2), float(n)), "score": n / 2, "name": f"#{n}"}


def as_tensordict(n):
    return TensorDict(record(n))


@tensorclass
class Record:
    ids: torch.Tensor
    feats: torch.Tensor
    score: torch.Tensor
    name: str
    mask: TensorDict = None


def as_tensorclass(n):
    return Record.from_tensordict(as_tensordict(n))


def dict_dls(get_x=record, *, block=None, item_tfms=None, batch_tfms=None, **kwargs):
    dblock = toy_block(block or DictBlock(**KEYS), get_x=get_x, item_tfms=item_tfms, batch_tfms=batch_tfms)
    return dblock.dataloaders(LENGTHS, **{"seed": 0, **({} if "budget" in kwargs else {"bs": 8}), **kwargs})


class FromDict(Peak):
    def forward(self, x):
        self.got = type(x)
        n_ids, feats = x.get("mask")["ids"].sum(1), x.get("feats")
        assert torch.equal(feats.sum(1)[:, 0], (n_ids * (70 - n_ids)).float())
        assert torch.equal(x.get("score") * 2, n_ids.float())
        return super().forward(n_ids[:, None].float())


class FromKwargs(FromDict):
    def forward(self, ids, feats, score, mask):
        return super().forward({"ids": ids, "feats": feats, "score": score, "mask": mask})


class FromJagged(Peak):
    def forward(self, x):
        assert x.layout == torch.jagged and x.shape[2] == 2
        return super().forward(torch.ones_like(x).sum(1))


class FromPacked(Peak):
    def forward(self, x):
        return super().forward(nn.utils.rnn.pad_packed_sequence(x, batch_first=True)[1][:, None].float())


class FromFlat(Peak):
    def forward(self, x):
        values, offsets = x
        assert values.shape == (offsets[-1], 2) and offsets[0] == 0
        return super().forward(offsets.diff()[:, None].float())
