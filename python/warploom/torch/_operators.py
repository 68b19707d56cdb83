"""`torch.ops.warploom`: the products as operators, for autograd, `torch.compile` and tensor subclasses.

Saved graphs hold these schemas, so an argument can only be added at the end, with a default.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._functorch import is_functorch_wrapped_tensor

from warploom import _native
from warploom._frameworks import no_array, refuse_mask
from warploom._pytorch import FRAMEWORK
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _fakes, _gradients, _sharding

# DTensor caches a sharding by the arguments from the first integer on, and a ScalarType counts as one. So
# `out_dtype` must come before `activation`.
_COMMON = (
    "Tensor a, Tensor b, Tensor? bias, Tensor? add, ScalarType? out_dtype, str? activation, Scalar alpha, "
    "Scalar beta, bool tf32, bool batch_invariant, bool constant_weight, str? plan"
)
# `matmul` has gradients and sharding rules, and `product` takes everything. Its `names` are those of `tensors`,
# `integers` and `floats`, in turn. A weight with a description is a quantised one's data.
_FURTHER = (
    "Tensor? up, Tensor? rows, Tensor? scale_a, Tensor? scale_b, Tensor? offs, bool interleaved, "
    "str? b_description, str? up_description, str? epilogue, str[] names, Tensor[] tensors, "
    "SymInt[] integers, float[] floats"
)


def product(request: Request) -> Tensor | tuple[Tensor, ...]:
    """Makes a call through the dispatcher."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("Warploom's products have no forward-mode gradient")
    outputs, epilogue, operands = request.outputs(), request.epilogue, request.operands or {}
    if not isinstance(operands, Mapping):
        raise TypeError(f"operands must be a mapping of names, not {type(operands).__name__}")
    if not all(isinstance(out, Tensor) for out in outputs):
        raise TypeError("under autograd, autocast or a compiler, out must be a tensor or a tuple of them")
    if outputs and epilogue is not None and _scatters(epilogue):
        raise NotImplementedError("under autograd, autocast or a compiler, a scatter cannot take out")
    if request.out_dtype is not None:
        dtype = getattr(torch, _type_name(request.out_dtype, "out_dtype"))
    else:
        dtype = outputs[0].dtype if outputs else None
    b, b_description = _weight(request.b, "weight" if request.is_linear else "b", request.is_linear)
    common = (
        _autocast(request.a), b, _optional(request.bias, "bias"), _optional(request.add, "add"), dtype,
        request.activation, _number(request.alpha, "alpha"), _number(request.beta, "beta"),
        request.tf32, request.batch_invariant, request.constant_weight, request.plan,
    )  # fmt: skip

    if request.is_basic() and b_description is None:
        results = [torch.ops.warploom.matmul(*common)]
    else:
        up, up_description = (
            (None, None) if request.up is None else _weight(request.up, "up", request.is_linear)
        )
        sides = [_optional(getattr(request, name), name) for name in ("rows", "scale_a", "scale_b", "offs")]
        integers = {name: x for name, x in operands.items() if isinstance(x, int | SymInt)}
        floats = {name: x for name, x in operands.items() if isinstance(x, float)}
        tensors = {
            name: _tensor(x, name) for name, x in operands.items() if not isinstance(x, int | SymInt | float)
        }
        results = torch.ops.warploom.product(
            *common, up, *sides, request.interleaved, b_description, up_description, epilogue,
            [*tensors, *integers, *floats], [*tensors.values()], [*integers.values()], [*floats.values()],
        )  # fmt: skip
    if request.out is not None:
        results = _copy(results, outputs)
    return results[0] if len(results) == 1 else tuple(results)


def quantize_activations(x: Tensor, dtype: Any, spans: int) -> tuple[Tensor, Tensor]:
    return torch.ops.warploom.quantize_activations(x, getattr(torch, _type_name(dtype, "dtype")), spans)


