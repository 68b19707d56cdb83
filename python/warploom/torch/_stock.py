"""Tells whether a module would still compute what its library wrote, and whether anyone is watching it do so."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

#: The functions that the `forward` of each class calls, by the class's name.
_CALLS: dict[str, list[tuple[Any, str]]] = {
    "Linear": [(F, "linear")],
    "Conv1D": [(torch, "addmm")],
    "ReLU": [(F, "relu")],
    "GELU": [(F, "gelu")],
    "SiLU": [(F, "silu")],
    "SiLUActivation": [(F, "silu")],
    "Sigmoid": [(torch, "sigmoid")],
    "Tanh": [(torch, "tanh")],
    "NewGELUActivation": [(torch, "tanh")],
}
#: What each owner's attribute was when it was last found to be the library's own.
_verified: dict[tuple[Any, str], Any] = {}


@torch.compiler.assume_constant_result
def is_unpatched(kind: type) -> bool:
    """Whether the `forward` of `kind`, a linear layer or an activation, and all that it calls are stock."""
    for owner, name in _CALLS.get(kind.__name__, ()):
        if not is_own(owner, name):
            return False
    return is_own(kind, "forward")


@torch.compiler.assume_constant_result
def is_called_plainly(kind: Any) -> bool:
    """Whether calling a module of class `kind` does nothing but run its hooks and its `forward`."""
    return (
        kind.__call__ is nn.Module._wrapped_call_impl
        and kind._call_impl is nn.Module._call_impl
        and is_own(nn.Module, "_wrapped_call_impl")
        and is_own(nn.Module, "_call_impl")
    )


def is_own(owner: Any, name: str) -> bool:
    """Whether the function `name` of `owner`, a class or a Python module, is the one that was defined there.

    A patch may be older than Warploom's import, so no copy from that time would do. `functools.wraps` copies a
    function's names, but not its globals.
    """
    function = getattr(owner, name)
    if function is _verified.get((owner, name)):
        return True
    if type(function) is FunctionType:
        is_class = isinstance(owner, type)
        home = (owner.__module__, f"{owner.__qualname__}.{name}") if is_class else (owner.__name__, name)
        if (function.__globals__.get("__name__"), function.__qualname__) != home:
            return False
    elif type(function) is not BuiltinFunctionType or function.__name__ != name:
        return False
    _verified[owner, name] = function
    return True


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
    every = nn.modules.module
    return bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def has_node_hook(module: nn.Module) -> bool:
    """Whether `register_backward_hook` watches `module`. Such a hook sees the arguments of its last operator."""
    every = nn.modules.module
    return module._is_full_backward_hook is False or (
        every._global_is_full_backward_hook is False and bool(every._global_backward_hooks)
    )
