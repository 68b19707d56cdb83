"""Warploom's call for a problem, the calls of PyTorch that do the same work, and the check of their results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from operands import BLOCK, Operands, Set, output_type
from problems import ACTIVATIONS, BYTES, Problem
from torch import Tensor

import warploom

#: The least ratios that count as level: with a peer that does the same work, with a weight that is not quantised, with
#: the same product without `batch_invariant`, and with a bare cast.
SAME_WORK, PLAIN_WEIGHT, VARIANT, BARE_CAST = 0.95, 0.92, 0.85, 1 / 1.2
#: How far an element may be off, over its own magnitude plus the usual one. Peers round after each kernel.
TOLERANCES = {"f64": 1e-10, "f32": 1e-4, "tf32": 0.02, "f16": 0.02, "other": 0.08, "fp8-activations": 0.6}

Call = Callable[[Set], Any]


@dataclass(frozen=True)
class Side:
    name: str
    #: Computes one set's result, or a tuple of them.
    call: Call
    bar: float = SAME_WORK
    #: Whether its results are the problem's. If not, it stands in for a call that PyTorch lacks.
    is_checked: bool = True


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Set], Tensor]:
    return lambda h, _: activation(h[..., : h.shape[-1] // 2]) * h[..., h.shape[-1] // 2 :]


#: Each step of an epilogue in PyTorch, from the value so far and the operands.
STEPS: dict[str, Callable[[Tensor, Set], Any]] = {
    "bias": lambda h, x: h.add_(x.bias),
    "add": lambda h, x: h.add_(x.add),
    "accumulate": lambda h, x: h.add_(x.add),
    "relu": lambda h, _: h.relu_(),
    "gelu": lambda h, _: F.gelu(h),
    "gelu-tanh": lambda h, _: F.gelu(h, approximate="tanh"),
    "silu": lambda h, _: F.silu(h),
    "swiglu": _gated(F.silu),
    "geglu": _gated(F.gelu),
    "saved-gelu": lambda h, _: (F.gelu(h, approximate="tanh"), h),
    "gelu-slope": lambda h, x: torch.ops.aten.gelu_backward(h, x.add.to(h.dtype), approximate="tanh"),
    "row-squares": lambda h, _: (h, torch.linalg.vector_norm(h, dim=-1, dtype=_wide(h)).square_()),
    "logsumexp": lambda h, _: (h, h.logsumexp(-1)),
}
#: The endings that are no activation, as Warploom's expressions of the value so far.
EXPRESSIONS = {
    "saved-gelu": "gelu_tanh(h), h",
    "gelu-slope": "h * gelu_tanh_slope(add)",
    "row-squares": "h, row_sum(h ** 2)",
    "logsumexp": "h, row_logsumexp(h)",
}


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def finished(problem: Problem, h: Any, x: Set, done: int = 0) -> Any:
    """The problem's results from `h`, which has had the first `done` steps of the epilogue."""
    for step in problem.steps[done:]:
        h = STEPS[step](h, x)
    return h.split(_widths(problem), -1) if problem.form == "siblings" else h


