"""Everything that a release stored opens, and gives the answers that it gave then."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.learner import load_learner

from fastai_varlen.all import Ragged
from fastai_varlen.core import PICKLE_FORMAT, Versioned
from tests.releases import cases, inputs
from tests.releases.store import store_here

RELEASES = sorted(answers.parent for answers in Path(__file__).parent.glob("*/answers.json"))


def stored(pattern):
    files = [(release, file.stem) for release in RELEASES for file in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("release, name", files, ids=[f"{one.name}-{name}" for one, name in files])


every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def answers(release, monkeypatch):
    """The release's answers, with a copy of its files in the working folder."""
    shutil.copytree(release, ".", dirs_exist_ok=True)
    monkeypatch.setitem(sys.modules, "inputs", inputs)  # where the first release's export finds the user's model
    return json.loads(Path("answers.json").read_text())


def assert_export_answers(name, wanted):
    with load_learner(f"{name}.pkl").no_bar() as learn:
        np.testing.assert_allclose(cases.ask(name, learn), wanted, atol=1e-4)


@stored("*.pkl")
def test_an_export_gives_its_answer(answers, name):
    assert_export_answers(name, answers[name])


@stored("models/*.pth")
def test_weights_load_into_the_same_call(answers, name):
    with (
        cases.checkpoint_learner(name)
        .load(name, weights_only=False, with_opt=name != "weights_default")
        .no_bar() as learn
    ):
        np.testing.assert_allclose(cases.checkpoint_answer(learn), answers[name], atol=1e-4, rtol=1e-6)


@every_release
def test_stores_and_batches_open(answers):
    assert all(np.array_equal(item, x) for item, x in zip(Ragged.load("ragged"), cases.XS[:5], strict=True))
    batch, _ = torch.load("dict_batch.pt", weights_only=False)
    assert all(item["ids"].tolist() == list(range(n)) for item, n in zip(batch.unpad(), batch.item_lens, strict=True))


@every_release
def test_plans_and_loader_states_give_the_same_batches(answers):
    assert cases.seeded_plan() == answers["plan"]
    dl = cases.arrays().train
    dl.load_state_dict(answers["state"])
    assert [y.tolist() for _, y in dl] == answers["labels_after_state"]


@pytest.mark.parametrize("release", [one for one in RELEASES if one.name != "5fe0d51"], ids=lambda folder: folder.name)
def test_a_stream_resumes(answers):
    dl = cases.stream_loaders().train
    dl.load_state_dict(answers["stream_state"])
    with warnings.catch_warnings(action="ignore"):  # a list is read again up to the stored place
        assert [y.tolist() for _, y in dl] == answers["labels_after_stream_state"]


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade fastai_varlen"):
        Versioned().__setstate__({"_format": PICKLE_FORMAT + 1})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_next_release_can_be_stored():
    store_here()
    answers = json.loads(Path("answers.json").read_text())
    assert json.loads((RELEASES[0] / "answers.json").read_text()).keys() <= answers.keys()
    for export in Path().glob("*.pkl"):
        assert_export_answers(export.stem, answers[export.stem])
