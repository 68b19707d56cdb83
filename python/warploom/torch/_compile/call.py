"""The one operator that a rewritten graph calls, and that Inductor prints as a prepared call.

Its `spec` is JSON: for each product a request, whose arrays are positions among the call's arguments, and the kinds of
its results. So code from the disk cache needs nothing of the process that compiled it.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom import _native
from warploom._pytorch import FRAMEWORK
from warploom._quantized import QuantizedWeight
from warploom.torch._compile import inductor
from warploom.torch._compile.product import Result, Weight, result_shape
from warploom.torch._compile.terms import ACC


def _array(entry: dict[str, Any]) -> Any:
    if "position" not in entry:
        return entry
    argument = _native.Argument(entry["position"])
    return QuantizedWeight(entry["description"], argument) if "description" in entry else argument


@functools.cache
def _products(spec: str) -> list[dict[str, Any]]:
    return json.loads(spec, object_hook=_array)


@functools.cache
def prepare(spec: str) -> _native.Prepared:
    """The function that computes `spec` from its inputs, followed by its new results."""
    requests: list[Any] = [
        {**each["request"], "out": tuple(each["request"]["out"])} for each in _products(spec)
    ]
    for request in requests:
        if "terms" in request:
            request["terms"] = [*map(tuple, request["terms"])]
    return _native.Prepared(FRAMEWORK, *requests)


def _places(spec: str) -> list[inductor.Place]:
    kinds = [kind for each in _products(spec) for kind in each["results"]]
    return [inductor.Place(x["output"], x["target"], x["piece"] and x["piece"][:3]) for x in kinds]


def _allocate(inputs: Sequence[Tensor], spec: str) -> list[Tensor]:
    outputs: list[Tensor] = []
    for each in _products(spec):
        request = each["request"]
        a, b = inputs[request["a"].position], request["b"]
        if isinstance(b, QuantizedWeight):
            weight = Weight(inputs[b.data.position], b.description)
        else:
            weight = Weight(inputs[b.position].mT if request["is_linear"] else inputs[b.position])
        shape = result_shape(a, weight, inputs[request["offs"].position] if "offs" in request else None)
        for kind in each["results"]:
            target = None if kind["target"] is None else inputs[kind["target"]]
            result = Result(ACC, getattr(torch, kind["dtype"]), kind["kept"], kind["is_padded"], target)
            if kind["output"] == len(outputs):
                outputs.append(
                    result.allocate(a, shape if kind["piece"] is None else _whole(shape, kind["piece"]))
                )
    return outputs


def _whole(shape: list[Any], piece: list[int]) -> list[Any]:
    """The shape of the concatenation that has a result of `shape` as its `piece`: an axis, a start, an end and a length."""
    axis, *_, length = piece
    return [length if at == axis % len(shape) else size for at, size in enumerate(shape)]


def _run(inputs: Sequence[Tensor], spec: str) -> list[Tensor]:
    """The operator itself changes no input. Only its lowering writes in place."""
    arguments, outputs = [*inputs], _allocate(inputs, spec)
    for output, target, piece in _places(spec):
        if target is None:
            arguments.append(inductor.aten.slice(outputs[output], *piece) if piece else outputs[output])
        else:
            arguments[target] = outputs[output].copy_(inputs[target])
    prepare(spec)(*arguments)
    return outputs


_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_LIBRARY.define("launch(Tensor[] inputs, str spec) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_LIBRARY.impl("launch", _run, "CompositeExplicitAutograd")
torch.library.register_fake("warploom::launch", _allocate, lib=_LIBRARY)
LAUNCH = torch.ops.warploom.launch.default
inductor.lower_as_direct_call(LAUNCH, lambda spec: (__name__, f"prepare({spec!r})"), _places)
