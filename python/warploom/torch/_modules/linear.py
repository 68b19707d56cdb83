"""`torch.nn.Linear` and the `Conv1D` of transformers, with plain or quantised weights."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.compiler import is_dynamo_compiling

from warploom import _native
from warploom._pytorch import FRAMEWORK, PLAIN
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients, _repeated, _stock
from warploom.torch._autocast import narrowed
from warploom.torch._modules.base import (
    FLOATS,
    ORDINARY,
    SERVED,
    Multiplier,
    allows_tf32,
    have_one_type,
    is_activation,
    is_recorded,
    is_unchanged,
    needs_stock_operators,
    original,
    product_or_none,
)
from warploom.torch._modules.weights import QuantizedWeights, expect_plain_entries, weight_property

#: By kind of device, the fewest multiplies of 16-bit floats for which a recorded product is taken from PyTorch. Python
#: needs longer to record one, and in a transformer whose largest layers have fewer, an H100 is waiting for the host.
SHORTEST_RECORDED = {"cuda": 2**36, "cpu": 0}
#: Reading a weight takes as long as multiplying this many rows by it.
_ROWS_OF_A_READ = 200
#: How many times as long PyTorch takes for a multiply in f32 or f64, and for one in TF32.
_WIDE_SLOWNESS, _TF32_SLOWNESS = 16, 2
#: No layer of an MLP has more than this many times as many outputs as inputs.
_WIDEST = 8
#: The 16-bit numbers in a vector of 16 bytes.
_VECTOR = 8


def is_conv1d(module: nn.Module) -> bool:
    """Whether `module` is the linear layer of transformers, whose weight is [K, N]."""
    kind = original(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_too_short(x: Tensor, weight: Tensor | None, is_conv1d: bool, slowness: int = 1) -> bool:
    """Whether the host bounds the training of `weight` on `x`, if PyTorch's work is `slowness` times the product's.

    PyTorch records its own operators without Python, so it is then the faster.
    """
    shape = () if weight is None or _is_tracing() else weight.shape
    if len(shape) != 2:
        return False
    columns, depth = shape[is_conv1d], shape[not is_conv1d]
    # A model's one head does not keep the GPU busy for its other layers, unless odd rows make cuBLAS slow.
    if columns > _WIDEST * depth and columns % _VECTOR == 0:
        columns = _WIDEST * depth
    multiplies = (x.numel() + _ROWS_OF_A_READ * depth) * columns * slowness
    shortest = SHORTEST_RECORDED["cuda" if x.is_cuda else "cpu"]
    if multiplies * _WIDE_SLOWNESS < shortest or x.element_size() == 2 or _is_any_autocast_enabled():
        return multiplies < shortest
    return multiplies * _TF32_SLOWNESS < shortest and x.dtype == torch.float32 and allows_tf32()


class Linear(Multiplier):
    _warploom_is_conv1d: bool

    @classmethod
    def _warploom_entry(cls, general: Any, base: Any, settings: dict[str, Any]) -> Any:
        """Where the host bounds a training step, each call and attribute counts. This leaves a short layer soonest."""
        own = base.forward
        if (
            own is not nn.Linear.forward
            or not _stock.is_own(nn.Linear, "forward")
            or settings.get("batch_invariant")
        ):
            return general

        def forward(self: Linear, *arguments: Any, **keywords: Any) -> Any:
            if keywords or len(arguments) != 1:
                return general(self, *arguments, **keywords)
            (x,) = arguments
            if type(x) is Tensor and not is_dynamo_compiling() and x.requires_grad and base.forward is own:
                parameters: Any = self._parameters
                if (
                    is_grad_enabled()
                    and _is_too_short(x, parameters.get("weight"), False)
                    and "bias" in parameters
                ):
                    return F.linear(x, parameters["weight"], parameters["bias"])
            result = self._warploom_forward(x)
            return self._warploom_stock(x) if result is None else result

        return forward

    def _warploom_forward(self, x: Any) -> Tensor | None:
        if type(x) is not Tensor or is_dynamo_compiling():
            is_left = is_dynamo_compiling() and self._warploom_trains_plainly(x)
            return None if is_left else self._warploom_requested(x)
        parameters: Any = self._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias", self)
        is_kept = is_grad_enabled() and (x.requires_grad or is_recorded(weight, bias))
        if is_kept and self._warploom_is_too_short_to_record(x):
            return self._warploom_by_pytorch(x)
        description, weight = self._warploom_stored()
        # Decoding is bound by the host, so the usual case builds no request.
        if not _repeated.is_observed() and self._warploom_is_usual(x, description, weight, bias):
            a, b = (narrowed(x), narrowed(weight)) if _is_any_autocast_enabled() else (x, weight)
            call = self._warploom_call(a, description, bias)
            try:
                return _record(a, b, bias, call) if is_kept else call.forward(a, b, bias)
            except (TypeError, ValueError, NotImplementedError):
                # What follows tells a tensor that is the stock layer's to multiply from a mistake.
                pass
        return self._warploom_requested(x)

    def _warploom_by_pytorch(self, x: Tensor) -> Tensor:
        """What the stock `forward` gives. It finds the parameters sooner than that does."""
        parameters: Any = self._parameters
        if parameters.get("weight") is None or self._warploom_batch_invariant:
            # Such a layer is never left to PyTorch.
            return self.forward(x)
        if "bias" not in parameters or not _stock.is_unpatched(self._warploom_base):
            return self._warploom_stock(x)
        weight, bias = parameters["weight"], parameters["bias"]
        if not self._warploom_is_conv1d:
            return F.linear(x, weight, bias)
        if x.ndim == 2:
            return torch.addmm(bias, x, weight)
        *leading, depth = x.shape
        return torch.addmm(bias, x.view(-1, depth), weight).view(*leading, weight.shape[1])

    def _warploom_trains_plainly(self, x: Any) -> bool:
        """Whether a gradient is recorded for `x` and a plain weight, with no option that only Warploom has.

        Inductor does better with the stock layer then, and Warploom's back end takes that too, with any loss after it.
        """
        weight = self._parameters.get("weight")
        return weight is not None and not self._warploom_batch_invariant and is_recorded(x, weight)

    def _warploom_requested(self, x: Any) -> Tensor | None:
        """The product by way of a request, which serves every kind of tensor and whatever observes it."""
        request = None if needs_stock_operators() else self._warploom_request(x, SERVED)
        return None if request is None else product_or_none(request)

    def _warploom_is_usual(self, x: Tensor, description: str | None, weight: Any, bias: Any) -> bool:
        """Whether the native call may be given `x`, `weight` and `bias`. It refuses some further cases by itself."""
        if type(weight) not in PLAIN or not (bias is None or (type(bias) in PLAIN and not bias.is_neg())):
            return False
        if description is None:
            is_fitting = weight.ndim == 2 and have_one_type(x, weight, bias)
        else:
            is_fitting = bias is None or bias.dtype is x.dtype
        return (
            is_fitting
            and x.dtype in FLOATS
            and not (x.is_neg() or weight.is_neg() or x.is_nested or is_functorch_wrapped_tensor(x))
            and _stock.is_unpatched(self._warploom_base)
            and not _stock.has_node_hook(self)
        )

    def _warploom_stored(self) -> tuple[str | None, Any]:
        """The weight's description and its data; or `None` and the weight, if that is a parameter."""
        return None, self._parameters.get("weight")

    def _warploom_call(self, x: Tensor, description: str | None, bias: Any) -> "_Call":
        options = self._warploom_options(x, description is not None)
        return _call_of(description, not self._warploom_is_conv1d, bias is None, *options.items())

    def _warploom_is_too_short_to_record(self, x: Tensor, slowness: int = 1) -> bool:
        """Whether the host bounds the training of this layer on `x`, and no option needs Warploom's product."""
        weight = self._parameters.get("weight")
        return (
            _is_too_short(x, weight, self._warploom_is_conv1d, slowness)
            and not self._warploom_batch_invariant
        )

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
        bias: Any = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        weight = self._warploom_weight(x, bias, classes) if bias is None or type(bias) in classes else None
        if weight is None:
            return None
        return self._warploom_request_of(x, weight, bias, not self._warploom_is_conv1d)

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        """The weight, if Warploom can multiply `x` by it and add `bias` as the stock layer would."""
        weight: Any = self._parameters["weight"] if "weight" in self._parameters else self.weight  # noqa: SIM401
        if type(weight) not in classes or weight.layout != torch.strided or weight.ndim != 2:
            return None
        return weight if have_one_type(x, weight, bias) else None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        expect_plain_entries(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)


