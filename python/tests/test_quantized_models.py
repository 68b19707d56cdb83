"""Quantised layers where transformers, peft and PyTorch touch them, and what the last release stored of them."""

import copy
import pickle
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

import warploom
from warploom.torch import _loading, _operators, accelerate

STORED = Path(__file__).parent / "stored"
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**SIZES, intermediate_size=48),
}


def quantized_and_plain(stock, **options):
    """A quantised copy of `stock`, and `stock` itself with the weights that the copy's products see."""
    model = copy.deepcopy(stock)
    for name in accelerate(model, **{"quantize": "int4", **options}).quantized:
        stock.get_submodule(name).weight.data.copy_(model.get_submodule(name).weight)
    return model, stock


@pytest.fixture(params=CONFIGS)
def models(request, device):
    """A quantised model, its plain equal, and an input."""
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(CONFIGS[request.param]).to(device).eval()
    return *quantized_and_plain(stock), torch.randint(50, (2, 7), device=device)


@pytest.fixture(params=[nn.Linear, Conv1D])
def layers(request, device):
    """A quantised layer of 64 inputs and 6 outputs, and its plain equal."""
    torch.manual_seed(0)
    return quantized_and_plain((nn.Linear(64, 6) if request.param is nn.Linear else Conv1D(6, 64)).to(device))


READS = [
    lambda w: [*w.shape, w.ndim, w.size(1), w.numel(), len(w), w.element_size(), w.is_floating_point()],
    lambda w: torch.zeros(1, dtype=w.dtype, device=w.device),
    lambda w: [w.data, w.detach(), w.clone(), w.T, w.t()[1:, ::2], w[1], w.unsqueeze(0), w.chunk(2, 1)],
    lambda w: [w.float(), w.double(), w.to(torch.bfloat16), w.cpu(), w.contiguous(), w.reshape(-1)],
    lambda w: [w + 1, w.T @ w, F.linear(w, w), torch.cat([w, w]), w.norm(dim=1), w[[1, 0]]],
    lambda w: [torch.zeros_like(w).copy_(w), w.new_ones(2), w.tolist(), w.cpu().numpy()],
    lambda w: [copy.deepcopy(w), pickle.loads(pickle.dumps(w)), warploom.linear(w * 1, w)],
]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_quantised_weight_reads_as_a_tensor(layers, read, mode):
    got, want = (layer.weight.detach() for layer in layers)
    assert isinstance(got, torch.Tensor) and (got.dtype, got.device) == (want.dtype, want.device)
    with mode():
        assert_close(read(got), read(want))
        assert_close(read(layers[0].weight), read(want))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: layer.weight.T[1:].zero_(),
        lambda layer: torch.neg(layer.weight, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: setattr(layer.weight, "data", layer.weight + 1),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
    ],
)
def test_a_write_to_a_quantised_weight_is_refused_and_never_lost(layers, write):
    with pytest.raises(NotImplementedError, match="quantised cannot be changed"):
        write(layers[0])


def test_a_quantised_weight_s_memory_is_not_handed_out(layers):
    with pytest.raises((TypeError, ValueError), match=r"null pointer|no strided array"):
        warploom.quantize(layers[0].weight)


@torch.no_grad()
def test_a_quantised_weight_follows_its_module_s_type(layers, call):
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        got, want = (layer.to(dtype) for layer in layers)
        x = torch.ones(64, device=want.weight.device)
        assert got.weight.dtype == dtype
        assert_close(
            call(lambda x, got=got: got(x.to(got.weight.dtype)), x), want(x.to(dtype)), atol=0.02, rtol=0
        )


def test_a_quantised_layer_gives_the_gradients_of_its_input_and_its_bias(layers, call):
    x = torch.randn(2, 3, 64, device=layers[1].weight.device, requires_grad=True)
    assert_close(*(torch.autograd.grad(call(layer, x).square().sum(), [x, layer.bias]) for layer in layers))


def test_a_quantised_layer_can_be_transformed_and_traced(layers):
    x = torch.randn(3, 64, device=layers[1].weight.device)
    for transform in [
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.vmap,
        lambda layer: lambda x: torch.autograd.functional.jacobian(layer, x, vectorize=True),
        lambda layer: torch.jit.trace(layer, x),
        lambda layer: torch.fx.symbolic_trace(nn.Sequential(layer)),
    ]:
        assert_close(*(transform(layer)(x) for layer in layers))


