"""Makes `save_pretrained` write quantised layers as plain weights.

`from_pretrained` builds stock layers, and leaves at random any weight that it does not find. Neither function has
a hook, and `accelerate` may be given only a part of the model that is saved, so the method itself is wrapped. The
wrapper does nothing for a model without a quantised layer. One that Warploom's own `from_pretrained` has loaded is
saved with its codes, by its quantiser.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

#: The `quant_method` of a model that is saved with its codes.
METHOD = "warploom"
_SAVERS = {"transformers.modeling_utils": "PreTrainedModel", "huggingface_hub.hub_mixin": "ModelHubMixin"}


def wrap_savers() -> None:
    """Wraps the `save_pretrained` of each library that is in use, once."""
    for module, name in _SAVERS.items():
        owner = getattr(sys.modules.get(module), name, None)
        if owner is not None and not hasattr(owner.save_pretrained, "_warploom_wrapped"):
            owner.save_pretrained = _with_plain_weights(owner.save_pretrained)


def _with_plain_weights(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        modules = model.named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        layers = {name: layer for name, layer in modules if hasattr(type(layer), "_warploom_unpack")}
        if not layers:
            return save(model, *arguments, **keywords)
        call = inspect.signature(save).bind(model, *arguments, **keywords)
        if getattr(model, "quantization_method", None) == METHOD:
            with model.hf_quantizer.saving(call.arguments.get("state_dict")):
                return save(model, *arguments, **keywords)
        # With adapters loaded, transformers saves nothing else.
        if getattr(model, "_hf_peft_config_loaded", False):
            return save(model, *arguments, **keywords)

        if call.arguments.get("state_dict") is not None:
            state = call.arguments["state_dict"] = dict(call.arguments["state_dict"])
            for name, layer in layers.items():
                layer._warploom_unpack(state, f"{name}." if name else "")
        with contextlib.ExitStack() as hooks:
            for layer in set(layers.values()):
                hooks.enter_context(layer.register_state_dict_post_hook(_unpack))
            return save(*call.args, **call.kwargs)

    vars(save_pretrained)["_warploom_wrapped"] = True
    return save_pretrained


def _unpack(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    layer._warploom_unpack(state, prefix)
