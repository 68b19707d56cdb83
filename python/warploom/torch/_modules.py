"""The subclasses that `accelerate` gives to a model's modules, whose `forward` calls Warploom.

The modules stay the same objects, so their parameters, ties, hooks and `isinstance` are untouched. Each call first
asks whether Warploom would compute what the stock `forward` does, and runs that one if not. A pickled model holds
the names of `_blank`, of the three mixins and of their settings.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling

from warploom import _native
from warploom._pytorch import FRAMEWORK, has_function_mode, is_transformed
from warploom._quantized import QuantizedWeight
from warploom._request import Request
from warploom.torch import _gradients, _saving, _sharding, _stock
from warploom.torch._patterns import Step, activation_of, fingerprint, traced_functions
from warploom.torch._quantized_tensor import QuantizedTensor, refuse_write

_GATED = {"silu": "swiglu", "gelu": "geglu"}
#: The room for a quantised weight's description in the state dict.
_DESCRIPTION_BYTES = 128
#: The classes of ordinary tensors, and of those that stand for them while a model is traced.
_ORDINARY = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
#: The classes of tensors for which `warploom::matmul` means what `F.linear` does.
SERVED = (*_ORDINARY, *_sharding.TENSORS)
_MAX_AXES = 8
_NARROWED = (torch.bfloat16, torch.float16, torch.float32)
_FLOATS = (*_NARROWED, torch.float64)


def convert_linear(
    layer: nn.Module, weight: QuantizedWeight | None, constant: bool, batch_invariant: bool
) -> None:
    """Puts a linear layer on Warploom, with this weight in place of its own if there is one."""
    if weight is not None:
        # Bytes follow the module to any device, and a change of its floating-point type leaves them alone.
        del layer.weight
        layer.register_buffer("weight_data", weight.data)
        text = weight.description.ljust(_DESCRIPTION_BYTES).encode()
        with torch.inference_mode(False):
            layer.register_buffer("weight_description", weight.data.new_tensor(list(text)))
    settings = {"is_conv1d": is_conv1d(layer), "constant": constant, "batch_invariant": batch_invariant}
    mixin = QuantizedLinear if "weight_data" in layer._buffers else Linear
    layer.__class__ = _subclass(mixin, original(layer), *settings.items())
    if isinstance(layer, QuantizedLinear):
        layer._warploom_description = layer._warploom_read_description()


def convert_mlp(module: nn.Module, steps: tuple[Step, ...]) -> None:
    """Makes a module take these steps, for as long as it and its children stay what they are."""
    base = original(module)
    settings = {"steps": steps, "children": tuple(module._modules), "fingerprint": fingerprint(base)}
    module.__class__ = _subclass(Mlp, base, *settings.items())


def is_conv1d(module: nn.Module) -> bool:
    """Whether `module` is the linear layer of transformers, whose weight is [K, N]."""
    kind = original(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def weight_of(layer: nn.Module) -> Tensor:
    """A linear layer's plain weight as [N, K]."""
    weight = layer.get_parameter("weight")
    return weight.t() if is_conv1d(layer) else weight


def original(module: nn.Module) -> Any:
    """The class that `module` had before it was converted."""
    kind: Any = type(module)
    return kind._recipe[1] if "_recipe" in kind.__dict__ else kind


class _Accelerated(nn.Module):
    """The first base of each class that `_subclass` makes."""

    _recipe: tuple[Any, ...]
    _warploom_base: type

    def _warploom_forward(self, x: Any) -> Tensor | None:
        """What the stock `forward` gives for `x`, or `None` if only that one can tell."""
        raise NotImplementedError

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


