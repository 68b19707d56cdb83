"""Products that a model asks for again and again, and that are therefore parsed only once."""

import functools
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from warploom import _native
from warploom._pytorch import FRAMEWORK, PLAIN
from warploom._quantized import QuantizedWeight
from warploom.torch._autocast import with_narrowed_operands


def is_observed() -> bool:
    """Whether a compiler, a mode, a tracer, a transform or the profiler is at work."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def product(request: Any) -> Any:
    """`FRAMEWORK.product(request)`, for a request that has no `out`."""
    if is_observed():
        return FRAMEWORK.product(request)
    if _is_any_autocast_enabled():
        request = with_narrowed_operands(request)
    may_record, arrays = torch.is_grad_enabled(), []
    # The form is the request with `...` for each tensor, and a quantised weight's description in a tuple.
    form: list[Any] = []
    for entries in (request, request["operands"]) if "operands" in request else (request,):
        for name, value in entries.items():
            kind = type(value)
            if kind in _CONSTANTS:
                form += name, value
                continue
            if kind is dict:
                continue
            if kind is QuantizedWeight:
                form += name, (value.description,)
                value = value.data
            else:
                form += name, ...
            if (
                type(value) not in PLAIN
                or (may_record and value.requires_grad)
                or value.is_neg()
                or value.is_meta
            ):
                return FRAMEWORK.product(request)
            arrays.append(value)
        form += None, None
    return _prepared(*form)(*arrays)


_CONSTANTS = {type(None), bool, str, int, float, torch.dtype}


@functools.lru_cache(maxsize=4096, typed=True)
def _prepared(*form: Any) -> _native.Prepared:
    """The product of a `form`: each name and value of a request, a pair of `None`, and the same of any operands.

    It takes an argument for each value that is `...`, or that is a quantised weight's description in a tuple.
    """
    parts: list[dict[str, Any]] = [{}]
    count = 0
    for name, value in zip(form[::2], form[1::2], strict=True):
        if name is None:
            parts.append({})
            continue
        if value is ... or isinstance(value, tuple):
            argument, count = _native.Argument(count), count + 1
            value = argument if value is ... else QuantizedWeight(value[0], argument)
        parts[-1][name] = value
    request: Any = parts[0] | ({"operands": parts[1]} if len(parts) > 1 and parts[1] else {})
    return _native.Prepared(FRAMEWORK, request)
