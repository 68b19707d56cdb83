"""Times a product under Warploom and under PyTorch, where neither is known to be the faster."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from warploom import _native
from warploom._pytorch import FRAMEWORK
from warploom.torch._compile import inductor
from warploom.torch._compile.graph import value
from warploom.torch._compile.inductor import hint

#: The two times of each product that has been raced, in milliseconds.
_TIMES: dict[str, tuple[float, float]] = {}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(node: Node) -> "_Layout":
        fake = value(node)
        return _Layout(tuple(map(hint, fake.shape)), tuple(map(hint, fake.stride())), fake.dtype, fake.device)

    def random(self) -> Tensor:
        """A tensor of this layout. The user's random numbers stay as they were."""
        span = 1 + sum(
            max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        generator = torch.Generator(self.device).manual_seed(0)
        values = torch.randn(span, dtype=torch.float16, device=self.device, generator=generator)
        return values.to(self.dtype).as_strided(self.shape, self.strides)


def objection(node: Node, request: Mapping[str, Any]) -> str | None:
    """Why PyTorch should keep the product at `node`, which `request` asks of Warploom; or `None` if it should not."""
    if torch.are_deterministic_algorithms_enabled():
        return "only a timing could choose, and deterministic algorithms are on"
    key = repr((node.target, _with(node, request, _Layout.of)))
    try:
        ours, theirs = _TIMES[key] = _TIMES.get(key) or _time(node, request)
    except (RuntimeError, MemoryError) as error:
        return "it could not be timed: " + str(error).partition("\n")[0]
    return (
        None if ours <= theirs else f"it took {1000 * theirs:.1f} µs there, and {1000 * ours:.1f} in Warploom"
    )


def _with(node: Node, request: Mapping[str, Any], convert: Callable[[Node], Any]) -> Any:
    """The arguments and the keywords of `node`, and `request`, with `convert` applied to each node in them."""
    given: Any = node.args, node.kwargs, dict(request)
    return map_arg(given, convert)


def _time(node: Node, request: Mapping[str, Any]) -> tuple[float, float]:
    with inductor.real_tensors():
        tensors = {x: _Layout.of(x).random() for x in node.all_input_nodes}
        if (offs := tensors.get(request.get("offs"))) is not None:  # type: ignore[arg-type]
            length = tensors[request["a"]].shape[0 if tensors[request["b"]].dim() == 3 else 1]
            # PyTorch's kernel wants some groups to end on whole vectors.
            offs.copy_(torch.arange(1, len(offs) + 1) * length // len(offs) // 16 * 16)
        arguments, keywords, ours = _with(node, request, tensors.__getitem__)
        target: Any = node.target
        # The first call compiles.
        _native.product(FRAMEWORK, ours)
        sides = (
            functools.partial(_native.product, FRAMEWORK, ours),
            functools.partial(target, *arguments, **keywords),
        )
        first, second = (inductor.milliseconds(lambda _, side=side: side(), ours["a"]) for side in sides)
    return first, second
