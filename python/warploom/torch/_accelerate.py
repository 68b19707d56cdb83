"""`accelerate`: gives a model's modules a subclass whose `forward` calls Warploom.

The modules stay the same objects, so their parameters, ties, hooks and `isinstance` are untouched.
"""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from warploom import _quantized
from warploom._products import linear
from warploom.torch._patterns import Step, steps_of

_GATED = {"silu": "swiglu", "gelu": "geglu"}
#: The room for a quantised weight's description in the state dict.
_DESCRIPTION_BYTES = 128


@dataclass(frozen=True)
class Report:
    """What `accelerate` did, by the modules' qualified names. Printing it gives a summary."""

    #: The linear layers that now run on Warploom.
    replaced: list[str] = field(default_factory=list)
    #: Those of them whose weights are quantised.
    quantized: list[str] = field(default_factory=list)
    #: The MLPs whose activations now run inside a product, each with what it computes.
    fused: dict[str, str] = field(default_factory=dict)
    #: The linear layers that were left alone, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"linear layers replaced: {len(self.replaced)}"]
        if self.quantized:
            lines.append(f"of them quantised: {len(self.quantized)}")
        for heading, entries in [("MLPs fused", self.fused), ("linear layers left alone", self.skipped)]:
            for text in dict.fromkeys(entries.values()):
                names = [name or "the model" for name in entries if entries[name] == text]
                lines.append(f"{heading}: {len(names)}, such as {names[0]}: {text}")
        return "\n".join(lines)


def accelerate(
    model: nn.Module,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    keep: Collection[str] = ("lm_head",),
    constant_weights: bool = False,
    batch_invariant: bool = False,
) -> Report:
    """Makes `model`'s linear layers run on Warploom, in place, and fuses the MLPs that it recognises.

    It covers `torch.nn.Linear` and the `Conv1D` of transformers. The state dict stays as it was, no weight is
    copied, and the model can still be trained, moved, saved and compiled. Calling it again changes the options.

    Args:
        quantize: A format of `warploom.quantize`, which also explains `group_size` and `zero_points`. Weights
            are then replaced for good, and have no gradient. Tied weights are kept as they are.
        keep: The layers that are not to be quantised, by their names or the last parts of those.
        constant_weights: Promises that no kernel writes a weight just before a layer reads it, as in plain
            inference. A layer may then start to load its weight while the kernel before it still runs.
        batch_invariant: Makes each layer's result for a token independent of the other tokens.
    """
    if quantize is None and (group_size is not None or zero_points):
        raise ValueError("group_size and zero_points are for quantize, which is not given")
    keep = [keep] if isinstance(keep, str) else keep
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    report = Report()
    for name, module in model.named_modules():
        kind = _original(module)
        is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
        if not is_conv1d and not issubclass(kind, nn.Linear):
            continue
        if not is_conv1d and kind is not nn.Linear:
            report.skipped[name] = f"{kind.__name__} is a subclass, which may compute something else"
        elif "forward" in vars(module):
            report.skipped[name] = "its forward has been replaced"
        else:
            options = {
                "is_conv1d": is_conv1d,
                "constant": constant_weights,
                "batch_invariant": batch_invariant,
            }
            is_kept = any(f".{name}".endswith(f".{ending}") for ending in keep)
            if quantize is not None and not is_kept and owners[id(module._parameters.get("weight"))] == 1:
                weight = module.get_parameter("weight")
                _replace_weight(
                    module, weight.t() if is_conv1d else weight, quantize, group_size, zero_points
                )
            is_quantized = "weight_data" in module._buffers
            module.__class__ = _subclass(
                _QuantizedLinear if is_quantized else _Linear, kind, *options.items()
            )
            report.quantized.extend([name] * is_quantized)
            report.replaced.append(name)

    for name, module in model.named_modules():
        if isinstance(module, _Mlp):
            module.__class__ = _original(module)
        linears = {name for name, child in module.named_children() if isinstance(child, _Linear)}
        is_altered = "forward" in vars(module) or any(map(_has_hooks, module.children()))
        if not is_altered and (steps := steps_of(module, linears)):
            module.__class__ = _subclass(
                _Mlp, _original(module), ("steps", steps), ("layout", _layout(module))
            )
            report.fused[name] = " -> ".join(map(str, steps))
    return report


def _replace_weight(
    module: nn.Module, weight: Tensor, format: str, group_size: int | None, zeros: bool
) -> None:
    """Bytes follow the module to any device, and a change of its floating-point type leaves them alone."""
    quantized = _quantized.quantize(weight, format, group_size, zero_points=zeros)
    text = quantized.description.ljust(_DESCRIPTION_BYTES).encode()
    del module.weight
    module.register_buffer("weight_data", quantized.data)
    module.register_buffer("weight_description", quantized.data.new_tensor(list(text)))
    vars(module)["_warploom_description"] = quantized.description


