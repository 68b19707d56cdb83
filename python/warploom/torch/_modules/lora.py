"""peft's LoRA layer, whose adapter joins its base layer's product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.compiler import is_compiling

from warploom._pytorch import PLAIN
from warploom.torch import _lora_gradients, _stock
from warploom.torch._autocast import narrowed, with_narrowed_operands
from warploom.torch._modules.base import Accelerated, needs_stock_operators, original
from warploom.torch._modules.linear import stock_layer

#: All that `forward` names in peft 0.17 to 0.22. A release that names anything else may compute something else.
_NAMES = {
    "VARIANT_KWARG_KEYS", "_cast_input_dtype", "_check_forward_args", "_mixed_batch_forward", "active_adapters",
    "base_layer", "disable_adapters", "dtype", "forward", "keys", "lora_A", "lora_B", "lora_dropout", "lora_variant",
    "merged", "pop", "scaling", "to", "unmerge", "weight",
}  # fmt: skip


def is_lora(module: nn.Module) -> bool:
    """Whether `module` is peft's LoRA wrapper of a linear layer, in a release whose `forward` is known."""
    kind = original(module)
    is_peft = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_peft and _known_forward(kind) is not None


def _known_forward(kind: Any) -> _stock.Attributes | None:
    is_known = _stock.is_own(kind, "forward") and {*kind.forward.__code__.co_names} <= _NAMES
    return [(kind, "forward")] if is_known else None


class Lora(Accelerated):
    """Computes `base_layer(x) + lora_B(lora_A(dropout(x))) * scaling` while one plain adapter is active."""

    def _warploom_forward(self: Any, x: Any) -> Tensor | None:
        # A compiler joins the products itself.
        if (
            is_compiling()
            or type(x) is not Tensor
            or needs_stock_operators()
            or (name := _active(self)) is None
        ):
            return None
        children, scaling = self._modules, self.scaling[name]
        base, dropout = children["base_layer"], children["lora_dropout"]._modules[name]
        down, up = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
        if not _may_skip(self, base, down, up) or type(scaling) not in (int, float):
            return None
        request, a, b = base._warploom_request(x), _thin_weight(down, x), _thin_weight(up, x)
        if (
            request is None
            or a is None
            or b is None
            or a.dtype is not b.dtype
            or is_functorch_wrapped_tensor(x)
        ):
            return None
        if a.dtype is not x.dtype and not getattr(self, "cast_input_dtype_enabled", True):
            return None
        # The mask depends on the type in which it is drawn.
        dropped = None if _is_idle(dropout) else narrowed(dropout(x.to(a.dtype)))
        if _is_any_autocast_enabled():
            request, a, b = with_narrowed_operands(request), narrowed(a), narrowed(b)
        try:
            return _lora_gradients.adapted(request, dropped, a, b, scaling)
        except ValueError:
            # Shapes or devices do not fit, for which programs expect the stock error.
            return None


def _active(wrapper: Any) -> str | None:
    """The name of the one adapter that `wrapper` adds to its base layer's result, if that is of no variant."""
    if wrapper.disable_adapters or wrapper.merged:
        return None
    names = [name for name in wrapper.active_adapters if name in wrapper._modules["lora_A"]._modules]
    return names[0] if len(names) == 1 and names[0] not in wrapper.lora_variant else None


def _may_skip(wrapper: Any, base: nn.Module, down: nn.Module, up: nn.Module) -> bool:
    """Whether nobody would miss the `forward` of `wrapper`, or the calls of its layers `base`, `down` and `up`."""
    return _are_stock(wrapper._warploom_base, type(base), type(down), type(up)) and not (
        _stock.is_watched(base)
        or _stock.is_watched(down)
        or _stock.is_watched(up)
        or _stock.has_node_hook(wrapper)
        or _stock.has_global_hooks()
    )


@_stock.until_patched
def _are_stock(wrapper: type, base: type, *thin: Any) -> _stock.Attributes | None:
    """Whether a `wrapper` of a layer of the class `base`, and of an adapter's of the classes `thin`, only multiplies."""
    found = [_known_forward(wrapper), *map(stock_layer, (base, *thin))]
    if all(found):
        found += [_stock.stock_forward(kind._warploom_base) for kind in thin]
    return _stock.all_of(found)


def _thin_weight(layer: Any, x: Tensor) -> Tensor | None:
    """The weight of an adapter's `layer`, if that has no bias, and is of the type of `x` or is f32 beside 16 bits."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", layer)
    if type(weight) not in PLAIN or bias is not None:
        return None
    return (
        weight
        if weight.dtype is x.dtype or (weight.dtype is torch.float32 and x.element_size() == 2)
        else None
    )


def _is_idle(dropout: nn.Module) -> bool:
    """Whether calling `dropout` would do nothing but return its input."""
    kind = type(dropout)
    is_identity = kind is nn.Identity or (kind is nn.Dropout and not dropout.training)
    return is_identity and _stock.is_unpatched(kind) and not _stock.is_watched(dropout)
