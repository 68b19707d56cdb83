"""Every route that a request can take gives what the direct call does: autograd, a mode, a compiler, meta tensors."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import warploom
import warploom.torch

EPILOGUES = [
    "acc * mask",
    "acc, row_sum(acc), f16(column_max(acc)), total_sum(acc)",
    "gate * up, f16(gate)",
    "scatter(acc, row + column * 100, column == 0 and batch == 0)",
]


def random_call(seed, whole):
    """A function of Warploom's and its keywords, of which some do not fit together."""
    choose = random.Random(seed).choice
    m, k, n = choose([1, 3]), choose([1, 5]), choose([2, 4, 4, 7])
    a, b = whole(*choose([(), (m,), (m,), (2, m), (3, 1, m)]), k), whole(*choose([(), (n,), (n,), (2, n)]), k)
    function, keywords = warploom.linear, {"x": a, "weight": b}
    if choose([False, False, True]):
        offs = torch.tensor([1, 2], dtype=torch.int32, device=a.device)
        function, keywords = warploom.grouped_mm, {"a": whole(4, k), "b": whole(2, k, n), "offs": offs}
    elif b.ndim > 1 and choose([False, False, True]):
        keywords["weight"] = warploom.quantize(b)
    if choose([False, False, True]):
        keywords["rows"] = torch.tensor(choose([0, [2, 0, 0, 1]]), device=a.device)
    if choose([False, True]):
        keywords["epilogue"] = choose(EPILOGUES)
        keywords["operands"] = {"mask": whole(1) > 0} if "mask" in keywords["epilogue"] else None
    else:
        keywords |= {"activation": choose([None, "relu", "swiglu"]), "out_dtype": choose([None, "f64"])}
    if "gate" in keywords.get("epilogue", "") and choose([False, True]):
        keywords["up"] = keywords.get("weight", keywords.get("b"))
    return function, keywords


def on_meta(given):
    if isinstance(given, dict):
        return {name: on_meta(each) for name, each in given.items()}
    return given.to("meta") if isinstance(given, torch.Tensor | warploom.QuantizedWeight) else given


def kinds(results):
    return [(result.shape, result.dtype) for result in tree_leaves(results)]


@pytest.mark.parametrize("seeds", [range(start, 120, 4) for start in range(4)])
def test_every_route_gives_the_direct_call_s_results_or_its_refusal(seeds, whole):
    served = 0
    for seed in seeds:
        function, keywords = random_call(seed, whole)
        try:
            want = function(**keywords)
        except (ValueError, NotImplementedError) as refusal:
            with pytest.raises(type(refusal)) as raised:
                function(**on_meta(keywords))
            assert str(raised.value) == str(refusal)
            continue
        served += 1
        assert kinds(function(**on_meta(keywords))) == kinds(want), seed
        direct, dispatched = (
            tree_map_only(torch.Tensor, lambda x: torch.full_like(x, 7), want) for _ in "ab"
        )
        function(**keywords, out=direct)
        with FlopCounterMode(display=False) as counter:
            assert_close(function(**keywords), want, rtol=0, atol=0)
            assert_close(function(**keywords, out=dispatched), direct, rtol=0, atol=0)
        assert counter.get_total_flops() > 0
    assert served > len(seeds) / 2


def test_a_traced_result_has_the_symbols_of_its_operands(whole):
    def product(a, b, rows):
        return warploom.matmul(a, b, rows=rows, epilogue="gate * up, row_sum(gate)")

    a, b, rows = whole(2, 1, 3, 5), whole(7, 5, 8), torch.arange(9).to(whole(1).device)
    graph = make_fx(product, tracing_mode="symbolic")(a, b, rows).graph
    a, b, rows = (node.meta["val"].shape for node in graph.nodes if node.op == "placeholder")
    first, second = (node.meta["val"].shape for node in [*graph.nodes][-1].args[0])
    assert str([*first]) == str([a[0], b[0], rows[0], b[2] // 2]) and str([*second]) == str([*first[:3]])
    assert all(size.node.expr.free_symbols for size in first)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_rows_in_no_group_stay_in_out_and_are_zeros_in_a_new_result(is_recorded, whole, call):
    a, experts = whole(4, 8) ** 0, torch.nn.Parameter(whole(2, 8, 2) ** 0, is_recorded)
    offs, sevens = torch.tensor([1, 2], dtype=torch.int32, device=a.device), 7 * whole(4, 2) ** 0
    call(lambda out: warploom.grouped_mm(a, experts, offs, out=out), sevens)
    assert sevens[:, 0].tolist() == [8, 8, 7, 7]
    for _ in range(3):
        # The allocator gives this memory to the result.
        torch.full_like(sevens, torch.nan)
        assert call(warploom.grouped_mm, a, experts, offs)[:, 0].tolist() == [8, 8, 0, 0]


@pytest.mark.parametrize("kind", [int, np.int64])
def test_integer_factors_keep_all_their_bits(kind):
    large = 2**53 + 1
    for one, keywords in itertools.product([np.ones((1, 1), np.int64), torch.ones(1, 1).long()], range(2)):
        factors = [{"alpha": kind(large)}, {"alpha": 0, "add": one, "beta": kind(large)}][keywords]
        assert warploom.matmul(one, one, **factors).item() == large
        with FlopCounterMode(display=False):
            assert warploom.matmul(one, one, **factors).item() == large
    with pytest.raises(ValueError, match="alpha"):
        warploom.matmul(one, one, alpha=2**64 + 1)
    assert warploom.matmul(one.double(), one.double(), alpha=2**64 + 1) == 2.0**64


def test_a_keyword_of_another_function_is_refused():
    a = np.ones((2, 2))
    for function, name in [
        (warploom.matmul, "constant_weight"),
        (warploom.linear, "offs"),
        (warploom.linear, "b"),
    ]:
        with pytest.raises(TypeError, match=f"got an unexpected keyword argument '{name}'"):
            function(a, a, **{name: None})


def test_a_tensor_too_large_for_the_host_is_a_memory_error_and_pytorch_s_too():
    tall = torch.ones(1, 1).expand(900_000_000, 1)
    with pytest.raises(MemoryError) as raised:
        warploom.matmul(tall, tall.T)
    assert isinstance(raised.value, RuntimeError)
