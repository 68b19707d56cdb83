"""Takes a graph's products from PyTorch.

Each becomes a bare product in the type of its sums, and ordinary operators for whatever else it did, such as adding a
bias. That means the same however much of it `fuse` then puts back, and leaves later passes one kind of node to know.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from warploom import _native
from warploom._quantized import QuantizedWeight
from warploom.torch import _operators
from warploom.torch._compile import inductor, machine, race
from warploom.torch._compile.graph import Emitter, value
from warploom.torch._compile.inductor import aten, same
from warploom.torch._compile.product import TYPE_NAMES, Weight, add, bare
from warploom.torch._gradients import accumulator_type

#: The key in `Node.meta` that marks what was part of a product.
OWN = "warploom_own"
#: PyTorch's products, with the request's key for each of their first arguments.
_KEYS = {
    "aten::mm": ["a", "b"],
    "aten::bmm": ["a", "b"],
    "aten::addmm": ["bias", "a", "b"],
    "aten::baddbmm": ["bias", "a", "b"],
    "aten::_scaled_mm": ["a", "b", "scale_a", "scale_b", "bias", "scale_result"],
    "aten::_grouped_mm": ["a", "b", "offs", "bias"],
}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_OURS = ("warploom::matmul", "warploom::product")
_KEPT_AS_GIVEN = {"epilogue", "plan", "batch_invariant", "interleaved", "rows", "offs", "scale_a"}
_GATED = {"swiglu": "silu", "geglu": "gelu"}


def is_product(node: Node) -> bool:
    return inductor.schema(node) is not None and inductor.schema(node).name in (*_KEYS, *_OURS)


def take_products(graph: Graph, always_race: bool) -> list[tuple[Node, str]]:
    """Replaces the products of `graph` with pending ones. Returns those that stay, each with the reason."""
    left, is_mutated = [], False
    for node in [*graph.nodes]:
        is_mutated |= inductor.schema(node) is not None and inductor.schema(node).is_mutable
        if not is_product(node):
            continue
        if is_mutated:
            reason: str | None = "it follows a write to one of the graph's inputs"
        elif inductor.schema(node).name in _OURS:
            reason = _take_ours(node)
        else:
            reason = _take_theirs(node, always_race)
        if reason:
            left.append((node, reason))
    return left


def _take_theirs(node: Node, always_race: bool) -> str | None:
    given = zip(_KEYS[inductor.schema(node).name], _arguments(node), strict=False)
    request: dict[str, Any] = {key: x for key, x in given if x is not None}
    a, b, dtype = value(request["a"]), value(request["b"]), value(node).dtype
    request |= {"tf32": machine.allows_tf32(a), "out_dtype": dtype}
    if reason := _unsupported(node, request):
        return reason
    if same(a.shape[-1], 1) and request.keys() == {"a", "b", "tf32", "out_dtype"} and a.dtype == dtype:
        # An outer product, such as a rotary embedding's angles, adds nothing up. Inductor fuses it with its readers.
        emit = Emitter(node)
        outer = emit(aten.mul.Tensor, request["a"], request["b"])
        if not value(outer).is_contiguous():
            outer = emit(aten.clone.default, outer, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(outer)
        node.graph.erase_node(node)
        return None
    is_uncertain = always_race or not machine.has_known_lead(a, b, request["tf32"])
    if is_uncertain and (reason := race.objection(node, request)):
        return reason
    # These two scale the product and what is added, as Warploom's do. Where beta is 0, the addend is not read.
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    request |= {"alpha": alpha, "beta": beta, "add": request.pop("bias", None)}
    _replace(node, request, dtype)
    return None


def _arguments(node: Node) -> list[Any]:
    """All the arguments of `node`, in the order of its schema."""
    rest = inductor.schema(node).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _unsupported(node: Node, request: dict[str, Any]) -> str | None:
    a, b = value(request["a"]), value(request["b"])
    if a.device.type not in ("cpu", "cuda") or a.layout != torch.strided or b.layout != torch.strided:
        return "its operands are not strided tensors on the CPU or a GPU"
    if value(node).dtype not in TYPE_NAMES:
        return f"its result is {value(node).dtype}"
    if not all(isinstance(node.kwargs.get(name, 1), (int, float)) for name in ("alpha", "beta")):
        return "its alpha or beta is a symbol"
    if "offs" in request and a.dim() != 2:
        return "its groups are of columns"
    if "scale_a" in request:
        scales = [value(request[name]) for name in ("scale_a", "scale_b")]
        is_whole = all(same(x.numel(), 1) for x in scales)
        is_by_row = same([x.shape for x in scales], [(a.shape[0], 1), (1, b.shape[1])])
        is_known = a.dtype in _FP8 and b.dtype in _FP8 and all(x.dtype == torch.float32 for x in scales)
        if "scale_result" in request or not is_known or not (is_whole or is_by_row):
            return "it is not of fp8 with a scale for each tensor, or for each row and column"
    return None


def _take_ours(node: Node) -> str | None:
    """Takes apart a call that `accelerate` or the user made, so that more can be fused into it."""
    request: Any = _operators.request_of(_arguments(node))
    request = {key: x for key, x in request.items() if x is not None and x is not False}
    if own := request.keys() & _KEPT_AS_GIVEN:
        return f"it is Warploom's already, and its {min(own)} stays as it was given"
    if "activation" in request:
        request["activation"] = _native.activation_name(request["activation"])
    result = value(node)[0] if isinstance(value(node), list) else value(node)
    if not _is_linear_layer(request, result.dtype):
        return "it is Warploom's already, and no plain linear layer"
    _replace(node, request, result.dtype)
    return None


def _is_linear_layer(request: dict[str, Any], dtype: torch.dtype) -> bool:
    """Whether `request`, whose result is of `dtype`, multiplies rows of floats by one matrix, or by a gate and an up."""
    a = value(request["a"])
    if (
        a.dim() < 2
        or not {a.dtype, dtype} <= TYPE_NAMES.keys()
        or accumulator_type(a.dtype) != accumulator_type(dtype)
    ):
        return False
    for weight in (_weight(request[key]) for key in ("b", "up") if key in request):
        fake = value(weight.array)
        shape = QuantizedWeight(weight.description, fake).shape if weight.description else fake.shape
        if len(shape) != 2 or not (weight.description or fake.dtype == a.dtype):
            return False
    if not all(isinstance(request[key], (int, float)) for key in ("alpha", "beta")) or not request["alpha"]:
        return False
    return (
        not request.keys() & {"bias", "add"} if "up" in request else request.get("activation") not in _GATED
    )


def _weight(given: Any) -> Weight:
    return Weight(given.data, given.description) if isinstance(given, QuantizedWeight) else Weight(given)


def _replace(node: Node, request: dict[str, Any], dtype: torch.dtype) -> None:
    new = node.prev
    result = _expand(Emitter(node), request, dtype)
    while (new := new.next) is not node:
        new.meta[OWN] = True
    # `warploom::product` gives a list of its one result.
    for old in [*node.users, node] if isinstance(value(node), list) else [node]:
        old.replace_all_uses_with(result)
        node.graph.erase_node(old)


def _expand(emit: Emitter, request: dict[str, Any], dtype: torch.dtype) -> Node:
    """Adds the nodes for `activation(alpha * a @ b + beta * add + bias)` as `dtype`, and returns the last."""
    a, alpha, beta = request["a"], request["alpha"], request["beta"]
    addend = request.get("add") if beta else None
    bias, activation = request.get("bias"), request.get("activation")
    entries = {key: request[key] for key in ("tf32", "offs", "scale_a", "scale_b") if request.get(key)}
    is_bare = alpha == 1 and not (addend or bias or activation)

    def multiply(given: Any) -> Node:
        weight, leading = _weight(given), range(value(a).dim() - 1)
        is_flattened = len(leading) > 1 and (weight.description or value(weight.array).dim() == 2)
        product = bare(
            emit.matrix(a) if is_flattened else a,
            weight,
            dtype if is_bare else accumulator_type(dtype),
            entries,
        )
        (result,) = add(emit, product)
        if is_flattened:
            sizes = [*(emit.size(a, [axis]) for axis in leading), emit.size(result, [1])]
            result = emit(aten.reshape.default, result, sizes)
        return result if alpha == 1 else emit(aten.mul.Tensor, result, alpha)

    def widened(node: Node) -> Node:
        # An addition widens 16 bits by itself.
        return node if value(node).dtype.itemsize == 2 else emit.cast(node, accumulator_type(dtype))

    x = multiply(request["b"])
    up = multiply(request["up"]) if "up" in request else None
    if addend:
        x = emit(
            aten.add.Tensor,
            x,
            widened(addend)
            if beta == 1
            else emit(aten.mul.Tensor, emit.cast(addend, accumulator_type(dtype)), beta),
        )
    if bias:
        x = emit(aten.add.Tensor, x, widened(bias))
    if activation:
        x = _activate(emit, _GATED.get(activation, activation), x)
    return emit.cast(x if up is None else emit(aten.mul.Tensor, x, up), dtype)


def _activate(emit: Callable[..., Node], name: str, x: Node) -> Node:
    """Adds the activation called `name`, in operators that Inductor can lower."""
    times, plus = aten.mul.Tensor, aten.add.Tensor
    if name in ("relu", "sigmoid", "tanh"):
        return emit(getattr(aten, name).default, x)
    if name == "silu":
        return emit(times, x, emit(aten.sigmoid.default, x))
    if name == "gelu":
        odd = emit(aten.erf.default, emit(times, x, math.sqrt(0.5)))
    else:
        cubic = emit(plus, x, emit(times, emit(aten.pow.Tensor_Scalar, x, 3), 0.044715))
        odd = emit(aten.tanh.default, emit(times, cubic, math.sqrt(2 / math.pi)))
    return emit(times, emit(times, x, 0.5), emit(plus, odd, 1))
