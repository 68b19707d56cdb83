"""The public functions, which send each call to the library or, where PyTorch must see it, to an operator."""

from collections.abc import Mapping
from typing import Any, TypeVar

from warploom import _frameworks, _native
from warploom._quantized import QuantizedWeight

Array = TypeVar("Array")


def matmul(
    a: Array,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    add: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    up: Any = None,
    interleaved: bool = False,
    rows: Any = None,
    out: Array | tuple[Array, ...] | None = None,
    out_dtype: Any = None,
    tf32: bool = False,
    batch_invariant: bool = False,
    plan: str | None = None,
) -> Array | Any:
    """Computes `activation(alpha * a @ b + beta * add + bias)` and rounds it once.

    The arguments are NumPy, PyTorch, JAX or CuPy arrays on one device, with any strides. None is copied.
    Vectors and batches mean what they do in `numpy.matmul`, and `bias` and `add` broadcast to the result.

    Args:
        activation: `relu`, `gelu`, `gelu-tanh`, `silu`, `sigmoid` or `tanh`; or `swiglu` or `geglu`, which
            take the first half of the columns as the gate and so halve their number.
        epilogue: An expression of `acc`, the bare product, such as `"30 * tanh(acc * scale / 30)"`. It takes
            the place of `bias`, `activation`, `add`, `alpha` and `beta`.
        operands: The arrays and numbers that `epilogue` names.
        up: In a gated product, the weight of the up half. `b` is then the gate's alone.
        interleaved: In a gated product, takes the even columns as the gate.
        rows: The indices of the rows of `a` to multiply. One that is out of range stands for zeros.
        out: Receives the result, or as a tuple each of them. It may be `add` itself, but may overlap no
            other argument.
        out_dtype: The result's type, as a name or a framework's own. By default it is the operands', except
            that fp8 gives bfloat16, and bytes give 32-bit integers.
        tf32: Lets a float32 product keep only 10 bits of each operand's fraction.
        batch_invariant: Makes a row's bits independent of the other rows and of their number.
        plan: Fixes some of the kernel's choices, such as `"atom=mma,stages=3"`.

    Returns:
        `out`, or a new contiguous array of `a`'s kind; a tuple if `epilogue` has several results.

    Raises:
        TypeError: An argument is not an array, or its elements are of an unsupported type.
        ValueError: The shapes, devices or options do not fit together.
        NotImplementedError: The device or the plan cannot serve this product.
    """
    options = (activation, alpha, beta, epilogue, tf32, batch_invariant, False, plan)
    operands = _with_keywords(operands, up, interleaved, rows)
    return _product(a, b, False, bias, add, operands, out, out_dtype, options)


def linear(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    constant_weight: bool = False,
    activation: str | None = None,
    add: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    up: Any = None,
    interleaved: bool = False,
    rows: Any = None,
    out: Array | tuple[Array, ...] | None = None,
    out_dtype: Any = None,
    tf32: bool = False,
    batch_invariant: bool = False,
    plan: str | None = None,
) -> Array | Any:
    """Computes `matmul(x, weight.T, bias=bias, ...)` for a `weight` of shape [N, K].

    `weight` and `up` may be `QuantizedWeight`s. The product then has the type of `x`.

    Args:
        constant_weight: Promises that no earlier kernel in the stream is still writing `weight`, which lets
            this one start to load it early.
    """
    options = (activation, alpha, beta, epilogue, tf32, batch_invariant, constant_weight, plan)
    operands = _with_keywords(operands, up, interleaved, rows)
    return _product(x, weight, True, bias, add, operands, out, out_dtype, options)


def scaled_mm(a: Array, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, **keywords: Any) -> Array | Any:
    """Computes `matmul(a * scale_a, b * scale_b, ...)` for `a` and `b` of fp8, or both of int8.

    The result is bfloat16 unless `out_dtype` says otherwise. Every keyword of `matmul` works here.

    Args:
        scale_a: float32: one element, [M, 1], or [M, ⌈K/128⌉] for blocks of 1 x 128.
        scale_b: float32: one element, [1, N], or [⌈K/128⌉, ⌈N/128⌉] for blocks of 128 x 128.
    """
    if scale_a is None or scale_b is None:
        raise TypeError("a scaled product needs both scale_a and scale_b")
    if getattr(scale_a, "ndim", None) == 1:
        scale_a = scale_a[:, None]
    keywords["operands"] = {**(keywords.get("operands") or {}), ":scale_a": scale_a, ":scale_b": scale_b}
    return matmul(a, b, bias=bias, **keywords)


