"""Makes peft refuse what it cannot do to a quantised weight, before it has changed the model.

peft finds what to train among a model's parameters, so it would pass over a quantised weight in silence. It also changes
weights layer by layer, so a refusal half-way would lose those before it. It has no hooks, so its methods are wrapped.
The wrappers do nothing for a model without a quantised weight.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from warploom.torch._quantized_tensor import refuse_training, refuse_write

#: How the values of `init_lora_weights` begin that move a part of a layer's weight into its adapter.
_REWRITING = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def adapters_of(module: nn.Module) -> list[Any]:
    """The children of `module` that peft has added to be trained. Each is a dictionary by the adapters' names."""
    children = map(module._modules.get, getattr(type(module), "adapter_layer_names", ()))
    return [child for child in children if child is not None]


@functools.cache
def guard_peft() -> None:
    """Wraps peft's methods, now or when it is imported. Importing it here would cost every program seconds."""
    if sys.modules.get("peft") is None:
        sys.meta_path.insert(0, _Importer())
    else:
        _wrap_methods()


class _Importer:
    """Finds peft as the other finders would, and has its methods wrapped once it has been run."""

    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != "peft":
            return None
        spec: Any = next(
            filter(None, (x.find_spec(name, *rest) for x in sys.meta_path if x is not self)), None
        )
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_wrap(module: Any) -> None:
                run(module)
                _wrap_methods()

            spec.loader.exec_module = run_and_wrap
        return spec


def _wrap_methods() -> None:
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import ModulesToSaveWrapper

    _wrap(ModulesToSaveWrapper, "update", _training_a_copy)
    _wrap(BaseTuner, "inject_adapter", _showing_experts)
    _wrap(BaseTuner, "_inject_parameters", _adapting_parameters)
    _wrap(BaseTuner, "_check_target_module_compatiblity", _initialising)
    _wrap(BaseTuner, "merge_adapter", _merging)
    _wrap(BaseTuner, "merge_and_unload", _merging)


def _wrap(owner: Any, name: str, guard: Callable[..., Iterator[None]]) -> None:
    """Runs the method `name` of `owner` and of its subclasses within `guard`, which takes its arguments by name."""
    for subclass in owner.__subclasses__():
        _wrap(subclass, name, guard)
    if (method := vars(owner).get(name)) is None:
        return

    @functools.wraps(method)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        with contextlib.contextmanager(guard)(
            **inspect.signature(method).bind(*arguments, **keywords).arguments
        ):
            return method(*arguments, **keywords)

    setattr(owner, name, guarded)


def _quantized(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each quantised weight of `model`: its key as it was before peft wrapped anything, its module and its name there."""
    for path, module in model.named_modules():
        for name in vars(module).get("_warploom_descriptions", ()):
            yield f"{path}.{name}".replace(".base_layer", "").lstrip("."), module, name


def _training_a_copy(self: Any, **_: Any) -> Iterator[None]:
    for key, _module, _name in _quantized(self.original_module):
        refuse_training(f"the {key} of a {type(self.original_module).__name__} in modules_to_save")
    yield


def _showing_experts(model: nn.Module, **_: Any) -> Iterator[None]:
    """Lists quantised experts among the parameters, by whose names peft decides whether its targets mean them."""
    stacked = [(module, name) for _, module, name in _quantized(model) if getattr(module, name).ndim == 3]
    for module, name in stacked:
        module._parameters[name] = nn.Parameter(module._buffers[f"{name}_data"].new_empty(0).float(), False)
    try:
        yield
    finally:
        for module, name in stacked:
            module._parameters.pop(name, None)


def _adapting_parameters(peft_config: Any, model: nn.Module, **_: Any) -> Iterator[None]:
    endings = tuple(f".{target}" for target in peft_config.target_parameters)
    for key, _module, _name in _quantized(model):
        if f".{key}".endswith(endings):
            raise NotImplementedError(
                f"the adapter is for {key}, which Warploom has quantised, and which can take none; "
                "name its module in keep, or leave it out of the adapter's targets"
            )
    yield


def _initialising(self: Any, peft_config: Any, model: nn.Module, **_: Any) -> Iterator[None]:
    if str(getattr(peft_config, "init_lora_weights", "")).lower().startswith(_REWRITING):
        for key, _module, _name in _quantized(model):
            if self._check_target_module_exists(peft_config, key.rpartition(".")[0]):
                refuse_write(key)
    yield


def _merging(self: Any, adapter_names: Any = None, **_: Any) -> Iterator[None]:
    for path, layer in self.model.named_modules():
        if hasattr(type(layer), "get_base_layer") and any(_quantized(layer.get_base_layer())):
            merged = layer.active_adapters if adapter_names is None else adapter_names
            if any(name in adapters for adapters in adapters_of(layer) for name in merged):
                refuse_write(f"the weight of {path}")
    yield
