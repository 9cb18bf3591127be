"""Streams on two real processes, with and without workers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from tests.stream_ranks import SOURCES, N, read


def launch(folder):
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "HF_HOME": str(folder),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "true",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.stream_ranks", str(folder)]
    with open(folder / "log", "w") as log:
        ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        processes = [subprocess.Popen(command, cwd=folder, env=env | rank, stdout=log, stderr=log) for rank in ranks]
        try:
            for process, seconds in zip(processes, (260, 30)):
                process.wait(seconds)  # a hang fails the launch
        finally:
            for process in processes:
                process.kill()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "stream_ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            launch(folder)
    assert (folder / "1.pt").exists(), (folder / "log").read_text()[-5000:]
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("name", SOURCES)
def test_every_item_comes_exactly_once_in_a_pass(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert sorted(first["loop"] + second["loop"]) == list(range(N))
    passes = [rank["seen"][: len(rank["loop"])] for rank in (first, second)]
    assert sorted(passes[0] + passes[1]) == list(range(N))


@pytest.mark.parametrize("name", SOURCES)
def test_the_processes_stay_in_step_and_validate_on_everything(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert torch.equal(first["weights"], second["weights"]) and first["scores"] == second["scores"]
    assert torch.equal(first["preds"], second["preds"]) and len(first["preds"]) == N
    if len(first["alone"]) == N:  # the source gives each process all of it, so there is one order
        assert torch.allclose(first["preds"], first["alone"], atol=1e-6)


def test_a_loop_in_order_deals_whole_batches(ranks):
    assert [rank["plain"] for rank in ranks] == [[idx for idx in range(N) if idx // 5 % 2 == at] for at in (0, 1)]


def test_the_first_process_s_state_resumes_all(ranks):
    for unbroken, again in (rank["resumed"] for rank in ranks):
        assert len(again) == 20 and again == unbroken


def test_a_process_without_any_item_keeps_step(ranks):
    (first, n_preds), (second, _) = (rank["one item"] for rank in ranks)
    assert torch.equal(first, second) and n_preds == 1


def test_shards_that_are_undeclared_or_uneven_are_refused(ranks):
    for undeclared, uneven in (rank["refusals"] for rank in ranks):
        assert "sharded=True" in undeclared and "uneven" in uneven


def test_the_processes_share_one_set_of_statistics(ranks):
    steps = np.concatenate([x for x, _ in read()])
    assert ranks[0]["statistics"] == ranks[1]["statistics"] == pytest.approx([steps.mean(), steps.std()], rel=0.02)
