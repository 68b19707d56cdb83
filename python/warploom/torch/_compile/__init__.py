"""The back end of `torch.compile(model, backend="warploom")`, which PyTorch finds through an entry point.

Inductor compiles the graph, after one pass of ours has taken its products and the work round them that pays.
"""

import functools
import hashlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from warploom import __version__
from warploom.torch._compile import inductor
from warploom.torch._compile.attention import share_heads
from warploom.torch._compile.caches import mark_cache_writes
from warploom.torch._compile.columns import multiply_column_sums
from warploom.torch._compile.concatenations import sink_concatenations, split_concatenations
from warploom.torch._compile.explain import explanation
from warploom.torch._compile.fuse import fuse_epilogues
from warploom.torch._compile.halves import split_halves
from warploom.torch._compile.launches import emit_launches
from warploom.torch._compile.losses import fuse_losses
from warploom.torch._compile.options import Settings, read_options
from warploom.torch._compile.outputs import restore_layouts
from warploom.torch._compile.permutations import gather_gradients, unroll_gathered_sums
from warploom.torch._compile.product import products
from warploom.torch._compile.scales import fold_norms, move_constants
from warploom.torch._compile.siblings import gather_siblings
from warploom.torch._compile.statistics import defer_row_sums
from warploom.torch._compile.sums import join_sums, save_sums
from warploom.torch._compile.take import take_products

#: In order. They work on bare products, and leave ordinary operators for `fuse_epilogues` to take.
_REWRITES = (
    split_halves,
    sink_concatenations,
    split_concatenations,
    move_constants,
    fold_norms,
    join_sums,
    mark_cache_writes,
)


class _Backend:
    """Dynamo calls this with each graph that it captures."""

    __name__ = "warploom"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        settings, theirs = read_options(mode, options)
        for line in (*fuse_losses(module), *share_heads(module)) if settings.fuse else ():
            if settings.explain:
                print(f"warploom: {line}", file=sys.stderr)
        # A graph from the cache would explain nothing.
        key = None if settings.explain else f"{_fingerprint()} {settings}"
        last = functools.partial(rewrite, settings=settings)
        return inductor.compile_with(
            module, inputs, theirs, _rewrite_joint if settings.fuse else None, last, key
        )

    def reset(self) -> None:
        """Frees the CUDA graphs of `mode="reduce-overhead"`. `torch.compiler.reset` calls it."""
        inductor.reset_cuda_graphs()


backend = _Backend()


def _rewrite_joint(graph: Graph) -> None:
    """Changes the graph of both passes, before PyTorch chooses what the forward one saves."""
    gather_gradients(graph)
    save_sums(graph)


def rewrite(graph: Graph, settings: Settings) -> None:
    """Gives the products of `graph`, a forward or a backward pass in ATen operators, to Warploom."""
    restore_layouts(graph)
    if settings.fuse:
        unroll_gathered_sums(graph)
    left = take_products(graph, settings.race)
    if settings.fuse and products(graph):
        for each in _REWRITES:
            each(graph)
    fuse_epilogues(graph, products(graph), only_their_own=not settings.fuse)
    if settings.fuse:
        fuse_epilogues(graph, multiply_column_sums(graph))
    defer_row_sums(graph)
    launches = gather_siblings(graph) if settings.fuse else [[node] for node in products(graph)]
    if settings.explain:
        print(explanation(launches, left), file=sys.stderr)
    emit_launches(graph, launches)


@functools.cache
def _fingerprint() -> str:
    """Changes whenever the same graph might be rewritten in another way."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
