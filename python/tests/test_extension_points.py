"""Whatever PyTorch lets a user patch, hook, subclass, count, trace or differentiate, on stock and accelerated modules.

Each scenario takes a module and an input, and returns what a user would see. It must be the same for both.
"""

import contextlib
import copy
import functools
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from warploom.torch import accelerate

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.act, self.up, self.down = nn.Linear(8, 6), nn.SiLU(), nn.Linear(8, 6), nn.Linear(6, 8)

    def forward(self, hidden):
        return self.down(self.act(self.gate(hidden)) * self.up(hidden))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.act, self.down = nn.Linear(8, 12), nn.GELU(), nn.Linear(6, 8, bias=False)

    def forward(self, hidden):
        up, gate = self.both(hidden).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


MODULES = {
    "linear": lambda: nn.Linear(8, 8),
    "chain": lambda: nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 8, bias=False)),
    "conv1d": lambda: nn.Sequential(Conv1D(6, 8), ACT2FN["gelu_pytorch_tanh"], Conv1D(8, 6)),
    "gated": Gated,
    "merged": Merged,
}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def first(module):
    return next(each for each in module.modules() if isinstance(each, nn.Linear | Conv1D))


def stock_class(module):
    return next(
        kind for kind in type(module).__mro__ if "_recipe" not in vars(kind) and "forward" in vars(kind)
    )


def gradients(module, x, y):
    return torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


def with_and_without_gradients(module, x):
    with torch.no_grad():
        y = module(x)
    return y, gradients(module, x.requires_grad_(), module(x))


def doubled(owner, name):
    """Patches a function as a careful library would."""
    function = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(function)(lambda *a, **k: 2 * function(*a, **k)))


def patches(module):
    kinds = dict.fromkeys(stock_class(each) for each in module.modules())
    functions = [(F, "linear"), (F, "relu"), (F, "silu"), (torch, "addmm")]
    calls = [(nn.Module, "__call__"), (nn.Module, "_call_impl"), (nn.Linear, "__call__")]
    return [*((kind, "forward") for kind in kinds), *functions, *calls]


@scenario
def patched_classes_and_functions(module, x):
    seen = []
    for owner, name in patches(module):
        with doubled(owner, name):
            seen.append(with_and_without_gradients(module, x))
    return seen


@scenario
def a_patched_forward_with_more_arguments(module, x):
    with mock.patch.object(stock_class(module), "forward", lambda self, x, y, *, z: x * y + z):
        return module(x, 2, z=3)


@scenario
def a_patch_in_the_process_that_unpickles(module, x):
    stored = pickle.dumps(module)
    with doubled(stock_class(module), "forward"), torch.no_grad():
        module = pickle.loads(stored)
        patched = module(x)
    return patched, module(x)


@scenario
def a_changed_activation(module, x):
    for each in module.modules():
        if callable(vars(each).get("act")):
            each.act = torch.sin
    return with_and_without_gradients(module, x)


@scenario
def the_argument_by_its_name(module, x):
    with pytest.raises(TypeError):
        module(wrong=x)
    return module(**{stock_class(module).forward.__code__.co_varnames[1]: x})


def hooked(module, x, register):
    seen = []
    with register(lambda _, *arguments: seen.append(copy.copy(arguments))):
        return with_and_without_gradients(module, x), seen


HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@scenario
def hooks_on_each_module(module, x):
    return [
        hooked(module, x, getattr(each, f"register_{hook}")) for each in module.modules() for hook in HOOKS
    ]


@scenario
def global_hooks(module, x):
    return [hooked(module, x, getattr(nn.modules.module, f"register_module_{hook}")) for hook in HOOKS]


@scenario
def a_hook_on_the_last_operator(module, x):
    return hooked(module, x[0], first(module).register_backward_hook)


@scenario
def hooks_on_parameters(module, x):
    first(module).weight.register_hook(lambda grad: 3 * grad)
    return gradients(module, x.requires_grad_(), module(x))


@scenario
def a_parametrisation_that_has_state(module, x):
    torch.manual_seed(0)
    parametrizations.spectral_norm(first(module), n_power_iterations=1)
    first(module).parametrizations.weight.original.data.normal_()
    return with_and_without_gradients(module, x)


@scenario
def pruning(module, x):
    prune.l1_unstructured(first(module), "weight", 0.5)
    return with_and_without_gradients(module, x)


