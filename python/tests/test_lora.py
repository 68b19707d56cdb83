"""peft's LoRA layers after `accelerate`, which joins each adapter to its base layer's product."""

import copy
import pickle

import peft
import pytest
import torch
from rewriting import assert_as_accurate
from test_accelerate import Operators
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from warploom.torch import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture
def layers(device):
    """Gives a stock LoRA layer, its accelerated twin and an input."""

    def make(dtype=torch.float32, is_conv1d=False, widens=False, quantize=None, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(Conv1D(40, 64) if is_conv1d else nn.Linear(64, 40)).to(device, dtype)
        config = peft.LoraConfig(
            target_modules=["0"], r=8, lora_alpha=24, init_lora_weights=False, **settings
        )
        stock = peft.get_peft_model(model, config, autocast_adapter_dtype=widens).get_base_model()[0].train()
        twin = copy.deepcopy(stock)
        assert accelerate(twin, quantize=quantize).adapted == [""]
        if quantize:
            stock.base_layer.weight.data.copy_(twin.base_layer.weight.dequantize())
        return stock, twin, torch.randn(2, 7, 64, device=device).to(dtype).requires_grad_()

    return make


def results(layer, x):
    """The result of `layer`, and the gradients of all that trains, under the same random numbers."""
    torch.manual_seed(1)
    y = layer(x)
    direction = (torch.arange(y.numel(), device=y.device) % 5 - 1.5).view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], direction)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "widens": True},
        {"dtype": torch.bfloat16, "is_conv1d": True, "bias": "all"},
        {"quantize": "int8"},
    ],
    ids=str,
)
def test_products_and_no_other_kernel_make_a_training_step(settings, layers):
    stock, twin, x = layers(**settings)
    exact = results(copy.deepcopy(stock).double(), x.detach().double().requires_grad_())
    assert_as_accurate(results(twin, x), results(stock, x), exact)
    with Operators() as operators:
        twin(x).backward(torch.empty(2, 7, 40, dtype=x.dtype, device=x.device))
    assert not operators.names & {"mm", "addmm", "mul", "add", "_to_copy"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_the_stock_mask_under_autocast(dtype, layers, device):
    stock, twin, x = layers(dtype, widens=True, lora_dropout=0.4)
    with torch.autocast(device, torch.bfloat16):
        got, want = results(twin, x), results(stock, x)
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_second_derivatives_and_a_base_layer_that_trains(dropout, layers):
    *both, x = layers(torch.float64, lora_dropout=dropout)
    second = []
    for layer in both:
        torch.manual_seed(1)
        leaves = [x, *layer.requires_grad_().parameters()]
        first = torch.autograd.grad(layer(x).square().sum(), leaves, create_graph=True)
        second.append(torch.autograd.grad(sum(each.square().sum() for each in first), leaves))
    assert_close(*second)


def test_a_scale_does_not_overflow_f16_where_the_stock_one_does_not(layers):
    *both, x = layers(torch.float16)
    for layer in both:
        nn.init.constant_(layer.lora_A.default.weight, 500)
        nn.init.constant_(layer.lora_B.default.weight, 2**-10)
    assert_close(*(layer(torch.ones_like(x)) for layer in both), rtol=2e-3, atol=0)


def hook(layer):
    layer.lora_A.default.register_forward_hook(lambda module, inputs, output: -output)


def second_adapter(layer):
    for parts in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
        parts["other"] = parts["default"]
    layer.set_adapter(["default", "other"])


@pytest.mark.parametrize(
    "change",
    [
        hook,
        second_adapter,
        lambda layer: layer.merge(),
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.scale_layer(0.25),
        lambda layer: layer.set_adapter("missing"),
        lambda layer: layer.lora_dropout.update({"default": nn.Tanh()}),
    ],
)
def test_whatever_is_done_to_the_layer_later_is_followed(change, layers):
    stock, twin, x = layers()
    before = stock(x)
    change(stock), change(twin)
    assert_close(twin(x), stock(x))
    assert stock.merged or not torch.equal(stock(x), before)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_kinds_of_adapter_run_as_peft_has_them(settings, layers):
    stock, twin, x = layers(**settings)
    assert_close(results(twin, x), results(stock, x), atol=1e-4, rtol=1e-4)


def test_mistakes_keywords_pickles_and_compilers_meet_the_stock_behaviour(layers):
    stock, twin, x = layers()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        twin(x[..., 1:])
    names = {"adapter_names": ["__base__", "default"]}
    assert_close(twin(x, **names), stock(x, **names))
    for other in (pickle.loads(pickle.dumps(twin)), torch.compile(twin, fullgraph=True, backend="aot_eager")):
        assert_close(other(x), stock(x))
