"""Lets the products that read a row's sum finish it, so that it costs no launch. That pays with few rows."""

from torch.fx import Graph, Node

from warploom.torch._compile.graph import Emitter, argument, base, consumers, erase_unused, value
from warploom.torch._compile.inductor import same
from warploom.torch._compile.product import (
    PARTIAL_SUM_COLUMNS,
    Result,
    add,
    pending,
    product_of,
    products,
    update,
)
from warploom.torch._compile.terms import substitute, term, walk

#: Each warp of a reader adds up its own rows, so with more a kernel that does it once is the cheaper.
_MOST_ROWS = 16


def defer_row_sums(graph: Graph) -> None:
    for node in products(graph):
        product = product_of(node)
        shape = value(product.a).shape[0], product.b.columns
        if (
            not all(isinstance(size, int) for size in shape)
            or shape[0] > _MOST_ROWS
            or shape[1] % PARTIAL_SUM_COLUMNS
        ):
            continue
        olds = {argument(user, 1): user for user in node.users}
        deferred = [at for at, old in olds.items() if _can_defer(product.results[at], old)]
        if not deferred:
            continue
        results = [_in_runs(each) if at in deferred else each for at, each in enumerate(product.results)]
        news = add(Emitter(node), product._replace(results=tuple(results)))
        for at, old in olds.items():
            if at in deferred:
                for reader in dict.fromkeys(consumers(old)):
                    _finish_in(reader, old, news[at])
            else:
                old.replace_all_uses_with(news[at])
        erase_unused([*olds.values(), *news])


def _can_defer(result: Result, sums: Node) -> bool:
    """Whether `sums`, the node of `result`, is a row's sum that only epilogues read, each for its own row."""
    is_wide = result.kept == "row" and result.dtype.itemsize >= 4
    return is_wide and all(x.target is pending and _reads_by_row(x, sums) for x in consumers(sums))


def _reads_by_row(reader: Node, sums: Node) -> bool:
    product, rows = product_of(reader), len(value(sums))
    names = [name for name, x in product.operands.items() if base(x) is sums]
    multiplied = [base(x) for pair in product.pairs for x in (pair.a, pair.b.array)]
    if not product.is_plain or not same(value(product.a).shape[0], rows) or sums in multiplied:
        return False
    leaves = {*walk(each.term for each in product.results)}
    arrays = [value(product.operands[name]) for name in names]
    is_whole = all(x.numel() == rows and (rows == 1 or x.shape == (rows, 1)) for x in arrays)
    return is_whole and all(term(name) in leaves for name in names)


def _in_runs(result: Result) -> Result:
    return result._replace(
        term=term("head_sum({}, {})", *result.term.arguments, PARTIAL_SUM_COLUMNS), kept="run"
    )


def _finish_in(reader: Node, sums: Node, partial_sums: Node) -> None:
    product = product_of(reader)
    old = {name: x for name, x in product.operands.items() if base(x) is sums}
    changes = {term(name): term(f"sum({name}[row])") for name in old}
    results = tuple(each._replace(term=substitute(each.term, changes)) for each in product.results)
    update(
        reader,
        product._replace(results=results, operands={**product.operands, **dict.fromkeys(old, partial_sums)}),
    )
    erase_unused(x for x in old.values() if x is not sums)
