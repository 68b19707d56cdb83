"""`accelerate`: finds the modules of a model that can run on Warploom, and converts them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from torch import nn

from warploom import _quantized
from warploom.torch import _modules, _saving, _stock
from warploom.torch._patterns import steps_of


@dataclass(frozen=True)
class Report:
    """What `accelerate` did, by the modules' qualified names. Printing it gives a summary."""

    #: The linear layers that now run on Warploom.
    replaced: list[str]
    #: Those of them whose weights are quantised.
    quantized: list[str]
    #: The MLPs whose activations now run inside a product, each with what it computes.
    fused: dict[str, str]
    #: The linear layers that were left alone, each with the reason.
    skipped: dict[str, str]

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
    keep: Collection[str] | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
) -> Report:
    """Makes `model`'s linear layers run on Warploom, in place, and fuses the MLPs that it recognises.

    It covers `torch.nn.Linear` and the `Conv1D` of transformers. The state dict stays as it was, no weight is
    copied, and the model can still be trained, moved, saved and compiled. Calling it again changes the options.
    If it raises, the model is as it was.

    Args:
        quantize: A format of `warploom.quantize`, which also explains `group_size` and `zero_points`. Weights
            are then replaced for good, and can be read but not changed or trained. Tied and offloaded weights
            are kept as they are.
        keep: The layers that are not to be quantised, by their names or the last parts of those. By
            default it is `lm_head`.
        constant_weights: Promises that no kernel writes a weight just before a layer reads it, as in plain
            inference. A layer may then start to load its weight while the kernel before it still runs.
        batch_invariant: Makes each layer's result for a token independent of the other tokens.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if quantize is None and (group_size is not None or zero_points or keep is not None):
        raise ValueError("group_size, zero_points and keep are for quantize, which is not given")
    layers, skipped = _linear_layers(model)
    weights = {}
    if quantize is not None:
        for name in _quantizable(model, layers, keep):
            try:
                weights[name] = _quantized.quantize(
                    _modules.weight_of(layers[name]), quantize, group_size, zero_points=zero_points
                )
            except (TypeError, ValueError) as refusal:
                raise type(refusal)(f"cannot quantise {name or 'the model'}: {refusal}") from None

    for name, layer in layers.items():
        _modules.convert_linear(layer, weights.get(name), bool(constant_weights), bool(batch_invariant))
        _rebind(layer)
    if weights:
        _saving.wrap_savers()
    quantized = [name for name, layer in layers.items() if isinstance(layer, _modules.QuantizedLinear)]
    return Report([*layers], quantized, _fuse(model), skipped)


def _linear_layers(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Those that can be converted, and the reason for each of the others."""
    encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    bypassed = {child for encoder in encoders for child in encoder.children()}
    layers, skipped = {}, {}
    for name, module in model.named_modules():
        kind, is_conv1d = _modules.original(module), _modules.is_conv1d(module)
        if not is_conv1d and not issubclass(kind, nn.Linear):
            continue
        weight = module._parameters.get("weight")
        if not is_conv1d and kind is not nn.Linear:
            skipped[name] = f"{kind.__name__} is a subclass, which may compute something else"
        elif not _stock.is_unpatched(kind):
            skipped[name] = f"{kind.__name__}.forward, or the function that it calls, has been patched"
        elif not _reaches_class_forward(module):
            skipped[name] = "its forward has been replaced"
        elif module in bypassed:
            skipped[name] = "TransformerEncoderLayer reads its weight itself"
        elif weight is not None and type(weight) not in _modules.SERVED:
            skipped[name] = f"its weight is of another class, {type(weight).__name__}"
        elif weight is not None and not _modules.is_served(weight):
            skipped[name] = "its weight is complex, integer, fp8 or sparse"
        else:
            layers[name] = module
    return layers, skipped


def _forward_slot(layer: nn.Module) -> str:
    """The attribute that holds `layer`'s own `forward`. A `device_map` moves that aside, and wraps it."""
    forward = vars(layer).get("forward")
    is_wrapped = (
        isinstance(forward, partial) and getattr(forward.func, "__module__", "") == "accelerate.hooks"
    )
    return "_old_forward" if is_wrapped else "forward"


def _reaches_class_forward(layer: nn.Module) -> bool:
    """Whether calling `layer` ends in the `forward` of its class."""
    return bool(getattr(layer, _forward_slot(layer), None) == type(layer).forward.__get__(layer))


def _rebind(layer: nn.Module) -> None:
    """Points a `forward` that `layer` keeps as an attribute to that of its new class."""
    if (slot := _forward_slot(layer)) in vars(layer):
        del vars(layer)[slot]
    if slot != "forward":
        vars(layer)[slot] = type(layer).forward.__get__(layer)


def _quantizable(model: nn.Module, layers: dict[str, nn.Module], keep: Collection[str] | None) -> list[str]:
    """The names of the layers that are not to be kept, and that have a resident weight to themselves."""
    kept = set()
    for ending in ["lm_head"] if keep is None else [keep] if isinstance(keep, str) else keep:
        matches = {name for name in layers if f".{name}".endswith(f".{ending}")}
        if not matches and keep is not None:
            raise ValueError(f"keep has {ending!r}, but no linear layer's name ends with that")
        kept |= matches
    names = [name for name in layers if name not in kept]
    for name in names:
        if isinstance(layers[name], _modules.QuantizedLinear):
            raise ValueError(f"{name or 'the model'} is quantised already; leave out quantize")  # noqa: TRY004
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    names = [name for name in names if owners[id(layers[name]._parameters.get("weight"))] == 1]
    return [name for name in names if not (layers[name].weight.is_meta and hasattr(layers[name], "_hf_hook"))]


def _fuse(model: nn.Module) -> dict[str, str]:
    """Converts each MLP, and says what it computes."""
    fused = {}
    for name, module in model.named_modules():
        if isinstance(module, _modules.Mlp):
            module.__class__ = _modules.original(module)
        linears = {name for name, child in module.named_children() if isinstance(child, _modules.Linear)}
        steps = None if "forward" in vars(module) else steps_of(module, linears)
        if steps and all(_modules.can_fuse(module, step) for step in steps if step.activation):
            _modules.convert_mlp(module, steps)
            fused[name] = " -> ".join(map(str, steps))
    return fused
