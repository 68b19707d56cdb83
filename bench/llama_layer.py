"""Times one decoder layer of Llama-3-8B's sizes in bf16 under CUDA graphs: stock, accelerated and compiled.

Each contender is first checked against the same layer in f32, with the weights that it sees. They then take
turns in shuffled order, and a speed-up is the median over the rounds of the stock layer's time divided by
the contender's.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from method import Graph, machine, race
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from warploom.torch import accelerate

CONFIG = LlamaConfig.from_dict(
    {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    attn_implementation="sdpa",
)


def contenders(stock: nn.Module, compiles: bool, quantizes: bool) -> dict[str, Callable[..., Tensor]]:
    plain, constant = copy.deepcopy(stock), copy.deepcopy(stock)
    accelerate(plain)
    accelerate(constant, constant_weights=True)
    layers: dict[str, Callable[..., Tensor]] = {
        "stock": stock,
        "accelerate": plain,
        "constant_weights": constant,
    }
    if quantizes:
        layers["int4"] = quantized = copy.deepcopy(stock)
        accelerate(quantized, quantize="int4", constant_weights=True)
    if compiles:
        layers["torch.compile"] = torch.compile(stock, fullgraph=True, dynamic=False)
        layers["both"] = torch.compile(constant, fullgraph=True, dynamic=False)
    return layers


def references(stock: nn.Module, layers: dict[str, Any]) -> dict[str, nn.Module]:
    exact = dict.fromkeys(layers, copy.deepcopy(stock).float())
    if "int4" in layers:
        exact["int4"] = copy.deepcopy(stock).float()
        for name, module in exact["int4"].named_modules():
            if isinstance(module, nn.Linear):
                module.weight.data.copy_(layers["int4"].get_submodule(name).weight.dequantize())
    return exact


def compare(layers: dict[str, Callable[..., Tensor]], exact: dict[str, nn.Module], tokens: int) -> None:
    x = torch.randn(1, tokens, CONFIG.hidden_size, dtype=torch.bfloat16, device="cuda")
    rotary, positions = LlamaRotaryEmbedding(CONFIG).to(x.device), torch.arange(tokens, device=x.device)[None]
    rotation = rotary(x, positions)
    calls = {name: partial(layer, x, position_embeddings=rotation) for name, layer in layers.items()}
    errors = {}
    for name, call in calls.items():
        got = call()
        want = exact[name](x.float(), position_embeddings=rotary(x.float(), positions))
        errors[name] = error = float((got - want).norm() / (want - x).norm())
        if not error <= 1.5 * errors["stock"]:
            raise SystemExit(
                f"{name} is off by {error:.1e}, and the stock layer by only {errors['stock']:.1e}"
            )

    times = race({name: Graph(call) for name, call in calls.items()})
    for name in layers:
        time, speed_up = times.microseconds(name), times.ratio("stock", name)
        print(f"{tokens:>6}  {name:<18}{time:>9.1f}{speed_up:>10.3f}{errors[name]:>9.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 4096])
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    parser.add_argument("--no-int4", action="store_true", help="leave out the layer with int4 weights")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = LlamaDecoderLayer(CONFIG, layer_idx=0).to(torch.bfloat16).eval()
    layers = contenders(stock, compiles=not arguments.no_compile, quantizes=not arguments.no_int4)
    exact = references(stock, layers)
    print(machine())
    print(f"tokens  {'layer':<18}{'µs':>9}{'speed-up':>10}{'error':>9}")
    with torch.no_grad():
        for tokens in arguments.tokens:
            compare(layers, exact, tokens)


if __name__ == "__main__":
    main()
