"""Warploom as a quantiser of transformers', under the `quant_method` "warploom"."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from warploom._quantized import QuantizedWeight
from warploom.torch import _modules, _saving
from warploom.torch._accelerate import accelerate, quantized
from warploom.torch._loading import fit, gguf, safetensors
from warploom.torch._loading.checkpoint import Renaming, Stored, assign, place
from warploom.torch._survey import Weight, kept_plain, qualified, survey

#: Changes with the meaning of a saved folder's settings, or with the names of its tensors.
_VERSION = 1
#: What transformers takes each tensor to be called that Warploom reads itself. It is told to expect that name.
_WITHHELD = "read_by_warploom"


@dataclass(frozen=True)
class Task:
    """What `from_pretrained` was asked for."""

    gguf_file: gguf.File | None = None
    #: Whether the checkpoint has settings of a quantisation method.
    has_settings: bool = True
    quantize: str | None = None
    group_size: int | None = None
    zero_points: bool = False
    keep: Collection[str] | None = None
    #: Further keywords of `accelerate`.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the caller has said how many layers the model has.
    has_chosen_layers: bool = False

    def __deepcopy__(self, memo: Any) -> "Task":
        return self


@register_quantization_config(_saving.METHOD)
class WarploomConfig(QuantizationConfigMixin):
    """The `quantization_config` of a loaded model. Each weight's own description says how it is quantised."""

    def __init__(self, task: Task | None = None, activations: str | None = None, **stored: Any) -> None:
        self.expect_known(stored)
        self.quant_method, self.version, self.task = _saving.METHOD, _VERSION, task  # type: ignore[assignment]
        #: What the checkpoint's settings round activations to.
        self.activations = activations

    @staticmethod
    def expect_known(stored: Mapping[str, Any]) -> None:
        """Refuses the `stored` settings of a folder that a later release has saved."""
        if stored.get("quant_method") == _saving.METHOD and stored.get("version") != _VERSION:
            raise NotImplementedError(
                f"Warploom saved this model in version {stored.get('version')} of its format, and this release "
                f"reads version {_VERSION}; upgrade Warploom"
            )

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "task"}


