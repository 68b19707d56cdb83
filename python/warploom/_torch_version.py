"""Refuses a PyTorch that is too old. Import it before any of PyTorch's private names."""

import torch

if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 6]:
    raise ImportError(f"Warploom needs PyTorch 2.6 or later, but this is {torch.__version__}")
