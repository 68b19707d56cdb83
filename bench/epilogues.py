"""Times the epilogues of a transformer block against Warploom's own plain product, in bf16.

Without options it times a table of shapes on a rested card. With --random it times each epilogue on random shapes, with
B stored either way, by the method of docs/benchmark.md. A ratio is the plain product's time over the fused one's.
"""

import argparse
import random
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from method import Graph, Reading, count_sets, machine, race
from torch import Tensor

import warploom

# `x` and `y` are matrices, and `v` is a row.
EPILOGUES = {
    "gelu": "gelu(acc + v)",
    "gelu saved": "h = acc + v; gelu_tanh(h), h",
    "tanh slope": "acc * gelu_tanh_slope(x)",
    "tanh slope, sums": "g = acc * gelu_tanh_slope(x); g, column_sum(g)",
    "two outputs": "h = acc + v; 2 * h, h",
    "residual, rms": "h = acc + x; h * v, h, row_sum(h ** 2)",
    "erf slope": "acc * gelu_slope(x)",
    "swiglu saved": "silu(gate) * up, gate, up",
    "swiglu gradient": "acc * silu(x), acc * y * silu_slope(x)",
    "logsumexp": "acc, row_logsumexp(acc)",
}

TABLE = {
    (16384, 3072, 768): ["gelu", "gelu saved", "tanh slope", "tanh slope, sums"],
    (8192, 4096, 1024): ["two outputs", "residual, rms", "erf slope"],
    (4096, 4096, 4096): ["two outputs", "residual, rms", "erf slope"],
    (4096, 16384, 2048): ["swiglu saved"],
    (4096, 8192, 2048): ["swiglu gradient"],
    (16384, 50304, 768): ["logsumexp"],
}
RESTED_CALLS = 4
REST_SECONDS = 0.003


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int]
    layout: str

    def operands(self, count: int) -> list[list[Tensor]]:
        """`count` sets of A, B, `x`, `y` and `v`. The sums have a variance of 1."""
        m, n, k = self.shape

        def normal(*shape: int, deviation: float = 1.0) -> Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)

        def weight() -> Tensor:
            return (
                normal(n, k, deviation=k**-0.5).T if self.layout == "nt" else normal(k, n, deviation=k**-0.5)
            )

        return [[normal(m, k), weight(), normal(m, n), normal(m, n), normal(n)] for _ in range(count)]

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.layout}"


def product(epilogue: str) -> Callable[..., Tensor]:
    """The product with `epilogue`, as a function of one set of operands."""
    used = set(re.findall(r"\w+", epilogue))

    def run(a: Tensor, b: Tensor, *arrays: Tensor) -> Tensor:
        operands = {name: array for name, array in zip("xyv", arrays, strict=True) if name in used}
        return warploom.matmul(a, b, epilogue=epilogue, operands=operands)

    return run


class RestedGraph(Graph):
    """Is replayed on a card that has had a rest, and so is at its full clock."""

    def take(self, repeats: int = 1) -> Reading:
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        # An idle kernel keeps the launch's latency out of the reading.
        torch.cuda._sleep(400_000)
        return super().take(repeats)


def table() -> None:
    for shape, names in TABLE.items():
        case = Case(shape, "nt")
        sets = case.operands(RESTED_CALLS)
        texts = {"plain": "acc"} | {name: EPILOGUES[name] for name in names}
        times = race({name: RestedGraph(product(text), sets, 0) for name, text in texts.items()}, 11)
        for name in names:
            plain, taken = times.microseconds("plain"), times.microseconds(name)
            print(f"{case!s:<22}{name:<18}{taken:8.1f} µs{plain / taken:7.3f}", flush=True)


def random_cases(count: int, seed: int, multiple: int) -> list[Case]:
    draw = random.Random(seed)

    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** draw.random() / multiple) * multiple

    layouts = ["nt", "nn"]
    return [
        Case((size(2048, 16384), size(2048, 16384), size(768, 8192)), layouts[at % 2]) for at in range(count)
    ]


def random_shapes(cases: list[Case], rounds: int) -> None:
    ratios: dict[str, list[float]] = {name: [] for name in EPILOGUES}
    print(f"{'':<22}{'plain µs':>9}  " + ", ".join(EPILOGUES))
    for case in cases:
        m, n, k = case.shape
        sets = case.operands(count_sets(2 * (m * k + n * k + m * n)))
        texts = {"plain": "acc"} | EPILOGUES
        times = race({name: Graph(product(text), sets) for name, text in texts.items()}, rounds)
        for name in EPILOGUES:
            ratios[name].append(times.ratio("plain", name))
        row = "".join(f"{it[-1]:7.3f}" for it in ratios.values())
        print(f"{case!s:<22}{times.microseconds('plain'):9.1f}{row}", flush=True)
    for name, some in [*ratios.items(), ("all", [ratio for it in ratios.values() for ratio in it])]:
        print(f"{name:<18} geometric mean {statistics.geometric_mean(some):.3f}, worst {min(some):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, metavar="COUNT", help="times that many random shapes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--multiple", type=int, default=16, help="what divides the random sizes")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(machine())
    if options.random:
        random_shapes(random_cases(options.random, options.seed, options.multiple), options.rounds)
    else:
        table()


if __name__ == "__main__":
    main()
