"""SmolLM2-135M-Instruct, quantised by llama.cpp and by Warploom."""

import copy
import subprocess

import gguf
import peft
import perplexity
import torch
import transformers
from gguf_files import write_gguf
from perplexity import MODEL
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from warploom.torch import accelerate, from_pretrained


def projections(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


@torch.no_grad()
def test_a_q4_k_m_file_gives_the_logits_of_transformers_own_dequantised_model(tmp_path):
    stock, tokens = AutoModelForCausalLM.from_pretrained(MODEL), perplexity.text()[None, :32]
    write_gguf(
        stock, tmp_path / "f16.gguf", "F16", tokenizer=transformers.AutoTokenizer.from_pretrained(MODEL)
    )
    subprocess.run(
        ["llama-quantize", "f16.gguf", "q4_k_m.gguf", "Q4_K_M"], cwd=tmp_path, check=True, capture_output=True
    )
    model, theirs = (
        load(tmp_path, gguf_file="q4_k_m.gguf")
        for load in (from_pretrained, AutoModelForCausalLM.from_pretrained)
    )
    formats = {
        model.get_submodule(name).weight.description.split()[1] for name in accelerate(model).quantized
    }
    assert formats == {"q4_k", "q5_0", "q6_k", "q8_0"}
    for name, layer in projections(theirs).items():
        assert torch.equal(model.get_submodule(name).weight.dequantize(torch.float32), layer.weight)
    assert_close(model(tokens).logits, theirs(tokens).logits, atol=1e-3, rtol=0)


def test_int4_in_groups_of_32_predicts_more_like_the_plain_model_than_q4_0():
    """Their perplexities differ by less than so short a text can tell, but divergence is steadier."""
    theirs, tokens = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), perplexity.text()
    plain = perplexity.predictions(theirs, tokens)
    for layer in projections(theirs).values():
        codes = gguf.quantize(layer.weight.detach().numpy(), gguf.GGMLQuantizationType.Q4_0)
        layer.weight.data = torch.from_numpy(gguf.dequantize(codes, gguf.GGMLQuantizationType.Q4_0))
    model = from_pretrained(MODEL, dtype=torch.float32, quantize="int4", group_size=32)
    ours, q4_0 = (perplexity.predictions(each, tokens) for each in (model, theirs))
    for name, predicted in [("int4", ours), ("Q4_0", q4_0)]:
        print(name, perplexity.perplexity(predicted, tokens), perplexity.divergence(predicted, plain))
    assert perplexity.divergence(ours, plain) < perplexity.divergence(q4_0, plain)


def test_lora_on_int4_lowers_the_loss_as_on_the_dequantised_model():
    model, tokens = from_pretrained(MODEL, dtype=torch.float32, quantize="int4"), perplexity.text()[None, :32]
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, layer in projections(plain).items():
        layer.weight.data = model.get_submodule(name).weight.dequantize()
    config, curves = peft.LoraConfig(target_modules="all-linear"), [[], []]
    for base, curve in zip((model, plain), curves, strict=True):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, copy.deepcopy(config)).train()
        optimiser = torch.optim.AdamW([each for each in adapted.parameters() if each.requires_grad], lr=1e-3)
        for _ in range(6):
            optimiser.zero_grad()
            (loss := adapted(tokens, labels=tokens).loss).backward()
            optimiser.step()
            curve.append(loss.item())
    print(f"losses: {curves}")
    assert_close(*curves, rtol=0.01, atol=0)
    assert curves[0][-1] < 0.7 * curves[0][0]
