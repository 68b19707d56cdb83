"""Times the host's share of one eager call of `warploom.linear` and of an accelerated module, beside PyTorch's own.

The product is tiny, and a burst of calls fits the GPU's queue, so the host never waits for the device.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

import warploom
from warploom.torch import accelerate

ROUNDS = 50
BURST = 200


def microseconds(linear: Callable[..., object], x: torch.Tensor, *parameters: torch.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(BURST):
        linear(x, *parameters)
    elapsed = time.perf_counter() - start
    if x.is_cuda:
        torch.cuda.synchronize()
    return 1e6 * elapsed / BURST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    size, dtype = (16, torch.float32) if device == "cpu" else (128, torch.bfloat16)
    layer = torch.nn.Linear(size, size, device=device, dtype=dtype)
    x = torch.ones(1, 1, size, device=device, dtype=dtype)

    for records_gradients in (False, True):
        for parameters in [(layer.weight,), (layer.weight, layer.bias)]:
            with torch.set_grad_enabled(records_gradients):
                rounds = [
                    [microseconds(linear, x, *parameters) for linear in (warploom.linear, F.linear)]
                    for _ in range(ROUNDS)
                ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            case = ("training" if records_gradients else "inference") + (", bias" * (len(parameters) - 1))
            print(f"{case:<16} warploom.linear {ours:5.1f} µs   F.linear {theirs:5.1f} µs")

    mlp = LlamaMLP(transformers.LlamaConfig(hidden_size=size, intermediate_size=size, num_attention_heads=1))
    for name, stock, quantize in [("Linear", layer, None), ("MLP", mlp, None), ("int4 MLP", mlp, "int4")]:
        module = copy.deepcopy(stock.to(device, dtype))
        accelerate(module, quantize=quantize)
        for records_gradients in (False, True):
            with torch.set_grad_enabled(records_gradients):
                rounds = [[microseconds(each, x) for each in (module, stock)] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            case = "training" if records_gradients else "inference"
            print(f"{name:<9} {case:<9} accelerated {ours:5.1f} µs   stock {theirs:5.1f} µs")


if __name__ == "__main__":
    main()
