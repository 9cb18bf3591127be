"""What each process runs for `test_distributed.py`. Starting processes is slow, so one launch runs every scenario.

Outside such a launch `distrib_ctx` does nothing, so the same functions give the results of one process.
"""

import os
import socket
import sys
import traceback
import warnings
from pathlib import Path

import fastai.distributed  # noqa: F401
import numpy as np
import pandas as pd
import soundfile
import torch
from fastai.callback.core import Callback, CancelBatchException, CancelFitException, FetchPredsCallback
from fastai.callback.tracker import SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders
from fastai.data.load import SkipItemException
from fastai.data.transforms import IndexSplitter
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Metric
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, Perplexity, RocAucBinary, accuracy
from fastai.optimizer import SGD
from fastai.torch_core import num_distrib, rank_distrib, set_seed
from fasttransform import ItemTransform
from torch import nn

from fastai_varlen.all import (
    BucketDL,
    DictBlock,
    HistoryDataLoaders,
    HistoryDL,
    Interactions,
    MaskedBatchNorm,
    MaskedCrossEntropy,
    MelSpec,
    PackedTensor,
    PlannedDL,
    RankingDataLoaders,
    SeqDataLoaders,
    SeqTargetBlock,
    TensorSteps,
    UserDL,
    VarLenCallback,
    WindowDataLoaders,
    find_budget,
    ranking_learner,
    seq_learner,
)
from tests.toys import LENGTHS, Bigrams, Tagger, quiet, toy_block, toy_learner

SCENARIOS = {}
SPLITS = (list(range(40)), list(range(40, 60)))


def scenario(work):
    SCENARIOS[work.__name__] = work
    return work


def item(n):
    return torch.randn(2, n, generator=torch.Generator().manual_seed(n)) + n % 2


class MeanModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, lens):
        return self.layer(x.sum(-1) / lens[:, None])


def first_model():
    set_seed(0)
    return MeanModel()


def loaders(lengths=LENGTHS, splits=SPLITS, **kwargs):
    set_seed(rank_distrib())  # so `seed=None` gives each process its own
    return SeqDataLoaders.from_arrays(list(map(item, lengths)), [n % 2 for n in lengths], splits=splits, **kwargs)


def learner(dls=None, model=MeanModel, cbs=(), **kwargs):
    set_seed(rank_distrib())  # each process starts with weights of its own
    model, dls = model(), dls or loaders(budget=250)
    return toy_learner(dls, model, opt_func=SGD, lr=0.1, cbs=[VarLenCallback(pack=False), *cbs], **kwargs)


def weights(learn):
    return torch.cat([tensor.flatten().float() for tensor in learn.model.state_dict().values()])


class Steps(Callback):
    """The lengths in each training batch, and whether it counted."""

    order, run_valid = -6, False

    def __init__(self):
        self.seen, self.counted = [], []

    def before_batch(self):
        self.seen.append(self.x.lens.tolist())

    def after_batch(self):
        self.counted.append(self.dl.shard is None or rank_distrib() in self.dl.shard.counting)


def trained(learn, n_epoch=2, **kwargs):
    learn.add_cb(steps := Steps())
    with learn.distrib_ctx():
        learn.fit(n_epoch, **kwargs)
    losses = [float(loss) for loss in learn.recorder.losses]
    return {"seen": steps.seen, "counted": steps.counted, "weights": weights(learn), "losses": losses}


@scenario
def budget():
    return trained(learner())


@scenario
def packed():
    dls = loaders(budget=250)
    set_seed(rank_distrib())
    return trained(toy_learner(dls, MeanModel(), opt_func=SGD, lr=0.1, cbs=VarLenCallback(call_cost=5)))


def small_cnn():
    dls = loaders(bs=20, seed=0)
    set_seed(0)
    return quiet(seq_learner(dls, "cnn", config={"channels": (12, 4), "dropout": 0}, opt_func=SGD, lr=0.1))


@scenario
def our_model_packed():
    return trained(small_cnn())


@scenario
def seven_batches():
    return trained(learner(loaders(bs=6, drop_last=False)), 1)


