"""Single products through ggml, the library that does llama.cpp's arithmetic."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape


class _Parameters(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("holds_no_data", c_bool))


#: The result and the parameters of each function, less the prefix of its name.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _Parameters),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class Ggml:
    """The CPU back end in `folder`, on `threads` threads."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._buffers: list[int] = []
        self.log_set(_SILENCE, None)
        self._backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self._backend, threads)

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *parameters = _SIGNATURES[name]
        function.argtypes = parameters
        setattr(self, name, function)
        return function

    def quantize(self, weight: np.ndarray, kind: GGMLQuantizationType) -> np.ndarray:
        """The blocks of an f32 `weight`, as a row of bytes for each of its rows."""
        blocks = np.empty(quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
        self.quantize_chunk(kind, weight.ctypes.data, blocks.ctypes.data, 0, *weight.shape, None)
        return blocks

    def product(
        self, x: np.ndarray, blocks: np.ndarray, kind: GGMLQuantizationType
    ) -> tuple[Callable[[], Any], np.ndarray]:
        """What multiplies `x`, of f32, by a copy of the weight in `blocks`, and the result."""
        (m, k), n = x.shape, len(blocks)
        device = self.backend_get_device(self._backend)
        # As llama.cpp does, this takes the first kind of buffer that serves. The first ones repack the weight.
        for buffer_type in self._buffer_types(device):
            weights, work = (self.init(_Parameters(1 << 17, None, True)) for _ in range(2))
            weight, rows = self.new_tensor_2d(weights, kind, k, n), self.new_tensor_2d(work, 0, k, m)
            result = self.mul_mat(work, weight, rows)
            self._buffers.append(self.backend_alloc_ctx_tensors_from_buft(weights, buffer_type))
            if self.backend_dev_supports_op(device, result):
                break
        self._buffers.append(self.backend_alloc_ctx_tensors_from_buft(work, self.backend_cpu_buffer_type()))
        self.backend_tensor_set(weight, blocks.ctypes.data, 0, blocks.nbytes)
        self.backend_tensor_set(rows, x.ctypes.data, 0, x.nbytes)
        graph, y = self.new_graph(work), np.empty((m, n), np.float32)
        self.build_forward_expand(graph, result)
        self.backend_graph_compute(self._backend, graph)
        self.backend_tensor_get(result, y.ctypes.data, 0, y.nbytes)
        return lambda: self.backend_graph_compute(self._backend, graph), y

    def release(self) -> None:
        """Frees the data of all the products so far."""
        while self._buffers:
            self.backend_buffer_free(self._buffers.pop())

    def _buffer_types(self, device: int) -> Iterator[int]:
        address = self.backend_reg_get_proc_address(
            self.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        yield from takewhile(bool, ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(device))
        yield self.backend_cpu_buffer_type()
