"""The operators that hold the products of `linear_cross_entropy`, which work through the rows in chunks.

They are opaque, so that no compiler reorders the chunks and keeps several in memory. `_loss` explains the terms. The
gradient of a chunk's logits is called its slopes, and `needs` says which of x, the weight and the bias need a gradient.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom import _native
from warploom._pytorch import FRAMEWORK
from warploom.torch._gradients import accumulator_type
from warploom.torch._operators import define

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
    #: Each row's class, as [rows, 1]. It is a float, since a GPU compares those several times as fast as 64-bit integers.
    classes: Tensor

    @staticmethod
    def of(x: Tensor, weight: Tensor, bias: Tensor | None, classes: Tensor) -> "_Layer":
        return _Layer(x, weight, bias, classes[:, None])

    def chunks(self, size: int) -> Iterator[tuple[slice, "_Layer"]]:
        """The rows of each chunk of `size`, and the layer for those alone. Only the first may be short."""
        for end in reversed(range(self.x.shape[0], 0, -max(size, 1))):
            rows = slice(max(end - size, 0), end)
            yield rows, _Layer(self.x[rows], self.weight, self.bias, self.classes[rows])

    def logits(self, epilogue: str, *out: Tensor, first: int = 0, **further: Tensor) -> None:
        """Computes an `epilogue` of the logits `z` and of `is_target`, for a weight that starts at the class `first`."""
        z = "acc" if self.bias is None else "acc + bias"
        epilogue = f"z = {z}; is_target = column * 1.0 == classes{f' - {first}' if first else ''}; {epilogue}"
        x, weight, bias, classes = self
        _product(x, weight, epilogue, *out, is_linear=True, bias=bias, classes=classes, **further)


def _product(
    a: Tensor,
    b: Tensor,
    epilogue: str | None,
    *out: Tensor,
    is_linear: Any = False,
    plan: Any = None,
    **named: Any,
) -> None:
    """Writes the results of `epilogue` into `out`. Each of `named` is an operand of that, or `offs`, or is `None`."""
    given = {name: x for name, x in named.items() if x is not None}
    _prepared(epilogue, is_linear, plan, len(out), *given)(a, b, *out, *given.values())


@functools.cache
def _prepared(epilogue: str | None, is_linear: bool, plan: Any, count: int, *names: str) -> _native.Prepared:
    """The product that takes `a`, `b`, `count` outputs, and an array for each of `names`."""
    a, b, *rest = map(_native.Argument, range(2 + count + len(names)))
    operands = dict(zip(names, rest[count:], strict=True))
    request: Any = {"a": a, "b": b, "is_linear": is_linear, "epilogue": epilogue, "plan": plan}
    request |= {"offs": operands.pop("offs", None), "out": (*rest[:count],)}
    return _native.Prepared(FRAMEWORK, request | {"operands": operands or None})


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
    return like.new_empty(shape, dtype=accumulator_type(like.dtype))


def _allocate_gradients(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    """A gradient that is not needed is empty."""
    pairs = zip((x, weight, bias), rest[-1], strict=True)
    return [each.new_empty(each.shape) if is_needed else x.new_empty(0) for each, is_needed in pairs]


# With the logits computed again


def _others(*arguments: Any) -> Tensor:
    layer = _Layer.of(*arguments)
    others = _wide(layer.x, len(layer.x))
    # A chunk bounds the reduction's partial results too.
    for rows, chunk in layer.chunks(_chunk_rows(layer.x, sums_weight=True)):
        chunk.logits("row_logsumexp(where(is_target, -inf, z))", others[rows])
    return others


def _gradients(*arguments: Any) -> list[Tensor]:
    """`missed` is each row's upstream gradient, times the probability of all classes but its own."""
    *given, others, missed, needs = arguments
    x, weight, *_ = layer = _Layer.of(*given)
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
        epilogue, out = (slope + "s, column_sum(s)", [slopes, sums]) if needs[2] else (slope + "s", [slopes])
        chunk.logits(epilogue, *out, others=others[rows, None], missed=missed[rows, None])
        if needs[0]:
            _product(slopes, weight, None, grad_x[rows])
        if needs[1]:
            into = grad_weight if rows.stop == len(x) else partial
            _share(slopes.T, chunk.x, partial if rows.start else None, None, into)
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
    layer = _Layer.of(*given)
    margins, workspace, scales, of_x, of_weight, of_bias = results = _allocate_early(*arguments)
    by_row, kept = (picked[:, None], layer.classes.int(), margins[:, None]), None
    for rows, chunk in layer.chunks(workspace.shape[0]):
        count = rows.stop - rows.start
        if kept is None or kept.count != count:
            kept = _Exponentials(layer, workspace[:count], scales[:count])
        kept.fill(chunk, *[each[rows] for each in by_row])
        if rows.stop == layer.x.shape[0]:
            break
        slopes, scale = kept.slopes, kept.scale
        if needs[0]:
            _share_of_input(layer.weight, slopes, scale, None, of_x[rows])
        if needs[1]:
            scaled = torch.mul(chunk.x, scale, out=torch.empty_like(chunk.x))
            _share(slopes.T, scaled, of_weight if rows.start else None, None, of_weight)
        if needs[2]:
            _share(scale[:, 0].to(slopes.dtype), slopes, of_bias if rows.start else None, None, of_bias)
    return results


