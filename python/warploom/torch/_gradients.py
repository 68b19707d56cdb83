"""The gradients of a plain product, which are products of Warploom's too, and what other gradients share with them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from warploom import _native
from warploom._pytorch import FRAMEWORK, is_transformed
from warploom._quantized import QuantizedWeight
from warploom._request import Request

#: An addend's shape and type, which is all that its gradient needs of it.
Kind = tuple[torch.Size, torch.dtype]

#: PyTorch's own function for each activation that may gate.
ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu-tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _silu(grad: Tensor, z: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and not is_vectorised(grad):
        return torch.ops.aten.silu_backward(grad, z)
    # That operator has no gradient of its own.
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _gated(name: str, grad: Tensor, z: Tensor) -> Tensor:
    gate, up = z.chunk(2, dim=-1)
    return torch.cat([BACKWARD[name](grad * up, gate), grad * ACTIVATE[name](gate)], dim=-1)


#: Carries the gradient of an activation's output back to its input `z`.
BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, z: torch.ops.aten.threshold_backward(grad, z, 0),
    "gelu": lambda grad, z: torch.ops.aten.gelu_backward(grad, z),
    "gelu-tanh": lambda grad, z: torch.ops.aten.gelu_backward(grad, z, approximate="tanh"),
    "silu": _silu,
    "sigmoid": lambda grad, z: torch.ops.aten.sigmoid_backward(grad, z.sigmoid()),
    "tanh": lambda grad, z: torch.ops.aten.tanh_backward(grad, z.tanh()),
    "swiglu": functools.partial(_gated, "silu"),
    "geglu": functools.partial(_gated, "gelu"),
}


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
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
        result = alpha * (left.to(accumulator_type(dtype)) @ right.to(accumulator_type(dtype)))
        return (result if add is None else result + add).to(dtype)
    request: Request = {**hints, "a": left, "b": right}
    if dtype != left.dtype or dtype != right.dtype:
        request["out_dtype"] = dtype
    if alpha != 1:
        request["alpha"] = alpha
    if add is not None:
        request["add"] = add
    return FRAMEWORK.product(request)


def of_weight(
    grad: Tensor,
    x: Tensor,
    is_linear: bool,
    hints: Request,
    alpha: float = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The gradient of the matrix by which `x` was multiplied, in its own layout: [N, K] if it `is_linear`.

    It is multiplied by `alpha`, and is of `dtype` or else of the type of `x`.
    """
    if x.ndim != 2:
        rows = x.shape[:-1].numel()
        grad, x = grad.reshape(rows, grad.shape[-1]), x.reshape(rows, x.shape[-1])
    left, right = (grad, x) if is_linear else (x, grad)
    return multiply(left.t(), right, dtype or x.dtype, hints, alpha)


def as_rows(weight: Tensor, description: str | None, is_linear: bool, grad: Tensor) -> Tensor:
    """A layer's `weight` as the plain [N, K] by which `grad` is multiplied. With a `description`, it is quantised data."""
    if description is not None:
        return decoded(QuantizedWeight(description, weight), grad)
    return weight if is_linear else weight.t()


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
    total = (
        grad.sum(axes, dtype=accumulator_type(grad.dtype)) if axes else grad.to(accumulator_type(grad.dtype))
    )
    return total if factor == 1 else total * factor


def through_activation(grad: Tensor, activation: str, request: Any) -> Tensor:
    """The gradient of the product `request`, where `grad` is that of its `activation`, whose input is computed again."""
    z = FRAMEWORK.product(request | {"out_dtype": accumulator_type(grad.dtype)})
    return BACKWARD[_native.activation_name(activation)](grad.to(z.dtype), z)


def with_activation_input(request: Request) -> Request | None:
    """A product that gives the result of `request` and then its activation's input, in two halves if that is gated.

    There is none for a forced plan, which might not suit it, or for a factor of 0, whose operand is not to be read.
    """
    given: Any = {"alpha": 1, "beta": 1, **request}
    if given.get("plan") is not None or not (given["alpha"] and given["beta"]):
        return None
    operands = {name: x for name in ("bias", "add") if (x := given.pop(name, None)) is not None}
    factors = {"alpha": given.pop("alpha"), "beta": given.pop("beta")}
    names = ("alpha", "beta") if "add" in operands else ("alpha",)
    operands |= {name: float(factors[name]) for name in names if factors[name] != 1}
    # The input is rounded as PyTorch's own is, but never to f16, which lacks the range of the sums.
    types = {given["a"].dtype, given["b"].dtype, given.get("out_dtype") or torch.bfloat16}
    kept = "bf16" if types == {torch.bfloat16} else "f64" if torch.float64 in types else "f32"
    epilogue = _keeping(given.pop("activation"), kept, *operands)
    return given | {"epilogue": epilogue, "operands": operands}


@functools.cache
def _keeping(activation: str, kept: str, *operands: str) -> str:
    """The epilogue that gives `activation` of the sum with those `operands`, and its input in the type `kept`."""
    name = _native.activation_name(activation).replace("-", "_")
    z = "alpha * acc" if "alpha" in operands else "acc"
    z += " + beta * add" if "beta" in operands else " + add" if "add" in operands else ""
    z += " + bias" if "bias" in operands else ""
    inputs = ["gate(z)", "up(z)"] if name in ("swiglu", "geglu") else ["z"]
    return f"z = {z}; {name}(z), " + ", ".join(f"{kept}({each})" for each in inputs)


def save(ctx: Any, request: Request, *kept: Tensor) -> None:
    """Keeps what `backward` needs. The first arguments of `ctx`'s function are `a`, `b`, `bias` and `add`.

    `kept` is the activation's input, as `with_activation_input` gives it, if that was stored.
    """
    a, b = request["a"], request["b"]
    if request.get("activation"):
        ctx.save_for_backward(a, b, request.get("bias"), request.get("add"), *kept)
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

    grad_z, kept = grad, addends[2:]
    # A pass that is itself differentiated needs to know how the activation's input came about.
    if kept and not torch.is_grad_enabled():
        z = kept[0] if len(kept) == 1 else torch.cat(kept, dim=-1)
        grad_z = BACKWARD[_native.activation_name(activation)](grad.to(z.dtype), z)
    elif activation:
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
