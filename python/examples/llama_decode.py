"""Decodes with a Llama model whose layers are each four products and attention, and compares with transformers.

The norms, the rotary embedding, the writes to the cache and the residuals are all epilogues. RMSNorm is folded: the
product that makes the residual stream `x` also stores `x * gain` and sums of the squares of `x`, and the next product
adds those up and scales its rows. So no reduction needs a kernel of its own.

It needs PyTorch and transformers.
"""

import argparse
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom

#: The columns whose squares make one partial sum. Every warp holds as many, even with a single row.
RUN = 16
#: What RMSNorm multiplies a row by, besides its gain.
SCALE = "scale = rsqrt(sum(squares[row]) / width + epsilon);"
RESIDUAL = f"h = acc + x; h, h * gain, head_sum(h * h, {RUN})"


class Stream(NamedTuple):
    """The residual stream, [tokens, width]; the same times the next norm's gain; and its partial sums of squares."""

    x: Tensor
    gained: Tensor
    squares: Tensor

    @classmethod
    def of(cls, x: Tensor, gain: Tensor) -> "Stream":
        return cls(x, x * gain, x.float().unflatten(1, (-1, RUN)).square().sum(2))


class Layer:
    """One of transformers' decoder layers, with a cache for `length` positions of each of `sequences`."""

    def __init__(
        self, stock: Any, rotation: tuple[Tensor, Tensor], sequences: int, quantize: str | None
    ) -> None:
        attention, mlp, config = stock.self_attn, stock.mlp, stock.self_attn.config
        layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        weights = [layer.weight for layer in [*layers, mlp.gate_proj, mlp.up_proj, mlp.down_proj]]
        *self.qkv, self.out, self.gate, self.up, self.down = [
            warploom.quantize(weight, quantize) if quantize else weight for weight in weights
        ]
        self.gain, self.mlp_gain = stock.input_layernorm.weight, stock.post_attention_layernorm.weight
        self.norm = {"width": config.hidden_size, "epsilon": config.rms_norm_eps}
        self.tables = dict(zip(("cosines", "sines"), rotation, strict=True))

        (length, size), heads = rotation[0].shape, config.num_key_value_heads
        self.keys, self.values = (self.gain.new_zeros(sequences, heads, length, size) for _ in range(2))
        start = f"{SCALE} at = positions[row]; within = column % {size};"
        sine = f"sines[at, within] * where(within < {size // 2}, -1, 1)"
        rotated = f"(acc * cosines[at, within] + partner(acc, {size // 2}) * ({sine})) * scale"
        place = f"((row * {heads} + column // {size}) * {length} + at) * {size} + within, at < {length}"
        cached = [f"scatter({value}, {place})" for value in (rotated, "acc * scale")]
        self.epilogues = [start + results for results in (rotated, *cached)]

    def __call__(self, stream: Stream, positions: Tensor, seen: int, next_gain: Tensor) -> Stream:
        """The stream after this layer, for one token of each sequence. It attends to the first `seen` positions."""
        operands = {"squares": stream.squares, "positions": positions, **self.norm, **self.tables}
        q, _, _ = warploom.linear(
            stream.gained,
            self.qkv,
            epilogue=self.epilogues,
            operands=operands,
            out=[None, self.keys, self.values],
            constant_weight=True,
        )
        keys, values = self.keys[:, :, :seen], self.values[:, :, :seen]
        queries = q.view(len(q), -1, 1, keys.shape[3])
        mixed = F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
        stream = add_to(stream, mixed.reshape(q.shape), self.out, self.mlp_gain)
        hidden = warploom.linear(
            stream.gained,
            self.gate,
            up=self.up,
            epilogue=f"{SCALE} swiglu(acc * scale)",
            operands={"squares": stream.squares, **self.norm},
            constant_weight=True,
        )
        return add_to(stream, hidden, self.down, next_gain)


def add_to(stream: Stream, x: Tensor, weight: Any, gain: Tensor) -> Stream:
    """`stream` plus `x @ weight.T`, ready for the norm that has this `gain`."""
    operands = {"x": stream.x, "gain": gain}
    return Stream(*warploom.linear(x, weight, epilogue=RESIDUAL, operands=operands, constant_weight=True))


class Decoder:
    """transformers' `LlamaForCausalLM`, for `sequences` of up to `length` tokens."""

    def __init__(self, model: Any, sequences: int, length: int, quantize: str | None = None) -> None:
        self.model, places = model, torch.arange(length, device=model.device)[None]
        cosines, sines = model.model.rotary_emb(places.float(), places)
        self.layers = [
            Layer(layer, (cosines[0], sines[0]), sequences, quantize) for layer in model.model.layers
        ]

    def step(self, tokens: Tensor, position: int) -> Tensor:
        """The logits that follow `tokens`, one of each sequence, which stand at `position`."""
        body, positions = self.model.model, torch.full_like(tokens, position)
        first, *gains = [*(layer.gain for layer in self.layers), body.norm.weight]
        stream = Stream.of(body.embed_tokens(tokens), first)
        for layer, gain in zip(self.layers, gains, strict=True):
            stream = layer(stream, positions, position + 1, gain)
        operands = {"squares": stream.squares, **self.layers[0].norm}
        return warploom.linear(
            stream.gained, self.model.lm_head.weight, epilogue=f"{SCALE} acc * scale", operands=operands
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The three primary colours are")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = tokenizer(options.prompt).input_ids
    steps, logits = len(tokens) + options.tokens - 1, []
    decoder = Decoder(model.to(options.device), 1, steps)
    for position in range(steps):
        logits.append(decoder.step(torch.tensor([tokens[position]], device=model.device), position))
        tokens += [int(logits[-1].argmax())] if position + 1 == len(tokens) else []
    print(tokenizer.decode(tokens))

    stock = model(torch.tensor([tokens[:-1]], device=model.device)).logits[0]
    error = float((torch.cat(logits) - stock).abs().max() / stock.abs().max())
    print(f"the logits differ from transformers' by at most {error:.1e} of the largest")
    if not error <= 1e-4:
        raise SystemExit("that is too much")


if __name__ == "__main__":
    main()
