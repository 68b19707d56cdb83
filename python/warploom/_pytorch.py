"""Calls on PyTorch tensors.

PyTorch's dispatcher costs more host time than a small product takes. So a call goes straight to the library
unless autograd, autocast, a compiler or a tensor subclass has to see it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from warploom import _native
from warploom._frameworks import Framework, Sizes
from warploom._request import INPUTS, Request

_PLAIN = {Tensor, torch.nn.Parameter}


class PyTorch(Framework):
    exchanged = Tensor

    def product(self, request: Request) -> Any:
        if watcher := _watcher(request):
            import warploom.torch._operators as operators

            return operators.eager_product(request) if watcher == "autograd" else operators.product(request)
        result = _native.product(self, request)
        if request.out is not None:
            torch.autograd.graph.increment_version([x for x in request.outputs() if isinstance(x, Tensor)])
        return result

    def quantize_activations(self, x: Tensor, dtype: Any, spans: int) -> tuple[Tensor, Tensor]:
        import warploom.torch._operators as operators

        return operators.quantize_activations(x, dtype, spans)

    def empty(self, like: Tensor, shape: Sizes, strides: Sizes, dtype: str) -> Tensor:
        # These are what compiled code allocates with. They skip the dispatcher, and so take half the time.
        if like.is_cpu:
            return _empty_strided_cpu(shape, strides, getattr(torch, dtype))
        if like.get_device() == torch._C._cuda_getDevice():
            return _empty_strided_cuda(shape, strides, getattr(torch, dtype))
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def stream(self, like: Tensor) -> int:
        return int(torch.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0


FRAMEWORK = PyTorch()


def exportable(tensor: Tensor, name: str) -> Tensor:
    """What DLPack can take of a tensor in a call that PyTorch may not have seen."""
    if tensor.is_neg():
        raise TypeError(f"{name} is a negated view, which DLPack cannot describe; use its .resolve_neg()")
    if name == "out":
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError("out requires a gradient, so the first argument must be a tensor too")
        torch.autograd.graph.increment_version(tensor)
    return tensor.detach()


def _watcher(request: Request) -> Literal["dispatcher", "autograd"] | None:
    """The part of PyTorch that must see this call."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return "dispatcher"
    arguments: Any = request[INPUTS]
    if request.out is not None:
        arguments += request.outputs()
    if request.operands is not None and isinstance(request.operands, Mapping):
        arguments += (*request.operands.values(),)
    may_record, is_recorded = torch.is_grad_enabled(), False
    for argument in arguments:
        if argument is None:
            continue
        if type(argument) in _PLAIN and not argument.is_neg() and not argument.is_meta:
            is_recorded |= may_record and argument.requires_grad
        elif isinstance(argument, Tensor):
            return "dispatcher"
    return "autograd" if is_recorded or _is_any_autocast_enabled() else None