class _Exponentials:
    """The `slopes` of a chunk of the rows of `layer`, but for a factor in each row, which is in `scale`.

    The host would bound a step if each of PyTorch's operators on the rows' numbers were a call. So epilogues do that
    work, after products with ones, and the views that they need serve every chunk of one size.
    """

    def __init__(self, layer: _Layer, slopes: Tensor, scale: Tensor) -> None:
        (self.count, classes), self.pitch = slopes.shape, slopes.stride(0)
        self.slopes, self.scale, self.weights = slopes, scale, layer.weight[None]
        self.elements = slopes.as_strided([(self.count - 1) * self.pitch + classes], [1])
        # TMA stores only rows of whole vectors, and a reduction tests each cell of any other row for its edge. So the
        # last few of an odd number of classes are a part of their own.
        whole = classes - classes % _PITCH if classes % _VECTOR and classes > _PITCH else classes
        parts = [slice(0, whole), slice(whole, classes)][: 1 + (whole < classes)]
        sums, largest = scale.new_empty([2, len(parts), self.count])
        self.parts = [
            (
                part.start,
                layer.weight[part],
                _part_of(layer.bias, part),
                slopes[:, part],
                sums[at],
                largest[at],
            )
            for at, part in enumerate(parts)
        ]
        self.part_sums, self.largest = sums.T, largest.T.split(1, 1)
        self.sums, self.base = scale.new_empty([2, self.count, 1])
        self.ones = scale.new_ones([len(parts), 1])
        self.one, self.row_of_ones = self.ones[:1], slopes.new_ones([1, 1, self.pitch])[..., :classes]
        self.offs = scale.new_empty(1, dtype=torch.int32)
        self.end = self.offs[0]

    def fill(self, chunk: _Layer, picked: Tensor, classes: Tensor, margins: Tensor) -> None:
        """Computes them for `chunk`, and its `margins`. Its `classes` are integers here.

        The exponentials are taken before their sum is known, relative to the target's. If any is then too large, two more
        products replace and add them. Those have a group whose rows the device counts, so the host never waits to decide.
        """
        for first, weight, bias, *out in self.parts:
            _Layer(chunk.x, weight, bias, chunk.classes).logits(_FIRST_TRY, *out, first=first, picked=picked)
        largest = {"first": self.largest[0], "last": self.largest[-1]}
        _product(self.part_sums, self.ones, _BASE, self.sums, self.base, self.end, picked=picked, **largest)

        chunk._replace(weight=self.weights).logits(_SECOND_TRY, self.slopes, offs=self.offs, base=self.base)
        shift = {"base": self.base, "picked": picked}
        _product(
            self.slopes,
            self.row_of_ones,
            _SECOND_SUM,
            self.sums,
            is_linear=True,
            offs=self.offs,
            sums=self.sums,
            **shift,
        )
        epilogue = _SCALE.format(pitch=self.pitch)
        _product(self.sums, self.one, epilogue, self.scale, margins, self.elements, classes=classes, **shift)


_OTHER = "other = where(is_target, -inf, z)"
_FIRST_TRY = f"{_OTHER}; e = exp(other - picked); e, row_sum(e), row_max(other)"
#: Each row's sum, the logit that its exponentials must be relative to, and the end of the rows that need a second try.
_BASE = f"""
    largest = max(first, last)
    is_large = largest - picked > {_LARGEST_EXPONENT}
    acc, where(is_large, largest, picked), total_max(where(is_large, row + 1, 0))
"""
_SECOND_TRY = f"{_OTHER}; exp(min(other - base, {_LARGEST_EXPONENT}))"
_SECOND_SUM = "where(base > picked, max(acc, 1), sums)"
#: Each row's scale and margin, and its target's slope.
_SCALE = """
    shift = where(base > picked, base - picked, 0)
    1 / (acc + exp(-shift)), log(acc) + shift, scatter(-acc, row * {pitch} + classes)
"""


def _part_of(bias: Tensor | None, part: slice) -> Tensor | None:
    return None if bias is None else bias[part]


def _share(left: Tensor, right: Tensor, earlier: Any, grad: Any, out: Any, plan: Any = None) -> None:
    """Writes one chunk's share of a parameter's gradient, `left @ right`, plus any `earlier` ones, times any `grad`."""
    epilogue = ("acc" if earlier is None else "(acc + earlier)") + ("" if grad is None else " * grad")
    _product(left, right, epilogue, out, plan=plan, earlier=earlier, grad=grad)


def _share_of_input(
    weight: Tensor, slopes: Tensor, scale: Tensor, grad: Any, out: Tensor, plan: Any = None
) -> None:
    epilogue = "acc * scale" if grad is None else "acc * (scale * grad)"
    _product(slopes, weight, epilogue, out, plan=plan, scale=scale, grad=grad)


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
    _share(left, right, earlier if earlier.numel() else None, grad, result, _last_plan(earlier))
    return result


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
define("loss_others", f"({_LAYER}, Tensor classes) -> Tensor", _others, lambda x, *_: _wide(x, x.shape[0]))
define(
    "loss_gradients",
    f"({_LAYER}, Tensor classes, Tensor others, Tensor missed, bool[] needs) -> Tensor[]",
    _gradients,
    _allocate_gradients,
)
define(
    "loss_early",
    f"({_LAYER}, Tensor classes, Tensor picked, bool[] needs) -> Tensor[]",
    _early,
    _allocate_early,
)
define(
    "loss_last",
    "(Tensor left, Tensor right, Tensor earlier, Tensor grad, ScalarType dtype) -> Tensor",
    _last,
    _allocate_last,
)
define(
    "loss_last_of_input",
    "(Tensor weight, Tensor slopes, Tensor scale, Tensor earlier, Tensor grad) -> Tensor",
    _last_of_input,
    _allocate_last_of_input,
)
