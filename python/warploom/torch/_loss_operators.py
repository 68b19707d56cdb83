"""The operators that hold the products of `linear_cross_entropy`, which work through the rows in chunks.

They are opaque, so that no compiler reorders the chunks and keeps several in memory. `_loss` explains the terms. The
gradient of a chunk's logits is called its slopes, and `needs` says which of x, the weight and the bias need a gradient.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom import _native
from warploom._pytorch import FRAMEWORK
from warploom.torch._gradients import wide
from warploom.torch._operators import _define

#: The fewest rows in a chunk, by kind of device. Each further chunk reads and writes the weight's gradient once more.
_ROWS = {"cpu": 512, "cuda": 4096}
#: The exponential of up to this, and its products with the weight, stay far inside bf16's range.
_LARGEST_EXPONENT = 40
#: The workspace's rows are padded to a multiple of this, so that TMA can read them.
_PITCH = 64
#: The bf16 numbers in the 16 bytes to which TMA clips a row.
_VECTOR = 8


class _Layer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    #: Each row's class. It is a float, since a GPU compares those several times as fast as 64-bit integers.
    classes: Tensor

    def chunks(self, size: int) -> Iterator[tuple[slice, "_Layer"]]:
        """The rows of each chunk of `size`, and the layer for those alone. Only the first may be short."""
        for end in reversed(range(len(self.x), 0, -max(size, 1))):
            rows = slice(max(end - size, 0), end)
            yield rows, self._replace(x=self.x[rows], classes=self.classes[rows])

    def parts(self) -> Iterator[tuple[slice, "_Layer"]]:
        """The classes of each part, and the layer for those alone.

        TMA stores only rows of whole vectors, and a reduction tests each cell of any other row for its edge. So the
        last few of an odd number of classes are a part of their own.
        """
        count = len(self.weight)
        whole = count - count % _PITCH if count % _VECTOR and count > _PITCH else count
        for part in (slice(0, whole), slice(whole, count))[: 1 + (whole < count)]:
            bias, classes = self.bias, self.classes - whole if part.start else self.classes
            yield part, _Layer(self.x, self.weight[part], None if bias is None else bias[part], classes)

    def logits(self, epilogue: str, out: Any, offs: Tensor | None = None, **operands: Any) -> None:
        """Computes an `epilogue` of the logits `z` and of `is_target`. With `offs`, of only that many rows."""
        operands |= {"classes": self.classes[:, None]} | ({} if self.bias is None else {"bias": self.bias})
        z = "acc" if self.bias is None else "acc + bias"
        epilogue = f"z = {z}; is_target = column * 1.0 == classes; {epilogue}"
        _product(
            self.x, self.weight.T if offs is None else self.weight.T[None], epilogue, out, offs, **operands
        )


def _product(
    a: Tensor, b: Tensor, epilogue: str | None, out: Any, offs: Any = None, plan: Any = None, **operands: Any
) -> Any:
    request: Any = {"a": a, "b": b, "epilogue": epilogue, "offs": offs, "out": out, "plan": plan}
    return _native.product(FRAMEWORK, request | {"operands": operands or None})


def _chunk_rows(x: Tensor, sums_weight: bool) -> Any:
    """The rows of `x` in a chunk, so that the loss takes less memory than all of the logits would.

    If it `sums_weight`'s gradient, a second chunk makes an f32 one necessary, which is as large as twice K rows of logits.
    """
    rows, depth = x.shape
    usual = max(_ROWS.get(x.device.type, _ROWS["cuda"]), 2 * depth)
    if rows > usual + 2 * depth:
        return usual
    return rows if sums_weight else torch.sym_min(rows, usual // 2)


def _workspace(x: Tensor, weight: Tensor, needs: list[bool]) -> Tensor:
    rows, classes = _chunk_rows(x, needs[1]), weight.shape[0]
    return x.new_empty_strided([rows, classes], [classes + -classes % _PITCH, 1])


def _wide(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=wide(like.dtype))


def _allocate_gradients(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    """A gradient that is not needed is empty."""
    pairs = zip((x, weight, bias), rest[-1], strict=True)
    return [each.new_empty(each.shape) if is_needed else x.new_empty(0) for each, is_needed in pairs]


# With the logits computed again


def _others(*arguments: Any) -> Tensor:
    layer = _Layer(*arguments)
    others = _wide(layer.x, len(layer.x))
    # A chunk bounds the reduction's partial results too.
    for rows, chunk in layer.chunks(_chunk_rows(layer.x, sums_weight=True)):
        chunk.logits("row_logsumexp(where(is_target, -inf, z))", others[rows])
    return others


def _gradients(*arguments: Any) -> list[Tensor]:
    """`missed` is each row's upstream gradient, times the probability of all classes but its own."""
    *given, others, missed, needs = arguments
    x, weight, *_ = layer = _Layer(*given)
    grad_x, grad_weight, grad_bias = results = _allocate_gradients(*arguments)
    workspace, sums, total = (
        _workspace(x, weight, needs),
        _wide(x, len(weight)),
        _wide(x, len(weight)).zero_(),
    )
    partial = _wide(x, *weight.shape) if needs[1] and len(x) > len(workspace) else None
    # `others` is -inf where the target is the only class that is left.
    slope = "s = where(is_target, -1, where(missed == 0, 0, exp(min(z - others, 0)))) * missed; "
    for rows, chunk in layer.chunks(len(workspace)):
        slopes = workspace[: len(chunk.x)]
        epilogue, out = (slope + "s, column_sum(s)", (slopes, sums)) if needs[2] else (slope + "s", slopes)
        chunk.logits(epilogue, out, others=others[rows, None], missed=missed[rows, None])
        if needs[0]:
            _product(slopes, weight, None, grad_x[rows])
        if needs[1]:
            into = grad_weight if rows.stop == len(x) else partial
            _product(slopes.T, chunk.x, "acc + earlier", into, earlier=partial if rows.start else 0.0)
        if needs[2]:
            total += sums
    if needs[2]:
        grad_bias.copy_(total)
    return results if len(x) else [each.zero_() for each in results]


