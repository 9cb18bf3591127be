import pytest


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Large rows take other ways than small ones."""
    if request.param == "large":
        monkeypatch.setattr("fastai_varlen.packed.tensor.SMALL", 0)
