"""Matrix products with fused epilogues, on NumPy, PyTorch, JAX and CuPy arrays.

`warploom.torch.accelerate` puts them into an existing PyTorch model.
"""

from warploom._native import __version__
from warploom._products import grouped_mm, linear, matmul, scaled_mm, warmup
from warploom._quantized import QuantizedWeight, load_quantized, quantize, quantize_activations

__all__ = [
    "QuantizedWeight",
    "__version__",
    "grouped_mm",
    "linear",
    "load_quantized",
    "matmul",
    "quantize",
    "quantize_activations",
    "scaled_mm",
    "warmup",
]
