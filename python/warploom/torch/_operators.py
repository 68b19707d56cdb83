"""`torch.ops.warploom`: the products as operators, for autograd, `torch.compile` and tensor subclasses."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom import _native
from warploom._frameworks import type_name
from warploom._pytorch import FRAMEWORK
from warploom.torch import _gradients, _sharding

# DTensor caches a sharding by the arguments from the first integer on, and a ScalarType counts as one. So
# `out_dtype` must come before `activation`.
_OPTIONS = "bool tf32, bool batch_invariant, bool constant_b, str? plan"
_LIBRARY = torch.library.Library("warploom", "DEF")
_LIBRARY.define(
    "matmul(Tensor a, Tensor b, Tensor? bias, Tensor? add, ScalarType? out_dtype, str? activation, "
    f"Scalar alpha, Scalar beta, {_OPTIONS}) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.define(
    "matmul_epilogue(Tensor a, Tensor b, Tensor[] tensors, ScalarType? out_dtype, str epilogue, str[] names, "
    f"Scalar[] scalars, {_OPTIONS}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.define(
    "quantize_activations(Tensor x, str dtype, SymInt spans) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def quantize_activations(x: Tensor, dtype: str, spans: int) -> tuple[Tensor, Tensor]:
    return torch.ops.warploom.quantize_activations(x, dtype, spans)


def product(
    a: Tensor,
    b: Any,
    is_linear: bool,
    bias: Any,
    add: Any,
    operands: Mapping[str, Any] | None,
    out: Tensor | tuple[Tensor, ...] | None,
    out_dtype: str | None,
    options: "_native.Options",
    is_eager: bool,
) -> Tensor | tuple[Tensor, ...]:
    """Makes a call that PyTorch can follow. `is_eager` says that only autograd and autocast do."""
    activation, alpha, beta, epilogue, *hints = options
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("Warploom's products have no forward-mode gradient")
    a, b = _autocast(a), _weight(b, "weight" if is_linear else "b", is_linear)
    outputs = () if out is None else out if isinstance(out, tuple) else (out,)
    dtype = _torch_type(out_dtype) if out_dtype is not None else outputs[0].dtype if outputs else None

    if epilogue is None and not operands:
        bias, add = (None if x is None else _tensor(x, name) for x, name in [(bias, "bias"), (add, "add")])
        matmul = _EagerMatmul.apply if is_eager else torch.ops.warploom.matmul
        results = [matmul(a, b, bias, add, dtype, activation, alpha, beta, *hints)]
    else:
        operands = dict(operands or {})
        if epilogue is None:
            epilogue = _spell(operands, bias, add, activation, alpha, beta)
        elif bias is not None or add is not None or activation is not None or alpha != 1 or beta != 1:
            raise ValueError("epilogue takes the place of bias, activation, add, alpha and beta")
        if outputs and _scatters(epilogue):
            raise NotImplementedError("under autograd, autocast or a compiler, a scatter cannot take out")
        if ":up" in operands:
            operands[":up"] = _weight(operands[":up"], "up", is_linear)
        scalars = {name: x for name, x in operands.items() if isinstance(x, int | float)}
        tensors = {name: _tensor(x, name) for name, x in operands.items() if name not in scalars}
        results = torch.ops.warploom.matmul_epilogue(
            a, b, [*tensors.values()], dtype, epilogue, [*tensors, *scalars], [*scalars.values()], *hints
        )
    if out is not None:
        results = _copy(results, outputs)
    return results[0] if len(results) == 1 else tuple(results)


def _spell(
    operands: dict[str, Any], bias: Any, add: Any, activation: str | None, alpha: float, beta: float
) -> str:
    """The expression that the built-in options stand for. Its operands are added to `operands`."""
    if not all(name.startswith(":") for name in operands):
        raise ValueError("operands are for an epilogue, and none is given")
    terms = ["acc"]
    if alpha != 1:
        operands["alpha"], terms = alpha, ["where(alpha, alpha * acc, 0)"]
    if add is not None and beta != 0:
        operands.update(add=add, beta=1 if beta == 1 else beta)
        terms.append("beta * add")
    if bias is not None:
        operands["bias"] = bias
        terms.append("bias")
    return f"{'' if activation is None else _function_name(activation)}({' + '.join(terms)})"


def _copy(results: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    if len(outputs) != len(results):
        raise ValueError(f"the product has {len(results)} results, but out has {len(outputs)}")
    for out, result in zip(outputs, results, strict=True):
        if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            raise ValueError(f"out is {_describe(out)}, but the result is {_describe(result)}")
    return [out.copy_(result) for out, result in zip(outputs, results, strict=True)]


def _weight(array: Any, name: str, is_linear: bool) -> Tensor:
    weight = _tensor(array, name)
    return _autocast(weight.mT if is_linear and weight.dim() > 1 else weight)


def _tensor(array: Any, name: str) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} is a {type(array).__name__}, not an array that supports DLPack")
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _autocast(operand: Tensor) -> Tensor:
    """Casts as autocast does for `torch.matmul`. The epilogue's operands keep their precision."""
    device = operand.device.type
    is_eligible = operand.dtype in (torch.float32, torch.float16, torch.bfloat16) and device != "meta"
    if is_eligible and torch.is_autocast_enabled(device):
        return operand.to(torch.get_autocast_dtype(device))
    return operand


def _torch_type(name: str) -> torch.dtype:
    return getattr(torch, _standard_name(name))


@torch.compiler.assume_constant_result
def _standard_name(name: str) -> str:
    return _native.standard_name(name)


