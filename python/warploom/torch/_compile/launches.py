"""Turns the pending products of a graph into calls of the operator `warploom::launch`."""

import itertools
import json
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from warploom.torch._compile import terms
from warploom.torch._compile.call import LAUNCH
from warploom.torch._compile.graph import (
    Emitter,
    argument,
    base,
    consumers,
    erase_unused,
    identity,
    is_loop,
    is_size,
    reads_strides,
    value,
)
from warploom.torch._compile.inductor import aten
from warploom.torch._compile.joins import Join, join_of, may_be_strided
from warploom.torch._compile.product import TYPE_NAMES, Product, Result, Weight, product_of
from warploom.torch._compile.terms import SCATTER, term

_CASTS = {**TYPE_NAMES, torch.uint8: "u8"}


def emit_launches(graph: Graph, launches: list[list[Node]]) -> None:
    """Replaces each of `launches`, which is the nodes of one product or of siblings, with one call."""
    fenced, keeps_strides = _after_a_kernel(graph), reads_strides(graph)
    for nodes in launches:
        emit, call = Emitter(nodes[0]), _Call()
        products = [product_of(node) for node in nodes]
        requests = [call.request(each, any(node in fenced for node in nodes)) for each in products]
        olds = {(node, argument(user, 1)): user for node in nodes for user in node.users}
        joins = [] if keeps_strides else _joins(olds)
        kinds = {
            (node, at): call.kind(result, olds.get((node, at)), joins)
            for node, product in zip(nodes, products, strict=True)
            for at, result in enumerate(product.results)
        }
        new, spec = itertools.count(len(call.inputs)), []
        for node, request in zip(nodes, requests, strict=True):
            results = [kind for (owner, _), kind in kinds.items() if owner is node]
            spec.append({"request": request | {"out": [*_outputs(results, new)]}, "results": results})
        launch = emit(LAUNCH, [*call.inputs.values()], json.dumps(spec))
        outputs = [emit(operator.getitem, launch, at) for at in range(len(call.outputs))]
        for join in joins:
            join.replace_with(outputs[call.outputs.index(join.cat)])
        for key, old in olds.items():
            output, piece = outputs[kinds[key]["output"]], kinds[key]["piece"]
            if old.users:
                old.replace_all_uses_with(
                    Emitter(old)(aten.slice.Tensor, output, *piece[:3]) if piece else output
                )
        erase_unused([*olds.values(), *outputs])


def _joins(olds: dict[tuple[Node, int], Node]) -> list[Join]:
    """The concatenations of `olds`, which are a launch's results by their products' nodes and their positions."""
    results = {old: product_of(node).results[at] for (node, at), old in olds.items()}
    free = [
        old
        for old, x in results.items()
        if x.term.form != SCATTER and x.kept in (None, "column") and not x.is_padded
    ]
    joins = []
    for cat in dict.fromkeys(x for old in free for x in consumers(old)):
        if (join := join_of(cat, free)) and may_be_strided(join):
            joins.append(join)
            free = [x for x in free if x not in join.results]
    return joins


def epilogue(product: Product) -> str | None:
    """The text of the epilogue of `product`, if it needs one."""
    if product.is_bare:
        return None
    return terms.text(
        [
            x.term if x.term.form == SCATTER else term(_CASTS[x.dtype] + "({})", x.term)
            for x in product.results
        ]
    )


def _outputs(kinds: list[dict[str, Any]], new: Iterator[int]) -> Iterator[dict[str, int]]:
    for kind in kinds:
        yield {"position": next(new) if kind["target"] is None else kind["target"]}


def _after_a_kernel(graph: Graph) -> set[Node]:
    """The nodes that wait for one of Inductor's kernels, which starts only when all earlier work has ended.

    Nothing is still writing the graph's inputs by then.
    """
    fenced: set[Node] = set()
    for node in graph.nodes:
        is_kernel = (
            is_loop(node) and getattr(value(node), "is_cuda", False) and "empty" not in str(node.target)
        )
        # A size is known before its tensor is.
        if is_kernel or any(x in fenced and not is_size(x) for x in node.all_input_nodes):
            fenced.add(node)
    return fenced


class _Call:
    """Collects the inputs and the outputs of one call."""

    def __init__(self) -> None:
        self.inputs: dict[Any, Node] = {}
        #: For each tensor that the call returns, the concatenation that it is, if any.
        self.outputs: list[Node | None] = []

    def position(self, node: Node) -> int:
        self.inputs.setdefault(identity(node), node)
        return [*self.inputs].index(identity(node))

    def array(self, node: Node) -> dict[str, Any]:
        return {"position": self.position(node)}

    def kind(self, result: Result, old: Node | None, joins: list[Join]) -> dict[str, Any]:
        """What `call` needs to know of `result`, whose node `old` may be a piece of one of `joins`."""
        join, piece = next((x for x in joins if old in x.results), None), None
        if join is None or join.cat not in self.outputs:
            self.outputs.append(join and join.cat)
        if join and old:
            at = join.results.index(old)
            piece = join.axis, sum(join.sizes[:at]), sum(join.sizes[: at + 1]), sum(join.sizes)
        return {
            "dtype": str(result.dtype).removeprefix("torch."),
            "kept": result.kept,
            "is_padded": result.is_padded,
            "output": self.outputs.index(join.cat) if join else len(self.outputs) - 1,
            "target": None if result.target is None else self.position(result.target),
            "piece": piece,
        }

    def request(self, product: Product, is_fenced: bool) -> dict[str, Any]:
        weights = [*(pair.b for pair in product.pairs), *([product.up] if product.up else [])]
        # A view costs the host a microsecond or two in every call.
        is_linear = "scale_a" not in product.entries and all(
            x.description or _is_transposed(x.array) for x in weights
        )

        def weight(given: Weight) -> dict[str, Any]:
            if given.description:
                return self.array(given.array) | {"description": given.description}
            return self.array(argument(given.array, 0) if is_linear else given.array)

        request: dict[str, Any] = {"a": self.array(product.a), "b": weight(product.b), "is_linear": is_linear}
        request |= {key: self.array(x) if isinstance(x, Node) else x for key, x in product.entries.items()}
        request["constant_weight"] = is_fenced and all(base(x.array).op == "placeholder" for x in weights)
        # Otherwise each number of rows might compile a kernel.
        request["fixed_size"] = all(isinstance(size, int) for size in value(product.a).shape)
        if len(product.pairs) > 1:
            request["terms"] = [[self.array(pair.a), weight(pair.b)] for pair in product.pairs[1:]]
        if product.up:
            request["up"] = weight(product.up)
        if text := epilogue(product):
            request |= {
                "epilogue": text,
                "operands": {name: self.array(x) for name, x in product.operands.items()},
            }
        return request


def _is_transposed(matrix: Node) -> bool:
    return matrix.target is aten.permute.default and [*argument(matrix, 1)] == [1, 0]