@register_quantizer(_saving.METHOD)
class WarploomQuantizer(HfQuantizer):
    def __init__(self, quantization_config: Any, **keywords: Any) -> None:
        # transformers sees plain tensors alone, and must convert them to the model's type.
        super().__init__(quantization_config, **keywords | {"pre_quantized": False})
        self._loading: _Loading | None = None
        #: The key of each weight that is another's too, with that one's.
        self._ties: dict[str, str] = {}
        self._given_state: Mapping[str, Tensor] | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise NotImplementedError(
                f"the device_map uses {', '.join(sorted(places))}, but quantised weights cannot be offloaded; "
                "put the model on GPUs alone, or on the CPU alone"
            )

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        task = getattr(self.quantization_config, "task", None) or Task()
        self._loading = _Loading(model, task, keywords["checkpoint_files"])

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        # An adapter is loaded later, with conversions of its own.
        return weight_conversions if self._loading is None else self._loading.withhold(weight_conversions)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading is not None
        self._ties = loading.finish()
        fit.fold_scales(model)
        activations = "fp8" if loading.checkpoint.has_fp8_activations else None
        self.quantization_config = model.config.quantization_config = WarploomConfig(activations=activations)
        # Bytes cannot be split or transposed back into the checkpoint's layout, so the model's own is saved.
        model._weight_conversions = []
        options: Any = {"activations": activations, **loading.task.options}
        if not accelerate(model, **options).quantized and not fit.has_experts_apart(model):
            self.remove_quantization_config(model)
        return model

    @contextmanager
    def saving(self, state: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Saves `state`, if that is given. transformers drops the `state_dict` argument of a model with a quantiser."""
        self._given_state = state
        try:
            yield
        finally:
            self._given_state = None

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Saves each weight's bytes under the name of its plain form.

        Without Warploom, transformers skips a `quant_method` that it does not know, and leaves at random a weight
        that it does not find. One of the wrong shape makes it raise.
        """
        state = model.state_dict() if self._given_state is None else dict(self._given_state)
        for name, module in model.named_modules():
            for key in (qualified(name, each) for each in _modules.held(module)):
                if f"{key}_data" in state:
                    state[key] = state.pop(f"{key}_data")
        for key, other in self._ties.items():
            if (
                key in state
                and other in state
                and torch.equal(state[key], state[other].to(state[key].device))
            ):
                del state[key], state[f"{key}_description"]
        return state, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Loading:
    """The weights of one model that Warploom loads, while transformers loads the others."""

    def __init__(self, model: Any, task: Task, files: list[str]) -> None:
        self.model, self.task, file = model, task, task.gguf_file
        self.checkpoint = file.checkpoint(model) if file else safetensors.open_files(files, task.has_settings)
        if task.has_settings:
            fit.adapt(model, self.checkpoint)
        found = survey(model)
        #: A meta tensor for each key of the stock model's state dict.
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.holders = found.weights()
        #: The keys of the plain weights that are to be quantised.
        self.chosen: set[str] = set()
        if task.quantize is not None:
            if any(each.quantized_bytes is not None for each in self.checkpoint.weights.values()):
                raise ValueError("the checkpoint is quantised already; leave out quantize")
            tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
            self.chosen = self.holders.keys() - kept_plain(model, found, task.keep).keys() - tied
        self.holders |= {
            qualified(name, "weight"): Weight(it, "weight", False) for name, it in found.embeddings.items()
        }
        self.assigned: dict[str, Stored] = {}
        self.ties: dict[str, str] = {}

    def withhold(self, conversions: list[Any]) -> list[Any]:
        """Takes Warploom's weights out of the model, and gives `conversions` that hide their tensors."""
        model, conversions = self.model, [*self.checkpoint.conversions, *conversions]
        tied, places = model.all_tied_weights_keys, place(self.checkpoint, model, conversions)
        if self.task.has_settings:
            fit.expect_fit(model, self.checkpoint, places, self.task.has_chosen_layers)
        self.assigned = assign(places, model, self.chosen | tied.keys())
        for key, other in [*tied.items()]:
            is_own = key in self.assigned and self.assigned[key].quantized_bytes is not None
            if is_own or other in self.assigned:
                del tied[key]
                self.ties |= {} if key in self.assigned else {key: other}
                model._tied_weights_keys = None
            else:
                self.assigned.pop(key, None)

        @cache
        def bytes_of_row(k: int) -> float:
            return self._quantized("", torch.zeros(16, k, dtype=model.dtype, device="cpu")).nbytes / 16

        for key in [*self.assigned, *self.ties]:
            (module, name), parameter = self._place_of(key), self.state[key]
            size = self.assigned[key].quantized_bytes if key in self.assigned else 0
            if key in self.chosen:
                k = self.holders[key].rows(parameter).shape[-1]
                size = int(parameter.numel() // k * bytes_of_row(k))
            # The code that initialises weights still finds one. The room counts towards a `device_map`, and
            # transformers moves it to the weight's device.
            module._parameters[name], vars(module)[name] = None, parameter.detach()
            room = torch.empty(parameter.nbytes if size is None else size, dtype=torch.uint8, device="meta")
            module.register_buffer(f"{name}_room", room, persistent=False)
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            _WITHHELD,
        }
        hidden = {tensor: _WITHHELD for stored in self.assigned.values() for tensor in stored.tensors}
        return [Renaming(hidden), *conversions]

    def finish(self) -> dict[str, str]:
        """Loads the weights that were withheld. Gives the ties among those that are quantised."""
        # With a quantiser at work, transformers takes a tensor of any shape.
        for key, tensor in self.model.state_dict().items():
            self._expect_shape(key, tensor.shape)
        values, decoded = dict[str, Any](), []
        # A weight is held twice while it is read, which adds least to the peak if the largest come first.
        largest_first = sorted(self.assigned, key=lambda key: -self.state[key].numel())
        keys = [*largest_first, *self.ties, *sorted(self.chosen - self.assigned.keys())]
        for key in tqdm(keys, desc="Quantising weights" if self.chosen else "Loading quantised weights"):
            (module, name), parameter = self._place_of(key), self.state[key]
            if key in self.assigned or key in self.ties:
                device = module._buffers.pop(f"{name}_room").device
                module._non_persistent_buffers_set.discard(f"{name}_room")
                del vars(module)[name]
                value = values[self.ties[key]] if key in self.ties else self.assigned[key].read()
            else:
                value = getattr(module, name)
                device = value.device
            if isinstance(value, Tensor):
                self._expect_shape(key, value.shape)
                value = value.to(device, parameter.dtype)
                value = self._quantized(key, self.holders[key].rows(value)) if key in self.chosen else value
            elif key not in self.holders:
                decoded.append(key)
                value = value.to(device).dequantize(parameter.dtype)
            if key in self.ties.values():
                value = values[key] = value if isinstance(value, Tensor) else value.to(device)
            self._put(key, value, device)
        if decoded:
            kind = type(self._place_of(decoded[0])[0]).__name__
            warnings.warn(
                f"{len(decoded)} weights were dequantised, such as {decoded[0]} of a {kind}", stacklevel=1
            )
        return {key: other for key, other in self.ties.items() if isinstance(values[other], QuantizedWeight)}

    def _put(self, key: str, value: Tensor | QuantizedWeight, device: torch.device) -> None:
        (module, name), parameter = self._place_of(key), self.state[key]
        if isinstance(value, Tensor):
            self._expect_shape(key, value.shape)
            module._parameters[name] = nn.Parameter(value, parameter.requires_grad)
            return
        *stacked, n, k = value.shape
        self._expect_shape(key, (*stacked, k, n) if self.holders[key].is_transposed else (*stacked, n, k))
        _modules.hold(module, name, value.to(device))
        module._warploom_dtype = parameter.dtype

    def _quantized(self, key: str, rows: Tensor) -> QuantizedWeight:
        task = self.task
        assert task.quantize is not None
        return quantized(key, rows, task.quantize, task.group_size, task.zero_points)

    def _place_of(self, key: str) -> tuple[Any, str]:
        module, _, name = key.rpartition(".")
        return self.model.get_submodule(module), name

    def _expect_shape(self, key: str, shape: Collection[int]) -> None:
        if key in self.state and [*shape] != [*self.state[key].shape]:
            raise OSError(
                f"{key} is {[*shape]} in the checkpoint, but {[*self.state[key].shape]} by its config"
            )
