"""The shapes and types of the operators' results, for compilers and meta tensors. Sizes may be symbols."""

from typing import Any

import torch
from torch import Tensor

from warploom import _native
from warploom._quantized import QuantizedWeight
from warploom._request import Request


def results(request: Request) -> list[Tensor]:
    _expect_one_device(request)
    a, b = request.a, request.b
    if isinstance(b, QuantizedWeight):
        b = a.new_empty(_native.describe(b.description, int(b.data.numel()))[1]).mT
    batch, rows, columns = _sizes(a, b)
    if request.offs is not None:
        batch = []
    if request.rows is not None:
        rows = [*request.rows.shape[-1:]] or [1]
    factors = [x.dtype if request.scale_a is None else torch.bfloat16 for x in (a, b)]
    operands = {name: _sample(x) for name, x in (request.operands or {}).items()}
    samples = _native.sample_results(factors[0], factors[1], request.activation, request.epilogue, operands)
    # The sample has 1 row, and 4 columns that gating halves.
    axes = {1: rows, 4: columns, 2: columns if request.up is not None else [size // 2 for size in columns]}
    first, *others = (getattr(torch, name) for name, _ in samples)
    return [
        a.new_empty([*batch, *(size for axis in shape for size in axes[axis])], dtype=dtype)
        for (_, shape), dtype in zip(samples, [request.out_dtype or first, *others], strict=True)
    ]


def quantized_activations(x: Tensor, dtype: torch.dtype, spans: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty([spans, x.shape[0]], dtype=torch.float32)


def gradient(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _expect_one_device(request: Request) -> None:
    """One meta tensor is enough to bring a call here, and the others may be real."""
    for name, given in [*request._asdict().items(), *(request.operands or {}).items()]:
        tensor = given.data if isinstance(given, QuantizedWeight) else given
        if isinstance(tensor, Tensor) and tensor.device != request.a.device:
            raise ValueError(f"{name} is on {tensor.device}, but a is on {request.a.device}")


def _sizes(a: Tensor, b: Tensor) -> tuple[list[int], list[int], list[int]]:
    """The sizes of the batch, of the rows and of B's columns. A vector lacks an axis."""
    torch._check(a.dim() > 0 and b.dim() > 0, lambda: "a scalar cannot be an operand")
    inner = b.shape[-2 if b.dim() > 1 else 0]
    torch._check(a.shape[-1] == inner, lambda: f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [*batch], [*a.shape[-2:-1]], [b.shape[-1]] if b.dim() > 1 else []


def _sample(operand: Any) -> Any:
    """An array's type, or a number of the same kind."""
    if isinstance(operand, Tensor):
        return operand.dtype
    return 1 if isinstance(operand, int | torch.SymInt) else 0.5