class Shifted(torch.Tensor):
    """Changes what a product means, as the weights of quantisation libraries do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if function in (F.linear, torch.addmm):
                return result + 1
            return result.as_subclass(cls) if function in (torch.Tensor.detach, torch.Tensor.view) else result


@scenario
@torch.no_grad()
def subclasses_of_the_input_the_weight_and_the_bias(module, x):
    seen, layer = [module(x.as_subclass(Shifted))], first(module)
    for name in ("weight", "bias"):
        with mock.patch.dict(
            layer._parameters, {name: nn.Parameter(getattr(layer, name).as_subclass(Shifted))}
        ):
            seen.append(module(x))
    return seen


@scenario
@torch.no_grad()
def other_layouts_and_types(module, x):
    seen = [module(x.reshape(*[1] * 8, *x.shape))]
    if isinstance(first(module), nn.Linear):
        nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
        seen += [module(nested).unbind(), first(module)(torch.nested.nested_tensor([*x])).unbind()]
        seen.append(first(module)(x[0].to_sparse()))
    with pytest.warns(UserWarning, match="Complex"):
        seen.append(first(module).to(torch.cfloat)(x.cfloat()))
    return seen


@scenario
def mistakes(module, x):
    for wrong in (x.double(), x[..., :7], x.long()):
        with pytest.raises(RuntimeError) as raised:
            module(wrong)
    return raised.type is RuntimeError


class Negating(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return -result if function in (F.linear, torch.addmm, F.silu) else result


@scenario
def a_function_mode(module, x):
    with Negating():
        return with_and_without_gradients(module, x)


@scenario
def counting_flops(module, x):
    counts = []
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), FlopCounterMode(display=False) as counter:
            y = module(x)
            if y.requires_grad:
                y.sum().backward()
        counts.append(counter.get_total_flops())
    assert all(counts)
    return counts


@contextlib.contextmanager
def saved_bytes():
    """Gives a dictionary of the size of each storage that autograd keeps."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


@scenario
def overwriting_the_input_and_the_result_of_a_frozen_module(module, x):
    hidden = x.requires_grad_().clone()
    hidden += module.requires_grad_(False)(hidden).mul_(2)
    return torch.autograd.grad(hidden.square().sum(), x)


@scenario
def overwriting_a_weight_that_no_gradient_needs(module, x):
    y = module(x)
    with torch.no_grad():
        first(module).weight.zero_()
    return torch.autograd.grad(y.square().sum(), [*module.parameters()])


@scenario
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def vectorised_derivatives(module, x):
    y, basis = module(x.requires_grad_()), torch.eye(x.numel(), device=x.device).view(-1, *x.shape)
    inputs = [x, *module.parameters()]
    return (
        jacobian(module, x, vectorize=True),
        jacobian(module, x[0, 0], vectorize=True, strategy="forward-mode"),
        hessian(lambda x: module(x).square().sum(), x[0], vectorize=True),
        torch.autograd.grad(y, inputs, basis, retain_graph=True, is_grads_batched=True),
        torch.vmap(lambda v: torch.autograd.grad(y, inputs, v, retain_graph=True))(basis),
    )


@scenario
def function_transforms(module, x):
    def loss(parameters, x):
        return torch.func.functional_call(module, parameters, x).square().sum()

    return (
        torch.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x),
        torch.func.jacrev(module)(x[0]),
        torch.func.jacfwd(module)(x[0]),
        torch.func.functionalize(module)(x),
    )


@scenario
def forward_mode(module, x):
    y = module(x.requires_grad_())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().cos())
        return [
            forward_ad.unpack_dual(each).tangent
            for each in (module(dual), *torch.autograd.grad(y, x, dual, create_graph=True))
        ]


@scenario
def checkpointing(module, x):
    seen = []
    for is_reentrant in (False, True):
        checkpoint(module, x.requires_grad_(), use_reentrant=is_reentrant).square().sum().backward()
        seen.append([each.grad.clone() for each in (x, *module.parameters())])
    return seen


@scenario
def an_empty_batch(module, x):
    return with_and_without_gradients(module, x[:0])


@scenario
def tracing_both_passes(module, x):
    return make_fx(lambda x: gradients(module, x, module(x)))(x.requires_grad_())(x)


@scenario
def loading_through_the_meta_device(module, x):
    state = copy.deepcopy(module.state_dict())
    shape = module.to("meta")(x.to("meta")).shape
    module.to_empty(device=x.device).load_state_dict(state)
    return shape, module(x)


@scenario
def symbolic_tracing(module, x):
    traced = torch.fx.symbolic_trace(module)
    return traced(x), torch.tensor([*str(traced.graph).encode()])


@scenario
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def jit_tracing(module, x):
    traced, file = torch.jit.trace(module, x), io.BytesIO()
    assert "warploom::" not in str(traced.inlined_graph)
    torch.jit.save(traced, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))(2 * x)


