"""What PyTorch assumes of the tensors that a graph returns, and so when a rewrite must leave one as it was traced."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from warploom.torch._compile import inductor
from warploom.torch._compile.graph import Emitter, is_view, value
from warploom.torch._compile.inductor import aten, hint, same


def restore_layouts(graph: Graph) -> None:
    """Gives each aliased output its traced order again, which Inductor drops when it joins an addend to a product."""
    for node, strides in dict(inductor.traced_strides(graph.find_nodes(op="output")[0])).items():
        if getattr(node, "target", None) is not aten.addmm.default or not is_aliased(node):
            continue
        if hint(strides[0]) < hint(strides[1]):
            readers, emit = [*node.users], Emitter(node.next)
            columns = emit(aten.permute.default, node, [1, 0])
            columns = emit(aten.clone.default, columns, memory_format=torch.contiguous_format)
            restored = emit(aten.permute.default, columns, [1, 0])
            for reader in readers:
                reader.replace_input_with(node, restored)


def is_returned(node: Node) -> bool:
    """Whether the user gets `node` or a view of it."""
    return any(is_users for _, is_users in _outputs(node))


def is_aliased(node: Node) -> bool:
    """Whether the user gets several tensors that lie in `node`.

    They must go on sharing its memory, and autograd makes them again from `node` by the offsets that it traced.
    """
    return sum(is_users for _, is_users in _outputs(node)) > 1


def must_keep_layout(node: Node) -> bool:
    """Whether an output depends on the strides that `node` was traced with.

    If a saved tensor has others, PyTorch compiles the backward pass for their values in the first call, whatever the
    sizes of later ones.
    """
    saved = (fake for fake, is_users in _outputs(node) if not is_users)
    return is_aliased(node) or any(map(_may_have_dynamic_strides, saved))


def _outputs(node: Node) -> Iterator[tuple[Tensor, bool]]:
    """Each output that is `node` or a view of it, and whether it is the user's and not the backward pass's."""
    for user in node.users:
        if user.op == "output":
            yield from ((value(node), is_users) for x, is_users in inductor.returned_by(user) if x is node)
        elif is_view(user):
            yield from _outputs(user)


def _may_have_dynamic_strides(fake: Tensor) -> bool:
    """Whether a stride of `fake` depends on a dynamic size, as it lies now or as a product would store it."""
    axes = [at for at, size in enumerate(fake.shape) if not same(size, 1)]
    # No stride of a stored matrix depends on its number of rows.
    sizes = [fake.shape[at] for at in (axes if len(axes) > 2 else axes[1:])]
    return not all(isinstance(x, int) for x in (*sizes, *map(fake.stride, axes)))