@torch.compiler.assume_constant_result
def _function_name(activation: str) -> str:
    return _native.activation_name(activation).replace("-", "_")


@torch.compiler.assume_constant_result
def _scatters(epilogue: str) -> bool:
    return _native.scatters(epilogue)


def _describe(tensor: Tensor) -> str:
    return f"{type_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"


def _run(a: Tensor, b: Tensor, bias: Any, add: Any, operands: Any, dtype: Any, options: Any) -> Any:
    out_dtype = None if dtype is None else type_name(dtype)
    return _native.product(FRAMEWORK, a, b, False, bias, add, operands, None, out_dtype, options)


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    add: Tensor | None,
    out_dtype: torch.dtype | None,
    activation: str | None,
    alpha: float,
    beta: float,
    *hints: Any,
) -> Tensor:
    return _run(a, b, bias, add, None, out_dtype, (activation, alpha, beta, None, *hints))


class _EagerMatmul(torch.autograd.Function):
    """`warploom::matmul` without its two trips through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result = _matmul(*arguments)
        _gradients.save(ctx, arguments, result)
        return result

    backward = staticmethod(_gradients.backward)


def _matmul_epilogue(
    a: Tensor,
    b: Tensor,
    tensors: Sequence[Tensor],
    out_dtype: torch.dtype | None,
    epilogue: str,
    names: Sequence[str],
    scalars: Sequence[float],
    *hints: Any,
) -> list[Tensor]:
    operands = dict(zip(names, [*tensors, *scalars], strict=True))
    results = _run(a, b, None, None, operands, out_dtype, (None, 1, 1, epilogue, *hints))
    return list(results) if isinstance(results, tuple) else [results]


def _sizes(
    a: Tensor, b: Tensor, operands: Mapping[str, Tensor | None]
) -> tuple[list[int], list[int], list[int]]:
    """The sizes of the batch, of the rows and of B's columns, which may be symbols. A vector lacks an axis."""
    # One meta tensor is enough to bring a call here, and the others may be real.
    for name, tensor in {"b": b, **operands}.items():
        if tensor is not None and tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device}, but a is on {a.device}")
    torch._check(a.dim() > 0 and b.dim() > 0, lambda: "a scalar cannot be an operand")
    inner = b.shape[-2 if b.dim() > 1 else 0]
    torch._check(a.shape[-1] == inner, lambda: f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [*batch], [*a.shape[-2:-1]], [b.shape[-1]] if b.dim() > 1 else []


def _fake_matmul(
    a: Tensor, b: Tensor, bias: Any, add: Any, out_dtype: Any, activation: str | None, *_: Any
) -> Tensor:
    batch, rows, columns = _sizes(a, b, {"bias": bias, "add": add})
    if activation is not None and _native.is_gated(activation):
        columns = [size // 2 for size in columns]
    dtype = out_dtype or _torch_type(_native.output_type(type_name(a.dtype), type_name(b.dtype)))
    return a.new_empty([*batch, *rows, *columns], dtype=dtype)


def _fake_matmul_epilogue(
    a: Tensor, b: Tensor, tensors: Any, out_dtype: Any, epilogue: str, names: Any, scalars: Any, *_: Any
) -> list[Tensor]:
    arrays = dict(zip(names, tensors, strict=False))
    for name in names:
        if name.startswith(":b is "):
            b = b.new_empty(
                _native.describe(name.removeprefix(":b is "), int(b.numel()))[1], dtype=a.dtype
            ).mT
    batch, rows, columns = _sizes(a, b, arrays)
    batch = [] if ":offs" in arrays else batch
    factors = ["bfloat16" if ":scale_a" in arrays else type_name(x.dtype) for x in (a, b)]
    if ":rows" in arrays:
        rows = [*arrays[":rows"].shape[-1:]] or [1]
    kinds = [type_name(x.dtype) for x in tensors] + [
        1 if isinstance(x, int | torch.SymInt) else 0.5 for x in scalars
    ]
    operands = {name: kind for name, kind in zip(names, kinds, strict=True) if not name.startswith(":")}
    samples = _native.sample_results(factors[0], factors[1], epilogue, operands)
    # The sample has 1 row, and 4 columns that gating halves.
    axes = {1: rows, 4: columns, 2: columns if ":up" in arrays else [size // 2 for size in columns]}
    dtypes = [_torch_type(name) for name, _ in samples]
    return [
        a.new_empty([*batch, *(size for axis in shape for size in axes[axis])], dtype=dtype)
        for (_, shape), dtype in zip(samples, [out_dtype or dtypes[0], *dtypes[1:]], strict=True)
    ]


def _fake_quantize_activations(x: Tensor, dtype: str, spans: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=_torch_type(dtype)), x.new_empty(
        [spans, x.shape[0]], dtype=torch.float32
    )


_LIBRARY.impl(
    "quantize_activations", partial(_native.quantize_activations, FRAMEWORK), "CompositeExplicitAutograd"
)
torch.library.register_fake("warploom::quantize_activations", _fake_quantize_activations, lib=_LIBRARY)
_LIBRARY.impl("matmul", _matmul, "CompositeExplicitAutograd")
_LIBRARY.impl("matmul_epilogue", _matmul_epilogue, "CompositeExplicitAutograd")
torch.library.register_fake("warploom::matmul", _fake_matmul, lib=_LIBRARY)
torch.library.register_fake("warploom::matmul_epilogue", _fake_matmul_epilogue, lib=_LIBRARY)
_gradients.register(_LIBRARY)
_sharding.register()
