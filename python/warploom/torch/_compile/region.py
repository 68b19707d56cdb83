"""The nodes after a product that its epilogue could compute, each with its term."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warploom.torch._compile import activations
from warploom.torch._compile.caches import CacheWrite, cache_write
from warploom.torch._compile.elementwise import Operation, operation_of, runs_in
from warploom.torch._compile.frames import Frame
from warploom.torch._compile.graph import CAST, RESHAPES, argument, half_of, is_view, nbytes, value
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.neighbourhood import Neighbourhood
from warploom.torch._compile.operands import InexpressibleError, Operands
from warploom.torch._compile.product import TYPE_NAMES, product_of
from warploom.torch._compile.terms import PARTNER, SCATTER, Term, term
from warploom.torch._gradients import accumulator_type

#: Partners lie in one tile.
_WIDEST_GAP = 128
_MOST_STEPS = 64
#: A store of fewer adjacent bytes takes as long as one of this many.
_SECTOR_BYTES = 32
#: The coordinate that a sum keeps, and the one that it runs along.
_KEPT = {"row": "column", "column": "row"}


class Member(NamedTuple):
    """A node whose elements follow from those of the product's result."""

    frame: Frame
    #: The views that give the product's result this member's shape.
    views: tuple[Node, ...]


class End(NamedTuple):
    """A node that an epilogue can store, but from which it can compute nothing: a sum, a write into a cache, or a
    copy in another order.
    """

    term: Term
    #: The coordinate that a sum keeps.
    kept: str | None = None
    #: The sizes that give a sum or a copy its node's shape.
    sizes: tuple[Any, ...] = ()


