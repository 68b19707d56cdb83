"""Random operands for a problem, in as many sets as it takes to miss L2."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from method import count_sets
from problems import BYTES, Problem
from torch import Tensor

import warploom
from warploom._quantized import take_rows

TYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
#: The elements of a row, and the rows of a block, that share a scale.
BLOCK = 128
RANK = 16
#: The standard deviation of random i8.
INTEGER_DEVIATION = 32
#: The distinct rows in a weight. They are few, since the host quantises most formats, and slowly.
DISTINCT_ROWS = 16
#: Every set starts on a multiple of this many elements, as an allocation would.
ALIGNMENT = 256

#: One set: each operand by its name.
Set = SimpleNamespace


def output_type(problem: Problem) -> torch.dtype:
    if problem.option == "f32-output":
        return torch.float32
    if problem.dtype == "i8" and not problem.scales:
        return torch.int32
    return torch.bfloat16 if BYTES[problem.dtype] == 1 else TYPES[problem.dtype]


def moved_bytes(problem: Problem, device: str) -> float:
    """The bytes that the product must read or write, if groups are dealt their rows at random."""
    a, b, sums = problem.elements()
    if problem.form == "quantize":
        return a * (BYTES[problem.dtype] + 1)
    weight = quantized(problem, device)[0].nbytes if problem.weight else b * BYTES[problem.dtype]
    if problem.form == "grouped":
        weight = round(weight * (1 - (1 - 1 / problem.batch) ** problem.m))
    further = len({*problem.steps} & {"add", "accumulate", "saved-gelu", "gelu-slope"})
    matrices = further + (0.5 if problem.epilogue.endswith("glu") else 1)
    return a * BYTES[problem.dtype] + weight + matrices * sums * output_type(problem).itemsize


@cache
def quantized(problem: Problem, device: str) -> tuple[warploom.QuantizedWeight, Tensor, Tensor]:
    """The quantised B of `problem`, its distinct rows as products see them, and which of those each row is."""
    name, *details = problem.weight.split("/")
    plain = torch.empty(DISTINCT_ROWS, problem.k, dtype=TYPES[problem.dtype]).normal_(0, problem.k**-0.5)
    few = warploom.quantize(plain, name, int(details[0]) if details else None, zero_points="z" in details)
    shape = [problem.batch] * (problem.form == "grouped") + [problem.n]
    rows = torch.randint(DISTINCT_ROWS, shape)
    weight = take_rows([few], rows.flatten().tolist(), [*shape, problem.k])
    return weight.to(device), few.dequantize().to(device), rows.to(device)


class Operands:
    """The operands of `problem` on `device`, in as many sets as miss L2, or else in one.

    Unless the operands are bytes with no scales, the sums have a variance of about 1.
    """

    def __init__(self, problem: Problem, device: str, rotates: bool) -> None:
        self.problem, self.device = problem, device
        self.count = count_sets(moved_bytes(problem, device)) if rotates else 1
        #: For each name, an item for each set. Experts have fewer, which the sets share, since offsets differ.
        self.named: dict[str, Tensor | list[Any]] = {}
        self.add_a()
        if problem.form != "quantize":
            self.add_b()
            self.add_further()
        if problem.scales and problem.form != "quantize":
            self.add_scales()

    def sets(self) -> list[Set]:
        items = {name: [*each] for name, each in self.named.items()}
        return [Set(**{name: x[at % len(x)] for name, x in items.items()}) for at in range(self.count)]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, count: int = 0) -> Tensor:
        """An array of `shape` for each set, or for `count` of them, along a new first axis."""
        length = math.prod(shape)
        stored = [count or self.count, length + -length % ALIGNMENT]
        return torch.empty(stored, dtype=dtype, device=self.device)[:, :length].unflatten(1, shape)

    def copies(self, x: Tensor, count: int = 0) -> Tensor:
        return self.empty(x.shape, x.dtype, count).copy_(x)

    def normal(
        self, shape: Sequence[int], dtype: torch.dtype, deviation: float = 1, count: int = 0
    ) -> Tensor:
        x = self.empty(shape, dtype, count)
        if dtype.itemsize > 1 and dtype.is_floating_point:
            return x.normal_(0, deviation)
        values = torch.empty(x.shape, dtype=torch.bfloat16, device=self.device).normal_()
        return x.copy_(
            values if dtype.is_floating_point else values.mul_(INTEGER_DEVIATION).clamp_(-127, 127)
        )

    def matrix(
        self, shape: list[int], letter: str, dtype: torch.dtype, deviation: float, count: int = 0
    ) -> Tensor:
        """As `normal`, but stored as the `letter` of a layout says, and with the problem's spare elements."""
        *batch, rows, columns = shape if letter == "n" else [*shape[:-2], shape[-1], shape[-2]]
        x = self.normal([*batch, rows, columns + self.problem.spare], dtype, deviation, count)[..., :columns]
        return x if letter == "n" else x.mT

    def padded_rows(self) -> int:
        """The rows of A that the peer gets, since PyTorch refuses some counts of them. It pays nothing for padding."""
        m = self.problem.m
        if self.problem.dtype == "i8" and m <= 16:
            return 32
        return m + -m % 4 if self.problem.scales in ("span", "block") and not self.problem.form else m

    def add_a(self) -> None:
        p = self.problem
        shape = [p.batch] * (p.form == "batched") + [self.padded_rows(), p.k]
        padded = self.matrix(shape, p.layout[0], TYPES[p.dtype], 1)
        a = padded[..., : p.m, :]
        self.named["a"] = a[:, None].expand(-1, p.batch, -1, -1) if p.form == "broadcast" else a
        if BYTES[p.dtype] == 1:
            self.named["padded_a"] = padded

    def weight_count(self, bytes: int) -> int:
        return min(self.count, count_sets(bytes)) if self.problem.form == "grouped" else self.count

    def add_b(self) -> None:
        p = self.problem
        count = self.weight_count(p.elements()[1] * BYTES[p.dtype])
        if not p.weight:
            shape = [p.batch] * (p.is_batched or p.form == "grouped") + [p.k, p.n]
            dtype = TYPES["e4m3" if p.dtype == "e5m2" else p.dtype]
            depth = p.k / p.batch if p.form == "k-grouped" else p.k
            self.named["b"] = self.matrix(shape, p.layout[1], dtype, depth**-0.5, count)
            return
        weight, distinct, rows = quantized(p, self.device)
        data = self.copies(weight.data, self.weight_count(weight.nbytes))
        self.named["weight"] = [replace(weight, data=each) for each in data]
        self.named["b"] = self.copies(distinct[rows], count).mT

    def add_further(self) -> None:
        p, dtype = self.problem, output_type(self.problem)
        if "bias" in p.steps:
            self.named["bias"] = self.normal([p.n], dtype)
        if {"add", "accumulate", "gelu-slope"} & {*p.steps}:
            self.named["add"] = self.normal([p.batch] * p.is_batched + [p.m, p.n], dtype)
        if p.dtype == "e4m3" and not p.scales:
            self.named["one"] = [torch.ones(1, device=self.device)]
        if p.form == "gathered":
            self.named["rows"] = self.empty([p.m], torch.int32).random_(p.m)
        if p.form == "sum":
            self.named["low_a"] = self.normal([p.m, RANK], dtype)
            self.named["low_b"] = self.normal([p.n, RANK], dtype, 1 / RANK).mT
        if p.form in ("grouped", "k-grouped"):
            self.named["offs"] = self.empty([p.batch], torch.int32).copy_(self.group_sizes().cumsum(1))

    def group_sizes(self) -> Tensor:
        """For each set, what each group gets if the rows, or runs of K, are dealt out at random."""
        p = self.problem
        # Along K, PyTorch needs groups of whole vectors, and none that is empty.
        unit, least, items = (1, 0, p.m) if p.form == "grouped" else (16, 1, p.k // 16 - p.batch)
        generator = torch.Generator().manual_seed(random.Random(str(p)).getrandbits(32))
        groups = torch.randint(p.batch, (self.count, items), generator=generator)
        sizes = torch.full((self.count, p.batch), least).scatter_add_(1, groups, torch.ones_like(groups))
        return unit * sizes

    def add_scales(self) -> None:
        p, experts = self.problem, [self.problem.batch] * (self.problem.form == "grouped")
        blocks, rows = math.ceil(p.k / BLOCK) if p.scales in ("span", "block") else 1, self.padded_rows()
        unit = p.k**-0.5 / (INTEGER_DEVIATION**2 if p.dtype == "i8" else 1)

        def uniform(shape: list[int], mean: float) -> Tensor:
            return self.empty(shape, torch.float32).uniform_(mean / 2, 1.5 * mean)

        if p.scales == "tensor":
            padded = of_a = uniform([1, 1], 1)
            of_b = uniform([1, 1], unit)
        elif p.scales == "row":
            padded, of_b = uniform([rows, 1], 1), uniform([*experts, 1, p.n], unit)
            of_a = padded[:, : p.m]
        else:
            padded = uniform([blocks, rows], 1).mT
            of_a = self.empty([blocks, p.m], torch.float32).mT.copy_(padded[:, : p.m])
            shape = [*experts, math.ceil(p.n / BLOCK), blocks]
            of_b = uniform(shape, unit).mT if p.scales == "block" else uniform([blocks, p.n], unit)
        self.named |= {"scale_a": of_a, "scale_b": of_b, "padded_scale_a": padded, "padded_scale_b": of_b}
        if p.scales == "block" and not experts:
            # cuBLAS reads rows of whole vectors, but PyTorch 2.11 insists on the strides of a dense array.
            stored = self.empty([of_b.shape[2], blocks + -blocks % 4], torch.float32)
            stored.copy_(F.pad(of_b.mT, (0, -blocks % 4)))
            self.named["padded_scale_b"] = stored.as_strided(of_b.shape, (stored.stride(0), 1, blocks))
