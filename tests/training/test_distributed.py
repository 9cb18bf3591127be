"""Real gloo processes on loopback: two under `accelerate launch`, and three under `torchrun`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

from fastai_varlen.planning.shards import Shard, deal_batches
from fastai_varlen.training.distributed import sync_batchnorm
from tests import rank_scenarios as scenarios
from tests.toys import LENGTHS, run_python

TIME_LIMIT = 240  # seconds; a hang fails the launch
TRAIN = sorted(LENGTHS[:40])


def launch_command(n_ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launchers = {
        2: "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port",
        3: "torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port",
    }
    return [sys.executable, "-m", *launchers[n_ranks].split(), str(port), "-m", "tests.rank_scenarios"]


def launch(n_ranks, folder):
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HF_HOME": str(folder),  # so that no accelerate configuration of the user's applies
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": str(n_ranks == 2),  # accelerate connects the two, and we connect the three
        "OMP_NUM_THREADS": "1",
        "MPLBACKEND": "Agg",
    }
    with open(folder / "log", "w") as log:
        launcher = subprocess.Popen(launch_command(n_ranks), cwd=folder, env=env, stdout=log, stderr=log)
        try:
            launcher.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            print(f"No end after {TIME_LIMIT} s.", file=log)
        finally:
            launcher.terminate()  # it then ends its processes
            launcher.wait()


class Run:
    def __init__(self, n_ranks, folder):
        self.n_ranks, self.folder = n_ranks, folder

    def load(self, name):
        files = [self.folder / f"{name}.{rank}.pt" for rank in range(self.n_ranks)]
        assert all(file.exists() for file in files), (self.folder / "log").read_text()[-6000:]
        return [torch.load(file, weights_only=False) for file in files]

    def __getitem__(self, name):
        return [result for result, _ in self.load(name)]

    def warnings(self, name):
        return [message for _, told in self.load(name) for message in told]


@pytest.fixture(scope="session", params=[2, 3], ids=["accelerate, 2", "torchrun, 3"])
def run(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"ranks{request.param}"
    with FileLock(f"{folder}.lock"):  # one launch serves all test workers
        if not folder.exists():
            folder.mkdir()
            launch(request.param, folder)
    return Run(request.param, folder)


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert_close([found[name] for name in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_close(*pair)
    else:
        found, expected = (torch.as_tensor(one).as_subclass(torch.Tensor).double() for one in (found, expected))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def steps_of(results):
    """For each step, the batches that counted."""
    by_rank = [list(zip(result["seen"], result["counted"])) for result in results]
    return [[batch for batch, counted in step if counted] for step in zip(*by_rank, strict=True)]


def items_of(steps):
    return sorted(n for step in steps for batch in step for n in batch)


def naive_weights(steps, n_acc=1, reduction="mean", model=None):
    """SGD in one process, where a step's batches are one batch, worked out item by item."""
    model, waiting = model or scenarios.first_model(), []
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps:
        waiting += items_of([step])
        if len(waiting) >= n_acc:
            preds = torch.cat([model(scenarios.item(n)[None], torch.tensor([n])) for n in waiting])
            F.cross_entropy(preds, torch.tensor(waiting) % 2, reduction=reduction).backward()
            opt.step()
            opt.zero_grad()
            waiting = []
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    "name, settings",
    [
        *(
            (name, {})
            for name in ("budget", "packed", "seven_batches", "one_batch", "skipped_items", "cancelled_batches")
        ),
        ("no_validation_set", {}),
        ("accumulation", {"n_acc": 25}),
        ("summed_loss", {"reduction": "sum"}),
    ],
)
def test_weights_equal_one_process_on_the_joined_batches(run, name, settings):
    results = run[name]
    assert_close(results[0]["weights"], naive_weights(steps_of(results), **settings))
    for result in results:
        assert torch.equal(result["weights"], results[0]["weights"]) and result["losses"] == results[0]["losses"]


