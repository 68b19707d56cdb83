"""Gathers products of one A, such as the queries, keys and values, into one launch.

So too products that are alike, and too small to fill a GPU apart, such as the gradients of their weights.
"""

from collections.abc import Hashable

from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.graph import Hoister, identity, nbytes, value
from warploom.torch._compile.inductor import hint
from warploom.torch._compile.product import Product, product_of, products

#: The parameters of more would not fit one launch on Hopper.
_MOST_SIBLINGS = 4
#: A result of this many elements gives half of an H100's SMs a tile of 128 x 128 each.
_SMALL_RESULT = 66 * 128 * 128
#: A product passes others only if its results are this many times smaller than what it reads: they then live longer.
_SMALL_SHARE = 8


def gather_siblings(graph: Graph) -> list[list[Node]]:
    """The products of `graph` by launch, in order. All that a launch reads is moved in front of its first product."""
    launches: list[list[Node]] = []
    latest: dict[Hashable, list[Node]] = {}
    for node in products(graph):
        keys = _families(product_of(node))
        candidates = (latest[key] for key in keys if key in latest)
        launch = next((each for each in candidates if _joins(node, each, each is launches[-1])), None)
        if launch is None:
            launches.append(launch := [])
        launch.append(node)
        latest |= dict.fromkeys(keys, launch)
    return launches


def _families(product: Product) -> list[Hashable]:
    """The keys that `product` shares with those that could be its siblings."""
    a = value(product.a)
    if not product.is_plain or product.up or not machine.joins_products(a):
        return []
    # A description's second word is the format.
    weights = [
        x.b.description.split()[1] if x.b.description else machine.layout(value(x.b.array))
        for x in product.pairs
    ]
    inputs = [(str(value(x.a).shape), machine.layout(value(x.a))) for x in product.pairs]
    kind = a.device, a.dtype, *weights, *inputs
    is_small = product.rows * hint(product.b.columns) <= _SMALL_RESULT
    return [(kind, identity(product.a)), *([kind] if is_small else [])]


def _joins(node: Node, launch: list[Node], is_last: bool) -> bool:
    """Brings the inputs of `node` in front of `launch`, if it can join that. `is_last` is whether none lies between."""
    hoister, inputs = Hoister(launch[0]), node.all_input_nodes
    may_move = is_last or _SMALL_SHARE * nbytes(node) <= sum(map(nbytes, inputs))
    if len(launch) == _MOST_SIBLINGS or not may_move or not all(map(hoister.can_hoist, inputs)):
        return False
    hoister.hoist(inputs)
    return True
