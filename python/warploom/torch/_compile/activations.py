"""Finds the activations and their slopes in an expression, since the language's own forms of them are far cheaper.

Models and versions of PyTorch spell these in many ways, so they are known by their values and not by patterns. Only
analytic operations are looked through: two such functions that agree at unrelated points agree everywhere.
"""

import math
import operator
from collections.abc import Callable

from warploom.torch._compile.terms import Term, term, walk

_TRANSCENDENTAL: dict[str, Callable[..., float]] = {
    "exp({})": math.exp,
    "erf({})": math.erf,
    "tanh({})": math.tanh,
}
_ANALYTIC: dict[str, Callable[..., float]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} / {}": operator.truediv,
    "{} ** {}": operator.pow,
    "-{}": operator.neg,
    **_TRANSCENDENTAL,
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + math.exp(-x)),
}
#: Pairs of an argument and a factor, such as a gradient.
_POINTS = [(0.37, 1.3), (-0.91, -0.7), (1.73, 2.1), (-2.69, 0.9), (7.1, -1.9), (-9.3, 1.1)]
#: Models write their constants with as few as eight digits.
_TOLERANCE = 1e-7
_STEP = 1e-5

_FUNCTIONS = {name: [function(x) for x, _ in _POINTS] for name, function in _ACTIVATIONS.items()} | {
    f"{name}_slope": [(function(x + _STEP) - function(x - _STEP)) / (2 * _STEP) for x, _ in _POINTS]
    for name, function in _ACTIVATIONS.items()
}


def named(root: Term) -> Term:
    """`root` as `f(x)` or `factor * f(x)`, where `f` is an activation or a slope; or else `root` itself."""
    inner = [x.arguments[0] for x in walk([root], _is_analytic) if x.form in _TRANSCENDENTAL]
    for x in dict.fromkeys(x for each in inner for x in _dominators(each, None) or ()):
        factors = _dominators(root, x)
        for factor in [None] if factors is None else factors[1:]:
            if name := _match(root, x, factor):
                return term(name + "({})", x) if factor is None else factor * term(name + "({})", x)
    return root


def _is_analytic(each: Term) -> bool:
    return each.form in _ANALYTIC


def _dominators(root: Term, fixed: Term | None) -> list[Term] | None:
    """The terms, from `root` down, that lie on every path to a variable other than `fixed`. `None` if it has none."""
    chains: dict[Term, list[Term] | None] = {}
    for each in walk([root], lambda x: _is_analytic(x) and x is not fixed):
        if each is fixed or each.number is not None:
            chains[each] = None
        elif not _is_analytic(each):
            chains[each] = [each]
        else:
            below = [chain for x in each.arguments if (chain := chains[x])]
            chains[each] = (
                [each, *(x for x in below[0] if all(x in chain for chain in below))] if below else None
            )
    return chains[root]


def _match(root: Term, x: Term, factor: Term | None) -> str | None:
    """The name of the function `f` for which `root` is `factor * f(x)`."""
    order = [*walk([root], lambda each: each is not x and each is not factor)]
    names = [*_FUNCTIONS]
    for index, (at, scale) in enumerate(_POINTS):
        values = {x: at} | ({} if factor is None else {factor: scale})
        try:
            for each in order:
                if each not in values:
                    known = each.number
                    values[each] = (
                        _ANALYTIC[each.form](*map(values.get, each.arguments)) if known is None else known
                    )
        except ArithmeticError:
            return None
        found = values[root] / (1 if factor is None else scale)
        names = [name for name in names if abs(found - _FUNCTIONS[name][index]) < _TOLERANCE]
        if not names:
            return None
    return names[0]
