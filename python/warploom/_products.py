"""The public functions, which send each call to the library or, where PyTorch must see it, to an operator."""

from collections.abc import Mapping
from typing import Any, TypeVar

from warploom import _frameworks, _native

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

    Args:
        constant_weight: Promises that no earlier kernel in the stream is still writing `weight`, which lets
            this one start to load it early.
    """
    options = (activation, alpha, beta, epilogue, tf32, batch_invariant, constant_weight, plan)
    operands = _with_keywords(operands, up, interleaved, rows)
    return _product(x, weight, True, bias, add, operands, out, out_dtype, options)


def _with_keywords(
    operands: Mapping[str, Any] | None, up: Any, interleaved: bool, rows: Any
) -> Mapping[str, Any] | None:
    """These keywords travel among the operands, under names that no expression can spell."""
    if up is None and rows is None and not interleaved:
        return operands
    keywords = {":up": up, ":interleaved": 1 if interleaved else None, ":rows": rows}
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
    if hasattr(a, "__torch_function__"):
        import warploom._pytorch as pytorch

        return pytorch.product(a, b, is_linear, bias, add, operands, out, out_dtype, options)
    framework = _frameworks.of(a, "x" if is_linear else "a")
    return _native.product(framework, a, b, is_linear, bias, add, operands, out, out_dtype, options)
