"""Spares a step of decoding its copies of the cache.

Under grouped-query attention, models repeat each head of the keys and the values for the queries that share it. Some of
PyTorch's kernels read each head once instead. This works on Dynamo's graph, before PyTorch has chosen its kernel.
"""

import operator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from warploom.torch._compile import inductor
from warploom.torch._compile.graph import argument, calling, sole_user
from warploom.torch._compile.inductor import aten, same, traced_tensor

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_FIRST_OF_EACH = slice(None), slice(None), 0


def share_heads(module: GraphModule) -> list[str]:
    """Rewrites `module`, and returns a line of explanation for each attention that it changed."""
    lines = []
    for node in calling(module.graph, F.scaled_dot_product_attention):
        given: dict[str, Any] = {**dict(zip(_PARAMETERS, node.args, strict=False)), **node.kwargs}
        repeated = {name: given[name] for name in ("key", "value")}
        if _may_share(node, given, repeated):
            shared = {name: _copy_once(each) for name, each in repeated.items()}
            node.args, node.kwargs = (), {**given, **shared, "enable_gqa": True}
            for each in repeated.values():
                module.graph.erase_node(each)
            module.recompile()
            lines.append("an attention reads each head of its keys and values once, with no repeated copy")
    return lines


def _may_share(attention: Node, given: dict[str, Any], repeated: dict[str, Node]) -> bool:
    """Whether `attention` is for one position, and PyTorch has a fused kernel for the heads in its `repeated` inputs."""
    if any(traced_tensor(x) is None for x in attention.all_input_nodes):
        return False
    fakes: Any = map_arg(given, traced_tensor)
    query, (key, value) = fakes["query"], map(_heads, repeated.values())
    if (
        key is None
        or value is None
        or given["key"] is given["value"]
        or not same(key.shape[1], value.shape[1])
    ):
        return False
    if query.dim() != 4 or not same(query.shape[1:3], (fakes["key"].shape[1], 1)):
        return False
    arguments = {**fakes, "key": key, "value": value, "enable_gqa": True}
    names = inductor.operators_of(aten.scaled_dot_product_attention.default, **arguments)
    return any(name.startswith("aten::_scaled_dot_product") and "math" not in name for name in names)


def _heads(node: Node) -> Tensor | None:
    """The fake tensor whose heads `node`, which nothing else reads, has each several times in a row."""
    new, old = traced_tensor(node), traced_tensor(argument(node, 0))
    if new is None or old is None or node.op != "call_method" or new.dim() != 4 or not sole_user(node):
        return None
    if node.target == "repeat_interleave" and argument(node, 2, node.kwargs.get("dim")) in (1, -3):
        return old if isinstance(argument(node, 1, node.kwargs.get("repeats")), int) else None
    is_expanded = old.dim() == 5 and same(old.stride(2), 0)
    joins_heads = is_expanded and same((old.shape[0], *old.shape[3:]), (new.shape[0], *new.shape[2:]))
    return old[_FIRST_OF_EACH] if node.target in ("reshape", "flatten") and joins_heads else None


def _copy_once(repeated: Node) -> Node:
    """Adds a copy of each head that `repeated` repeats. Inductor drops it, unless the cache is written before it is read."""
    graph, heads = repeated.graph, argument(repeated, 0)
    with graph.inserting_before(repeated):
        if repeated.target != "repeat_interleave":
            heads = graph.call_function(operator.getitem, (heads, _FIRST_OF_EACH))
        return graph.call_method("clone", (heads,))
