"""Reads permuted rows where the graph would add them atomically, as round the experts of a mixture.

Tokens are sorted by expert with `x[order // k]`, and put back with `y[inverse]`. Autograd knows no more of either than
that it is an index, so its gradient clears a tensor and adds each row to that. But each row is written once, or exactly
`k` times, so it can gather its own.
"""

import functools
import operator

import torch
from torch.fx import Graph, Node

from warploom.torch._compile.graph import RESHAPES, Emitter, argument, calling, replace, sole_user, value
from warploom.torch._compile.inductor import aten, prims, same
from warploom.torch._gradients import accumulator_type

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_SORTS = (aten.sort.default, aten.sort.stable)
#: Inductor itself unrolls sums of fewer terms than these. No mixture sends a token to more experts.
_UNROLLED = range(8, 17)


def gather_gradients(graph: Graph) -> None:
    """Rewrites `graph`, which holds the forward and the backward pass, and so knows where an index came from."""
    for node in calling(graph, *_PUTS):
        zeros, index, rows = argument(node, 0), _only_index(node), argument(node, 2)
        if index is None or not argument(node, 3) or not _is_float_zeros(zeros):
            continue
        order, repeats = _without_division(index)
        (count, *rest), given = value(zeros).shape, value(rows)
        is_whole = same([*given.shape], [count * repeats, *rest]) and given.dtype == value(zeros).dtype
        if not _is_permutation(order) or not is_whole or not same(value(order).shape[0], count * repeats):
            continue
        emit = Emitter(node)
        result = emit(aten.index.Tensor, rows, [_inverse(emit, order)])
        if repeats > 1:
            sizes = [emit.size(zeros, [axis]) for axis in range(1 + len(rest))]
            result = emit(aten.view.default, result, [sizes[0], repeats, *sizes[1:]])
            result = emit(aten.sum.dim_IntList, result, [1])
        # The gathered rows lie as `rows` does, and a reader may depend on the strides that it was traced with.
        replace(node, emit(aten.clone.default, result, memory_format=torch.contiguous_format))


def unroll_gathered_sums(graph: Graph) -> None:
    """Adds up a few gathered rows one by one. As a reduction, Inductor reads them at a quarter of the memory's speed."""
    for node in calling(graph, aten.sum.dim_IntList):
        grouped, fake = argument(node, 0), value(argument(node, 0))
        is_grouping = grouped.target in RESHAPES and fake.dim() == 3 and fake.is_floating_point()
        is_plain = argument(node, 1) in ([1], [-2]) and not argument(node, 2) and not node.kwargs
        if not is_grouping or not is_plain or not fake.is_contiguous():
            continue
        gathered, count = argument(grouped, 0), fake.shape[1]
        if gathered.target is not aten.index.Tensor or not sole_user(gathered) or not sole_user(grouped):
            continue
        index, is_few = _only_index(gathered), isinstance(count, int) and count in _UNROLLED
        if index is None or not is_few or not same(value(gathered).shape[1:], fake.shape[2:]):
            continue
        emit = Emitter(gathered)
        indices = emit(aten.reshape.default, index, [-1, count])
        columns = [emit(aten.select.int, indices, 1, at) for at in range(count)]
        terms = [
            emit.cast(emit(gathered.target, argument(gathered, 0), [x]), accumulator_type(fake.dtype))
            for x in columns
        ]
        total = functools.reduce(functools.partial(emit, aten.add.Tensor), terms)
        replace(node, emit.cast(total, fake.dtype))


def _only_index(node: Node) -> Node | None:
    """The index of `node`, which reads or writes by indices, if it is one vector of row numbers."""
    index, *others = argument(node, 1)
    is_vector = index is not None and value(index).dim() == 1 and value(index).dtype == torch.int64
    return index if is_vector and not others else None


def _is_float_zeros(node: Node) -> bool:
    return node.target is aten.full.default and argument(node, 1) == 0 and value(node).is_floating_point()


def _without_division(index: Node) -> tuple[Node, int]:
    """`index` as another one and the whole number by which that was divided."""
    is_quotient = index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode") is not None
    divisor = argument(index, 1)
    return (
        (argument(index, 0), divisor) if is_quotient and type(divisor) is int and divisor > 0 else (index, 1)
    )


def _is_permutation(node: Node) -> bool:
    """Whether `node` is a vector that holds each number below its length once."""
    is_order = (
        node.target is operator.getitem and argument(node, 0).target in _SORTS and argument(node, 1) == 1
    )
    return (is_order and value(node).dim() == 1) or _inverted(node) is not None


def _inverted(node: Node) -> Node | None:
    """The permutation whose inverse `node` is, by `node[permutation] = arange(n)`."""
    order = _only_index(node) if node.target in _PUTS and not argument(node, 3) else None
    if order is None or not _is_permutation(order) or value(node).dtype != torch.int64:
        return None
    places = argument(node, 2)
    counts = places.target is prims.iota.default and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    return (
        order if counts and same([value(x).shape for x in (node, places)], [value(order).shape] * 2) else None
    )


def _inverse(emit: Emitter, order: Node) -> Node:
    """The inverse of the permutation `order`, which the graph may have computed already."""
    known = _inverted(order) or next(
        (x for x in order.users if x < emit.anchor and _inverted(x) is order), None
    )
    if known:
        return known
    keywords = {
        "start": 0,
        "step": 1,
        "dtype": torch.int64,
        "device": value(order).device,
        "requires_grad": False,
    }
    places = emit(prims.iota.default, emit.size(order, [0]), **keywords)
    return emit(aten.index_put.default, places, [order], places)
