"""Calls on PyTorch tensors.

PyTorch's dispatcher costs more host time than a small product takes. So a call goes straight to the library
unless autograd, autocast, a compiler or a tensor subclass has to see it, and to an operator if one does.
"""

from collections.abc import Mapping
from typing import Any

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
    if _needs_dispatcher(a, b, bias, add, out, *(operands.values() if operands else ())):
        import warploom.torch._operators as operators

        return operators.product(a, b, is_linear, bias, add, operands, out, out_dtype, options)
    result = _native.product(FRAMEWORK, a, b, is_linear, bias, add, operands, out, out_dtype, options)
    if isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)
    return result


def _needs_dispatcher(*arguments: Any) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return True
    records_gradients = torch.is_grad_enabled()
    for argument in arguments:
        if type(argument) in _PLAIN:
            if (records_gradients and argument.requires_grad) or argument.is_neg() or argument.is_meta:
                return True
        elif argument is not None and isinstance(argument, torch.Tensor):
            return True
    return False
