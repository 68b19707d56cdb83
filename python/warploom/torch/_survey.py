"""Finds the modules of a model that can run on Warploom, and says why each of the others cannot."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from warploom.torch import _modules, _stock
from warploom.torch._adapters import adapters_of

#: The children in which peft's wrappers keep the module that they wrap.
_WRAPPED = ("base_layer", "original_module")


@dataclass(frozen=True)
class Weight:
    """A module's weight that may be held in quantised form."""

    module: nn.Module
    #: Its name in the module.
    name: str
    #: Whether the module has it as [.., K, N].
    is_transposed: bool

    def rows(self, values: Tensor) -> Tensor:
        """`values`, which are in the module's layout, as [.., N, K]."""
        return values.mT if self.is_transposed else values


@dataclass
class Survey:
    """A model's modules, by their qualified names."""

    linear: dict[str, nn.Module] = field(default_factory=dict)
    experts: dict[str, nn.Module] = field(default_factory=dict)
    attention: dict[str, nn.Module] = field(default_factory=dict)
    encoders: dict[str, nn.Module] = field(default_factory=dict)
    adapted: dict[str, nn.Module] = field(default_factory=dict)
    embeddings: dict[str, nn.Module] = field(default_factory=dict)
    #: The linear layers, experts and attention layers that must be left alone, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)

    def weights(self) -> dict[str, Weight]:
        """The weights of the linear layers and the experts, by their qualified names."""
        found = {}
        for name, layer in self.linear.items():
            found[qualified(name, "weight")] = Weight(layer, "weight", _modules.is_conv1d(layer))
        for name, experts in self.experts.items():
            for each in _modules.Experts.weights_of(experts):
                found[qualified(name, each)] = Weight(experts, each, bool(experts.is_transposed))
        return found


def qualified(module: str, name: str) -> str:
    """The qualified name of the attribute `name` of the module whose own is `module`."""
    return f"{module}.{name}" if module else name


def survey(model: nn.Module) -> Survey:
    found, projections = Survey(), set()
    for name, module in model.named_modules():
        kind = _modules.original(module)
        if issubclass(kind, nn.MultiheadAttention):
            projections.add(module.out_proj)
            group, obstacle = found.attention, _obstacle_of_attention(module)
        elif (issubclass(kind, nn.Linear) and module not in projections) or _modules.is_conv1d(module):
            exact = kind if _modules.is_conv1d(module) else nn.Linear
            group, obstacle = found.linear, _obstacle_of_class(module, exact) or _obstacle(module, ["weight"])
        elif _modules.has_experts_interface(kind):
            group, obstacle = found.experts, _obstacle(module, _modules.Experts.weights_of(module))
        else:
            if kind is nn.TransformerEncoderLayer and _reaches_class_forward(module):
                found.encoders[name] = module
            elif issubclass(kind, nn.Embedding) and _reaches_class_forward(module):
                found.embeddings[name] = module
            elif _modules.is_lora(module) and _reaches_class_forward(module):
                found.adapted[name] = module
            continue
        if obstacle:
            found.skipped[name] = obstacle
        else:
            group[name] = module
    return found


def _obstacle_of_class(module: nn.Module, exact: type) -> str | None:
    """Why `module` may not compute what the stock class `exact` does."""
    kind = _modules.original(module)
    if kind is not exact:
        return f"{kind.__name__} is a subclass, which may compute something else"
    if not _stock.is_unpatched(kind):
        return f"{kind.__name__}.forward, or the function that it calls, has been patched"
    return None


def _obstacle_of_attention(module: Any) -> str | None:
    if module.bias_k is not None or module.add_zero_attn:
        return "it adds keys of its own, by add_bias_kv or add_zero_attn"
    return _obstacle_of_class(module, nn.MultiheadAttention) or _obstacle(module, [*module._parameters])


def _obstacle(module: nn.Module, weights: list[str]) -> str | None:
    """Why Warploom cannot take the place of the `forward` of `module`, which multiplies by `weights`."""
    if not _reaches_class_forward(module):
        return "its forward has been replaced"
    for weight in map(module._parameters.get, weights):
        if weight is not None and type(weight) not in _modules.SERVED:
            return f"its weight is of another class, {type(weight).__name__}"
        if weight is not None and not _modules.is_served(weight):
            return "its weight is complex, integer, fp8 or sparse"
    return None


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds `module`'s own `forward`. A `device_map` moves that aside, and wraps it."""
    forward = vars(module).get("forward")
    is_wrapped = (
        isinstance(forward, partial) and getattr(forward.func, "__module__", "") == "accelerate.hooks"
    )
    return "_old_forward" if is_wrapped else "forward"


def _reaches_class_forward(module: nn.Module) -> bool:
    """Whether calling `module` ends in the `forward` of its class."""
    return bool(getattr(module, forward_slot(module), None) == type(module).forward.__get__(module))


def kept_plain(model: nn.Module, found: Survey, keep: Collection[str] | None) -> dict[str, str]:
    """Those of `found.weights()` that are not to be quantised, each with the reason."""
    weights, reasons = found.weights(), dict[str, str]()
    # An adapter's wrapper has the name that its layer had before.
    paths = {key: ".".join(["", *(x for x in key.split(".")[:-1] if x not in _WRAPPED)]) for key in weights}
    for ending in ["lm_head"] if keep is None else [keep] if isinstance(keep, str) else keep:
        matches = [key for key, path in paths.items() if path.endswith(f".{ending}")]
        if not matches and keep is not None:
            raise ValueError(f"keep has {ending!r}, but no linear layer's or experts' name ends with that")
        reasons |= dict.fromkeys(matches, "it is named in keep")

    modules: list[Any] = [*model.modules()]
    owners = Counter(id(weight) for module in modules for weight in module.parameters(recurse=False))
    adapters = {layer for module in modules for adapter in adapters_of(module) for layer in adapter.modules()}
    # peft's wrapper of a bare parameter puts the sum of that and the adapter in its place, for each call.
    adapted = {
        module.get_base_layer()
        for module in modules
        if "parameter_name" in vars(module) and adapters_of(module)
    }
    tops = {*heads(model)} if keep is None else set()
    encoders = [module for module in modules if isinstance(module, nn.TransformerEncoderLayer)]
    bypassed = {child for encoder in encoders for child in encoder.children()}
    for key, weight in weights.items():
        module, parameter = weight.module, weight.module._parameters.get(weight.name)
        if key in reasons or weight.name in _modules.held(module):
            continue
        if module in adapters:
            reasons[key] = "it belongs to an adapter"
        elif module in adapted:
            reasons[key] = "an adapter is added to it"
        elif module in tops:
            reasons[key] = "it belongs to the model's head"
        elif module in bypassed:
            reasons[key] = "TransformerEncoder may multiply by it itself"
        elif parameter is None:
            reasons[key] = "it is computed for each call"
        elif owners[id(parameter)] > 1:
            reasons[key] = "it is tied to another"
        elif parameter.is_meta and hasattr(module, "_hf_hook"):
            reasons[key] = "it is offloaded"
    return reasons


def heads(model: nn.Module) -> list[nn.Module]:
    """The modules that a model of transformers', at or within `model`, puts on top of the base model that it holds."""
    if not _is_pretrained(model):
        return [head for child in model.children() for head in heads(child)]
    bodies = [
        x for x in model.children() if any(_is_pretrained(y) or type(y) is nn.ModuleList for y in x.modules())
    ]
    tops = (
        [child for child in model.children() if child not in bodies]
        if any(map(_is_pretrained, bodies))
        else []
    )
    return [module for top in tops for module in top.modules()]


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")
