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

    def siblings(self, requests: list[Request]) -> tuple[Any, ...]:
        """Computes several products of one first argument, which is of this library, in one launch."""
        return _native.siblings(self, requests)

    def quantize_activations(self, x: Any, dtype: Any, spans: int) -> tuple[Any, Any]:
        """The codes, and the scales as [spans, M]."""
        return _native.quantize_activations(self, x, dtype, spans)

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        """A new contiguous array on `like`'s device. `strides` are those that it will have, in elements."""
        raise NotImplementedError

    def stream(self, like: Any) -> int:
        """The handle of the stream on which the library would work on `like`."""
        return 0

    def is_capturing(self, like: Any) -> bool:
        """Whether the stream of `like`, which is on a GPU, is being captured into a graph."""
        return False

    def must_wait_for(self, first: Any, other: Any) -> bool:
        """Whether a call on the stream of `first` must wait for its kernels, since they use `other`.

        Another library frees, reads and writes its arrays in the order of its own stream, which may not be ours.
        """
        library = _library_of(other)
        if library is not None and library.follows_stream and library.stream(other) == self.stream(first):
            return False
        # A capture runs nothing, and whoever replays a graph keeps its inputs.
        return not self.is_capturing(first)

    def export(self, array: Any, name: str, stream: int) -> tuple[Any, str | None]:
        """A DLPack capsule that is ready for use on `stream`, and the true type if the capsule has another."""
        return capsule(array, name, stream), None


class NumPy(Framework):
    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        return sys.modules["numpy"].empty(shape, _known(dtype))

    def export(self, array: Any, name: str, stream: int) -> tuple[Any, str | None]:
        # DLPack does not cover NumPy's numbers, such as a reduction gives.
        if isinstance(array, sys.modules["numpy"].generic) and name != "out":
            array = array[...]
        if not hasattr(array, "dtype") or array.dtype.isbuiltin != 2:
            return capsule(array, name, stream), None
        dtype = array.dtype.name
        if dtype not in _CARRIERS:
            raise TypeError(f"{name} has elements of type {dtype}, which is not supported")
        return capsule(array.view(_CARRIERS[dtype]), name, stream), dtype


class CuPy(Framework):
    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, _known(dtype))

    def stream(self, like: Any) -> int:
        with like.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def is_capturing(self, like: Any) -> bool:
        with like.device:
            stream = sys.modules["cupy"].cuda.get_current_stream()
            return bool(stream.ptr and stream.is_capturing())


class Jax(Framework):
    follows_stream = False

    def empty(self, like: Any, shape: Sizes, strides: Sizes, dtype: str) -> Any:
        # JAX has no uninitialised arrays. Nothing else knows of this one yet, so it can still be written.
        return sys.modules["jax"].numpy.zeros(shape, dtype, device=next(iter(like.devices()))).copy()

    def export(self, array: Any, name: str, stream: int) -> tuple[Any, str | None]:
        if name == "out":
            raise ValueError("out is a JAX array, which is read-only")
        return capsule(array, name, stream), None


_BY_PACKAGE = {"numpy": NumPy(), "cupy": CuPy(), "jax": Jax(), "jaxlib": Jax()}
#: Any other library that has DLPack. Its arrays can be any argument but the first.
_OTHER = Framework()


def of(array: Any, name: str) -> Framework:
    """The library that `array`, the argument called `name`, belongs to."""
    framework = _library_of(array)
    if framework is None:
        raise no_array(array, name)
    return framework


def _library_of(array: Any) -> Framework | None:
    if hasattr(type(array), "__torch_function__"):
        import warploom._pytorch

        return warploom._pytorch.FRAMEWORK
    for kind in type(array).__mro__:
        if framework := _BY_PACKAGE.get(kind.__module__.partition(".")[0]):
            return framework
    return None


def no_array(given: Any, name: str) -> TypeError:
    if (jax := sys.modules.get("jax")) and isinstance(given, jax.core.Tracer):
        return TypeError(f"JAX is tracing {name}; call Warploom outside jit, grad and vmap")
    return TypeError(f"{name} must be a NumPy, PyTorch, JAX or CuPy array, not {type(given).__name__}")


def refuse_mask(array: Any, name: str) -> None:
    if hasattr(array, "mask") and hasattr(array, "filled"):
        raise TypeError(f"{name} is a masked array, and its mask would be ignored; use its .filled()")


def export(array: Any, name: str, stream: int) -> tuple[Any, str | None]:
    """`Framework.export` of the library that `array` belongs to."""
    return (_library_of(array) or _OTHER).export(array, name, stream)


def capsule(array: Any, name: str, stream: int) -> Any:
    """What `__dlpack__` gives of `array`, the argument called `name`, for use on `stream`."""
    if not hasattr(array, "__dlpack_device__"):
        raise no_array(array, name)
    refuse_mask(array, name)
    try:
        device, _ = array.__dlpack_device__()
        # DLPack forbids 0 on CUDA, where it could mean either of two default streams.
        consumer = (
            None if device in _HOST_DEVICES else stream or (_LEGACY_STREAM if device in _CUDA_DEVICES else 0)
        )
        try:
            return array.__dlpack__(stream=consumer, max_version=_VERSION, copy=False)
        except TypeError:  # The protocol's way to meet a library from before its version 1.
            return array.__dlpack__(stream=consumer)
    except BufferError as refusal:
        raise TypeError(f"{name}, of type {array.dtype}, cannot be used without a copy: {refusal}") from None


def _known(dtype: str) -> str:
    """The name of a type, once NumPy knows it."""
    if dtype in _CARRIERS:
        __import__("ml_dtypes")
    return dtype