class Region:
    """Grows from `seeds`, which are the results of the bare product at `anchor` or of a gate's and an up's."""

    def __init__(self, anchor: Node, seeds: dict[Node, Term]) -> None:
        self.product, self.seeds = product_of(anchor), seeds
        self.result = value(next(iter(seeds)))
        self.whole = Frame.of_result(self.result.shape)
        self.around = Neighbourhood(anchor, seeds)
        self.operands = Operands(self.whole)
        self.members = dict.fromkeys(seeds, Member(self.whole, ()))
        self.ends: dict[Node, End] = {}
        #: The members and the ends that compute something, in order.
        self.steps: list[Node] = []
        #: The nodes that read members but cannot be taken, with the reason.
        self.stops: dict[Node, str] = {}
        self._terms: dict[tuple[Node, int], Term] = {(node, 0): each for node, each in seeds.items()}

        reached = {*seeds, *self.around.after}
        for node in self.around.after:
            half = half_of(node)
            parents = [half.whole] if half else [x for x in node.all_input_nodes if x in reached]
            if self._rounds_column_sum(node):
                self.ends[node] = self.ends[argument(node, 0)]
                self.steps.append(node)
            elif all(x in self.members for x in parents) and len(self.steps) < _MOST_STEPS:
                try:
                    self._admit(node, parents)
                except InexpressibleError as reason:
                    self.members.pop(node, None)
                    self.stops[node] = str(reason)

    def term(self, node: Node, side: int = 0) -> Term:
        """The term of a member or an end. One with only half of the columns is evaluated in those of `side`."""
        if node in self.ends:
            return self.ends[node].term
        key = node, side if self.members[node].frame.gap else 0
        if key not in self._terms:
            self._terms[key] = self._member_term(*key)
        return self._terms[key]

    # Admitting nodes

    def _rounds_column_sum(self, node: Node) -> bool:
        end = self.ends.get(argument(node, 0)) if node.target is CAST else None
        return end is not None and end.kept == "column" and value(node).dtype in TYPE_NAMES

    def _admit(self, node: Node, parents: list[Node]) -> None:
        parent = self.members[parents[0]]
        if is_view(node):
            if member := self._view(node, parent):
                self.members[node] = member
            return
        if not all(parent.frame.matches(self.members[x].frame) for x in parents):
            raise InexpressibleError("it joins different elements of the product")
        if write := cache_write(node):
            self.ends[node] = self._scatter(write, parent.frame)
        elif node.target is aten.clone.default and not parent.frame.is_in_order:
            self.ends[node] = self._rearranged(node, parent.frame)
        elif not runs_in(node, accumulator_type(self.result.dtype)):
            raise InexpressibleError("it runs in another type")
        elif node.target in (aten.sum.dim_IntList, aten.mean.dim):
            self.ends[node] = self._sum(node, parent)
        else:
            admit = self._rejoined if node.target is aten.cat.default else self._elementwise
            self.members[node] = admit(node, parent)
            self.term(node)
        self.steps.append(node)

    def _view(self, node: Node, parent: Member) -> Member | None:
        if half := half_of(node):
            frame = parent.frame.halved(half.axis)
            is_legal = frame and frame.gap <= _WIDEST_GAP and frame.gap.bit_count() == 1
            return Member(frame, parent.views) if frame and is_legal else None
        if parent.frame.gap:
            return None
        if node.target is aten.permute.default:
            return Member(parent.frame.permuted(argument(node, 1)), (*parent.views, node))
        # `matmul` expands its operands even to the shapes that they have.
        if node.target is aten.expand.default and same(value(node).shape, value(argument(node, 0)).shape):
            return parent
        frame = parent.frame.reshaped(value(node).shape) if node.target in RESHAPES else None
        return Member(frame, (*parent.views, node)) if frame else None

    def _elementwise(self, node: Node, parent: Member) -> Member:
        if operation_of(node) is None:
            raise InexpressibleError("an epilogue cannot compute it")
        if not all(
            same(value(node).shape, value(x).shape) for x in node.all_input_nodes if x in self.members
        ):
            raise InexpressibleError("it broadcasts the product")
        return parent

    def _rejoined(self, node: Node, parent: Member) -> Member:
        """The member for a concatenation of two halves, as in a rotary embedding."""
        pieces = argument(node, 0)
        frame = parent.frame.doubled(argument(node, 1, 0) % value(node).dim())
        if len(pieces) != 2 or not all(x in self.members for x in pieces) or frame is None:
            raise InexpressibleError("it is not of two halves of the same columns")
        return Member(frame, parent.views)

    def _sum(self, node: Node, parent: Member) -> End:
        frame, count = parent.frame, self.result.shape[-1]
        given = argument(node, 1) or range(len(frame.axes))
        axes = {at for at in range(len(frame.axes)) if at in given or at - len(frame.axes) in given}
        summed = axes & {*frame.order}
        kept = next((own for own, other in _KEPT.items() if summed == {*frame.along(other)}), None)
        is_reshaped = all(view.target is aten.reshape.default for view in parent.views)
        if not kept or not summed or frame.gap or not is_reshaped or not self.product.is_plain:
            raise InexpressibleError("it is no sum over the rows or the columns of one matrix")
        if value(node).dtype not in TYPE_NAMES:
            raise InexpressibleError("it counts in integers")
        # A row's statistics must be those of the values that are stored beside them.
        total = self._rounded(argument(node, 0), 0) if kept == "row" else self.term(argument(node, 0))
        if node.target is aten.mean.dim:
            if kept != "row" or not isinstance(count, int):
                raise InexpressibleError("it is no mean over a fixed number of columns")
            total = total * (1 / count)
        sizes = argument(parent.views[-1], 1) if parent.views else [-1, -1]
        keeps_axes = argument(node, 2, False)
        sizes = [1 if at in axes else size for at, size in enumerate(sizes) if keeps_axes or at not in axes]
        return End(term(f"{kept}_sum({{}})", total), kept, tuple(sizes))

    def _scatter(self, write: CacheWrite, frame: Frame) -> End:
        cache = value(write.cache)
        is_whole = write.values in self.members and not frame.gap
        if not is_whole or cache.dtype not in TYPE_NAMES or not self.product.is_plain:
            raise InexpressibleError("it writes more than the product's elements")
        if frame.axes[write.axis].coordinate == "column":
            raise InexpressibleError("it moves columns")
        position = self.operands.read(write.positions, Frame((frame.axes[write.axis],)))
        others = {at: stride for at, stride in enumerate(cache.stride()) if at != write.axis}
        offset = position * cache.stride(write.axis) + self.operands.offset(frame, others)
        return End(term(SCATTER, self.term(write.values), offset))

    def _rearranged(self, node: Node, frame: Frame) -> End:
        """The end for a contiguous copy of permuted elements, as of heads that a batched product will read."""
        fake, last = value(node), frame.axes[-1]
        keeps_vectors = last.coordinate == "column" and same(last.step, 1) and not frame.gap
        is_fixed = all(isinstance(size, int) for size in fake.shape)
        is_whole = fake.is_contiguous() and fake.dtype in TYPE_NAMES and "offs" not in self.product.entries
        if not (keeps_vectors and is_fixed and is_whole and last.size * fake.itemsize % _SECTOR_BYTES == 0):
            raise InexpressibleError("it changes the layout")
        offset = self.operands.offset(frame, dict(enumerate(fake.stride())))
        return End(term(SCATTER, self.term(argument(node, 0)), offset), sizes=(*fake.shape,))

    # Making terms

    def _member_term(self, node: Node, side: int) -> Term:
        frame = self.members[node].frame
        if half := half_of(node):
            whole = self.term(half.whole)
            return whole if side == half.side else term(PARTNER, whole, frame.gap)
        if is_view(node):
            return self.term(argument(node, 0), side)
        if node.target is aten.cat.default:
            first, second = argument(node, 0)
            gap = self.members[first].frame.gap
            is_first = term("{} < {}", term("{} % {}", term("column"), 2 * gap), gap)
            return term("where({}, {}, {})", is_first, self.term(first, 0), self.term(second, 1))
        operation = operation_of(node)
        assert operation is not None
        return self._apply(operation, frame, side)

    def _apply(self, operation: Operation, frame: Frame, side: int) -> Term:
        def read(x: Any) -> Term:
            if not isinstance(x, Node):
                return term(repr(float(x)))
            if x in self.members:
                return self._rounded(x, side) if operation.reads_rounded else self.term(x, side)
            if (own := frame.broadcast_from(value(x).shape)) is None:
                raise InexpressibleError("whether an operand broadcasts depends on a dynamic size")
            return self._outside(x, own, is_exact=operation.reads_rounded)

        return activations.named(operation.build(*map(read, operation.arguments)))

    def _rounded(self, node: Node, side: int) -> Term:
        """The term of a member as it follows from the nearest members of 16 bits, once those are rounded."""
        dtype, operation = value(node).dtype, operation_of(node)
        if dtype in (torch.float16, torch.bfloat16):
            return term(TYPE_NAMES[dtype] + "({})", self.term(node, side))
        if node.target in (*RESHAPES, CAST):
            return self._rounded(argument(node, 0), side)
        if operation and not operation.reads_rounded and dtype != torch.bool:
            return self._apply(operation._replace(reads_rounded=True), self.members[node].frame, side)
        return self.term(node, side)

    def _outside(self, node: Node, frame: Frame, is_exact: bool = False) -> Term:
        """The term of a node that does not depend on the product: an operand, or an expression of some.

        If `is_exact`, no rounding to 16 bits is left out.
        """
        source = argument(node, 0)
        if node.target is aten.expand.default and (own := frame.broadcast_from(value(source).shape)):
            return self._outside(source, own, is_exact)
        if node.target in RESHAPES and (own := frame.reshaped(value(source).shape)):
            return self._outside(source, own, is_exact)
        operation = self._inlined(node)
        if operation is None:
            return self.operands.read(node, frame)
        inlined, dtype = self._apply(operation, frame, 0), value(node).dtype
        is_rounded = is_exact and dtype in (torch.float16, torch.bfloat16)
        return term(TYPE_NAMES[dtype] + "({})", inlined) if is_rounded else inlined

    def _inlined(self, node: Node) -> Operation | None:
        """The operation of a node outside the region, if computing it is no dearer than reading it."""
        if not self._is_elementwise(node):
            return None
        leaves, seen, remaining = set(), {node}, [node]
        while remaining:
            each = remaining.pop()
            if len(seen) > _MOST_STEPS:
                return None
            if self._is_elementwise(each):
                inputs = [x for x in each.all_input_nodes if x not in seen]
            elif each.target in RESHAPES:
                inputs = [x for x in each.all_input_nodes[:1] if x not in seen]
            else:
                leaves.add(each)
                continue
            seen.update(inputs)
            remaining += inputs
        is_own = node in self.around.feeders and not leaves & self.around.feeders
        return operation_of(node) if is_own or sum(map(nbytes, leaves)) <= nbytes(node) else None

    def _is_elementwise(self, node: Node) -> bool:
        return operation_of(node) is not None and runs_in(node, accumulator_type(self.result.dtype))
