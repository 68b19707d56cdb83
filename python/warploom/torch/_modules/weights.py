"""Quantised weights in place of a module's parameters: how they are held, read, moved, saved and loaded.

The weight `NAME` is two buffers of bytes, `NAME_data` and `NAME_description`. Bytes follow the module to any device,
and a change of its floating-point type leaves them alone.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_tracing
from torch.compiler import is_compiling

from warploom import _native
from warploom._pytorch import FRAMEWORK, is_transformed
from warploom._quantized import QuantizedWeight
from warploom.torch import _saving
from warploom.torch._adapters import guard_peft
from warploom.torch._modules.base import Accelerated
from warploom.torch._quantized_tensor import QuantizedTensor, refuse_training, refuse_write

#: The room for a description in the state dict.
_DESCRIPTION_BYTES = 128


def hold(module: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Gives `module` a quantised `weight` in place of its attribute `name`. Its class must then be converted."""
    delattr(module, name)
    module.register_buffer(f"{name}_data", weight.data)
    text = weight.description.ljust(_DESCRIPTION_BYTES).encode()
    with torch.inference_mode(False):
        module.register_buffer(f"{name}_description", weight.data.new_tensor(list(text)))
    _saving.wrap_savers()
    guard_peft()


def held(module: nn.Module) -> list[str]:
    """The names of the quantised weights that `module` holds."""
    names = [key.removesuffix("_description") for key in module._buffers if key.endswith("_description")]
    return [name for name in names if f"{name}_data" in module._buffers]


def weight_property(name: str) -> Any:
    """What stands for the parameter `name` in a class of `QuantizedWeights`, whether that one is quantised or not."""

    def read(self: QuantizedWeights) -> Tensor:
        if f"{name}_data" not in self._buffers:
            return nn.Module.__getattr__(self, name)  # type: ignore[return-value]
        quantized = self._warploom_quantized(name)
        dtype = self._warploom_dtype or _dtype_of(quantized.description, int(quantized.data.numel()))
        is_transposed = self._warploom_is_transposed()
        if is_compiling() or _is_tracing() or is_transformed() or type(quantized.data) is not Tensor:
            # A compiler drops this unless the values are read.
            plain = torch.ops.warploom.dequantize(quantized.data, quantized.description, dtype)
            return plain.transpose(-1, -2) if is_transposed else plain
        geometry = torch.empty(quantized.shape, dtype=dtype, device="meta")
        return QuantizedTensor(quantized, geometry.mT if is_transposed else geometry, True)

    return property(read)


