"""Small models of ten architectures under the back end's rewrites, and the fine-tuning of a published one."""

import copy
import itertools

import pytest
import torch
import transformers
from rewriting import Rewritten, assert_as_accurate

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 301, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 1, "vocab_size": 301}
ARCHITECTURES = {
    "gpt2": TEXT,
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "phi3": TEXT,
    "gpt_neox": TEXT,
    "bert": TEXT,
    "t5": T5 | {"feed_forward_proj": "gated-gelu"},
    "vit": SIZES | {"image_size": 32, "patch_size": 8},
}


def build(name, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name], initializer_range=0.1)
    model = transformers.AutoModel.from_config(config).to(device, torch.bfloat16).eval()
    tokens = torch.randint(2, 300, (2, 12), device=device)
    if name == "vit":
        return model, {"pixel_values": torch.randn(2, 3, 32, 32, device=device).bfloat16()}
    return model, {"input_ids": tokens, "use_cache": False} | (
        {"decoder_input_ids": tokens[:, :5]} if name == "t5" else {}
    )


def output_and_gradients(model, forward, inputs):
    inputs = {key: x.to(model.dtype) if key == "pixel_values" else x for key, x in inputs.items()}
    output = forward(**inputs).last_hidden_state
    mixture = (
        (torch.arange(output.numel(), device=output.device) % 5 - 1.5).view(output.shape).to(output.dtype)
    )
    grads = torch.autograd.grad(output, [*model.parameters()], mixture, materialize_grads=True)
    return [output.detach(), *grads]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients_are_as_accurate_as_in_eager_mode(name, device):
    model, inputs = build(name, device)
    compiled, exact = Rewritten(model, fullgraph=False), copy.deepcopy(model).double()
    results = [
        output_and_gradients(*pair, inputs) for pair in [(model, compiled), (model, model), (exact, exact)]
    ]
    assert_as_accurate(*results)
    assert any(compiled.epilogues(index) for index in range(len(compiled.graphs)))
    # On a GPU, the smallest batched products go to whichever side is the faster.
    assert compiled.stock_products() <= (set() if device == "cpu" else {"bmm", "baddbmm", "mm"})


@torch.no_grad()
def test_decoding_with_a_static_cache(device):
    model, inputs = build("qwen2", device)
    exact, tokens, compiled = copy.deepcopy(model).double(), inputs["input_ids"], Rewritten(model)

    def decode(model, step):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        places = torch.arange(12, device=device)
        model(tokens[:, :9], past_key_values=cache, cache_position=places[:9])
        steps = [(tokens[:, at : at + 1].clone(), places[at : at + 1].clone()) for at in range(9, 12)]
        return [
            step(token, past_key_values=cache, cache_position=at).last_hidden_state for token, at in steps
        ]

    assert_as_accurate(decode(model, compiled), decode(model, model), decode(exact, exact))
    assert sum("scatter" in text for text in compiled.epilogues()) == 2


@pytest.mark.usefixtures("published_models")
def test_fine_tuning_gpt2_follows_the_stock_loss_curve(device):
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)
    batches = torch.randint(40, 100, (5, 1, 16), device=device)

    def curve(compile):
        # Evaluation mode turns dropout off, which would draw other numbers under a compiler.
        model = copy.deepcopy(stock).to(device).eval()
        loss_of = compile(lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=5e-4), []
        for tokens in itertools.islice(itertools.cycle(batches), 50):
            loss = loss_of(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    got, want = curve(lambda function: Rewritten(function, fullgraph=False)), curve(lambda function: function)
    assert want[-5:].mean() < want[:5].mean() - 0.2
    torch.testing.assert_close(got, want, atol=0.01, rtol=0)