def _copy(results: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    if len(outputs) != len(results):
        raise ValueError(f"the product has {len(results)} results, but out has {len(outputs)}")
    for out, result in zip(outputs, results, strict=True):
        if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            raise ValueError(f"out is {_describe(out)}, but the result is {_describe(result)}")
    return [out.copy_(result) for out, result in zip(outputs, results, strict=True)]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _weight(array: Any, name: str, is_linear: bool) -> tuple[Tensor, str | None]:
    """A weight as [K, N], or a quantised one's data and description."""
    if isinstance(array, QuantizedWeight):
        return _tensor(array.data, name), array.description
    weight = _autocast(_tensor(array, name))
    return weight.mT if is_linear and weight.dim() > 1 else weight, None


def _number(factor: Any, name: str) -> Any:
    """The dispatcher does not take NumPy's numbers."""
    if isinstance(factor, int | float | SymInt | SymFloat):
        return factor
    if not isinstance(factor, Real):
        raise TypeError(f"{name} must be a number; an array can be an operand of an epilogue")
    return float(factor)


def _optional(array: Any, name: str) -> Tensor | None:
    return None if array is None else _tensor(array, name)


def _tensor(array: Any, name: str) -> Tensor:
    if isinstance(array, Tensor):
        return array
    refuse_mask(array, name)
    # PyTorch has no negative strides. It refuses NumPy's here, but ends the process if DLPack brings them.
    if hasattr(array, "__array_interface__") or hasattr(array, "__cuda_array_interface__"):
        return torch.as_tensor(array)
    if not hasattr(array, "__dlpack__"):
        raise no_array(array, name)
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _autocast(operand: Tensor) -> Tensor:
    """Casts as autocast does for `torch.matmul`. The epilogue's operands keep their precision."""
    if not _is_any_autocast_enabled():
        return operand
    device = operand.device.type
    is_eligible = operand.dtype in (torch.float32, torch.float16, torch.bfloat16) and device != "meta"
    if is_eligible and torch.is_autocast_enabled(device):
        return operand.to(torch.get_autocast_dtype(device))
    return operand


@torch.compiler.assume_constant_result
def _type_name(dtype: Any, argument: str) -> str:
    return _native.type_name(dtype, argument)


@torch.compiler.assume_constant_result
def _scatters(epilogue: str) -> bool:
    return _native.scatters(epilogue)


def _request(
    a: Tensor, b: Tensor, bias: Any, add: Any, out_dtype: Any, activation: str | None, alpha: float, beta: float,
    tf32: bool, batch_invariant: bool, constant_weight: bool, plan: str | None,
    up: Any = None, rows: Any = None, scale_a: Any = None, scale_b: Any = None, offs: Any = None,
    interleaved: bool = False, b_description: str | None = None, up_description: str | None = None,
    epilogue: str | None = None, names: Sequence[str] = (), *values: Sequence[Any],
) -> Request:  # fmt: skip
    """What either operator's arguments ask for."""
    weight = b if b_description is None else QuantizedWeight(b_description, b)
    up = up if up_description is None else QuantizedWeight(up_description, up)
    operands = dict(zip(names, chain(*values), strict=True)) if names else None
    return Request(
        False, a, weight, scale_a, scale_b, offs, bias, add, up, rows, interleaved,
        activation, alpha, beta, epilogue, operands, None, out_dtype, tf32, batch_invariant, plan, constant_weight,
    )  # fmt: skip


def _matmul(*arguments: Any) -> Tensor:
    return _native.product(FRAMEWORK, _request(*arguments))


def _product(*arguments: Any) -> list[Tensor]:
    results = _native.product(FRAMEWORK, _request(*arguments))
    return list(results) if isinstance(results, tuple) else [results]


class _EagerMatmul(torch.autograd.Function):
    """`warploom::matmul` without its two trips through the dispatcher, and with no view of the weight."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Any, add: Any, request: Request) -> Tensor:
        _gradients.save(ctx, request)
        return _native.product(FRAMEWORK, request)

    backward = staticmethod(_gradients.backward)


# `Function.apply` only adds the handling of `torch.func` to this, and takes nearly twice as long.
_record = super(torch.autograd.Function, _EagerMatmul).apply


def eager_product(request: Request) -> Tensor | tuple[Tensor, ...]:
    """Makes a call that only autograd and autocast must see."""
    if request.out is not None or request.b is None or not request.is_basic():
        return product(request)
    if not (isinstance(request.alpha, (int, float)) and isinstance(request.beta, (int, float))):
        return product(request)
    arrays = request.a, request.b, request.bias, request.add
    for array in arrays:
        # A tensor that has outlived a transform of `torch.func` is still wrapped.
        if array is not None and (not isinstance(array, Tensor) or is_functorch_wrapped_tensor(array)):
            return product(request)
    if _is_any_autocast_enabled():
        request = request._replace(a=_autocast(request.a), b=_autocast(request.b))
        arrays = request.a, request.b, request.bias, request.add
    return _record(*arrays, request)


_LIBRARY = torch.library.Library("warploom", "DEF")


def _define(name: str, signature: str, run: Any, fake: Any) -> None:
    _LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warploom::{name}", fake, lib=_LIBRARY)


_define("matmul", f"({_COMMON}) -> Tensor", _matmul, lambda *given: _fakes.results(_request(*given))[0])
_define(
    "product",
    f"({_COMMON}, {_FURTHER}) -> Tensor[]",
    _product,
    lambda *given: _fakes.results(_request(*given)),
)
_define(
    "quantize_activations",
    "(Tensor x, ScalarType dtype, SymInt spans) -> (Tensor, Tensor)",
    partial(_native.quantize_activations, FRAMEWORK),
    _fakes.quantized_activations,
)
_define(
    "no_gradient",
    "(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
    _gradients.refuse,
    _fakes.gradient,
)
_gradients.register(_LIBRARY, _request)
_sharding.register()
