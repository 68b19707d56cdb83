"""`--device=cuda` moves the PyTorch tests to a GPU, and adds those of streams, graphs and CuPy.

`--offline` gives the tests that download a published model a small generated one of its architecture instead.
"""

import os
from importlib.metadata import version

import pytest
import torch

from warploom.torch._modules import linear

# JAX would take most of a GPU for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the PyTorch tests put their tensors")
    parser.addoption(
        "--offline", action="store_true", help="generate small models in place of published ones"
    )


def pytest_ignore_collect(collection_path, config):
    if collection_path.name in ("test_cuda.py", "test_cupy.py") and config.getoption("device") == "cpu":
        return True
    # These need transformers 5.
    if collection_path.name.startswith(("test_experts", "test_pretrained")) and version("transformers") < "5":
        return True
    return None


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.fixture(autouse=True)
def short_products_are_recorded(monkeypatch):
    """On a GPU, `accelerate` would leave the training of layers as small as the tests' to PyTorch."""
    monkeypatch.setitem(linear.SHORTEST_RECORDED, "cuda", 0)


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


@pytest.fixture
def published_models(request, tmp_path, monkeypatch):
    """Under `--offline`, moves to a folder in which each published model's name is a generated model's path."""
    if not request.config.getoption("offline"):
        return
    import transformers

    sizes = {"vocab_size": 384, "hidden_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 1}
    configs = {
        "openai-community/gpt2": transformers.GPT2Config(**sizes),
        "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.LlamaConfig(
            **sizes, num_hidden_layers=2, intermediate_size=48
        ),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
    monkeypatch.chdir(tmp_path)