class QuantizedWeights(Accelerated):
    """A module that `hold` has given quantised weights."""

    #: The text of each description when it was last loaded, for a tracer whose tensors hold nothing.
    _warploom_descriptions: Mapping[str, str] = {}
    #: Each description's buffer when it was last read, its version and its text. Reading one on a GPU waits.
    _warploom_reads: Mapping[str, tuple[Tensor, int, str]] = {}
    #: The type that the module has been converted to, if any.
    _warploom_dtype: torch.dtype | None = None

    def _warploom_is_transposed(self) -> bool:
        """Whether the stock module has its weights as [K, N]."""
        return False

    def _warploom_adopt(self) -> None:
        """Reads the descriptions of any weights that it does not know yet."""
        new = {
            name: self._warploom_read(name) for name in held(self) if name not in self._warploom_descriptions
        }
        self._warploom_descriptions = {**self._warploom_descriptions, **new}

    def _warploom_quantized(self, name: str) -> QuantizedWeight:
        return QuantizedWeight(self._warploom_describe(name), self._buffers[name + "_data"])

    def _warploom_describe(self, name: str) -> str:
        """The description of the weight `name`. `functional_call` and collectives change it without a state dict."""
        source, version, text = self._warploom_reads[name]
        if self._buffers[name + "_description"] is source and (is_compiling() or _version(source) == version):
            return text
        return self._warploom_read(name)

    def _warploom_read(self, name: str) -> str:
        buffer: Any = self._buffers[name + "_description"]
        if type(buffer) is not Tensor or buffer.is_meta:
            return self._warploom_descriptions[name]
        return self._warploom_remember(name, _text(buffer))

    def _warploom_remember(self, name: str, text: str) -> str:
        """Notes that `text` is what the description of the weight `name` now says."""
        buffer: Any = self._buffers[name + "_description"]
        self._warploom_reads = {**self._warploom_reads, name: (buffer, _version(buffer), text)}
        return text

    def __setattr__(self, name: str, value: Any) -> None:
        # A blank module, such as PyTorch's tracers make, has no buffers yet.
        data = self.__dict__.get("_buffers", {}).get(f"{name}_data")
        if data is None:
            super().__setattr__(name, value)
        # peft gives a layer its own weight back when it unloads an adapter.
        elif not (isinstance(value, QuantizedTensor) and value.is_whole and value.quantized.data is data):
            refuse_write()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._warploom_adopt()
        _saving.wrap_savers()
        guard_peft()

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeights":
        if requires_grad:
            refuse_training(f"the weight of this {type(self).__name__}")
        return super().requires_grad_(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeights":
        weights = {name: self._warploom_quantized(name) for name in held(self)}
        # A model may convert its activations to a weight's `dtype`, so that follows the module's type.
        first = next(iter(weights.values()))
        dtype = self._warploom_dtype or _dtype_of(first.description, first.nbytes)
        self._warploom_dtype = fn(first.data.new_empty(0, dtype=dtype)).dtype
        super()._apply(fn, recurse)
        for name, weight in weights.items():
            self._warploom_remember(name, weight.description)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        for name in held(self):
            state_dict = self._warploom_checked(state_dict, prefix + name, name)
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)
        for name in held(self):
            text, data = self._warploom_read(name), self.get_buffer(f"{name}_data")
            # A stored description may say less than the scales allow, and so get a slower kernel.
            text = self._warploom_remember(
                name, text if data.is_meta else _native.measure(FRAMEWORK, text, data)
            )
            self._warploom_descriptions = {**self._warploom_descriptions, name: text}

    def _warploom_checked(self, state: dict[str, Any], key: str, name: str) -> dict[str, Any]:
        """`state` with entries that PyTorch may safely load for the weight `name`, whose key is `key`."""
        own_data, own_description = (self.get_buffer(name + ending) for ending in ("_data", "_description"))
        data, description = state.get(f"{key}_data"), state.get(f"{key}_description")
        if data is None and key in state and description is not None:
            # After `from_pretrained`, `save_pretrained` writes the data under the weight's own name.
            state = {f"{key}_data" if other == key else other: value for other, value in state.items()}
            data = state[f"{key}_data"]
        if data is None and key in state:
            # A trainer resumes from what `save_pretrained` wrote. Any other plain weight would be dropped.
            if not torch.equal(state[key], getattr(self, name).to(state[key])):
                raise RuntimeError(
                    f"{key} is plain in the state dict, so load it before quantising, or name its module in keep"
                )
            rest = {other: value for other, value in state.items() if other != key}
            return rest | {f"{key}_data": own_data, f"{key}_description": own_description}
        if getattr(data, "shape", None) != own_data.shape:
            # PyTorch reports data that is missing or of another size, but would still load its description.
            return state | {f"{key}_description": own_description}
        if description is None:
            raise RuntimeError(f"{key}_data cannot be read without {key}_description")
        given = QuantizedWeight(_text(description), data).shape
        shape = QuantizedWeight(self._warploom_descriptions[name], own_data).shape
        if given != shape:
            raise RuntimeError(f"size mismatch for {key}: {given} cannot be loaded into {shape}")
        return state

    def _warploom_unpack(self, state: dict[str, Any], prefix: str) -> None:
        """Replaces this module's entries in `state`, which start with `prefix`, with plain weights on the host."""
        for name in held(self):
            if f"{prefix}{name}_data" in state:
                _decode(
                    state, prefix + name, "cpu", getattr(self, name).dtype, self._warploom_is_transposed()
                )


def accept_quantized_entries(module: nn.Module) -> None:
    """Lets `module` load a quantised weight into its parameter. Version 0.1.0 quantised heads, and so stored them."""
    vars(module)["_warploom_decodes_entries"] = True


def expect_plain_entries(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Raises if `state` has in quantised form what `module` has as a parameter. A lenient load would drop it.

    After `accept_quantized_entries`, it decodes such an entry in place.
    """
    for name, parameter in module._parameters.items():
        key = prefix + name
        if parameter is None or f"{key}_description" not in state:
            continue
        if "_warploom_decodes_entries" not in vars(module) or f"{key}_data" not in state:
            raise RuntimeError(f"{key} is quantised in the state dict, so accelerate with quantize=")
        is_transposed = getattr(module, "_warploom_is_conv1d", False)
        _decode(state, key, state[f"{key}_data"].device, parameter.dtype, is_transposed)


def _decode(state: dict[str, Any], key: str, device: Any, dtype: torch.dtype, is_transposed: bool) -> None:
    """Replaces the entries of the quantised weight `key` in `state` with a plain one on `device`."""
    description, data = (state.pop(key + ending) for ending in ("_description", "_data"))
    plain = QuantizedWeight(_text(description), data.to(device)).dequantize(dtype)
    state[key] = plain.mT.contiguous() if is_transposed else plain


def _text(description: Tensor) -> str:
    return bytes(description.tolist()).decode().rstrip()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@torch.compiler.assume_constant_result
def _dtype_of(description: str, nbytes: int) -> torch.dtype:
    return getattr(torch, _native.describe(description, nbytes)[0])