@functools.cache
def _subclass(mixin: type, base: Any, *settings: tuple[str, Any]) -> type:
    """The class of a `base` that `mixin` accelerates.

    It has the base's name, module and signature, by which transformers and `torch.fx` decide how to treat it.
    """
    names = tuple(inspect.signature(base.forward).parameters)[1:2]

    @functools.wraps(base.forward, updated=())
    def forward(self: _Accelerated, *arguments: Any, **keywords: Any) -> Any:
        result = None
        if len(arguments) == 1 and not keywords:
            result = self._warploom_forward(arguments[0])
        elif len(keywords) == 1 and not arguments and tuple(keywords) == names:
            result = self._warploom_forward(keywords[names[0]])
        return self._warploom_stock(*arguments, **keywords) if result is None else result

    attributes = {f"_warploom_{name}": value for name, value in [*settings, ("base", base)]}
    attributes |= {"_recipe": (mixin, base, *settings), "forward": forward, "__module__": base.__module__}
    return type(base.__name__, (mixin, base), attributes)


def _blank(*recipe: Any) -> object:
    if recipe[0] is QuantizedLinear:
        _saving.wrap_savers()
    return object.__new__(_subclass(*recipe))


def is_served(tensor: Any, classes: tuple[type, ...] = SERVED) -> bool:
    """Whether `tensor` is a strided one of floats, of one of `classes`."""
    return (
        type(tensor) in classes
        and tensor.dtype in _FLOATS
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _is_recorded(*tensors: Any) -> bool:
    """Whether autograd records an operation on `tensors`, among which there may be other things."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def _needs_stock_operators() -> bool:
    """Whether something is at work that knows PyTorch's own operators alone."""
    return is_transformed() or has_function_mode() or (not is_compiling() and _is_tracing())


class Linear(_Accelerated):
    _warploom_is_conv1d: bool
    _warploom_constant: bool
    _warploom_batch_invariant: bool

    def _warploom_forward(self, x: Any) -> Tensor | None:
        request = None if _needs_stock_operators() else self._warploom_request(x, SERVED)
        return None if request is None else self._warploom_product(request)

    def _warploom_fused(self, x: Any, activation: str, up: "Linear | None") -> Tensor | None:
        """`activation(self(x)) * up(x)` as one product, or `None` if it cannot be one.

        With a gradient to record it is not one, since the backward pass would have to multiply again.
        """
        request = self._warploom_request(x, _ORDINARY)
        if request is None or _is_recorded(x, request["b"], request["bias"]):
            return None
        if up is None:
            request["activation"] = activation
            return self._warploom_product(request)
        second = up._warploom_request(x, _ORDINARY)
        if second is None or _is_recorded(second["b"], second["bias"]) or not _can_pair(request, second):
            return None
        request["up"], biases = second["b"], {"b": request["bias"], "c": second["bias"]}
        if biases["b"] is None and biases["c"] is None and activation in _GATED:
            request["activation"] = _GATED[activation]
        else:
            request["epilogue"] = activation.replace("-", "_") + "(gate + b) * (up + c)"
            request["operands"] = {name: 0.0 if bias is None else bias for name, bias in biases.items()}
            request["bias"] = None
        return self._warploom_product(request)

    def _warploom_request(self, x: Any, classes: tuple[type, ...]) -> Request | None:
        """The product that the stock `forward` would compute, if Warploom can and its tensors are of `classes`."""
        if (
            not is_served(x, classes)
            or not (x.is_cuda or x.is_cpu)
            or x.ndim > _MAX_AXES
            or not _stock.is_unpatched(type(self)._warploom_base)
            or _stock.has_node_hook(self)
            # A parametrisation runs each time that the weight is read.
            or "parametrizations" in self._modules
        ):
            return None
        # Reading a module's attribute takes ten times as long as reading its dictionary.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        weight = self._warploom_weight(x, bias, classes) if bias is None or type(bias) in classes else None
        if weight is None:
            return None
        request: Request = {"a": x, "b": weight, "is_linear": not self._warploom_is_conv1d, "bias": bias}
        if self._warploom_constant:
            # Autocast writes the weight just before the product, and so may a hook, as those of offloading do.
            request["constant_weight"] = not (_is_any_autocast_enabled() or _stock.is_watched(self))
        if self._warploom_batch_invariant:
            request["batch_invariant"] = True
        if x.dtype == torch.float32 and x.is_cuda:
            request["tf32"] = _allows_tf32()
        return request

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        """The weight, if Warploom can multiply `x` by it and add `bias` as the stock layer would."""
        weight: Any = self._parameters["weight"] if "weight" in self._parameters else self.weight  # noqa: SIM401
        if type(weight) not in classes or weight.layout != torch.strided or weight.ndim != 2:
            return None
        if weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype):
            return weight
        # The stock layer takes several types only where autocast narrows them all.
        tensors = (x, weight) if bias is None else (x, weight, bias)
        is_narrowed = all(tensor.dtype in _NARROWED for tensor in tensors)
        return weight if is_narrowed and torch.is_autocast_enabled(x.device.type) else None

    def _warploom_product(self, request: Request) -> Tensor | None:
        try:
            return FRAMEWORK.product(request)
        except ValueError:
            # The shapes or the devices do not fit. Programs expect the stock layer's error for that.
            return None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        if prefix + "weight_description" in state_dict and "weight_description" not in self._buffers:
            raise RuntimeError(f"{prefix}weight is quantised in the state dict, so accelerate with quantize=")
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)


