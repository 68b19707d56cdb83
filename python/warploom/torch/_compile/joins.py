"""Finds the concatenations that need no copy, since one launch can store all of their pieces side by side."""

from collections.abc import Collection
from typing import NamedTuple

from torch.fx import Node

from warploom.torch._compile.graph import Emitter, argument, consumers, is_loop, replace, value
from warploom.torch._compile.inductor import aten, same

#: TMA stores a piece that starts on a multiple of this many bytes.
_VECTOR_BYTES = 16


class Join(NamedTuple):
    """The node `cat`, whose pieces are reshapes of `results`. Those are then concatenated along `axis`, 0 or -1."""

    cat: Node
    results: list[Node]
    axis: int

    @property
    def sizes(self) -> list[int]:
        return [value(x).shape[self.axis] for x in self.results]

    def replace_with(self, whole: Node) -> None:
        """Gives the readers of the concatenation the tensor `whole`, which holds all the results."""
        first, emit = argument(self.cat, 0)[0], Emitter(self.cat)
        if first is not self.results[0]:
            whole = emit(aten.reshape.default, whole, [*argument(first, 1)[:-1], sum(self.sizes)])
        replace(self.cat, whole)


def join_of(cat: Node, stored: Collection[Node]) -> Join | None:
    """How `cat` follows from some of the tensors that are `stored` by one launch, if it can be stored in their place."""
    if cat.target is not aten.cat.default or not value(cat).is_contiguous():
        return None
    pieces, whole = argument(cat, 0), value(cat)
    results = [_reshaped_from(x, stored) for x in pieces]
    are_stored = all(x in stored and value(x).dtype == whole.dtype for x in results)
    if not are_stored or len({*results}) < len(pieces):
        return None
    axis, first = argument(cat, 1, 0) % whole.dim(), value(results[0])
    if axis == whole.dim() - 1:
        join = Join(cat, results, -1)
        fits = all(
            same(value(x).shape, (*first.shape[:-1], value(piece).shape[-1]))
            for x, piece in zip(results, pieces, strict=True)
        )
    else:
        join, fits = Join(cat, results, 0), axis == 0 and results == [*pieces]
    is_aligned = all(isinstance(x, int) and x and x * whole.itemsize % _VECTOR_BYTES == 0 for x in join.sizes)
    return join if fits and is_aligned else None


def may_be_strided(join: Join) -> bool:
    """Whether only Inductor's own kernels read the results of `join` apart from their concatenation."""
    readers = {x for result in join.results for x in consumers(result)}
    return all(is_loop(x) for x in readers - {join.cat})


def _reshaped_from(node: Node, stored: Collection[Node]) -> Node:
    while node not in stored and node.target is aten.reshape.default:
        node = argument(node, 0)
    return node
