"""`torch.nn.Linear` and the `Conv1D` of transformers, with plain or quantised weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor

from warploom._pytorch import PLAIN
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients, _repeated, _stock
from warploom.torch._modules.base import (
    ORDINARY,
    SERVED,
    Multiplier,
    have_one_type,
    is_activation,
    is_recorded,
    needs_stock_operators,
    original,
    product_or_none,
)
from warploom.torch._modules.weights import QuantizedWeights, refuse_quantized_entries, weight_property


def is_conv1d(module: nn.Module) -> bool:
    """Whether `module` is the linear layer of transformers, whose weight is [K, N]."""
    kind = original(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


class Linear(Multiplier):
    _warploom_is_conv1d: bool

    def _warploom_forward(self, x: Any) -> Tensor | None:  # type: ignore[override]
        if _repeated.is_observed() or type(x) is not Tensor:
            request = None if needs_stock_operators() else self._warploom_request(x, SERVED)
            return None if request is None else product_or_none(request)
        if (request := self._warploom_request(x, SERVED)) is None:
            return None
        weight, bias = request["b"], request["bias"]
        weight = weight.data if type(weight) is QuantizedWeight else weight
        try:
            if is_recorded(x, weight, bias) and _are_plain(x, weight, bias):
                return _record(x, weight, bias, request)
            return _repeated.unobserved_product(request)
        except ValueError:
            return None

    def _warploom_request(self, x: Any, classes: tuple[type, ...] = ORDINARY) -> Request | None:
        """The product that the stock `forward` would compute, if Warploom can and its tensors are of `classes`."""
        if (
            not is_activation(x, classes)
            or not _stock.is_unpatched(type(self)._warploom_base)
            or _stock.has_node_hook(self)
            # A parametrisation runs each time that the weight is read.
            or "parametrizations" in self._modules
        ):
            return None
        # Reading a module's attribute takes ten times as long as reading its dictionary.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        weight = self._warploom_weight(x, bias, classes) if bias is None or type(bias) in classes else None
        if weight is None:
            return None
        return self._warploom_with_options(
            {"a": x, "b": weight, "is_linear": not self._warploom_is_conv1d, "bias": bias}
        )

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        """The weight, if Warploom can multiply `x` by it and add `bias` as the stock layer would."""
        weight: Any = self._parameters["weight"] if "weight" in self._parameters else self.weight  # noqa: SIM401
        if type(weight) not in classes or weight.layout != torch.strided or weight.ndim != 2:
            return None
        return weight if have_one_type(x, weight, bias) else None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        refuse_quantized_entries(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)


class QuantizedLinear(QuantizedWeights, Linear):
    weight = weight_property("weight")

    def _warploom_is_transposed(self) -> bool:
        return self._warploom_is_conv1d

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        return (
            self._warploom_quantized("weight") if x.dtype != torch.float64 and type(x) in ORDINARY else None
        )


def _are_plain(*tensors: Tensor | None) -> bool:
    """Whether none of `tensors` is of a subclass, or has outlived a transform of `torch.func` and is still wrapped."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN or is_functorch_wrapped_tensor(tensor)):
            return False
    return True


class _Layer(torch.autograd.Function):
    """A layer's product and its gradients, in less of the host's time than those of any product take."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, request: Request) -> Tensor:
        # Each operand serves only the other's gradient. One that is not kept may be freed or overwritten.
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        description = None if request["b"] is weight else request["b"].description
        ctx.settings = (
            description,
            request["is_linear"],
            _gradients.kind_of(bias),
            _gradients.hints_of(request),
        )
        return _repeated.unobserved_product(request)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (description, is_linear, bias, hints) = ctx.saved_tensors, ctx.settings
        needs, grad_x = ctx.needs_input_grad, None
        if needs[0]:
            if description is not None:
                weight = _gradients.decoded(QuantizedWeight(description, weight), grad)
            elif not is_linear:
                weight = weight.t()
            grad_x = _gradients.multiply(grad, weight, grad.dtype, hints)
        grad_weight = _gradients.of_weight(grad, x, is_linear, hints) if needs[1] else None
        return grad_x, grad_weight, _gradients.of_addend(grad, bias) if needs[2] else None, None


# `Function.apply` only adds the handling of `torch.func` to this, and takes nearly twice as long.
_record = super(torch.autograd.Function, _Layer).apply