@scenario
def stragglers():
    return trained(learner(loaders(range(1, 10), (range(8), [8]), bs=2, mix=0)), 1)


@scenario
def one_batch():
    return trained(learner(loaders(bs=64)))


@scenario
def no_validation_set():
    return trained(learner(loaders(splits=(range(40), []), bs=8), metrics=Count()))


@scenario
def with_workers():
    return trained(learner(loaders(budget=250, num_workers=2)))


@scenario
def accumulation():
    return trained(learner(cbs=[GradientAccumulation(25)]), 3)


@scenario
def summed_loss():
    return trained(learner(loss_func=CrossEntropyLossFlat(reduction="sum")), 1)


class SkipLong(ItemTransform):
    split_idx = 0

    def encodes(self, sample):
        if sample[0].shape[-1] > 45:
            raise SkipItemException
        return sample


@scenario
def skipped_items():
    return trained(learner(loaders(bs=4, mix=0, item_tfms=SkipLong())))


class CancelOnOneRank(Callback):
    order, run_valid = 20, False

    def before_batch(self):
        if (self.iter, rank_distrib()) == (1, 0):
            raise CancelBatchException

    def after_loss(self):
        if (self.iter, rank_distrib()) == (2, 1):
            raise CancelBatchException


@scenario
def cancelled_batches():
    return trained(learner(loaders(bs=3), cbs=[CancelOnOneRank()]))


class NanOnOneRank(Callback):
    def after_loss(self):
        if (self.iter, rank_distrib()) == (1, 1):
            self.learn.loss = self.loss * torch.nan


@scenario
def nan_loss():
    return trained(learner(loaders(bs=3), cbs=[NanOnOneRank(), TerminateOnNaNCallback()]))


class Widths(Metric):
    """Depends on the order of batches and on their inputs, and has a state that does not add up."""

    def reset(self):
        self.widths = []

    def accumulate(self, learn):
        self.widths.append(learn.x.shape[-1])

    @property
    def value(self):
        return float(np.dot(self.widths, np.arange(len(self.widths)) + 1))


class Count(Widths):
    def accumulate(self, learn):
        self.widths += learn.y.tolist()

    @property
    def value(self):
        return len(self.widths)


def f1_of_batch(pred, targ):
    return F1Score()(pred.argmax(1), targ)


def evaluated(learn):
    learn.metrics = [accuracy, RocAucBinary(), Widths(), Count()]
    with learn.distrib_ctx():
        inputs, *rest = learn.get_preds(with_input=True, with_loss=True, with_decoded=True)
        interp = ClassificationInterpretation.from_learner(learn)
        return {
            "record": list(learn.validate()),
            "preds": [list(inputs), *rest],
            "train": learn.get_preds(0)[0],
            "shuffled": learn.get_preds(dl=learn.dls.train.new(drop_last=False))[0],
            "test": learn.get_preds(dl=learn.dls.test_dl([item(n) for n in (9, 14, 3, 11, 8)], max_bs=2))[0],
            "tta": learn.tta(n=2)[0],
            "top": [interp.top_losses(3)[1], interp[[4, 0, 2, 1, 3]][1]],
        }


@scenario
def evaluation():
    return evaluated(learner(loaders(bs=3)))


@scenario
def five_items():
    return evaluated(learner(loaders([4, 5, 7, 3, 2, 6, 1], ([0, 1], [2, 3, 4, 5, 6]), budget=14)))


@scenario
def one_validation_batch():
    return evaluated(learner(loaders(bs=32)))


@scenario
def ragged_outputs():
    samples = [(item(n), TensorSteps(torch.arange(n) % 3)) for n in LENGTHS[:15]]
    dls = DataLoaders(BucketDL(samples[:4], bs=2, shuffle=True), BucketDL(samples[4:], bs=2))
    learn = learner(dls, Tagger, loss_func=CrossEntropyLossFlat())
    folder = Path(f"saved{int(torch.distributed.is_initialized())}")
    folder.mkdir(exist_ok=True)
    with learn.distrib_ctx():
        gathered = [list(part) for part in learn.get_preds(with_input=True, save_preds=folder)]
    return [*gathered, [torch.load(file, weights_only=False) for file in sorted(folder.iterdir())]]