@torch.no_grad()
def test_buffers_of_another_format_are_read_as_that_format(device):
    layer, other, x = (
        nn.Linear(64, 4, device=device),
        nn.Linear(64, 4, device=device),
        torch.randn(64).to(device),
    )
    accelerate(layer, quantize="int8")
    accelerate(other, quantize="fp8")
    own = layer(x)
    assert_close(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    assert_close(layer(x), own)
    for mine, theirs in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        mine.copy_(theirs)
    assert_close(layer(x), other(x))


@torch.no_grad()
def test_a_model_that_reads_its_weights_types_runs(device):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    both = quantized_and_plain(transformers.T5EncoderModel(config).to(device).eval())
    tokens = torch.randint(50, (2, 7), device=device)
    assert_close(*(model(tokens).last_hidden_state for model in both), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_train_on_a_quantised_model_and_come_off_again(models, use_dora):
    *both, tokens = models
    before, results = both[1](tokens).logits, []
    for model in both:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
        adapted = peft.get_peft_model(model, config).eval()
        output = adapted(tokens, labels=tokens)
        results.append(
            [
                output.logits,
                torch.autograd.grad(output.loss, [p for p in adapted.parameters() if p.requires_grad]),
            ]
        )
        if model is both[0]:
            for is_safe in (False, True):
                with pytest.raises(NotImplementedError, match="merge adapters into it, before"):
                    adapted.merge_and_unload(safe_merge=is_safe)
        assert_close(adapted.unload()(tokens).logits, before)
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_model_that_already_has_adapters_is_quantised_beneath_them(models):
    _, plain, tokens = models
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, stock = quantized_and_plain(peft.get_peft_model(plain, config).eval())
    names = accelerate(model).quantized
    assert names and all(name.endswith(".base_layer") for name in names)
    trained = [[p for p in each.parameters() if p.requires_grad] for each in (model, stock)]
    losses = [each(tokens, labels=tokens).loss for each in (model, stock)]
    assert_close(*map(torch.autograd.grad, losses, trained))


@torch.no_grad()
def rounded_activations(model, tokens):
    """The `activations` of each product with a quantised weight that `model` makes."""
    # Under the profiler, every product takes the one way.
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profiler, mock.patch.object(_operators, "product", wraps=_operators.product) as product:
        model(tokens)
    requests = [call.args[0] for call in product.call_args_list]
    return {each.get("activations") for each in requests if isinstance(each["b"], warploom.QuantizedWeight)}


@pytest.mark.parametrize("activations", ["fp8", "int8"])
@torch.no_grad()
def test_activations_are_rounded_only_on_request(models, activations, call):
    model, stock, tokens = models
    assert rounded_activations(model, tokens) == {None}
    accelerate(model, activations=activations)
    assert rounded_activations(model, tokens) == {activations}
    assert_close(call(lambda x: model(x).logits, tokens), stock(tokens).logits, atol=0.02, rtol=0)
    layer = model.get_submodule(accelerate(model, activations=activations).quantized[0])
    x = torch.randn(40, 32, device=tokens.device)
    assert torch.equal(
        layer(x), warploom.linear(x, layer.weight.quantized, layer.bias, activations=activations)
    )
    for given, cause in [(activations, "the model has none"), ("fp4", "must be")]:
        with pytest.raises(ValueError, match=cause):
            accelerate(stock, activations=given)


def test_from_pretrained_refuses_an_old_transformers_by_name(monkeypatch):
    monkeypatch.setattr(_loading, "version", lambda _: "4.57.6")
    with pytest.raises(ImportError, match=r"needs transformers 5\.17 or later, but this is 4\.57\.6"):
        warploom.torch.from_pretrained("any")


def test_a_backward_pass_keeps_no_decoded_weight(device, call):
    layer, x, kept = (
        nn.Linear(256, 256, device=device),
        torch.ones(256, device=device, requires_grad=True),
        [],
    )
    accelerate(layer, quantize="int4")
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: kept.append(saved) or saved, lambda saved: saved
    ):
        call(layer, x)
    assert [saved.data_ptr() for saved in kept] == [layer.weight_data.data_ptr()]


@pytest.mark.parametrize("how", ["whole", "part", "given state", "unpickled"])
@torch.no_grad()
def test_save_pretrained_comes_back_with_the_same_logits(models, how, tmp_path):
    model, stock, tokens = models
    if how == "part":
        model = stock
        assert accelerate(model.base_model, quantize="int8").quantized
    elif how == "unpickled":
        model = pickle.loads(pickle.dumps(model))
    keys = [*model.state_dict()]
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if how == "given state" else None)
    loaded, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values()) and [*model.state_dict()] == keys
    assert_close(loaded.to(tokens.device)(tokens).logits, model(tokens).logits)


