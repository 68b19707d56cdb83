"""Gives each product the epilogue under which it and the work round it take the least time."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, Node

from warploom import _native
from warploom._quantized import QuantizedWeight
from warploom.torch._compile import machine
from warploom.torch._compile.caches import cache_write
from warploom.torch._compile.graph import (
    CAST,
    Emitter,
    Hoister,
    base,
    consumers,
    elements,
    erase_unused,
    identity,
    nbytes,
    reads_strides,
    value,
)
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.joins import join_of
from warploom.torch._compile.outputs import is_returned, must_keep_layout
from warploom.torch._compile.product import (
    Product,
    Result,
    Weight,
    add,
    pending,
    product_of,
    result_of,
)
from warploom.torch._compile.region import Region
from warploom.torch._compile.take import OWN
from warploom.torch._compile.terms import ACC, GATE, PARTNER, SCATTER, UP, Term, vanishes, walk

#: Within an epilogue's limits, which count some functions as several terms, and each partner's operands again.
_MOST_RESULTS, _MOST_OPERANDS, _MOST_TERMS = 8, 8, 80
#: Narrower rows than this are not worth padding.
_NARROWEST_PADDED = 256


class Fusion:
    """The epilogue that takes `steps` of `region`."""

    def __init__(self, region: Region, steps: Iterable[Node]) -> None:
        self.region = region
        self.taken = dict.fromkeys([*region.seeds, *steps])
        stored = [node for node in self.taken if any(x not in self.taken for x in consumers(node))]
        #: The nodes that others read. A kernel stores its first result fastest, so sums come last.
        self.stored = sorted(stored, key=lambda node: (node in region.ends, node in region.seeds))
        self.terms = [region.term(node) for node in self.stored]
        self.operands = region.operands.used_by(self.terms)

    def is_legal(self, keeps_strides: bool) -> bool:
        members, terms = [x for x in self.stored if x in self.region.members], [*walk(self.terms)]
        fits = len(self.stored) <= _MOST_RESULTS and len(self.operands) <= _MOST_OPERANDS
        if not fits or len(terms) > _MOST_TERMS or any(self.region.members[x].frame.gap for x in members):
            return False
        # The partner of a partner would pass through scratch memory.
        partnered = walk(each.arguments[0] for each in terms if each.form == PARTNER)
        if not self.stored or any(each.form == PARTNER for each in partnered):
            return False
        if any(keeps_strides or must_keep_layout(x) for x in members if not self._has_same_strides(x)):
            return False
        return not self.needs_zeros or all(map(vanishes, self.terms))

    @property
    def needs_zeros(self) -> bool:
        """Whether the graph may read the rows in no group, which a grouped product does not write.

        They are unspecified in PyTorch too, until a `where` replaces them.
        """
        return "offs" in self.region.product.entries and any(x.target is aten.where.self for x in self.taken)

    def _has_same_strides(self, node: Node) -> bool:
        """Whether the member `node` would be stored as it was traced."""
        order, fake = self.region.members[node].frame.order, value(node)
        strides = [math.prod(fake.shape[at] for at in order[place + 1 :]) for place in range(len(order))]
        return same([*map(fake.stride, order)], strides)

    def cost(self) -> float:
        """The microseconds that the epilogue adds to its product, and that Inductor's kernels round it take."""
        region, costs = self.region, machine.costs(self.region.result.device)
        millions = elements(next(iter(region.seeds))) / 1e6
        writes = [write for node in self.stored if (write := cache_write(node))]
        sums = sum(region.ends[node].kept is not None for node in self.stored if node in region.ends)
        moved = sum(nbytes(node) for node in self.stored if not cache_write(node))
        moved += sum(nbytes(x.values) for x in writes) + sum(nbytes(x.node) for x in self.operands)
        indexed = sum(x.form == SCATTER for x in self.terms) + sum(x.is_table for x in self.operands)
        own = costs.fused_megabyte * moved / 1e6 + costs.join * (sums > 0) + costs.launch * self.needs_zeros
        own += millions * (costs.summing * sums + costs.indexing * indexed)
        members = [x for x in self.stored if x not in region.ends]
        joined = [x for x in region.stops if join_of(x, members)]
        return own + region.around.cost({*self.taken, *joined}, (x.node for x in self.operands), costs)

    def notes(self) -> Iterator[str]:
        """What stays in a kernel of Inductor's, and why."""
        region = self.region
        declined = [_name(x) for x in region.steps if x not in self.taken and x.target is not CAST]
        if declined:
            yield f"left to Inductor, since fusing would not pay: {', '.join(dict.fromkeys(declined))}"
        for node, reason in region.stops.items():
            # Whether a concatenation stays depends on the product's siblings too.
            if node.target is not aten.cat.default:
                yield f"left to Inductor, since {reason}: {_name(node)}"


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _with_column_sums(region: Region, taken: list[Node]) -> list[Node]:
    """The steps in `taken`, the sums of columns among the others, and those that only serve these.

    A norm's backward pass needs a row's sums, and so stays Inductor's. But the gradients of its gain and bias do not.
    """
    chosen = {*taken, *(node for node, end in region.ends.items() if end.kept == "column")}
    for node in reversed(region.steps):
        if node not in region.ends and all(x in chosen for x in consumers(node)):
            chosen.add(node)
    return [node for node in region.steps if node in chosen]