# With the gradients made early


def _allocate_early(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """The margins; the last chunk's slopes and their scales; and the earlier chunks' shares of the three gradients."""
    needs, (rows, depth), classes = rest[-1], x.shape, weight.shape[0]
    slopes = _workspace(x, weight, needs)
    has_earlier = [is_needed and rows > slopes.shape[0] for is_needed in needs]
    shapes = [(rows - slopes.shape[0], depth), (classes, depth), (classes,)]
    earlier = [_wide(x, *(shape if has else [0])) for shape, has in zip(shapes, has_earlier, strict=True)]
    return [_wide(x, rows), slopes, _wide(x, slopes.shape[0], 1), *earlier]


def _early(*arguments: Any) -> list[Tensor]:
    *given, picked, needs = arguments
    layer = _Layer(*given)
    margins, workspace, scales, of_x, of_weight, of_bias = results = _allocate_early(*arguments)
    for rows, chunk in layer.chunks(len(workspace)):
        slopes, scale = workspace[: len(chunk.x)], scales[: len(chunk.x)]
        _unscaled_slopes(chunk, picked[rows, None], slopes, scale, margins[rows, None])
        if rows.stop == len(layer.x):
            continue
        if needs[0]:
            _share_of_input(layer.weight, slopes, scale, 1.0, of_x[rows])
        if needs[1]:
            scaled = torch.mul(chunk.x, scale, out=torch.empty_like(chunk.x))
            _share(slopes.T, scaled, of_weight if rows.start else None, 1.0, of_weight)
        if needs[2]:
            _share(scale[:, 0].to(slopes.dtype), slopes, of_bias if rows.start else None, 1.0, of_bias)
    return results


def _unscaled_slopes(chunk: _Layer, picked: Tensor, slopes: Tensor, scale: Tensor, margins: Tensor) -> None:
    """Fills `margins`, and `slopes` but for the factor in each row that goes into `scale`.

    The exponentials are taken before their sum is known, relative to the target's. If any is then too large, two more
    products replace and add them. Those have a group whose rows the device counts, so the host never waits to decide.
    """
    parts, others = [*chunk.parts()], "other = where(is_target, -inf, z); "
    sums, largest = picked.new_empty([2, len(parts), len(picked)])
    epilogue = others + "e = exp(other - picked); e, row_sum(e), row_max(other)"
    for at, (classes, part) in enumerate(parts):
        part.logits(epilogue, (slopes[:, classes], sums[at], largest[at]), picked=picked)
    sums, largest = (sums.sum(0)[:, None], largest.amax(0)[:, None]) if parts[1:] else (sums.T, largest.T)

    excess = largest - picked
    is_large = excess > _LARGEST_EXPONENT
    offs, shift = (is_large.any() * len(slopes)).int()[None], excess.where(is_large, 0)
    epilogue = others + f"exp(min(other - base, {_LARGEST_EXPONENT}))"
    chunk.logits(epilogue, slopes, offs, base=largest.where(is_large, picked))
    ones = slopes.new_empty_strided([1, 1, slopes.shape[1]], [0, slopes.stride(0), 1]).fill_(1)
    repeated = _product(slopes, ones.mT, None, sums.new_empty(sums.shape), offs)
    sums = torch.where(is_large, repeated.clamp_(min=1), sums)

    slopes.scatter_(1, chunk.classes[:, None].long(), -sums.to(slopes.dtype))
    torch.reciprocal(sums + (-shift).exp(), out=scale)
    torch.add(sums.log(), shift, out=margins)


def _share(
    left: Tensor, right: Tensor, earlier: Tensor | None, grad: Any, out: Tensor, plan: Any = None
) -> Tensor:
    """Writes one chunk's share of a parameter's gradient, `left @ right`, plus any `earlier` ones, times `grad`."""
    added = 0.0 if earlier is None else earlier
    return _product(left, right, "(acc + earlier) * grad", out, plan=plan, earlier=added, grad=grad)


def _share_of_input(
    weight: Tensor, slopes: Tensor, scale: Tensor, grad: Any, out: Tensor, plan: Any = None
) -> None:
    _product(slopes, weight, "acc * (scale * grad)", out, plan=plan, scale=scale, grad=grad)


def _last_plan(earlier: Tensor) -> str | None:
    """The plan of a gradient's last product, where `earlier` is the share of the chunks before it.

    A lone chunk is as large as PyTorch's logits, so stream-K's workspace would raise the peak of the whole step.
    """
    return "streamk=no" if earlier.is_cuda and not earlier.numel() else None


def _allocate_last(left: Tensor, right: Tensor, earlier: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return right.new_empty([*left.shape[:-1], right.shape[1]], dtype=dtype)


def _last(*arguments: Any) -> Tensor:
    """A parameter's gradient, from what `_early` left and the upstream `grad` of the sum of the losses."""
    left, right, earlier, grad, _ = arguments
    result = _allocate_last(*arguments)
    return _share(left, right, earlier if earlier.numel() else None, grad, result, _last_plan(earlier))


def _allocate_last_of_input(
    weight: Tensor, slopes: Tensor, scale: Tensor, earlier: Tensor, grad: Tensor
) -> Tensor:
    return weight.new_empty([earlier.shape[0] + slopes.shape[0], weight.shape[1]])


def _last_of_input(*arguments: Any) -> Tensor:
    """The same for the gradient of x."""
    (weight, slopes, scale, earlier, grad), result = arguments, _allocate_last_of_input(*arguments)
    _share_of_input(weight, slopes, scale, grad, result[len(earlier) :], _last_plan(earlier))
    if len(earlier):
        torch.mul(earlier, grad, out=result[: len(earlier)])
    return result


_LAYER = "Tensor x, Tensor weight, Tensor? bias"
_define("loss_others", f"({_LAYER}, Tensor classes) -> Tensor", _others, lambda x, *_: _wide(x, x.shape[0]))
_define(
    "loss_gradients",
    f"({_LAYER}, Tensor classes, Tensor others, Tensor missed, bool[] needs) -> Tensor[]",
    _gradients,
    _allocate_gradients,
)
_define(
    "loss_early",
    f"({_LAYER}, Tensor classes, Tensor picked, bool[] needs) -> Tensor[]",
    _early,
    _allocate_early,
)
_define(
    "loss_last",
    "(Tensor left, Tensor right, Tensor earlier, Tensor grad, ScalarType dtype) -> Tensor",
    _last,
    _allocate_last,
)
_define(
    "loss_last_of_input",
    "(Tensor weight, Tensor slopes, Tensor scale, Tensor earlier, Tensor grad) -> Tensor",
    _last_of_input,
    _allocate_last_of_input,
)
