"""`accelerate` on mixtures of experts. It needs transformers 5, which gives them an interface."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from test_accelerate import Operators
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

from warploom.torch import accelerate
from warploom.torch._modules import linear

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 48, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=5, moe_intermediate_size=48),
    "mixtral": lambda: transformers.MixtralConfig(
        **SIZES, num_local_experts=5, hidden_act="gelu_pytorch_tanh"
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES | {"intermediate_size": 32}, num_local_experts=5),
}
NAME = "model.layers.0.mlp.experts"


def random_model(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[family](), experts_implementation="eager").eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.7 if parameter.ndim == 3 else 0.3)
    return model


@pytest.fixture(params=[(family, quantize) for family in CONFIGS for quantize in (None, "int4")], ids=str)
def models(request, device):
    """An accelerated model, the stock one with the weights that its products see, and an input."""
    family, quantize = request.param
    stock = random_model(family).to(device)
    model = copy.deepcopy(stock)
    report = accelerate(model, quantize=quantize)
    assert report.experts == [NAME] and (NAME in report.quantized) == bool(quantize)
    assert not any("experts" in name for name in report.left) and "mixtures of experts replaced: 1" in str(
        report
    )
    for key, parameter in stock.named_parameters():
        module, _, name = key.rpartition(".")
        parameter.data.copy_(getattr(model.get_submodule(module), name).detach())
    return model, stock, torch.randint(50, (2, 7), device=device)


def routed(device, tokens=6):
    """Arguments for five experts, of which the second gets no token."""
    choices = torch.tensor([[0, 2], [4, 0], [2, 3], [3, 2], [4, 2], [2, 0]], device=device)[:tokens]
    return torch.randn(tokens, 32, device=device), choices, torch.rand(tokens, 2, device=device)


@torch.no_grad()
def test_experts_give_the_stock_logits_in_two_products_and_no_wait(models):
    model, stock, tokens = models
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in (model, pickle.loads(pickle.dumps(model)), compiled):
        assert_close(each(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=1e-4)
    torch.compiler.reset()
    with Operators() as operators:
        model.get_submodule(NAME)(*routed(tokens.device))
    assert "product" in operators.names
    assert not operators.names & {
        "nonzero",
        "_local_scalar_dense",
        "mm",
        "dequantize",
        "sigmoid",
        "silu",
        "gelu",
    }


@pytest.mark.parametrize("are_frozen", [True, False])
def test_gradients_reach_the_router_and_the_layers_below(models, are_frozen):
    *both, tokens = models
    for model in both:
        for name in ("gate_up_proj", "down_proj"):
            model.get_submodule(NAME)._parameters.get(name, torch.empty(0)).requires_grad_(not are_frozen)
        model(tokens, labels=tokens).loss.backward()
    got = {name: p.grad for name, p in both[0].named_parameters() if p.requires_grad}
    assert_close(got, {name: both[1].get_parameter(name).grad for name in got}, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("shortest", "is_taken"), [(0, True), (2**36, False)])
def test_grouped_experts_that_the_host_would_bound_are_trained_by_pytorch(
    shortest, is_taken, device, monkeypatch
):
    model = random_model("qwen3").to(device, torch.bfloat16).requires_grad_(False)
    model.set_experts_implementation("grouped_mm")
    accelerate(model)
    monkeypatch.setitem(linear.SHORTEST_RECORDED, device, shortest)
    x, choices, shares = routed(device)
    with Operators() as operators:
        model.get_submodule(NAME)(x.bfloat16().requires_grad_(), choices, shares.bfloat16())
    assert ("product" in operators.names) == is_taken


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_choice_of_an_expert_that_is_elsewhere_adds_nothing(models, needs_gradient):
    got, want = (model.get_submodule(NAME).requires_grad_(False) for model in models[:2])
    x, choices, shares = routed(models[2].device)
    x.requires_grad_(needs_gradient)
    here = choices != 2
    assert_close(
        got(x, choices.where(here, 5), shares), want(x, choices, shares * here), atol=1e-3, rtol=1e-4
    )
    assert got(*routed(x.device, 0)).shape == (0, 32)


@torch.no_grad()
def test_a_changed_gate_is_honoured(models):
    both = [model.get_submodule(NAME) for model in models[:2]]
    arguments = routed(models[2].device)
    for experts in both:
        experts.limit, experts.act_fn = 0.5, nn.Softplus()
    assert_close(*(experts(*arguments) for experts in both), atol=1e-3, rtol=1e-4)
    both[1].config._experts_implementation = "batched_mm"
    with mock.patch.object(type(both[1]), "_apply_gate", lambda self, z: z.chunk(2, -1)[1].tanh()):
        assert_close(*(experts(*arguments) for experts in both), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_experts_are_saved_and_loaded(models, tmp_path):
    model, _, tokens = models
    want = model(tokens).logits
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager").to(tokens.device)
    assert_close(loaded(tokens).logits, want, atol=1e-4, rtol=1e-4)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_close(model(tokens).logits, want)
    assert (
        model.bfloat16()(tokens).logits.dtype == model.get_submodule(NAME).down_proj.dtype == torch.bfloat16
    )


def test_a_state_dict_whose_experts_are_plain_loads_once_they_are_kept():
    models = [random_model("qwen3") for _ in range(3)]
    for model, keep in zip(models, [["lm_head", "experts"], ["lm_head", "experts"], None], strict=True):
        accelerate(model, quantize="int4", keep=keep)
    assert not any(models[1].load_state_dict(models[0].state_dict()))
    with pytest.raises(RuntimeError, match=r"gate_up_proj is plain .* keep"):
        models[2].load_state_dict(models[0].state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="gate_up_proj is quantised in the state dict"):
        models[0].load_state_dict(models[2].state_dict(), strict=False)


@use_experts_implementation(has_gate=False)
class Ungated(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 5, nn.ReLU()
        self.up_proj, self.down_proj = (
            nn.Parameter(torch.randn(5, 8, 32)),
            nn.Parameter(torch.randn(5, 32, 8)),
        )

    def forward(self, x, choices, shares):
        hidden = self.act_fn(torch.einsum("tk,tcnk->tcn", x, self.up_proj[choices]))
        return torch.einsum("tcn,tckn,tc->tk", hidden, self.down_proj[choices], shares)


@torch.no_grad()
def test_any_class_with_the_interface_is_taken(device):
    experts, (x, choices, shares) = Ungated(random_model("qwen3").config).to(device), routed(device)
    want = experts(x, choices, shares)
    assert accelerate(experts).experts == [""]
    with Operators() as operators:
        assert_close(experts(x, shares=shares, choices=choices), want, atol=1e-4, rtol=1e-4)
    assert not operators.names & {"bmm", "relu"}


def test_routing_refuses_choices_that_are_no_indices_and_shares_of_another_shape(device):
    _, choices, shares = routed(device)
    torch.library.opcheck(torch.ops.warploom.route, (choices.T, shares.T, 5))
    with pytest.raises(ValueError, match="must be a matrix of i32 or i64"):
        torch.ops.warploom.route(shares, shares, 5)
    with pytest.raises(ValueError, match=r"shares is .* must be contiguous f32 \[6, 2\]"):
        torch.ops.warploom.route(choices, shares[:3], 5)
