"""How DTensor may split a product over one axis of a device mesh. PyTorch does all the communication."""

from typing import Any

import torch

from warploom import _native

#: The classes of sharded tensors, of which a build of PyTorch without `torch.distributed` has none.
TENSORS: tuple[type, ...] = ()
if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    TENSORS = (DTensor,)


def _strategies(
    a: Any, b: Any, bias: Any, add: Any, out_dtype: torch.dtype | None, activation: str | None, *rest: Any
) -> list[tuple[list[Any], list[Any]]]:
    """Each legal pair of the result's placement and the arguments'."""
    arrays = (a, b, bias, add)
    like = [torch.empty(x.shape, dtype=x.tensor_meta.dtype, device="meta") for x in (a, b)]
    signature = _native.signature({"a": like[0], "b": like[1], "activation": activation})
    ((_, result),) = signature.results
    # An array is sharded wherever it has the axis that is being split. `bias` and `add` broadcast to the result.
    axes = [signature.inputs["a"], signature.inputs["b"], *[[name for name, _ in result]] * 2]
    sizes = [
        None if array is None else dict(zip(names[len(names) - array.ndim :], array.shape, strict=True))
        for array, names in zip(arrays, axes, strict=True)
    ]

    def split(axis: Any, on_result: Any, elsewhere: Any) -> tuple[list[Any], list[Any]]:
        whole = max((size.get(axis, 1) for size in sizes if size), default=1)
        placements = [
            None if size is None else Shard([*size].index(axis)) if size.get(axis) == whole else elsewhere
            for size in sizes
        ]
        return [on_result], [*placements, *[None] * (2 + len(rest))]

    strategies = [split(None, Replicate(), Replicate())]
    # A gated product halves an axis, and its two halves must stay on one device.
    strategies += [
        split(axis, Shard(index), Replicate()) for index, (axis, divisor) in enumerate(result) if divisor == 1
    ]
    # Shards of K give partial sums, which no activation may meet. DTensor makes `bias` and `add` partial by
    # dividing them between the devices, so each counts once; that is inexact for integers.
    dtypes = [out_dtype or a.tensor_meta.dtype, *(x.tensor_meta.dtype for x in (bias, add) if x is not None)]
    if activation is None and all(dtype.is_floating_point for dtype in dtypes):
        strategies.append(split("k", Partial(), Partial()))
    return strategies


def register() -> None:
    if TENSORS:
        register_sharding(torch.ops.warploom.matmul.default)(_strategies)
