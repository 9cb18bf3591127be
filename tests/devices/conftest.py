import pytest

from tests.devices.pretend import pretend_gpu


@pytest.fixture
def gpu():
    with pretend_gpu() as device:
        yield device
