"""Matrix products with fused epilogues, on NumPy, PyTorch, JAX and CuPy arrays.

`warploom.torch.accelerate` puts them into an existing PyTorch model.
"""

from warploom._native import __version__
from warploom._products import linear, matmul

__all__ = ["__version__", "linear", "matmul"]