def _can_pair(gate: Request, up: Request) -> bool:
    """Whether one product can take the weights of both."""
    first, second = gate["b"], up["b"]
    if isinstance(first, QuantizedWeight) or isinstance(second, QuantizedWeight):
        if type(first) is not type(second):
            return False
        return first.description == second.description or _are_alike(
            first.description, int(first.data.numel()), second.description, int(second.data.numel())
        )
    return (
        gate["is_linear"] == up["is_linear"] and first.dtype == second.dtype and first.shape == second.shape
    )


@torch.compiler.assume_constant_result
def _are_alike(*weights: Any) -> bool:
    """Whether one product can take two quantised weights, each given as its description and its size in bytes."""
    return _is_gated_pair(*weights)


@functools.cache
def _is_gated_pair(gate: str, gate_bytes: int, up: str, up_bytes: int) -> bool:
    def array(dtype: str, *shape: int) -> SimpleNamespace:
        return SimpleNamespace(dtype=dtype, shape=shape)

    x = array("float32", _native.describe(gate, gate_bytes)[1][-1])
    first, second = (
        QuantizedWeight(gate, array("uint8", gate_bytes)),
        QuantizedWeight(up, array("uint8", up_bytes)),
    )
    try:
        _native.signature({"a": x, "b": first, "up": second, "activation": "swiglu"})
    except (ValueError, NotImplementedError):
        return False
    return True


