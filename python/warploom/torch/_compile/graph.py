"""Reading and editing a graph of ATen operators, whose nodes carry fake tensors and stay in topological order."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from warploom.torch._compile import inductor
from warploom.torch._compile.inductor import aten, hint, prims, same

CAST = prims.convert_element_type.default
#: The key in `Node.meta` that marks a call of our own as free of effects.
PURE = "warploom_pure"
#: The views that keep the elements and their order.
RESHAPES = {
    aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.alias.default,
    aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
}  # fmt: skip


def value(node: Any) -> Any:
    """The fake value of `node`."""
    return node.meta.get("val")


def elements(node: Node) -> int:
    """How many elements the tensors of `node` had in the call that is being compiled."""
    return sum(math.prod(map(hint, x.shape)) for x in _tensors(node))


def nbytes(node: Node) -> int:
    """How many bytes the tensors of `node` had in the call that is being compiled."""
    return sum(math.prod(map(hint, x.shape)) * x.itemsize for x in _tensors(node))


def _tensors(node: Node) -> list[Tensor]:
    fake = value(node)
    return [x for x in (fake if isinstance(fake, (list, tuple)) else [fake]) if isinstance(x, Tensor)]


def argument(node: Node, index: int, default: Any = None) -> Any:
    """The positional argument of `node` at `index`, which may have been left out."""
    return node.args[index] if index < len(node.args) else default


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(argument(node, 0))
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def is_loop(node: Node) -> bool:
    """Whether `node` computes something in a kernel that Inductor writes."""
    if node.target is operator.getitem:
        return is_loop(argument(node, 0))
    return inductor.is_generated(node) and not is_view(node) and bool(_tensors(node))


def is_size(node: Node) -> bool:
    """Whether `node` reads a tensor's size, or does arithmetic on sizes."""
    is_arithmetic = inductor.schema(node) is None and node.target is not operator.getitem
    return isinstance(value(node), torch.SymInt) and (is_arithmetic or node.target is aten.sym_size.int)


def base(node: Node) -> Node:
    """The node that `node` is a view of, or itself."""
    while is_view(node):
        node = argument(node, 0)
    return node


def sources(node: Node) -> list[Node]:
    """The nodes whose memory `node` reads."""
    return [base(x) for x in node.all_input_nodes]


def consumers(node: Node) -> list[Node]:
    """The nodes that read `node`, directly or through views."""
    return [x for user in node.users for x in (consumers(user) if is_view(user) else [user])]


def sums_columns(node: Node) -> bool:
    """Whether `node` sums a tensor along every axis but its last, as the gradient of a bias or of a gain does."""
    if node.target is not aten.sum.dim_IntList:
        return False
    count = value(argument(node, 0)).dim()
    return count > 1 and {axis % count for axis in argument(node, 1) or ()} == {*range(count - 1)}


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def identity(node: Node) -> Any:
    """A key that is equal for like views of one tensor, which an inference graph repeats for each use."""
    return (node.target, identity(argument(node, 0)), repr(node.args[1:])) if is_view(node) else node


class Half(NamedTuple):
    """The first elements along an axis of `whole`, or as many last ones."""

    whole: Node
    axis: int
    #: 0 or 1.
    side: int


def half_of(node: Node) -> Half | None:
    """The half of another tensor that `node` is a view of, if any."""
    whole = argument(node, 0)
    if node.target is aten.slice.Tensor and argument(node, 4, 1) == 1:
        axis, start = argument(node, 1, 0), argument(node, 2) or 0
    elif node.target is operator.getitem and whole.target in (
        aten.split.Tensor,
        aten.split_with_sizes.default,
    ):
        axis = argument(whole, 2, 0)
        start = sum(piece.shape[axis] for piece in value(whole)[: argument(node, 1)])
        whole = argument(whole, 0)
    else:
        return None
    size, full = value(node).shape[axis], value(whole).shape[axis]
    if not all(isinstance(x, int) for x in (size, full, start)) or not 0 < 2 * size == full:
        return None
    sides = {0: 0, -full: 0, size: 1, -size: 1}
    return Half(whole, axis % value(whole).dim(), sides[start]) if start in sides else None


def calling(graph: Graph, *targets: Any) -> list[Node]:
    """The nodes of `graph` that call one of `targets`, in order."""
    return [node for node in graph.nodes if node.target in targets]


