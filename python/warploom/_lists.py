"""What lists mean to `matmul` and `linear`: siblings if only the weights are one, and a sum if the inputs are too."""

from typing import Any

from warploom import _frameworks
from warploom._request import Request

LISTS = (list, tuple)


def compute(request: Request, names: tuple[str, str]) -> Any:
    """Computes a `request` whose `b` is a list. `names` are what its caller calls `a` and `b`."""
    a, weights = request["a"], request["b"]
    if not weights:
        raise ValueError(f"{names[1]} is an empty list")
    if not isinstance(a, LISTS):
        return _frameworks.of(a, names[0]).siblings(_siblings(request, names[1]))
    _expect_one_each(names[0], a, names[1], weights)
    return _frameworks.of(a[0], names[0]).product(_sum(request, names[1]))


def _siblings(request: Any, name: str) -> list[Request]:
    """A request for each weight. It takes its own item of each entry that is a list, and shares the rest."""
    requests: list[Any] = [{**request} for _ in request["b"]]
    for key, entry in request.items():
        if isinstance(entry, LISTS):
            _expect_one_each(key, entry, name, requests)
            for own, item in zip(requests, entry, strict=True):
                own[key] = item
    return requests


def _sum(request: Request, name: str) -> Request:
    """The request whose first term is `a` and `b`, and whose `terms` are the rest."""
    factors, ups = [request["a"], request["b"]], request.get("up")
    if ups is not None:
        _expect_one_each("up", ups if isinstance(ups, LISTS) else [ups], name, request["b"])
        factors.append(ups if isinstance(ups, LISTS) else [ups])
    first, *terms = zip(*factors, strict=True)
    entries: Any = dict(zip(("a", "b", "up")[: len(first)], first, strict=True))
    return {**request, **entries, "terms": terms}


def _expect_one_each(key: str, items: Any, name: str, weights: Any) -> None:
    if len(items) != len(weights):
        raise ValueError(f"{key} has {len(items)} items, but {name} has {len(weights)}")
