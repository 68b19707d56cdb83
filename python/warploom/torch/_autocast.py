"""Narrows operands as autocast does for `torch.matmul`, once for each parameter in each region.

PyTorch's own cache of narrowed parameters cannot be read from Python. This one lives exactly as long.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from warploom._pytorch import PLAIN, is_transformed


class _Casts(dict[int, tuple["weakref.ref[Tensor]", tuple[Any, ...], Tensor]]):
    """By a parameter's `id`: the parameter, its state when it was narrowed, and the result."""


_thread = threading.local()


def narrowed(operand: Tensor) -> Tensor:
    """`operand` in autocast's type, if autocast is on for its device."""
    if not _is_any_autocast_enabled():
        return operand
    device = operand.device.type
    is_eligible = operand.dtype in (torch.float32, torch.float16, torch.bfloat16) and device != "meta"
    if not is_eligible or not torch.is_autocast_enabled(device):
        return operand
    dtype = torch.get_autocast_dtype(device)
    if torch.compiler.is_compiling() or not _is_cached(operand):
        return operand.to(dtype)
    casts = _casts_of_region()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    state = dtype, operand._version, operand.data_ptr(), modes
    entry = casts.get(id(operand))
    if entry is None or entry[0]() is not operand or entry[1] != state:
        entry = casts[id(operand)] = weakref.ref(operand), state, operand.to(dtype)
    return entry[2]


def with_narrowed_operands(request: Any) -> Any:
    """`request` with its `a`, `b` and `up` narrowed, as far as they are ordinary tensors."""
    return request | {
        name: narrowed(request[name]) for name in ("a", "b", "up") if type(request.get(name)) in PLAIN
    }


def _is_cached(operand: Tensor) -> bool:
    """Whether PyTorch would keep its narrowed copy of `operand`."""
    return (
        operand.requires_grad
        and operand.is_leaf
        and operand.dtype is torch.float32
        and type(operand) in PLAIN
        and torch.is_autocast_cache_enabled()
        and not operand.is_inference()
        and not is_transformed()
        and not torch._C._is_tracing()
    )


def _casts_of_region() -> _Casts:
    """The casts since PyTorch last cleared its cache, which it does at the end of the outermost region."""
    casts: _Casts | None = _thread.casts() if hasattr(_thread, "casts") else None
    if casts is None:
        casts = _Casts()
        _thread.casts = weakref.ref(casts)
        # PyTorch's cache keeps the narrowed copy of an empty parameter, whose graph keeps that parameter, which
        # keeps the casts. No mode or hook of the user's sees this product, and it saves nothing.
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", torch.bfloat16),
        ):
            empty = torch.empty(0, 0, dtype=torch.float32, device="cpu")
            keeper = empty.clone().requires_grad_()
            vars(keeper)["casts"] = casts
            torch.addmm(keeper, empty, empty)
    return casts
