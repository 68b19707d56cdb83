"""Joins products that are added into one sum along K, as for the gradient of a shared input and for LoRA."""

import torch
from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.graph import (
    CAST,
    RESHAPES,
    Emitter,
    argument,
    calling,
    nbytes,
    replace,
    sole_user,
    value,
)
from warploom.torch._compile.inductor import aten, forbid_recomputing, hint, same, trades_time_for_memory
from warploom.torch._compile.product import Pair, Product, pending, producer, product_of, update
from warploom.torch._compile.scales import constant_factor
from warploom.torch._compile.take import is_product

#: One kernel on Hopper takes no more.
_MOST_TERMS = 7
#: A product waits for no more other products than this, since its operands stay in memory meanwhile.
_FURTHEST = 24
#: A term's constant factor goes onto its A, if that has this many times fewer columns than the result.
_THIN = 4


def join_sums(graph: Graph) -> None:
    for node in calling(graph, aten.add.Tensor):
        left, right = argument(node, 0), argument(node, 1)
        is_plain = (
            not node.kwargs and isinstance(left, Node) and isinstance(right, Node) and left is not right
        )
        if is_plain and not _join(node, left, right):
            _join(node, right, left)


def save_sums(graph: Graph) -> None:
    """Has the backward pass read a product's sum with a residual, and not add the two again. `graph` holds both passes.

    PyTorch takes a product to be stored anyway. But an epilogue that adds would store it only for that.
    """
    # The products, and the reshapes of and sums with those, that have one reader.
    only_added: set[Node] = set()
    for node in [] if trades_time_for_memory(graph) else graph.nodes:
        terms, is_sum = only_added.intersection(node.all_input_nodes), node.target is aten.add.Tensor
        if is_sum and any(nbytes(x) == nbytes(node) for x in terms):
            forbid_recomputing(node)
        if sole_user(node) and (is_product(node) or (terms and (is_sum or node.target in RESHAPES))):
            only_added.add(node)


def _join(addition: Node, kept: Node, absorbed: Node) -> bool:
    """Adds the product that `absorbed` is to one that is a term of `kept`, and so removes their `addition`."""
    path, factor = _scaled_product(absorbed)
    if not path or not same(value(absorbed).shape, value(addition).shape):
        return False
    for route in _addends(kept, addition):
        node, other = route[0], path[0]
        staying, joining = product_of(node), product_of(other)
        is_thin = len(joining.pairs) == 1 and _THIN * hint(value(joining.a).shape[1]) <= hint(
            joining.b.columns
        )
        if not (_can_join(node, other) and _can_carry(route, path, addition)):
            continue
        if not _is_near(min(node, other), addition):
            continue
        if factor != 1 and (not is_thin or value(joining.a).dtype == torch.float16):
            continue
        emit = Emitter(addition)
        added = joining.pairs if factor == 1 else (Pair(emit(aten.mul.Tensor, joining.a, factor), joining.b),)
        for each in route:
            addition.prepend(each)
        # Only the first weight may be quantised.
        pairs = sorted([*staying.pairs, *added], key=lambda pair: pair.b.description is None)
        update(node, staying._replace(pairs=tuple(pairs)).noting(*joining.notes))
        replace(addition, emit.cast(kept, value(addition).dtype))
        return True
    return False


def _can_carry(route: list[Node], path: list[Node], addition: Node) -> bool:
    """Whether the nodes of `route` lose nothing if they also carry the product that took `path` to `addition`."""
    own, theirs = ({value(x).dtype for x in nodes[1:]} for nodes in (route, [*path, addition]))
    is_as_precise = max(torch.finfo(x).eps for x in own) <= max(torch.finfo(x).eps for x in theirs)
    # A wider sum of two f16 results may lie beyond f16.
    has_range = torch.float16 not in own or value(addition).dtype == torch.float16
    return is_as_precise and has_range and same(value(route[-1]).stride(), value(addition).stride())


def _scaled_product(node: Node) -> tuple[list[Node], float]:
    """The nodes from a product to `node`, if they only reshape, cast and scale it and have no other reader."""
    path, factor = [node], 1.0
    while sole_user(path[0]) and not producer(path[0]):
        if found := constant_factor(path[0]):
            factor *= found[1]
        elif not _keeps_values(path[0]):
            return [], factor
        path.insert(0, argument(path[0], 0))
    first = producer(path[0])
    return ([first, *path] if first and sole_user(path[0]) else []), factor


def _addends(node: Node, user: Node) -> list[list[Node]]:
    """For each product that is a term of `node`, and that nothing but `user` depends on, the nodes from it to `node`."""
    if not isinstance(node, Node) or sole_user(node) is not user or sum(x is node for x in user.args) != 1:
        return []
    if user.target is aten.add.Tensor and not same(getattr(value(node), "shape", ()), value(user).shape):
        return []
    if first := producer(node):
        return [[first, node]]
    if _keeps_values(node) or (node.target is aten.add.Tensor and not node.kwargs):
        inputs = node.args[:1] if _keeps_values(node) else node.args
        return [[*route, node] for x in inputs for route in _addends(x, node)]  # type: ignore[arg-type]
    return []


def _keeps_values(node: Node) -> bool:
    is_float_cast = node.target is CAST and value(node).dtype in (
        torch.float32,
        torch.float16,
        torch.bfloat16,
    )
    return is_float_cast or node.target is aten.reshape.default


def _can_join(first: Node, second: Node) -> bool:
    staying, joining = product_of(first), product_of(second)
    pairs = [*staying.pairs, *joining.pairs]
    if not (staying.is_plain and joining.is_plain and same(value(first)[0].shape, value(second)[0].shape)):
        return False
    if len(pairs) > _MOST_TERMS or sum(pair.b.description is not None for pair in pairs) > 1:
        return False
    is_alike = value(staying.a).dtype == value(joining.a).dtype and staying.entries.get(
        "tf32"
    ) == joining.entries.get("tf32")
    return is_alike and machine.joins_products(value(staying.a)) and _share_a_kernel(staying, joining)


def _share_a_kernel(staying: Product, joining: Product) -> bool:
    """Whether one K loop can load all terms. If not, a GPU passes partial sums through memory, which gains nothing."""
    if value(staying.a).is_cpu:
        return True
    if staying.b.description or joining.b.description:
        return False
    layouts = [
        [machine.layout(value(x)) for x in (product.a, product.b.array)] for product in (staying, joining)
    ]
    return layouts[0] == layouts[1] and None not in layouts[0]


def _is_near(first: Node, last: Node) -> bool:
    count, node = 0, first
    while node is not last and count <= _FURTHEST:
        count, node = count + (node.target is pending), node.next
    return node is last
