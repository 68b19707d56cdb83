"""The operators' gradients, which are products of Warploom's too."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from warploom import _native
from warploom._pytorch import is_transformed
from warploom._request import Request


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


def multiply(
    left: Tensor, right: Tensor, dtype: torch.dtype, alpha: float, tf32: bool, batch_invariant: bool
) -> Tensor:
    """`alpha * left @ right` as `dtype`, for a backward pass. A forced plan might not suit its shapes."""
    is_batched = not torch.compiler.is_compiling() and any(map(is_legacy_batchedtensor, (left, right)))
    if is_batched or is_transformed():
        # A vectorised or forward-mode derivative of the pass needs rules that only PyTorch's own product has.
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return (alpha * (left.to(wide) @ right.to(wide))).to(dtype)
    return torch.ops.warploom.matmul(
        left, right, None, None, dtype, None, alpha, 1, tf32, batch_invariant, False, None
    )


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
        request.get("tf32", False), request.get("batch_invariant", False),
    )  # fmt: skip


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself sums a gradient over the axes that were broadcast, and converts it to its input's type."""
    a, b, *addends = ctx.saved_tensors
    a_axes, a_dtype, b_strides, b_dtype, is_linear, activation, alpha, beta, *hints = ctx.settings
    is_a_vector, is_b_vector = a_axes == 1, len(b_strides) == 1
    is_b_flipped = is_linear and not is_b_vector
    b = b.mT if is_b_flipped and b is not None else b

    wide = torch.float64 if grad.dtype == torch.float64 else torch.float32
    grad_z = grad
    if activation:
        # The forward pass never stored the activation's input, so it is computed again, unrounded.
        z = torch.ops.warploom.matmul(a, b, *addends, wide, None, alpha, beta, *hints, False, None)
        grad_z = _THROUGH[_native.activation_name(activation)](grad.to(wide), z)

    needs_a, needs_b, needs_bias, needs_add, *others = ctx.needs_input_grad
    grad_a = grad_b = None
    grad_bias = grad_z.to(wide) if needs_bias else None
    grad_add = grad_z.to(wide) * beta if needs_add else None

    # As matrices: a vector on the left is a row, and one on the right a column.
    grad_z = grad_z.to(grad.dtype)
    grad_z = grad_z.unsqueeze(-1) if is_b_vector else grad_z
    grad_z = grad_z.unsqueeze(-2) if is_a_vector else grad_z
    if needs_a:
        grad_a = multiply(grad_z, _transposed(b.unsqueeze(1) if is_b_vector else b), a_dtype, alpha, *hints)
    if needs_b:
        left = a.unsqueeze(0) if is_a_vector else a
        if len(b_strides) <= 2:
            # One long sum over all rows, instead of a whole gradient for each matrix of the batch.
            left = left.flatten(0, -2)
            grad_z = grad_z.reshape(left.shape[0], grad_z.shape[-1])
        # A gradient in its weight's own layout needs no copy when autograd stores it.
        if b_strides[-1 if is_linear or is_b_vector else -2] == 1:
            grad_b = _transposed(multiply(_transposed(grad_z), left, b_dtype, alpha, *hints))
        else:
            grad_b = multiply(_transposed(left), grad_z, b_dtype, alpha, *hints)
        grad_b = _transposed(grad_b) if is_b_flipped or is_b_vector else grad_b
    return grad_a, grad_b, grad_bias, grad_add, *(None for _ in others)


def _transposed(matrices: Tensor) -> Tensor:
    # A vectorised backward pass has no rule for `.mT`.
    return matrices.transpose(-1, -2)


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


def register(library: torch.library.Library, request_of: Callable[..., Request]) -> None:
    """Gives every operator a backward pass. `request_of` takes the arguments of `warploom::matmul`."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save(ctx, request_of(inputs))

    torch.library.register_autograd("warploom::matmul", backward, setup_context=setup, lib=library)
    for name in ("warploom::product", "warploom::product_onto", "warploom::quantize_activations"):
        torch.library.register_autograd(name, _backward_that_refuses, setup_context=_save_kinds, lib=library)
