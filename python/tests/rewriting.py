"""Runs the back end's graphs node by node. That proves the rewrites, at a small part of the time of Inductor's code."""

import contextlib
import functools
import json
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.fx_passes import post_grad
from torch._inductor.virtualized import V
from torch.fx import Node

from warploom.torch._compile import backend, inductor
from warploom.torch._compile.call import LAUNCH
from warploom.torch._compile.graph import is_view, value


class Rewritten:
    """Like `torch.compile(function, backend="warploom", ...)`, and keeps each graph that it has rewritten."""

    def __init__(self, function, fullgraph=True, dynamic=False, **keywords):
        torch.compiler.reset()
        self.graphs = []
        self.compiled = torch.compile(
            function, backend=self.compile, fullgraph=fullgraph, dynamic=dynamic, **keywords
        )

    def __call__(self, *arguments, **keywords):
        return self.compiled(*arguments, **keywords)

    def compile(self, module, inputs, **keywords):
        compile_fx = functools.partial(inductor.compile_fx, inner_compile=self.interpret)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(inductor, "compile_fx", compile_fx))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            return backend(module, inputs, **keywords)

    def interpret(self, module, inputs, is_inference=False, **_):
        post_grad.view_to_reshape(module)
        traced = saved_strides(module.graph)
        # In PyTorch 2.6, this pattern leaves a node that only Inductor can run.
        runnable = inductor.config.patch(optimize_scatter_upon_const_tensor=False)
        with V.set_fake_mode(detect_fake_mode(inputs)), torch.no_grad(), runnable:
            post_grad.post_grad_passes(module, is_inference)
        # Under Inductor, a saved tensor's new strides reach the backward pass as the numbers of the first call.
        for old, new in zip(traced, saved_strides(module.graph), strict=True):
            assert inductor.same(old, new) or all(isinstance(x, int) for x in new), (old, new)
        self.graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def launches(self, index=-1):
        """For each launch of a graph, the request of each of its products."""
        specs = [node.args[1] for node in self.graphs[index].nodes if node.target is LAUNCH]
        return [[each["request"] for each in json.loads(spec)] for spec in specs]

    def epilogues(self, index=-1):
        return [request.get("epilogue", "") for launch in self.launches(index) for request in launch]

    def others(self, index=-1):
        """The names of a graph's other operators, but for views."""
        nodes = [node for node in self.graphs[index].nodes if hasattr(node.target, "overloadpacket")]
        names = {node.target.overloadpacket.__name__ for node in nodes if not is_view(node)}
        return names - {"launch", "sym_size"}

    def stock_products(self):
        names = {name for index in range(len(self.graphs)) for name in self.others(index)}
        return names & {"mm", "addmm", "bmm", "baddbmm"}


def saved_strides(graph):
    """For each tensor that `graph` saves for the backward pass, the strides of its axes of several elements."""
    returned = inductor.returned_by(graph.find_nodes(op="output")[0])
    saved = [value(x) for x, is_users in returned if isinstance(x, Node) and not is_users]
    return [
        [stride for size, stride in zip(x.shape, x.stride(), strict=True) if not inductor.same(size, 1)]
        for x in saved
        if isinstance(x, torch.Tensor)
    ]


def with_gradients(function, *arguments):
    """The results of `function`, and then the gradients of a fixed mixture of them."""
    results = function(*arguments)
    results = [*results] if isinstance(results, (tuple, list)) else [results]
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = [x for x in results if x.requires_grad]
    # These weights are exact in every type.
    mixtures = [
        (torch.arange(x.numel(), device=x.device) % 5 - 1.5).view(x.shape).to(x.dtype) for x in outputs
    ]
    grads = torch.autograd.grad(outputs, leaves, mixtures, materialize_grads=True) if outputs else []
    return [x.detach() for x in (*results, *grads)]


def widened(x):
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def assert_as_accurate(got, stock, exact):
    """Each of `got` is like its `stock` tensor, and no further from the `exact` one than rounding explains."""
    for index, (ours, theirs, want) in enumerate(zip(got, stock, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        if not ours.is_floating_point():
            assert (ours != theirs).float().mean() < 0.02, index
            continue
        error, allowed = ((x.double() - want).norm() for x in (ours, theirs))
        floor = max(torch.finfo(ours.dtype).eps / 2, 2e-6 if ours.dtype == torch.float32 else 1e-12)
        # The stock error of a few numbers may be small by chance, and a sum's terms far larger than it is.
        floor *= max(1, 64 / max(ours.numel(), 4))
        assert error <= 2 * allowed + floor * want.norm(), (
            index,
            float(error),
            float(allowed),
            float(want.norm()),
        )


def check(function, *arguments, exact=None, **keywords):
    """Holds `function` under the back end to eager mode and to f64, with its gradients. Returns it as compiled."""
    compiled = Rewritten(function, **keywords)
    want = with_gradients(exact or function, *map(widened, arguments))
    assert_as_accurate(with_gradients(compiled, *arguments), with_gradients(function, *arguments), want)
    return compiled
