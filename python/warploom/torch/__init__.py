"""Warploom in PyTorch: `accelerate`, `from_pretrained`, and the operators behind `warploom.matmul` and `warploom.linear`.

Importing this module registers the operators, which a saved graph needs before it is loaded.
"""

from warploom import _torch_version as _torch_version
from warploom.torch import _joint as _joint
from warploom.torch import _operators as _operators
from warploom.torch import _routing as _routing
from warploom.torch._accelerate import accelerate
from warploom.torch._loading import from_pretrained
from warploom.torch._loss import linear_cross_entropy
from warploom.torch._report import Report

__all__ = ["Report", "accelerate", "from_pretrained", "linear_cross_entropy"]
