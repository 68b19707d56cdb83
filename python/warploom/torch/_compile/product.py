"""A product while the graph is rewritten: one node, whose argument says all that Warploom will be asked."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from warploom._quantized import QuantizedWeight
from warploom.torch._compile.graph import PURE, Emitter, argument, calling, replace, sole_user, value
from warploom.torch._compile.inductor import aten, hint
from warploom.torch._compile.terms import ACC, Term
from warploom.torch._gradients import accumulator_type

TYPE_NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
#: A padded row starts on a multiple of this many bytes, as TMA likes best.
_PITCH_BYTES = 128
#: The columns in a partial sum of a row. Every warp holds as many, so no further kernel joins them.
PARTIAL_SUM_COLUMNS = 16


class Weight(NamedTuple):
    """B as [.., K, N], or the data of a quantised weight with its `description`."""

    array: Any
    description: str | None = None

    @property
    def columns(self) -> Any:
        fake = value(self.array) if isinstance(self.array, Node) else self.array
        return QuantizedWeight(self.description, fake).shape[-2] if self.description else fake.shape[-1]


class Pair(NamedTuple):
    """Two operands that are multiplied."""

    a: Any
    b: Weight


class Result(NamedTuple):
    term: Term
    dtype: torch.dtype
    #: What a sum has one number for: each `"row"`, `"column"` or `"run"`. `None` if the result has every element.
    kept: str | None = None
    #: Whether its rows are padded.
    is_padded: bool = False
    #: The graph's input into which `term`, which is then a `scatter`, writes.
    target: Any = None

    def allocate(self, like: Tensor, shape: list[Any]) -> Tensor:
        """An uninitialised tensor for this result of a product of `shape`."""
        if self.target is not None:
            return torch.empty_like(self.target)
        if self.kept == "run":
            return like.new_empty([shape[0], shape[1] // PARTIAL_SUM_COLUMNS], dtype=self.dtype)
        if self.kept:
            return like.new_empty([shape[-2 if self.kept == "row" else -1]], dtype=self.dtype)
        if not self.is_padded:
            return like.new_empty(shape, dtype=self.dtype)
        pitch = shape[-1] + -shape[-1] % (_PITCH_BYTES // self.dtype.itemsize)
        return like.new_empty_strided(shape, [pitch, 1], dtype=self.dtype)


class Product(NamedTuple):
    """FX sees the nodes in these fields, and keeps them up to date."""

    #: The product is the sum of theirs.
    pairs: tuple[Pair, ...]
    results: tuple[Result, ...]
    #: Further entries of the request, such as `tf32`, `offs` and `scale_a`.
    entries: Mapping[str, Any]
    #: The second weight of a gated product.
    up: Weight | None = None
    #: The arrays that the results name.
    operands: Mapping[str, Any] = {}
    #: What was done and what was not, for the explanation.
    notes: tuple[str, ...] = ()

    @property
    def a(self) -> Any:
        return self.pairs[0].a

    @property
    def b(self) -> Weight:
        return self.pairs[0].b

    @property
    def rows(self) -> int:
        return hint(value(self.a).shape[-2])

    @property
    def is_plain(self) -> bool:
        """Whether it multiplies matrices, with no batch, groups or scales."""
        return value(self.a).dim() == 2 and not {"offs", "scale_a"} & self.entries.keys()

    @property
    def divides_k(self) -> bool:
        """Whether its groups lie along K, as in the gradient of experts' weights. It then gets no epilogue."""
        return "offs" in self.entries and value(self.b.array).dim() == 2

    @property
    def is_simple(self) -> bool:
        """Whether it is plain, and has one weight."""
        return self.is_plain and len(self.pairs) == 1 and self.up is None

    @property
    def is_bare(self) -> bool:
        """Whether it has no epilogue yet."""
        return [(x.term, x.kept, x.target) for x in self.results] == [(ACC, None, None)]

    def noting(self, *notes: str) -> "Product":
        return self._replace(notes=(*self.notes, *notes))


def bare(a: Node, b: Weight, dtype: torch.dtype, entries: Mapping[str, Any]) -> Product:
    """The product of `a` and `b`, stored as `dtype`."""
    return Product((Pair(a, b),), (Result(ACC, dtype),), entries)


def result_shape(a: Tensor, b: Weight, offs: Tensor | None) -> list[Any]:
    """The shape of the product of `a` and the tensor in `b`. Groups along K give a matrix each."""
    groups = [offs.shape[0]] if offs is not None and b.array.dim() == 2 else []
    return [*groups, *a.shape[:-1], b.columns]


def pending(product: Product) -> list[Tensor]:
    """The target of a product's node, which only ever meets fake tensors."""
    shape = result_shape(product.a, product.b, product.entries.get("offs"))
    return [result.allocate(product.a, shape) for result in product.results]


def add(emit: Emitter, product: Product) -> list[Node]:
    """Adds `product` to the graph, and returns its results."""
    node = emit(pending, product)
    node.meta[PURE] = True
    return [emit(operator.getitem, node, index) for index in range(len(product.results))]


def products(graph: Graph) -> list[Node]:
    return calling(graph, pending)


def product_of(node: Node) -> Product:
    return argument(node, 0)


def update(node: Node, product: Any) -> None:
    """Makes `node` compute `product`, whose results are of the shapes and types that it had."""
    node.update_arg(0, product)


def producer(result: Node) -> Node | None:
    """The node of the product that has `result` as one of its own."""
    is_result = result.target is operator.getitem and argument(result, 0).target is pending
    return argument(result, 0) if is_result else None


def rescale(node: Node, pair: Pair, factor: Node | float, note: str) -> None:
    """Replaces the bare, simple product at `node` with `factor` times that of `pair`, rounded only once."""
    emit, old = Emitter(node), result_of(node)
    result = Result(ACC, accumulator_type(value(old).dtype))
    (sums,) = add(emit, product_of(node)._replace(pairs=(pair,), results=(result,)).noting(note))
    replace(old, emit.cast(emit(aten.mul.Tensor, sums, factor), value(old).dtype))


def result_of(node: Node) -> Node:
    """The one result of the bare product at `node`."""
    result = sole_user(node)
    assert result is not None
    return result
