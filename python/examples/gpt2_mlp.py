"""GPT-2's first MLP block and its residual as two fused products, compared with NumPy in float64.

It needs numpy, safetensors and huggingface_hub, and for `--device cuda` PyTorch to hold the arrays.
"""

import argparse
from typing import Any

import numpy as np
from safetensors import safe_open

import warploom

TOKENS = 256
TOLERANCE = 1e-5


def fused(x: Any, normed: Any, fc: Any, fc_bias: Any, proj: Any, proj_bias: Any) -> Any:
    hidden = warploom.matmul(normed, fc, epilogue="gelu_tanh(acc + bias)", operands={"bias": fc_bias})
    return warploom.matmul(hidden, proj, epilogue="x + acc + bias", operands={"x": x, "bias": proj_bias})


def plain(x: Any, normed: Any, fc: Any, fc_bias: Any, proj: Any, proj_bias: Any) -> Any:
    z = normed @ fc + fc_bias
    hidden = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    return x + hidden @ proj + proj_bias


def load(path: str) -> list[Any]:
    """The embeddings of some tokens, the same after the block's layer norm, and the block's weights."""
    with safe_open(path, "numpy") as model:
        read = model.get_tensor
        x = read("wte.weight")[:TOKENS] + read("wpe.weight")[:TOKENS]
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        weights = [
            read(f"h.0.mlp.{layer}.{part}") for layer in ("c_fc", "c_proj") for part in ("weight", "bias")
        ]
        return [x, standard * read("h.0.ln_2.weight") + read("h.0.ln_2.bias"), *weights]


def download() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="GPT-2's model.safetensors; by default it is downloaded")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    arrays = load(options.model or download())
    if options.device == "cpu":
        result = fused(*arrays)
    else:
        import torch

        result = fused(*(torch.tensor(array, device=options.device) for array in arrays)).cpu().numpy()
    expected = plain(*(array.astype(np.float64) for array in arrays))
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"{result.dtype} {result.shape}: the largest error is {error:.1e} of the largest element")
    if not error <= TOLERANCE:
        raise SystemExit(f"that is above {TOLERANCE}")


if __name__ == "__main__":
    main()
