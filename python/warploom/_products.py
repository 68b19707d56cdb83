"""The public products, which hand each call to the library of its first argument."""

from typing import TYPE_CHECKING, Any, TypeVar, overload

from warploom import _frameworks, _lists, _native
from warploom._quantized import QuantizedWeight
from warploom._request import Keywords, Request, expect_keywords, show_keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


@overload
def matmul(a: Any, b: list[Any] | tuple[Any, ...], **keywords: Any) -> Any: ...
@overload
def matmul(a: Array, b: Any, *, bias: Any = None, **keywords: "Unpack[Keywords]") -> Array | Any: ...
@show_keywords  # type: ignore[misc]
def matmul(a: Array, b: Any, *, bias: Any = None, **keywords: "Unpack[Keywords]") -> Array | Any:
    """Computes `activation(alpha * a @ b + beta * add + bias)` and rounds it once.

    The arguments are NumPy, PyTorch, JAX or CuPy arrays on one device, with any strides. None is copied.
    Vectors and batches mean what they do in `numpy.matmul`, and `bias` and `add` broadcast to the result.

    With a list for `b`, it multiplies `a` by each in one launch and returns a tuple. Any other argument may then
    be a list too, with an item for each. With lists for both `a` and `b`, it adds their products in one sum.

    Args:
        activation: `relu`, `gelu`, `gelu-tanh`, `silu`, `sigmoid` or `tanh`; or `swiglu` or `geglu`, which
            take the first half of the columns as the gate and so halve their number.
        epilogue: An expression of `acc`, the bare product, such as `"30 * tanh(acc * scale / 30)"`. It takes
            the place of `bias`, `activation`, `add`, `alpha` and `beta`.
        operands: The arrays and numbers that `epilogue` names.
        up: In a gated product, the weight of the up half. `b` is then the gate's alone.
        interleaved: In a gated product, takes the even columns as the gate.
        rows: The indices of the rows of `a` to multiply. One that is out of range stands for zeros.
        out: Receives the result, or as a tuple each of them, with `None` for one that is to be new. It may be
            `add` itself, but may overlap no other argument.
        out_dtype: The result's type, as a name or a framework's own. By default it is the operands', except
            that fp8 gives bfloat16, and bytes give 32-bit integers.
        tf32: Lets a float32 product keep only 10 bits of each operand's fraction.
        activations: `"int8"` lets a product with a quantised weight round `a` to bytes, with a scale for each
            128 of a row. The CPU is then faster and less accurate. `"fp8"` lets Hopper do the like for many rows.
        batch_invariant: Makes a row's bits independent of the other rows and of their number.
        plan: Fixes some of the kernel's choices, such as `"atom=mma,stages=3"`.

    Returns:
        `out`, or a new contiguous array of `a`'s kind; a tuple if `epilogue` has several results.

    Raises:
        TypeError: An argument is not an array, or its elements are of an unsupported type.
        ValueError: The shapes, devices or options do not fit together.
        NotImplementedError: The device or the plan cannot serve this product.
    """
    if (
        type(a).__name__ == "ndarray"
        and bias is None
        and (plain := _native.plain_product(a, b, keywords)) is not None
    ):
        return plain
    is_list = isinstance(b, _lists.LISTS)
    if any(isinstance(x, QuantizedWeight) for x in b) if is_list else isinstance(b, QuantizedWeight):
        raise TypeError("b is a QuantizedWeight, which is [N, K]; give it to linear")
    if keywords:
        expect_keywords("matmul", keywords)
    request: Any = {"a": a, "b": b, "bias": bias, **keywords}
    return _lists.compute(request, ("a", "b")) if is_list else _frameworks.of(a, "a").product(request)


