"""Splits a product whose columns are a gate and an up, as in Phi-3 and in most experts, into one for each.

The two weights are views of the one, and `fuse` then pairs them as it does those of Llama.
"""

import itertools

from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.elementwise import operation_of
from warploom.torch._compile.graph import Emitter, argument, half_of, reads_strides, replace, value
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.outputs import is_aliased, must_keep_layout
from warploom.torch._compile.product import Pair, Product, Weight, add, product_of, products, result_of

#: Halves of a multiple of this many columns can be stored side by side.
_SAVED_UNIT = 8


def split_halves(graph: Graph) -> None:
    for node in [] if reads_strides(graph) else products(graph):
        product = product_of(node)
        if product.b.description or product.divides_k or "scale_a" in product.entries:
            continue
        chain = _chain(result_of(node))
        halves = _halves(chain[-1])
        if len(halves) != 2 or not _elementwise_after(halves[0]) & _elementwise_after(halves[1]):
            continue
        if any(map(is_aliased, chain)) or any(map(must_keep_layout, halves)):
            continue
        saved = [x for x in chain if any(user.op == "output" for user in x.users)]
        if saved and not _can_store_whole(product, saved):
            continue
        sides = [_half_of_chain(product, chain, half, side) for side, half in enumerate(halves)]
        for half, side in zip(halves, sides, strict=True):
            replace(half, side[chain[-1]])
        # The backward pass reads the whole, into which the launch then stores its two halves.
        output = Emitter(graph.find_nodes(op="output")[0])
        for each in saved:
            replace(each, output(aten.cat.default, [side[each] for side in sides], -1))


def _can_store_whole(product: Product, saved: list[Node]) -> bool:
    """Whether the two halves of `product` can be stored side by side for the graph's outputs `saved`."""
    whole = value(saved[0])
    is_suited = len(saved) == 1 and whole.is_contiguous() and whole.shape[-1] // 2 % _SAVED_UNIT == 0
    return is_suited and product.is_plain and machine.joins_products(value(product.a))


def _half_of_chain(product: Product, chain: list[Node], half: Node, side: int) -> dict[Node, Node]:
    """Adds, in front of `half`, each node of `chain` for one `side` of the columns of `product`."""
    emit, width = Emitter(half), value(half).shape[-1]
    b = Weight(_columns(emit, product.b.array, side, width))
    new = {chain[0]: add(emit, product._replace(pairs=(Pair(product.a, b),)))[0]}
    for previous, step in itertools.pairwise(chain):
        if step.target is aten.reshape.default:
            new[step] = emit(step.target, new[previous], [*argument(step, 1)[:-1], width])
        else:
            others = {x: _columns(emit, x, side, width) for x in step.all_input_nodes if x is not previous}
            new[step] = emit.again(step, others | {previous: new[previous]})
    return new


def _chain(result: Node) -> list[Node]:
    """`result`, and the reshapes and element-wise nodes that follow it alone and keep its columns."""
    chain = [result]
    while len(users := _readers(chain[-1])) == 1:
        (user,) = users
        if user.target is aten.reshape.default:
            keeps_columns = same(value(user).shape[-1:], value(result).shape[-1:])
        else:
            keeps_columns = operation_of(user) is not None and same(value(user).shape, value(chain[-1]).shape)
        if not keeps_columns:
            break
        chain.append(user)
    return chain


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if user.op != "output"]


def _halves(whole: Node) -> list[Node]:
    """The first half of the columns of `whole` and the second, if no other operator reads it."""
    readers = [
        x
        for user in _readers(whole)
        for x in (user.users if isinstance(value(user), (list, tuple)) else [user])
    ]
    found = [half_of(x) for x in readers]
    last = value(whole).dim() - 1
    if sorted(half[1:] for half in found if half) != [(last, 0), (last, 1)] or len(found) != 2:
        return []
    return readers if found[0] and found[0].side == 0 else readers[::-1]


def _elementwise_after(node: Node) -> set[Node]:
    found, remaining = set(), [node]
    while remaining:
        users = [x for x in remaining.pop().users if x not in found and operation_of(x)]
        found.update(users)
        remaining += users
    return found


def _columns(emit: Emitter, node: Node, side: int, width: int) -> Node:
    """One half of the last axis of `node`, or all of `node` if it broadcasts along that."""
    if not same(value(node).shape[-1:], (2 * width,)):
        return node
    return emit(aten.slice.Tensor, node, value(node).dim() - 1, side * width, (side + 1) * width)