@torch.compiler.assume_constant_result
def _allows_tf32() -> bool:
    """PyTorch's own switch. Where `fp32_precision` exists, reading the older `allow_tf32` can raise."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


class QuantizedLinear(Linear):
    weight_data: Tensor
    weight_description: Tensor
    #: The text of `weight_description` when it was last loaded, for a tracer whose tensors hold nothing.
    _warploom_description: str
    #: The buffer that was last read, with its version and its text. Reading one on a GPU waits for the device.
    _warploom_last_read: tuple[Any, int, str] = (None, 0, "")
    #: The type that the module has been converted to, if any.
    _warploom_dtype: torch.dtype | None = None

    @property
    def weight(self) -> Tensor:
        quantized = self._warploom_quantized()
        dtype = self._warploom_dtype or _dtype_of(quantized.description, int(quantized.data.numel()))
        if is_compiling() or _is_tracing() or is_transformed() or type(quantized.data) is not Tensor:
            # A compiler drops this unless the values are read.
            plain = torch.ops.warploom.dequantize(quantized.data, quantized.description, dtype)
            return plain.t() if self._warploom_is_conv1d else plain
        geometry = torch.empty(quantized.shape, dtype=dtype, device="meta")
        return QuantizedTensor(quantized, geometry.t() if self._warploom_is_conv1d else geometry, True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # peft gives a layer its own weight back when it unloads an adapter.
        elif not (
            isinstance(value, QuantizedTensor) and value.is_whole and value.quantized.data is self.weight_data
        ):
            refuse_write()

    def _warploom_quantized(self) -> QuantizedWeight:
        """The weight. `functional_call` and collectives change the buffers without loading a state dict."""
        (source, version, text), buffers = self._warploom_last_read, self._buffers
        buffer: Any = buffers["weight_description"]
        if buffer is not source or not (is_compiling() or _version(buffer) == version):
            text = self._warploom_read_description()
        return QuantizedWeight(text, buffers["weight_data"])

    def _warploom_read_description(self) -> str:
        buffer = self.weight_description
        if type(buffer) is not Tensor or buffer.is_meta:
            return self._warploom_description
        self._warploom_last_read = buffer, _version(buffer), _text(buffer)
        return self._warploom_last_read[2]

    def _warploom_weight(self, x: Tensor, bias: Any, classes: tuple[type, ...]) -> Any:
        return self._warploom_quantized() if x.dtype != torch.float64 and type(x) in _ORDINARY else None

    def _warploom_product(self, request: Request) -> Tensor | None:
        if not _is_recorded(request["a"], request["bias"]):
            return super()._warploom_product(request)
        weight = request["b"]
        settings = {name: value for name, value in request.items() if name not in ("a", "b", "bias")}
        return _FrozenProduct.apply(request["a"], request["bias"], weight.data, weight.description, settings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        # A model may convert its activations to `weight.dtype`, so that follows the module's type.
        weight = self._warploom_quantized()
        dtype = self._warploom_dtype or _dtype_of(weight.description, weight.nbytes)
        self._warploom_dtype = fn(weight.data.new_empty(0, dtype=dtype)).dtype
        super()._apply(fn, recurse)
        buffer = self.weight_description
        self._warploom_last_read = buffer, _version(buffer), weight.description
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **keywords: Any
    ) -> None:
        data, description = (state_dict.get(prefix + name) for name in ("weight_data", "weight_description"))
        if data is None and prefix + "weight" in state_dict:
            # A trainer resumes from what `save_pretrained` wrote. Any other plain weight would be dropped.
            plain = state_dict[prefix + "weight"]
            if not torch.equal(plain, self.weight.to(plain)):
                raise RuntimeError(f"{prefix}weight is plain in the state dict, so load it before quantising")
            own = {prefix + name: buffer for name, buffer in self._buffers.items()}
            state_dict = {key: value for key, value in state_dict.items() if key != prefix + "weight"} | own
        elif getattr(data, "shape", None) != self.weight_data.shape:
            # PyTorch reports data that is missing or of another size, but would still load its description.
            state_dict = {**state_dict, prefix + "weight_description": self.weight_description}
        elif description is None:
            raise RuntimeError(f"{prefix}weight_data cannot be read without {prefix}weight_description")
        else:
            given = QuantizedWeight(_text(description), data).shape
            shape = QuantizedWeight(self._warploom_description, self.weight_data).shape
            if given != shape:
                raise RuntimeError(f"size mismatch for {prefix}weight: {given} cannot be loaded into {shape}")
        super()._load_from_state_dict(state_dict, prefix, *rest, **keywords)
        text, data, buffer = self._warploom_read_description(), self.weight_data, self.weight_description
        # A stored description may say less than the scales allow, and so get a slower kernel.
        text = text if data.is_meta else _native.measure(FRAMEWORK, text, data)
        self._warploom_description, self._warploom_last_read = text, (buffer, _version(buffer), text)

    def _warploom_unpack(self, state: dict[str, Any], prefix: str) -> None:
        """Replaces this layer's entries in `state`, which start with `prefix`, with a plain weight on the host."""
        if prefix + "weight_data" in state:
            description, data = (state.pop(prefix + name) for name in ("weight_description", "weight_data"))
            plain = QuantizedWeight(_text(description), data.cpu()).dequantize(self.weight.dtype)
            state[prefix + "weight"] = plain.t().contiguous() if self._warploom_is_conv1d else plain