@scenario
def during_fit():
    learn = learner(loaders(bs=6, drop_last=False), metrics=[Count(), accuracy], cbs=[fetch := FetchPredsCallback()])
    learn.recorder.train_metrics = True
    with learn.distrib_ctx():
        learn.fit(1)
    record = dict(zip(learn.recorder.metric_names[1:], learn.recorder.values[0]))
    learn.remove_cb(fetch)
    return record, fetch.preds[0], learn.get_preds()[0], learn.validate()[0]


class Stop(Callback):
    run_valid = False

    def after_batch(self):
        if (self.epoch, self.iter) == (1, 1):
            self.state = self.dls.train.state_dict()
            raise CancelFitException


@scenario
def resume():
    whole = trained(learner(loaders(bs=3)), 3)
    first = trained(stopped := learner(loaders(bs=3), cbs=[stop := Stop()]), 3)
    learn = learner(loaders(bs=3, seed=77), lambda: stopped.model)
    learn.dls.train.load_state_dict(stop.state)
    return whole, first, trained(learn, 3, start_epoch=1), stop.state


@scenario
def many_calls():
    learn, found = learner(loaders(bs=4), cbs=[steps := Steps()]), {}
    with learn.distrib_ctx():
        learn.fit_one_cycle(1)
        learn.fit(1, cbs=SaveModelCallback())
        found |= {"seen": list(steps.seen), "before": weights(learn)}
        learn.lr_find(num_it=20, stop_div=False, end_lr=1, suggest_funcs=None, show_plot=False)
        found |= {"lrs": len(learn.recorder.lrs), "after": weights(learn)}
        learn.fit(1, cbs=ShortEpochCallback(0.3))
        learn.export("inside.pkl")
        if not rank_distrib():
            learn.show_results(max_n=1)
            found["alone"] = learn.predict(item(5))[2]
        found["own test set"] = learn.get_preds(dl=learn.dls.test_dl([item(3)] * (2 + rank_distrib())))[0]
    if not rank_distrib():
        learn.metrics = [f1_of_batch]
        found["outside"] = learn.predict(item(5))[2], learn.validate()
        learn.get_preds(dl=[learn.dls.train.view_with_lens().one_batch()])
        learn.fit(1)
    return found


class Normed(nn.Module):
    """Runs on level 1, or with `pool` on another."""

    def __init__(self, pool=lambda x: x.mean(-1), norm=nn.BatchNorm1d):
        super().__init__()
        set_seed(0)
        self.first, self.second = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), norm(3), nn.ReLU()), norm(3)
        self.pool, self.head = pool, nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.second(self.pool(self.first(x))))


class NormedWithLens(Normed):
    def forward(self, x, lens):
        return super().forward(x)


NORMED = {
    1: Normed,
    2: lambda: Normed(lambda x: x.logcumsumexp(-1).kthvalue(1, -1).values),
    3: lambda: Normed(lambda x: x.flatten(2).sum(-1) / float(x.shape[-1])),
    "lens": NormedWithLens,
    "converted": lambda: Normed(norm=nn.SyncBatchNorm),
}


def joined_batch(lengths):
    return PackedTensor.from_items(list(map(item, lengths)))


@scenario
def batch_norm():
    """In the first step one process has a batch of equal lengths, which is not packed, and the others have not."""
    found, lengths = {}, [30] * 4 + [20, 21, 23, 26, 3, 9, 4, 15, 1, 2, 2, 2, 7, 8, 5, 5]
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # it refuses a CPU
    for name, make in NORMED.items():
        dls = loaders(lengths, (range(16), range(16, 20)), bs=4, mix=0, seed=0)
        learn, counts = toy_learner(dls, make(), opt_func=SGD, lr=0.1), []
        count = torch.distributed.group.WORLD._get_sequence_number_for_group  # of the collective calls so far
        learn.add_cb(Callback(after_batch=lambda _, counts=counts, count=count: counts.append(count())))
        found[name] = trained(learn) | {"calls": counts, "level": learn.var_len.runner.level}
    return found


