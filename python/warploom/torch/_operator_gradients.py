"""Gives each operator its backward pass: for quantised weights, groups and gathered rows, or else a refusal."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from warploom import _native
from warploom._pytorch import FRAMEWORK
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients

#: The entries that a product with a gradient may have.
_DIFFERENTIABLE = {
    *("a", "b", "bias", "add", "alpha", "beta", "activation", "rows", "offs", "out_dtype"),
    *("tf32", "activations", "batch_invariant", "constant_weight", "plan"),
}


def register(library: torch.library.Library, request_of: Callable[..., Request]) -> None:
    """`request_of` takes the arguments of `warploom::matmul` or `warploom::product`."""

    def save_plain(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _gradients.save(ctx, request_of(inputs))

    def save_any(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_kinds(ctx, inputs, output)
        _save(ctx, request_of(inputs))

    passes: list[tuple[str, Any, Any]] = [
        ("matmul", _gradients.backward, save_plain),
        ("product", _backward, save_any),
        ("grouped_outer", _backward_of_outer, _save_outer),
        ("product_onto", _backward_that_refuses, _save_kinds),
        ("quantize_activations", _backward_that_refuses, _save_kinds),
    ]
    for name, backward, save in passes:
        torch.library.register_autograd(f"warploom::{name}", backward, setup_context=save, lib=library)


def _has_gradient(request: Any) -> bool:
    if not all(x is None or x is False or name in _DIFFERENTIABLE for name, x in request.items()):
        return False
    a, b, is_indexed = request["a"], request["b"], request["rows"] is not None or request["offs"] is not None
    if isinstance(b, QuantizedWeight) and not is_indexed:
        return a.ndim > 1 or len(b.shape) == 2
    divides_k = request["offs"] is not None and isinstance(b, Tensor) and b.ndim == 2
    return a.ndim == 2 and len(b.shape) > 1 and not divides_k


def _save(ctx: Any, request: Any) -> None:
    """Keeps what `_backward` needs. Each operand serves only the other's gradient, unless there is an activation."""
    ctx.settings = None
    if not _has_gradient(request):
        return
    a, b, needs, activation = request["a"], request["b"], ctx.needs_input_grad, request["activation"]
    description = b.description if isinstance(b, QuantizedWeight) else None
    ctx.save_for_backward(
        a if activation or needs[1] else None,
        (b.data if description else b) if activation or needs[0] else None,
        *[request[name] if activation else None for name in ("bias", "add")],
        request["rows"],
        request["offs"],
    )
    ctx.is_along_k = description is None and b.stride(-2) == 1
    ctx.settings = description, activation, request["alpha"], request["beta"], _gradients.hints_of(request)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    if ctx.settings is None:
        return _backward_that_refuses(ctx, grads)
    (grad,), (a, b, bias, add, rows, offs) = grads, ctx.saved_tensors
    description, activation, alpha, beta, hints = ctx.settings
    b = b if description is None or b is None else QuantizedWeight(description, b)
    kind_a, kind_b, kind_bias, kind_add, *others = _kinds(ctx)

    grad_z = grad
    if activation:
        again = {
            "a": a,
            "b": b,
            "bias": bias,
            "add": add,
            "rows": rows,
            "offs": offs,
            "alpha": alpha,
            "beta": beta,
        }
        grad_z = _gradients.through_activation(grad, activation, again | hints)
    grad_bias, grad_add = (
        kind
        and (
            _gradients.of_addend(grad_z, kind, factor)
            if offs is None
            else _spread(grad_z, offs, kind) * factor
        )
        for kind, factor in [(kind_bias, 1), (kind_add, beta)]
    )
    grad_z, grad_a, grad_b = grad_z.to(grad.dtype), None, None
    if kind_a:
        transposed = _gradients.decoded(b, grad_z) if isinstance(b, QuantizedWeight) else b.transpose(-1, -2)
        if offs is None:
            grad_a = _gradients.multiply(grad_z, transposed, kind_a[1], hints, alpha)
        else:
            request = {"a": grad_z, "b": transposed, "offs": offs, "alpha": alpha, "out_dtype": kind_a[1]}
            grad_a = FRAMEWORK.product(request | hints)
        if rows is not None:
            count = kind_a[0][0]
            total = grad_a.new_zeros(
                count + 1, grad_a.shape[-1], dtype=_gradients.accumulator_type(grad_a.dtype)
            )
            summed = grad_a.to(total.dtype).sum_to_size(rows.shape[0], total.shape[1])
            grad_a = total.index_add(0, _within(rows, count), summed)[:count]
    if kind_b:
        left = a if rows is None else torch.cat([a, a.new_zeros(1, a.shape[1])])[_within(rows, a.shape[0])]
        if offs is None:
            grad_b = _gradients.multiply(left.transpose(-1, -2), grad_z, kind_b[1], hints, alpha)
        else:
            # A gradient in its weight's own layout needs no copy when autograd stores it.
            factors = (grad_z, left) if ctx.is_along_k else (left, grad_z)
            grad_b = torch.ops.warploom.grouped_outer(*factors, offs, "tf32" in hints)
            grad_b = grad_b.transpose(-1, -2) if ctx.is_along_k else grad_b
            grad_b = grad_b if alpha == 1 else alpha * grad_b
    return grad_a, grad_b, grad_bias, grad_add, *_missing(grad, others)


