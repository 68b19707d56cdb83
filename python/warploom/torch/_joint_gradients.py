"""The gradients of siblings and of sums. The gradient of the siblings' input is itself one sum of products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom._pytorch import FRAMEWORK
from warploom._request import Request, is_basic
from warploom.torch import _gradients, _operator_gradients
from warploom.torch._quantized_tensor import QuantizedTensor

#: The most products that the native module adds in one sum.
_MOST_TERMS = 16

Requests = Callable[..., list[Request]]


def covers(request: Request) -> bool:
    """Whether `backward` serves `request`: a linear layer's, whose terms all have plain matrices as weights."""
    weights = [request["b"], *[term[1] for term in request.get("terms") or []]]
    return (
        is_basic({**request, "terms": None})
        and all(isinstance(x, Tensor) and not isinstance(x, QuantizedTensor) and x.ndim == 2 for x in weights)
        and request.get("out_dtype") is None
        and request.get("out") is None
        and request.get("alpha", 1) == 1
        and request.get("beta", 1) == 1
    )


def register(library: torch.library.Library, requests_of: Requests) -> None:
    """`requests_of` takes the arguments of `warploom::products`, and serves any items in place of its tensors."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, *ctx.rest = inputs
        ctx.kinds = [_gradients.kind_of(x) if x.requires_grad else None for x in tensors]
        ctx.is_covered = all(map(covers, requests_of(*inputs)))
        ctx.are_by_columns = [x.ndim == 2 and x.stride(0) == 1 for x in tensors]
        kept = set()
        for request in requests_of(range(len(tensors)), *ctx.rest) if ctx.is_covered else []:
            # Each factor serves only the other's gradient, unless an activation's input must be computed again.
            pairs = [pair for a, b in _terms(request) for pair in [(a, b), (b, a)]]
            kept |= {own for own, other in pairs if request["activation"] or ctx.kinds[other]}
            kept |= {request["bias"], request["add"]} if request["activation"] else set()
        ctx.save_for_backward(*[x if place in kept else None for place, x in enumerate(tensors)])

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        if ctx.is_covered:
            found = _backward(ctx, grads, requests_of)
        else:
            found = _operator_gradients._missing(next(x for x in grads if x is not None), ctx.kinds)
        return found, *[[] if each == [] else None for each in ctx.rest]

    torch.library.register_autograd("warploom::products", backward, setup_context=save, lib=library)


def _terms(request: Request) -> list[Any]:
    return [(request["a"], request["b"]), *(request["terms"] or [])]


def _backward(ctx: Any, grads: list[Tensor], requests_of: Requests) -> list[Tensor | None]:
    """The gradient of each of the operator's tensors."""
    saved, kinds = ctx.saved_tensors, ctx.kinds
    found: list[Tensor | None] = [None] * len(kinds)
    sums: dict[int, list[tuple[Tensor, Tensor]]] = {}
    requests = requests_of(saved, *ctx.rest)
    for grad, request, places in zip(grads, requests, requests_of(range(len(kinds)), *ctx.rest), strict=True):
        grad_z = grad
        if activation := request["activation"]:
            grad_z = _gradients.through_activation(
                grad, activation, {**request, "activation": None, "plan": None}
            )
        for place in (places["bias"], places["add"]):
            if place is not None and kinds[place]:
                found[place] = _gradients.of_addend(grad_z, kinds[place])
        grad_z = grad_z.to(grad.dtype)
        for a, b in _terms(places):
            if kinds[a]:
                sums.setdefault(a, []).append((grad_z, saved[b].t()))
            if kinds[b]:
                factors = [x.reshape(x.shape[:-1].numel(), x.shape[-1]) for x in (saved[a], grad_z)]
                # A gradient in its weight's own layout needs no copy when autograd stores it.
                left, right = reversed(factors) if ctx.are_by_columns[b] else factors
                product = _gradients.multiply(left.t(), right, kinds[b][1], _gradients.hints_of(request))
                found[b] = product.t() if ctx.are_by_columns[b] else product
    for place, terms in sums.items():
        found[place] = _sum(terms, kinds[place][1], _gradients.hints_of(requests[0]))
    return found


def _sum(terms: list[tuple[Tensor, Tensor]], dtype: torch.dtype, hints: Request) -> Tensor:
    """The sum of the products of `terms`, as `dtype`."""
    if _gradients.is_vectorised(*[grad for grad, _ in terms]):
        first, *others = [
            _gradients.multiply(a, b, _gradients.accumulator_type(dtype), hints) for a, b in terms
        ]
        return sum(others, first).to(dtype)
    ((a, b), *further), rest = terms[:_MOST_TERMS], terms[_MOST_TERMS:]
    add = _sum(rest, _gradients.accumulator_type(dtype), hints) if rest else None
    if not further:
        return _gradients.multiply(a, b, dtype, hints, add=add)
    request: Request = {**hints, "a": a, "b": b, "terms": further, "add": add}
    return FRAMEWORK.product(request if dtype == a.dtype == b.dtype else {**request, "out_dtype": dtype})