def _widths(problem: Problem) -> list[int]:
    """The columns of three siblings, as of queries, keys and values."""
    narrow = max(1, problem.n // 384) * 64
    return [problem.n - 2 * narrow, narrow, narrow]


# Warploom


def ours(problem: Problem, plan: str | None = None) -> Side:
    if problem.form == "quantize":
        return Side("Warploom", lambda x: warploom.quantize_activations(x.a, per_row=problem.scales == "row"))
    options: dict[str, dict[str, Any]] = {
        "constant_weight": {"constant_weight": True},
        "batch_invariant": {"batch_invariant": True},
        "f32-output": {"out_dtype": torch.float32},
        "fp8-activations": {"activations": "fp8"},
    }
    fixed = {"tf32": problem.dtype == "tf32", "plan": plan, **options.get(problem.option, {})}
    multiply, epilogue = _multiplier(problem), _epilogue(problem.steps)
    return Side(plan or "Warploom", lambda x: multiply(x, **fixed, **epilogue(x)))


def _multiplier(problem: Problem) -> Callable[..., Any]:
    """The public function for `problem`, as one of a set of operands and of keywords."""
    b, widths = "weight" if problem.weight else "b", _widths(problem)
    scales = ["scale_a", "scale_b"] if problem.scales else []
    if problem.form in ("grouped", "k-grouped"):
        return lambda x, **more: warploom.grouped_mm(x.a, getattr(x, b), x.offs, **_named(x, scales), **more)
    if problem.form == "siblings":
        return lambda x, **more: warploom.matmul(x.a, x.b.split(widths, 1), **more)
    if problem.form == "sum":
        return lambda x, **more: warploom.matmul([x.a, x.low_a], [x.b, x.low_b], **more)
    rows = ["rows"] if problem.form == "gathered" else []
    function: Any = warploom.scaled_mm if scales else warploom.linear if problem.weight else warploom.matmul
    return lambda x, **more: function(x.a, getattr(x, b), **_named(x, scales + rows), **more)


def _named(x: Set, names: list[str]) -> dict[str, Any]:
    return {name: getattr(x, name) for name in names}


def _epilogue(steps: list[str]) -> Callable[[Set], dict[str, Any]]:
    """What gives the keywords for these `steps` and a set of operands."""
    terms, last = [step for step in steps if step in ("bias", "add")], steps[-1] if steps else ""
    if last in EXPRESSIONS:
        text = f"h = {' + '.join(['acc', *terms])}; {EXPRESSIONS[last]}"
        names = terms + ["add"] * (last == "gelu-slope")
        return lambda x: {"epilogue": text, "operands": _named(x, names)}
    if last == "accumulate":
        return lambda x: {"add": x.add, "out": x.add}
    return lambda x: {**_named(x, terms), "activation": last if last in ACTIVATIONS else None}


# PyTorch

#: A call's name, the call, and how many steps of the epilogue it fuses.
Product = tuple[str, Call, int]


def peers(operands: Operands) -> Iterator[Side]:
    """All that may be the fastest peer. PyTorch refuses some of them. This adds any operands that only they need."""
    problem = operands.problem

    def side(name: str, product: Call, fused: int, bar: float = SAME_WORK, is_checked: bool = True) -> Side:
        return Side(name, lambda x: finished(problem, product(x), x, fused), bar, is_checked)

    if problem.form == "quantize":
        yield Side("a bare cast", lambda x: x.a.to(torch.float8_e4m3fn), BARE_CAST, is_checked=False)
    elif problem.option == "batch_invariant":
        yield Side("the default", ours(replace(problem, option="")).call, VARIANT)
    elif problem.form == "grouped" and problem.scales:
        yield side(*_scaled_groups(operands), is_checked=problem.scales == "row")
    elif problem.weight:
        for name, product, fused in _floats(problem):
            yield side(f"plain {name}", product, fused, PLAIN_WEIGHT)
        yield from (side(*product, is_checked=False) for product in _int4(operands))
    else:
        products = {"i8": _integers, "e4m3": _fp8, "e5m2": _fp8}.get(problem.dtype, _floats)
        yield from (side(*product) for product in products(problem))


def _floats(problem: Problem) -> Iterator[Product]:
    steps, is_batched = problem.steps, problem.is_batched
    if problem.form in ("grouped", "k-grouped"):
        yield "_grouped_mm", lambda x: torch._grouped_mm(x.a, x.b, x.offs), 0
        return
    if problem.form == "sum":
        yield "mm, addmm_", lambda x: torch.mm(x.a, x.b).addmm_(x.low_a, x.low_b), 0
        if steps:
            yield "addmm, addmm_", lambda x: torch.addmm(x.bias, x.a, x.b).addmm_(x.low_a, x.low_b), 1
        return

    def factors(x: Set) -> tuple[Tensor, Tensor]:
        return x.a.index_select(0, x.rows) if problem.form == "gathered" else x.a, x.b

    mm: Any = torch.bmm if is_batched else torch.mm
    addmm: Any = torch.baddbmm if is_batched else torch.addmm
    keywords = {"out_dtype": torch.float32} if problem.option == "f32-output" else {}
    yield mm.__name__, lambda x: mm(*factors(x), **keywords), 0
    if steps[:1] == ["accumulate"]:
        yield f"{addmm.__name__}_", lambda x: addmm(x.add, *factors(x), out=x.add), 1
    elif steps[:1] in (["bias"], ["add"]):
        yield addmm.__name__, lambda x: addmm(getattr(x, steps[0]), *factors(x)), 1
    if steps in (["bias", "relu"], ["bias", "gelu-tanh"]) and not is_batched:
        fused = partial(torch._addmm_activation, use_gelu=steps[1] != "relu")
        yield "_addmm_activation", lambda x: fused(x.bias, *factors(x)), 2


def _along_k(x: Set) -> tuple[Tensor, Tensor]:
    """A and B with K contiguous, as cuBLAS needs bytes. That is a copy of any that lies the other way."""
    return x.padded_a.contiguous(), x.b.T.contiguous().T


def _integers(problem: Problem) -> Iterator[Product]:
    def product(a: Tensor, b: Tensor, x: Set) -> Tensor:
        sums = torch._int_mm(a, b)[: problem.m]
        if not problem.scales:
            return sums
        return torch.mul(sums * x.scale_a, x.scale_b, out=torch.empty_like(sums, dtype=torch.bfloat16))

    yield "_int_mm", lambda x: product(x.padded_a, x.b, x), 0
    if problem.layout != "nt":
        yield "a copy, _int_mm", lambda x: product(*_along_k(x), x), 0


def _fp8(problem: Problem) -> Iterator[Product]:
    def product(x: Set, bias: Tensor | None) -> Tensor:
        scales = (x.padded_scale_a, x.padded_scale_b) if problem.scales else (x.one, x.one)
        return torch._scaled_mm(*_along_k(x), *scales, bias, out_dtype=torch.bfloat16)[: problem.m]

    yield "_scaled_mm", lambda x: product(x, None), 0
    if "bias" in problem.steps:
        yield "_scaled_mm with bias", lambda x: product(x, x.bias), 1


def _scaled_groups(operands: Operands) -> Product:
    """PyTorch's groups take only a scale for each row, so those stand in for blocks."""
    problem, named = operands.problem, operands.named
    for name, own, shape in (
        ("of_rows", "scale_a", [problem.m]),
        ("of_columns", "scale_b", [problem.batch, problem.n]),
    ):
        named[name] = scales = operands.empty(shape, torch.float32).fill_(1)
        if problem.scales == "row":
            scales.copy_(torch.as_tensor(named[own]).view_as(scales))
    multiply = partial(torch._scaled_grouped_mm, out_dtype=torch.bfloat16)
    return "_scaled_grouped_mm", lambda x: multiply(x.a, x.b, x.of_rows, x.of_columns, x.offs), 0


def _int4(operands: Operands) -> Iterator[Product]:
    """PyTorch's kernel for 4-bit weights, on random codes in its own layout. Past 64 rows a plain weight is faster."""
    problem = operands.problem
    group = {"int4": 128, "int4/128/z": 128, "int4/64/z": 64, "int4/32": 32, "q4_0": 32, "q4_1": 32}.get(
        problem.weight
    )
    if group and problem.dtype == "bf16" and problem.m <= 64 and not problem.form:
        operands.named["codes"] = operands.empty(
            [problem.n // 8, problem.k // 128, 32, 4], torch.int32
        ).random_()
        operands.named["affine"] = operands.normal([problem.k // group, problem.n, 2], torch.bfloat16)
        yield "_weight_int4pack_mm", lambda x: torch._weight_int4pack_mm(x.a, x.codes, group, x.affine), 0


# Checking


def _scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    """`x` in f64, with each element times the one of `scales` that covers it."""
    if scales is None:
        return x.double()
    for axis in (-2, -1):
        if 1 < scales.shape[axis] < x.shape[axis]:
            scales = scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, x.shape[axis])
    return x.double().mul_(scales)


def _sums(problem: Problem, x: Set) -> Tensor:
    """The bare product in f64."""
    a, b = _scaled(x.a, getattr(x, "scale_a", None)), _scaled(x.b, getattr(x, "scale_b", None))
    if problem.form == "grouped":
        groups = a.tensor_split(x.offs[:-1].tolist())
        return torch.cat([rows @ weight for rows, weight in zip(groups, b, strict=True) if len(rows)])
    if problem.form == "k-grouped":
        ends = x.offs[:-1].tolist()
        return torch.stack(
            [u @ v for u, v in zip(a.tensor_split(ends, 1), b.tensor_split(ends), strict=True)]
        )
    if problem.form == "sum":
        return a @ b + x.low_a.double() @ x.low_b.double()
    return (a[x.rows] if problem.form == "gathered" else a) @ b


class Check:
    """Compares every element of a side's results for the set `x` with PyTorch's in f64."""

    def __init__(self, problem: Problem, x: Set) -> None:
        self.problem, self.x = problem, x
        self.addend = x.add.clone() if "accumulate" in problem.steps else None
        self.want = x.a.double() if problem.form == "quantize" else finished(problem, _sums(problem, x), x)
        self.usual = problem.k**0.5 if BYTES[problem.dtype] == 1 and not problem.scales else 1
        self.tolerance = TOLERANCES.get(problem.option, TOLERANCES.get(problem.dtype, TOLERANCES["other"]))
        if output_type(problem) == torch.int32:
            self.tolerance = 0

    def expect_right(self, side: Side) -> None:
        """Raises `ArithmeticError` if a result of `side` is wrong."""
        x = Set(**vars(self.x))
        if self.addend is not None:
            x.add = self.addend.clone()
        results = side.call(x)
        if not side.is_checked:
            return
        if self.problem.form == "quantize":
            results = _scaled(*results)
        for got, want in zip(
            *(y if isinstance(y, tuple) else [y] for y in (results, self.want)), strict=True
        ):
            error = float((got - want).abs_().div_(want.abs().add_(self.usual)).max())
            if got.shape != want.shape or not error <= self.tolerance:
                raise ArithmeticError(f"a result of {side.name} is off by {error:.1e}")
