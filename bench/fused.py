"""Times the suite's `fused` group against Warploom's own plain product and against `torch.compile`.

The method is that of docs/benchmark.md. A ratio is the other side's time over the fused product's.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from method import Graph, count_sets, machine, race
from problems import SUITE, suite
from torch import Tensor

import warploom


def gelu(x: Tensor, weight: Tensor, bias: Tensor, _: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def residual(x: Tensor, weight: Tensor, bias: Tensor, add: Tensor) -> Tensor:
    return F.linear(x, weight, bias) + add


def swiglu(x: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


# Each of the suite's epilogues in PyTorch and in Warploom.
EPILOGUES: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "bias+gelu-tanh": (gelu, lambda x, w, bias, _: warploom.linear(x, w, bias, activation="gelu-tanh")),
    "bias+add": (residual, lambda x, w, bias, add: warploom.linear(x, w, bias, add=add)),
    "swiglu": (swiglu, lambda x, w, *_: warploom.linear(x, w, activation="swiglu")),
}


def compare(m: int, n: int, k: int, epilogue: str, mode: str) -> list[float]:
    """The fused product's microseconds, and its ratios to the plain one and to the compiled one."""
    count = count_sets(2 * (m * k + n * k + m * n))
    shapes = [(m, k), (n, k), (n,), (m, n)]
    sets = [
        [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes] for _ in range(count)
    ]
    stock, fused = EPILOGUES[epilogue]
    compiled = torch.compile(stock, fullgraph=True, dynamic=False, mode=mode)
    want = stock(*(x.float() for x in sets[0]))
    for name, function in [("Warploom", fused), ("torch.compile", compiled)]:
        if not (function(*sets[0]) - want).norm() < 0.01 * want.norm():
            raise SystemExit(f"{name} is wrong on {m}x{n}x{k} {epilogue}")

    contenders = {
        "fused": fused,
        "plain": lambda x, weight, *_: warploom.linear(x, weight),
        "compiled": compiled,
    }
    times = race({name: Graph(function, sets) for name, function in contenders.items()})
    return [times.microseconds("fused"), times.ratio("plain", "fused"), times.ratio("compiled", "fused")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", type=Path, default=SUITE)
    parser.add_argument(
        "--mode", default="default", help="torch.compile's, such as max-autotune-no-cudagraphs"
    )
    options = parser.parse_args()
    print(machine())
    print(f"{'problem':<34}{'µs':>8}{'plain':>8}{'torch.compile':>15}")
    for problem in suite(["fused"], options.suite):
        m, n, k, epilogue = problem.m, problem.n, problem.k, problem.epilogue
        time, plain, compiled = compare(m, n, k, epilogue, options.mode)
        print(f"{f'{m}x{n}x{k} {epilogue}':<34}{time:8.1f}{plain:8.3f}{compiled:15.3f}", flush=True)


if __name__ == "__main__":
    main()
