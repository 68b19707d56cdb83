"""Moves a factor of an operand behind its product, where an epilogue applies it for nothing."""

import functools

import torch
from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.elementwise import follows_product, operation_of
from warploom.torch._compile.graph import (
    CAST,
    RESHAPES,
    Emitter,
    argument,
    consumers,
    sole_user,
    value,
)
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.product import (
    Pair,
    Product,
    Weight,
    pending,
    product_of,
    products,
    rescale,
)

#: A constant moves if it is within this factor of 1, so the sums keep nearly all of their range.
_FURTHEST = 256
#: With more rows than this, a norm's own kernel costs less than what it adds to two epilogues.
_MOST_FOLDED_ROWS = 64
#: How many element-wise nodes may lie between a product and the norm that it takes a part of.
_REACH = 8


def move_constants(graph: Graph) -> None:
    """`(c * x) @ w` becomes `c * (x @ w)`, and likewise for `w`, as in the backward pass of LoRA."""
    for side in (0, 1):
        for node in products(graph):
            product = product_of(node)
            scaled, views = _through_views([product.a, product.b.array][side])
            found = constant_factor(scaled)
            if found and product.is_simple and _feeds_only_products(scaled):
                plain = Emitter(node).replay(found[0], views)
                pair = Pair(product.a, Weight(plain)) if side else Pair(plain, product.b)
                rescale(node, pair, found[1], "an operand's constant factor moved behind it")


def constant_factor(node: Node) -> tuple[Node, float] | None:
    """The tensor and the moderate constant whose product `node` is, if any."""
    if node.target not in (aten.mul.Tensor, aten.mul.Scalar):
        return None
    tensor, factor = argument(node, 0), argument(node, 1)
    is_moderate = isinstance(factor, (int, float)) and 1 / _FURTHEST <= abs(factor) <= _FURTHEST
    is_alike = isinstance(tensor, Node) and value(tensor).dtype == value(node).dtype
    return (tensor, factor) if is_moderate and is_alike else None


def fold_norms(graph: Graph) -> None:
    """`(x * rsqrt(..) * gain) @ w` becomes `((x * gain) @ w) * rsqrt(..)`, if a product makes `x`.

    That product can then store `x * gain` and the sums of squares, and an RMSNorm has no kernel of its own.
    """
    unscaled: dict[Node, Node] = {}
    for node in products(graph):
        product = product_of(node)
        normed, views = _through_views(product.a)
        keeps_rows = all(x.target in RESHAPES for x in views)
        if not (keeps_rows and _may_fold(product, normed) and (found := _norm_factors(normed))):
            continue
        emit, (root, others) = Emitter(node), found
        if normed not in unscaled:
            factors = [emit.cast(x, torch.float32) for x in others]
            total = functools.reduce(functools.partial(emit, aten.mul.Tensor), factors)
            unscaled[normed] = emit.cast(total, value(normed).dtype)
        pair = Pair(emit.replay(unscaled[normed], views), product.b)
        rescale(node, pair, emit.matrix(root), "a norm's scale moved behind it")


def _may_fold(product: Product, normed: Node) -> bool:
    a = value(product.a)
    # f16 lacks the range for `x * gain`.
    has_range = a.dtype in (torch.bfloat16, torch.float32)
    pays = (
        product.rows <= _MOST_FOLDED_ROWS and machine.is_modelled(a.device) and _feeds_only_products(normed)
    )
    return product.is_simple and has_range and pays and same(value(normed).shape[-1:], a.shape[-1:])


def _norm_factors(normed: Node) -> tuple[Node, list[Node]] | None:
    """The factor of `normed` that is a row's `rsqrt`, and the others, if one of those follows from a product."""
    factors, shape = _factors(normed), value(normed).shape
    roots = [x for x in factors if x.target is aten.rsqrt.default and same(value(x).shape, (*shape[:-1], 1))]
    others = [x for x in factors if x not in roots]
    has_source = any(same(value(x).shape, shape) and follows_product(x, _REACH) for x in others)
    return (roots[0], others) if len(roots) == 1 and has_source else None


def _through_views(node: Node) -> tuple[Node, list[Node]]:
    """The tensor that `node` is a reshape or a transpose of, and the views from that to `node`."""
    views: list[Node] = []
    while node.target in RESHAPES or node.target is aten.permute.default:
        views.insert(0, node)
        node = argument(node, 0)
    return node, views


def _feeds_only_products(node: Node) -> bool:
    return all(x.target is pending for x in consumers(node))


def _factors(node: Node, is_first: bool = True) -> list[Node]:
    """The tensors whose product `node` is, through casts and multiplications that nothing else reads."""
    operation = operation_of(node)
    is_product = (
        operation
        and node.target in (CAST, aten.mul.Tensor)
        and all(isinstance(x, Node) for x in operation.arguments)
    )
    if not operation or not is_product or not (is_first or sole_user(node)):
        return [node]
    return [factor for x in operation.arguments for factor in _factors(x, False)]
