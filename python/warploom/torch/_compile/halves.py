"""Splits a product whose columns are a gate and an up, as in Phi-3 and in most experts, into one for each.

The two weights are views of the one, and `fuse` then pairs them as it does those of Llama.
"""

import itertools

from torch.fx import Graph, Node

from warploom.torch._compile.elementwise import operation_of
from warploom.torch._compile.graph import Emitter, argument, half_of, reads_strides, replace, sole_user, value
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.product import Pair, Weight, add, product_of, products, result_of


def split_halves(graph: Graph) -> None:
    for node in [] if reads_strides(graph) else products(graph):
        product = product_of(node)
        if product.b.description or product.divides_k or "scale_a" in product.entries:
            continue
        chain = _chain(result_of(node))
        halves = _halves(chain[-1])
        if len(halves) != 2 or not _elementwise_after(halves[0]) & _elementwise_after(halves[1]):
            continue
        for side, half in enumerate(halves):
            emit, width = Emitter(half), value(half).shape[-1]
            b = Weight(_columns(emit, product.b.array, side, width))
            (new,) = add(emit, product._replace(pairs=(Pair(product.a, b),)))
            for previous, step in itertools.pairwise(chain):
                if step.target is aten.reshape.default:
                    new = emit(step.target, new, [*argument(step, 1)[:-1], width])
                else:
                    others = {
                        x: _columns(emit, x, side, width) for x in step.all_input_nodes if x is not previous
                    }
                    new = emit.again(step, others | {previous: new})
            replace(half, new)


def _chain(result: Node) -> list[Node]:
    """`result`, and the reshapes and element-wise nodes that follow it alone and keep its columns."""
    chain = [result]
    while user := sole_user(chain[-1]):
        if user.target is aten.reshape.default:
            keeps_columns = same(value(user).shape[-1:], value(result).shape[-1:])
        else:
            keeps_columns = operation_of(user) is not None and same(value(user).shape, value(chain[-1]).shape)
        if not keeps_columns:
            break
        chain.append(user)
    return chain


def _halves(whole: Node) -> list[Node]:
    """The first half of the columns of `whole` and the second, if nothing else reads it."""
    readers = [
        x for user in whole.users for x in (user.users if isinstance(value(user), (list, tuple)) else [user])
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
