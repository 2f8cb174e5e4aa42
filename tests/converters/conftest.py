import pytest


@pytest.fixture(autouse=True)
def on_each_device(engine_device):
    pass
