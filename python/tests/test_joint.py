"""Lists of weights, which are siblings, and lists of both factors, which are one sum."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import warploom
import warploom.torch


def all_equal(results, wanted):
    return len(results) == len(wanted) and all(map(torch.equal, results, wanted))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "warploom":
            self.seen.append(function.__name__.split(".")[0])
        return function(*arguments, **(keywords or {}))


def test_numpy_arrays_take_both():
    x, h = np.ones((3, 8), np.float32), np.ones((3, 2), np.float32)
    wide, narrow = np.ones((5, 8), np.float32), np.full((2, 8), 2, np.float32)
    q, k = warploom.linear(x, [wide, narrow], [np.arange(5), None], activation=[None, "relu"])
    assert (q[0].tolist(), k.tolist()) == ([8, 9, 10, 11, 12], [[16, 16]] * 3)
    assert (warploom.matmul([x, h], [wide.T, narrow[:, :5]], alpha=0.5, bias=np.ones(5)) == 7).all()


def test_each_sibling_has_its_own_bias_epilogue_and_results(whole, call):
    x, weights, bias, scale = whole(2, 3, 16), [whole(n, 16) for n in (24, 5, 8, 8)], whole(24), whole(5)

    def project(x, wq, wk, gate, up, bias, scale):
        return warploom.linear(
            x,
            [wq, wk, gate],
            [bias, None, None],
            up=[None, None, up],
            epilogue=[None, "acc * scale + half, row_sum(acc)", "relu(gate) * up"],
            operands=[None, {"scale": scale, "half": 0.5}, None],
            out_dtype=[None, None, torch.float16],
        )

    q, (k, sums), gated = call(project, x, *weights, bias, scale)
    plain = [x @ weight.T for weight in weights]
    wanted = [plain[0] + bias, plain[1] * scale + 0.5, plain[1].sum(-1), (plain[2].relu() * plain[3]).half()]
    assert all_equal([q, k, sums, gated], wanted)


def test_siblings_write_into_given_arrays_beside_new_ones(whole, call):
    x, weights, cache, y = whole(2, 16), [whole(8, 16) for _ in range(3)], whole(5, 8), whole(2, 8)
    wanted = cache.clone()
    wanted[3:] = x @ weights[1].T

    def project(x, weights, cache, y):
        epilogues = [None, "scatter(acc, (row + 3) * 8 + column)", None]
        return warploom.linear(x, weights, epilogue=epilogues, out=[None, cache, y])[0]

    q = call(project, x, weights, cache, y)
    assert all_equal([q, cache, y], [x @ weights[0].T, wanted, x @ weights[2].T])


def test_siblings_may_fill_one_matrix_but_not_meet(whole):
    x, w, out = whole(5, 16), whole(24, 16), whole(5, 24)
    warploom.linear(x, [w[:16], w[16:]], out=[out[:, :16], out[:, 16:]])
    assert torch.equal(out, x @ w.T)
    with pytest.raises(ValueError, match="output of product 0 overlaps out of product 1"):
        warploom.linear(x, [w[:16], w[16:]], out=[out[:, :16], out[:, 8:16]])
    with pytest.raises(ValueError, match="output of product 0 overlaps add of product 1"):
        warploom.linear(x, [w, w], add=[None, out], out=[out, None])


def test_quantised_siblings_and_an_adapter_on_a_quantised_weight(whole, call):
    x, h, b = whole(3, 128), whole(3, 8), whole(16, 8)
    weights = [warploom.quantize(whole(n, 128), "int4") for n in (16, 40)]
    alone = [warploom.linear(x, weight) for weight in weights]
    torch.testing.assert_close(list(call(lambda x: warploom.linear(x, weights), x)), alone)
    adapted = call(lambda x, h, b: warploom.linear([x, h], [weights[0], b]), x, h, b)
    torch.testing.assert_close(adapted, alone[0] + h @ b.T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_meets_the_epilogue_whole(whole, call, dtype):
    x, h, w, b, wu, bu = (
        whole(*shape).to(dtype) for shape in [(2, 3, 24), (2, 3, 8), *[(24, 16), (8, 16)] * 2]
    )

    def gated(x, h, w, b, wu, bu):
        return warploom.matmul([x, h], [w, b], up=[wu, bu], epilogue="f32(relu(gate) * up)")

    gate, up = (
        x.float() @ first.float() + h.float() @ second.float() for first, second in [(w, b), (wu, bu)]
    )
    assert torch.equal(call(gated, x, h, w, b, wu, bu), gate.relu() * up)


def gradients(function, arguments):
    leaves = [x.clone().requires_grad_() for x in arguments]
    results = function(*leaves)
    return [*results, *torch.autograd.grad(sum((x * x).sum() for x in results), leaves)]


@pytest.mark.parametrize("alpha", [1, 2])
def test_gradients_are_pytorchs(whole, call, alpha):
    def ours(x, wq, wk, bias, h, b):
        q, k = warploom.linear(x, [wq, wk], [bias, None], activation=["relu", None], alpha=alpha)
        return q, k, warploom.linear([x, h], [wq, b], bias, activation="relu", alpha=alpha)

    def stock(x, wq, wk, bias, h, b):
        q = alpha * F.linear(x, wq) + bias
        return q.relu(), alpha * F.linear(x, wk), (q + alpha * F.linear(h, b)).relu()

    arguments = [whole(2, 3, 8), whole(6, 8), whole(4, 8), whole(6), whole(2, 3, 2), whole(6, 2)]
    assert all_equal(gradients(lambda *leaves: call(ours, *leaves), arguments), gradients(stock, arguments))


def test_a_recorded_call_leaves_no_cycle_that_holds_its_tensors(whole):
    x, weight = whole(3, 8).requires_grad_(), whole(4, 8)
    alive = weakref.ref(weight)
    gc.disable()
    try:
        sum(y.sum() for y in warploom.linear(x, [weight, whole(2, 8)])).backward()
        del weight
        assert alive() is None
    finally:
        gc.enable()


def test_gradients_of_gradients(device):
    shapes = [(3, 4), (2, 4), (5, 4), (3, 2), (5, 2)]
    arguments = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes
    ]

    def both(x, wq, wk, h, b):
        return *warploom.linear(x, [wq, wk], activation="tanh"), warploom.linear([x, h], [wk, b])

    assert torch.autograd.gradcheck(both, arguments, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(both, arguments)


def test_training_takes_one_operator_for_the_siblings_and_one_for_their_inputs_gradient(whole):
    x, weights = whole(3, 8).requires_grad_(), [whole(n, 8) for n in (6, 2, 2)]
    with Operators() as operators:
        sum(y.sum() for y in warploom.linear(x, weights)).backward()
    assert operators.seen == ["products", "products"]
    with FlopCounterMode(display=False) as counter:
        warploom.linear(x, weights)
        warploom.linear([x, x], weights[1:])
    assert counter.get_total_flops() == 2 * 3 * 8 * 14


def test_autocast_narrows_every_factor(whole, device):
    x, w = whole(3, 8), whole(4, 8)
    with torch.autocast(device, torch.bfloat16):
        results = [*warploom.linear(x, [w, w]), warploom.linear([x, x], [w, -2 * w])]
    assert all_equal(results, [(sign * x @ w.T).bfloat16() for sign in (1, 1, -1)])


def test_mistakes_name_both_sides(whole):
    x, w = whole(3, 8), whole(4, 8)
    mistakes = {
        "weight 1 is f32 with K = 6, but weight 0 is f32 with K = 8": (x, [w, whole(4, 6)]),
        "weight 1 is f16 with K = 8, but weight 0 is f32": (x, [w, w.half()]),
        "bias has 1 items, but weight has 2": (x, [w, w], [None]),
        "x has 2 items, but weight has 1": ([x, x], [w]),
        r"has shape \[3, 2\], but the first has \[3, 4\]": ([x, x], [w, w[:2]]),
        "weight is an empty list": (x, []),
    }
    for words, arguments in mistakes.items():
        with pytest.raises(ValueError, match=words):
            warploom.linear(*arguments)
    with pytest.raises(TypeError, match="only the first weight may be"):
        warploom.linear([x, whole(3, 128)], [w, warploom.quantize(whole(4, 128), "int8")])


def test_a_result_beside_a_scattered_one_may_be_new(whole, call):
    x, w, cache = whole(2, 16), whole(8, 16), whole(5, 8)
    wanted = torch.cat([cache[:3], x @ w.T])

    def project(x, w, cache):
        return warploom.linear(
            x, w, epilogue="-acc, scatter(acc, (row + 3) * 8 + column)", out=(None, cache)
        )[0]

    assert all_equal([call(project, x, w, cache), cache], [-x @ w.T, wanted])


def test_an_operands_name_does_not_make_a_result_scattered(whole):
    x, w, out = whole(2, 16).requires_grad_(), whole(8, 16), whole(2, 8)
    warploom.linear([x, x], [w, w], epilogue="acc + scatter_bias", operands={"scatter_bias": 1.0}, out=out)
    assert torch.equal(out, 2 * x @ w.T + 1)


def test_groups_may_divide_k(whole, call):
    x, grad = whole(9, 8), whole(9, 3)
    offs = torch.tensor([2, 2, 7], dtype=torch.int32, device=x.device)
    wanted = torch.stack([x[start:end].T @ grad[start:end] for start, end in [(0, 2), (2, 2), (2, 7)]])
    assert torch.equal(call(warploom.grouped_mm, x.T, grad, offs), wanted)
    with pytest.raises(NotImplementedError, match="groups that divide K"):
        warploom.grouped_mm(x.T, grad.requires_grad_(), offs).sum().backward()
