"""What work costs on a device, and whether Warploom's products are known to be the faster there."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warploom.torch._compile.inductor import hint

#: Below these sizes, some of Warploom's products lose even on an H100: batches of matrices, and those of f32.
_SMALLEST_BATCHED, _SMALLEST_F32 = 64, 512
#: Beyond this many elements, the CPU is noticeably slower at a product with ones than at a sum.
_LARGEST_SUMMED_ON_CPU = 2**16
_NARROW = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Costs:
    """Times in microseconds. Only their ratios matter."""

    #: A small kernel.
    launch: float
    #: A megabyte that a kernel of Inductor's reads or writes.
    megabyte: float
    #: A megabyte that an epilogue reads or writes, partly behind the multiplies.
    fused_megabyte: float
    #: The kernel that joins an epilogue's partial sums.
    join: float
    #: The further kernels in which Inductor ends a sum over the rows.
    column_sum: float
    #: Summing a million elements in an epilogue.
    summing: float
    #: Looking up a million elements by their indices, or storing them so.
    indexing: float


#: An H100's, from products with K between 768 and 4096.
_HOPPER = Costs(
    launch=2.5, megabyte=0.36, fused_megabyte=0.15, join=1.5, column_sum=14, summing=0.12, indexing=0.3
)
#: On the CPU, an epilogue sums and indexes far more slowly than Inductor's loops do. Small tensors still get the H100's
#: graphs.
_CPU = replace(_HOPPER, summing=35, indexing=100)
#: Where nothing was measured, no part of an epilogue is taken to be hidden.
_UNMEASURED = Costs(
    launch=2.5, megabyte=0.36, fused_megabyte=0.54, join=2.5, column_sum=5, summing=1.0, indexing=2.0
)


@functools.cache
def is_modelled(device: torch.device) -> bool:
    """Whether the H100's measurements are taken to hold on `device`.

    The CPU gets the same rewrites, so that every rewrite can be tested without a GPU.
    """
    return device.type == "cpu" or any(
        name in torch.cuda.get_device_name(device) for name in ("H100", "H200")
    )


def costs(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _HOPPER if is_modelled(device) else _UNMEASURED


def joins_products(a: Tensor) -> bool:
    """Whether several products of an operand like `a` are faster in one call than apart."""
    return a.is_cpu or (is_modelled(a.device) and a.dtype in _NARROW)


def sums_by_product(matrix: Tensor) -> bool:
    """Whether the columns of `matrix` are summed no more slowly by a product than by Inductor."""
    return joins_products(matrix) and not (matrix.is_cpu and matrix.numel() > _LARGEST_SUMMED_ON_CPU)


def layout(matrix: Tensor) -> int | None:
    """The contiguous axis of `matrix`, if TMA can read it as it lies."""
    strides = [*map(hint, matrix.stride())]
    axis = 1 if strides[1] == 1 else 0
    return axis if strides[axis] == 1 and strides[1 - axis] * matrix.itemsize % 16 == 0 else None


def has_known_lead(a: Tensor, b: Tensor, tf32: bool) -> bool:
    """Whether Warploom is taken to multiply `a` by `b` faster than PyTorch, with no need to time them."""
    if a.is_cpu:
        return True
    smallest = min(map(hint, (*a.shape[-2:], b.shape[-1])))
    if not is_modelled(a.device) or (a.dim() > 2 and smallest < _SMALLEST_BATCHED):
        return False
    return a.dtype in _NARROW or (a.dtype == torch.float32 and not tf32 and smallest >= _SMALLEST_F32)


def allows_tf32(a: Tensor) -> bool:
    """Whether PyTorch would round `a` to TF32. Where `fp32_precision` exists, reading `allow_tf32` can raise."""
    matmul = torch.backends.cuda.matmul
    is_allowed = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return bool(is_allowed) and a.is_cuda and a.dtype == torch.float32
