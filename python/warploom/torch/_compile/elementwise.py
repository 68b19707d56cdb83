"""The element-wise operators of PyTorch that the epilogue language can say with no loss of accuracy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from warploom.torch._compile.graph import RESHAPES, argument, is_view, value
from warploom.torch._compile.inductor import aten, prims
from warploom.torch._compile.product import TYPE_NAMES, producer
from warploom.torch._compile.terms import Term, term
from warploom.torch._gradients import accumulator_type

Build = Callable[..., Term]

_LARGEST_POWER = 8
_HALVES = (torch.float16, torch.bfloat16)


def _sigmoid(x: Term) -> Term:
    # The language's own has only an absolute bound, which would spoil a small probability.
    return term("{} / {}", 1.0, term("exp({})", term("-{}", x)) + 1.0)


def _forms(forms: dict[Any, str]) -> dict[Any, tuple[Build, int]]:
    return {packet: (partial(term, form), form.count("{}")) for packet, form in forms.items()}


# Each operator's term, and how many of its arguments that takes. `log` is missing: near 1 it is too coarse.
_ARITHMETIC: dict[Any, tuple[Build, int]] = _forms(
    {
        aten.add: "{} + {}",
        aten.sub: "{} - {}",
        aten.mul: "{} * {}",
        aten.div: "{} / {}",
        aten.neg: "-{}",
        aten.where: "where({}, {}, {})",
        aten.maximum: "max({}, {})",
        aten.minimum: "min({}, {})",
        aten.clamp_min: "max({}, {})",
        aten.clamp_max: "min({}, {})",
    }
    | {getattr(aten, name): name + "({})" for name in ("abs", "exp", "sqrt", "rsqrt", "erf", "relu", "tanh")}
) | {
    aten.sigmoid: (_sigmoid, 1),
    aten.reciprocal: (partial(term, "{} / {}", 1.0), 1),
    # As in Inductor's kernels, a value stays in f32 until it is stored.
    prims.convert_element_type: (lambda x: x, 1),
    aten.clone: (lambda x: x, 1),
}
_COMPARISONS = _forms(
    {aten.gt: "{} > {}", aten.ge: "{} >= {}", aten.lt: "{} < {}", aten.le: "{} <= {}"}
    | {aten.eq: "{} == {}", aten.ne: "{} != {}"}
    | {aten.logical_not: "not {}", aten.logical_and: "{} and {}", aten.logical_or: "{} or {}"}
)


class Operation(NamedTuple):
    """`build` makes a node's term from those of its `arguments`, which are nodes and numbers."""

    build: Build
    arguments: tuple[Any, ...]
    #: Whether it must see its arguments as they are stored, as a comparison does.
    reads_rounded: bool = False


def operation_of(node: Node) -> Operation | None:
    """What `node` does to each element, or `None` if an epilogue cannot do that."""
    packet, result = getattr(node.target, "overloadpacket", None), value(node)
    if not isinstance(result, Tensor):
        return None
    if packet is aten.full or packet is aten.scalar_tensor:
        number = argument(node, 1 if packet is aten.full else 0)
        is_known = result.dtype in TYPE_NAMES and _is_constant(number)
        return Operation(lambda x: x, (_as(number, result.dtype),)) if is_known else None
    if node.kwargs.keys() - {"memory_format"}:
        return None
    if result.dtype == torch.bool and packet in _COMPARISONS:
        build, count = _COMPARISONS[packet]
    elif result.dtype in TYPE_NAMES and packet in _ARITHMETIC:
        build, count = _ARITHMETIC[packet]
    elif (
        result.dtype in TYPE_NAMES
        and node.target is aten.pow.Tensor_Scalar
        and (power := _power(argument(node, 1)))
    ):
        build, count = power, 1
    else:
        return None
    arguments = node.args[:count]
    if not all(_is_array(x, result) if isinstance(x, Node) else _is_constant(x) for x in arguments):
        return None
    return _comparison(build, arguments) if packet in _COMPARISONS else Operation(build, arguments)


def follows_product(node: Node, reach: int) -> bool:
    """Whether `node` follows from a product's result through reshapes and up to `reach` element-wise nodes."""
    if is_view(node):
        return node.target in RESHAPES and follows_product(argument(node, 0), reach)
    if producer(node):
        return True
    return (
        reach > 0
        and bool(operation_of(node))
        and any(follows_product(x, reach - 1) for x in node.all_input_nodes)
    )


def _comparison(build: Build, arguments: tuple[Any, ...]) -> Operation:
    """PyTorch compares in the tensor's type, so one of 16 bits rounds a number, or a wider tensor without axes."""
    values: list[Any] = [value(x) if isinstance(x, Node) else x for x in arguments]
    dtype = torch.result_type(values[0], values[-1])
    if dtype not in _HALVES:
        return Operation(build, arguments, True)
    forms = [
        TYPE_NAMES[dtype] + "({})" if getattr(x, "dtype", dtype) not in (dtype, torch.bool) else ""
        for x in values
    ]
    return Operation(
        lambda *terms: build(*(term(form, x) if form else x for form, x in zip(forms, terms, strict=True))),
        tuple(x if isinstance(x, Node) else _as(x, dtype) for x in arguments),
        True,
    )


def _as(number: float, dtype: torch.dtype) -> float:
    """`number` as a tensor of `dtype` holds it. An epilogue itself rounds to the wider types."""
    with unset_fake_temporarily():
        return torch.tensor(float(number), dtype=dtype, device="cpu").item() if dtype in _HALVES else number


def runs_in(node: Node, dtype: torch.dtype) -> bool:
    """Whether an epilogue in `dtype` computes `node` as precisely as Inductor would, and no more so."""
    types = [value(x).dtype for x in (node, *node.all_input_nodes) if isinstance(value(x), Tensor)]
    return all(accumulator_type(each) == dtype for each in types if each != torch.bool)


def _power(exponent: Any) -> Build | None:
    if isinstance(exponent, Node):
        return None
    if exponent in range(1, _LARGEST_POWER + 1):
        return lambda x: term("{} ** {}", x, int(exponent))
    return {0.5: partial(term, "sqrt({})"), -0.5: partial(term, "rsqrt({})")}.get(exponent)


def _is_array(node: Node, result: Tensor) -> bool:
    fake = value(node)
    return (
        isinstance(fake, Tensor) and fake.dtype in (*TYPE_NAMES, torch.bool) and fake.device == result.device
    )


def _is_constant(number: Any) -> bool:
    return isinstance(number, (int, float)) and (
        math.isinf(number) or abs(number) <= torch.finfo(torch.float32).max
    )
