"""A quantised layer's `weight`: a read-only tensor that is decoded only when its values are read."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from warploom._quantized import QuantizedWeight

_aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A view of the [N, K] weight that a `QuantizedWeight` stands for.

    Its own views are of this class too, so a write through any of them is refused, and never lost.
    """

    quantized: QuantizedWeight
    #: A meta tensor with this one's type, shape and strides.
    _geometry: Tensor
    #: Whether this is a layer's weight itself, and no further view of it.
    is_whole: bool

    @staticmethod
    def __new__(cls, quantized: QuantizedWeight, geometry: Tensor, is_whole: bool) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls,
            geometry.shape,
            geometry.stride(),
            geometry.storage_offset(),
            dtype=geometry.dtype,
            device=quantized.data.device,
        )
        self.quantized, self._geometry, self.is_whole = quantized, geometry, is_whole
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, parameter in enumerate(operator._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                refuse_write()
        source = args[0] if args else None
        if not (operator.is_view and isinstance(source, cls)) or operator is _aten.view.dtype:
            args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs))
            return operator(*args, **kwargs)
        # Under inference mode, `to` and `reshape` arrive before it is known whether they copy.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        is_whole = source.is_whole and operator in (_aten.detach.default, _aten.alias.default)
        with torch.inference_mode(source.is_inference()):
            views = operator(source._geometry, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(source.quantized, view, is_whole), views)

    def _plain(self) -> Tensor:
        """An ordinary tensor with these values."""
        whole = torch.ops.warploom.dequantize(self.quantized.data, self.description, self.dtype)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def description(self) -> str:
        """The `QuantizedWeight.description` of the weight."""
        return self.quantized.description

    def dequantize(self, dtype: Any = None) -> Tensor:
        """Of a layer's weight, `QuantizedWeight.dequantize`, which is [N, K] for a `Conv1D` too."""
        return self.quantized.dequantize(dtype) if self.is_whole else self._plain().to(dtype or self.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse_write()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            refuse_training()
        return self

    # PyTorch would read these straight from memory, of which this tensor has none.

    def tolist(self) -> Any:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.description!r}, {list(self.shape)}, {self.dtype}, {self.device})"


def refuse_write(weight: str = "this weight") -> NoReturn:
    raise NotImplementedError(
        f"{weight} is one of Warploom's, and once quantised cannot be changed; change it, or merge adapters into it, "
        "before accelerate(quantize=...), or name its layer in keep"
    )


def refuse_training(weight: str = "this weight") -> NoReturn:
    raise NotImplementedError(
        f"{weight} is one of Warploom's, and once quantised cannot be trained; give it an adapter, or name its "
        "layer in keep"
    )


def dequantize(data: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    """The [N, K] weight that `data` and `description` stand for, as `dtype`, decoded on its own device."""
    return QuantizedWeight(description, data).dequantize(dtype)


def dequantize_rows(data: Tensor, description: str, dtype: torch.dtype, rows: Tensor) -> Tensor:
    """`dequantize(data, description, dtype)[rows]`, with no other row decoded."""
    return QuantizedWeight(description, data).dequantize(dtype, rows=rows.contiguous())
