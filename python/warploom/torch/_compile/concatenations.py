"""Multiplies the pieces of a concatenation where they lie, as for the gradient of one weight for Q, K and V.

If the pieces follow one another along K, the product is a sum. If along M or N, the small results are concatenated.
"""

import functools
import itertools
import math

from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.elementwise import follows_product, operation_of
from warploom.torch._compile.graph import (
    Emitter,
    argument,
    base,
    calling,
    consumers,
    elements,
    is_loop,
    replace,
    sole_user,
    sums_columns,
    value,
)
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.product import Pair, Product, Weight, add, pending, product_of, result_of

_MOST_PIECES = 4
#: Each piece's width is a multiple of this, so that its part of a weight stays aligned.
_WIDTH_UNIT = 64
#: Results are concatenated in its place only if they have this many times fewer elements.
_SMALLER = 4
#: How many element-wise nodes may lie between a product and a piece that its epilogue is expected to compute.
_REACH = 8


def split_concatenations(graph: Graph) -> None:
    for cat in calling(graph, aten.cat.default):
        readers = [*dict.fromkeys(consumers(cat))]
        if not any(x.target is pending for x in readers) or not _has_wide_pieces(cat):
            continue
        # Pieces that are computed can be stored side by side as cheaply as apart.
        if all(_is_computed_from_product(x) for x in argument(cat, 0)):
            continue
        if not all(_can_split(x, cat) if x.target is pending else _sums_rows(x, cat) for x in readers):
            continue
        for node in readers:
            emit = Emitter(node)
            pieces = [*map(emit.matrix, argument(cat, 0))]
            if node.target is pending:
                replace(result_of(node), _split(emit, product_of(node), cat, pieces))
            else:
                sums = emit(
                    aten.cat.default, [emit(aten.sum.dim_IntList, x, [0], **node.kwargs) for x in pieces]
                )
                replace(node, emit(aten.reshape.default, sums, [*value(node).shape]))


def sink_concatenations(graph: Graph) -> None:
    """Moves an element-wise operator from a concatenation of columns onto its pieces, where an epilogue may reach it."""
    for cat in calling(graph, aten.cat.default):
        while (user := sole_user(cat)) and _may_sink(cat, user):
            emit = Emitter(user)
            cat = emit(aten.cat.default, [emit.again(user, {cat: x}) for x in argument(cat, 0)], -1)
            replace(user, cat)


def _may_sink(cat: Node, user: Node) -> bool:
    whole, pieces = value(cat), argument(cat, 0)
    if not operation_of(user) or argument(cat, 1, 0) not in (-1, whole.dim() - 1):
        return False
    others = [value(x).shape[-1:] for x in user.all_input_nodes if x is not cat]
    is_alike = same((value(user).shape, value(user).stride()), (whole.shape, whole.stride()))
    are_whole = all((value(x).dim(), value(x).dtype) == (whole.dim(), whole.dtype) for x in pieces)
    is_by_row = all(same(math.prod(columns), 1) for columns in others)
    return is_alike and are_whole and is_by_row and all(map(_is_computed_from_product, pieces))


def _is_computed_from_product(node: Node) -> bool:
    return is_loop(node) and follows_product(node, _REACH)


def _sums_rows(node: Node, cat: Node) -> bool:
    """Whether `node` is the sum of each column of `cat`, as a bias's gradient is."""
    return sums_columns(node) and _is_transposed(argument(node, 0), cat) is False


def _has_wide_pieces(cat: Node) -> bool:
    fakes, whole = [value(x) for x in argument(cat, 0)], value(cat)
    is_along_columns = whole.dim() > 1 and argument(cat, 1, 0) in (-1, whole.dim() - 1)
    are_alike = all((x.dim(), x.dtype) == (whole.dim(), whole.dtype) for x in fakes)
    if not (is_along_columns and are_alike and 1 < len(fakes) <= _MOST_PIECES):
        return False
    return all(isinstance(x.shape[-1], int) and x.shape[-1] and x.shape[-1] % _WIDTH_UNIT == 0 for x in fakes)


def _is_transposed(operand: Node, cat: Node) -> bool | None:
    """Whether `operand` is the transpose of `cat` as a matrix, or else that matrix. `None` if it is neither."""
    is_transposed = False
    while operand.target is aten.permute.default and argument(operand, 1) == [1, 0]:
        operand, is_transposed = argument(operand, 0), not is_transposed
    columns = value(operand).shape[-1]
    while operand.target is aten.reshape.default:
        operand = argument(operand, 0)
    return is_transposed if operand is cat and same(columns, value(cat).shape[-1]) else None


def _can_split(node: Node, cat: Node) -> bool:
    product = product_of(node)
    if not product.is_simple or product.b.description or base(product.a) is base(product.b.array):
        return False
    in_a, in_b = (_is_transposed(x, cat) for x in (product.a, product.b.array))
    is_small = _SMALLER * elements(node) <= elements(cat)
    is_suited = in_a is False or ((in_a is True or in_b is False) and is_small)
    return is_suited and machine.joins_products(value(product.a))


def _split(emit: Emitter, product: Product, cat: Node, pieces: list[Node]) -> Node:
    """The result of `product`, with the matrices `pieces` in place of `cat`."""
    in_a, pairs = _is_transposed(product.a, cat), functools.partial(_with_pairs, emit, product)
    if in_a is None:
        return emit(aten.cat.default, [pairs([Pair(product.a, Weight(x))]) for x in pieces], 1)
    if in_a:
        transposes = [emit(aten.permute.default, x, [1, 0]) for x in pieces]
        return emit(aten.cat.default, [pairs([Pair(x, product.b)]) for x in transposes], 0)
    ends = itertools.accumulate((value(x).shape[1] for x in pieces), initial=0)
    rows = [
        emit(aten.slice.Tensor, product.b.array, 0, start, end) for start, end in itertools.pairwise(ends)
    ]
    return pairs([Pair(a, Weight(b)) for a, b in zip(pieces, rows, strict=True)])


def _with_pairs(emit: Emitter, product: Product, pairs: list[Pair]) -> Node:
    (result,) = add(
        emit, product._replace(pairs=tuple(pairs)).noting("it reads the pieces of a concatenation")
    )
    return result
