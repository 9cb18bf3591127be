import matplotlib
import matplotlib.pyplot as plt
import pytest
import torch
from fastai.torch_core import set_seed
from fastcore.basics import defaults

matplotlib.use("Agg")
torch.set_num_threads(1)
defaults.cpus = 0  # fastai's default number of workers; tests of workers ask for them


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Seeded, in a folder of its own, and with no figure left open."""
    set_seed(0)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(params=[0, 2], ids=["no workers", "2 workers"])
def workers(request):
    return request.param
