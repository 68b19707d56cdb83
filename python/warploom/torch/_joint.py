"""Siblings and sums of products as operators, which take a list of requests.

A `spec` is JSON. For each request it has the arguments of `warploom::product` and then the further terms, with each
tensor and number as its place in one of the operator's lists. All requests have the first one's `a`.
"""

import functools
import json
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.utils.flop_counter import register_flop_formula

from warploom import _native
from warploom._pytorch import FRAMEWORK, as_tensor, is_transformed
from warploom._request import Request, is_basic, outputs
from warploom.torch import _fakes, _gradients, _joint_gradients, _operators, _sharding
from warploom.torch._autocast import narrowed

_LISTS = "Tensor[] tensors, SymInt[] integers, float[] floats, str spec"


def compute(requests: list[Request]) -> tuple[Any, ...]:
    """Makes a call through the dispatcher, and gives the result or the tuple of results of each of `requests`."""
    a = narrowed(requests[0]["a"])
    lists: dict[str, list[Any]] = {"tensors": [], "integers": [], "floats": []}
    entries = [
        _encode(_arguments({**request, "a": a}, index), lists) for index, request in enumerate(requests)
    ]
    operands = *lists.values(), _dumps(entries)

    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in lists["tensors"])
    is_sharded = any(isinstance(x, _sharding.TENSORS) for x in lists["tensors"])
    has_gradient = all(_joint_gradients.covers(request) for request in requests)
    if is_sharded or is_transformed() or (is_recorded and not has_gradient):
        if not requests[0].get("terms"):
            return tuple(_operators.product(request) for request in requests)
        if is_basic({**requests[0], "terms": None}):
            return (_term_by_term(requests[0]),)

    counts = [_count(request.get("epilogue")) for request in requests]
    given = [_outputs(request, count) for request, count in zip(requests, counts, strict=True)]
    outs = [out for own in given for out in own]
    if any(map(scatters_into_out, requests)):
        if is_recorded:
            raise NotImplementedError("a sum that scatters into out has no gradient; use torch.no_grad()")
        # These need not write all of `out`, which may be far larger than the result, so they write in place.
        flags = [out is None for out in outs]
        new = iter(torch.ops.warploom.new_results(*operands, flags) if any(flags) else [])
        results = [next(new) if out is None else out for out in outs]
        torch.ops.warploom.products_into(results, *operands)
    else:
        results = _operators.copy_into(torch.ops.warploom.products(*operands), outs)
    flat = iter(results)
    return tuple(next(flat) if count == 1 else tuple([next(flat) for _ in range(count)]) for count in counts)


def scatters_into_out(request: Request) -> bool:
    return request.get("out") is not None and _operators.scatters(request.get("epilogue"))


def _outputs(request: Request, count: int) -> tuple[Any, ...]:
    """The tensor that is given for each of the `count` results of `request`, or `None`."""
    given = outputs(request) or (None,) * count
    if len(given) != count:
        raise ValueError(f"the product has {count} results, but out has {len(given)}")
    return given


def _term_by_term(request: Request) -> Any:
    """A basic sum as one product for each term, since those have rules for every kind of tensor and of transform."""
    first: Any = {**request}
    kept = {name: first[name] for name in ("is_linear", "alpha", "tf32", "batch_invariant") if name in first}
    for a, b in first.pop("terms"):
        dtype = _gradients.accumulator_type(a.dtype) if a.is_floating_point() else None
        term: Any = {
            **kept,
            "a": a,
            "b": b,
            "add": first.get("add"),
            "beta": first.get("beta", 1),
            "out_dtype": dtype,
        }
        first = {**first, "add": FRAMEWORK.product(term), "beta": 1}
    return FRAMEWORK.product(first)


def _arguments(request: Request, index: int) -> list[Any]:
    """What the spec holds of `request`, which is at `index` among its siblings."""
    arguments, terms = _operators.arguments_of(request), []
    for number, (a, *weights) in enumerate(request.get("terms") or [], 1):
        name, is_linear = f"b[{number}]", request.get("is_linear", False)
        described = [_operators.weight_of(weight, name, is_linear) for weight in weights]
        if any(description for _, description in described):
            raise TypeError(f"{name} is quantised, but in a sum only the first weight may be")
        terms.append([narrowed(as_tensor(a, f"a[{number}]")), *[weight for weight, _ in described]])
    a, *others = [arguments.get(name) for name in _operators.PRODUCT]
    return [None if index else a, *others, terms]


