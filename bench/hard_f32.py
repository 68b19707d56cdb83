"""Prints the error of f32 products on hard inputs beside `torch.mm`'s, and the speed where every tile is repaired.

An error is the largest over 2048 x 2048 outputs, against f64, in units of 2^-24 of the sum of |a||b|.
"""

import math
from collections.abc import Callable

import torch
from method import SUSTAINED, Graph, machine, race
from torch import Tensor

import warploom

# Each makes A, and the transpose of B, from the size of the output and from K.
Inputs = Callable[[int, int], tuple[Tensor, Tensor]]


def normal(rows: int, k: int) -> Tensor:
    return torch.randn(rows, k, device="cuda")


def positive(rows: int, k: int) -> Tensor:
    return torch.rand(rows, k, device="cuda")


def spread(rows: int, k: int) -> Tensor:
    return normal(rows, k) * torch.exp2(100 * positive(rows, k) - 50)


def whole(rows: int, k: int, bits: int) -> Tensor:
    return torch.randint(-(2**bits), 2**bits, (rows, k), device="cuda").float()


def scaled(x: Tensor, columns: slice, factor: float) -> Tensor:
    x[:, columns] *= factor
    return x


def both(operand: Callable[[int, int], Tensor]) -> Inputs:
    return lambda size, k: (operand(size, k), operand(size, k))


def large_meets(factor: float) -> Inputs:
    """Each operand is `factor` times smaller wherever the other is not."""
    even, odd = slice(0, None, 2), slice(1, None, 2)
    return lambda size, k: (scaled(normal(size, k), even, factor), scaled(normal(size, k), odd, factor))


def one_shared_term(size: int, k: int) -> tuple[Tensor, Tensor]:
    return scaled(normal(size, k), slice(k // 2), 0), scaled(normal(size, k), slice(k // 2 + 1, None), 0)


def identity(size: int, k: int) -> tuple[Tensor, Tensor]:
    return torch.eye(size, k, device="cuda"), normal(size, k)


def wide_whole_numbers(size: int, k: int) -> tuple[Tensor, Tensor]:
    return whole(size, k, 12), whole(size, k, 1)


ERRORS: list[tuple[str, int, Inputs]] = [
    *[("Normal", k, both(normal)) for k in (128, 1024, 65536)],
    *[("Uniform in [0, 1)", k, both(positive)) for k in (128, 1024, 65536)],
    ("Exponents spread over 2^100", 1024, both(spread)),
    ("Large meets tiny, 2^-60 of it", 1024, large_meets(2**-60)),
    (
        "Subnormal times large",
        1024,
        lambda size, k: (normal(size, k) * 2**-70 * 2**-66, normal(size, k) * 2.0**100),
    ),
    ("Near the largest f32", 1024, lambda size, k: (normal(size, k) * 2.0**125, normal(size, k) * 2**-20)),
    ("A peaked softmax", 1024, lambda size, k: ((8 * normal(size, k)).softmax(1), normal(size, k))),
    ("Identity", 1024, identity),
    ("Whole numbers of 12 bits", 1024, wide_whole_numbers),
    ("Rows that share one term", 1024, one_shared_term),
]
SPEEDS: list[tuple[str, Inputs]] = [("Identity", identity), ("Whole numbers of 12 bits", wide_whole_numbers)]
PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"peer": torch.mm, "ours": warploom.matmul}


def main() -> None:
    torch.manual_seed(0)
    print(machine())
    print(f"{'error':<32}{'K':>6}{'peer':>8}{'ours':>8}")
    for name, k, inputs in ERRORS:
        a, b = inputs(2048, k)
        want, unit = a.double() @ b.double().T, 2**-24 * a.double().abs() @ b.double().abs().T
        errors = [
            (product(a, b.T) - want).abs() / unit.clamp(min=math.ulp(0)) for product in PRODUCTS.values()
        ]
        print(f"{name:<32}{k:>6}" + "".join(f"{error.max():>8.1f}" for error in errors), flush=True)
    print(f"{'4096 cubed, sustained':<32}{'ratio':>6}")
    for name, inputs in SPEEDS:
        a, b = inputs(4096, 4096)
        turns = {side: Graph(product, [(a, b.T)]) for side, product in PRODUCTS.items()}
        print(f"{name:<32}{race(turns, 1, SUSTAINED).ratio('peer', 'ours'):>6.2f}", flush=True)


if __name__ == "__main__":
    main()
