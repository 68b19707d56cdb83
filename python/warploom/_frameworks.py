"""What differs between array libraries: exporting, allocating, and naming the current stream.

No library is imported until one of its arrays is seen. Types go by NumPy's names, which all four share.
"""

import sys
from typing import Any

from warploom import _native
from warploom._request import Request

Sizes = tuple[int, ...]

# NumPy gets these from `ml_dtypes` and cannot export them, so they travel as integers of the same size.
_CARRIERS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_HOST_DEVICES = (1, 3, 11)  # DLPack's codes for ordinary host memory, and for CUDA's and ROCm's pinned kinds.
_CUDA_DEVICES = (2, 13)
_LEGACY_STREAM = 1
_VERSION = (1, 1)  # The first that has codes for fp8.


class Framework:
    """An array library."""

    #: Whether the library orders its later work after ours on `stream`. If not, a call waits for its result.
    follows_stream = True
    #: The class of arrays that may skip `export` for DLPack's C interface, since `product` has checked them.
    exchanged: type | None = None

    def product(self, request: Request) -> Any:
        """Computes a product whose first argument is of this library."""
        return _native.product(self, request)

    def quantize_activations(self, x: Any, dtype: Any, spans: int) -> tuple[Any, Any]:
        """The codes, and the scales as [spans, M]."""
        return _native.quantize_activations(self, x, dtype, spans)

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        """A new contiguous array on `like`'s device. `strides` are those that it will have, in elements."""
        raise NotImplementedError

    def zeros(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        """The same, filled with zeros."""
        array = self.empty(like, shape, strides, dtype)
        array[...] = 0
        return array

    def stream(self, like: Any) -> int:
        """The handle of the stream on which the library would work on `like`."""
        return 0


class NumPy(Framework):
    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        return sys.modules["numpy"].empty(shape, _known(dtype))


class CuPy(Framework):
    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, _known(dtype))

    def stream(self, like: Any) -> int:
        with like.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)


class Jax(Framework):
    follows_stream = False

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        # JAX has no uninitialised arrays. Nothing else knows of this one yet, so it can still be written.
        return sys.modules["jax"].numpy.zeros(shape, dtype, device=next(iter(like.devices()))).copy()

    zeros = empty


_BY_PACKAGE = {"numpy": NumPy(), "cupy": CuPy(), "jax": Jax(), "jaxlib": Jax()}


def of(array: Any, name: str) -> Framework:
    """The library that `array`, the argument called `name`, belongs to."""
    if hasattr(array, "__torch_function__"):
        import warploom._pytorch

        return warploom._pytorch.FRAMEWORK
    for kind in type(array).__mro__:
        if framework := _BY_PACKAGE.get(kind.__module__.partition(".")[0]):
            return framework
    raise no_array(array, name)


def no_array(given: Any, name: str) -> TypeError:
    if (jax := sys.modules.get("jax")) and isinstance(given, jax.core.Tracer):
        return TypeError(f"JAX is tracing {name}; call Warploom outside jit, grad and vmap")
    return TypeError(f"{name} must be a NumPy, PyTorch, JAX or CuPy array, not {type(given).__name__}")


def refuse_mask(array: Any, name: str) -> None:
    if hasattr(array, "mask") and hasattr(array, "filled"):
        raise TypeError(f"{name} is a masked array, and its mask would be ignored; use its .filled()")


def export(array: Any, name: str, stream: int) -> tuple[Any, str | None]:
    """A DLPack capsule that is ready for use on `stream`, and the true type if the capsule has another."""
    if _is_numpy_scalar(array) and name != "out":
        array = array[...]
    if not hasattr(array, "__dlpack_device__"):
        raise no_array(array, name)
    refuse_mask(array, name)
    dtype = None
    if hasattr(array, "__torch_function__"):
        import warploom._pytorch

        array = warploom._pytorch.exportable(array, name)
    elif _is_numpy(array) and array.dtype.isbuiltin == 2:
        dtype = array.dtype.name
        if dtype not in _CARRIERS:
            raise TypeError(f"{name} has elements of type {dtype}, which is not supported")
        array = array.view(_CARRIERS[dtype])
    elif hasattr(array, "is_deleted") and name == "out":
        raise ValueError("out is a JAX array, which is read-only")

    try:
        device, _ = array.__dlpack_device__()
        # DLPack forbids 0 on CUDA, where it could mean either of two default streams.
        consumer = (
            None if device in _HOST_DEVICES else stream or (_LEGACY_STREAM if device in _CUDA_DEVICES else 0)
        )
        try:
            return array.__dlpack__(stream=consumer, max_version=_VERSION, copy=False), dtype
        except TypeError:  # The protocol's way to meet a library from before its version 1.
            return array.__dlpack__(stream=consumer), dtype
    except BufferError as refusal:
        raise TypeError(f"{name}, of type {array.dtype}, cannot be used without a copy: {refusal}") from None


def _is_numpy(array: Any) -> bool:
    # The class is asked, since an instance would take microseconds to build the whole description.
    return hasattr(type(array), "__array_interface__")


def _is_numpy_scalar(array: Any) -> bool:
    """Whether it is one of NumPy's numbers, such as a reduction gives, which DLPack does not cover."""
    return _is_numpy(array) and hasattr(array, "dtype") and not hasattr(array, "__len__")


def _known(dtype: str) -> str:
    """The name of a type, once NumPy knows it."""
    if dtype in _CARRIERS:
        __import__("ml_dtypes")
    return dtype
