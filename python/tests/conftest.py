"""`--device cuda` moves the PyTorch tests to a GPU, and adds those of streams and graphs."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the PyTorch tests put their tensors")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_cuda.py" and config.getoption("device") == "cpu":
        return True
    return None


@pytest.fixture
def device(request):
    return request.config.getoption("device")