def fuse_epilogues(graph: Graph, nodes: list[Node], only_their_own: bool = False) -> None:
    """Does that for the bare products at `nodes`.

    If `only_their_own`, a product gets back no more than it had before `take`, such as its bias.
    """

    def cheapest(anchor: Node, seeds: dict[Node, Term]) -> Fusion:
        """Of equals, the one that takes least. The bare product is always possible."""
        region = Region(anchor, seeds)
        steps = [*itertools.takewhile(lambda x: OWN in x.meta or not only_their_own, region.steps)]
        choices = [steps[:count] for count in range(len(steps) + 1)]
        choices += [] if only_their_own else [_with_column_sums(region, each) for each in choices]
        bare, *others = (Fusion(region, each) for each in dict.fromkeys(map(tuple, choices)))
        return min([bare, *(fusion for fusion in others if fusion.is_legal(keeps_strides))], key=Fusion.cost)

    keeps_strides = reads_strides(graph)
    absorbed: set[Node] = set()
    for node in nodes:
        if node in absorbed or not node.users or product_of(node).divides_k:
            continue
        for up in _possible_ups(node):
            fusion = cheapest(node, {result_of(node): GATE, result_of(up): UP})
            if any({GATE, UP} <= {*walk([each])} for each in fusion.terms):
                absorbed.add(up)
                _apply(node, fusion, product_of(up).b, keeps_strides)
                break
        else:
            _apply(node, cheapest(node, {result_of(node): ACC}), None, keeps_strides)


def _possible_ups(node: Node) -> Iterator[Node]:
    """The later products that could be the up half of the one at `node`."""
    gate, hoister = product_of(node), Hoister(node)
    for other in sorted({x for x in consumers(base(gate.a)) if x.target is pending and node < x}):
        up = product_of(other)
        is_alike = len(gate.pairs) == len(up.pairs) == 1 and gate.entries == up.entries and up.is_bare
        is_alike = is_alike and identity(gate.a) == identity(up.a) and "scale_a" not in gate.entries
        if is_alike and hoister.can_hoist(up.b.array) and _can_pair(gate, up.b):
            yield other


def _can_pair(gate: Product, up: Weight) -> bool:
    first, second = value(gate.b.array), value(up.array)
    if not gate.b.description or not up.description:
        is_plain = gate.b.description == up.description
        return is_plain and same((first.shape, first.stride()), (second.shape, second.stride()))
    b, other = QuantizedWeight(gate.b.description, first), QuantizedWeight(up.description, second)
    try:
        a = torch.empty(1, b.shape[-1], dtype=value(gate.a).dtype, device="meta")
        _native.signature({"a": a, "b": b, "up": other, "activation": "swiglu"})
    except (ValueError, NotImplementedError):
        return False
    return True


def _apply(node: Node, fusion: Fusion, up: Weight | None, keeps_strides: bool) -> None:
    """Replaces the bare product at `node`, and the nodes that `fusion` takes, with one product."""
    region, emit = fusion.region, Emitter(node)
    region.around.hoister.hoist([*(x.node for x in fusion.operands), *([up.array] if up else [])])
    product = region.product._replace(
        up=up,
        operands={x.name: x.array(emit) for x in fusion.operands},
        results=tuple(_result(region, x, keeps_strides) for x in fusion.stored),
        entries={**region.product.entries, **({"out_is_new": True} if fusion.needs_zeros else {})},
    )
    for old, new in zip(fusion.stored, add(emit, product.noting(*fusion.notes())), strict=True):
        old.replace_all_uses_with(_shaped_as(region, old, new))
    erase_unused(fusion.taken)


def _result(region: Region, node: Node, keeps_strides: bool) -> Result:
    dtype, columns = value(node).dtype, region.result.shape[-1]
    if node in region.ends:
        write = cache_write(node)
        return Result(region.term(node), dtype, region.ends[node].kept, target=write and write.cache)
    is_odd = isinstance(columns, int) and columns > _NARROWEST_PADDED and columns * dtype.itemsize % 16 != 0
    may_pad = is_odd and region.product.is_plain and dtype != torch.bool and not keeps_strides
    is_padded = may_pad and not is_returned(node) and not must_keep_layout(node)
    stored = torch.uint8 if dtype == torch.bool else dtype
    return Result(region.term(node), stored, is_padded=is_padded)


def _shaped_as(region: Region, old: Node, result: Node) -> Node:
    """The product's `result` in the shape and the type of `old`."""
    if old in region.seeds or cache_write(old):
        return result
    emit = Emitter(old)
    if old in region.ends:
        return emit(aten.reshape.default, result, [*region.ends[old].sizes])
    if value(old).dtype == torch.bool:
        result = emit(aten.view.dtype, result, torch.bool)
    return emit.replay(result, region.members[old].views)
