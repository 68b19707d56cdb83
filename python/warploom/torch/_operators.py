"""`torch.ops.warploom`: the products as operators, for autograd, `torch.compile` and tensor subclasses.

Saved graphs hold these schemas, so an argument can only be added at the end, with a default.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from numbers import Integral, Real
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils.flop_counter import register_flop_formula

from warploom import _native
from warploom._pytorch import FRAMEWORK, as_tensor
from warploom._quantized import QuantizedWeight
from warploom._request import SWITCHES, Request, is_basic, outputs
from warploom.torch import _fakes, _gradients, _operator_gradients, _repeated, _sharding
from warploom.torch._autocast import narrowed
from warploom.torch._quantized_tensor import QuantizedTensor, dequantize, dequantize_rows

# An argument has the name of its entry in a `Request`.
#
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
    "SymInt[] integers, float[] floats, str? activations=None"
)
_MATMUL, PRODUCT = (
    tuple(argument.split()[1].partition("=")[0] for argument in schema.split(", "))
    for schema in (_COMMON, f"{_COMMON}, {_FURTHER}")
)


def product(request: Request) -> Tensor | tuple[Tensor, ...]:
    """Makes a call through the dispatcher."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("Warploom's products have no forward-mode gradient")
    given, arguments = outputs(request), arguments_of(request)
    if is_basic(request) and arguments["b_description"] is None:
        results = [torch.ops.warploom.matmul(*[arguments.get(name) for name in _MATMUL])]
    elif given and (request.get("offs") is not None or scatters(request.get("epilogue"))):
        # These need not write all of `out`, whose other elements must stay.
        if any(out is None for out in given):
            raise TypeError("with groups, gradients or a transform, out must have a tensor for each result")
        results = torch.ops.warploom.product_onto([*given], *[arguments.get(name) for name in PRODUCT])
    else:
        results = torch.ops.warploom.product(*[arguments.get(name) for name in PRODUCT])
    if request.get("out") is not None:
        results = copy_into(results, given)
    return results[0] if len(results) == 1 else tuple(results)


@torch.compiler.assume_constant_result
def scatters(epilogue: str | None) -> bool:
    """Whether one of the results of `epilogue` has an address map."""
    return epilogue is not None and any(_native.scattered_results(epilogue))


def arguments_of(request: Request) -> dict[str, Any]:
    """`request` as the operators' arguments, by name. One that is missing is `None`."""
    given, operands, is_linear = (
        outputs(request),
        request.get("operands") or {},
        request.get("is_linear", False),
    )
    if not isinstance(operands, Mapping):
        raise TypeError(f"operands must be a mapping of names, not {type(operands).__name__}")
    if not all(out is None or isinstance(out, Tensor) for out in given):
        raise TypeError("under autograd, autocast or a compiler, out must be a tensor or a tuple of them")
    arguments: dict[str, Any] = {**SWITCHES, **request, "a": narrowed(request["a"])}
    arguments["b"], arguments["b_description"] = weight_of(
        request["b"], "weight" if is_linear else "b", is_linear
    )
    if request.get("up") is not None:
        arguments["up"], arguments["up_description"] = weight_of(request["up"], "up", is_linear)
    for name in ("bias", "add", "rows", "scale_a", "scale_b", "offs"):
        if arguments.get(name) is not None:
            arguments[name] = as_tensor(arguments[name], name)
    for name in ("alpha", "beta"):
        arguments[name] = _number(arguments.get(name, 1), name)
    if request.get("out_dtype") is not None:
        arguments["out_dtype"] = getattr(torch, type_name(request["out_dtype"], "out_dtype"))
    elif given and given[0] is not None:
        arguments["out_dtype"] = given[0].dtype

    integers = {name: x for name, x in operands.items() if isinstance(x, (int, SymInt))}
    floats = {name: x for name, x in operands.items() if isinstance(x, float)}
    tensors = {name: x for name, x in operands.items() if name not in integers and name not in floats}
    arguments["names"] = [*tensors, *integers, *floats]
    arguments["tensors"] = [as_tensor(x, name) for name, x in tensors.items()]
    arguments["integers"], arguments["floats"] = [*integers.values()], [*floats.values()]
    return arguments


def request_of(arguments: Sequence[Any]) -> Request:
    """What the `arguments` of `warploom::matmul` or `warploom::product` ask for."""
    request: Any = dict(zip(PRODUCT, arguments, strict=False))
    if len(arguments) > len(_MATMUL):
        for name, key in [("b", "b_description"), ("up", "up_description")]:
            if (description := request.pop(key)) is not None:
                request[name] = QuantizedWeight(description, request[name])
        values = chain(request.pop("tensors"), request.pop("integers"), request.pop("floats"))
        request["operands"] = dict(zip(request.pop("names"), values, strict=True)) or None
    return request


def quantize_activations(x: Tensor, dtype: Any, spans: int) -> tuple[Tensor, Tensor]:
    return torch.ops.warploom.quantize_activations(x, getattr(torch, type_name(dtype, "dtype")), spans)


