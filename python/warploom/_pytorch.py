"""Calls on PyTorch tensors.

PyTorch's dispatcher costs more host time than a small product takes. So a call goes straight to the library
unless autograd, autocast, a compiler or a tensor subclass has to see it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from warploom import _native
from warploom._frameworks import Framework

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class PyTorch(Framework):
    def empty(self, like: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def stream(self, like: torch.Tensor) -> int:
        return int(torch.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0


FRAMEWORK = PyTorch()


def product(
    a: Any,
    b: Any,
    is_linear: bool,
    bias: Any,
    add: Any,
    operands: Mapping[str, Any] | None,
    out: Any,
    out_dtype: str | None,
    options: "_native.Options",
) -> Any:
    outputs = out if isinstance(out, tuple) else (out,)
    watcher = _watcher(a, b, bias, add, *outputs, *(operands.values() if operands else ()))
    if watcher is not None:
        import warploom.torch._operators as operators

        is_eager = watcher == "autograd"
        return operators.product(a, b, is_linear, bias, add, operands, out, out_dtype, options, is_eager)
    result = _native.product(FRAMEWORK, a, b, is_linear, bias, add, operands, out, out_dtype, options)
    if out is not None:
        torch.autograd.graph.increment_version([x for x in outputs if isinstance(x, torch.Tensor)])
    return result


def _watcher(*arguments: Any) -> Literal["dispatcher", "autograd"] | None:
    """The part of PyTorch that must see a call with these arguments."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return "dispatcher"
    requires_grad = False
    for argument in arguments:
        if argument is None:
            continue
        if type(argument) in _PLAIN and not argument.is_neg() and not argument.is_meta:
            requires_grad |= argument.requires_grad
        elif isinstance(argument, torch.Tensor):
            return "dispatcher"
    is_recorded = requires_grad and torch.is_grad_enabled()
    return "autograd" if is_recorded or torch._C._is_any_autocast_enabled() else None