class Published(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 4)


@torch.no_grad()
def test_the_hub_s_own_save_pretrained_comes_back_too(tmp_path):
    model, x = Published(), torch.randn(64)
    accelerate(model, quantize="int8")
    model.save_pretrained(tmp_path)
    assert_close(Published.from_pretrained(tmp_path).layer(x), model.layer(x))


def test_a_lenient_load_never_drops_a_weight(layers):
    layer, plain = layers
    assert not any(layer.load_state_dict(plain.state_dict(), strict=False))
    nn.init.normal_(plain.weight)
    accelerate(plain)
    with pytest.raises(RuntimeError, match="weight is plain in the state dict"):
        layer.load_state_dict(plain.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="weight is quantised in the state dict"):
        plain.load_state_dict(layer.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="cannot be read without weight_description"):
        layer.load_state_dict({"weight_data": layer.weight_data}, strict=False)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("quantize", [None, "int8"])
@torch.no_grad()
def test_a_model_with_a_device_map_is_accelerated(quantize, device, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**{**SIZES, "num_hidden_layers": 2}, intermediate_size=48)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "stock")
    resident = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    places = {**dict.fromkeys(resident, "cpu" if device == "cpu" else 0), "model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "stock", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    tokens = torch.randint(50, (2, 7), device=device)
    want = model(tokens).logits
    accelerate(model)
    report = accelerate(model, quantize=quantize, constant_weights=True)
    assert (len(report.replaced), len(report.quantized), report.skipped) == (15, 7 if quantize else 0, {})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = model(tokens).logits
    assert "aten::linear" not in {event.name for event in profile.events()}
    assert_close(got, want, atol=0.01 if quantize else 1e-5, rtol=0)
    model.save_pretrained(tmp_path / "saved")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)(tokens).logits, got)


def test_weights_that_the_first_release_pickled_load(device):
    stored = pickle.loads((STORED / "weights-v1.pickle").read_bytes())
    assert len(stored) == 5
    for weight, plain in stored:
        np.testing.assert_array_equal(weight.dequantize(), plain, strict=True)
        identity = torch.eye(64, dtype=torch.float16, device=device)
        assert_close(
            warploom.linear(identity, weight.to(device)).T.cpu(), torch.tensor(plain), rtol=0, atol=0
        )


@torch.no_grad()
def test_a_state_dict_and_a_model_that_the_first_release_saved_load(device):
    stored = torch.load(STORED / "state-v1.pt", device)
    model = nn.Sequential(nn.Linear(64, 4), nn.ReLU(), nn.Linear(4, 3, bias=False)).to(device)
    accelerate(model, quantize="int4", group_size=32, zero_points=True)
    model.load_state_dict(stored["state"])
    for each in (model, torch.load(STORED / "model-v1.pt", device, weights_only=False)):
        assert_close(each(stored["x"]), stored["y"])
        assert_close(each.state_dict(), stored["state"], rtol=0, atol=0)


@pytest.mark.parametrize(("up_format", "products"), [("int4", 2), ("int8", 3)])
@torch.no_grad()
def test_quantised_gate_and_up_are_one_product_if_only_their_scales_differ(up_format, products, device):
    mlp, x = LlamaMLP(CONFIGS["llama"]).to(device), torch.randn(3, 32, device=device)
    mlp.up_proj.weight.mul_(2**-20)
    accelerate(mlp.up_proj, quantize=up_format)
    accelerate(mlp, quantize="int4", keep="up_proj")
    assert mlp.gate_proj.weight.description != mlp.up_proj.weight.description
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = mlp(x)
    assert (
        sum(event.count for event in profile.key_averages() if event.key == "warploom::product") == products
    )
    assert_close(2**20 * got, 2**20 * LlamaMLP.forward(mlp, x))
