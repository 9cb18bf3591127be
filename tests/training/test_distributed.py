"""Real gloo processes on loopback: two for every scenario, and three for some."""

import os
import signal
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
from tests import rank_scenarios as scenarios
from tests.toys import LENGTHS

TIME_LIMIT = 290  # seconds; a hang fails the launch
TRAIN = sorted(LENGTHS[:40])


def launch(folder):
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HF_HOME": str(folder),  # so that no accelerate configuration of the user's applies
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "MPLBACKEND": "Agg",
    }
    with open(folder / "log", "w") as log:
        command = [sys.executable, "-m", "tests.rank_scenarios"]
        parent = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            parent.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            print(f"No end after {TIME_LIMIT} s.", file=log)
            os.killpg(parent.pid, signal.SIGKILL)


class Run:
    def __init__(self, n_ranks, folder):
        self.n_ranks, self.folder = n_ranks, folder / str(n_ranks)

    def __getitem__(self, name):
        files = [self.folder / f"{name}.{rank}.pt" for rank in range(self.n_ranks)]
        assert all(file.exists() for file in files), (self.folder.parent / "log").read_text()[-6000:]
        return [torch.load(file, weights_only=False) for file in files]


@pytest.fixture(scope="session")
def run(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with FileLock(f"{folder}.lock"):  # one launch serves all test workers
        if not folder.exists():
            folder.mkdir()
            launch(folder)
    return Run(getattr(request, "param", 2), folder)


on_two_and_three = pytest.mark.parametrize("run", [2, 3], indirect=True)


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


@pytest.mark.parametrize("run", [3], indirect=True)
def test_three_processes_equal_one(run):
    assert_close(run["budget"][0]["weights"], naive_weights(steps_of(run["budget"])))
    assert_close(run["five_items"], [scenarios.five_items()] * 3)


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


@on_two_and_three
def test_uneven_batches_stay_whole(run):
    steps = steps_of(run["seven_batches"])
    assert len(steps) == -(-7 // run.n_ranks) and items_of(steps) == TRAIN
    assert sorted(len(batch) for step in steps for batch in step) == [4, 6, 6, 6, 6, 6, 6]


@on_two_and_three
def test_a_step_holds_batches_of_neighbouring_length(run):
    expected = {2: [[5, 6, 7, 8], [1, 2, 3, 4]], 3: [[3, 4, 5, 6, 7, 8], [1, 2]]}[run.n_ranks]
    assert [items_of([step]) for step in steps_of(run["stragglers"])] == expected


def test_a_batch_whose_items_are_all_skipped_leaves_the_others_alone(run):
    assert items_of(steps_of(run["skipped_items"])) == sorted([n for n in TRAIN if n <= 45] * 2)


def test_processes_cancel_and_stop_together(run):
    assert [bool(step) for step in steps_of(run["cancelled_batches"])[:4]] == [True, False, False, True]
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


@on_two_and_three
@pytest.mark.parametrize("name", scenarios.NORMED)
def test_processes_that_share_batch_norm_make_the_same_collective_calls_on_every_level(run, name):
    results = [found[name] for found in run["batch_norm"]]
    assert {len(set(result["seen"][at])) == 1 for result in results for at in (0, 1)} == {True, False}
    for result in results:
        assert result["calls"] == results[0]["calls"] and torch.equal(result["weights"], results[0]["weights"])
    assert min(np.diff(results[0]["calls"][:2])) > 4  # two layers, forward and backward
    assert max(result["level"] for result in results) == (name if isinstance(name, int) else 1)


@on_two_and_three
@pytest.mark.parametrize("name", [1, 2, "converted"])
def test_shared_batch_norm_equals_one_process_on_the_joined_batches(run, name):
    results, model = [found[name] for found in run["batch_norm"]], scenarios.NORMED[name]()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps_of(results):
        lengths = items_of([step])
        F.cross_entropy(model(scenarios.joined_batch(lengths)), torch.tensor(lengths) % 2).backward()
        opt.step()
        opt.zero_grad()
    assert_close(results[0]["weights"], torch.cat([one.flatten().float() for one in model.state_dict().values()]))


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


def test_disagreement_is_refused(run):
    for errors in run["refusals"]:
        for name in ("split", "rows", "interactions", "recordings"):
            assert "different items in `dls[0]`" in str(errors[name]), name
        assert "outside `distrib_ctx`" in errors["find_budget"]
        assert "planned different batches" in errors["settings"]


@pytest.mark.parametrize("n_ranks", [1, 2, 3, 8])
def test_dealing(n_ranks):
    rng = np.random.default_rng(n_ranks)
    for n in range(30):
        costs = rng.integers(1, 20, n)
        table = deal_batches(costs, n_ranks)
        assert sorted(table[table >= 0]) == list(range(n)) and (table < 0).sum() == -n % n_ranks
        by_step = sorted(sorted(costs[step[step >= 0]]) for step in table)
        assert sum(map(max, by_step)) == np.sort(costs)[::-1][::n_ranks].sum()  # the least possible
        assert all((Shard(table, rank).turns >= 0).all() for rank in range(n_ranks))