def grouped_mm(
    a: Array,
    b: Any,
    offs: Any,
    bias: Any = None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    **keywords: Any,
) -> Array | Any:
    """Multiplies each group of the rows of `a`, which is [M, K], by its own matrix of `b`, which is [G, K, N].

    Every keyword of `matmul` works here. The arrays that an epilogue names broadcast to [G, M, N].

    Args:
        b: May also be a `QuantizedWeight` of shape [G, N, K]. Then `constant_weight` works too.
        offs: G of int32 on the same device, which the host never reads. Group `g` has the rows from
            `offs[g - 1]`, or 0, up to `offs[g]`. The rows after the last are not written.
        bias: [N], or [G, N] for one for each group.
        scale_a: As for `scaled_mm`.
        scale_b: As for `scaled_mm` after an axis of G; or [G, N].
    """
    bias, scale_b = (x[:, None] if getattr(x, "ndim", None) == 2 else x for x in (bias, scale_b))
    keywords["operands"] = {**(keywords.get("operands") or {}), ":offs": offs}
    if scale_a is not None or scale_b is not None:
        return scaled_mm(a, b, scale_a, scale_b, bias, **keywords)
    if isinstance(b, QuantizedWeight):
        return linear(a, b, bias, **keywords)
    return matmul(a, b, bias=bias, **keywords)


def warmup(weight: Any, max_m: int = 8192, *, dtype: Any = None, **keywords: Any) -> None:
    """Compiles what `linear(x, weight, **keywords)` needs for any `x` of up to `max_m` rows. It runs nothing.

    Args:
        dtype: The type of `x`, if it is not the weight's.
    """
    is_quantized = isinstance(weight, QuantizedWeight)
    like = weight.data if is_quantized else weight
    framework = _frameworks.of(like, "weight")
    if max_m < 1:
        raise ValueError(f"max_m is {max_m}, but must be at least 1")
    if dtype is None:
        dtype = _native.describe(weight.description, weight.nbytes)[0] if is_quantized else weight.dtype
    x = framework.empty(like, (max_m, weight.shape[-1]), _native.standard_name(_frameworks.type_name(dtype)))
    keywords["operands"] = {**(keywords.get("operands") or {}), ":warmup": 1}
    linear(x, weight, **keywords)


def _with_keywords(
    operands: Mapping[str, Any] | None, up: Any, interleaved: bool, rows: Any
) -> Mapping[str, Any] | None:
    """These keywords travel among the operands, under names that no expression can spell."""
    if up is None and rows is None and not interleaved:
        return operands
    keywords = {":up": up, ":interleaved": 1 if interleaved else None, ":rows": rows}
    if isinstance(up, QuantizedWeight):
        keywords.update({":up": up.data, ":up is " + up.description: 1})
    return {**(operands or {}), **{name: x for name, x in keywords.items() if x is not None}}


def _product(
    a: Any,
    b: Any,
    is_linear: bool,
    bias: Any,
    add: Any,
    operands: Mapping[str, Any] | None,
    out: Any,
    out_dtype: Any,
    options: "_native.Options",
) -> Any:
    if out_dtype is not None:
        out_dtype = _frameworks.type_name(out_dtype)
    if type(b) is QuantizedWeight:
        if not is_linear:
            raise TypeError("b is a QuantizedWeight, which is [N, K]; give it to linear")
        b, operands = b.data, {**(operands or {}), ":b is " + b.description: 1}
    if hasattr(a, "__torch_function__") and not (operands and ":warmup" in operands):
        import warploom._pytorch as pytorch

        return pytorch.product(a, b, is_linear, bias, add, operands, out, out_dtype, options)
    framework = _frameworks.of(a, "x" if is_linear else "a")
    return _native.product(framework, a, b, is_linear, bias, add, operands, out, out_dtype, options)