def _text(description: Tensor) -> str:
    return bytes(description.tolist()).decode().rstrip()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@torch.compiler.assume_constant_result
def _dtype_of(description: str, nbytes: int) -> torch.dtype:
    return getattr(torch, _native.describe(description, nbytes)[0])


class _FrozenProduct(torch.autograd.Function):
    """A quantised layer's product, with the gradients of its input and its bias. Adapters train through it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, data: Tensor, description: str, settings: Any) -> Tensor:
        ctx.save_for_backward(data)
        ctx.description, ctx.dtype = description, x.dtype
        ctx.hints = settings.get("tf32", False), settings.get("batch_invariant", False)
        request: Any = {**settings, "a": x, "b": QuantizedWeight(description, data), "bias": bias}
        return FRAMEWORK.product(request)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = None
        if ctx.needs_input_grad[0]:
            weight = torch.ops.warploom.dequantize(ctx.saved_tensors[0], ctx.description, grad.dtype)
            grad_x = _gradients.multiply(grad, weight, ctx.dtype, 1, *ctx.hints)
        return grad_x, grad.float() if ctx.needs_input_grad[1] else None, None, None, None


class Mlp(_Accelerated):
    _warploom_steps: tuple[Step, ...]
    #: The children's names, and the `fingerprint` of the class, when its `forward` was traced.
    _warploom_children: tuple[str, ...]
    _warploom_fingerprint: int | None = None

    def _warploom_forward(self, x: Any) -> Tensor | None:
        if type(x) not in _ORDINARY or _needs_stock_operators() or not self._warploom_is_as_traced():
            return None
        children: Any = self._modules
        for step in type(self)._warploom_steps:
            child = children[step.child]
            if step.activation is None:
                x = child(x)
                continue
            up = None if step.up is None else children[step.up]
            y = child._warploom_fused(x, step.activation, up)
            if y is None:
                y = children[step.activator](child(x))
                y = y if up is None else y * up(x)
            x = y
        return x

    def _warploom_is_as_traced(self) -> bool:
        """Whether the steps still stand for `forward`, and nobody would miss the calls that they leave out."""
        kind = type(self)
        if not _has_traced_forward(kind) or tuple(self._modules) != kind._warploom_children:
            return False
        for step in kind._warploom_steps:
            if step.activation is not None and not can_fuse(self, step):
                return False
        return not _stock.has_global_hooks()


@_stock.until_patched
def _has_traced_forward(kind: type[Mlp]) -> _stock.Attributes | None:
    base = kind._warploom_base
    return traced_functions(base) if fingerprint(base) == kind._warploom_fingerprint else None


def can_fuse(module: nn.Module, step: Step) -> bool:
    """Whether the children of `module` in `step`, which has an activation, can be left uncalled."""
    children: Any = module._modules
    activator, layer = children[step.activator], children[step.child]
    up = layer if step.up is None else children[step.up]
    return (
        _are_stock(type(activator), type(layer), type(up))
        and activation_of(activator) == step.activation
        and not (_stock.is_watched(activator) or _stock.is_watched(layer) or _stock.is_watched(up))
    )


@_stock.until_patched
def _are_stock(activation: type, *layers: Any) -> _stock.Attributes | None:
    """Whether modules of these classes, an activation's and linear layers', do no more than a fused product."""
    for kind in layers:
        # A class derived from one of ours, as for a parametrisation or for sharding, may do anything.
        is_ours = issubclass(kind, Linear) and "_recipe" in vars(kind)
        if not is_ours or getattr(kind.forward, "__globals__", None) is not globals():
            return None
    attributes = [(kind, "forward") for kind in layers]
    for found in [*map(_stock.stock_call, (activation, *layers)), _stock.stock_forward(activation)]:
        if found is None:
            return None
        attributes += found
    return attributes
