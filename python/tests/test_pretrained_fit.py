"""Every tensor of a quantised checkpoint is used and every weight of its model is set, or the load is refused."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_pretrained import as_fp8, expect_round_trip, logits, published, rewrite
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from warploom.torch import accelerate, from_pretrained

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}


def stock_and_tensors(family, folder, **sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **sizes))
    model.eval().save_pretrained(folder)
    return model, load_file(folder / "model.safetensors")


def as_awq(stem, k, n):
    """A random layer of `k` inputs and `n` outputs, and its weight."""
    codes, scales = torch.randint(16, (k, n)), torch.rand(k // 32, n) / 16

    def packed(nibbles):
        return (
            (nibbles.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]] << 4 * torch.arange(8)).sum(2).int()
        )

    tensors = {"qweight": packed(codes), "qzeros": packed(torch.full(scales.shape, 8)), "scales": scales}
    return {f"{stem}.{name}": x for name, x in tensors.items()}, (
        (codes - 8) * scales.repeat_interleave(32, 0)
    ).T


@pytest.mark.parametrize(
    ("family", "act", "down", "sizes"),
    [
        ("gpt_neox", "act", "dense_4h_to_h", {"intermediate_size": 128}),
        ("starcoder2", "act", "c_proj", {"intermediate_size": 128}),
        ("gptj", "act", "fc_out", {"rotary_dim": 8}),
        ("gpt_bigcode", "act", "c_proj", {}),
        ("mpt", "act", "down_proj", {}),
        ("bloom", "gelu_impl", "dense_4h_to_h", {}),
        pytest.param(
            "falcon", "act", "dense_4h_to_h", {}, marks=pytest.mark.filterwarnings("ignore:1 weights")
        ),
    ],
)
def test_awq_s_scales_divide_the_activation(family, act, down, sizes, device, tmp_path):
    stock, tensors = stock_and_tensors(family, tmp_path, **sizes)
    mlp = next(name for name, module in stock.named_modules() if type(module).__name__.endswith("MLP"))
    (packed, weight), scales = as_awq(f"{mlp}.{down}", 128, 32), torch.rand(128) * 3 + 1
    stock.get_submodule(f"{mlp}.{down}").weight.data.copy_(weight / scales)
    del tensors[f"{mlp}.{down}.weight"]
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    rewrite(tmp_path, tensors | packed | {f"{mlp}.{act}.scales": scales}, quantization_config=settings)
    model, problems = from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(problems.values())
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)
    expect_round_trip(model, tmp_path / "saved")


def test_llama_4_s_experts_are_read_where_they_are_stored_apart(device, tmp_path):
    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_key_value_heads": 2, "head_dim": 16}
    stock, tensors = stock_and_tensors("llama4_text", tmp_path, num_local_experts=2, **sizes)
    experts = stock.get_submodule(stem := "model.layers.0.feed_forward.experts")
    del tensors[f"{stem}.gate_up_proj"], tensors[f"{stem}.down_proj"]
    weights = [*experts.gate_up_proj.data.chunk(2, 2), experts.down_proj.data]
    for name, stacked in zip(["gate", "up", "down"], weights, strict=True):
        for number, weight in enumerate(stacked.mT):
            packed, values = as_fp8(f"{stem}.{number}.{name}_proj", weight.contiguous())
            tensors |= packed
            weight.copy_(values)
    # The published checkpoints see images too.
    tensors = {f"language_model.{name}": x for name, x in tensors.items()}
    tensors |= as_fp8("vision_model.model.layers.0.mlp.fc1", torch.ones(32, 32))[0]
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"0": scheme},
    }
    rewrite(tmp_path, tensors, quantization_config=settings, architectures=["Llama4ForConditionalGeneration"])
    model = from_pretrained(tmp_path, device_map=device)
    assert len(accelerate(model).quantized) == 6
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)
    expect_round_trip(model, tmp_path / "saved")


def layer(stem):
    return as_fp8(stem, torch.ones(32, 32))[0]


@pytest.mark.parametrize(
    "stray",
    [
        layer("model.layers.0.mlp.side_proj"),
        layer("model.layers.1.mlp.up_proj"),
        layer("model.embed_proj"),
        {"model.layers.0.mlp.up_proj.bias": torch.ones(48)},
        {"model.layers.0.self_attn.smoothing": torch.ones(32)},
        {"model.norm.bias": torch.ones(32)},
    ],
    ids=min,
)
def test_a_tensor_that_nothing_would_read_is_refused(stray, tmp_path):
    folder, _ = published("llama", "fp8", tmp_path)
    rewrite(folder, load_file(folder / "model.safetensors") | stray)
    with pytest.raises(
        NotImplementedError, match=f"no place for .* {min(stray).removesuffix('input_scale')}"
    ):
        from_pretrained(folder)


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj", "model.norm", "lm_head"])
def test_a_weight_that_nothing_would_set_is_refused(name, tmp_path):
    folder, _ = published("qwen3", "fp8", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    rewrite(folder, {key: x for key, x in tensors.items() if not key.startswith(name)})
    with pytest.raises(OSError, match=f"no tensor for {name}.weight"):
        from_pretrained(folder)


def test_tensors_that_leave_the_logits_as_they_are_pass(tmp_path):
    folder, stock = published("llama", "fp8", tmp_path)
    idle = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "rotary_emb.inv_freq")}
    idle |= {"model.layers.0.mlp.up_proj.bias": torch.zeros(48), "v_head.weight": torch.ones(1, 32)}
    rewrite(folder, load_file(folder / "model.safetensors") | idle | layer("model.layers.1.mlp.up_proj"))
    assert_close(logits(from_pretrained(folder, num_hidden_layers=1)), logits(stock), atol=1e-3, rtol=1e-4)
    rewrite(folder, num_nextn_predict_layers=1)
    assert_close(logits(from_pretrained(folder)), logits(stock), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_a_saved_language_model_gives_its_base_to_another_head_or_to_none(kind, tmp_path):
    model = from_pretrained(published("qwen3", "fp8", tmp_path, r"(_proj|lm_head)\.weight$")[0])
    model.save_pretrained(tmp_path / "saved")
    other = kind.from_pretrained(tmp_path / "saved")
    assert_close(other.base_model.state_dict(), model.base_model.state_dict(), rtol=0, atol=0)
