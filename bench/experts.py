"""Races a block of Qwen3-30B-A3B after `accelerate` against the compiled stock block, under CUDA graphs."""

import copy
from typing import Any

import torch
import transformers
from method import Graph, Regime, race
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from warploom.torch import accelerate

CONFIG = transformers.Qwen3MoeConfig(
    hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True
)
#: Each input chooses other experts, so that the weights do not stay in L2.
INPUTS = 8
TOKENS = 16


def accelerated(stock: torch.nn.Module, **options: Any) -> torch.nn.Module:
    block = copy.deepcopy(stock)
    accelerate(block, **options)
    return block


@torch.no_grad()
def main() -> None:
    CONFIG._experts_implementation = "grouped_mm"
    with torch.device("cuda"):
        stock = Qwen3MoeSparseMoeBlock(CONFIG).bfloat16()
    for parameter in stock.parameters():
        parameter.normal_(std=0.02)
    int4 = accelerated(stock, quantize="int4")
    ours: dict[str, Any] = {
        "bf16": accelerated(stock),
        "int4": int4,
        "int4, compiled": torch.compile(int4, dynamic=False),
    }
    compiled = torch.compile(stock, dynamic=False)
    sets = [(torch.randn(1, TOKENS, 2048, device="cuda", dtype=torch.bfloat16),) for _ in range(INPUTS)]
    turns = {name: Graph(block, sets) for name, block in {"peer": compiled, **ours}.items()}
    times = race(turns, 20, Regime(settling=0.005, timed=0.01))
    for name in ours:
        own, theirs = times.microseconds(name), times.microseconds("peer")
        print(f"{name}: {own:.1f} µs against {theirs:.1f}, {times.ratio('peer', name):.2f} times", flush=True)


if __name__ == "__main__":
    main()
