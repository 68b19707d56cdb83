"""Quantised weights, scales and groups."""

import copy
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import warploom
from warploom.torch import accelerate


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_linear_multiplies_by_what_dequantize_gives(format, dtype, whole, call):
    x, bias, weight = whole(2, 3, 200).to(dtype), whole(24), whole(24, 200).to(dtype)
    quantized = warploom.quantize(weight, format)
    plain = quantized.dequantize()
    assert quantized.shape == (24, 200) and (plain.dtype, plain.device) == (dtype, weight.device)
    assert_close(plain, weight, atol=0.21, rtol=0)
    got = call(lambda x: warploom.linear(x, quantized, bias, activation="relu", out_dtype="f32"), x)
    assert_close(got, F.linear(x.float(), plain.float(), bias).relu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (2**-130, 2**40), (2**60, 2**-120), (2**-70, 2**-70), (1 + 2**-12, 1)]
)
def test_one_row_on_the_cpu_keeps_every_bit_of_tiny_or_long_numbers(format, sizes):
    x = torch.eye(200)[[7, 130, 199]] * sizes[0]
    weight = warploom.quantize(
        (torch.arange(37 * 200).reshape(37, 200) ** 2 % 13 - 6).bfloat16() * sizes[1], format
    )
    assert_close(
        warploom.linear(x, weight), (x.double() @ weight.dequantize("f64").T).float(), rtol=0, atol=0
    )


def test_two_quantised_weights_are_gated(whole, call):
    x, (gate, up) = (
        whole(3, 64),
        (warploom.quantize(whole(8, 64), "int4", 32, zero_points=True) for _ in "ab"),
    )
    got = call(lambda x: warploom.linear(x, gate, up=up, activation="swiglu"), x)
    assert_close(got, F.silu(x @ gate.dequantize().T) * (x @ up.dequantize().T), atol=1e-2, rtol=1e-4)


def test_a_numpy_weight_stays_numpy_until_it_is_moved_and_survives_pickling(device):
    weight = np.arange(256, dtype=np.float16).reshape(1, 256) - 3
    quantized = pickle.loads(pickle.dumps(warploom.quantize(weight, "int8", -1, zero_points=True)))
    np.testing.assert_array_equal(quantized.dequantize(), weight, strict=True)
    assert_close(quantized.to(device).dequantize(), torch.tensor(weight, device=device))


def test_a_loaded_layer_gives_float32_and_meets_any_library(tmp_path, device):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    codes, zeros = (
        np.full(*both, np.uint32).view(np.int32) for both in [((16, 8), 0x99999999), ((1, 1), 0x77777777)]
    )
    tensors = {"up.qweight": codes, "up.qzeros": zeros, "up.scales": np.ones((1, 8), np.float16)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    layer = warploom.load_quantized(tmp_path, "up")
    np.testing.assert_array_equal(layer.dequantize(), np.ones((8, 128), np.float32), strict=True)
    assert (warploom.linear(np.ones(128, np.float32), layer) == 128).all()
    assert (
        warploom.linear(torch.ones(128, dtype=torch.bfloat16, device=device), layer.to(device)) == 128
    ).all()
    with pytest.raises(ValueError, match=r'"down".* up'):
        warploom.load_quantized(str(tmp_path), "down")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("shapes", [((), ()), ((5, 1), (1, 200)), ((5, 3), (3, 2))])
def test_the_recipe_is_told_from_the_scales_shapes(dtype, shapes, whole, call):
    a, b, (scale_a, scale_b) = whole(5, 300), whole(200, 300).T, (2 ** whole(*shape) for shape in shapes)

    def spread(scale, rows, columns):
        if shapes[0] != (5, 3):
            return scale
        return scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            :300, : 200 if rows > 1 else 300
        ]

    want = (a * spread(scale_a, 1, 128)).double() @ (b * spread(scale_b, 128, 128)).double()
    got = call(lambda a, b: warploom.scaled_mm(a, b, scale_a, scale_b), a.to(dtype), b.to(dtype))
    assert_close(got, want.bfloat16())


@pytest.mark.parametrize("per_row", [False, True])
def test_activations_come_with_the_scales_that_scaled_mm_takes(per_row, whole, call):
    x, one = whole(5, 300) * 2 ** whole(5, 1), whole(1) ** 0
    codes, scales = call(lambda x: warploom.quantize_activations(x, per_row=per_row), x)
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 1 if per_row else 3))
    identity = torch.eye(300, device=x.device).to(codes.dtype)
    assert_close(warploom.scaled_mm(codes, identity, scales, one, out_dtype="f32"), x, rtol=1 / 16, atol=0)


@pytest.mark.parametrize("kind", ["plain", "int4", "fp8"])
def test_each_group_meets_its_own_weight_and_bias(kind, whole, call):
    a, weights, bias = whole(9, 64), whole(4, 16, 64), whole(4, 16)
    offs = torch.tensor([2, 2, 3, 9], dtype=torch.int32, device=a.device)
    operands, keywords = (a, weights.mT), {}
    if kind == "int4":
        operands = a, warploom.QuantizedWeight.stack([warploom.quantize(weight) for weight in weights])
        weights = operands[1].dequantize()
    elif kind == "fp8":
        operands = tuple(x.to(torch.float8_e4m3fn) for x in operands)
        keywords = {"scale_a": whole(9), "scale_b": whole(4, 16)}
        a, weights = a * keywords["scale_a"][:, None], weights * keywords["scale_b"][..., None]
    got = call(
        lambda a: warploom.grouped_mm(a, operands[1], offs, bias, out_dtype="f32", **keywords), operands[0]
    )
    groups = [0, 0, 2, 3, 3, 3, 3, 3, 3]
    assert_close(got, torch.einsum("mk,mnk->mn", a, weights[groups]) + bias[groups], atol=1e-3, rtol=0)