@scenario
def compiling_with_a_patch_and_without(module, x):
    seen = []
    for patch in (
        contextlib.nullcontext(),
        mock.patch.object(stock_class(first(module)), "forward", negated),
    ):
        torch.compiler.reset()
        with patch, torch.no_grad():
            seen.append(torch.compile(lambda x: module(x), fullgraph=True, backend="eager")(x))
    return seen


def negated(layer, x):
    return -x @ (layer.weight if isinstance(layer, Conv1D) else layer.weight.t())


@scenario
@torch.no_grad()
def offloading(module, x):
    cpu_offload(module, x.device)
    offloaded = module(x)
    remove_hook_from_module(module, recurse=True)
    return offloaded, module(x)


@pytest.fixture(params=MODULES)
def pair(request, device):
    """A stock module, an accelerated copy, and an input."""
    torch.manual_seed(0)
    stock = MODULES[request.param]().to(device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.4)
    module = copy.deepcopy(stock)
    report = accelerate(module)
    assert report.replaced and bool(report.fused) == (request.param != "linear") and not report.skipped
    return stock, module, torch.randn(2, 3, 8, device=device)


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_accelerated_module_behaves_as_the_stock_one(name, pair):
    stock, module, x = pair
    want, got = (SCENARIOS[name](each, x.clone()) for each in (stock, module))
    assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", [(1, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 1), (0, 1, 1)])
def test_no_more_is_kept_for_the_backward_pass_than_the_stock_module_keeps(pair, case):
    (*both, x), (is_trained, needs_x, is_narrowed), kept = pair, map(bool, case), []
    for module in both:
        module.requires_grad_(is_trained)
        with saved_bytes() as sizes, torch.autocast(x.device.type, torch.bfloat16, is_narrowed):
            y = module(module(x.requires_grad_(needs_x)))
        kept.append((sum(sizes.values()), y.dtype))
    assert kept[1][0] <= kept[0][0] and kept[1][1] == kept[0][1]


@torch.no_grad()
def test_a_patch_that_is_older_than_accelerate_is_honoured(pair):
    stock, _, x = pair
    for owner, name in patches(stock):
        module = copy.deepcopy(stock)
        with doubled(owner, name):
            accelerate(module)
            assert_close(module(x), stock(x))
        assert_close(module(x), stock(x))


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_forward_that_is_patched_on_the_class_is_called(is_patched_first):
    layer, forward = nn.Linear(1, 1, bias=False), nn.Linear.forward
    nn.init.ones_(layer.weight)
    if not is_patched_first:
        accelerate(layer)
    with mock.patch.object(nn.Linear, "forward", lambda self, x: forward(self, x) + 10 * x):
        if is_patched_first:
            assert "Linear.forward" in accelerate(layer).skipped[""]
        assert layer(torch.ones(1)) == 11


def test_torchscript_s_compiler_is_refused_by_name(pair):
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.script cannot compile .* accelerated"):
        torch.jit.script(pair[1])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, lambda: torch.device("cpu")])
def test_the_profiler_sees_warploom_s_products_and_no_others(pair, mode):
    _, module, x = pair
    with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    names = {event.name for event in profile.events()}
    assert "warploom::matmul" in names and not names & {"aten::mm", "aten::addmm"}


def test_autocast_keeps_one_narrowed_weight_for_all_its_uses(device):
    layer, x = nn.Linear(256, 256, device=device), torch.ones(1, 256, device=device)
    accelerate(layer)
    with saved_bytes() as sizes, torch.autocast(x.device.type, torch.bfloat16):
        for _ in range(100):
            x = layer(x)
    assert sum(sizes.values()) == 182_272


def test_autocast_s_narrowed_weight_is_never_stale(device):
    layer, x = nn.Linear(4, 1, bias=False, device=device), torch.ones(4, device=device)
    accelerate(layer)
    for value in (1, 2):
        # A write through `data` leaves no trace, so only the end of a region may be relied on.
        layer.weight.data.fill_(value)
        with torch.autocast(x.device.type, torch.bfloat16):
            with torch.inference_mode():
                assert layer(x) == 4 * value
            with torch.no_grad():
                assert layer(x) == 4 * value
            y = layer(x)
            assert y == 4 * value and (torch.autograd.grad(y, layer.weight)[0] == 1).all()
    with torch.autocast(x.device.type, torch.bfloat16):
        layer(x)
        nn.init.constant_(layer.weight, 3)
        assert layer(x) == 12


def test_checkpointing_works_under_autocast(pair):
    stock, module, x = pair

    def run(module):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = checkpoint(module, checkpoint(module, x, use_reentrant=False), use_reentrant=False)
        return torch.autograd.grad(y.sum(), [*module.parameters()])

    assert_close(run(module), run(stock), rtol=0.1, atol=0.2)
