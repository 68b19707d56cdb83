"""A small Llama that each package quantises and saves, against the weights that the same package decodes."""

import copy

import compressed_tensors.quantization as ct
import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from warploom.torch import accelerate, from_pretrained


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def expect_weights(folder, decode, tolerance=0.0):
    """Each of the seven projections in `folder` has the values that `decode` gives for its name."""
    loaded, problems = from_pretrained(folder, output_loading_info=True)
    names = accelerate(loaded).quantized
    assert len(names) == 7 and not any(problems.values())
    for name in names:
        want = decode(name)
        assert want.any()
        assert_close(loaded.get_submodule(name).weight.dequantize(want.dtype), want, rtol=tolerance, atol=0)


def calibrate(layer):
    """Sets a layer's scales from each group's least and largest weight, as llm-compressor's observer does."""
    scheme, weight = layer.quantization_scheme.weights, layer.weight.detach()
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    low, high = weight.view(rows, len(weight) // rows, groups, -1).transpose(1, 2).flatten(2).aminmax(dim=2)
    whole = getattr(layer, "weight_global_scale", None)
    if whole is not None:
        whole.data = generate_gparam(weight.min(), weight.max())
    for name, values in zip(
        ("scale", "zero_point"), calculate_qparams(low, high, scheme, whole), strict=True
    ):
        if (parameter := getattr(layer, f"weight_{name}", None)) is not None:
            parameter.data.copy_(values.view_as(parameter))
    for name, parameter in layer.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.data.fill_(1)


@pytest.mark.parametrize(
    "presets",
    [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4AFP8"),
        *("NVFP4", "NVFP4A16", "MXFP4", "MXFP8", "FP8_DYNAMIC NVFP4", "W8A8 W4A16", "W8A16 W4A16_ASYM"),
    ],
)
def test_compressed_tensors(presets, model, tmp_path):
    targets = [["Linear"]] if " " not in presets else [["re:.*self_attn.*proj"], ["re:.*mlp.*proj"]]
    groups = {
        name: ct.preset_name_to_scheme(name, each)
        for name, each in zip(presets.split(), targets, strict=True)
    }
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(tmp_path)
    save_file(
        {name: x.contiguous() for name, x in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    # The package divides NVFP4's scales by the tensor's where Warploom multiplies, and so may round the other way.
    expect_weights(
        tmp_path, lambda name: model.get_submodule(name).weight.detach(), 2**-7 * ("NVFP4" in presets)
    )


def decoded_by_modelopt(tensors, name):
    codes, scale, second = (tensors.get(f"{name}.weight{ending}") for ending in ("", "_scale", "_scale_2"))
    shape = torch.Size([len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)])
    if second is not None:
        kind, settings = qtensor.NVFP4QTensor, {"double_scale": second, "block_sizes": {-1: 16}}
    elif codes.dtype == torch.uint8:
        kind, settings, scale = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scale.view(-1, 1)
    elif scale.dtype == torch.uint8:
        kind, settings = qtensor.MXFP8QTensor, {}
    elif scale.ndim == 4:
        kind, settings, scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
    else:
        kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
        settings, scale = {}, scale.view(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **settings)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "recipes",
    [
        *("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "INT8_WEIGHT_ONLY"),
        *("NVFP4_DEFAULT", "W4A16_NVFP4", "MXFP4_DEFAULT", "MXFP8_DEFAULT", "FP8_DEFAULT NVFP4_DEFAULT"),
    ],
)
def test_model_optimizer(recipes, model, tmp_path):
    recipe, *for_mlps = (copy.deepcopy(getattr(mtq, f"{name}_CFG")) for name in recipes.split())
    for other in for_mlps:
        entries = [entry for entry in other["quant_cfg"] if entry["quantizer_name"] == "*weight_quantizer"]
        inputs = [entry for entry in other["quant_cfg"] if entry["quantizer_name"] == "*input_quantizer"]
        recipe["quant_cfg"] += [
            {**entry, "quantizer_name": "*mlp" + entry["quantizer_name"]} for entry in entries + inputs
        ]
    mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    assert ("MIXED_PRECISION" in (tmp_path / "config.json").read_text()) == bool(for_mlps)
    tensors = load_file(tmp_path / "model.safetensors")
    expect_weights(tmp_path, lambda name: decoded_by_modelopt(tensors, name))
