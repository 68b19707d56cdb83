"""Says what became of each product of a graph."""

from collections import Counter

from torch import Tensor
from torch.fx import Node

from warploom.torch._compile.graph import value
from warploom.torch._compile.inductor import hint
from warploom.torch._compile.launches import epilogue
from warploom.torch._compile.product import TYPE_NAMES, Product, product_of


def explanation(launches: list[list[Node]], left: list[tuple[Node, str]]) -> str:
    """The text for a graph with these `launches`, in which the products in `left` stayed as they were.

    Entries that are alike, as those of a model's layers are, appear once with their number.
    """
    products = [product_of(node) for nodes in launches for node in nodes]
    count = sum(len(each.pairs) + (each.up is not None) for each in products)
    entries = Counter("\n  beside ".join(_describe(product_of(node)) for node in nodes) for nodes in launches)
    entries.update(f"{node.target} of {_shapes(node)} stays as it is: {reason}" for node, reason in left)
    lines = [f"warploom: products taken: {count}; launches: {len(launches)}; products left: {len(left)}"]
    lines += [f"{times:4} x " + entry.replace("\n", "\n     ") for entry, times in entries.items()]
    return "\n".join(lines)


def _describe(product: Product) -> str:
    a = value(product.a)
    depths = [str(hint(value(pair.a).shape[-1])) for pair in product.pairs]
    depth = depths[0] if len(depths) == 1 else f"({'+'.join(depths)})"
    sizes = "x".join(map(str, [*map(hint, a.shape[:-1]), hint(product.b.columns), depth]))
    kinds = {"quantised": product.b.description, "gated": product.up, "grouped": product.entries.get("offs")}
    words = [sizes, TYPE_NAMES.get(a.dtype, "fp8"), *(name for name, x in kinds.items() if x)]
    head = " ".join(words) + (f": {text}" if (text := epilogue(product)) else "")
    return "\n    ".join([head, *dict.fromkeys(product.notes)])


def _shapes(node: Node) -> str:
    tensors = [value(x) for x in node.all_input_nodes if isinstance(value(x), Tensor)]
    return ", ".join(str([*map(hint, x.shape)]) for x in tensors)
