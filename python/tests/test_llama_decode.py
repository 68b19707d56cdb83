"""The example that decodes through a Llama layer as four products and attention."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import warploom

Decoder = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "llama_decode.py"))["Decoder"]


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=50, num_hidden_layers=2, initializer_range=0.2)
    model = LlamaForCausalLM(config).to(device).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_it_gives_the_logits_of_transformers(model, device, quantize):
    tokens, decoder = torch.randint(50, (3, 6), device=device), Decoder(model, 3, 8, quantize)
    logits = torch.stack([decoder.step(tokens[:, position], position) for position in range(6)], 1)
    for module in model.model.layers.modules():
        if quantize and isinstance(module, torch.nn.Linear):
            module.weight.copy_(warploom.quantize(module.weight, quantize).dequantize())
    torch.testing.assert_close(logits, model(tokens).logits, atol=2e-4, rtol=0)


def test_a_compiled_step_writes_the_same_cache(model, device):
    torch.compiler.reset()
    eager, compiled = Decoder(model, 2, 4), Decoder(model, 2, 4)
    step = torch.compile(compiled.step, fullgraph=True, backend="aot_eager")
    for position, tokens in enumerate(torch.randint(50, (3, 2), device=device)):
        torch.testing.assert_close(step(tokens, position), eager.step(tokens, position))
    torch.testing.assert_close(compiled.layers[1].keys, eager.layers[1].keys)
