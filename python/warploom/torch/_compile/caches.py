"""Writes into a graph's input at positions along one axis, as into a cache of keys and values."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from warploom.torch._compile.graph import Emitter, argument, calling, consumers, identity, value
from warploom.torch._compile.inductor import aten, prims, same

_KEY = "warploom_cache_axis"


class CacheWrite(NamedTuple):
    cache: Node
    axis: int
    #: A vector of integers, each within the axis.
    positions: Node
    values: Node


def cache_write(node: Node) -> CacheWrite | None:
    """What `node` writes, if `mark_cache_writes` has found that an epilogue could."""
    if (axis := node.meta.get(_KEY)) is None:
        return None
    return CacheWrite(argument(node, 0), axis, argument(node, 1)[axis], argument(node, 2))


def mark_cache_writes(graph: Graph) -> None:
    """Finds the writes that can be made in place, and gives each positions that Inductor has checked.

    An address map would drop a position that is out of range, where PyTorch reports a full cache. Reading the
    positions from `arange(length)` keeps that report, and turns negative ones round.
    """
    checked: dict[Any, Node] = {}
    for node in calling(graph, aten.index_put.default):
        if (axis := _axis(node)) is None:
            continue
        cache, indices = value(argument(node, 0)), argument(node, 1)
        key = identity(indices[axis]), cache.shape[axis]
        if key not in checked:
            emit = Emitter(node)
            options = {"dtype": torch.int64, "device": cache.device, "requires_grad": False}
            every = emit(prims.iota.default, cache.shape[axis], start=0, step=1, **options)
            checked[key] = emit(aten.index.Tensor, every, [indices[axis]])
        node.update_arg(1, [*indices[:axis], checked[key]])
        node.meta[_KEY] = axis


def _axis(node: Node) -> int | None:
    """The one axis along which the `index_put` at `node` overwrites part of a graph's input, if that is all it does."""
    cache, indices, values = (argument(node, index) for index in range(3))
    others = [user for user in cache.users if user is not node]
    is_in_place = [(x.target, x.args) for x in others] == [(aten.copy_.default, (cache, node))]
    if cache.op != "placeholder" or not is_in_place or argument(node, 3) or node.kwargs:
        return None
    # What the user gets must not share the input's memory.
    if any(x.op == "output" for x in consumers(node)) or any(indices[:-1]) or indices[-1] is None:
        return None
    target, positions, axis = value(cache), value(indices[-1]), len(indices) - 1
    if not all(isinstance(size, int) for size in target.shape) or not target.is_contiguous():
        return None
    if positions.dim() != 1 or positions.dtype != torch.int64 or positions.device != target.device:
        return None
    shape = [*target.shape[:axis], positions.shape[0], *target.shape[axis + 1 :]]
    return axis if same([*value(values).shape], shape) and value(values).dtype == target.dtype else None
