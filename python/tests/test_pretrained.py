"""`from_pretrained` on safetensors checkpoints, and `save_pretrained` of what it gives."""

import copy
import json
import pickle
import re
import subprocess
import sys
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_experts import SIZES, random_model
from test_quantized_models import rounded_activations
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import warploom
from warploom.torch import accelerate, from_pretrained

DENSE = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0
    ),
}
TOKENS = torch.arange(14).view(2, 7)


def saved(family, folder, **keywords):
    """Saves a random model as its publisher would, with each expert apart."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(DENSE[family]()) if family in DENSE else random_model(family)
    model.save_pretrained(folder, **keywords)
    return folder


def rewrite(folder, tensors=None, **config):
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def as_gptq(stem, weight):
    (n, k), shifts = weight.shape, 4 * torch.arange(8)[:, None]
    codes, scales = torch.randint(16, (k, n)), torch.rand(1, n) / 16
    packed = (codes.view(-1, 8, n) << shifts).sum(1).int()
    tensors = {"qweight": packed, "qzeros": torch.full((1, n // 8), 0x77777777).int(), "scales": scales}
    return {f"{stem}.{name}": x for name, x in tensors.items()}, ((codes - 8) * scales).T.contiguous()


def as_fp8(stem, weight):
    codes, scale = (weight * 8).to(torch.float8_e4m3fn), torch.rand(()) / 4
    return {
        f"{stem}.weight": codes,
        f"{stem}.weight_scale": scale,
        f"{stem}.input_scale": scale + 1,
    }, codes.float() * scale


def as_mxfp4(stem, weight):
    (experts, k, n), values = weight.shape, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes, exponents = (
        torch.randint(16, (experts, n, k // 32, 32)),
        torch.randint(123, 126, (experts, n, k // 32)),
    )
    plain = torch.cat([values, -values])[codes] * 2.0 ** (exponents[..., None] - 127)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{stem}_blocks": packed.byte(), f"{stem}_scales": exponents.byte()}, plain.flatten(
        2
    ).mT.contiguous()


METHODS = {
    "gptq": (as_gptq, r"(_proj|\.w\d)\.weight$", {"bits": 4, "group_size": -1}),
    "fp8": (as_fp8, r"(_proj|\.w\d)\.weight$", {}),
    "mxfp4": (as_mxfp4, r"experts\.\w+_proj$", {}),
}


def published(family, method, tmp_path, pattern=None):
    """The folder of a quantised model, and the stock model with its values."""
    folder, equal = saved(family, tmp_path / "quantized"), saved(family, tmp_path / "plain")
    (pack, usual, settings), tensors, plain = METHODS[method], {}, load_file(folder / "model.safetensors")
    for name, tensor in plain.items():
        packed, plain[name] = (
            pack(name.removesuffix(".weight"), tensor)
            if re.search(pattern or usual, name)
            else ({name: tensor}, tensor)
        )
        tensors |= packed
    rewrite(equal, plain)
    rewrite(folder, tensors, quantization_config={"quant_method": method, **settings})
    return folder, AutoModelForCausalLM.from_pretrained(equal)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def expect_round_trip(model, folder):
    model.save_pretrained(folder, max_shard_size="4KB")
    loaded, problems = from_pretrained(folder, output_loading_info=True, device_map=model.device)
    assert not any(problems.values())
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(logits(loaded), logits(model), rtol=0, atol=0)
    return loaded


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "gptq"), ("llama", "fp8"), ("qwen3", "gptq"), ("mixtral", "fp8"), ("gpt-oss", "mxfp4")],
)
def test_a_published_checkpoint_gives_the_logits_of_its_values_and_is_saved_as_it_is(
    family, method, device, tmp_path
):
    folder, stock = published(family, method, tmp_path)
    model, problems = from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(problems.values()) and type(model) is type(stock) and not model.training
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)
    assert not [
        name
        for name, _ in model.named_parameters()
        if re.search(METHODS[method][1] + r"|experts.*proj$", name)
    ]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(logits(other), logits(model))
    expect_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gpt-oss"])
def test_quantising_while_loading_gives_what_accelerate_does(family, device, tmp_path):
    folder, options = (
        saved(family, tmp_path / "plain", max_shard_size="8KB"),
        {"quantize": "int8", "group_size": 32},
    )
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    accelerate(stock, **options)
    model = from_pretrained(folder, dtype=torch.bfloat16, device_map=device, **options)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_close(logits(model), logits(stock), rtol=0, atol=0)
    for each in (model, expect_round_trip(model, tmp_path / "saved")):
        assert (each.lm_head.weight is each.get_input_embeddings().weight) == (family in DENSE)


def test_one_plain_weight_at_most_is_held_and_progress_is_shown(tmp_path, monkeypatch, capsys):
    quantize, seen = warploom._quantized.quantize, []

    def watched(weight, *arguments, **keywords):
        assert not any(earlier() for earlier in seen)
        seen.append(weakref.ref(weight.untyped_storage()))
        return quantize(weight, *arguments, **keywords)

    monkeypatch.setattr(warploom._quantized, "quantize", watched)
    model = from_pretrained(saved("llama", tmp_path), quantize="int4", keep="o_proj")
    assert len(accelerate(model).quantized) == 6 <= len(seen)
    assert re.search(r"Quantising weights: 100%.* 6/6", capsys.readouterr().err)


def test_pytorch_s_own_files_are_quantised_too(tmp_path):
    folder = saved("mixtral", tmp_path)
    want = from_pretrained(folder, quantize="int4").state_dict()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_close(from_pretrained(folder, quantize="int4").state_dict(), want)


def test_a_plain_checkpoint_is_only_accelerated_and_other_keywords_reach_transformers(tmp_path):
    folder = saved("llama", tmp_path)
    for options in ({}, {"quantize": "int8"}):
        model = from_pretrained(folder, attn_implementation="eager", rms_norm_eps=0.5, **options)
        assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
        assert "WarploomLlamaMLP" in repr(model) and hasattr(model, "hf_quantizer") == bool(options)
        assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 9)


def test_a_saved_folder_fails_loudly_without_warploom_and_in_an_earlier_release(tmp_path):
    from_pretrained(saved("qwen3", tmp_path / "plain"), quantize="int4").save_pretrained(
        folder := tmp_path / "saved"
    )
    program = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert run.returncode and "warploom" in run.stderr and "mismatch" in run.stderr
    layer = warploom.load_quantized(folder, "model.layers.0.mlp.experts.down_proj")
    assert layer.shape == (5, 32, 48)
    rewrite(folder, quantization_config={"quant_method": "warploom", "version": 2})
    with pytest.raises(NotImplementedError, match="version 2 of its format"):
        from_pretrained(folder)


def test_a_given_state_dict_is_the_one_saved_and_a_saved_file_loads_as_a_state_dict(tmp_path):
    model = from_pretrained(saved("qwen3", tmp_path / "plain"), quantize="int4")
    other = from_pretrained(
        published("qwen3", "fp8", tmp_path / "other")[0].with_name("plain"), quantize="int4"
    )
    model.save_pretrained(tmp_path / "saved", state_dict=other.state_dict())
    assert not torch.equal(logits(model), logits(other))
    model.load_state_dict(load_file(tmp_path / "saved" / "model.safetensors"))
    for each in (model, from_pretrained(tmp_path / "saved")):
        assert_close(each.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_activations_are_fp8_where_the_checkpoint_says_so_unless_that_is_declined(tmp_path):
    folder, stock = published("qwen3", "fp8", tmp_path)
    assert rounded_activations(from_pretrained(folder), TOKENS) == {None}
    rewrite(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    (model := from_pretrained(folder)).save_pretrained(tmp_path / "saved")
    for each in (model, from_pretrained(tmp_path / "saved")):
        assert rounded_activations(each, TOKENS) == {"fp8"}
    model = from_pretrained(folder, activations=None)
    assert rounded_activations(model, TOKENS) == {None}
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)


def test_settings_in_a_file_of_their_own_are_found(tmp_path):
    folder, stock = published("llama", "gptq", tmp_path)
    rewrite(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps(METHODS["gptq"][2]))
    assert_close(logits(from_pretrained(folder)), logits(stock), atol=1e-3, rtol=1e-4)


def test_a_weight_that_no_layer_of_warploom_s_holds_is_dequantised_with_a_warning(tmp_path):
    folder, stock = published("qwen3", "fp8", tmp_path, r"(gate|embed_tokens|lm_head)\.weight")
    with pytest.warns(
        UserWarning, match=r"1 weights were dequantised, such as .*gate\.weight of a Qwen3MoeTopKRouter"
    ):
        model = from_pretrained(folder)
    assert accelerate(model).quantized == ["model.embed_tokens", "lm_head"]
    assert_close(logits(model), logits(stock), atol=1e-3, rtol=1e-4)


def test_adapters_train_and_are_saved_alone(tmp_path):
    folder, stock = published("llama", "gptq", tmp_path)
    config, grads = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False), []
    for base in (stock, peft.prepare_model_for_kbit_training(from_pretrained(folder))):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, copy.deepcopy(config)).train()
        model(TOKENS, labels=TOKENS).loss.backward()
        grads.append([each.grad for each in model.parameters() if each.requires_grad])
    assert_close(*grads, atol=1e-4, rtol=1e-3)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(
        logits(peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path / "adapter")),
        logits(model.eval()),
    )


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.(q|gate|up)_proj"},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    ],
)
def test_experts_with_adapters_stay_plain_and_quantised_ones_refuse_adapters(targets, tmp_path):
    folder, config = saved("qwen3", tmp_path / "plain"), peft.LoraConfig(**targets, init_lora_weights=False)
    tuned = peft.get_peft_model(from_pretrained(folder), copy.deepcopy(config)).eval()
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    model = from_pretrained(folder, quantize="int8")
    before = copy.deepcopy(model.state_dict())
    for adapt in (
        lambda: peft.get_peft_model(model, config),
        lambda: peft.PeftModel.from_pretrained(model, adapter),
    ):
        with pytest.raises(NotImplementedError, match=r"adapter is for .*experts\.\w+_proj"):
            adapt()
        assert_close(model.state_dict(), before, rtol=0, atol=0)
    attention_only = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert [*attention_only.unload().state_dict()] == [*before]

    assert len(accelerate(tuned, quantize="int8").quantized) == 4
    kept = from_pretrained(folder, quantize="int8", keep=["experts", "lm_head"])
    assert_close(logits(tuned), logits(peft.PeftModel.from_pretrained(kept, adapter)))


def test_accelerating_again_changes_only_the_options_that_are_given(tmp_path):
    options = {"constant_weights": True, "batch_invariant": True, "activations": "int8"}
    model = from_pretrained(saved("qwen3", tmp_path), quantize="int8", **options)
    want = {"constant_weight": True, "batch_invariant": True, "activations": "int8"}
    for given, dropped in [
        ({}, ""),
        ({"batch_invariant": False}, "batch_invariant"),
        ({"activations": None}, "activations"),
    ]:
        accelerate(model, **given)
        want.pop(dropped, None)
        for module in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].mlp.experts):
            assert module._warploom_options(TOKENS, True) == want


EXPERT = "model.layers.0.mlp.experts.4.up_proj"


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (lambda x: x.pop(f"{EXPERT}.weight_scale"), OSError, r"4\.up_proj\.weight_scale\" is missing"),
        (lambda x: [x.pop(name) for name in [*x] if EXPERT in name], OSError, "made of 5 experts"),
        (lambda x: x.update({f"{EXPERT}.rotation": torch.ones(1)}), NotImplementedError, "rotation"),
        (
            lambda x: x.update({"stray": x[f"{EXPERT}.weight"].clone()}),
            NotImplementedError,
            '"stray" holds fp8',
        ),
        (
            lambda x: x.update({"model.norm.weight": torch.ones(1)}),
            OSError,
            r"norm\.weight is \[1\] in the checkpoint",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(change, kind, cause, tmp_path):
    folder, _ = published("qwen3", "fp8", tmp_path)
    change(tensors := {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()})
    rewrite(folder, tensors)
    with pytest.raises(kind, match=cause):
        from_pretrained(folder)


def test_a_mistake_names_its_cause(tmp_path):
    (folder, _), plain = published("llama", "gptq", tmp_path), tmp_path / "plain"
    for source, keywords, kind, cause in [
        (folder, {"quantize": "int8"}, ValueError, "quantised already"),
        (folder, {"intermediate_size": 64}, OSError, r"down_proj\.weight is \[32, 48\] in the checkpoint"),
        (
            folder,
            {"device_map": {"model": "cpu", "lm_head": "disk"}},
            NotImplementedError,
            "cannot be offloaded",
        ),
        (plain, {"quantize": "nf4"}, ValueError, "int4, int8"),
        (plain, {"group_size": 32}, ValueError, "are for quantize"),
        (plain, {"quantization_config": {}}, TypeError, "takes quantize"),
    ]:
        with pytest.raises(kind, match=cause):
            from_pretrained(source, **keywords)
    rewrite(folder, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(NotImplementedError, match="bitsandbytes"):
        from_pretrained(folder)
