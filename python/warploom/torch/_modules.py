"""The subclasses that `accelerate` gives to a model's modules, whose `forward` calls Warploom.

The modules stay the same objects, so their parameters, ties, hooks and `isinstance` are untouched. A pickled model
holds the names of `_blank`, of the three mixins and of their settings.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from warploom._products import linear
from warploom._quantized import QuantizedWeight
from warploom.torch._patterns import Step, activation_of

_GATED = {"silu": "swiglu", "gelu": "geglu"}
#: The room for a quantised weight's description in the state dict.
_DESCRIPTION_BYTES = 128


def convert_linear(
    layer: nn.Module, weight: QuantizedWeight | None, constant: bool, batch_invariant: bool
) -> None:
    """Puts a linear layer on Warploom, with this weight in place of its own if there is one."""
    if weight is not None:
        # Bytes follow the module to any device, and a change of its floating-point type leaves them alone.
        del layer.weight
        layer.register_buffer("weight_data", weight.data)
        text = weight.description.ljust(_DESCRIPTION_BYTES).encode()
        layer.register_buffer("weight_description", weight.data.new_tensor(list(text)))
        vars(layer)["_warploom_description"] = weight.description
    settings = {"is_conv1d": is_conv1d(layer), "constant": constant, "batch_invariant": batch_invariant}
    mixin = QuantizedLinear if "weight_data" in layer._buffers else Linear
    layer.__class__ = _subclass(mixin, original(layer), *settings.items())


def convert_mlp(module: nn.Module, steps: tuple[Step, ...]) -> None:
    """Makes a module take these steps, for as long as its children stay what they are."""
    module.__class__ = _subclass(Mlp, original(module), ("steps", steps), ("layout", _layout(module)))


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is the linear layer of transformers, whose weight is [K, N]."""
    kind = original(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def weight_of(layer: nn.Module) -> Tensor:
    """A linear layer's plain weight as [N, K]."""
    weight = layer.get_parameter("weight")
    return weight.t() if is_conv1d(layer) else weight


class _Accelerated(nn.Module):
    """The first base of each class that `_subclass` makes."""

    _recipe: tuple[Any, ...]

    def _get_name(self) -> str:
        return f"Warploom{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._recipe, self.__getstate__()


@functools.cache
def _subclass(mixin: type, base: type, *settings: tuple[str, Any]) -> type:
    """Keeps the base's name, by which transformers finds the modules that it must not split."""
    attributes = {f"_warploom_{name}": value for name, value in settings}
    return type(base.__name__, (mixin, base), {"_recipe": (mixin, base, *settings), **attributes})


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))


def original(module: nn.Module) -> Any:
    """The class that `module` had before it was converted."""
    kind: Any = type(module)
    return kind._recipe[1] if "_recipe" in kind.__dict__ else kind


class Linear(_Accelerated):
    _warploom_is_conv1d: bool
    _warploom_constant: bool
    _warploom_batch_invariant: bool

    def forward(self, input: Tensor, *, activation: str | None = None, up: Any = None) -> Tensor:
        """`activation(layer(input)) * up(input)`, in one kernel unless it needs a gradient."""
        weight = self._warploom_weight()
        bias: Any = self.bias
        second = epilogue = biases = None
        if activation is not None and up is not None:
            second = up._warploom_weight()
            if not _can_pair(input, weight, second, bias, up.bias):
                return self.forward(input, activation=activation) * up(input)
            if bias is None and up.bias is None and activation in _GATED:
                activation = _GATED[activation]
            else:
                biases = {"b": 0.0 if bias is None else bias, "c": 0.0 if up.bias is None else up.bias}
                epilogue, activation, bias = (
                    activation.replace("-", "_") + "(gate + b) * (up + c)",
                    None,
                    None,
                )
        return linear(
            input,
            weight,
            bias,
            activation=activation,
            up=second,
            epilogue=epilogue,
            operands=biases,
            # Under autocast, the kernel just before this one is the one that writes the narrowed weight.
            constant_weight=self._warploom_constant and not torch._C._is_any_autocast_enabled(),
            tf32=input.dtype is torch.float32 and input.is_cuda and _allows_tf32(),
            batch_invariant=self._warploom_batch_invariant,
        )

    def _warploom_weight(self) -> Any:
        """The weight as [N, K]."""
        weight: Any = self.weight
        return weight.t() if self._warploom_is_conv1d else weight


class QuantizedLinear(Linear):
    weight_data: Tensor
    weight_description: Tensor
    _warploom_description: str

    @property
    def weight(self) -> QuantizedWeight:
        return self._warploom_weight()

    def _warploom_weight(self) -> QuantizedWeight:
        return QuantizedWeight(self._warploom_description, self.weight_data)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        data, description = (state_dict.get(prefix + name) for name in ("weight_data", "weight_description"))
        if getattr(data, "shape", None) != self.weight_data.shape:
            # PyTorch reports data that is missing or of another size, but would still load its description.
            state_dict = {**state_dict, prefix + "weight_description": self.weight_description}
        elif description is not None:
            given, own = QuantizedWeight(_text(description), data).shape, self.weight.shape
            if given != own:
                raise RuntimeError(f"size mismatch for {prefix}weight: {given} cannot be loaded into {own}")
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)
        self._warploom_description = _text(self.weight_description)


def _text(description: Tensor) -> str:
    return bytes(description.tolist()).decode().rstrip()


def _can_pair(x: Tensor, gate: Any, up: Any, *biases: Any) -> bool:
    """Whether one product can take both weights. It has no gradient, and no rule for sharding or `vmap`."""
    if torch._C._are_functorch_transforms_active():
        return False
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


class Mlp(_Accelerated):
    _warploom_steps: tuple[Step, ...]
    _warploom_layout: tuple[tuple[Any, ...], ...]

    def forward(self, x: Any = None, **keywords: Any) -> Any:
        """The stock `forward` has one argument, under any name."""
        if keywords:
            return super().forward(**keywords)
        # An adapter that has taken a child's place, or a hook on a child, must see what the stock model computes.
        every = nn.modules.module
        if (
            every._global_forward_hooks
            or every._global_forward_pre_hooks
            or _layout(self) != self._warploom_layout
        ):
            return super().forward(x)
        for step in self._warploom_steps:
            child = getattr(self, step.child)
            if step.activation is None:
                x = child(x)
            else:
                x = child(x, activation=step.activation, up=getattr(self, step.up) if step.up else None)
        return x


def _layout(module: nn.Module) -> tuple[tuple[Any, ...], ...]:
    """All that an MLP's steps assume of its children."""
    return tuple(
        (name, activation_of(child), type(child).forward is Linear.forward, is_watched(child))
        for name, child in module._modules.items()
        if child is not None
    )


def is_watched(module: nn.Module) -> bool:
    """Whether anything but its class's `forward` runs when it is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )
