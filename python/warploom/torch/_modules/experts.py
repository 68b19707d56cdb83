"""The experts of a mixture, as two grouped products. The host never learns where a token went.

transformers marks a class of experts with `use_experts_implementation`. That is its promise that any implementation
may stand in for the class's `forward`, given the stacked weights, four flags and `_apply_gate`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _repeated, _stock
from warploom.torch._modules.base import (
    ORDINARY,
    Multiplier,
    is_activation,
    is_recorded,
    is_served,
    needs_stock_operators,
)
from warploom.torch._modules.linear import SHORTEST_RECORDED
from warploom.torch._modules.mlp import with_activation
from warploom.torch._modules.weights import QuantizedWeights, expect_plain_entries, weight_property
from warploom.torch._patterns import activation_of
from warploom.torch._routing import Routes, route

_INTERFACE = "transformers.integrations.moe"
#: The implementations that compute the plain function. Any other was chosen for what it does besides.
_PLAIN = (None, "eager", "grouped_mm", "batched_mm")
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"
_GPT_OSS_GATE = """
    g = min(gate(acc + bias), limit)
    g * sigmoid(alpha * g) * (clamp(up(acc + bias), -limit, limit) + 1)
"""


def _home(function: Any) -> tuple[Any, Any]:
    """The Python module that defined `function`, which `functools.wraps` does not hide, and its name."""
    return getattr(function, "__globals__", {}).get("__name__"), getattr(function, "__qualname__", None)


@_stock.until_patched
def has_experts_interface(kind: Any) -> _stock.Attributes | None:
    """Whether the `forward` of the class `kind` is the one that transformers gives to experts."""
    return [(kind, "forward")] if _home(kind.forward)[0] == _INTERFACE else None


@_stock.until_patched
def _has_gate(kind: Any, *home: str) -> _stock.Attributes | None:
    return [(kind, "_apply_gate")] if _home(kind._apply_gate) == home else None


@_stock.until_patched
def _is_stock_activation(kind: type) -> _stock.Attributes | None:
    call, forward = _stock.stock_call(kind), _stock.stock_forward(kind)
    return call and forward and call + forward


class Experts(Multiplier):
    _warploom_parameters = 3

    def _warploom_forward(self: Any, x: Any, choices: Any, shares: Any) -> Tensor | None:
        """`x` is [tokens, K]. Each token goes to the experts in its row of `choices`, weighted by `shares`."""
        if not self._warploom_takes(x, choices, shares):
            return None
        first = self._warploom_request("gate_up_proj" if self.has_gate else "up_proj", x)
        second = self._warploom_request("down_proj", x)
        if first is None or second is None or self._warploom_trains_better_stock(first, second, shares):
            return None

        # An expert that is not here, as under expert parallelism, gets no group.
        routes = route(choices, shares, self.num_experts)
        first["offs"] = second["offs"] = routes.offs
        first["rows"] = routes.rows

        if is_recorded(x, shares, first["bias"], second["bias"]):
            second["a"], slots = self._warploom_activate(_repeated.product(first)), routes.slots.long()
            weighted = _repeated.product(second) * shares.flatten().index_select(0, slots)[:, None]
            parts = torch.empty_like(weighted).index_copy(0, slots, weighted)
        else:
            fused = self._warploom_with_activation(first)
            second["a"] = (
                _repeated.product(fused) if fused else self._warploom_activate(_repeated.product(first))
            )
            parts = _repeated.product(_scattered(second, routes, x.shape[1]))
        # Unlike atomic additions, this gives the same bits every time.
        return parts.unflatten(0, choices.shape).sum(1).to(x.dtype)

    def _warploom_trains_better_stock(self: Any, first: Request, second: Request, shares: Tensor) -> bool:
        """Whether a gradient is recorded for the products `first` and `second`, and the stock experts need less for it.

        They take less memory for the weights' own gradients, and their grouped products less of the host's time.
        """
        x, weight = first["a"], first["b"]
        if is_recorded(weight, second["b"]):
            return True
        is_grouped = self.config._experts_implementation == "grouped_mm" and isinstance(weight, Tensor)
        if not is_grouped or self._warploom_batch_invariant or not is_recorded(x, shares):
            return False
        # Sorting and gathering cost the host about as much again as a layer does.
        shortest = 2 * SHORTEST_RECORDED[x.device.type]
        return is_compiling() or shares.numel() * weight.shape[1:].numel() < shortest

    def _warploom_takes(self: Any, x: Any, choices: Any, shares: Any) -> bool:
        return (
            not needs_stock_operators()
            and is_activation(x)
            and is_served(shares, ORDINARY)
            and type(choices) in ORDINARY
            and choices.dtype in (torch.int32, torch.int64)
            and x.ndim == choices.ndim == 2
            and shares.shape == choices.shape
            and x.shape[0] == choices.shape[0] > 0
            and has_experts_interface(type(self)._warploom_base)
            and self.config._experts_implementation in _PLAIN
            and not _stock.has_node_hook(self)
            and "parametrizations" not in self._modules
        )

    def _warploom_request(self: Any, name: str, x: Tensor) -> Request | None:
        """The product of `x` and the stacked weight `name` without its groups, if Warploom can compute that."""
        weight, bias = (
            self._warploom_weight(name, x),
            getattr(self, f"{name}_bias") if self.has_bias else None,
        )
        if weight is None or not (bias is None or is_served(bias, ORDINARY)):
            return None
        bias = None if bias is None else bias[:, None]
        return self._warploom_request_of(x, weight, bias, not self.is_transposed)

    def _warploom_weight(self, name: str, x: Tensor) -> Tensor | QuantizedWeight | None:
        weight = getattr(self, name)
        is_narrowed = _is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)
        # Autocast would narrow every expert for each call, however few are chosen.
        dtype = torch.get_autocast_dtype(x.device.type) if is_narrowed else x.dtype
        return weight if is_served(weight, ORDINARY) and weight.dtype == dtype and weight.ndim == 3 else None

    def _warploom_activate(self: Any, z: Tensor) -> Tensor:
        return self._apply_gate(z) if self.has_gate else self.act_fn(z)

    def _warploom_with_activation(self: Any, request: Request) -> Request | None:
        """`request` with `_warploom_activate` in its epilogue, if that is a function that is known here."""
        kind = type(self)
        if "_apply_gate" in self.__dict__:
            return None
        if self.has_gate and _has_gate(kind, *_GPT_OSS):
            operands = {"bias": request["bias"], "limit": float(self.limit), "alpha": float(self.alpha)}
            return {
                **request,
                "bias": None,
                "epilogue": _GPT_OSS_GATE,
                "operands": operands,
                "interleaved": True,
            }
        activator = self._modules.get("act_fn")
        activation = None if activator is None else activation_of(activator)
        if (
            activation is None
            or (self.has_gate and not _has_gate(kind, _INTERFACE, "_default_apply_gate"))
            or not _is_stock_activation(type(activator))
            or _stock.is_watched(activator)
            or _stock.has_global_hooks()
        ):
            return None
        return with_activation(activation, 0 if self.has_gate else None, request)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        expect_plain_entries(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)

    @staticmethod
    def weights_of(module: nn.Module) -> list[str]:
        """The names of the stacked weights of `module`, whose class `has_experts_interface`."""
        return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def _scattered(request: Request, routes: Routes, width: int) -> Request:
    """`request` with each row, of `width` columns, weighted by its share of `routes` and sent to its slot."""
    operands = {"share": routes.shares[:, None], "slot": routes.slots[:, None], "width": width}
    if request["bias"] is not None:
        operands["bias"] = request["bias"]
    total = "acc" if request["bias"] is None else "(acc + bias)"
    epilogue = f"scatter({total} * share, slot * width + column)"
    return {**request, "bias": None, "epilogue": epilogue, "operands": operands}


class QuantizedExperts(QuantizedWeights, Experts):
    gate_up_proj = weight_property("gate_up_proj")
    up_proj = weight_property("up_proj")
    down_proj = weight_property("down_proj")

    def _warploom_is_transposed(self) -> bool:
        return bool(self.is_transposed)

    def _warploom_weight(self, name: str, x: Tensor) -> Tensor | QuantizedWeight | None:
        if name + "_data" not in self._buffers:
            return super()._warploom_weight(name, x)
        return None if x.dtype == torch.float64 else self._warploom_quantized(name)
