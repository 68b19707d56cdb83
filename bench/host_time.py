"""Times the host's share of one eager call of `warploom.linear` and of an accelerated module, beside PyTorch's own.

The product is tiny, and a burst of calls fits the GPU's queue, so the host never waits for the device.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from method import Calls, race
from transformers.models.llama.modeling_llama import LlamaMLP

import warploom
from warploom.torch import accelerate

ROUNDS = 50
BURST = 200


class Burst(Calls):
    """Stops the clock once the calls are queued."""

    def __init__(self, call: Callable[[], object], device: str) -> None:
        super().__init__(call, 0, device)
        self.count = BURST

    def after(self) -> None:
        pass


def microseconds(
    ours: Callable[..., object], stock: Callable[..., object], *arguments: torch.Tensor
) -> list[float]:
    """The host's time for one call of `ours` with these `arguments`, and for one of `stock`."""
    sides, device = {"ours": ours, "stock": stock}, arguments[0].device.type
    times = race({side: Burst(partial(call, *arguments), device) for side, call in sides.items()}, ROUNDS)
    return [times.microseconds(side) for side in sides]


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
                ours, theirs = microseconds(warploom.linear, F.linear, x, *parameters)
            case = ("training" if records_gradients else "inference") + (", bias" * (len(parameters) - 1))
            print(f"{case:<16} warploom.linear {ours:5.1f} µs   F.linear {theirs:5.1f} µs")

    mlp = LlamaMLP(transformers.LlamaConfig(hidden_size=size, intermediate_size=size, num_attention_heads=1))
    for name, stock, quantize in [("Linear", layer, None), ("MLP", mlp, None), ("int4 MLP", mlp, "int4")]:
        module = copy.deepcopy(stock.to(device, dtype))
        accelerate(module, quantize=quantize)
        for records_gradients in (False, True):
            with torch.set_grad_enabled(records_gradients):
                ours, theirs = microseconds(module, stock, x)
            case = "training" if records_gradients else "inference"
            print(f"{name:<9} {case:<9} accelerated {ours:5.1f} µs   stock {theirs:5.1f} µs")


if __name__ == "__main__":
    main()
