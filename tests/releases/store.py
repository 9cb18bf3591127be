"""Stores what a user of the checked-out commit would store, with its answers. Run it once for each release."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import fastai.callback.all  # noqa: F401
import numpy as np
import soundfile
import torch
from fastai.torch_core import set_seed

from fastai_varlen.all import Ragged
from tests.releases import cases
from tests.releases.inputs import checkpoint_tasks, tone


def store_here():
    set_seed(0)
    for at in range(6):
        path = Path("audio", "ab"[at % 2], f"{at}.wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, tone(at) + np.random.default_rng(at).normal(0, 0.02, len(tone(at))), 2000)

    answers = {"plan": cases.seeded_plan()}
    for name, learn in (cases.sequence_learners() | cases.audio_learners() | cases.collab_learners()).items():
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-2)
            answers[name] = cases.ask(name, learn)
        learn.path = learn.dls.path = Path(".")
        learn.export(f"{name}.pkl")
    for name in checkpoint_tasks():
        learn = cases.checkpoint_learner(name)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, 1e-2)
            answers[name] = cases.checkpoint_answer(learn)
        learn.save(name, with_opt=name != "weights_default")

    torch.save(cases.dict_loaders().valid.one_batch(), "dict_batch.pt")
    Ragged.from_list(cases.XS[:5]).save("ragged")
    batches = iter(dl := cases.arrays().train)
    next(batches)
    answers["state"] = dl.state_dict()
    answers["labels_after_state"] = [y.tolist() for _, y in batches]
    list(dl := cases.stream_loaders().train)
    answers["stream_state"] = dl.state_dict()
    answers["labels_after_stream_state"] = [y.tolist() for _, y in dl]
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    if (folder := Path(__file__).resolve().with_name(commit)).exists():
        sys.exit(f"{folder} exists. What a release stored is never replaced.")
    folder.mkdir()
    with contextlib.chdir(folder):
        store_here()
