"""`from_pretrained`: a whole model through transformers, with its quantised weights read by Warploom.

transformers builds the model and loads its plain tensors. The quantiser withholds from it each weight that is, or is
to be, quantised, and fills those in afterwards, one at a time. Only the other modules of this package import
transformers, which Warploom does not otherwise need.
"""

from collections.abc import Collection
from importlib.metadata import version
from os import PathLike, fspath
from typing import Any

from warploom.torch._accelerate import accelerate, expect_options

_OLDEST = [5, 17]


def from_pretrained(
    name: str | PathLike[str],
    *,
    quantize: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    keep: Collection[str] | None = None,
    gguf_file: str | None = None,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    activations: str | None = "auto",
    **keywords: Any,
) -> Any:
    """What `transformers.AutoModelForCausalLM.from_pretrained(name, **keywords)` would give, accelerated.

    A quantised checkpoint keeps its own codes and scales, and needs no package of its method's. The model's
    `save_pretrained` writes them as they are, for this function to read again.

    Args:
        name: A folder, or a model's name on the Hub.
        quantize: Quantises a plain checkpoint, one weight at a time as it is read. `accelerate` explains this,
            `group_size`, `zero_points`, `keep`, `constant_weights` and `batch_invariant`.
        gguf_file: The GGUF file to read there, or the first of a split one's files.
        activations: As for `accelerate`. By default they are fp8 if the checkpoint's settings say so.

    Raises:
        ImportError: transformers is older than 5.17.
        NotImplementedError: The checkpoint has a format, a setting or a tensor that is not read.
        OSError: A file is missing or damaged, or does not fit the model.
    """
    if [int(part) for part in version("transformers").split(".")[:2]] < _OLDEST:
        raise ImportError(
            f"from_pretrained needs transformers 5.17 or later, but this is {version('transformers')}"
        )
    from transformers import AutoModelForCausalLM

    from warploom.torch._loading import gguf, safetensors
    from warploom.torch._loading.quantizer import Task, WarploomConfig

    expect_options(quantize, group_size, zero_points, keep, activations)
    if "quantization_config" in keywords:
        raise TypeError("from_pretrained takes quantize, not a quantization_config")
    name = fspath(name)
    options: dict[str, Any] = {"constant_weights": constant_weights, "batch_invariant": batch_invariant}
    options |= {} if activations == "auto" else {"activations": activations}
    has_chosen_layers = not keywords.keys().isdisjoint(["config", "num_hidden_layers"])
    kind: Any
    if gguf_file is None:
        keywords, stored = safetensors.with_config(name, keywords)
        if stored is None and quantize is None:
            loaded = AutoModelForCausalLM.from_pretrained(name, **keywords)
            accelerate(_model_in(loaded), **options)
            return loaded
        WarploomConfig.expect_known(stored or {})
        file, kind = None, AutoModelForCausalLM
    else:
        keywords, file = gguf.with_config(name, gguf_file, keywords)
        # transformers takes a `state_dict` only without a name, which the automatic class needs.
        stored, kind = None, gguf.class_of(keywords["config"])
    task = Task(file, stored is not None, quantize, group_size, zero_points, keep, options, has_chosen_layers)
    loaded = kind.from_pretrained(
        None if file else name, quantization_config=WarploomConfig(task), **keywords
    )
    _model_in(loaded).name_or_path = _model_in(loaded).config.name_or_path = name
    return loaded


def _model_in(loaded: Any) -> Any:
    """With `output_loading_info`, transformers gives more than the model."""
    return loaded[0] if isinstance(loaded, tuple) else loaded
