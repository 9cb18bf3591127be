"""What holds for every kind of learner: it trains, gives each item the answer that it gets alone, and exports."""

import contextlib
import functools
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from fastai.torch_core import set_seed

import fastai_varlen.all as varlen
from tests.devices.learners import LEARNERS, XS, YS, answer
from tests.toys import quiet, run_python

# Their loaders have no items to take one at a time
WITHOUT_ITEMS = ("stream", "ranking")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("learners")


@pytest.fixture(scope="module")
def trained(folder):
    @functools.cache
    def train(name):
        set_seed(0)
        with contextlib.chdir(folder):
            learn, item = LEARNERS[name]()
            before = [weight.detach().cpu().clone() for weight in learn.model.parameters()]
            quiet(learn).fit(1, 1e-2)
        assert not all(torch.equal(old, new.cpu()) for old, new in zip(before, learn.model.parameters()))
        return learn, item

    return train


@pytest.mark.parametrize("name", [name for name in LEARNERS if not any(word in name for word in WITHOUT_ITEMS)])
def test_each_item_gets_the_answer_that_it_gets_alone(trained, folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    learn, _ = trained(name)
    valid = learn.dls.valid
    singly = valid.new(bs=1, **({"budget": None} if getattr(valid, "budget", None) else {}))
    assert len(singly) == valid.n >= len(valid)
    for together, alone in zip(learn.get_preds(dl=valid)[0], learn.get_preds(dl=singly)[0], strict=True):
        torch.testing.assert_close(torch.as_tensor(together), torch.as_tensor(alone), atol=1e-4, rtol=1e-4)


def test_every_export_gives_the_same_answer_in_a_new_process(trained, folder, monkeypatch):
    monkeypatch.chdir(folder)
    expected = {}
    for name in LEARNERS:
        learn, item = trained(name)
        expected[name] = item, torch.as_tensor(answer(learn, name, item)).numpy()
        learn.export(folder / f"{name}.pkl")
    Path("expected.pickle").write_bytes(pickle.dumps(expected))
    printed = run_python("""
import pickle, numpy
from fastai.learner import load_learner
from tests.devices.learners import answer
for name, (item, expected) in pickle.load(open("expected.pickle", "rb")).items():
    found = numpy.asarray(answer(load_learner(f"{name}.pkl"), name, item))
    numpy.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4, err_msg=name)
    print("answered")
""")
    assert printed.count("answered") == len(LEARNERS)


def test_an_export_names_almost_only_public_classes():
    varlen.seq_learner(varlen.SeqDataLoaders.from_arrays(XS, YS, bs=4)).export("model.pkl")
    with zipfile.ZipFile("model.pkl") as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    named = {tuple(arg.split()) for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    ours = {name for module, name in named if module.startswith("fastai_varlen")}
    assert "BucketDL" in ours and len(inner := ours - set(varlen.__all__)) <= 3, inner
