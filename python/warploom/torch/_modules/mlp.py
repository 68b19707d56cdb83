"""MLPs, whose activations run inside the product before them, and their slopes inside the gradient after them."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from warploom import _native
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients, _mlp_gradients, _stock
from warploom.torch._modules.base import (
    ORDINARY,
    Accelerated,
    is_recorded,
    needs_stock_operators,
    original,
    product_or_none,
    subclass,
)
from warploom.torch._modules.linear import Linear, QuantizedLinear, stock_layer
from warploom.torch._patterns import Step, activation_of, fingerprint, traced_functions

_GATED = {"silu": "swiglu", "gelu": "geglu"}


def convert_mlp(module: nn.Module, steps: tuple[Step, ...]) -> None:
    """Makes a module take these steps, for as long as it and its children stay what they are."""
    base = original(module)
    settings = {"steps": steps, "children": tuple(module._modules), "fingerprint": fingerprint(base)}
    module.__class__ = subclass(Mlp, base, *settings.items())


class Mlp(Accelerated):
    _warploom_steps: tuple[Step, ...]
    #: The children's names, and the `fingerprint` of the class, when its `forward` was traced.
    _warploom_children: tuple[str, ...]
    _warploom_fingerprint: int | None = None

    def _warploom_forward(self, x: Any) -> Tensor | None:
        children: Any = self._modules
        if type(x) not in ORDINARY or needs_stock_operators() or not self._warploom_is_as_traced():
            return None
        steps, is_done = type(self)._warploom_steps, False
        for index, step in enumerate(steps):
            if is_done:
                is_done = False
            elif step.activation is None:
                x = children[step.child](x)
            else:
                is_last = index + 1 == len(steps) or steps[index + 1].activation is not None
                following = None if is_last else children[steps[index + 1].child]
                compute = _by_pytorch if _is_too_short(children, step, x) else _activated
                x, is_done = compute(children, step, x, following)
        return x

    def _warploom_is_as_traced(self) -> bool:
        """Whether the steps still stand for `forward`, and nobody would miss the calls that they leave out."""
        kind = type(self)
        if not _has_traced_forward(kind) or tuple(self._modules) != kind._warploom_children:
            return False
        for step in kind._warploom_steps:
            if step.activation is not None and not can_fuse(self, step):
                return False
        return not _stock.has_global_hooks()


def _is_too_short(children: Any, step: Step, x: Any) -> bool:
    """Whether a gradient is recorded through `step`, which has an activation, and the host would bound that on `x`."""
    if type(x) is not Tensor or not torch.is_grad_enabled() or is_dynamo_compiling():
        return False
    layer = children[step.child]
    # GPT-2's activation is eight of PyTorch's kernels.
    slowness = 8 if type(children[step.activator]).__name__ == "NewGELUActivation" else 1
    is_kept = x.requires_grad or is_recorded(*layer._parameters.values())
    return is_kept and layer._warploom_is_too_short_to_record(x, slowness)


def _by_pytorch(children: Any, step: Step, x: Tensor, following: Any) -> tuple[Tensor, bool]:
    """As `_activated`, in fewer of PyTorch's operators than the stock `forward` has the host record.

    The activation is one, and the layers share one view of the rows as a matrix.
    """
    is_followed = _is_plain_layer(following)
    rows = x.flatten(0, -2) if x.ndim > 2 and not x.is_nested else x
    activate = _gradients.ACTIVATE.get(step.activation or "") or children[step.activator]
    up = None if step.up is None else children[step.up]._warploom_by_pytorch
    y = _apart(step, children[step.child]._warploom_by_pytorch, activate, up, rows)
    y = following._warploom_by_pytorch(y) if is_followed else y
    return (y if rows is x else y.view(*x.shape[:-1], y.shape[-1])), is_followed


def _apart(step: Step, layer: Any, activate: Any, up: Any, x: Any) -> Any:
    """What `step` gives for `x`, by a call of each of its parts: the `layer`, `activate`, and any `up`."""
    z = layer(x)
    if step.gate_half is not None:
        halves = z.chunk(2, dim=-1)
        return activate(halves[step.gate_half]) * halves[1 - step.gate_half]
    return activate(z) if up is None else activate(z) * up(x)


def _activated(children: Any, step: Step, x: Any, following: Any) -> tuple[Any, bool]:
    """What `step`, which has an activation, gives for `x`; and whether the module `following` has been applied too."""
    layer, up = children[step.child], None if step.up is None else children[step.up]
    request = layer._warploom_request(x)
    second = None if request is None or up is None else up._warploom_request(x)
    if request is not None and (up is None or (second is not None and _can_pair(request, second))):
        requests = [request] if second is None else [request, second]
        if not is_recorded(x, *[each[name] for each in requests for name in ("b", "bias")]):
            if (
                y := product_or_none(with_activation(step.activation, step.gate_half, *requests))
            ) is not None:
                return y, False
        elif _trains_fused(step, layer, following) and (y := _trained(step, requests, following)) is not None:
            return y, True
    return _apart(step, layer, children[step.activator], up, x), False


def with_activation(
    activation: Any, gate_half: int | None, request: Request, up: Request | None = None
) -> Request:
    """Makes `request` apply `activation`, and multiply by the product `up` or by the half that is not `gate_half`."""
    if gate_half is None and up is None:
        request["activation"] = activation
        return request
    function, biases = activation.replace("-", "_"), [request.get("bias"), None if up is None else up["bias"]]
    if up is not None:
        request["up"] = up["b"]
    if activation in _GATED and (
        gate_half == 0 or (up is not None and biases[0] is None and biases[1] is None)
    ):
        request["activation"] = _GATED[activation]
        return request
    if up is not None:
        request["epilogue"] = f"{function}(gate + b) * (up + c)"
    else:
        gate, other = ("up", "gate") if gate_half else ("gate", "up")
        request["epilogue"] = f"{function}({gate}(acc + b)) * {other}(acc + b)"
    names = ("b",) if up is None else ("b", "c")
    request["operands"] = {name: 0.0 if biases[i] is None else biases[i] for i, name in enumerate(names)}
    request["bias"] = None
    return request


def _trains_fused(step: Step, layer: Linear, following: Any) -> bool:
    """Whether `step` and the module `following` it can share their gradients' kernels. A compiler does its own."""
    return (
        not is_compiling()
        and step.activation in _mlp_gradients.ACTIVATIONS
        and not isinstance(layer, QuantizedLinear)
        and _is_plain_layer(following)
    )


