"""The arrays that an epilogue reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from warploom.torch._compile.frames import COORDINATES, Frame
from warploom.torch._compile.graph import Emitter, identity, value
from warploom.torch._compile.inductor import same
from warploom.torch._compile.terms import Term, term, walk


class InexpressibleError(Exception):
    """The epilogue language cannot say a node. The message tells why."""


@dataclass(frozen=True)
class Operand:
    name: str
    node: Node
    #: For each axis of the array that the product is given, the axes of `node` that it joins.
    groups: list[list[int]]
    #: Whether the epilogue indexes it. Otherwise it broadcasts to the result.
    is_table: bool

    def array(self, emit: Emitter) -> Node:
        return emit.grouped(self.node, self.groups)


class Operands:
    """The operands of a product whose result has the frame `whole`."""

    def __init__(self, whole: Frame) -> None:
        self._extents = {name: whole.extent(name) for name in COORDINATES[-len(whole.axes) :]}
        self._terms: dict[Any, Term] = {}
        self._operands: dict[Term, Operand] = {}

    def read(self, node: Node, frame: Frame) -> Term:
        """The term for an element of `node`, which lies in the result as `frame` says."""
        key = identity(node), repr(frame.axes)
        if key not in self._terms:
            self._terms[key] = self._add(node, frame)
        return self._terms[key]

    def used_by(self, terms: Iterable[Term]) -> list[Operand]:
        return [self._operands[each] for each in walk(terms) if each in self._operands]

    def offset(self, frame: Frame, strides: dict[int, int]) -> Term:
        """The sum of an element's indices along some axes of `frame`, each times its entry in `strides`."""
        total = None
        for at, stride in strides.items():
            if (coordinate := frame.axes[at].coordinate) is not None:
                if (index := frame.axes[at].place(self._extents[coordinate])) is None:
                    raise InexpressibleError("its indices depend on a dynamic size")
                index = index if stride == 1 else index * stride
                total = index if total is None else total + index
        return total or term("0")

    def _add(self, node: Node, frame: Frame) -> Term:
        name, groups = f"x{len(self._operands)}", {each: frame.along(each) for each in self._extents}
        present = [each for each, axes in groups.items() if axes]
        if all(same(frame.extent(each), self._extents[each]) for each in present):
            # Leading axes of one element may stay or go, as in any broadcast.
            needed = len(groups) - [*groups].index(present[0]) if present else 0
            count = max(needed, min(value(node).dim(), len(groups)))
            read, operand = term(name), Operand(name, node, [*groups.values()][len(groups) - count :], False)
        elif "batch" in present:
            raise InexpressibleError("an operand varies along only some of a batch's or a matrix's axes")
        else:
            indices = [self._index(frame, each) for each in present]
            read = term(f"{name}[{', '.join(['{}'] * len(indices))}]", *indices)
            operand = Operand(name, node, [groups[each] for each in present], True)
        self._operands[read] = operand
        return read

    def _index(self, frame: Frame, coordinate: str) -> Term:
        """An element's index in a table whose axis joins those of `frame` that move along `coordinate`."""
        runs = frame.permuted(frame.along(coordinate)).runs()
        strides = {at: math.prod(x.size for x in runs[at + 1 :]) for at in range(len(runs))}
        if not all(isinstance(stride, int) for stride in strides.values()):
            raise InexpressibleError("its indices depend on a dynamic size")
        return self.offset(Frame(tuple(runs)), strides)
