"""accelerate's own mixed precision. Its settings are global, and a fork would inherit them, so the test spawns."""

import multiprocessing
import os
import socket

import fastai.distributed  # noqa: F401
import torch
from fastai.learner import load_learner

from fastai_varlen.all import VarLenCallback
from tests.toys import Lens, flat, toy_dls, toy_learner


class Precision(Lens):
    def forward(self, x, lens):
        if self.training:
            self.trained_in = self.other(x[:, :1, 0]).dtype
        return super().forward(x, lens)


def train_and_export(port):
    launch = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ.update(launch, ACCELERATE_MIXED_PRECISION="bf16", ACCELERATE_USE_CPU="True", HF_HOME=os.getcwd())
    learn = toy_learner(toy_dls(num_workers=0), Precision(), cbs=VarLenCallback())
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1)
        learn.fit(1)
        learn.export("inside.pkl")
    learn.export("after.pkl")


def test_a_learner_that_trained_in_it_exports():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=train_and_export, args=(port,), daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    for name in ("inside.pkl", "after.pkl"):
        learn = load_learner(name)
        assert learn.model.trained_in == torch.bfloat16 and learn.predict(7)[2].dtype == torch.float32
        assert learn.model(flat(7)[None], torch.tensor([7]))[0, 0] == 7