def test_warming_up_takes_the_weights_and_keywords_of_linear(whole):
    weight = torch.nn.Parameter(whole(16, 64).bfloat16())
    for each in (weight, warploom.quantize(weight)):
        assert warploom.warmup(each, max_m=16, bias=whole(16), activation="relu") is None
        with pytest.raises(ValueError, match="bias has shape"):
            warploom.warmup(each, bias=whole(5))


def test_a_mistake_names_its_cause():
    x, byte, one = np.ones((2, 64), np.float32), np.ones((2, 2), np.int8), np.ones((), np.float32)
    weight = warploom.quantize(x)
    mistakes = [
        (lambda: warploom.quantize(x, "nf4"), ValueError, "int4, int8"),
        (lambda: warploom.quantize(x, group_size=20), ValueError, "multiple of 32"),
        (lambda: warploom.quantize([[1.0]]), TypeError, "weight must be .* not list"),
        (lambda: warploom.QuantizedWeight.stack([x]), TypeError, "list of QuantizedWeights"),
        (lambda: warploom.matmul(x, weight), TypeError, "give it to linear"),
        (lambda: warploom.linear(x.astype(np.float64), weight), ValueError, "takes f16, bf16 or f32"),
        (lambda: warploom.QuantizedWeight("v0", weight.data).dequantize(), ValueError, "quantise it again"),
        (lambda: warploom.scaled_mm(byte, byte, x, one), ValueError, r"scale_a has shape \[2, 64\]"),
        (lambda: warploom.scaled_mm(byte, byte, one, 2.0), TypeError, "scale_b must be .* not float"),
        (lambda: warploom.scaled_mm(byte, byte, one, one, offs=one), TypeError, "offs"),
        (lambda: warploom.warmup(x, out=x), TypeError, "no out"),
        (lambda: warploom.quantize_activations(torch.ones(())), ValueError, r"must be \[M, K\]"),
        (lambda: warploom.grouped_mm(byte, byte[None], None), TypeError, "offs must be"),
        (lambda: warploom.grouped_mm(byte, byte[None], np.array([2])), ValueError, "vector of i32"),
    ]
    for mistake, kind, cause in mistakes:
        with pytest.raises(kind, match=cause):
            mistake()


@pytest.mark.parametrize("family", ["GPT2Config", "LlamaConfig"])
@torch.no_grad()
def test_a_quantised_model_is_the_stock_one_with_its_dequantised_weights(family, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, family)(**sizes, intermediate_size=96, bos_token_id=0, eos_token_id=0)
    stock, other = (transformers.AutoModelForCausalLM.from_config(config).to(device).eval() for _ in "ab")
    model, tokens = copy.deepcopy(stock), torch.randint(50, (2, 7), device=device)
    report = accelerate(model, quantize="int4", group_size=32)
    assert set(report.replaced) - set(report.quantized) == {"lm_head"} and len(report.fused) == 1
    for name in report.quantized:
        plain = model.get_submodule(name).weight.dequantize()
        stock.get_submodule(name).weight.copy_(plain.T if family == "GPT2Config" else plain)

    accelerate(other, quantize="int4", group_size=32)
    other.load_state_dict(model.state_dict())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for each in [model, other, compiled, pickle.loads(pickle.dumps(model))]:
        assert_close(each(tokens).logits, stock(tokens).logits)
    assert model.bfloat16()(tokens).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("format", ["int4", "q4_k", "q8_0"])
def test_activations_are_rounded_to_bytes_only_on_request(format, call):
    x, weight = torch.randn(3, 256), warploom.quantize(torch.randn(24, 256), format)
    plain = weight.dequantize().double()
    want, half_steps = x.double() @ plain.T, x.abs().amax(1, True) / 254 * plain.abs().sum(1)
    assert_close(warploom.linear(x, weight).double(), want, atol=1e-3, rtol=0)
    got = call(lambda x: warploom.linear(x, weight, activations="int8"), x)
    assert ((got - want).abs() <= half_steps).all()
    assert torch.equal(got, warploom.linear(x, weight, activations="int8"))
    with pytest.raises(ValueError, match="only rounded for a quantised weight"):
        warploom.linear(x, plain.float(), activations="int8")
    with pytest.raises(ValueError, match="activations is f16"):
        warploom.linear(x, weight, activations="float16")


@pytest.mark.parametrize(
    ("format", "zero_points"), [("int4", False), ("int4", True), ("fp8", False), ("q4_k", False)]
)
def test_fp8_activations_stay_near_the_product_on_any_device(format, zero_points, device):
    torch.manual_seed(0)
    x = torch.randn([256 if device == "cpu" else 2048] * 2, device=device).bfloat16()
    weight = warploom.quantize(
        torch.randn(x.shape[1], x.shape[1], device=device).bfloat16(), format, zero_points=zero_points
    )
    want = x.float() @ weight.dequantize(torch.float32).T
    assert (warploom.linear(x, weight, activations="fp8") - want).norm() < 0.03 * want.norm()
