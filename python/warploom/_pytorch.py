"""Calls on PyTorch tensors.

PyTorch's dispatcher costs more host time than a small product takes. So a call goes straight to the library
unless autograd, autocast, a compiler, a mode, the profiler or a tensor subclass has to see it.
"""

from collections.abc import Mapping
from typing import Any, Literal

from warploom import _torch_version  # noqa: F401

# isort: split
import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from warploom import _frameworks, _native
from warploom._frameworks import Framework, Sizes
from warploom._request import Request, outputs

PLAIN = {Tensor, torch.nn.Parameter}
# The older versions of PyTorch cannot export these, so they travel as bytes.
_CARRIED = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}


class HostMemoryError(MemoryError, RuntimeError):
    """The host's memory ran out. PyTorch's users catch that as a `RuntimeError`."""


class PyTorch(Framework):
    exchanged = Tensor

    def product(self, request: Request) -> Any:
        if watcher := _watcher(request):
            import warploom.torch._joint as joint
            import warploom.torch._operators as operators

            if "terms" in request or (joint.scatters_into_out(request) and "offs" not in request):
                return joint.compute([request])[0]
            return operators.eager_product(request) if watcher == "autograd" else operators.product(request)
        result = _native.product(self, request)
        if "out" in request:
            _mark_written(request)
        return result

    def siblings(self, requests: list[Request]) -> tuple[Any, ...]:
        if any(_watcher(request) for request in requests):
            import warploom.torch._joint as joint

            return joint.compute(requests)
        results = _native.siblings(self, requests)
        for request in requests:
            _mark_written(request)
        return results

    def quantize_activations(self, x: Tensor, dtype: Any, spans: int) -> tuple[Tensor, Tensor]:
        import warploom.torch._operators as operators

        return operators.quantize_activations(x, dtype, spans)

    def empty(self, like: Tensor, shape: Sizes, strides: Sizes, dtype: str) -> Tensor:
        # These are what compiled code allocates with. They skip the dispatcher, and so take half the time.
        if like.is_cpu:
            try:
                return _empty_strided_cpu(shape, strides, getattr(torch, dtype))
            except RuntimeError as failure:
                raise HostMemoryError(str(failure)) from None
        if like.get_device() == torch._C._cuda_getDevice():
            return _empty_strided_cuda(shape, strides, getattr(torch, dtype))
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def stream(self, like: Tensor) -> int:
        return torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0

    def is_capturing(self, like: Tensor) -> bool:
        with torch.cuda.device(like.device):
            return torch.cuda.is_current_stream_capturing()

    def export(self, array: Tensor, name: str, stream: int) -> tuple[Any, str | None]:
        # This serves calls that PyTorch has not seen, and versions that lack DLPack's C interface.
        if array.is_neg():
            raise TypeError(f"{name} is a negated view, which DLPack cannot describe; use its .resolve_neg()")
        if name == "out":
            if array.requires_grad and torch.is_grad_enabled():
                raise ValueError("out requires a gradient, so the first argument must be a tensor too")
            torch.autograd.graph.increment_version(array)
        try:
            if dtype := _CARRIED.get(array.dtype):
                array = array.view(torch.uint8)
            if array.is_cuda and self.stream(array) != stream:
                return _frameworks.capsule(array.detach(), name, stream), dtype
            return torch._C._to_dlpack(array), dtype
        except (BufferError, RuntimeError) as refusal:
            cause = str(refusal).partition("\n")[0]
            raise TypeError(f"{name} is no strided array in memory: {cause}") from None


FRAMEWORK = PyTorch()
# PyTorch's threads spin after each operator, so threads of our own would have to fight them for the cores.
_native.use_openmp_of(torch._C.__file__)


def as_tensor(array: Any, name: str) -> Tensor:
    """`array`, the argument called `name`, as a tensor that PyTorch may keep and use on its current stream."""
    if isinstance(array, Tensor):
        return array
    _frameworks.refuse_mask(array, name)
    # PyTorch has no negative strides. `as_tensor` refuses them, but `from_dlpack` ends the process.
    if hasattr(array, "__array_interface__"):
        return torch.as_tensor(array)
    if hasattr(array, "__cuda_array_interface__") and min(getattr(array, "strides", ()), default=0) < 0:
        raise ValueError(f"{name} has a negative stride, which a tensor cannot have")
    if not hasattr(array, "__dlpack__"):
        raise _frameworks.no_array(array, name)
    tensor = torch.utils.dlpack.from_dlpack(array)
    if tensor.is_cuda and FRAMEWORK.must_wait_for(tensor, array):
        # Autograd may keep it for kernels that nothing here can wait for.
        tensor = tensor.clone()
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than PyTorch's own for a default device or for tracing."""
    if not _len_torch_function_stack():
        return False
    for mode in torch.overrides._get_current_function_mode_stack():
        if not type(mode).__module__.startswith("torch."):
            return True
    return False


def _mark_written(request: Request) -> None:
    torch.autograd.graph.increment_version([x for x in outputs(request) if isinstance(x, Tensor)])


def _watcher(request: Request) -> Literal["dispatcher", "autograd"] | None:
    """The part of PyTorch that must see this call."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or profiler._is_profiler_enabled
        or is_transformed()
        or has_function_mode()
    ):
        return "dispatcher"
    arguments: Any = request.values()
    if "out" in request:
        arguments = (*arguments, *outputs(request))
    if "operands" in request and isinstance(request["operands"], Mapping):
        arguments = (*arguments, *request["operands"].values())
    if "terms" in request:
        arguments = (*arguments, *[factor for term in request["terms"] or [] for factor in term])
    may_record, is_recorded = torch.is_grad_enabled(), False
    for argument in arguments:
        if argument is None or argument is True or argument is False:
            continue
        if type(argument) in PLAIN and not argument.is_neg() and not argument.is_meta:
            is_recorded |= may_record and argument.requires_grad
        elif isinstance(argument, Tensor):
            return "dispatcher"
    return "autograd" if is_recorded or _is_any_autocast_enabled() else None
