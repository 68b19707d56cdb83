"""A checkpoint's contents, and which weight of a model each part of them is for."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from warploom._quantized import QuantizedWeight, take_rows

#: The keywords by which transformers finds a checkpoint's files.
HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Stored:
    """A weight in a checkpoint, or one that is made of several."""

    #: Reads it to the host. A quantised one is [.., N, K], and a plain one has its parameter's layout.
    read: Callable[[], Any]
    #: The names of the checkpoint's tensors that it is read from.
    tensors: list[str]
    #: About how many bytes it takes, if it is quantised.
    quantized_bytes: int | None = None


@dataclass
class Checkpoint:
    #: Its weights, by the names that a plain checkpoint would give them.
    weights: dict[str, Stored]
    #: What must be done to those names before the model's own conversions.
    conversions: list[Any] = field(default_factory=list)
    #: Whether its settings ask for activations in fp8.
    has_fp8_activations: bool = False


class Renaming(WeightRenaming):
    """Renames whole keys by a table. A pattern for each would make loading quadratic."""

    __slots__ = ("table",)

    def __init__(self, table: Mapping[str, str]) -> None:
        super().__init__("warploom", "warploom")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


@dataclass
class _Sources:
    """The stored weights that make one of the model's."""

    converter: Any
    #: By the converter's pattern that they match, in order.
    parts: dict[Any, list[Stored]] = field(default_factory=dict)

    def all(self) -> list[Stored]:
        return [part for parts in self.parts.values() for part in parts]


@dataclass
class Places:
    """Where in a model the weights of a checkpoint go."""

    #: What each key of the model's state dict is made of. Of several that one weight is split into, the first.
    sources: dict[str, _Sources] = field(default_factory=dict)
    #: The name of each weight that has no place, with the key that it would have.
    strays: dict[str, str] = field(default_factory=dict)

    def filled(self) -> set[str]:
        """The keys that get a value."""
        keys = {*self.sources}
        for key, sources in self.sources.items():
            targets = [] if sources.converter is None else sources.converter.target_patterns
            keys |= {key.replace(targets[0], target) for target in targets}
        return keys


def place(checkpoint: Checkpoint, model: Any, conversions: list[Any]) -> Places:
    """Finds the place in `model` of each weight of `checkpoint`, as transformers would by `conversions`."""
    state, prefix, places = model.state_dict(), model.base_model_prefix, Places()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name in sorted(checkpoint.weights, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            key, pattern = name, None
        if key in state:
            sources = places.sources.setdefault(key, _Sources(by_pattern.get(pattern)))  # type: ignore[arg-type]
            sources.parts.setdefault(pattern, []).append(checkpoint.weights[name])
        else:
            places.strays[name] = key
    return places


def assign(places: Places, model: Any, wanted: Collection[str]) -> dict[str, Stored]:
    """How to read each weight of `model` that is quantised in its checkpoint, and the `wanted` plain ones.

    A plain weight that transformers would split is left to it.
    """
    state, assigned = model.state_dict(), {}
    for key, sources in places.sources.items():
        parts, converter = sources.all(), sources.converter
        tensors = [name for part in parts for name in part.tensors]
        if any(part.quantized_bytes is not None for part in parts):
            size = sum(part.quantized_bytes or 0 for part in parts)
            assigned[key] = Stored(_reader_of_quantized(key, sources, state[key]), tensors, size)
        elif key in wanted and converter is None:
            assigned[key] = parts[0]
        elif (
            key in wanted and len(converter.target_patterns) == 1 and "*" not in converter.target_patterns[0]
        ):
            assigned[key] = Stored(partial(_converted, key, sources, model), tensors)
    return assigned


def _converted(key: str, sources: _Sources, model: Any) -> Tensor:
    """The plain weight `key` of `model`, as transformers would make it."""
    converter = copy.deepcopy(sources.converter)
    for pattern, parts in sources.parts.items():
        for part in parts:
            converter.add_tensor(key, part.tensors[0], pattern, part.read)
    (weight,) = converter.convert(key, model=model, config=model.config).values()
    return weight[0] if isinstance(weight, list) else weight


def _reader_of_quantized(key: str, sources: _Sources, parameter: Tensor) -> Callable[[], QuantizedWeight]:
    """Does with the quantised `sources` of the weight `key` what their converter would do with plain ones."""
    parts = sources.all()
    operations = [] if sources.converter is None else sources.converter.operations
    steps = [(type(each), getattr(each, "dim", None)) for each in operations]
    if plain := [part for part in parts if part.quantized_bytes is None]:
        raise NotImplementedError(
            f"{key} is made of quantised weights and of {plain[0].tensors[0]}, which is plain"
        )
    # Quantised experts are [E, N, K] however plain ones are stored.
    if len(parts) == 1 and (not steps or (parameter.ndim == 3 and steps == [(Transpose, None)])):
        return parts[0].read
    stack, side_by_side = (MergeModulelist, 0), (Concatenate, 1)
    if parameter.ndim != 3 or steps not in ([stack], [side_by_side], [stack, side_by_side]):
        raise NotImplementedError(f"transformers makes {key} by {operations}, which needs plain weights")
    groups = [sources.parts.get(pattern, []) for pattern in sources.converter.source_patterns]
    return partial(_joined, key, groups, len(parameter))


def _joined(key: str, groups: list[list[Stored]], experts: int) -> QuantizedWeight:
    """The weight `key`, in which each of the `experts` has its rows from each of `groups` in turn."""
    weights = [part.read() for group in groups for part in group]
    *stacked, n, k = weights[0].shape
    counts = [len(group) * (stacked[0] if stacked else 1) for group in groups]
    if any(count != experts for count in counts) or any(each.shape != weights[0].shape for each in weights):
        raise OSError(f"{key} is made of {experts} experts of one shape, but the checkpoint has others")
    rows = torch.arange(len(groups) * experts * n, device="cpu").view(len(groups), experts, n).transpose(0, 1)
    try:
        return take_rows(weights, rows.flatten().tolist(), (experts, len(groups) * n, k))
    except (ValueError, NotImplementedError) as refusal:
        raise NotImplementedError(f"the experts of {key} cannot be joined: {refusal}") from None
