"""Replaces a linear layer and the cross-entropy of its logits, if nothing else reads those.

It works on Dynamo's graph, before autograd has chosen what to save.
"""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from warploom.torch._compile import machine
from warploom.torch._compile.graph import argument, calling, sole_user
from warploom.torch._compile.inductor import hint, same, share_memory, traced_tensor
from warploom.torch._loss import MOST_CLASSES, is_faster_than_stock

#: The methods that may lie between the two, if they keep the classes and do not narrow the type.
_KEEP_LOGITS = {"view", "reshape", "flatten", "contiguous", "float", "to"}
#: On a GPU, fewer logits than this save less time than the host needs for the further calls.
_FEWEST_LOGITS = 2**28


def fuse_losses(module: GraphModule) -> list[str]:
    """Rewrites `module`, and returns a line of explanation for each cross-entropy."""
    lines = []
    for node in calling(module.graph, F.cross_entropy):
        call = inspect.signature(F.cross_entropy).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        chain = _chain(call.arguments["input"])
        if reason := _objection(node, call.arguments, chain):
            lines.append(f"a cross_entropy stays as it is: {reason}")
        else:
            _replace(node, call.arguments, chain)
            module.recompile()
            lines.append("a cross_entropy and its linear layer became linear_cross_entropy")
    return lines


def _chain(logits: Node) -> list[Node]:
    """The nodes that end with `logits` and only select, reshape and widen rows, after the one that makes those."""
    chain = [logits]
    while (new := traced_tensor(chain[0])) is not None and (
        old := traced_tensor(argument(chain[0], 0))
    ) is not None:
        node = chain[0]
        is_method = (
            node.op == "call_method" and node.target in _KEEP_LOGITS and same(new.numel(), old.numel())
        )
        keeps_values = (
            new.dtype in (old.dtype, torch.float32)
            and old.dtype != torch.float64
            and new.device == old.device
        )
        if (
            not (is_method or _selects_rows(node))
            or not keeps_values
            or not same(new.shape[-1:], old.shape[-1:])
        ):
            break
        chain.insert(0, argument(node, 0))
    return chain


def _selects_rows(node: Node) -> bool:
    """Whether `node` is like `logits[..., :-1, :]`."""
    index = argument(node, 1)
    if node.target is not operator.getitem or not isinstance(index, tuple) or index[-1:] != (slice(None),):
        return False
    return all(x is Ellipsis or isinstance(x, slice) for x in index)


def _layer(linear: Node) -> list[Any]:
    """The input, the weight and the bias of a call of `F.linear`."""
    return [
        argument(linear, at, linear.kwargs.get(name)) for at, name in enumerate(("input", "weight", "bias"))
    ]


def _objection(loss: Node, given: dict[str, Any], chain: list[Node]) -> str | None:
    linear, inputs = chain[0], [x for x in _layer(chain[0]) if x is not None]
    if linear.target is not F.linear:
        return "its logits are not those of a linear layer"
    if not all(map(sole_user, chain)):
        return "its logits are used elsewhere too, or leave the graph"
    if any(traced_tensor(x) is None for x in (*chain, given["target"], *inputs)):
        return "it has tensors of a subclass, or under a transform"
    has_options = any(given[name] is not None for name in ("weight", "size_average", "reduce"))
    if has_options or given["label_smoothing"] != 0 or not isinstance(given["ignore_index"], int):
        return "it has weights for the classes, or label smoothing"
    logits, layer = _fake(chain[-1]), [*map(_fake, inputs)]
    if not _has_a_class_for_each_row(chain, layer, _fake(given["target"])):
        return "it does not have one class for each row"
    if logits.device.type not in ("cpu", "cuda") or not machine.is_modelled(logits.device):
        return "Warploom's has not been measured on this device"
    is_large = logits.is_cpu or hint(logits.numel()) >= _FEWEST_LOGITS
    is_faster = is_faster_than_stock(_fake(linear).dtype, given["reduction"], logits.requires_grad)
    if not (is_large and is_faster and 0 < hint(logits.shape[1]) <= MOST_CLASSES):
        return "Warploom's would be no faster for this size, type and reduction"
    if _may_change(linear, loss, chain, layer):
        return "the layer's arguments or PyTorch's modes may change before it"
    return None


def _fake(node: Node) -> Any:
    return traced_tensor(node)


def _has_a_class_for_each_row(chain: list[Node], layer: list[Tensor], target: Tensor) -> bool:
    x, weight, *bias = layer
    # Rows can be selected from x only while they have its shape.
    selected = [_fake(argument(node, 0)) for node in chain[1:] if _selects_rows(node)]
    is_plain = (_fake(chain[-1]).dim(), weight.dim(), target.dim(), target.dtype) == (2, 2, 1, torch.int64)
    has_plain_bias = all(same(each.shape, weight.shape[:1]) for each in bias)
    return is_plain and has_plain_bias and all(same(each.shape[:-1], x.shape[:-1]) for each in selected)


def _may_change(linear: Node, loss: Node, chain: list[Node], tensors: list[Tensor]) -> bool:
    """Whether a node between `linear` and `loss` touches one of `tensors`, or is there for its effects alone."""
    node = linear.next
    while node is not loss:
        inputs = [fake for x in node.all_input_nodes if (fake := traced_tensor(x)) is not None]
        touches = any(share_memory(x, y) for x in inputs for y in tensors)
        if node not in chain and node.op != "placeholder" and (touches or "example_value" not in node.meta):
            return True
        node = node.next
    return False


def _replace(loss: Node, given: dict[str, Any], chain: list[Node]) -> None:
    graph = loss.graph
    product, result = _fake(chain[0]), _fake(loss)
    with graph.inserting_before(loss):
        # Autocast may have narrowed the layer's arguments.
        x, weight, bias = (x and graph.call_method("to", (x, product.dtype)) for x in _layer(chain[0]))
        for node in filter(_selects_rows, chain[1:]):
            x = graph.call_function(operator.getitem, (x, argument(node, 1)))
        x = graph.call_method("reshape", (x, -1, graph.call_method("size", (x, -1))))
        arguments = x, weight, given["target"], bias, given["ignore_index"], given["reduction"]
        fused = graph.call_function(torch.ops.warploom.linear_cross_entropy.default, arguments)
        new = graph.call_method("to", (fused, result.dtype))
    new.meta = loss.meta
    loss.replace_all_uses_with(new)
    for node in (loss, *reversed(chain)):
        graph.erase_node(node)
