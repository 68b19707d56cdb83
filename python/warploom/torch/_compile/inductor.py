"""Every private interface of PyTorch that the back end uses. The tests run it on the oldest and newest versions."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

try:
    import sympy  # type: ignore[import-untyped]
    from torch._dispatch.python import enable_python_dispatcher
    from torch._functorch import config as functorch_config
    from torch._guards import detect_fake_mode
    from torch._inductor import config, ir, list_mode_options, lowering
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
except ImportError as missing:
    raise ImportError(
        f"Warploom's back end serves PyTorch 2.6 to 2.13, and {torch.__version__} lacks a part: {missing}"
    ) from None

aten, prims = torch.ops.aten, torch.ops.prims

#: The operators that Inductor lowers to a library's kernel, into which it fuses nothing.
_LIBRARY_CALLS = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm",
    "_weight_int8pack_mm", "convolution", "_convolution", "convolution_backward", "sort",
}  # fmt: skip
#: What is assumed of a size that depends on a tensor's values.
_UNKNOWN_SIZE = 1024


# Options


def mode_options(mode: str | None) -> dict[str, Any]:
    """Inductor's options for one of `torch.compile`'s modes. PyTorch 2.6 raises `KeyError` for an unknown one."""
    return list_mode_options(mode or "default")


def modes() -> list[str]:
    return [*list_mode_options()]


def current_options() -> dict[str, Any]:
    """Each of Inductor's options, with the value that it has outside the back end."""
    return config.get_config_copy()


# Compiling


class _Pass(CustomGraphPass):
    """Runs the user's own last passes, and then `rewrite`."""

    def __init__(self, theirs: Any, rewrite: Callable[[Graph], None], key: str | None) -> None:
        self.theirs = [*theirs] if isinstance(theirs, (list, tuple)) else [theirs] if theirs else []
        self.rewrite, self.key = rewrite, key

    def __call__(self, graph: Graph) -> None:
        for each in (*self.theirs, self.rewrite):
            each(graph)

    def uuid(self) -> str | None:
        keys = [
            self.key,
            *(each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.theirs),
        ]
        return None if None in keys else repr(keys)


def compile_with(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    joint: Callable[[Graph], None] | None,
    last: Callable[[Graph], None],
    key: str | None,
) -> Any:
    """Compiles `module` under `options`, which reach its backward pass too and change nothing global.

    `joint` sees the graph of both passes before it is divided, and `last` each graph just before it is lowered. `key`
    stands for them in the disk cache, which `None` avoids.
    """
    hooks = {"joint_custom_post_pass": joint, "post_grad_custom_post_pass": last}
    passes = {name: _Pass(options.get(name, getattr(config, name)), x, key) for name, x in hooks.items() if x}
    return compile_fx(module, [*inputs], config_patches={**options, **passes})


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


# Reading and writing graphs


def same(x: Any, y: Any) -> bool:
    """Whether two sizes, or sequences of them, are equal for every input. It adds no guard."""
    return statically_known_true(sym_eq(x, y))


