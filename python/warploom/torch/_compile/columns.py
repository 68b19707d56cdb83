"""Sums the columns of a matrix as its product with a row of ones, as for the gradient of a bias.

Inductor takes two or three kernels for each such sum. A product takes one, and shares that with its siblings.
"""

import torch
from torch.fx import Graph, Node

from warploom.torch._compile import machine
from warploom.torch._compile.graph import (
    Emitter,
    argument,
    base,
    calling,
    consumers,
    replace,
    sums_columns,
    value,
)
from warploom.torch._compile.inductor import aten
from warploom.torch._compile.product import TYPE_NAMES, Weight, add, bare, pending
from warploom.torch._gradients import accumulator_type

#: Inductor sums fewer rows in one kernel.
_FEWEST_ROWS = 512


def multiply_column_sums(graph: Graph) -> list[Node]:
    """Replaces the sums that no epilogue took, and returns the nodes of the new products."""
    new, ones = [], dict[tuple[int, torch.dtype, torch.device], Node]()
    for node in filter(_is_worth_a_product, calling(graph, aten.sum.dim_IntList)):
        emit, fake = Emitter(node), value(argument(node, 0))
        key = rows, dtype, device = fake.numel() // fake.shape[-1], fake.dtype, fake.device
        if key not in ones:
            ones[key] = emit(aten.full.default, [1, rows], 1, dtype=dtype, device=device)
        product = bare(ones[key], Weight(emit.matrix(argument(node, 0))), value(node).dtype, {})
        (sums,) = add(emit, product.noting("it sums the columns of its second operand"))
        replace(node, emit(aten.reshape.default, sums, [*value(node).shape]))
        new.append(argument(sums, 0))
    return new


def _is_worth_a_product(node: Node) -> bool:
    """Whether `node` sums many rows, which a product reads too, so that they lie in memory anyway."""
    summed, fake, dtype = argument(node, 0), value(argument(node, 0)), value(node).dtype
    if not sums_columns(node) or not any(x.target is pending for x in consumers(base(summed))):
        return False
    if not all(isinstance(size, int) and size for size in fake.shape):
        return False
    is_suited = fake.dtype in TYPE_NAMES and dtype in (fake.dtype, accumulator_type(fake.dtype))
    has_rows = (fake.dim() == 2 or fake.is_contiguous()) and machine.layout(fake.flatten(0, -2)) == 1
    return (
        is_suited
        and has_rows
        and fake.numel() >= _FEWEST_ROWS * fake.shape[-1]
        and machine.sums_by_product(fake)
    )
