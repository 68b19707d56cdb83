"""Times an eager training step of whole models with random bf16 weights, stock and after `accelerate`, in turn."""

import copy
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from method import Calls, race

from warploom.torch import accelerate

ROUNDS = 7
GPT2 = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
LLAMA_1B = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8, vocab_size=128256
)
#: Each case's config, its batch's shape, and whether it trains adapters.
CASES = {"GPT-2": (GPT2, (16, 1024), False), "Llama-1B": (LLAMA_1B, (2, 2048), False)}
CASES["Llama-1B with LoRA"] = LLAMA_1B, (2, 2048), True
# The host bounds these.
CASES |= {f"{name}, 1,024 tokens": (config, (1, 1024), lora) for name, (config, _, lora) in CASES.items()}

Step = Callable[[], None]


def steps(config: Any, shape: tuple[int, int], has_adapters: bool) -> dict[str, Step]:
    """A warm step of the stock model, and one of its accelerated twin. No gradient is kept."""
    config.tie_word_embeddings = True
    with torch.device("cuda"):
        stock: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, shape)
        if has_adapters:
            adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            stock = peft.get_peft_model(stock, adapters, autocast_adapter_dtype=False)
    # Python reads the attributes of a copy more slowly, so both sides are copies.
    stock, twin = (copy.deepcopy(stock.train(), {id(x): x for x in stock.parameters()}) for _ in range(2))
    accelerate(twin)

    def step_of(model: Any) -> Step:
        def step() -> None:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            model.zero_grad()

        step()
        return step

    return {"stock": step_of(stock), "accelerated": step_of(twin)}


def peak_gibibytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def report(name: str, pair: dict[str, Step]) -> None:
    times = race({side: Calls(step, 0, "cuda") for side, step in pair.items()}, ROUNDS)
    sides = [
        f"{side} {times.microseconds(side) / 1e3:.1f} ms, {peak_gibibytes(pair[side]):.2f} GiB"
        for side in pair
    ]
    print(f"{name}: {'; '.join(sides)}; {times.ratio('stock', 'accelerated'):.3f} times", flush=True)


if __name__ == "__main__":
    for name, case in CASES.items():
        report(name, steps(*case))