def _is_plain_layer(module: Any) -> bool:
    """Whether `module` is one of our linear layers, with a plain weight, whose call nobody would miss."""
    return _is_stock_layer(type(module)) and not (
        isinstance(module, QuantizedLinear) or _stock.is_watched(module)
    )


def _trained(step: Step, requests: list[Request], following: Linear) -> Tensor | None:
    """What `following` gives for the result of `step`, whose products are `requests`; or `None` if they do not fit."""
    if step.gate_half is not None:
        (merged,) = requests
        weights = merged["b"].chunk(2, dim=0 if merged["is_linear"] else 1)
        biases = [None, None] if merged["bias"] is None else merged["bias"].chunk(2)
        halves = step.gate_half, 1 - step.gate_half
        requests = [{**merged, "b": weights[half], "bias": biases[half]} for half in halves]
    try:
        return _mlp_gradients.two_layers(step.activation, requests, following._warploom_request)
    except ValueError:
        return None


def _can_pair(gate: Request, up: Request) -> bool:
    """Whether one product can take the weights of both."""
    first, second = gate["b"], up["b"]
    if isinstance(first, QuantizedWeight) or isinstance(second, QuantizedWeight):
        if type(first) is not type(second):
            return False
        return first.description == second.description or _are_alike(
            first.description, int(first.data.numel()), second.description, int(second.data.numel())
        )
    return (
        gate["is_linear"] == up["is_linear"] and first.dtype == second.dtype and first.shape == second.shape
    )


@torch.compiler.assume_constant_result
def _are_alike(*weights: Any) -> bool:
    """Whether one product can take two quantised weights, each given as its description and its size in bytes."""
    return _is_gated_pair(*weights)


@functools.cache
def _is_gated_pair(gate: str, gate_bytes: int, up: str, up_bytes: int) -> bool:
    def array(dtype: str, *shape: int) -> SimpleNamespace:
        return SimpleNamespace(dtype=dtype, shape=shape)

    x = array("float32", _native.describe(gate, gate_bytes)[1][-1])
    first, second = (
        QuantizedWeight(gate, array("uint8", gate_bytes)),
        QuantizedWeight(up, array("uint8", up_bytes)),
    )
    try:
        _native.signature({"a": x, "b": first, "up": second, "activation": "swiglu"})
    except (ValueError, NotImplementedError):
        return False
    return True


@_stock.until_patched
def _has_traced_forward(kind: type[Mlp]) -> _stock.Attributes | None:
    base = kind._warploom_base
    return traced_functions(base) if fingerprint(base) == kind._warploom_fingerprint else None


def can_fuse(module: nn.Module, step: Step) -> bool:
    """Whether the children of `module` in `step`, which has an activation, can be left uncalled."""
    children: Any = module._modules
    activator, layer = children[step.activator], children[step.child]
    up = layer if step.up is None else children[step.up]
    return (
        _are_stock(type(activator), type(layer), type(up))
        and activation_of(activator) == step.activation
        and not (_stock.is_watched(activator) or _stock.is_watched(layer) or _stock.is_watched(up))
    )


_is_stock_layer = _stock.until_patched(stock_layer)


@_stock.until_patched
def _are_stock(activation: type, *layers: type) -> _stock.Attributes | None:
    """Whether modules of these classes, an activation's and linear layers', do no more than a fused product."""
    of_activation = _stock.stock_call(activation), _stock.stock_forward(activation)
    return _stock.all_of([*map(stock_layer, layers), *of_activation])
