"""Published models, which are downloaded on first use."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from warploom.torch import accelerate


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_an_accelerated_model_gives_the_stock_logits_and_text(name, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("A loom weaves cloth by", return_tensors="pt").to(device)

    def run():
        tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
        return model(tokens).logits, tokenizer.decode(tokens[0])

    stock_logits, stock_text = run()
    assert len(accelerate(model).fused) == model.config.num_hidden_layers
    logits, text = run()
    assert text == stock_text
    torch.testing.assert_close(logits, stock_logits, atol=1e-3, rtol=0)
