"""`--device=cuda` moves the PyTorch tests to a GPU, and adds those of streams, graphs and CuPy."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the PyTorch tests put their tensors")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name in ("test_cuda.py", "test_cupy.py") and config.getoption("device") == "cpu":
        return True
    return None


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.fixture
def whole(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-3, 4, shape, device=device).float()


@pytest.fixture(params=["eager", "compiled"])
def call(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function, *arguments: function(*arguments)
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    return lambda function, *arguments: torch.compile(function, **options)(*arguments)
