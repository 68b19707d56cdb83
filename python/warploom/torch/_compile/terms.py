"""Expressions of the epilogue language, as a graph of shared terms."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

#: A term that is nested more deeply than this gets a definition, which keeps the text within the language's limit.
_DEEPEST = 6


@dataclass(frozen=True, eq=False)
class Term:
    """An operation on other terms, or with no `arguments` a name or a number. `term` makes equal ones identical."""

    #: Its text, with `{}` for each argument.
    form: str
    arguments: tuple["Term", ...]

    def __add__(self, other: "Term | float") -> "Term":
        return term("{} + {}", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return term("{} * {}", self, other)

    @property
    def number(self) -> float | None:
        """Its value, if it is a constant."""
        is_number = not self.arguments and (self.form[0] in "-0123456789" or self.form == "inf")
        return float(self.form) if is_number else None


_TERMS: "WeakValueDictionary[tuple[str, tuple[Term, ...]], Term]" = WeakValueDictionary()


def term(form: str, *arguments: Term | float) -> Term:
    """The term of this `form`. A number among `arguments` becomes a constant: an `int` stays an integer."""
    key = form, tuple(x if isinstance(x, Term) else term(repr(x)) for x in arguments)
    return _TERMS.setdefault(key, Term(*key))


PARTNER, SCATTER = "partner({}, {})", "scatter({}, {})"
ACC, GATE, UP = term("acc"), term("gate"), term("up")


def walk(roots: Iterable[Term], enters: Callable[[Term], bool] = lambda _: True) -> Iterator[Term]:
    """Each term under `roots` once, after its arguments. The arguments of one that `enters` refuses are left out."""
    seen: set[Term] = set()

    def visit(each: Term) -> Iterator[Term]:
        if each not in seen:
            seen.add(each)
            for argument in each.arguments if enters(each) else ():
                yield from visit(argument)
            yield each

    for root in roots:
        yield from visit(root)


def substitute(root: Term, changes: dict[Term, Term]) -> Term:
    """`root`, with other terms for those in `changes`."""
    new: dict[Term, Term] = {}
    for each in walk([root], lambda x: x not in changes):
        new[each] = changes.get(each) or term(each.form, *(new[x] for x in each.arguments))
    return new[root]


def vanishes(root: Term) -> bool:
    """Whether `root` is zero wherever the product's sums are, given finite operands."""
    zeros = {ACC, GATE, UP}
    for each in walk([root]):
        flags = [x in zeros for x in each.arguments]
        if each.form == "where({}, {}, {})":
            is_zero = all(flags[1:])
        elif each.form in ("{} + {}", "{} - {}", "-{}", "relu({})", "silu({})", "gelu({})", "gelu_tanh({})"):
            is_zero = all(flags)
        else:
            is_zero = each.number == 0 or (each.form == "{} * {}" and any(flags))
        if is_zero:
            zeros.add(each)
    return root in zeros


def text(results: Sequence[Term]) -> str:
    """The epilogue that has these `results`."""
    terms = [*walk(results)]
    uses = Counter([*results, *(x for each in terms for x in each.arguments)])
    definitions: list[str] = []
    printed: dict[Term, str] = {}
    depths: dict[Term, int] = {}
    operations: set[Term] = set()  # Those whose text needs brackets beside an operator.
    for each in terms:
        is_call = each.form.endswith((")", "]"))
        parts = [f"({printed[x]})" if x in operations and not is_call else printed[x] for x in each.arguments]
        printed[each] = each.form.format(*parts)
        depths[each] = 1 + max((depths[x] for x in each.arguments), default=0)
        if each.arguments and each not in results and (uses[each] > 1 or depths[each] > _DEEPEST):
            definitions.append(f"t{len(definitions)} = {printed[each]}")
            printed[each], depths[each] = f"t{len(definitions) - 1}", 0
        elif (each.arguments and not is_call) or each.form.startswith("-"):
            operations.add(each)
    return "; ".join([*definitions, ", ".join(printed[x] for x in results)])
