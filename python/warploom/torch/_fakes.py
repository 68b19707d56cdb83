"""The shapes, types and costs of the operators' results, for compilers and meta tensors. Sizes may be symbols."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom import _native
from warploom._quantized import QuantizedWeight
from warploom._request import Request


def results(request: Request) -> list[Tensor]:
    """An uninitialised tensor for each result of `request`."""
    return [request["a"].new_empty(shape, dtype=dtype) for shape, dtype, _ in kinds(request)]


def kinds(request: Request) -> list[tuple[list[int], torch.dtype, bool]]:
    """The shape and type of each result of `request`, and whether it is scattered."""
    _expect_one_device(request)
    signature, sizes = _solve(request)
    return [
        ([sizes[axis] // divisor for axis, divisor in axes], getattr(torch, dtype), is_scattered)
        for (dtype, axes), is_scattered in zip(signature.results, signature.scattered or [False], strict=True)
    ]


def flops(request: Request) -> int:
    """The multiplies and adds of `request`'s main loop, which is all that PyTorch counts of its own products."""
    _, sizes = _solve(request)
    weights = 1 if request.get("up") is None else 2
    rows = "gathered" if "gathered" in sizes else "m"
    batches = [] if request.get("offs") is not None else [axis for axis in sizes if axis.startswith("batch")]
    return 2 * weights * math.prod(sizes.get(axis, 1) for axis in [*batches, rows, "n", "k"])


def quantized_activations(x: Tensor, dtype: torch.dtype, spans: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty([spans, x.shape[0]], dtype=torch.float32)


def dequantized(data: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(QuantizedWeight(description, data).shape, dtype=dtype)


def dequantized_rows(data: Tensor, description: str, dtype: torch.dtype, rows: Tensor) -> Tensor:
    return data.new_empty([*rows.shape, QuantizedWeight(description, data).shape[-1]], dtype=dtype)


def gradient(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _solve(request: Request) -> tuple[_native.Signature, dict[str, int]]:
    """The signature of `request`, and the size of each axis that it names."""
    entries: Any = {name: _sample(x) for name, x in request.items()}
    entries["operands"] = {name: _sample(x) for name, x in (request.get("operands") or {}).items()}
    signature = _native.signature(entries)
    sizes = {"one": 1}
    for name, axes in signature.inputs.items():
        for axis, size in zip(axes, entries[name].shape, strict=True):
            if axis.startswith("batch"):
                (sizes[axis],) = torch.broadcast_shapes([sizes.get(axis, 1)], [size])
            elif axis != "one":
                torch._check(
                    sizes.setdefault(axis, size) == size,
                    lambda: f"cannot multiply {list(entries['a'].shape)} by {list(entries['b'].shape)}",
                )
    return signature, sizes


def _sample(entry: Any) -> Any:
    """`entry`, or if it is a symbolic number any other of its kind."""
    return 1 if isinstance(entry, torch.SymInt) else 1.0 if isinstance(entry, torch.SymFloat) else entry


def _expect_one_device(request: Request) -> None:
    """One meta tensor is enough to bring a call here, and the others may be real."""
    device = request["a"].device
    for name, given in [*request.items(), *(request.get("operands") or {}).items()]:
        tensor = given.data if isinstance(given, QuantizedWeight) else given
        if isinstance(tensor, Tensor) and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but a is on {device}")