@scenario
def plain_planned_loader():
    rows = [(item(n).mean(1), n % 2) for n in LENGTHS]
    set_seed(rank_distrib())
    dls = DataLoaders(PlannedDL(rows[:40], bs=6, shuffle=True), PlannedDL(rows[40:], bs=6))
    return fitted_and_checked(learner(dls, lambda: nn.Linear(2, 2), loss_func=CrossEntropyLossFlat()))


class NormedTagger(Tagger):
    def __init__(self):
        super().__init__()
        self.norm = MaskedBatchNorm(2)

    def forward(self, x, lens):
        return super().forward(self.norm(x, lens))


def text(n):
    return dict.fromkeys(("input_ids", "labels"), np.arange(n) * n % 7)


def bigrams():
    set_seed(0)
    return Bigrams(7)


@scenario
def tokens(n_acc=None):
    """An epoch is one step, in which batches and processes have very different numbers of tokens."""
    block = DictBlock(pad_keys={"input_ids": 0, "labels": -100})
    dblock = DataBlock(block, get_x=text, splitter=IndexSplitter(range(12, 17)))
    dls = dblock.dataloaders([1, 1, *LENGTHS[:15]], bs=2 if n_acc else 12 // num_distrib(), num_workers=0)
    cbs = [GradientAccumulation(n_acc)] if n_acc else []
    learn = quiet(seq_learner(dls, bigrams(), opt_func=SGD, lr=0.1, metrics=Perplexity(), cbs=cbs, pack=bool(n_acc)))
    with learn.distrib_ctx():
        learn.fit(1)
    return weights(learn), learn.final_record[1:]


@scenario
def accumulated_tokens():
    return tokens(n_acc=12)


@scenario
def tagger_with_masked_batch_norm():
    tags = [np.arange(n) % 3 for n in LENGTHS]
    dls = SeqDataLoaders.from_arrays(
        list(map(item, LENGTHS)), tags, splits=SPLITS, budget=250, y_block=SeqTargetBlock()
    )
    tagging = {"loss_func": MaskedCrossEntropy(), "metrics": accuracy}
    return fitted_and_checked(learner(dls, NormedTagger, **tagging))


class DictModel(MeanModel):
    def forward(self, batch):
        return super().forward(batch["steps"].mT, batch["real"]["steps"].sum(1))


@scenario
def dicts():
    block = toy_block(DictBlock(pad_keys={"steps": 0}, mask_key="real"), get_x=lambda n: {"steps": item(n).T})
    learn = learner(
        block.dataloaders(LENGTHS, budget=250, n_widths=3, num_workers=0), DictModel, metrics=RocAucBinary()
    )
    with learn.distrib_ctx():
        inputs = learn.get_preds(with_input=True)[0]
    assert [len(one["steps"]) for one in inputs] == LENGTHS[40:]
    return fitted_and_checked(learn)


def window_loaders(seed, **kwargs):
    """On a copy of the recordings that is this process's own, as on several machines."""
    folder = Path(f"recordings{rank_distrib()}")
    for n in range(10):
        (folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / "ab"[n % 2] / f"{n}.wav", np.sin(np.arange(900 * n + 500) / (1 + n % 2)) / 2, 8000)
    spec = MelSpec(8000, n_fft=128, hop_length=64, n_mels=8)
    set_seed(rank_distrib())
    return WindowDataLoaders.from_folder(
        folder, secs=0.2, spec=spec, valid_pct=0.4, seed=seed, bs=4, num_workers=0, **kwargs
    )


@scenario
def audio_windows():
    return fitted_and_checked(quiet(seq_learner(window_loaders(0, balance=True), "cnn", metrics=accuracy)))


CLICKS = pd.DataFrame(np.argwhere(np.random.default_rng(0).random((13, 30)) < 0.4), columns=["user", "item"])


@scenario
def full_ranking():
    dls = RankingDataLoaders.from_df(CLICKS, valid_pct=0.3, seed=0, bs=50, val_bs=90)
    return fitted_and_checked(quiet(ranking_learner(dls, n_factors=4)))


@scenario
def sampled_ranking():
    dls = RankingDataLoaders.from_df(CLICKS, valid_pct=0.3, seed=0, bs=50, val_bs=30, val_n_neg=5, ahead=True)
    return fitted_and_checked(quiet(ranking_learner(dls, n_factors=4)))


@scenario
def hard_negatives():
    dls = RankingDataLoaders.from_df(
        CLICKS, valid_pct=0.3, seed=0, bs=50, val_bs=90, n_candidates=3, wgts=CLICKS.index % 3
    )
    return fitted_and_checked(quiet(ranking_learner(dls, n_factors=4)))


@scenario
def next_item():
    clicks = CLICKS.assign(time=CLICKS.index)
    dls = HistoryDataLoaders.from_df(clicks, time_col="time", seed=0, bs=3, val_bs=4, n_neg=4)
    return fitted_and_checked(quiet(ranking_learner(dls, n_factors=4)))


@scenario
def users():
    train, valid = Interactions.from_df(CLICKS).split(valid_pct=0.3, seed=0)
    dls = DataLoaders(UserDL(train, bs=3, with_items=True), UserDL(valid, bs=3, with_items=True))
    return fitted_and_checked(learner(dls, lambda: nn.Embedding(13, 30), loss_func=nn.BCEWithLogitsLoss()))


@scenario
def histories():
    train, valid = Interactions.from_df(CLICKS.assign(time=CLICKS.index), time_col="time").split("time", valid_pct=0.3)
    dls = DataLoaders(HistoryDL(train, budget=60, shuffle=True), HistoryDL(valid, budget=60))
    return fitted_and_checked(learner(dls, lambda: nn.EmbeddingBag(31, 30), loss_func=CrossEntropyLossFlat()))


def fitted_and_checked(learn):
    """The weights after an epoch, and the validation results with and without sharding."""

    def results():
        return [list(learn.validate()), [list(part) for part in learn.get_preds()]]

    with learn.distrib_ctx():
        learn.fit(1)
        sharded = results()
    return weights(learn), sharded, results()


def refusal(learn, work=lambda learn: learn.fit(1)):
    try:
        with learn.distrib_ctx(sync_bn=False):
            work(learn)
    except (ValueError, RuntimeError, AttributeError) as error:
        return str(error)


@scenario
def refusals():
    rows = [(torch.full((2, 3), float(n + rank_distrib())), 0) for n in range(8)]
    own_rows = DataLoaders(BucketDL(rows, bs=2, shuffle=True), BucketDL(rows, bs=2))
    set_seed(rank_distrib())
    return {
        "interactions": refusal(
            quiet(ranking_learner(RankingDataLoaders.from_df(CLICKS, valid_pct=0.3, seed=rank_distrib())))
        ),
        "recordings": refusal(quiet(seq_learner(window_loaders(seed=rank_distrib()), "cnn"))),
        "find_budget": refusal(learner(), find_budget),
        "split": refusal(learner(loaders(splits=None, bs=4, seed=rank_distrib()))),
        "rows": refusal(learner(own_rows, loss_func=CrossEntropyLossFlat())),
        "settings": refusal(learner(loaders(bs=4 + rank_distrib()))),
    }


def run_rank(rank, n_ranks, port, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n_ranks), MASTER_PORT=str(port))
    os.environ["ACCELERATE_USE_CPU"] = str(n_ranks == 2)  # accelerate connects the two, and we connect the three
    os.chdir(str(n_ranks))
    for name in names:
        try:
            torch.save(SCENARIOS[name](), f"{name}.{rank}.pt")
        except Exception:
            sys.exit(f"{name} failed in process {rank}:\n{traceback.format_exc()}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


ON_THREE = ["budget", "seven_batches", "stragglers", "batch_norm", "five_items"]

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for n_ranks, names in (2, sys.argv[1:] or list(SCENARIOS)), (3, ON_THREE):
        Path(str(n_ranks)).mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torch.multiprocessing.start_processes(run_rank, (n_ranks, port, names), n_ranks, start_method="fork")
