"""Published models, which are downloaded on first use."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from warploom.torch import accelerate


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.usefixtures("published_models")
@torch.no_grad()
def test_an_accelerated_model_gives_the_stock_logits_and_tokens(name, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = torch.tensor([[32, 300, 296, 356, 64, 262]], device=device)

    def run():
        tokens = model.generate(prompt, min_new_tokens=20, max_new_tokens=20, do_sample=False)
        return model(tokens).logits, tokens.tolist()

    stock_logits, stock_tokens = run()
    assert len(accelerate(model).fused) == model.config.num_hidden_layers
    logits, tokens = run()
    assert tokens == stock_tokens
    torch.testing.assert_close(logits, stock_logits, atol=1e-3, rtol=0)
