"""Seeded random graphs of products and element-wise operations, under the back end's rewrites."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from rewriting import check

#: A longer search sets another range, as in `WARPLOOM_SEEDS=100:400`.
SEEDS = range(*map(int, os.environ.get("WARPLOOM_SEEDS", "0:24").split(":")))
WIDTHS = (16, 48, 64, 64, 128)


def turned(x):
    first, second = x.unflatten(-1, (-1, 8)).chunk(2, -1)
    return torch.cat([-second, first], -1).flatten(-2)


def normalised(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def side_by_side(x, w, v):
    return torch.cat([F.linear(x, w).tanh(), F.linear(x, v)], -1) * 0.9


def gated(x):
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) * up.tanh()).repeat(1, 1, 2)


# Each has a bounded slope and no jump in it, so that one rounding cannot change a result by much.
UNARY = [
    F.gelu,
    F.silu,
    torch.tanh,
    torch.sigmoid,
    torch.neg,
    turned,
    normalised,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x * 0.7,
    lambda x: 1.5 - x,
    lambda x: (x * x + 1).sqrt(),
    lambda x: torch.where(x > 0, x, x.clamp(max=0).exp() - 1),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x + x.sum((0, 1)) / 32,
    lambda x: x.softmax(-1),
    lambda x: x.flip(1),
    gated,
    lambda x: x.unflatten(-1, (-1, 16)).transpose(1, 2).contiguous().view(x.shape),
    lambda x: (x.transpose(0, 1) * 2).transpose(0, 1),
    lambda x: x.to(torch.promote_types(x.dtype, torch.float32)).erf().to(x.dtype),
]
BINARY = [
    torch.add,
    torch.add,
    torch.sub,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (1 + y * y),
    lambda x, y: F.silu(x) * y,
]


def random_graph(seed, device):
    """A function of tensors, and its arguments. Every value in it is [batch, length, width]."""
    choose, dtype = random.Random(seed), [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    torch.manual_seed(seed)
    leading, trains = choose.choice([(1, 1), (3, 1), (1, 7), (3, 5), (2, 260)]), choose.random() < 0.5
    arguments, widths, steps = [], [32], []

    def argument(*shape, scale=1.0):
        arguments.append((torch.randn(shape, device=device) * scale).to(dtype).requires_grad_(trains))
        return len(arguments) - 1

    def product(x, width):
        weight, bias, scale = (
            argument(width, widths[x], scale=widths[x] ** -0.5),
            argument(width),
            choose.random() + 0.5,
        )
        y = choose.randrange(len(widths))
        wider = argument(width, widths[x] + widths[y], scale=(widths[x] + widths[y]) ** -0.5)
        return choose.choice(
            [
                lambda values, given: F.linear(torch.cat([values[x] * scale, values[y]], -1), given[wider]),
                lambda values, given: F.linear(values[x], given[weight]),
                lambda values, given: side_by_side(values[x], *given[weight].chunk(2)),
                lambda values, given: F.linear(values[x], given[weight], given[bias]),
                lambda values, given: (values[x] * scale) @ given[weight].T.contiguous(),
            ]
        )

    def elementwise(x):
        unary, binary = choose.choice(UNARY), choose.choice(BINARY)
        y = choose.choice([at for at, width in enumerate(widths) if width == widths[x]])
        operand = argument(*(choose.choice([1, size]) for size in (*leading, widths[x])))
        return choose.choice(
            [
                lambda values, given: unary(values[x]),
                lambda values, given: binary(values[x], values[y]),
                lambda values, given: binary(values[y], values[x]),
                lambda values, given: binary(values[x], given[operand]),
            ]
        )

    argument(*leading, widths[0])
    for index in range(14):
        x = choose.randrange(max(0, len(widths) - 3), len(widths))
        width = choose.choice([widths[-1], *WIDTHS]) if index == 0 or choose.random() < 0.35 else None
        steps.append(product(x, width) if width else elementwise(x))
        widths.append(width or widths[x])
    returned = [1, *choose.sample(range(2, len(widths) - 1), 2), len(widths) - 1][choose.random() < 0.8 :]

    def function(*given):
        values = [given[0]]
        for step in steps:
            values.append(step(values, given))
        return [values[at] for at in returned]

    return function, arguments


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_as_accurate_as_in_eager_mode(seed, device):
    function, arguments = random_graph(seed, device)
    left = check(function, *arguments, dynamic=seed % 8 == 7).stock_products()
    # On a GPU, small f32 products are raced, and PyTorch's may win.
    assert not left or (device != "cpu" and arguments[0].dtype == torch.float32)
