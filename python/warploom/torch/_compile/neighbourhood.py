"""The work that Inductor would do round a product, and what is left of it if an epilogue takes a part."""

import heapq
from collections.abc import Collection, Iterable

import torch
from torch.fx import Node

from warploom.torch._compile.caches import cache_write
from warploom.torch._compile.graph import (
    Hoister,
    base,
    consumers,
    elements,
    is_loop,
    is_view,
    nbytes,
    sources,
    sums_columns,
)
from warploom.torch._compile.machine import Costs

#: No search goes further than this many nodes, which keeps a graph's compile time in proportion to its size.
_REACH = 160
#: A tensor with this many times fewer elements than the product's result is a statistic or a table, and costs nothing.
_SMALL = 16


class Neighbourhood:
    """The nodes that could share a kernel with the readers of `results`, which are those of the product at `anchor`."""

    def __init__(self, anchor: Node, results: Collection[Node]) -> None:
        self.hoister = Hoister(anchor)
        self._size = max(map(elements, results))
        #: The views and loops that need nothing that comes later than the product, in order.
        self.after: list[Node] = []
        #: The loops that read those, but also wait for another library's kernel.
        self._waiting: list[Node] = []
        #: The loops that only feed `after`, such as an activation's slope.
        self.feeders: set[Node] = set()
        self._follow(results)
        self._loops = [node for node in self.after if not is_view(node)]
        self._find_feeders(results)

    def _follow(self, results: Collection[Node]) -> None:
        reached, seen = set(results), set()
        queue = sorted(user for result in results for user in result.users)
        while queue:
            node = heapq.heappop(queue)
            if node in seen or not (is_view(node) or is_loop(node)):
                continue
            seen.add(node)
            is_ready = all(x in reached or self.hoister.can_hoist(x) for x in node.all_input_nodes)
            if is_ready and len(reached) < _REACH:
                reached.add(node)
                self.after.append(node)
                for user in () if cache_write(node) else node.users:
                    heapq.heappush(queue, user)
            elif is_loop(node):
                self._waiting.append(node)

    def _find_feeders(self, results: Collection[Node]) -> None:
        kernel = set(self._loops)
        candidates = {x for node in kernel for x in sources(node)} - kernel - set(results)
        while candidates and len(self.feeders) < _REACH:
            node = max(candidates)
            candidates.remove(node)
            # The mask of a dropout is saved, but is still made in its reader's kernel.
            is_mask = is_loop(node) and getattr(node.meta["val"], "dtype", None) == torch.bool
            if is_loop(node) and all(x in kernel or (is_mask and x.op == "output") for x in consumers(node)):
                kernel.add(node)
                self.feeders.add(node)
                candidates.update(sources(node))

    def cost(self, taken: Collection[Node], operands: Iterable[Node], costs: Costs) -> float:
        """The time of Inductor's kernels, if an epilogue computes the nodes in `taken` from these `operands`.

        Inductor is taken to fuse perfectly, and to put off a node until a kernel that runs anyway needs it.
        """
        now: set[Node] = set()
        later = set(self._waiting)
        for node in reversed(self._loops):
            if node not in taken:
                is_deferred = self._is_light(node) and all(x in later for x in consumers(node))
                (later if is_deferred else now).add(node)
        early = {base(x) for x in operands if base(x) in self.feeders and not self._is_small(base(x))}
        moved = (
            sum(map(self._reads, (early, now, later))) + self._writes(early, ()) + self._writes(now, taken)
        )
        launches = costs.launch * (bool(early) + bool(now)) + costs.column_sum * sum(map(sums_columns, now))
        return costs.megabyte * moved / 1e6 + launches

    def _is_small(self, node: Node) -> bool:
        return _SMALL * elements(node) <= self._size

    def _is_light(self, node: Node) -> bool:
        """Whether another kernel can compute `node` as it reads it, which it cannot if that is a reduction."""
        return all(elements(x) <= elements(node) for x in node.all_input_nodes) and not cache_write(node)

    def _reads(self, kernel: set[Node]) -> int:
        inside, read, remaining = set(kernel), set(), [*kernel]
        while remaining:
            node = remaining.pop()
            write = cache_write(node)
            for x in [base(write.values)] if write else sources(node):
                if x in self.feeders and x not in inside:
                    inside.add(x)
                    remaining.append(x)
                elif x not in inside:
                    read.add(x)
        return sum(map(nbytes, read))

    def _writes(self, kernel: set[Node], gone: Collection[Node]) -> int:
        """The bytes that `kernel` stores for other nodes than those in `gone`, which compute them again."""
        stored = [node for node in kernel if any(x not in kernel and x not in gone for x in consumers(node))]
        return sum(nbytes(write.values if (write := cache_write(node)) else node) for node in stored)
