"""A linear layer with a low-rank adapter, `x @ W.T + bias + scaling * x @ A.T @ B.T`, and its gradients.

Where the adapter's product can share the layer's kernel, two products make it and four its gradients. Otherwise each
pass takes one more, which adds itself to the layer's. No other kernel reads a tensor as large as `x` or the result.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast

from warploom._pytorch import FRAMEWORK
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients, _repeated


def adapted(base: Request, dropped: Tensor | None, down: Tensor, up: Tensor, scaling: float) -> Tensor:
    """The product `base`, plus `scaling` times that of its input with A and B, which are `down` and `up`.

    If the adapter has an input of its own, that is `dropped`. Autocast has been applied to all of them.
    """
    weight = base["b"].data if isinstance(base["b"], QuantizedWeight) else base["b"]
    with _DisableAutocast():
        return _record(base["a"], weight, base["bias"], dropped, down, up, base, scaling)[0]


class _Adapted(torch.autograd.Function):
    """Gives the result, and the product with A. Only a second derivative sends a gradient back to that one."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, weight, _, dropped, down, up, base, scaling = arguments
        needs_x, needs_weight, _, _, needs_down, *_ = ctx.needs_input_grad
        ctx.description = base["b"].description if isinstance(base["b"], QuantizedWeight) else None
        ctx.is_linear, ctx.hints = base["is_linear"], _gradients.hints_of(base)
        ctx.dtype, ctx.is_dropped = x.dtype, dropped is not None
        ctx.set_materialize_grads(False)
        ctx.shares_kernel = ctx.is_linear and _shares_a_kernel(x, down)
        # In one sum the scale goes with the product with A, for which f16 may lack the range.
        is_one_sum = ctx.shares_kernel and ctx.description is None and x.dtype is not torch.float16
        ctx.scales = first, second = (scaling, 1) if is_one_sum else (1, scaling)
        thin = x if dropped is None else dropped
        of_adapter: Any = {**ctx.hints, "is_linear": True}
        hidden = FRAMEWORK.product(of_adapter | {"a": thin, "b": down, "alpha": first})
        large = x if needs_weight else None, weight if needs_x else None, thin if needs_down else None
        ctx.save_for_backward(*large, down, up, hidden)
        if is_one_sum:
            return FRAMEWORK.product(base | {"terms": [(hidden, up)]}), hidden
        of_adapter |= {"a": hidden, "b": up, "alpha": second, "out_dtype": x.dtype}
        return FRAMEWORK.product(of_adapter | {"add": _repeated.product(base)}), hidden

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, thin, down, up, hidden = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_dropped, needs_down, needs_up, *_ = ctx.needs_input_grad
        (grad, further), (first, second), hints = grads, ctx.scales, ctx.hints
        if grad is None:
            grad = hidden.new_zeros(*hidden.shape[:-1], len(up), dtype=ctx.dtype)
        further = None if further is None else first * further
        inner = _gradients.multiply(grad, up, up.dtype, hints, first * second, add=further)
        grad_x = None
        if needs_x:
            weight = _gradients.as_rows(weight, ctx.description, ctx.is_linear, grad)
            grad_x = _sum(grad, weight, None if ctx.is_dropped else inner, down, ctx)
        return (
            grad_x,
            _gradients.of_weight(grad, x, ctx.is_linear, hints) if needs_weight else None,
            # Autograd sums the bias's gradient over the rows.
            grad if needs_bias else None,
            _gradients.multiply(inner, down, down.dtype, hints) if needs_dropped else None,
            _gradients.of_weight(inner, thin, True, hints, dtype=down.dtype) if needs_down else None,
            _gradients.of_weight(grad, hidden, True, hints, second) if needs_up else None,
            None,
            None,
        )


# `Function.apply` only adds the handling of `torch.func` to this, and takes nearly twice as long.
_record = super(torch.autograd.Function, _Adapted).apply


def _sum(grad: Tensor, weight: Tensor, inner: Tensor | None, down: Tensor, ctx: Any) -> Tensor:
    """`grad @ weight`, plus `inner @ down` if there is an `inner`, in the backward pass of `ctx`."""
    if inner is not None and ctx.shares_kernel and not _gradients.is_vectorised(grad, inner):
        return FRAMEWORK.product(ctx.hints | {"a": grad, "b": weight, "terms": [(inner, down)]})
    plain = _gradients.multiply(grad, weight, grad.dtype, ctx.hints)
    return plain if inner is None else _gradients.multiply(inner, down, grad.dtype, ctx.hints, add=plain)


def _shares_a_kernel(x: Tensor, down: Tensor) -> bool:
    """Whether one kernel would add the products of an adapter whose A is `down` to those of a layer with the input `x`.

    Any other sum passes through accumulators in memory, which is slower than adding to a rounded result.
    """
    if x.dtype is not down.dtype:
        return False
    return x.is_cpu or (x.element_size() == 2 and down.shape[0] % 8 == 0 and _has_tma(x.get_device()))


@functools.cache
def _has_tma(device: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
