"""Timing contenders against each other, by the method in docs/benchmark.md.

A GPU at its power limit drifts by more than any kernel's lead. So contenders take short turns in a shuffled order, and
are compared round by round.
"""

import math
import random
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

ROUNDS = 40
TURN_SECONDS = 1.4e-3
ROTATED_BYTES = 200e6
MOST_SETS = 256
#: The calls in a graph beside which the gap between two replays no longer counts.
ENOUGH_CALLS = 128

#: Waits for a turn to end, and gives the seconds of one of its calls.
Reading = Callable[[], float]


def count_sets(bytes: float) -> int:
    """How many sets of operands must take turns to miss L2, if one set and its results have this many `bytes`."""
    return min(MOST_SETS, math.ceil(ROTATED_BYTES / bytes))


class Turn(ABC):
    """Some calls of one contender, which can be made again and again."""

    #: About how long the whole turn takes.
    seconds: float
    #: About how long one of its calls takes.
    call_seconds: float

    @abstractmethod
    def take(self, repeats: int = 1) -> Reading:
        """Makes the calls `repeats` times over. The device may still be at work when this returns."""


@cache
def _capturer() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream that captures, and a graph that keeps one pool of memory alive for all later ones."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, graph


class Graph(Turn):
    """A CUDA graph that gives `call` each of `sets` as its arguments, in whole rotations that fill `seconds`."""

    def __init__(
        self, call: Callable[..., Any], sets: Sequence[Sequence[Any]] = ((),), seconds: float = TURN_SECONDS
    ) -> None:
        call(*sets[0])
        # A graph holds addresses only, so this keeps what they point to.
        self._call, self._sets, self._replays = call, sets, 1
        self._capture(1)
        self._graph.replay()
        self.call_seconds = self.take()()
        rotations = math.ceil(min(seconds / self.call_seconds, ENOUGH_CALLS) / len(sets))
        if rotations > 1:
            self._capture(rotations)
            self._graph.replay()
            self.call_seconds = self.take()()
        self._replays = max(1, round(seconds / (self.call_seconds * self._calls)))
        self.seconds = self._replays * self._calls * self.call_seconds

    def _capture(self, rotations: int) -> None:
        # `torch.cuda.graph` would hand all cached memory back to the driver, which takes longer than a race.
        stream, keeper = _capturer()
        self._graph, self._calls = torch.cuda.CUDAGraph(), rotations * len(self._sets)
        #: What the call returns for each set. Keeping these makes the outputs rotate too.
        self.results: list[Any] = [None] * len(self._sets)
        with torch.cuda.stream(stream):
            self._graph.capture_begin(keeper.pool())
            try:
                for index in [*range(len(self._sets))] * rotations:
                    self.results[index] = None
                    self.results[index] = self._call(*self._sets[index])
            finally:
                self._graph.capture_end()

    def take(self, repeats: int = 1) -> Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replays = repeats * self._replays
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()

        def reading() -> float:
            end.synchronize()
            return start.elapsed_time(end) / (1000 * replays * self._calls)

        return reading


class Calls(Turn):
    """As many plain calls of `call` as fill `seconds`, timed by the wall clock until `device` has ended them."""

    def __init__(self, call: Callable[[], Any], seconds: float, device: str = "cpu") -> None:
        self.call, self.count = call, 1
        self.synchronize = torch.get_device_module(device).synchronize
        self.call_seconds = self.take()()
        if self.call_seconds < seconds:
            self.call_seconds = self.take()()
        self.count = max(1, round(seconds / self.call_seconds))
        self.seconds = self.count * self.call_seconds

    def before(self) -> None:
        """Runs before the clock starts."""
        self.synchronize()

    def after(self) -> None:
        """Runs before the clock stops."""
        self.synchronize()

    def take(self, repeats: int = 1) -> Reading:
        self.before()
        start = time.perf_counter()
        for _ in range(repeats * self.count):
            self.call()
        self.after()
        seconds = (time.perf_counter() - start) / (repeats * self.count)
        return lambda: seconds


@dataclass(frozen=True)
class Regime:
    """The seconds for which each contender runs alone in each round: first untimed, and then timed."""

    settling: float
    timed: float


#: One turn each. All share one clock, so this counts cycles and hides energy.
INTERLEAVED = Regime(0, 0)
#: Each at its own power draw, over two periods of an H100's swing.
SUSTAINED = Regime(0.5, 1.6)


class Times(dict[str, list[float]]):
    """For each contender, the seconds of one call in each round."""

    def microseconds(self, name: str) -> float:
        return 1e6 * statistics.median(self[name])

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.microseconds)

    def ratio(self, peer: str, ours: str) -> float:
        """The median over the rounds of the time of `peer` over that of `ours`."""
        return statistics.median(x / y for x, y in zip(self[peer], self[ours], strict=True))


def race(
    turns: Mapping[str, Turn], rounds: int = ROUNDS, regime: Regime = INTERLEAVED, seconds: float = 0
) -> Times:
    """Lets each of `turns` run once in each of `rounds`, or of as many more as fill `seconds`."""
    if not turns:
        return Times()
    rounds = max(rounds, int(seconds / sum(turn.seconds for turn in turns.values())))
    readings: dict[str, list[Reading]] = {name: [] for name in turns}
    if isinstance(first := next(iter(turns.values())), Graph):
        # This keeps the GPU busy while the first timed turn is queued.
        first.take()
    for _ in range(rounds):
        for name in random.sample([*turns], len(turns)):
            turn = turns[name]
            if untimed := int(regime.settling / turn.seconds):
                turn.take(untimed)
            readings[name].append(turn.take(max(1, int(regime.timed / turn.seconds))))
    return Times({name: [reading() for reading in each] for name, each in readings.items()})


def machine() -> str:
    """The GPU and the version of PyTorch, as a heading."""
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
