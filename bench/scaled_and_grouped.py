"""Times a suite's `fp8` rows against `torch._scaled_mm` and its `grouped` rows against `torch._grouped_mm`.

The method is that of `warploom bench`, in docs/benchmark.md. Each side is checked against f32 before it is timed.
"""

import argparse
import csv
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from method import SUSTAINED, Graph, race
from torch import Tensor

import warploom

Operands = tuple[Tensor, ...]
Product = Callable[..., Tensor]
BLOCK = 128
ROUNDS = 40
ROTATED_BYTES = 200e6
# Rounding to bf16 alone gives 1.7e-3.
TOLERANCE = 2.5e-3


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def scaled_operands(_: int, m: int, n: int, k: int) -> Operands:
    a, b = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    of_a, of_b = (
        torch.rand(shape, device="cuda") + 0.5 for shape in [(k // BLOCK, m), (n // BLOCK, k // BLOCK)]
    )
    return a, b.T, of_a.T, of_b.T


def scaled_reference(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    of_b = of_b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return (a.float() * of_a.repeat_interleave(BLOCK, 1)) @ (b.float() * of_b)


def grouped_operands(experts: int, m: int, n: int, k: int) -> Operands:
    sizes = torch.randint(experts, (m,), device="cuda").bincount(minlength=experts)
    return normal(m, k), normal(experts, n, k).mT, sizes.cumsum(0).int()


def grouped_reference(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    groups = a.tensor_split(ends[:-1].tolist())
    return torch.cat([rows.float() @ weight.float() for rows, weight in zip(groups, b, strict=True)])


@dataclass
class Kind:
    operands: Callable[[int, int, int, int], Operands]
    reference: Product
    peer: Product
    ours: Product


KINDS = {
    "fp8": Kind(
        scaled_operands,
        scaled_reference,
        lambda a, b, scale_a, scale_b: torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16),
        lambda *operands: warploom.scaled_mm(*operands, out_dtype=torch.bfloat16),
    ),
    "grouped": Kind(grouped_operands, grouped_reference, torch._grouped_mm, warploom.grouped_mm),
}


def checked_turn(product: Product, sets: list[Operands], want: Tensor) -> Graph:
    error = float((product(*sets[0]) - want).norm() / want.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"a result is off by {error:.1e}")
    return Graph(product, sets)


def compare(kind: Kind, sizes: list[int], sustained: bool) -> float:
    sets = [kind.operands(*sizes)]
    want = kind.reference(*sets[0])
    size = sum(operand.nbytes for operand in sets[0]) + want.nbytes // 2
    sets += [kind.operands(*sizes) for _ in range(1, math.ceil(ROTATED_BYTES / size))]
    turns = {"peer": checked_turn(kind.peer, sets, want), "ours": checked_turn(kind.ours, sets, want)}
    times = race(turns, ROUNDS)
    peer, ours, ratio = times.microseconds("peer"), times.microseconds("ours"), times.ratio("peer", "ours")
    long_ratio = f"{race(turns, 3, SUSTAINED).ratio('peer', 'ours'):.3f}" if sustained else "-"
    print(f"{'x'.join(map(str, sizes)):<24}{ours:>9.1f}{peer:>9.1f}{ratio:>8.3f}{long_ratio:>10}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--group", nargs="+", choices=[*KINDS], default=[*KINDS])
    parser.add_argument("--sustained", action="store_true", help="also time each side at its own power draw")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    rows = [*csv.DictReader(arguments.suite.read_text().splitlines())]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for group in arguments.group:
        print(f"{group:<24}{'µs':>9}{'peer µs':>9}{'ratio':>8}{'sustained':>10}")
        problems = [
            [int(row[size]) for size in ("batch", "m", "n", "k")] for row in rows if row["group"] == group
        ]
        ratios = [compare(KINDS[group], sizes, arguments.sustained) for sizes in problems]
        if ratios:
            print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")


if __name__ == "__main__":
    main()