@overload
def linear(x: Any, weight: list[Any] | tuple[Any, ...], bias: Any = None, **keywords: Any) -> Any: ...
@overload
def linear(
    x: Array, weight: Any, bias: Any = None, *, constant_weight: bool = False, **keywords: "Unpack[Keywords]"
) -> Array | Any: ...
@show_keywords  # type: ignore[misc]
def linear(
    x: Array, weight: Any, bias: Any = None, *, constant_weight: bool = False, **keywords: "Unpack[Keywords]"
) -> Array | Any:
    """Computes `matmul(x, weight.T, bias=bias, ...)` for a `weight` of shape [N, K].

    `weight` and `up` may be `QuantizedWeight`s. The product then has the type of `x`. In a sum of
    products, only the first weight may be one.

    Args:
        constant_weight: Promises that no earlier kernel in the stream is still writing `weight`, which lets
            this one start to load it early.
    """
    request: Request = {
        "a": x,
        "b": weight,
        "is_linear": True,
        "bias": bias,
        "constant_weight": constant_weight,
    }
    if keywords:
        expect_keywords("linear", keywords)
        request.update(keywords)  # type: ignore[typeddict-item]
    if isinstance(weight, _lists.LISTS):
        return _lists.compute(request, ("x", "weight"))
    return _frameworks.of(x, "x").product(request)


def scaled_mm(a: Array, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, **keywords: Any) -> Array | Any:
    """Computes `matmul(a * scale_a, b * scale_b, ...)` for `a` and `b` of fp8, or both of int8.

    The result is bfloat16 unless `out_dtype` says otherwise. Every keyword of `linear` works here.

    Args:
        scale_a: float32: one element, [M, 1], or [M, ⌈K/128⌉] for blocks of 1 x 128.
        scale_b: float32: one element, [1, N], or [⌈K/128⌉, ⌈N/128⌉] for blocks of 128 x 128.
    """
    if isinstance(b, QuantizedWeight):
        raise TypeError("b is a QuantizedWeight, which has its own scales; give it to linear")
    return _run("scaled_mm", {"a": a, "b": b, "bias": bias, **_scales(scale_a, scale_b)}, keywords)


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

    If `b` is [K, N], the groups divide K instead, and the result is [G, M, N], as the gradient of such weights is.

    Every keyword of `linear` works here. The arrays that an epilogue names broadcast to [G, M, N].

    Args:
        b: May also be a `QuantizedWeight` of shape [G, N, K].
        offs: G of int32 on the same device, which the host never reads. Group `g` has the rows from
            `offs[g - 1]`, or 0, up to `offs[g]`. The rows after the last are zeros in a new result, and stay
            as they are in `out`.
        bias: [N], or [G, N] for one for each group.
        scale_a: As for `scaled_mm`.
        scale_b: As for `scaled_mm` after an axis of G; or [G, N].
    """
    bias, scale_b = (x[:, None] if getattr(x, "ndim", None) == 2 else x for x in (bias, scale_b))
    if offs is None:
        raise _frameworks.no_array(offs, "offs")
    scales: Request = {} if scale_a is None and scale_b is None else _scales(scale_a, scale_b)
    return _run("grouped_mm", {"a": a, "b": b, "bias": bias, "offs": offs, **scales}, keywords)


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
    if "out" in keywords:
        raise TypeError("warmup writes nothing, so it takes no out; give out_dtype")
    if not weight.shape:
        raise ValueError("weight has no axes, but must be [N, K]")
    if dtype is None:
        dtype = _native.describe(weight.description, weight.nbytes)[0] if is_quantized else weight.dtype
    expect_keywords("warmup", keywords, "bias", "constant_weight")
    request: Any = {"a": None, "b": weight, "is_linear": True, **keywords}
    _native.warmup(framework, request, dtype, (max_m, weight.shape[-1]))


def _scales(scale_a: Any, scale_b: Any) -> Request:
    if scale_a is None or scale_b is None:
        raise TypeError("a scaled product needs both scale_a and scale_b")
    return {
        "scale_a": scale_a[:, None] if getattr(scale_a, "ndim", None) == 1 else scale_a,
        "scale_b": scale_b,
    }


def _run(function: str, request: Request, keywords: Any) -> Any:
    """Computes `request` with the `keywords` of `linear` that were given to `function`."""
    expect_keywords(function, keywords, "constant_weight")
    request.update(keywords)
    return _frameworks.of(request["a"], "a").product(request)
