"""GGUF files as checkpoints. transformers knows their configs, and how llama.cpp has changed their tensors."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.core_model_loading import Concatenate, WeightConverter
from transformers.integrations.gguf import read_gguf_metadata
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor
from transformers.utils.hub import cached_file

from warploom import _native
from warploom._quantized import QuantizedWeight, load_quantized, take_rows
from warploom.torch._loading import gguf_settings
from warploom.torch._loading.checkpoint import HUB, Checkpoint, Renaming, Stored

_EMBEDDING = "token_embd.weight"
#: The divisors of the rotary frequencies, which a config holds as parameters.
_ROPE = "rope_freqs.weight"
#: llama.cpp's converter changes tensors in ways that no file states, so only known architectures are read.
#: transformers knows the changes and the configs of these,
_ARCHITECTURES = (
    *("bloom", "falcon", "gemma2", "gemma3", "gpt2", "lfm2", "llama", "mamba", "nemotron", "phi3"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "stablelm", "starcoder2"),
)
#: and each of these needs a config, and has the changes of the one that it is paired with.
_ALIKE = {"gemma": "gemma2", "granite": "llama", "olmo": "llama", "smollm3": "llama"}


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise ImportError(
            "transformers needs the package gguf to read a GGUF file's config: pip install gguf"
        ) from None
    return gguf


def with_config(name: str, file: str, keywords: dict[str, Any]) -> tuple[dict[str, Any], "File"]:
    """`keywords` with the `config` and the `state_dict` by which transformers loads `file` of the model `name`."""
    path = _fetched(name, file, {key: keywords[key] for key in HUB if key in keywords})
    # This comes first, since it names what is wrong with a file.
    tensors = {entry[0]: _Tensor(*entry[1:]) for entry in _native.gguf_tensors(path)}
    try:
        metadata, _ = read_gguf_metadata(path)
    except ValueError as refusal:
        raise OSError(f"{path}: {refusal}") from None
    architecture = metadata["general.architecture"]
    _expect_known(path, metadata, keywords.get("config") is not None)
    keywords = {key: value for key, value in keywords.items() if key not in (*HUB, "trust_remote_code")}
    if not isinstance(config := keywords.get("config"), PreTrainedConfig):
        config = _config(path, metadata, tensors) if config is None else AutoConfig.from_pretrained(config)
        for key in [key for key in keywords if hasattr(config, key) and key not in ("dtype", "torch_dtype")]:
            setattr(config, key, keywords.pop(key))
    if keywords.get("dtype", keywords.get("torch_dtype")) in (None, "auto"):
        keywords["dtype"] = torch.get_default_dtype()
    processor = TENSOR_PROCESSORS.get(_ALIKE.get(architecture, architecture), TensorProcessor)
    opened = File(path, architecture, tensors, processor(config.to_dict()))
    state = {name: _Lazy(partial(opened.read, name)) for name in tensors if name != _ROPE}
    return keywords | {"config": config, "state_dict": state}, opened


def _expect_known(path: str, metadata: dict[str, Any], has_config: bool) -> None:
    """Refuses the file at `path`, which has this `metadata`, unless its architecture is known to be read right."""
    architecture, known = metadata["general.architecture"], sorted([*_ARCHITECTURES, *_ALIKE])
    if architecture not in known:
        raise NotImplementedError(
            f"{path}: the architecture {architecture} is not read; those that are read are {', '.join(known)}"
        )
    if architecture in _ALIKE and not has_config:
        raise NotImplementedError(
            f"{path}: the settings of {architecture} are not read; give the model's config="
        )
    # The converter sorts the rows of Falcon's merged projection, which leaves only those of one group in place.
    if metadata.get("falcon.attention.head_count_kv", 1) != 1:
        raise NotImplementedError(f"{path}: a falcon with several heads of keys is not read")


def class_of(config: Any) -> Any:
    """The class of the causal language model that has this `config`."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise NotImplementedError(f"{config.model_type} is no causal language model of transformers'")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _fetched(name: str, file: str, hub: dict[str, Any]) -> str:
    """The path of `file`, once it and any others that it is split into are on this machine."""
    if Path(file).is_absolute():
        return file
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file):
        for number in range(2, int(split[2]) + 1):
            cached_file(name, f"{split[1]}-{number:05}-of-{split[2]}.gguf", **hub)
    if (path := cached_file(name, file, **hub)) is None:
        raise OSError(f"{name} has no file {file}")
    return path