def hint(size: Any) -> int:
    """The value that `size` had in the call that is being compiled. It adds no guard."""
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def evaluate(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The fake result of `function`, for the graph that is being rewritten."""
    # Inductor has not yet set its own mode while it rewrites the joint graph.
    mode = detect_fake_mode((arguments, keywords)) or V.fake_mode
    with mode, enable_python_dispatcher():
        return function(*arguments, **keywords)


def schema(node: Node) -> Any:
    """The schema of the operator that `node` calls, or `None` if it calls none."""
    return getattr(node.target, "_schema", None)


def is_erased(node: Node) -> bool:
    return node._erased


def is_generated(node: Node) -> bool:
    """Whether Inductor writes the code of `node` itself, and so can fuse it with its neighbours."""
    namespace, _, name = schema(node).name.partition("::") if schema(node) else ("", "", "")
    return (
        namespace in ("aten", "prims")
        and name not in _LIBRARY_CALLS
        and not schema(node).is_mutable
        and not (
            namespace == "aten" and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        )
        and node.target in lowering.lowerings
        and node.target not in lowering.fallbacks
    )


def traced_tensor(node: Any) -> Tensor | None:
    """The fake value of a node of Dynamo's graph, if it stands for an ordinary tensor and no subclass or transform."""
    fake = node.meta.get("example_value") if isinstance(node, Node) else None
    return fake if type(fake) is FakeTensor else None


def operators_of(composite: Any, **arguments: Any) -> list[str]:
    """The names of the operators that the operator `composite` calls for `arguments`, among which are fake tensors."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(function.name())
            return function(*args, **kwargs or {})

    mode = next(x.fake_mode for x in arguments.values() if isinstance(x, FakeTensor))
    with mode, Recorder():
        composite.decompose(**arguments)
    return names


def share_memory(x: Tensor, y: Tensor) -> bool:
    return torch._C._is_alias_of(x, y)  # type: ignore[attr-defined]


def returned_by(output: Node) -> Iterator[tuple[Any, bool]]:
    """Each value that a graph's `output` returns, and whether the user gets it and not only the backward pass."""
    returned: Any = output.args[0]
    visible = {*output.meta.get("user_visible_output_idxs", range(len(returned)))}
    return ((x, at in visible) for at, x in enumerate(returned))


def traced_strides(output: Node) -> Iterator[tuple[Any, Any]]:
    """Each value that a graph's `output` returns, with the strides that it had before Inductor's own passes."""
    returned: Any = output.args[0]
    return zip(returned, output.meta.get("original_output_strides", ()), strict=False)


def trades_time_for_memory(joint: Graph) -> bool:
    """Whether the user has asked that the backward pass of `joint` compute some of the forward pass again."""
    is_checkpointed = any("recompute" in node.meta for node in joint.nodes)
    return is_checkpointed or functorch_config.activation_memory_budget < 1


def forbid_recomputing(node: Node) -> None:
    """If the backward pass needs `node`, which is of the graph of both passes, then it or something later is saved."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Lets a pass, which runs among fake tensors, compute."""
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad():
        yield


def milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The device's time for a call, as Inductor's own tuning measures it."""
    return benchmarker.benchmark(function, arguments, {}, warmup=5, rep=20)


# Lowering


class _DirectCall(ir.ExternKernelOut):
    """One line of the generated Python, which calls `function` with `arguments` and skips the dispatcher.

    Inductor allocates a buffer of `layout`, as for its own `mm`, and `None` among `arguments` stands for that.
    The call also writes the buffers in `written`.
    """

    def __init__(
        self, layout: Any, function: tuple[str, str], arguments: list[Any], written: list[Any]
    ) -> None:
        self.module, self.function = function
        self.name_of_function = "warploom_" + hashlib.sha256(self.function.encode()).hexdigest()[:12]
        self.place = next((at for at, x in enumerate(arguments) if x is None), None)
        super().__init__(
            layout, [x for x in arguments if x is not None], python_kernel_name=self.name_of_function
        )
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=layout.device), x, self) for x in written
        ]

    def should_allocate(self) -> bool:
        return self.place is not None

    def codegen(self, wrapper: Any) -> None:
        outermost = wrapper
        while hasattr(outermost, "parent_wrapper"):
            outermost = outermost.parent_wrapper
        outermost.add_import_once(f"import {self.module}")
        outermost.add_import_once(f"{self.name_of_function} = {self.module}.{self.function}")
        inputs: Any = self.inputs
        names = [x.codegen_reference() for x in inputs]
        if self.place is not None:
            names.insert(self.place, self.get_name())
        wrapper.writeline(f"{self.name_of_function}({', '.join(names)})")


def _realized(box: Any) -> Any:
    """The buffer, or the view of one, that holds `box`."""
    x: Any = ir.ExternKernel.realize_input(box)
    if isinstance(x, ir.StorageBox) and isinstance(x.data.get_output_spec(), ir.FlexibleLayout):
        buffer: Any = x.data
        sizes = buffer.get_size()
        # Inductor has yet to choose this layout. Rows that it pads need no repack.
        if len(sizes) > 1 and sizes[-1].is_number and sizes[-1] * buffer.get_dtype().itemsize % 16:
            buffer.freeze_layout_with_stride_order([*reversed(range(len(sizes)))], allow_padding=True)
    return x


class Place(NamedTuple):
    """Where a call stores one of its results."""

    #: The position among the tensors that the operator returns.
    output: int
    #: The position of the input that it overwrites, or `None` if that tensor is new.
    target: int | None
    #: The axis, the start and the end of the slice that it fills, or `None` for all of that tensor.
    piece: Sequence[int] | None


def lower_as_direct_call(
    operator: Any, function: Callable[[str], tuple[str, str]], places: Callable[[str], Sequence[Place]]
) -> None:
    """Makes Inductor print `operator(inputs, spec)` as a call that takes the inputs and then the new results.

    `function(spec)` gives a module's name, and the expression in that module that makes the callee once.
    `places(spec)` gives the place of each result.
    """

    def lower(inputs: list[Any], spec: str) -> list[Any]:
        fakes: list[Tensor] = V.graph.current_node.meta["val"]
        device, outputs = fakes[0].device, dict[int, Any]()
        own = next((x for x in places(spec) if x.target is None and x.piece is None), None)
        arguments, written, layout = [*map(_realized, inputs)], [], ir.NoneLayout(device=device)
        for place in places(spec):
            fake = fakes[place.output]
            sizes, strides = ([*map(sympy.sympify, each)] for each in (fake.shape, fake.stride()))
            if place.target is not None:
                outputs[place.output] = inputs[place.target]
                written.append(arguments[place.target])
            elif place == own:
                layout = ir.FixedLayout(device, fake.dtype, sizes, strides)  # type: ignore[assignment]
                arguments.append(None)
            else:
                if place.output not in outputs:
                    outputs[place.output] = lowering.empty_strided(
                        sizes, strides, dtype=fake.dtype, device=device
                    )
                    written.append(ir.ExternKernel.realize_input(outputs[place.output]))
                box = (
                    lowering.slice_(outputs[place.output], *place.piece)
                    if place.piece
                    else outputs[place.output]
                )
                arguments.append(ir.ExternKernel.realize_input(box))
        call = _DirectCall(layout, function(spec), arguments, written)
        return [outputs[at] if at in outputs else ir.TensorBox.create(call) for at in range(len(fakes))]

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(operator)