class QuantizedLinear(QuantizedWeights, Linear):
    weight = weight_property("weight")

    def _warploom_is_transposed(self) -> bool:
        return self._warploom_is_conv1d

    def _warploom_stored(self) -> tuple[str | None, Any]:
        return self._warploom_describe("weight"), self._buffers["weight_data"]

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        return (
            self._warploom_quantized("weight") if x.dtype != torch.float64 and type(x) in ORDINARY else None
        )


def stock_layer(kind: type) -> _stock.Attributes | None:
    """All that runs when a module of class `kind` is called, if that is no more than one of our linear layers."""
    call = _stock.stock_call(kind) if is_unchanged(kind, Linear) else None
    return call and [(kind, "forward"), *call]


@dataclass(frozen=True)
class _Call:
    """A layer's product, and what its gradients need to know of it."""

    #: Takes `x`, the weight's tensor and the bias.
    forward: _native.Prepared
    description: str | None
    is_linear: bool
    hints: Request


@functools.lru_cache(maxsize=4096)
def _call_of(description: str | None, is_linear: bool, lacks_bias: bool, *options: tuple[str, Any]) -> _Call:
    x, weight, bias = map(_native.Argument, range(3))
    request: Any = {"a": x, "is_linear": is_linear, "bias": None if lacks_bias else bias, **dict(options)}
    request["b"] = weight if description is None else QuantizedWeight(description, weight)
    return _Call(_native.Prepared(FRAMEWORK, request), description, is_linear, _gradients.hints_of(request))


class _Layer(torch.autograd.Function):
    """A layer's product and its gradients, in less of the host's time than those of any product take."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        # Each operand serves only the other's gradient. One that is not kept may be freed or overwritten.
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        ctx.call = call
        return call.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), call, needs, grad_x = ctx.saved_tensors, ctx.call, ctx.needs_input_grad, None
        if needs[0]:
            weight = _gradients.as_rows(weight, call.description, call.is_linear, grad)
            grad_x = _gradients.multiply(grad, weight, grad.dtype, call.hints)
        grad_weight = _gradients.of_weight(grad, x, call.is_linear, call.hints) if needs[1] else None
        # Autograd sums the bias's gradient over the rows.
        return grad_x, grad_weight, grad if needs[2] else None, None


# `Function.apply` only adds the handling of `torch.func` to this, and takes nearly twice as long.
_record = super(torch.autograd.Function, _Layer).apply
