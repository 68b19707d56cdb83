"""Racing two products on a GPU by the method of `warploom bench`, in docs/benchmark.md."""

import math
import random
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

TURN_MILLISECONDS = 1.4

Operands = tuple[Tensor, ...]
Product = Callable[..., Tensor]


class Turn:
    """A CUDA graph of whole rotations through some sets of operands."""

    def __init__(self, product: Product, sets: list[Operands], rotations: int) -> None:
        self.graph, self.calls = torch.cuda.CUDAGraph(), len(sets) * rotations
        with torch.cuda.graph(self.graph):
            for _ in range(rotations):
                self.results = [product(*operands) for operands in sets]

    def take(self, replays: int = 1) -> Callable[[], float]:
        """Queues it, and returns what will wait for the milliseconds of one call."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()

        def milliseconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / (replays * self.calls)

        return milliseconds


def short_turn(product: Product, sets: list[Operands]) -> Turn:
    """A turn with as many rotations as take a millisecond or two."""
    product(*sets[0])
    probe = Turn(product, sets, 1)
    probe.take()
    return Turn(product, sets, math.ceil(TURN_MILLISECONDS / (probe.take()() * probe.calls)))


def race(turns: list[Turn], rounds: int, settling: float, timed: float) -> tuple[list[float], float]:
    """Each side's microseconds, and the median ratio, if each runs `settling` and then `timed` ms."""
    lengths = [turn.take()() * turn.calls for turn in turns]
    readings: list[list[Callable[[], float]]] = [[] for _ in turns]
    turns[0].take(2)
    for _ in range(rounds):
        for side in random.sample(range(len(turns)), len(turns)):
            turns[side].take(int(settling / lengths[side]))
            readings[side].append(turns[side].take(max(1, int(timed / lengths[side]))))
    times = [[reading() for reading in side] for side in readings]
    ratio = statistics.median(peer / ours for peer, ours in zip(*times, strict=True))
    return [1000 * statistics.median(side) for side in times], ratio
