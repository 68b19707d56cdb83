"""What every accelerated module shares: how its class is made, and when it leaves a call to the stock `forward`."""

import functools
import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling

from warploom._pytorch import has_function_mode, is_transformed
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _repeated, _sharding, _stock

#: The classes of ordinary tensors, and of those that stand for them while a model is traced.
ORDINARY = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
#: The classes of tensors for which `warploom::matmul` means what `F.linear` does.
SERVED = (*ORDINARY, *_sharding.TENSORS)
_MAX_AXES = 8
_NARROWED = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*_NARROWED, torch.float64)


class Accelerated(nn.Module):
    """The first base of each class that `subclass` makes."""

    _recipe: tuple[Any, ...]
    _warploom_base: Any
    #: How many of the stock `forward`'s parameters `_warploom_forward` takes.
    _warploom_parameters = 1

    @classmethod
    def _warploom_bases(cls, base: type) -> tuple[type, ...]:
        """The bases of the class that accelerates a `base`."""
        return cls, base

    @classmethod
    def _warploom_entry(cls, general: Any, base: Any, settings: dict[str, Any]) -> Any:
        """The `forward` of the class that accelerates a `base` under `settings`, if the `general` one is too slow."""
        return general

    def _warploom_forward(self, *arguments: Any) -> Any:
        """What the stock `forward` gives for `arguments`, or `None` if only that one can tell."""
        return None

    def _warploom_stock(self, *arguments: Any, **keywords: Any) -> Any:
        return super().forward(*arguments, **keywords)

    def _get_name(self) -> str:
        return f"Warploom{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._recipe, self.__getstate__()

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            f"torch.jit.script cannot compile a {type(self).__name__} that Warploom has accelerated; "
            "use torch.compile, torch.export or torch.jit.trace"
        )


class Multiplier(Accelerated):
    """A module that multiplies by weights of its own, under the options of `accelerate`."""

    _warploom_constant: bool
    _warploom_batch_invariant: bool
    _warploom_activations: str | None = None

    def _warploom_request_of(self, x: Tensor, weight: Any, bias: Tensor | None, is_linear: bool) -> Request:
        options = self._warploom_options(x, isinstance(weight, QuantizedWeight))
        return {"a": x, "b": weight, "is_linear": is_linear, "bias": bias, **options}

    def _warploom_options(self, x: Tensor, is_quantized: bool) -> Request:
        """What `accelerate` and PyTorch's TF32 switch ask of a product of `x`, whose weight `is_quantized` or not."""
        options: Request = {}
        if self._warploom_constant:
            # Autocast writes the weight just before the product, and so may a hook, as those of offloading do.
            options["constant_weight"] = not (_is_any_autocast_enabled() or _stock.is_watched(self))
        if self._warploom_batch_invariant:
            options["batch_invariant"] = True
        if is_quantized and self._warploom_activations is not None:
            options["activations"] = self._warploom_activations
        if x.dtype == torch.float32 and x.is_cuda:
            options["tf32"] = allows_tf32()
        return options


@functools.cache
def subclass(mixin: type[Accelerated], base: Any, *settings: tuple[str, Any]) -> type:
    """The class of a `base` that `mixin` accelerates. Each of `settings` becomes an attribute `_warploom_NAME`.

    It has the base's name, module and signature, by which transformers and `torch.fx` decide how to treat it.
    """
    count = mixin._warploom_parameters
    parameters = [*inspect.signature(base.forward).parameters.values()][1 : 1 + count]
    names = tuple(each.name for each in parameters)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def general(self: Accelerated, *arguments: Any, **keywords: Any) -> Any:
        is_in_order = len(arguments) == count and not keywords
        given = arguments if is_in_order else _in_order(names, defaults, arguments, keywords)
        result = None if given is None else self._warploom_forward(*given)
        return self._warploom_stock(*arguments, **keywords) if result is None else result

    forward = functools.wraps(base.forward, updated=())(mixin._warploom_entry(general, base, dict(settings)))
    attributes = {f"_warploom_{name}": x for name, x in [*settings, ("base", base), ("made", forward)]}
    attributes |= {"_recipe": (mixin, base, *settings), "forward": forward, "__module__": base.__module__}
    return type(base.__name__, mixin._warploom_bases(base), attributes)


def _in_order(
    names: tuple[str, ...], defaults: dict[str, Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, ...] | None:
    """The values of the parameters `names` in a call, or `None` if it has others or lacks one."""
    rest, known = names[len(arguments) :], {**defaults, **keywords}
    if len(arguments) > len(names) or any(name not in rest for name in keywords):
        return None
    return (*arguments, *[known[name] for name in rest]) if all(name in known for name in rest) else None


def _blank(*recipe: Any) -> object:
    return object.__new__(subclass(*recipe))


def original(module: nn.Module) -> Any:
    """The class that `module` had before it was converted."""
    kind: Any = type(module)
    return kind._recipe[1] if "_recipe" in kind.__dict__ else kind


def is_unchanged(kind: type, mixin: type) -> bool:
    """Whether `subclass` made `kind` from `mixin`. A class derived from that one, or a patch, may do anything."""
    return issubclass(kind, mixin) and vars(kind).get("_warploom_made", 0) is getattr(kind, "forward", None)


def is_served(tensor: Any, classes: tuple[type, ...] = SERVED) -> bool:
    """Whether `tensor` is a strided one of floats, of one of `classes`."""
    return (
        type(tensor) in classes
        and tensor.dtype in FLOATS
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def is_activation(x: Any, classes: tuple[type, ...] = ORDINARY) -> bool:
    """Whether `x` is a tensor of one of `classes` that a product takes as its first operand."""
    return is_served(x, classes) and (x.is_cuda or x.is_cpu) and x.ndim <= _MAX_AXES


def have_one_type(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a stock layer would take these together: they are of one type, or autocast narrows them all."""
    if weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype):
        return True
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return all(tensor.dtype in _NARROWED for tensor in tensors) and torch.is_autocast_enabled(x.device.type)


def is_recorded(*tensors: Any) -> bool:
    """Whether autograd records an operation on `tensors`, among which there may be other things."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def needs_stock_operators() -> bool:
    """Whether something is at work that knows PyTorch's own operators alone."""
    return is_transformed() or has_function_mode() or (not is_compiling() and _is_tracing())


def product_or_none(request: Request) -> Any:
    """The product, or `None` if its shapes or devices do not fit. Programs expect the stock error for that."""
    try:
        return _repeated.product(request)
    except ValueError:
        return None


@torch.compiler.assume_constant_result
def allows_tf32() -> bool:
    """PyTorch's own switch. Where `fp32_precision` exists, reading the older `allow_tf32` can raise."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
