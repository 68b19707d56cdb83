"""Tells whether a module would still compute what its library wrote, and whether anyone is watching it do so."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as _every

#: Functions, each as the class or the Python module that holds it and its name there.
Attributes = list[tuple[Any, str]]

#: The functions that the `forward` of each class calls, by the class's name.
_CALLS: dict[str, Attributes] = {
    "Linear": [(F, "linear")],
    "Conv1D": [(torch, "addmm")],
    "MultiheadAttention": [(F, "multi_head_attention_forward"), (F, "linear")],
    "ReLU": [(F, "relu")],
    "GELU": [(F, "gelu")],
    "SiLU": [(F, "silu")],
    "SiLUActivation": [(F, "silu")],
    "Sigmoid": [(torch, "sigmoid")],
    "Tanh": [(torch, "tanh")],
    "NewGELUActivation": [(torch, "tanh")],
}


def until_patched(check: Callable[..., Attributes | None]) -> Callable[..., bool]:
    """Makes a predicate of `check`, which gives the attributes that its yes rests on, or `None` for no.

    Every call of a module asks, so a yes is remembered for as long as those attributes stay what they were.
    """
    remembered: dict[tuple[Any, ...], list[tuple[Any, str, Any]]] = {}

    @torch.compiler.assume_constant_result
    def holds(*arguments: Any) -> bool:
        if known := remembered.get(arguments):
            for owner, name, value in known:
                if getattr(owner, name) is not value:
                    break
            else:
                return True
        attributes = check(*arguments)
        if attributes is not None:
            remembered[arguments] = [(*each, getattr(*each)) for each in dict.fromkeys(attributes)]
        return attributes is not None

    return holds


def all_of(checks: list[Attributes | None]) -> Attributes | None:
    """The attributes on which all of `checks` rest, or `None` if one says no."""
    return [each for found in checks for each in found or ()] if all(checks) else None


def stock_forward(kind: type) -> Attributes | None:
    """The `forward` of `kind`, a layer or an activation, and all that it calls, if they are stock."""
    attributes = [(kind, "forward"), *_CALLS.get(kind.__name__, ())]
    return attributes if all(is_own(*each) for each in attributes) else None


is_unpatched = until_patched(stock_forward)


def stock_call(kind: Any) -> Attributes | None:
    """What runs when a module of class `kind` is called, if it runs nothing but its hooks and its `forward`."""
    is_stock = (
        kind.__call__ is nn.Module._wrapped_call_impl
        and kind._call_impl is nn.Module._call_impl
        and is_own(nn.Module, "_wrapped_call_impl")
        and is_own(nn.Module, "_call_impl")
    )
    return [(kind, "__call__"), (kind, "_call_impl")] if is_stock else None


def is_own(owner: Any, name: str) -> bool:
    """Whether the function `name` of `owner`, a class or a Python module, is the one that was defined there.

    A patch may be older than Warploom's import, so no copy from that time would do. `functools.wraps` copies a
    function's names, but not its globals.
    """
    function = getattr(owner, name)
    if type(function) is not FunctionType:
        return type(function) is BuiltinFunctionType and function.__name__ == name
    is_class = isinstance(owner, type)
    home = (owner.__module__, f"{owner.__qualname__}.{name}") if is_class else (owner.__name__, name)
    return (function.__globals__.get("__name__"), function.__qualname__) == home


def is_watched(module: nn.Module) -> bool:
    """Whether anything of `module`'s own but its class's `forward` runs when it is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    """Whether a hook runs for every module that is called."""
    return bool(
        _every._global_forward_hooks
        or _every._global_forward_pre_hooks
        or _every._global_backward_hooks
        or _every._global_backward_pre_hooks
    )


def has_node_hook(module: nn.Module) -> bool:
    """Whether `register_backward_hook` watches `module`. Such a hook sees the arguments of its last operator."""
    return module._is_full_backward_hook is False or (
        _every._global_is_full_backward_hook is False and bool(_every._global_backward_hooks)
    )
