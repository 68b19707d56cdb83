"""How DTensor may split a product over one axis of a device mesh. PyTorch does all the communication."""

from typing import Any

import torch

from warploom import _native


def _strategies(
    a: Any, b: Any, bias: Any, add: Any, out_dtype: torch.dtype | None, activation: str | None, *rest: Any
) -> list[tuple[list[Any], list[Any]]]:
    """Each legal pair of the result's placement and the arguments'."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    # Name every axis, so that an array is sharded wherever it has the axis that is being split.
    batch = list(range(2 - max(a.ndim, b.ndim, 2), 0))
    rows, columns = ["m"] if a.ndim > 1 else [], ["n"] if b.ndim > 1 else []
    result = [*batch, *rows, *columns]
    axes = [[*batch, *rows, "k"], [*batch, "k", *columns], result, result]
    sizes = [
        None if array is None else dict(zip(names[len(names) - array.ndim :], array.shape, strict=True))
        for array, names in zip((a, b, bias, add), axes, strict=True)
    ]

    def split(axis: object, on_result: Any, elsewhere: Any) -> tuple[list[Any], list[Any]]:
        whole = max((size.get(axis, 1) for size in sizes if size), default=1)
        placements = [
            None if size is None else Shard([*size].index(axis)) if size.get(axis) == whole else elsewhere
            for size in sizes
        ]
        return [on_result], [*placements, *[None] * (2 + len(rest))]

    strategies = [split(None, Replicate(), Replicate())]
    # A gate's two halves must stay on one device.
    splittable = result[:-1] if activation is not None and _native.is_gated(activation) else result
    strategies += [split(axis, Shard(index), Replicate()) for index, axis in enumerate(splittable)]
    # Shards of K give partial sums, which no activation may meet. DTensor makes `bias` and `add` partial by
    # dividing them between the devices, so each counts once; that is inexact for integers.
    dtypes = [out_dtype or a.tensor_meta.dtype, *(x.tensor_meta.dtype for x in (bias, add) if x is not None)]
    if activation is None and all(dtype.is_floating_point for dtype in dtypes):
        strategies.append(split("k", Partial(), Partial()))
    return strategies


def register() -> None:
    if torch.distributed.is_available():
        from torch.distributed.tensor.experimental import register_sharding

        register_sharding(torch.ops.warploom.matmul.default)(_strategies)