def _encode(value: Any, lists: dict[str, list[Any]]) -> Any:
    """`value` as JSON takes it. Its tensors and numbers are appended to `lists`."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, list):
        return [_encode(item, lists) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": _operators.type_name(value, "out_dtype")}
    if not isinstance(value, (Tensor, int, SymInt, float, SymFloat)):
        raise TypeError(f"an option is a {type(value).__name__}")
    name = (
        "tensors"
        if isinstance(value, Tensor)
        else "integers"
        if isinstance(value, (int, SymInt))
        else "floats"
    )
    lists[name].append(value)
    return {name: len(lists[name]) - 1}


def _decode(value: Any, lists: dict[str, Sequence[Any]]) -> Any:
    """Undoes `_encode`. As a closure it would be a cycle, which keeps the tensors until the collector runs."""
    if isinstance(value, dict):
        ((name, place),) = value.items()
        return getattr(torch, place) if name == "dtype" else lists[name][place]
    return [_decode(item, lists) for item in value] if isinstance(value, list) else value


@torch.compiler.assume_constant_result
def _dumps(entries: list[Any]) -> str:
    return json.dumps(entries)


@torch.compiler.assume_constant_result
def _count(epilogue: str | None) -> int:
    return 1 if epilogue is None else len(_native.scattered_results(epilogue))


_loads = functools.lru_cache(1024)(json.loads)


def _requests(
    tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any], spec: str
) -> list[Request]:
    """What the arguments of `warploom::products` ask for."""
    lists = {"tensors": tensors, "integers": integers, "floats": floats}
    entries = _decode(_loads(spec), lists)
    return [{**_operators.request_of([entries[0][0], *each[1:-1]]), "terms": each[-1]} for each in entries]


def _run(requests: list[Request]) -> list[Tensor]:
    results = (
        _native.siblings(FRAMEWORK, requests) if requests[1:] else [_native.product(FRAMEWORK, *requests)]
    )
    return [*chain(*[own if isinstance(own, tuple) else [own] for own in results])]


def _shapes(*operands: Any) -> list[Tensor]:
    return [result for request in _requests(*operands) for result in _fakes.results(request)]


def _new_results(*arguments: Any) -> list[Tensor]:
    """A tensor for each result that is flagged. Those that may have gaps start as zeros."""
    *operands, flags = arguments
    kinds = [(request["a"], *kind) for request in _requests(*operands) for kind in _fakes.kinds(request)]
    return [
        (a.new_zeros if has_gaps else a.new_empty)(shape, dtype=dtype)
        for a, shape, dtype, has_gaps in compress(kinds, flags)
    ]


def _run_into(results: list[Tensor], *operands: Any) -> None:
    rest = iter(results)
    _run([{**each, "out": (*islice(rest, _count(each["epilogue"])),)} for each in _requests(*operands)])


def _flops(*arguments: Any, out_val: Any) -> int:
    products: list[Any] = []
    for request in _requests(*arguments[-4:]):
        terms = [dict(zip(("a", "b", "up"), term, strict=False)) for term in request["terms"] or []]
        products += [{**request, **term, "terms": None} for term in [{}, *terms]]
    return sum(map(_fakes.flops, products))


_OPERATORS: dict[str, tuple[str, Callable[..., Any], Callable[..., Any]]] = {
    "products": (f"({_LISTS}) -> Tensor[]", lambda *operands: _run(_requests(*operands)), _shapes),
    "new_results": (f"({_LISTS}, bool[] flags) -> Tensor[]", _new_results, _new_results),
    "products_into": (f"(Tensor(a!)[] results, {_LISTS}) -> ()", _run_into, lambda *_: None),
}
for _name, _definition in _OPERATORS.items():
    _operators.define(_name, *_definition)
for _name in ("products", "products_into"):
    register_flop_formula(getattr(torch.ops.warploom, _name), get_raw=True)(_flops)
_joint_gradients.register(_operators.LIBRARY, _requests)
