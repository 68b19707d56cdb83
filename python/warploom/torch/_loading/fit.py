"""Makes a model fit a quantised checkpoint, and refuses one that it does not fit.

A method's package may change a model's modules before it quantises them. transformers would only report the tensors
that then have no place, and leave at random the weights that get none.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from warploom.torch._loading.checkpoint import Checkpoint, Places

#: The endings of tensors that leave the logits as they are.
_IDLE = (
    # Constants that earlier versions of transformers saved.
    r"inv_freq|position_ids|masked_bias|(attn|attention)\.bias|(cos|sin)_cached",
    # How another library would round activations or a KV cache.
    r"(q|k|v|kv|prob|input|output)_(global_)?(scale|zero_point)|[kv]_proj\.[kv]_bias|\w+_quantizer\._amax",
)


class ScaledActivation(nn.Module):
    """An activation whose results AWQ divides by `scales`, having multiplied the next weight's columns by them."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(x)
        return activated / self.scales.to(activated.dtype)


def adapt(model: Any, checkpoint: Checkpoint) -> None:
    """Gives `model` the modules for AWQ's scales of activations, and for Llama 4's experts if they are stored apart."""
    prefix = f"{model.base_model_prefix}."
    names = {name.removeprefix(prefix) for name in checkpoint.weights}
    for path, module in [*model.named_modules()]:
        stem = path.removeprefix(prefix)
        apart: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if apart and f"{stem}.0.down_proj.weight" in names:
            model.set_submodule(path, apart["module_name"](model.config.get_text_config()))
        elif f"{stem}.scales" in names and not module.state_dict() and (down := _layer_after(model, path)):
            scales = torch.empty(down.in_features, dtype=model.dtype, device="meta")
            model.set_submodule(path, ScaledActivation(module, scales))


def _layer_after(model: nn.Module, activation: str) -> nn.Linear | None:
    """The last linear layer of the MLP whose activation has that qualified name."""
    children = model.get_submodule(activation.rpartition(".")[0]).children()
    return next((child for child in [*children][::-1] if isinstance(child, nn.Linear)), None)


def fold_scales(model: nn.Module) -> None:
    """Moves AWQ's scales into each weight that is plain, so that a model of such weights is saved as a stock one."""
    for path, module in [*model.named_modules()]:
        down = _layer_after(model, path) if isinstance(module, ScaledActivation) else None
        if down is not None and (weight := down._parameters.get("weight")) is not None:
            weight.data = weight.data / module.get_buffer("scales").to(weight)
            model.set_submodule(path, module.get_submodule("act"))


def has_experts_apart(model: nn.Module) -> bool:
    """Whether `adapt` has replaced stacked experts, whose tensors a stock model would then not find."""
    kinds: list[Any] = [each["module_name"] for each in MODULES_TO_PATCH_FOR_QUANTIZATION.values()]
    return any(type(module) in kinds for module in model.modules())


def expect_fit(model: Any, checkpoint: Checkpoint, places: Places, may_lack_layers: bool) -> None:
    """Refuses a tensor of `checkpoint` that `model` would miss, and a weight of `model` that nothing would set.

    `may_lack_layers` says that the caller has chosen the config, and so perhaps fewer layers than are stored.
    """
    kind, config = type(model).__name__, model.config.get_text_config()
    is_another_s = kind not in (model.config.architectures or ())
    # The layers of multi-token prediction are stored after the model's own, or under the name mtp.
    may_lack_layers = may_lack_layers or bool(getattr(config, "num_nextn_predict_layers", 0))
    idle = [*(rf"(^|\.)({each})$" for each in _IDLE), *(model._keys_to_ignore_on_load_unexpected or ())]
    for name, key in places.strays.items():
        stored = checkpoint.weights[name]
        may_lack_part = is_another_s or stored.quantized_bytes is None or "mtp" in key
        if _matches(key, idle) or _is_apart(model, key, may_lack_part, may_lack_layers):
            continue
        # auto-gptq gives every layer a bias.
        if not (name.endswith(".bias") and not stored.read().any()):
            what = "tensor" if stored.quantized_bytes is None else "quantised layer"
            raise NotImplementedError(
                f"{kind} has no place for the checkpoint's {what} {name}, without which its results may be wrong"
            )

    filled = places.filled()
    for pair in model.all_tied_weights_keys.items():
        filled |= {*pair} if filled & {*pair} else set()
    # A classifier's head is there to be trained, but a language model's would only garble its text.
    has_new_head = model.base_model is not model and model.get_output_embeddings() is None
    body = f"{model.base_model_prefix}." if has_new_head else ""
    optional = model._keys_to_ignore_on_load_missing or ()
    for key in model.state_dict():
        if key not in filled and key.startswith(body) and not _matches(key, optional):
            raise OSError(f"the checkpoint has no tensor for {key} of {kind}")


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _is_apart(model: Any, key: str, may_lack_part: bool, may_lack_layers: bool) -> bool:
    """Whether `key` is of something that `model` does without, or computes itself.

    That may be a whole part, such as another head or an encoder of images, or whole layers after its last.
    """
    path = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    trunks = [model, model.base_model, model.get_decoder()]
    # This ends at the last module on the way that exists, and at the name of the child that it lacks.
    owner = model.base_model if path[0] in model.base_model._modules else model
    for name in path:
        if owner._modules.get(name) is None:
            break
        owner = owner._modules[name]
    if name in owner._non_persistent_buffers_set:
        return True
    is_stack = isinstance(owner, nn.ModuleList) and any(owner in trunk.children() for trunk in trunks)
    return may_lack_part if owner in trunks else may_lack_layers and is_stack
