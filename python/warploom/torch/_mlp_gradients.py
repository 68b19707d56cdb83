"""Two layers of an MLP under autograd, with no kernel for the activation between them or for its gradient.

The first product stores the activation's inputs beside its result. Those inputs are what autograd sees between the
layers: the second layer's gradient applies the slope in its epilogue, and so ends at them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom._request import Request
from warploom.torch import _gradients, _repeated
from warploom.torch._autocast import narrowed

#: The activations whose gradients are fused. The stock ones of the others keep less for the backward pass.
ACTIVATIONS = ("relu", "gelu", "gelu-tanh", "silu")


def two_layers(
    activation: Any, first: list[Request], second: Callable[[Tensor], Request | None]
) -> Tensor | None:
    """The product that `second` asks for of `activation(first[0])`, times `first[1]` if there is one."""
    operands = [narrowed(first[0]["a"])]
    for each in first:
        operands += [narrowed(each["b"]), each["bias"]]
    hidden, *inputs = _FirstLayer.apply(activation, first[0], *operands)
    request = second(hidden)
    if request is None:
        return None
    return _SecondLayer.apply(
        activation, request, narrowed(request["b"]), request["bias"], *inputs or [hidden]
    )


@functools.cache
def _forward_epilogue(activation: str, biases: tuple[bool, ...]) -> str:
    """The activation of one sum or of two, to which `b0` and `b1` are added where `biases` says; and its inputs."""
    sums = ["acc"] if len(biases) == 1 else ["gate", "up"]
    definitions = "".join(f"z{i} = {sums[i]}{f' + b{i}' * has_bias}; " for i, has_bias in enumerate(biases))
    results = (
        "{}(z0) * z1, z0, z1" if len(biases) == 2 else "{}(z0)" if activation == "relu" else "{}(z0), z0"
    )
    return definitions + results.format(activation.replace("-", "_"))


@functools.cache
def _backward_epilogue(activation: str, is_gated: bool) -> str:
    """The gradients of the inputs `z0` and `z1`, where `acc` is that of the activation's result."""
    results = "acc * z1 * {0}_slope(z0), acc * {0}(z0)" if is_gated else "acc * {0}_slope(z0)"
    return results.format(activation.replace("-", "_"))


class _FirstLayer(torch.autograd.Function):
    """Gives the activation's result, which has no gradient, and then its inputs.

    ReLU's result alone serves as its input, since the two have the same slope and the same ReLU.
    """

    @staticmethod
    def forward(
        ctx: Any, activation: str, request: Request, x: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases, needs = parameters[::2], parameters[1::2], ctx.needs_input_grad
        ctx.save_for_backward(x if any(needs[3::2]) else None, *(weights if needs[2] else ()))
        ctx.is_linear, ctx.hints = request["is_linear"], _gradients.hints_of(request)
        ctx.biases = [_gradients.kind_of(bias) for bias in biases]
        ctx.set_materialize_grads(False)
        fused: Request = {**request, "a": x, "b": weights[0], "bias": None}
        fused["up"] = weights[1] if len(weights) == 2 else None
        fused["operands"] = {f"b{i}": bias for i, bias in enumerate(biases) if bias is not None}
        fused["epilogue"] = _forward_epilogue(activation, tuple(bias is not None for bias in biases))
        results = _repeated.product(fused)
        if not isinstance(results, tuple):
            return (results,)
        ctx.mark_non_differentiable(results[0])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_x, rest = None, list[Tensor | None]()
        for index, grad in enumerate(grads[-len(ctx.biases) :]):
            if grad is None:
                rest += [None, None]
                continue
            if needs[2]:
                weight = weights[index] if ctx.is_linear else weights[index].t()
                grad_x = _gradients.multiply(grad, weight, grad.dtype, ctx.hints, add=grad_x)
            rest.append(
                _gradients.of_weight(grad, x, ctx.is_linear, ctx.hints) if needs[3 + 2 * index] else None
            )
            rest.append(_gradients.of_addend(grad, ctx.biases[index]) if needs[4 + 2 * index] else None)
        return None, None, grad_x, *rest


class _SecondLayer(torch.autograd.Function):
    """A function of the activation's inputs, whose result `request` already holds as its first operand."""

    @staticmethod
    def forward(
        ctx: Any, activation: str, request: Request, weight: Tensor, bias: Any, *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(request["a"] if ctx.needs_input_grad[2] else None, weight, *inputs)
        ctx.activation, ctx.bias = activation, _gradients.kind_of(bias)
        ctx.is_linear, ctx.hints = request["is_linear"], _gradients.hints_of(request)
        return _repeated.product({**request, "b": weight})

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, gate, *up), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or _gradients.is_vectorised(grad):
            # This pass is itself differentiated or mapped, so it is made of operators that have rules for that.
            through, activated = (
                _gradients.BACKWARD[ctx.activation],
                _gradients.ACTIVATE[ctx.activation](gate),
            )
            inner = _gradients.multiply(grad, weight if ctx.is_linear else weight.t(), grad.dtype, ctx.hints)
            grads = [through(inner * up[0], gate), inner * activated] if up else [through(inner, gate)]
            hidden = activated * up[0] if up else activated
        else:
            request: Any = {**ctx.hints, "a": grad, "b": weight, "is_linear": not ctx.is_linear}
            request["operands"] = {f"z{i}": z for i, z in enumerate([gate, *up])}
            request["epilogue"] = _backward_epilogue(ctx.activation, bool(up))
            results = _repeated.product(request)
            grads = [*results] if up else [results]
        grad_weight = _gradients.of_weight(grad, hidden, ctx.is_linear, ctx.hints) if needs[2] else None
        return None, None, grad_weight, _gradients.of_addend(grad, ctx.bias) if needs[3] else None, *grads
