"""Times the layer of examples/llama_decode.py at Llama-3-8B's sizes, with attention over a full cache.

Several layers, whose weights together far exceed L2, follow each other in one CUDA graph. The first is checked against
transformers' layer in f32, with the weights that it sees. A time is the median over the rounds, for one layer.
"""

import argparse
import copy
import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from llama_layer import CONFIG
from method import Graph, machine, race
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

sys.path.insert(0, str(Path(__file__).parents[1] / "python/examples"))
from llama_decode import Layer, Stream

LAYERS = 4
PASSES = 4


class FullCache:
    """Gives transformers' layer the cache of `layer`, with its own key and value in the last place."""

    def __init__(self, layer: Layer) -> None:
        self.earlier = [cache[:, :, :-1].float() for cache in (layer.keys, layer.values)]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        return [torch.cat(pair, 2) for pair in zip(self.earlier, (keys, values), strict=True)]


def error_of(layer: Layer, stock: Any, x: Tensor, positions: Tensor) -> float:
    """The layer's error, as a fraction of what it adds to `x`."""
    exact = copy.deepcopy(stock).float()
    linears = [module for module in exact.modules() if isinstance(module, torch.nn.Linear)]
    for linear, weight in zip(
        linears, [*layer.qkv, layer.out, layer.gate, layer.up, layer.down], strict=True
    ):
        linear.weight.copy_(weight if isinstance(weight, Tensor) else weight.dequantize())
    rotation = [table[positions, None] for table in layer.tables.values()]
    want = exact(x[:, None].float(), position_embeddings=rotation, past_key_values=FullCache(layer))[:, 0]
    got = layer(Stream.of(x, layer.gain), positions, layer.keys.shape[2], layer.gain).x
    return float((got - want).norm() / (want - x).norm())


def measure(stock: list[Any], tokens: int, context: int, quantize: str | None) -> tuple[float, float]:
    """The microseconds of one layer, and its error."""
    places = torch.arange(context, device="cuda")[None]
    cosines, sines = LlamaRotaryEmbedding(CONFIG).to("cuda")(places.float(), places)
    layers = [Layer(layer, (cosines[0], sines[0]), tokens, quantize) for layer in stock]
    for cache in (cache for layer in layers for cache in (layer.keys, layer.values)):
        cache.normal_()
    # As small as an embedding, so that its own rounding does not hide the layer's error.
    x = 0.02 * torch.randn(tokens, CONFIG.hidden_size, dtype=torch.bfloat16, device="cuda")
    positions, stream = torch.full([tokens], context - 1, device="cuda"), Stream.of(x, layers[0].gain)
    error = error_of(layers[0], stock[0], x, positions)
    if not error <= 0.02:
        raise SystemExit(f"the layer is off by {error:.1e}")

    def passes() -> Stream:
        result = stream
        for layer in layers * PASSES:
            result = layer(result, positions, context, layer.gain)
        return result

    return race({"layers": Graph(passes)}).microseconds("layers") / (LAYERS * PASSES), error


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16], help="one for each sequence")
    parser.add_argument(
        "--contexts", type=int, nargs="+", default=[1, 128, 512], help="the positions in the cache"
    )
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = [LlamaDecoderLayer(CONFIG, layer_idx=0).to(torch.bfloat16).eval() for _ in range(LAYERS)]
    print(machine())
    print(f"tokens  weights  context{'µs':>9}{'error':>9}")
    for tokens, quantize, context in itertools.product(arguments.tokens, (None, "int4"), arguments.contexts):
        time, error = measure(stock, tokens, context, quantize)
        print(f"{tokens:>6}  {quantize or 'bf16':<7}{context:>9}{time:>9.1f}{error:>9.1e}", flush=True)


if __name__ == "__main__":
    main()