def reads_strides(graph: Graph) -> bool:
    """Whether an operator of `graph` may depend on the strides that its inputs had when it was traced."""
    names = {inductor.schema(node).name for node in graph.nodes if inductor.schema(node)}
    is_foreign = any(name.partition("::")[0] not in ("aten", "prims", "warploom") for name in names)
    reinterprets = any(node.target in (aten.view.dtype, aten.view_as_complex.default) for node in graph.nodes)
    has_kernels = any("triton" in str(node.target) for node in graph.nodes if node.op == "call_function")
    return is_foreign or reinterprets or has_kernels or any("as_strided" in name for name in names)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erases those of `nodes` that nothing reads, and then likewise their inputs, unless they may have effects."""
    remaining = [*nodes]
    while remaining:
        node = remaining.pop()
        if node.users or inductor.is_erased(node):
            continue
        if _is_movable(node) or node.target is operator.getitem or node.meta.get(PURE):
            remaining += node.all_input_nodes
            node.graph.erase_node(node)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused([old])


def _is_movable(node: Node) -> bool:
    return is_view(node) or is_loop(node) or is_size(node) or node.op == "get_attr"


class Hoister:
    """Brings nodes in front of `anchor`. Only Inductor's own work moves, so nothing that depends on a product does."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor
        self._known: dict[Node, bool] = {}

    def can_hoist(self, node: Node) -> bool:
        if node < self.anchor:
            return True
        if node not in self._known:
            late = self._late([node])
            for each in late:
                inputs = [x for x in each.all_input_nodes if x in late]
                self._known[each] = late[each] and all(self._known[x] for x in inputs)
        return self._known[node]

    def hoist(self, nodes: Iterable[Node]) -> None:
        for node in self._late(nodes):
            self.anchor.prepend(node)

    def _late(self, nodes: Iterable[Node]) -> dict[Node, bool]:
        """Those of `nodes` and their ancestors that do not precede the anchor, in order, and whether each may move."""
        late: dict[Node, bool] = {}
        remaining = [*nodes]
        while remaining:
            node = remaining.pop()
            if node not in late and not node < self.anchor:
                late[node] = node is not self.anchor and _is_movable(node) and self._known.get(node, True)
                remaining += node.all_input_nodes if late[node] else []
        return {node: late[node] for node in sorted(late)}


class Emitter:
    """Adds nodes, with their fake values, in front of `anchor`."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor

    def __call__(self, target: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target, arguments, keywords)
        fakes: Any = map_arg((arguments, keywords), value)
        node.meta["val"] = inductor.evaluate(target, *fakes[0], **fakes[1])
        return node

    def again(self, node: Node, changes: dict[Node, Node]) -> Node:
        """A copy of `node`, with other inputs for those in `changes`."""
        given: Any = map_arg((node.args, node.kwargs), lambda x: changes.get(x, x))
        target: Any = node.target
        return self(target, *given[0], **given[1])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(CAST, node, dtype)

    def size(self, node: Node, axes: Iterable[int]) -> Node | int:
        """The product of the sizes of `node` along `axes`."""
        sizes = [self._size(node, axis) for axis in axes]
        constant = math.prod(x for x in sizes if isinstance(x, int))
        symbols: list[Node | int] = [x for x in sizes if isinstance(x, Node)]
        factors = symbols if symbols and constant == 1 else [*symbols, constant]
        return functools.reduce(functools.partial(self, operator.mul), factors)

    def _size(self, node: Node, axis: int) -> Node | int:
        size = value(node).shape[axis]
        if isinstance(size, int):
            return size
        # Asking `node` would keep it in the graph.
        inputs = node.graph.find_nodes(op="placeholder")
        given = (x for x in inputs if isinstance(value(x), torch.SymInt) and same(value(x), size))
        return next(given, None) or self(aten.sym_size.int, node, axis % value(node).dim())

    def grouped(self, node: Node, groups: Sequence[Sequence[int]]) -> Node:
        """`node` with one axis for each of `groups`, which list its axes of more than one element."""
        shape = value(node).shape
        order = [axis for group in groups for axis in group]
        if order == sorted(order) and same(
            [*shape], [math.prod(shape[at] for at in group) for group in groups]
        ):
            return node
        sizes = [self.size(node, group) for group in groups]
        if order != sorted(order):
            node = self(
                aten.permute.default, node, [*order, *(at for at in range(len(shape)) if at not in order)]
            )
        return self(aten.reshape.default, node, sizes)

    def matrix(self, node: Node) -> Node:
        """`node` with all of its axes but the last as rows."""
        last = value(node).dim() - 1
        return self.grouped(node, [range(last), [last]])

    def replay(self, node: Node, views: Iterable[Node]) -> Node:
        """`node` after each of `views` in turn, which were views of another tensor of its shape."""
        for view in views:
            node = self.again(view, {argument(view, 0): node})
        return node
