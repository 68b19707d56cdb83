"""Checkpoints as transformers saves them: `config.json`, and safetensors files or PyTorch's own."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from warploom import _native
from warploom._quantized import load_quantized
from warploom.torch._loading.checkpoint import HUB, Checkpoint, Stored

#: The keywords that transformers gives to both the config and the model, or to the model alone.
_MODEL_S = (*HUB, "trust_remote_code", "code_revision", "dtype", "torch_dtype")


def with_config(name: str, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """`keywords` with a `config` from which transformers cannot tell that the checkpoint `name` is quantised.

    Also gives the settings that were taken out of it, or `None` if the checkpoint is plain.
    """
    hub = {key: keywords[key] for key in HUB if key in keywords}
    if isinstance(config := keywords.get("config"), PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        given = {
            key: value for key, value in keywords.items() if key not in ("config", "dtype", "torch_dtype")
        }
        config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **given)
        keywords = unused | {key: keywords[key] for key in _MODEL_S if key in keywords}
    stored = None
    for each in (config.get_text_config(decoder=True), config):
        for attribute in ("compression_config", "quantization_config"):
            stored = dict(vars(each).pop(attribute, None) or {}) or stored
    # Warploom reads these beside the weights, where the Hub's cache puts them.
    files = [
        cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        for file in _native.settings_files()
    ]
    return keywords | {"config": config}, {} if stored is None and any(files[1:]) else stored


def open_files(files: list[str], is_quantized: bool) -> Checkpoint:
    """The checkpoint whose weights are in `files`."""
    weights = {name: Stored(read, [name]) for file in files for name, read in _tensors_in(file).items()}
    if not is_quantized:
        return Checkpoint(weights)
    if not files[0].endswith(".safetensors"):
        raise NotImplementedError(
            f"a quantised checkpoint is read from safetensors files, not from {files[0]}"
        )
    path = Path(files[0]) if len(files) == 1 else Path(files[0]).parent
    layers, has_fp8_activations = _native.quantized_layers(path)
    for name, tensors, size in layers:
        for tensor in tensors:
            weights.pop(tensor, None)
        weights[name] = Stored(partial(load_quantized, path, name), tensors, size)
    return Checkpoint(weights, has_fp8_activations=has_fp8_activations)


def _tensors_in(file: str) -> dict[str, Callable[[], Tensor]]:
    if not file.endswith(".safetensors"):
        return {name: tensor.detach for name, tensor in load_state_dict(file).items()}
    # The pages of a mapped file would stay in the process until the last weight had been read.
    opened: Any = safe_open(file, "pt", backend="pread")
    return {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
