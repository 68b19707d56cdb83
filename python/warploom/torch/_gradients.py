"""The operators' gradients, which are products of Warploom's too."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom import _native


def _silu(grad: Tensor, z: Tensor) -> Tensor:
    sigmoid = z.sigmoid()
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _gated(activate: Callable[[Tensor], Tensor], name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def through(grad: Tensor, z: Tensor) -> Tensor:
        gate, up = z.chunk(2, dim=-1)
        return torch.cat([_THROUGH[name](grad * up, gate), grad * activate(gate)], dim=-1)

    return through


# Carries the gradient of an activation's output back to its input `z`.
_THROUGH: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, z: torch.ops.aten.threshold_backward(grad, z, 0),
    "gelu": lambda grad, z: torch.ops.aten.gelu_backward(grad, z),
    "gelu-tanh": lambda grad, z: torch.ops.aten.gelu_backward(grad, z, approximate="tanh"),
    "silu": _silu,
    "sigmoid": lambda grad, z: torch.ops.aten.sigmoid_backward(grad, z.sigmoid()),
    "tanh": lambda grad, z: torch.ops.aten.tanh_backward(grad, z.tanh()),
    "swiglu": _gated(F.silu, "silu"),
    "geglu": _gated(F.gelu, "gelu"),
}


def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, add, _, ctx.activation, ctx.alpha, ctx.beta, ctx.tf32, ctx.batch_invariant, *_ = inputs
    ctx.addends = [None if x is None else (x.shape, x.dtype) for x in (bias, add)]
    ctx.save_for_backward(a, b, *((bias, add) if ctx.activation else ()))


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *addends = ctx.saved_tensors
    # A forced plan may not suit the gradients' shapes.
    hints = (ctx.tf32, ctx.batch_invariant, False, None)

    def multiply(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.ops.warploom.matmul(left, right, None, None, dtype, None, ctx.alpha, 1, *hints)

    wide = torch.promote_types(grad.dtype, torch.float32)
    grad_z = grad
    if ctx.activation:
        # The forward pass never stored the activation's input, so it is computed again, unrounded.
        z = torch.ops.warploom.matmul(a, b, *addends, wide, None, ctx.alpha, ctx.beta, *hints)
        grad_z = _THROUGH[_native.activation_name(ctx.activation)](grad.to(wide), z)

    grads: list[Tensor | None] = [None] * 12
    for index, (addend, scale) in enumerate(zip(ctx.addends, (1, ctx.beta), strict=True), start=2):
        if ctx.needs_input_grad[index]:
            shape, dtype = addend
            grads[index] = (grad_z.to(wide).sum_to_size(shape) * scale).to(dtype)

    # As matrices: a vector on the left is a row, and one on the right a column.
    left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
    grad_z = grad_z.to(grad.dtype)
    grad_z = grad_z.unsqueeze(-1) if b.dim() == 1 else grad_z
    grad_z = grad_z.unsqueeze(-2) if a.dim() == 1 else grad_z
    if ctx.needs_input_grad[0]:
        grads[0] = multiply(grad_z, right.mT, a.dtype).sum_to_size(left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        if right.dim() == 2:
            # One long sum over all rows, instead of a whole gradient for each matrix of the batch.
            left, grad_z = left.flatten(0, -2), grad_z.flatten(0, -2)
        # A gradient in its weight's own layout needs no copy when autograd stores it.
        is_transposed = right.stride(-2) == 1
        grad_b = (
            multiply(grad_z.mT, left, b.dtype).mT if is_transposed else multiply(left.mT, grad_z, b.dtype)
        )
        grads[1] = grad_b.sum_to_size(right.shape).reshape(b.shape)
    return tuple(grads)


def refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a product with epilogue=, up=, interleaved=, rows=, scales, groups or a quantised weight has no gradient; "
        "use bias=, add= and activation= alone, or torch.no_grad()"
    )


def _save_kinds(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    def kind(x: Any) -> Any:
        if isinstance(x, list) and all(isinstance(each, Tensor) for each in x):
            return [kind(each) for each in x]
        return (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None

    ctx.kinds = [kind(x) for x in inputs]


def _backward_that_refuses(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    """A compiler traces the backward pass even if it will never run, so only an operator in it may raise."""
    grad = next(x for x in (grads[0] if isinstance(grads[0], list) else grads) if x is not None)

    def missing(kind: Any) -> Any:
        if isinstance(kind, list):
            return [missing(each) for each in kind]
        return kind and torch.ops.warploom.no_gradient(grad, *kind)

    return tuple(missing(ctx.kinds))


def register(library: torch.library.Library) -> None:
    torch.library.register_autograd("warploom::matmul", backward, setup_context=save, lib=library)
    for name in ("warploom::product", "warploom::quantize_activations"):
        torch.library.register_autograd(name, _backward_that_refuses, setup_context=_save_kinds, lib=library)
