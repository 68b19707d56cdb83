"""Recognises MLPs by tracing what their `forward` does. Names of classes and children prove nothing."""

import dis
import functools
import inspect
import operator
import zlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx
from torch import nn

from warploom.torch import _stock

_GELU = torch._C._nn.gelu
_ACTIVATIONS: dict[type, str] = {
    nn.GELU: "gelu",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
_TRANSFORMERS_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu-tanh",
    "NewGELUActivation": "gelu-tanh",
    "PytorchGELUTanh": "gelu-tanh",
    "SiLUActivation": "silu",
}


@dataclass(frozen=True)
class Step:
    """`activation(child(x)) * up(x)`, where `child` and `up` name children, and the last two may be absent."""

    child: str
    activation: str | None = None
    up: str | None = None
    #: The child that computes the activation.
    activator: str = ""
    #: Where `child` is a merged gate and up: which half of its result is activated, to multiply the other.
    gate_half: int | None = None

    def __str__(self) -> str:
        if self.gate_half is not None:
            return f"{self.activation}({self.child}[{self.gate_half}]) * {self.child}[{1 - self.gate_half}]"
        activated = f"{self.activation}({self.child})" if self.activation else self.child
        return f"{activated} * {self.up}" if self.up else activated


def activation_of(module: nn.Module) -> str | None:
    """Warploom's name for what `module` computes unless its class is patched, if it is an activation."""
    kind = type(module)
    name = _activation_of_class(kind)
    if name is None:
        return None
    if kind is nn.GELU:
        return "gelu-tanh" if module.approximate == "tanh" else name
    # Some of transformers' classes call whatever this attribute holds.
    act = module.__dict__.get("act")
    if isinstance(act, functools.partial):
        return "gelu-tanh" if act.func is _GELU and act.keywords == {"approximate": "tanh"} else None
    return name if act is None else "gelu" if act is _GELU else None


@torch.compiler.assume_constant_result
def _activation_of_class(kind: type) -> str | None:
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__)
    return _ACTIVATIONS.get(kind)


def traced_functions(kind: type) -> _stock.Attributes:
    """The functions of `kind` that a trace of its `forward` runs."""
    return [(kind, "forward"), (kind, "__iter__")] if issubclass(kind, nn.Sequential) else [(kind, "forward")]


def fingerprint(kind: type) -> int:
    """A number that changes if the `forward` of `kind` is patched, and is the same in another process if not."""
    codes = [getattr(getattr(*each), "__code__", None) for each in traced_functions(kind)]
    return zlib.crc32(repr([code and (code.co_code, code.co_names) for code in codes]).encode())


def steps_of(module: nn.Module, linears: set[str]) -> tuple[Step, ...] | None:
    """`module` as a chain of steps in which an activation follows one of the children `linears`, if it is one."""
    if not linears or not any(activation_of(child) for child in module.children()):
        return None
    # A trace knows a child by its first name only, and would not follow a change to its second.
    if len(set(module._modules.values())) < len(module._modules):
        return None
    steps = _chain(module, linears) if _is_straight(module) else None
    return steps if steps and any(step.activation for step in steps) else None


def _is_straight(module: nn.Module) -> bool:
    """Whether `forward` has no branch or loop, so that one trace stands for every call.

    It may name nothing but the module's children and `chunk`, since any other function could hide a branch.
    """
    forward = type(module).forward
    if forward is nn.Sequential.forward and _stock.is_own(nn.Sequential, "forward"):
        iterate = type(module).__iter__  # type: ignore[attr-defined]
        return iterate is nn.Sequential.__iter__ and _stock.is_own(nn.Sequential, "__iter__")
    code = forward.__code__ if inspect.isfunction(forward) else None
    if code is None or code.co_freevars or any(map(inspect.iscode, code.co_consts)):
        return False
    jumps = any(instruction.is_jump_target for instruction in dis.get_instructions(code))
    return not jumps and set(code.co_names) <= {*module._modules, "chunk"}


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _chain(module: nn.Module, linears: set[str]) -> tuple[Step, ...] | None:
    try:
        nodes = list(_Tracer().trace(module).nodes)
    except Exception:  # noqa: BLE001
        # Whatever stops a trace also rules out a plain chain.
        return None

    def child(node: object) -> str | None:
        """The child that `node` calls with one argument."""
        if not isinstance(node, torch.fx.Node) or node.op != "call_module" or node.kwargs:
            return None
        return str(node.target) if len(node.args) == 1 and node.target in module._modules else None

    def linear(node: object) -> str | None:
        return name if (name := child(node)) in linears else None

    def activation(node: object) -> str | None:
        return (name := child(node)) and activation_of(module.get_submodule(name))

    def gated(gate: Any, up: Any) -> tuple[Step, Any, int] | None:
        """The step that gives `gate * up`, the node that it starts from, and how many nodes it stands for."""
        function, activator = activation(gate), child(gate)
        if not function or not activator:
            return None
        (z,) = gate.args
        if (name := linear(z)) and linear(up) and up.args[0] is z.args[0]:
            return Step(name, function, linear(up), activator), z.args[0], 4
        (whole, half), other = _half(z), _half(up)
        if (name := linear(whole)) and other == (whole, 1 - half):
            return Step(name, function, None, activator, half), whole.args[0], 6
        return None

    # Walk back from the result. Every node must be passed, or `forward` does something more.
    steps, passed = [], 2
    node: Any = nodes[-1].args[0]
    while node is not nodes[0]:
        if getattr(node, "target", None) is operator.mul:
            if not (found := gated(*node.args) or gated(*reversed(node.args))):
                return None
            step, node, count = found
        elif (function := activation(node)) and (name := linear(node.args[0])):
            step, node, count = Step(name, function, None, node.target), node.args[0].args[0], 2
        elif name := child(node):
            step, node, count = Step(name), node.args[0], 1
        else:
            return None
        steps.append(step)
        passed += count
    return tuple(reversed(steps)) if passed == len(nodes) else None


def _half(node: Any) -> tuple[Any, int]:
    """The node whose last axis `chunk` has halved to give `node`, if any, and which half that is."""
    if getattr(node, "target", None) is not operator.getitem:
        return None, 0
    chunk, half = node.args
    if getattr(chunk, "op", None) != "call_method" or chunk.target != "chunk" or half not in (0, 1):
        return None, 0
    arguments = dict(zip(["self", "chunks", "dim"], chunk.args, strict=False)) | chunk.kwargs
    return (
        (arguments["self"], half) if (arguments.get("chunks"), arguments.get("dim")) == (2, -1) else (None, 0)
    )
