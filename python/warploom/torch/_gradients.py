"""The gradients of a plain product, which are products of Warploom's too, and what other gradients share with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from warploom import _native
from warploom._pytorch import FRAMEWORK, is_transformed
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _repeated

#: An addend's shape and type, which is all that its gradient needs of it.
Kind = tuple[torch.Size, torch.dtype]

#: PyTorch's own function for each activation that may gate.
ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _silu(grad: Tensor, z: Tensor) -> Tensor:
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _gated(name: str, grad: Tensor, z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return torch.cat([THROUGH[name](grad * up, gate), grad * ACTIVATE[name](gate)], dim=-1)


#: Carries the gradient of an activation's output back to its input `z`.
THROUGH: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, z: torch.ops.aten.threshold_backward(grad, z, 0),
    "gelu": lambda grad, z: torch.ops.aten.gelu_backward(grad, z),
    "gelu-tanh": lambda grad, z: torch.ops.aten.gelu_backward(grad, z, approximate="tanh"),
    "silu": _silu,
    "sigmoid": lambda grad, z: torch.ops.aten.sigmoid_backward(grad, z.sigmoid()),
    "tanh": lambda grad, z: torch.ops.aten.tanh_backward(grad, z.tanh()),
    "swiglu": partial(_gated, "silu"),
    "geglu": partial(_gated, "gelu"),
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type of the accumulators of a product of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def hints_of(request: Request) -> Request:
    """The options of `request` that its gradients follow. A forced plan might not suit their shapes."""
    return {name: True for name in ("tf32", "batch_invariant") if request.get(name)}  # type: ignore[return-value]


def kind_of(addend: Tensor | None) -> Kind | None:
    return None if addend is None else (addend.shape, addend.dtype)


def is_vectorised(*tensors: Tensor) -> bool:
    """Whether a backward pass over `tensors` is being mapped, or differentiated in forward mode."""
    return is_transformed() or (
        not torch.compiler.is_compiling() and any(map(is_legacy_batchedtensor, tensors))
    )


def multiply(
    left: Tensor,
    right: Tensor,
    dtype: torch.dtype,
    hints: Request,
    alpha: float = 1,
    add: Tensor | None = None,
) -> Tensor:
    """`alpha * left @ right + add` as `dtype`, for a backward pass."""
    if is_vectorised(left, right):
        # That needs rules which only PyTorch's own product has.
        result = alpha * (left.to(wide(dtype)) @ right.to(wide(dtype)))
        return (result if add is None else result + add).to(dtype)
    request: Request = {**hints, "a": left, "b": right}
    if dtype != left.dtype or dtype != right.dtype:
        request["out_dtype"] = dtype
    if alpha != 1:
        request["alpha"] = alpha
    if add is not None:
        request["add"] = add
    return _repeated.product(request)


def of_weight(grad: Tensor, x: Tensor, is_linear: bool, hints: Request) -> Tensor:
    """The gradient of the matrix by which `x` was multiplied, in its own layout: [N, K] if it `is_linear`."""
    if x.ndim != 2:
        rows = x.shape[:-1].numel()
        grad, x = grad.reshape(rows, grad.shape[-1]), x.reshape(rows, x.shape[-1])
    return multiply(grad.t(), x, x.dtype, hints) if is_linear else multiply(x.t(), grad, x.dtype, hints)


def decoded(weight: QuantizedWeight, grad: Tensor) -> Tensor:
    """`weight` as a plain one, for the one product with `grad` that needs its transpose. Nothing keeps this."""
    return torch.ops.warploom.dequantize(weight.data, weight.description, grad.dtype)


def of_addend(grad: Tensor, addend: Kind, factor: float = 1) -> Tensor:
    """The gradient of an `addend` that was multiplied by `factor` and broadcast to the shape of `grad`.

    Autograd itself sums a gradient over the axes that were broadcast, in its type, and then converts it.
    """
    shape, dtype = addend
    if dtype == grad.dtype and factor == 1:
        return grad
    axes = [*range(grad.ndim - len(shape))]
    total = grad.sum(axes, dtype=wide(grad.dtype)) if axes else grad.to(wide(grad.dtype))
    return total if factor == 1 else total * factor


def through_activation(grad: Tensor, activation: str, request: Any) -> Tensor:
    """The gradient of the product `request`, where `grad` is that of its `activation`.

    The forward pass never stored the activation's input, so it is computed again, unrounded.
    """
    z = FRAMEWORK.product(request | {"out_dtype": wide(grad.dtype)})
    return THROUGH[_native.activation_name(activation)](grad.to(z.dtype), z)


def save(ctx: Any, request: Request) -> None:
    """Keeps what `backward` needs. The first arguments of `ctx`'s function are `a`, `b`, `bias` and `add`."""
    a, b = request["a"], request["b"]
    if request.get("activation"):
        ctx.save_for_backward(a, b, request.get("bias"), request.get("add"))
    else:
        # Each operand serves only the other's gradient. One that is not kept may be freed or overwritten.
        needs = ctx.needs_input_grad
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
    ctx.settings = (
        a.ndim, a.dtype, b.stride(), b.dtype, request.get("is_linear"), request.get("activation"),
        request.get("alpha", 1), request.get("beta", 1),
        kind_of(request.get("bias")), kind_of(request.get("add")), hints_of(request),
    )  # fmt: skip


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of what `save` was given."""
    a, b, *addends = ctx.saved_tensors
    a_axes, a_dtype, b_strides, b_dtype, is_linear, activation, alpha, beta, bias, add, hints = ctx.settings
    is_a_vector, is_b_vector = a_axes == 1, len(b_strides) == 1
    is_b_flipped = is_linear and not is_b_vector
    b = b.mT if is_b_flipped and b is not None else b

    grad_z = grad
    if activation:
        again = {"a": a, "b": b, "bias": addends[0], "add": addends[1], "alpha": alpha, "beta": beta, **hints}
        grad_z = through_activation(grad, activation, again)

    needs_a, needs_b, needs_bias, needs_add, *others = ctx.needs_input_grad
    grad_a = grad_b = None
    grad_bias = of_addend(grad_z, bias) if needs_bias else None
    grad_add = of_addend(grad_z, add, beta) if needs_add else None

    # As matrices: a vector on the left is a row, and one on the right a column.
    grad_z = grad_z.to(grad.dtype)
    grad_z = grad_z.unsqueeze(-1) if is_b_vector else grad_z
    grad_z = grad_z.unsqueeze(-2) if is_a_vector else grad_z
    if needs_a:
        grad_a = multiply(grad_z, _transposed(b.unsqueeze(1) if is_b_vector else b), a_dtype, hints, alpha)
    if needs_b:
        left = a.unsqueeze(0) if is_a_vector else a
        if len(b_strides) <= 2:
            # One long sum over all rows, instead of a whole gradient for each matrix of the batch.
            left = left.flatten(0, -2)
            grad_z = grad_z.reshape(left.shape[0], grad_z.shape[-1])
        # A gradient in its weight's own layout needs no copy when autograd stores it.
        if b_strides[-1 if is_linear or is_b_vector else -2] == 1:
            grad_b = _transposed(multiply(_transposed(grad_z), left, b_dtype, hints, alpha))
        else:
            grad_b = multiply(_transposed(left), grad_z, b_dtype, hints, alpha)
        grad_b = _transposed(grad_b) if is_b_flipped or is_b_vector else grad_b
    return grad_a, grad_b, grad_bias, grad_add, *(None for _ in others)


def _transposed(matrices: Tensor) -> Tensor:
    # A vectorised backward pass has no rule for `.mT`.
    return matrices.transpose(-1, -2)