class _Accelerated(nn.Module):
    """The first base of each class that `_subclass` makes."""

    _recipe: tuple[Any, ...]

    def _get_name(self) -> str:
        return f"Warploom{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._recipe, self.__getstate__()


@functools.cache
def _subclass(mixin: type, original: type, *settings: tuple[str, Any]) -> type:
    """Keeps the original's name, by which transformers finds the modules that it must not split."""
    attributes = {f"_warploom_{name}": value for name, value in settings}
    return type(original.__name__, (mixin, original), {"_recipe": (mixin, original, *settings), **attributes})


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))


def _original(module: nn.Module) -> Any:
    kind: Any = type(module)
    return kind._recipe[1] if "_recipe" in kind.__dict__ else kind


class _Linear(_Accelerated):
    _warploom_is_conv1d: bool
    _warploom_constant: bool
    _warploom_batch_invariant: bool

    def forward(self, input: Tensor, *, activation: str | None = None, up: Any = None) -> Tensor:
        """`activation(layer(input)) * up(input)`, in one kernel unless it needs a gradient."""
        weight, bias = self._warploom_weight(), self.bias
        # Under autocast, the kernel just before this one is the one that writes the narrowed weight.
        is_constant = self._warploom_constant and not torch._C._is_any_autocast_enabled()
        options: dict[str, Any] = {
            "constant_weight": is_constant,
            "tf32": input.dtype is torch.float32 and input.is_cuda and _allows_tf32(),
            "batch_invariant": self._warploom_batch_invariant,
        }
        if activation is None or up is None:
            return linear(input, weight, bias, activation=activation, **options)
        second = up._warploom_weight()
        if not _can_pair(input, weight, second, bias, up.bias):
            return linear(input, weight, bias, activation=activation, **options) * up(input)
        if bias is None and up.bias is None and activation in _GATED:
            return linear(input, weight, up=second, activation=_GATED[activation], **options)
        biases = {"b": 0.0 if bias is None else bias, "c": 0.0 if up.bias is None else up.bias}
        epilogue = activation.replace("-", "_") + "(gate + b) * (up + c)"
        return linear(input, weight, up=second, epilogue=epilogue, operands=biases, **options)

    def _warploom_weight(self) -> Any:
        """The weight as [N, K]."""
        weight: Any = self.weight
        return weight.t() if self._warploom_is_conv1d else weight


class _QuantizedLinear(_Linear):
    weight_data: Tensor
    weight_description: Tensor
    _warploom_description: str

    @property
    def weight(self) -> _quantized.QuantizedWeight:
        return self._warploom_weight()

    def _warploom_weight(self) -> _quantized.QuantizedWeight:
        return _quantized.QuantizedWeight(self._warploom_description, self.weight_data)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._warploom_description = bytes(self.weight_description.tolist()).decode().rstrip()


def _can_pair(x: Tensor, gate: Any, up: Any, *biases: Any) -> bool:
    """Whether one product can take both weights. It has neither a gradient nor a rule for sharding."""
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        tensors = [tensor for tensor in (x, gate, up, *biases) if tensor is not None]
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        is_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
        return is_plain and not is_recorded and (gate.dtype, gate.shape) == (up.dtype, up.shape)
    return type(gate) is type(up) and gate.description == up.description


@torch.compiler.assume_constant_result
def _allows_tf32() -> bool:
    """PyTorch's own switch. Where `fp32_precision` exists, reading the older `allow_tf32` can raise."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


class _Mlp(_Accelerated):
    _warploom_steps: tuple[Step, ...]
    _warploom_layout: tuple[tuple[Any, ...], ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # An adapter that has taken a child's place, or a hook on a child, must see what the stock model computes.
        if kwargs or len(args) != 1 or _layout(self) != self._warploom_layout:
            return super().forward(*args, **kwargs)
        (x,) = args
        for step in self._warploom_steps:
            child = getattr(self, step.child)
            if step.activation is None:
                x = child(x)
            else:
                x = child(x, activation=step.activation, up=getattr(self, step.up) if step.up else None)
        return x


def _layout(module: nn.Module) -> tuple[tuple[Any, ...], ...]:
    return tuple(
        (name, _original(child), isinstance(child, _Linear), _has_hooks(child))
        for name, child in module._modules.items()
        if child is not None
    )


def _has_hooks(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(len(kind) > 0 for kind in hooks)