def copy_into(results: Sequence[Tensor], given: Sequence[Tensor | None]) -> list[Tensor]:
    if len(given) != len(results):
        raise ValueError(f"the product has {len(results)} results, but out has {len(given)}")
    for out, result in zip(given, results, strict=True):
        if out is not None and (out.shape, out.dtype, out.device) != (
            result.shape,
            result.dtype,
            result.device,
        ):
            raise ValueError(f"out is {_describe(out)}, but the result is {_describe(result)}")
    return [result if out is None else out.copy_(result) for out, result in zip(given, results, strict=True)]


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def weight_of(array: Any, name: str, is_linear: bool) -> tuple[Tensor, str | None]:
    """A weight as [K, N], or a quantised one's data and description."""
    if isinstance(array, QuantizedTensor) and is_linear and array.is_whole and array.is_contiguous():
        array = array.quantized
    if isinstance(array, QuantizedWeight):
        return as_tensor(array.data, name), array.description
    weight = narrowed(as_tensor(array, name))
    return weight.mT if is_linear and weight.dim() > 1 else weight, None


def _number(coefficient: Any, name: str) -> Any:
    """`coefficient` as a number of Python's own, since the dispatcher does not take NumPy's."""
    if isinstance(coefficient, (int, float, SymInt, SymFloat)):
        return coefficient
    if not isinstance(coefficient, Real):
        raise TypeError(f"{name} must be a number; an array can be an operand of an epilogue")
    return int(coefficient) if isinstance(coefficient, Integral) else float(coefficient)


@torch.compiler.assume_constant_result
def type_name(dtype: Any, argument: str) -> str:
    return _native.type_name(dtype, argument)


def _matmul(*arguments: Any) -> Tensor:
    return _native.product(FRAMEWORK, request_of(arguments))


def _product(*arguments: Any) -> list[Tensor]:
    results = _native.product(FRAMEWORK, request_of(arguments))
    return list(results) if isinstance(results, tuple) else [results]


def _product_onto(initial: list[Tensor], *arguments: Any) -> list[Tensor]:
    """`warploom::product`, whose results start as copies of `initial`."""
    results = _clones(initial)
    _native.product(FRAMEWORK, {**request_of(arguments), "out": tuple(results)})
    return results


def _clones(initial: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in initial]


class _EagerMatmul(torch.autograd.Function):
    """`warploom::matmul` without its two trips through the dispatcher, and with no view of the weight."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Any, add: Any, request: Request, keeping: Any
    ) -> Tensor:
        if keeping is None:
            _gradients.save(ctx, request)
            return _native.product(FRAMEWORK, request)
        result, *kept = _repeated.product(keeping)
        _gradients.save(ctx, request, *kept)
        return result

    backward = staticmethod(_gradients.backward)


# `Function.apply` only adds the handling of `torch.func` to this, and takes nearly twice as long.
_record = super(torch.autograd.Function, _EagerMatmul).apply


def eager_product(request: Request) -> Tensor | tuple[Tensor, ...]:
    """Makes a call that only autograd and autocast must see."""
    if not is_basic(request) or request.get("out") is not None or request["b"] is None:
        return product(request)
    if not isinstance(request.get("alpha", 1), (int, float)) or not isinstance(
        request.get("beta", 1), (int, float)
    ):
        return product(request)
    a, b, bias, add = arrays = request["a"], request["b"], request.get("bias"), request.get("add")
    for array in arrays:
        # A tensor that has outlived a transform of `torch.func` is still wrapped.
        if array is not None and (not isinstance(array, Tensor) or is_functorch_wrapped_tensor(array)):
            return product(request)
    if _is_any_autocast_enabled():
        a, b = narrowed(a), narrowed(b)
        request = {**request, "a": a, "b": b}
    is_kept = request.get("activation") and torch.is_grad_enabled()
    is_kept = is_kept and any(x is not None and x.requires_grad for x in (a, b, bias, add))
    return _record(a, b, bias, add, request, _gradients.with_activation_input(request) if is_kept else None)


LIBRARY = torch.library.Library("warploom", "DEF")


def define(name: str, signature: str, run: Any, fake: Any) -> None:
    LIBRARY.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warploom::{name}", fake, lib=LIBRARY)


def _flops(*arguments: Any, out_val: Any) -> int:
    # `warploom::product_onto` has one more argument in front.
    return _fakes.flops(request_of(arguments[1:] if isinstance(arguments[0], list) else arguments))


define("matmul", f"({_COMMON}) -> Tensor", _matmul, lambda *given: _fakes.results(request_of(given))[0])
define(
    "product",
    f"({_COMMON}, {_FURTHER}) -> Tensor[]",
    _product,
    lambda *given: _fakes.results(request_of(given)),
)
define("product_onto", f"(Tensor[] initial, {_COMMON}, {_FURTHER}) -> Tensor[]", _product_onto, _clones)
define(
    "dequantize", "(Tensor data, str description, ScalarType dtype) -> Tensor", dequantize, _fakes.dequantized
)
define(
    "dequantize_rows",
    "(Tensor data, str description, ScalarType dtype, Tensor rows) -> Tensor",
    dequantize_rows,
    _fakes.dequantized_rows,
)
define(
    "quantize_activations",
    "(Tensor x, ScalarType dtype, SymInt spans) -> (Tensor, Tensor)",
    partial(_native.quantize_activations, FRAMEWORK),
    _fakes.quantized_activations,
)
define(
    "no_gradient",
    "(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
    _operator_gradients.refuse,
    _fakes.gradient,
)
define(
    "grouped_outer",
    "(Tensor left, Tensor right, Tensor offs, bool tf32) -> Tensor",
    _operator_gradients.grouped_outer,
    _operator_gradients.empty_grouped_outer,
)
_operator_gradients.register(LIBRARY, request_of)
_sharding.register()
for _name in ("matmul", "product", "product_onto"):
    register_flop_formula(getattr(torch.ops.warploom, _name), get_raw=True)(_flops)
