"""The one description of a product, which every caller builds and the native module reads."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    """The keywords that every product takes. `warploom.matmul` explains them."""

    activation: str | None
    add: Any
    alpha: float
    beta: float
    epilogue: str | None
    operands: Mapping[str, Any] | None
    up: Any
    interleaved: bool
    rows: Any
    out: Any
    out_dtype: Any
    tf32: bool
    activations: str | None
    batch_invariant: bool
    plan: str | None


class Request(Keywords, total=False):
    """A product. Only `a` and `b` must be there, and a call pays only for the entries that it has."""

    a: Any
    b: Any
    #: Whether a plain `b` and `up` are [N, K].
    is_linear: bool
    bias: Any
    scale_a: Any
    scale_b: Any
    offs: Any
    constant_weight: bool
    #: Whether `out` is uninitialised, so that what the product does not write must be cleared.
    out_is_new: bool
    #: Whether the number of rows never changes, so that a kernel may be chosen for it alone.
    fixed_size: bool
    #: The further products of a sum, each `(a, b)` or `(a, b, up)`.
    terms: list[tuple[Any, ...]] | None


#: What a missing entry stands for, where that is not `None`.
SWITCHES = dict.fromkeys(["interleaved", "tf32", "batch_invariant", "constant_weight"], False)
_DEFAULTS = {"alpha": 1.0, "beta": 1.0, **SWITCHES}

_KEYWORDS = {*Keywords.__annotations__}


def expect_keywords(function: str, keywords: Mapping[str, Any], *further: str) -> None:
    """Refuses any of a call's `keywords` that is neither in `Keywords` nor among `further`."""
    for name in keywords:
        if name not in _KEYWORDS and name not in further:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")


def show_keywords(function: Function) -> Function:
    """Makes `help` and `inspect.signature` list each of `Keywords` in place of `function`'s `**keywords`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=kind)
        for name, kind in Keywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *listed])
    del function.__annotations__["keywords"]
    function.__annotations__.update(Keywords.__annotations__)
    return function


def is_basic(request: Request) -> bool:
    """Whether `request` asks for no more than `activation(alpha * a @ b + beta * add + bias)`."""
    for name in request:
        if name in _BEYOND_BASIC and request.get(name) is not None:
            return False
    return not request.get("operands") and not request.get("interleaved")


_BEYOND_BASIC = {"up", "rows", "scale_a", "offs", "epilogue", "activations", "terms"}


def outputs(request: Request) -> tuple[Any, ...]:
    """The arrays of the request's `out`."""
    out = request.get("out")
    return () if out is None else out if isinstance(out, tuple) else (out,)
