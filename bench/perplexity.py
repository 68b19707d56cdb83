"""Each weight format's perplexity on a short text, and its distance from the plain model. It needs no GPU."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from warploom.torch import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1024
#: The arguments of `from_pretrained` for each row of the table.
FORMATS: list[dict[str, Any]] = [
    *({"quantize": name} for name in ("int8", "fp8", "int4")),
    {"quantize": "int4", "zero_points": True},
    *({"quantize": "int4", "group_size": 32, "zero_points": zeros} for zeros in (False, True)),
    *({"quantize": name} for name in ("mxfp4", "nvfp4", "q8_0", "q6_k", "q5_k", "q5_1", "q5_0")),
    *({"quantize": name} for name in ("q4_k", "q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k", "q2_k")),
]


def text() -> Tensor:
    """The first tokens of the Apache licence, with single spaces between its words."""
    words = (Path(__file__).parents[1] / "LICENSE-APACHE").read_text("utf-8").split()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer(" ".join(words), return_tensors="pt").input_ids[0, :TOKENS]


@torch.no_grad()
def predictions(model: Any, tokens: Tensor) -> Tensor:
    """The logarithm of each token's probability after each of `tokens` but the last."""
    return model(tokens[None, :-1]).logits[0].log_softmax(-1)


def perplexity(predicted: Tensor, tokens: Tensor) -> float:
    return math.exp(torch.nn.functional.nll_loss(predicted, tokens[1:]))


def divergence(predicted: Tensor, plain: Tensor) -> float:
    """The mean Kullback-Leibler divergence of `predicted` from the `plain` model's predictions, in nats."""
    return float(torch.nn.functional.kl_div(predicted, plain, reduction="batchmean", log_target=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", nargs="*", type=Path, help="further rows: GGUF files of the model")
    files, tokens = parser.parse_args().gguf, text()
    transformers.logging.disable_progress_bar()
    rows = [(MODEL, each) for each in [{}, *FORMATS]] + [
        (str(file.parent), {"gguf_file": file.name}) for file in files
    ]
    plain = None
    for name, options in rows:
        model = from_pretrained(name, dtype=torch.float32, **options)
        predicted = predictions(model, tokens)
        plain = predicted if plain is None else plain
        figures = f"perplexity {perplexity(predicted, tokens):7.2f}   KL {divergence(predicted, plain):.4f}"
        print(f"{figures}   {options or 'plain'}", flush=True)


if __name__ == "__main__":
    main()
