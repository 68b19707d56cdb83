"""Times an eager training step of whole models with random bf16 weights, stock and after `accelerate`, in turn."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

from warploom.torch import accelerate

ROUNDS = 7
GPT2 = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
LLAMA_1B = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8, vocab_size=128256
)
#: Each case's config, its batch's shape, and whether it trains adapters.
CASES = {"GPT-2": (GPT2, (16, 1024), False), "Llama-1B": (LLAMA_1B, (2, 2048), False)}
CASES["Llama-1B with LoRA"] = LLAMA_1B, (2, 2048), True

Step = Callable[[], tuple[float, int]]


def steps(config: Any, shape: tuple[int, int], has_adapters: bool) -> list[Step]:
    """A warm step of the stock model and one of its accelerated twin. Each gives its seconds and its peak bytes."""
    config.tie_word_embeddings = True
    with torch.device("cuda"):
        stock: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, shape)
        if has_adapters:
            adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            stock = peft.get_peft_model(stock, adapters, autocast_adapter_dtype=False)
    twin = copy.deepcopy(stock.train(), {id(weight): weight for weight in stock.parameters()})
    accelerate(twin)

    def step_of(model: Any) -> Step:
        def step() -> tuple[float, int]:
            model.zero_grad()
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start, before = time.perf_counter(), torch.cuda.memory_allocated()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            torch.cuda.synchronize()
            return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before

        step()
        return step

    return [step_of(stock), step_of(twin)]


def report(name: str, pair: list[Step]) -> None:
    rounds = [[step() for step in pair] for _ in range(ROUNDS)]
    ratio = statistics.median(stock[0] / ours[0] for stock, ours in rounds)
    sides = [
        f"{1e3 * statistics.median(x for x, _ in side):.1f} ms, {side[-1][1] / 2**30:.2f} GiB"
        for side in zip(*rounds, strict=True)
    ]
    print(f"{name}: stock {sides[0]}; accelerated {sides[1]}; {ratio:.3f} times", flush=True)


if __name__ == "__main__":
    for name, case in CASES.items():
        report(name, steps(*case))