def test_each_item_counts_once_an_epoch_although_seeds_differed(run):
    steps = steps_of(run["budget"])
    assert items_of(steps) == sorted(TRAIN * 2)
    assert len({len(batch) for step in steps for batch in step}) > 2
    assert steps_of(run["with_workers"]) == steps


def test_packing_processes_get_random_batches_of_like_work(run):
    steps = steps_of(run["packed"])
    totals = [list(map(sum, step)) for step in steps]
    assert items_of(steps) == sorted(TRAIN * 2) and max(map(max, totals)) <= 250
    assert max(len(batch) * max(batch) for step in steps for batch in step) > 300
    assert all(min(step) > 0.8 * max(step) for step in (totals[0], totals[len(totals) // 2]))


def test_our_model_packs_on_each_process(run):
    results = run["our_model_packed"]
    expected = naive_weights(steps_of(results), model=scenarios.small_cnn().model)
    assert_close(results[0]["weights"][-len(expected) :], expected)  # after the input's statistics


def test_uneven_batches_stay_whole_and_repeats_are_reported(run):
    steps = steps_of(run["seven_batches"])
    assert len(steps) == -(-7 // run.n_ranks) and items_of(steps) == TRAIN
    assert sorted(len(batch) for step in steps for batch in step) == [4, 6, 6, 6, 6, 6, 6]
    (report,) = run.warnings("seven_batches")
    assert f"7 batches do not divide among {run.n_ranks}" in report and f"{-7 % run.n_ranks} repeat" in report


def test_a_step_holds_batches_of_neighbouring_length(run):
    expected = {2: [[5, 6, 7, 8], [1, 2, 3, 4]], 3: [[3, 4, 5, 6, 7, 8], [1, 2]]}[run.n_ranks]
    assert [items_of([step]) for step in steps_of(run["stragglers"])] == expected


def test_a_batch_whose_items_are_all_skipped_leaves_the_others_alone(run):
    assert items_of(steps_of(run["skipped_items"])) == sorted([n for n in TRAIN if n <= 45] * 2)


def test_processes_cancel_and_stop_together(run):
    assert [bool(step) for step in steps_of(run["cancelled_batches"])[:4]] == [True, False, False, True]
    assert any("cancelled a batch" in message for message in run.warnings("cancelled_batches"))
    assert [len(result["seen"]) for result in run["nan_loss"]] == [2] * run.n_ranks


@pytest.mark.parametrize("name", ["evaluation", "five_items", "one_validation_batch", "ragged_outputs"])
def test_metrics_and_predictions_equal_one_process(run, name):
    expected = scenarios.SCENARIOS[name]()
    for result in run[name]:
        assert_close(result, expected)


@pytest.mark.parametrize("name", ["tokens", "accumulated_tokens"])
def test_a_models_own_loss_is_weighted_by_the_tokens_of_all_processes(run, name):
    def mean_loss(lengths):
        rows = [torch.tensor(scenarios.text(n)["labels"])[None] for n in lengths]
        return sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows) / n_predicted(lengths)

    def n_predicted(lengths):
        return sum(lengths) - len(lengths)

    model = scenarios.bigrams()
    mean_loss(LENGTHS[:10]).backward()  # the two items of one token count for nothing
    torch.optim.SGD(model.parameters(), 0.1).step()
    loss = mean_loss(LENGTHS[10:15]).detach()
    for weights, record in run[name]:
        assert_close([weights, list(record)], [model.weight.detach().flatten(), [loss, loss.exp()]])


def test_metrics_during_a_fit_count_each_item_once(run):
    for record, fetched, preds, loss in run["during_fit"]:
        assert (record["train_count"], record["valid_count"]) == (40, 20)
        assert_close([fetched, record["valid_loss"]], [preds, loss])


def test_resume_in_mid_epoch(run):
    for whole, first, rest, _ in run["resume"]:
        assert first["seen"] + rest["seen"] == whole["seen"] and len(first["seen"]) < len(whole["seen"])
        assert torch.equal(rest["weights"], whole["weights"])
    state, dl = run["resume"][0][3], scenarios.loaders(bs=3).train
    dl.load_state_dict(state)
    with pytest.raises(ValueError, match=f"on {run.n_ranks} process"):
        list(dl)
    dl.load_state_dict(state | {"batches": 0})
    assert dl.epoch == 1 and len(list(dl)) == 13


def test_several_fits_and_lr_find_in_one_context(run):
    for found in run["many_calls"]:
        half = len(found["seen"]) // 2
        assert found["seen"][:half] != found["seen"][half:] and found["lrs"] == 20
        assert torch.equal(found["after"], run["many_calls"][0]["before"])
    assert [len(found["own test set"]) for found in run["many_calls"]] == [2, 3, 4][: run.n_ranks]


def test_one_process_predicts_alone_and_its_export_needs_no_accelerate(run):
    found = run["many_calls"][0]
    assert torch.equal(found["alone"], found["outside"][0])
    assert b"accelerate" not in (run.folder / "inside.pkl").read_bytes()
    learn = torch.load(run.folder / "inside.pkl", weights_only=False)
    assert_close(learn.predict(scenarios.item(5))[2], found["alone"])


def test_batch_norm_on_cpus_is_reported_and_ends_up_equal(run):
    assert any("`layer.0`" in message and "sync_bn=False" in message for message in run.warnings("batch_norm"))
    assert all(torch.equal(result["weights"], run["batch_norm"][0]["weights"]) for result in run["batch_norm"])


@pytest.mark.parametrize(
    "name",
    [
        "plain_planned_loader",
        "tagger_with_masked_batch_norm",
        "dicts",
        "audio_windows",
        "full_ranking",
        "sampled_ranking",
        "hard_negatives",
        "next_item",
        "users",
        "histories",
    ],
)
def test_other_loaders(run, name):
    for weights, sharded, alone in run[name]:
        assert torch.equal(weights, run[name][0][0])
        assert_close(sharded, alone)


def test_disagreement_and_a_missing_callback_are_refused(run):
    for errors in run["refusals"]:
        for name in ("split", "rows", "interactions", "recordings"):
            assert "different items in `dls[0]`" in str(errors[name]), name
        assert "outside `distrib_ctx`" in errors["find_budget"]
        assert "planned different batches" in errors["settings"]
        if run.n_ranks == 2:  # for the three, fastai fails earlier, since accelerate has not connected them
            assert "add `VarLenCallback()`" in errors["no callback"]


@pytest.mark.parametrize("n_ranks", [1, 2, 3, 8])
def test_dealing(n_ranks):
    rng = np.random.default_rng(n_ranks)
    for n in range(30):
        costs = rng.integers(1, 20, n)
        table = deal_batches(costs, n_ranks)
        assert sorted(table[table >= 0]) == list(range(n)) and Shard(table, 0).n_repeats == -n % n_ranks
        by_step = sorted(sorted(costs[step[step >= 0]]) for step in table)
        assert sum(map(max, by_step)) == np.sort(costs)[::-1][::n_ranks].sum()  # the least possible
        assert all((Shard(table, rank).turns >= 0).all() for rank in range(n_ranks))


def test_only_stock_batch_norms_are_converted():
    class Own(nn.BatchNorm1d):
        def forward(self, x, lens):
            return super().forward(x)

    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2)), Own(2))
    assert sync_batchnorm(model, on_cpu=True) == ["0.0", "1"]
    assert sync_batchnorm(model, on_cpu=False) == ["1"] and isinstance(model[0][0], nn.SyncBatchNorm)


def test_accelerate_is_optional():
    printed = run_python(
        "import sys; import fastai_varlen.all; print({'accelerate', 'fastai.distributed'} & set(sys.modules))\n"
        "sys.modules['accelerate'] = None\n"
        "try: import fastai_varlen.training.distributed\n"
        "except ImportError as error: print(error)"
    )
    assert printed.startswith("set()") and "[distributed]" in printed