def _within(rows: Tensor, count: int) -> Tensor:
    """`rows`, with `count` in place of each index outside `range(count)`, which stands for zeros."""
    rows = rows.long()
    return rows.where((rows >= 0) & (rows < count), count)


def _spread(grad: Tensor, offs: Tensor, addend: _gradients.Kind) -> Tensor:
    """The gradient of an `addend` of a grouped product, which broadcasts to [G, M, N]."""
    shape = addend[0]
    groups, rows, columns = (*[1] * (3 - len(shape)), *shape)
    row = torch.arange(grad.shape[0], dtype=offs.dtype, device=offs.device)
    group = torch.searchsorted(offs.cummax(0).values, row, right=True)
    # The rows in no group go to one more row, which is dropped.
    place = ((group % groups) * rows + row % rows).where(group < offs.shape[0], groups * rows)
    total = grad.new_zeros(groups * rows + 1, grad.shape[1], dtype=_gradients.accumulator_type(grad.dtype))
    total = total.index_add(0, place, grad.to(total.dtype))[:-1]
    return total.sum_to_size(groups * rows, columns).reshape(shape)


def grouped_outer(left: Tensor, right: Tensor, offs: Tensor, tf32: bool) -> Tensor:
    """`left[rows].T @ right[rows]` for the rows of each group, as [G, K, N]."""
    return _native.product(FRAMEWORK, {"a": left.t(), "b": right, "offs": offs, "tf32": tf32})


def empty_grouped_outer(left: Tensor, right: Tensor, offs: Tensor, tf32: bool) -> Tensor:
    return right.new_empty(offs.shape[0], left.shape[1], right.shape[1])


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.tf32 = inputs[3]


def _backward_of_outer(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offs = ctx.saved_tensors
    pairs = [(right, grad.transpose(-1, -2)), (left, grad)]
    return (
        *[FRAMEWORK.product({"a": a, "b": b, "offs": offs, "tf32": ctx.tf32}) for a, b in pairs],
        None,
        None,
    )


def refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a product with epilogue=, up=, interleaved= or scales, or with groups that divide K or have out=, "
        "has no gradient; use bias=, add= and activation= alone, or torch.no_grad()"
    )


def _save_kinds(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    def kind(x: Any) -> Any:
        if isinstance(x, list) and all(isinstance(each, Tensor) for each in x):
            return [kind(each) for each in x]
        return _gradients.kind_of(x) if isinstance(x, Tensor) and x.requires_grad else None

    ctx.kinds = [kind(x) for x in inputs]


def _kinds(ctx: Any) -> list[Any]:
    """What `_save_kinds` kept, less the arguments that were left at their defaults, which may have no gradients."""
    return ctx.kinds[: len(ctx.needs_input_grad)]


def _missing(grad: Tensor, kind: Any) -> Any:
    """Stands for the gradient of an input of this `kind`, or of each in a list, and raises when it is computed.

    A compiler traces the backward pass even if it will never run, so only an operator in it may raise.
    """
    if isinstance(kind, list):
        return [_missing(grad, each) for each in kind]
    return kind and torch.ops.warploom.no_gradient(grad, *kind)


def _backward_that_refuses(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    grad = next(x for x in (grads[0] if isinstance(grads[0], list) else grads) if x is not None)
    return tuple(_missing(grad, _kinds(ctx)))