def _config(path: str, metadata: dict[str, Any], tensors: dict[str, "_Tensor"]) -> Any:
    """The config of the file at `path`, which has this `metadata` and these `tensors`.

    transformers reads it from a copy without the vocabulary, on which it would spend seconds and hundreds of
    megabytes, and with the names of the tensors of all the files of a split one.
    """
    gguf, architecture = _package(), metadata["general.architecture"]
    own = {
        key.removeprefix(f"{architecture}."): x
        for key, x in metadata.items()
        if key.startswith(f"{architecture}.")
    }
    if _EMBEDDING not in tensors:
        raise OSError(f"{path} has no {_EMBEDDING}, so it is no language model")
    vocabulary = tensors[_EMBEDDING].shape[0]
    with TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "config.gguf"), architecture)
        for key, value in ({f"{architecture}.vocab_size": vocabulary} | metadata).items():
            if value != [] and re.match(rf"general\.name|{re.escape(architecture)}\.|.*_id$", key):
                kind = gguf.GGUFValueType.INT64 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name in tensors:
            if not re.match(r"blk\.[1-9]", name):
                writer.add_tensor(name, numpy.zeros(1, numpy.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        config = AutoConfig.from_pretrained(folder, gguf_file="config.gguf")
    config.vocab_size = vocabulary
    try:
        gguf_settings.apply(config, own, _plain(path, _ROPE) if _ROPE in tensors else None)
    except NotImplementedError as refusal:
        raise NotImplementedError(f"{path}: {refusal}") from None
    return config


def _plain(path: str, name: str) -> Tensor:
    dtype, shape, data = _native.gguf_tensor(path, name)
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)


@dataclass(frozen=True)
class _Lazy:
    """A tensor that transformers reads by indexing it."""

    read: Any

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


@dataclass(frozen=True)
class _Tensor:
    shape: list[int]
    nbytes: int
    is_quantized: bool


@dataclass(frozen=True)
class File:
    """An opened GGUF file, or the files of a split one."""

    path: str
    architecture: str
    tensors: dict[str, _Tensor]
    #: transformers' own undoing of what llama.cpp does to this architecture's tensors.
    processor: Any

    def checkpoint(self, model: Any) -> Checkpoint:
        """The file as a checkpoint of `model`, whose parameters must be those of its tensors."""
        keys = _keys_by_name(model, self.architecture)
        for name in self.tensors:
            if name not in keys and name != _ROPE:
                raise NotImplementedError(
                    f"{self.path}: {type(model).__name__} has no place for the tensor {name}"
                )
        present = {re.sub(r"gguf_\w+$", "gate_up_proj", keys.get(name, "")) for name in self.tensors}
        for key in model.state_dict():
            if key not in present and key not in model.all_tied_weights_keys:
                raise OSError(f"{self.path} has no tensor for {key} of {type(model).__name__}")
        weights = {
            name: Stored(partial(self.read, name), [name], tensor.nbytes if tensor.is_quantized else None)
            for name, tensor in self.tensors.items()
        }
        halves = WeightConverter([".gguf_gate", ".gguf_up"], ".gate_up_proj", [Concatenate(dim=1)])
        return Checkpoint(weights, [Renaming(keys), halves])

    def read(self, name: str) -> Tensor | QuantizedWeight:
        """The tensor `name` as the model has it. A quantised one stays [.., N, K]."""
        shape = self.tensors[name].shape
        probe = numpy.broadcast_to(numpy.float32(-1), shape)
        is_as_stored = len(shape) == 3 or self._processed(name, probe) is probe
        if not self.tensors[name].is_quantized:
            plain = _plain(self.path, name)
            return (
                plain
                if is_as_stored
                else torch.from_numpy(self._processed(name, plain.float().numpy()).copy())
            )
        weight = load_quantized(self.path, name)
        if is_as_stored or len(shape) != 2:
            return weight
        # Each element's row and column go the way that it would.
        rows, columns = (
            self._processed(name, place)
            for place in numpy.broadcast_arrays(*numpy.indices(shape, "i4", True))
        )
        if rows.ndim == 2 and rows[0, 0] != rows[0, -1]:
            rows, columns = rows.T, columns.T
        if [*rows.shape] != shape or (rows != rows[:, :1]).any() or (columns != numpy.arange(shape[1])).any():
            raise NotImplementedError(
                f"{self.path}: {name} needs more than its rows reordered, which is not read"
            )
        return take_rows([weight], rows[:, 0].tolist(), shape)

    def _processed(self, name: str, values: Any) -> Any:
        return self.processor.process(weights=values, name=name, parsed_parameters={"tensors": {}}).weights


def _keys_by_name(model: Any, architecture: str) -> dict[str, str]:
    """The key in the state dict of `model` for each tensor that a file of `architecture` may have."""
    gguf = _package()
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}.get(architecture)
    if number is None:
        raise NotImplementedError(f"the package gguf does not know the architecture {architecture}")
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    keys: dict[str, str] = {}
    for key in model.state_dict():
        if experts := re.fullmatch(r"(.*\.(\d+)\..*\.experts)\.(gate_up|down)_proj", key):
            module, block, projection = experts.groups()
            if model.get_submodule(module).is_transposed:
                continue
            parts = (
                {"down": key} if projection == "down" else {x: f"{module}.gguf_{x}" for x in ("gate", "up")}
            )
            keys |= {f"blk.{block}.ffn_{part}_exps.weight": target for part, target in parts.items()}
            continue
        # The package knows some architectures' keys without their first parts.
        for ending in (key.split(".", count)[-1] for count in range(2)):
            if name := names.get_name(ending, try_suffixes=(".weight", ".bias")):
                keys.setdefault(name, key)
                break
    return keys
