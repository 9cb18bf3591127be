"""What each of two processes runs for `test_stream_ranks.py`."""

import os
import sys
import warnings

import fastai.distributed  # noqa: F401
import numpy as np
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.metrics import accuracy
from fastai.torch_core import rank_distrib, set_seed
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from fastai_varlen.all import SeqDataLoaders, SeqNormalize, StreamDL, seq_learner

N = 96


def item(idx):
    return np.full(idx * 7 % 23 + 1, idx, np.float32), "ab"[idx % 3 == 0]


def read():
    return map(item, range(N))


class ByWorker(IterableDataset):
    def ids(self):
        return range(N)

    def __iter__(self):
        info = get_worker_info()
        return map(item, self.ids() if info is None else self.ids()[info.id :: info.num_workers])


class OwnShard(ByWorker):
    def __init__(self, edge=N // 2):
        self.edge = edge

    def ids(self):
        return range(0, self.edge) if rank_distrib() else range(self.edge, N)


def in_files(n_shards, by_node=False):
    import datasets.distributed

    xs, ys = zip(*read())
    source = datasets.Dataset.from_dict({"x": xs, "y": ys}).to_iterable_dataset(n_shards)
    return datasets.distributed.split_dataset_by_node(source, rank_distrib(), 2) if by_node else source


SOURCES = {
    "by worker": ByWorker,
    "own shard": OwnShard,
    "four files": lambda: in_files(4),
    "three files": lambda: in_files(3),
    "split by node": lambda: in_files(4, by_node=True),
}


class Mean(nn.Linear):
    def forward(self, x, lens):
        return super().forward((x.sum(-1) / lens / N)[:, None])


class Seen(Callback):
    order, run_valid = -6, False

    def __init__(self):
        self.ids = []

    def before_batch(self):
        self.ids += [int(x[0]) for x in self.x.unpad()]


def learner(source, **kwargs):
    getters = {"get_x": "x", "get_y": "y"} if hasattr(source, "features") else {}
    settings = {"n_batches": 12, "bs": 4, "buffer_size": 32, "num_workers": 0, "val_num_workers": 0} | kwargs
    set_seed(rank_distrib())  # each process starts with a seed and weights of its own
    return seq_learner(SeqDataLoaders.from_stream(source, source, **getters, **settings), Mean(1, 2), metrics=accuracy)


def trained(source):
    has_workers = isinstance(source, ByWorker) or source.num_shards == 4
    settings = {"num_workers": 2 * has_workers, "sharded": isinstance(source, OwnShard) or None}
    learn = learner(source, **settings).add_cb(seen := Seen())
    with learn.distrib_ctx():
        learn.fit(2)
        preds, targets = learn.get_preds()
    result = {
        "seen": seen.ids,
        "weights": learn.model.weight.detach(),
        "preds": preds,
        "scores": learn.final_record[1:],
    }
    own_loop = learn.dls.train.view(learner=False, lens=True).new(n_batches=None, epoch=0)
    return result | {"alone": learn.get_preds()[0], "loop": [int(row[0]) for x, _ in own_loop for row in x.unpad()]}


def resumed():
    first, second = (learner(list(read()), num_workers=0, n_batches=5) for _ in range(2))
    with first.distrib_ctx():
        first.fit(1)
        states = [first.dls.train.state_dict()]
        first.add_cb(unbroken := Seen()).fit(1)
    dist.broadcast_object_list(states)  # as when only the first process saves
    second.dls.train.load_state_dict(states[0])
    with second.add_cb(again := Seen()).distrib_ctx():
        second.fit(1)
    return unbroken.ids, again.ids


def refusal(source, **kwargs):
    learn = learner(source, num_workers=0, **kwargs)
    try:
        with learn.distrib_ctx():
            learn.fit(1)
    except ValueError as error:
        return str(error)


def normalised():
    learn = learner(OwnShard(), num_workers=0, sharded=True, buffer_size=N, batch_tfms=SeqNormalize())
    with learn.distrib_ctx():
        learn.fit(1)
    return [value.item() for value in learn.dls.valid.after_batch.fs[0].stats[0]]


def one_item():
    learn = learner([item(0)], vocab=["a", "b"], num_workers=0, n_batches=2)
    with learn.distrib_ctx():
        learn.fit(1)
        return learn.model.weight.detach(), len(learn.get_preds()[0])


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=rank_distrib(), world_size=2)
    results = {name: trained(make()) for name, make in SOURCES.items()}
    results["plain"] = [int(idx) for x, _ in StreamDL(read, bs=5, buffer_size=20) for idx in x[:, 0]]
    results["refusals"] = refusal(OwnShard()), refusal(OwnShard(10), sharded=True)
    results["statistics"] = normalised()
    torch.save(
        results | {"resumed": resumed(), "one item": one_item()}, os.path.join(sys.argv[1], f"{rank_distrib()}.pt")
    )
    dist.barrier()
    dist.destroy_process_group()
