"""Gradients of products with quantised weights, groups and gathered rows."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import warploom


def expect_gradients(got, want, inputs):
    assert_close(got, want, atol=1e-3, rtol=1e-4)
    direction = torch.randn_like(want)
    assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (got, want)), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_gradients_pass_through_a_quantised_weight(batch, activation, whole, call):
    weight = warploom.quantize(whole(6, 64) / 8)
    x, bias, add = inputs = [
        each.requires_grad_() for each in (whole(*batch, 64), whole(6), whole(*batch, 6))
    ]
    got = call(
        lambda x: warploom.linear(x, weight, bias, add=add, alpha=0.5, beta=2, activation=activation), x
    )
    want = 0.5 * x @ weight.dequantize().T + bias + 2 * add
    expect_gradients(got, F.gelu(want) if activation else want, inputs)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("bias_shape", [(8,), (4, 1, 8), (4, 9, 1)])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_each_group_gets_the_gradient_of_its_own_rows(is_quantized, bias_shape, activation, whole, call):
    a, weights, bias = (
        each.requires_grad_() for each in (whole(5, 32), whole(4, 8, 32) / 8, whole(*bias_shape))
    )
    b, inputs = weights.mT, [a, weights, bias]
    if is_quantized:
        b, inputs = warploom.quantize(weights.detach()), [a, bias]
        weights = b.dequantize()
    # A group is empty, an offset falls back, two rows are in no group, and two indices stand for zeros.
    offs, rows = (
        torch.tensor(x, device=a.device).int() for x in ([2, 1, 3, 7], [4, 0, -1, 4, 2, 5, 1, 3, 3])
    )
    got = call(lambda a: warploom.grouped_mm(a, b, offs, bias, rows=rows, alpha=2, activation=activation), a)

    groups, gathered = [0, 0, 2, 3, 3, 3, 3], F.pad(a, (0, 0, 0, 1))[rows[:7]]
    z = 2 * torch.einsum("mk,mnk->mn", gathered, weights[groups]) + bias.expand(4, 9, 8)[groups, [*range(7)]]
    expect_gradients(got, F.pad(F.silu(z[:, :4]) * z[:, 4:] if activation else z, (0, 0, 0, 2)), inputs)


def test_gathered_rows_without_groups_have_gradients(whole):
    a, b = inputs = [each.requires_grad_() for each in (whole(5, 7), whole(7, 3))]
    rows = torch.tensor([4, 4, 0], device=a.device).int()
    expect_gradients(warploom.matmul(a, b, rows=rows), a[rows] @ b, inputs)


def test_a_grouped_product_has_second_derivatives(whole):
    inputs = [each.double().requires_grad_() for each in (whole(5, 3), whole(2, 3, 2), whole(2, 2))]
    offs = torch.tensor([1, 4], device=inputs[0].device).int()
    assert torch.autograd.gradgradcheck(
        lambda a, b, bias: warploom.grouped_mm(a, b, offs, bias), inputs, nondet_tol=1e-9
    )
