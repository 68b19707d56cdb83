"""Weights and activations in 2 to 8 bits."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from warploom import _frameworks, _native

_WHOLE_ROW = -1


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight of shape [..., N, K] as codes and scales, which `linear` and `grouped_mm` take as it is.

    `quantize` and `load_quantized` make one. To store it, keep `description` and `data`, and give them back to
    this class.
    """

    #: One line that says how to read `data`. It starts with a version, and another version's is refused.
    description: str
    #: One array of bytes, in a layout of Warploom's own that serves every device.
    data: Any = field(repr=False)
    #: The name of the type that `dequantize` gives, if not the one in `description`.
    _dequantized_type: str | None = field(default=None, repr=False, kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it stands for."""
        return tuple(_native.describe(self.description, self.nbytes)[1])

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return len(self.data)

    def dequantize(self, dtype: Any = None, *, rows: Any = None) -> Any:
        """The weight that products see, of the original's kind, device and type. A loaded one gives float32.

        Args:
            rows: Contiguous int32 or int64 on the weight's device. Only those rows are decoded, as by an embedding,
                and the result has their shape and then K. A row that the weight lacks is zeros.
        """
        if dtype is None:
            dtype = self._dequantized_type or _native.describe(self.description, self.nbytes)[0]
        return _native.dequantize(_frameworks.of(self.data, "data"), self.description, self.data, dtype, rows)

    def to(self, device: Any) -> "QuantizedWeight":
        """The same weight on a device of PyTorch, CuPy or JAX. A name such as `"cuda"` is PyTorch's."""
        description = self.description
        if hasattr(self.data, "__array_interface__"):
            # On the host this is cheap, and it may allow the GPU a faster kernel.
            description = _native.measure(_frameworks.of(self.data, "data"), description, self.data)
        return replace(self, description=description, data=_moved(self.data, device))

    @staticmethod
    def stack(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Joins weights of one format and shape along a new first axis, as the experts of `grouped_mm`."""
        if not isinstance(weights, Sequence) or not all(isinstance(x, QuantizedWeight) for x in weights):
            raise TypeError("weights must be a list of QuantizedWeights, which quantize makes")
        if not weights:
            raise ValueError("there are no weights to stack")
        framework = _frameworks.of(weights[0].data, "data")
        description, data = _native.stack(framework, [(each.description, each.data) for each in weights])
        return replace(weights[0], description=description, data=data)


def take_rows(weights: Sequence[QuantizedWeight], rows: list[int], shape: Sequence[int]) -> QuantizedWeight:
    """A weight of this `shape` from `rows` of `weights`, which are alike and on the host. Rows count on through them."""
    framework, given = (
        _frameworks.of(weights[0].data, "data"),
        [(each.description, each.data) for each in weights],
    )
    description, data = _native.take_rows(framework, given, rows, [*shape])
    return replace(weights[0], description=description, data=data)


def _moved(data: Any, device: Any) -> Any:
    """`data` as an array of the library that `device` belongs to, and on that device."""
    library = type(device).__module__.partition(".")[0]
    if library == "cupy":
        with device:
            return sys.modules["cupy"].asarray(data)
    if library in ("jax", "jaxlib"):
        return sys.modules["jax"].device_put(data, device)
    import warploom._pytorch as pytorch

    if isinstance(device, sys.modules["torch"].dtype):
        raise TypeError(f"{device} is no device; a quantised weight takes activations of any type as it is")
    return pytorch.as_tensor(data, "data").to(device)


def quantize(
    weight: Any, format: str = "int4", group_size: int | None = None, *, zero_points: bool = False
) -> QuantizedWeight:
    """Quantises `weight`, which is [..., N, K], on its own device, under the scales that give the least error.

    Args:
        format: `int4`, `int8`, `mxfp4`, `fp8`, `nvfp4`, or one of GGUF's types, such as `q4_k`.
        group_size: How many neighbours in a row share a scale: a multiple of 32, or -1 for a whole row. By
            default it is 128, and formats other than `int4`, `int8` and `fp8` have their own.
        zero_points: Gives each group of integers a zero point, so that its codes need not be centred on zero.
    """
    if group_size is not None and group_size < _WHOLE_ROW:
        raise ValueError(f"group_size is {group_size}, but must be a multiple of 32, or -1 for a whole row")
    size = sys.maxsize if group_size == _WHOLE_ROW else group_size
    framework = _frameworks.of(weight, "weight")
    if hasattr(weight, "resolve_neg"):
        weight = weight.resolve_neg()
    return QuantizedWeight(*_native.quantize(framework, weight, format, size, zero_points))


def quantize_activations(x: Any, dtype: Any = "e4m3", *, per_row: bool = False) -> tuple[Any, Any]:
    """Rounds `x`, which is [M, K], to fp8 or int8 on its own device, and gives `a` and `scale_a` for `scaled_mm`.

    Args:
        per_row: Gives each row one scale, in place of one for each 128 of its elements.
    """
    framework = _frameworks.of(x, "x")
    if x.ndim != 2:
        raise ValueError(f"x has shape {list(x.shape)}, but must be [M, K]")
    codes, scales = framework.quantize_activations(x, dtype, 1 if per_row else (x.shape[1] + 127) // 128)
    return codes, scales.T


def load_quantized(folder: str | PathLike[str], name: str) -> QuantizedWeight:
    """Reads one layer of a quantised safetensors checkpoint, or one tensor of a GGUF file, into NumPy.

    Args:
        folder: Holds `config.json` and the safetensors files.
        name: The layer's, such as `model.layers.0.mlp.up_proj`.

    Raises:
        ValueError: The checkpoint has no such layer. The message lists those that it has.
        NotImplementedError: Its method or its packing is another one.
        OSError: A file is missing or damaged, or the tensors do not fit the config.
    """
    import numpy

    description, data = _native.load_quantized(folder, name)
    return QuantizedWeight(description, numpy.frombuffer(data, numpy.uint8), _dequantized_type="float32")
