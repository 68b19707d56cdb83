"""`accelerate`: converts the modules of a model that can run on Warploom."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from warploom import _quantized
from warploom._quantized import QuantizedWeight
from warploom.torch import _modules
from warploom.torch._patterns import steps_of
from warploom.torch._report import Report, report_on
from warploom.torch._survey import Survey, forward_slot, heads, kept_plain, survey

#: The options of a module that has never been given any.
_OFF = {"constant": False, "batch_invariant": False, "activations": None}


def accelerate(
    model: nn.Module,
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    keep: Collection[str] | None = None,
    constant_weights: bool | None = None,
    batch_invariant: bool | None = None,
    activations: str | None = "auto",
) -> Report:
    """Makes `model`'s products with its weights run on Warploom, in place, and fuses the MLPs that it recognises.

    It covers `torch.nn.Linear` and `MultiheadAttention`, the `Conv1D` and the experts of transformers, and peft's LoRA
    layers. The state dict stays as it was, no weight is copied, and the model can still be trained, moved, saved and
    compiled. Calling it again changes the options that are given, and each module keeps its others, which are off at
    first. If it raises, the model is as it was.

    Args:
        quantize: A format of `warploom.quantize`, which also explains `group_size` and `zero_points`. The weights
            of linear layers and experts are then replaced for good, and can be read but not changed or trained.
            Tied and offloaded weights, and those of adapters, are kept as they are.
        keep: The modules that are not to be quantised, by their names or the last parts of those. By
            default they are `lm_head`, and any other head of a model of transformers', such as a classifier's.
        constant_weights: Promises that no kernel writes a weight just before a layer reads it, as in plain
            inference. A layer may then start to load its weight while the kernel before it still runs.
        batch_invariant: Makes each layer's result for a token independent of the other tokens.
        activations: `"fp8"` or `"int8"` lets the products with quantised weights round their inputs to that, on a
            device where it is faster. It is less accurate. `None` turns it off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    expect_options(quantize, group_size, zero_points, keep, activations)
    found, plain = survey(model), {}
    if (
        activations not in (None, "auto")
        and quantize is None
        and not any(map(_modules.held, model.modules()))
    ):
        raise ValueError("activations is for quantised weights, and the model has none; give quantize")
    if quantize is not None:
        plain = kept_plain(model, found, keep)
        chosen = {key: weight for key, weight in found.weights().items() if key not in plain}
        for key, weight in chosen.items():
            if weight.name in _modules.held(weight.module):
                raise ValueError(f"{_module_name(key)} is quantised already; leave out quantize")
        options = quantize, group_size, zero_points
        made = [
            quantized(key, each.rows(getattr(each.module, each.name)), *options)
            for key, each in chosen.items()
        ]
        for weight, data in zip(chosen.values(), made, strict=True):
            _modules.hold(weight.module, weight.name, data)
        for head in heads(model) if keep is None else ():
            _modules.accept_quantized_entries(head)

    switches = {"constant": constant_weights, "batch_invariant": batch_invariant}
    given: dict[str, Any] = {name: bool(each) for name, each in switches.items() if each is not None}
    _convert_all(found, given if activations == "auto" else given | {"activations": activations})
    names = [name for name, module in model.named_modules() if isinstance(module, _modules.QuantizedWeights)]
    return report_on(model, found, names, _fuse(model), plain)


def expect_options(
    quantize: str | None, group_size: Any, zero_points: bool, keep: Any, activations: Any
) -> None:
    """Refuses those of the options of `accelerate` that are wrong for any model."""
    if activations not in (None, "auto", "fp8", "int8"):
        raise ValueError(f'activations is {activations!r}, but must be "fp8", "int8" or None')
    if quantize is None and (group_size is not None or zero_points or keep is not None):
        raise ValueError("group_size, zero_points and keep are for quantize, which is not given")


def quantized(
    key: str, rows: Tensor, format: str, group_size: int | None, zero_points: bool
) -> QuantizedWeight:
    """The weight `key`, which is `rows` as [.., N, K], in `format`. A refusal names its module."""
    try:
        return _quantized.quantize(rows, format, group_size, zero_points=zero_points)
    except (TypeError, ValueError) as refusal:
        raise type(refusal)(f"cannot quantise {_module_name(key)}: {refusal}") from None


def _module_name(key: str) -> str:
    return key.rpartition(".")[0] or "the model"


def _convert_all(found: Survey, given: dict[str, Any]) -> None:
    def options(module: nn.Module) -> dict[str, Any]:
        return {name: getattr(type(module), f"_warploom_{name}", off) for name, off in _OFF.items()} | given

    mixin: Any
    for layer in found.linear.values():
        mixin = _modules.QuantizedLinear if _modules.held(layer) else _modules.Linear
        _convert(layer, mixin, {"is_conv1d": _modules.is_conv1d(layer), **options(layer)})
    for experts in found.experts.values():
        mixin = _modules.QuantizedExperts if _modules.held(experts) else _modules.Experts
        _convert(experts, mixin, options(experts))
    for attention in found.attention.values():
        _convert(attention, _modules.Attention, options(attention))
    for encoder in found.encoders.values():
        _convert(encoder, _modules.EncoderLayer, {})
    for wrapper in found.adapted.values():
        _convert(wrapper, _modules.Lora, {})
    for embedding in filter(_modules.held, found.embeddings.values()):
        _convert(embedding, _modules.QuantizedEmbedding, {})


def _convert(module: nn.Module, mixin: Any, settings: dict[str, Any]) -> None:
    """Gives `module` its accelerated class, and points a `forward` that it keeps as an attribute to that one's."""
    module.__class__ = _modules.subclass(mixin, _modules.original(module), *settings.items())
    if isinstance(module, _modules.QuantizedWeights):
        module._warploom_adopt()
    if (slot := forward_slot(module)) in vars(module):
        del vars(module)[slot]
    if slot != "forward":
        vars(module)[slot] = type(module).forward.__get__(module)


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
