import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import warploom
import warploom.torch

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu-tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=device, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 37, 300])
def test_linear_matches_pytorch_in_f64(normal, dtype, rows):
    x, weight, bias = (normal(*shape).div(4).to(dtype) for shape in [(2, rows, 136), (200, 136), (200,)])
    result = warploom.linear(x, weight, bias, activation="gelu")
    assert_close(result, F.gelu(F.linear(x.double(), weight.double(), bias.double())).to(dtype))
    assert result.is_contiguous()


def test_views_and_other_libraries_arrays_are_taken():
    stored = torch.arange(60.0).reshape(6, 10)
    a, b = stored[1:4, 2::2], stored[:2, 3:7].T
    negated = torch.complex(a, a).conj().imag
    assert_close(warploom.matmul(a, b.numpy()), a @ b)
    assert_close(warploom.matmul(negated, b), -a @ b)
    assert_close(warploom.matmul(a[:1].expand(5, 4), b), a[:1].expand(5, 4) @ b)
    np.testing.assert_array_equal(warploom.matmul(a.numpy(), b), (a @ b).numpy(), strict=True)
    assert_close(warploom.quantize(negated).dequantize(), warploom.quantize(-a).dequantize())
    with pytest.raises(TypeError, match="weight is a negated view"):
        warploom.linear(a.numpy(), negated)
    with pytest.raises(ValueError, match="negative"):
        warploom.matmul(a.clone().requires_grad_(), b.numpy()[::-1])


def test_versions_of_pytorch_without_dlpack_s_c_interface_work(normal, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    x, weight = normal(3, 4), normal(5, 4, requires_grad=True)
    assert_close(warploom.linear(x, weight), x @ weight.T)


def test_writing_out_is_noticed_by_autograd(normal):
    a, out = normal(3, 3), normal(3, 3)
    loss = (normal(3, 3, requires_grad=True) * out).sum()
    assert warploom.matmul(a, a, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_as_out_of_another_library_s_product_does_not_spoil_a_gradient():
    a, out, weight = np.ones((3, 3), np.float32), torch.ones(3, 3), torch.ones(3, 3, requires_grad=True)
    loss = (weight * out).sum()
    warploom.matmul(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="out requires a gradient"):
        warploom.matmul(a, a, out=weight)


def test_a_frozen_layer_lets_its_input_be_overwritten(whole, call):
    x, weight = whole(2, 3).requires_grad_(), whole(3, 3)
    hidden = x.clone()
    hidden += call(warploom.linear, hidden, weight)
    hidden.sum().backward()
    assert_close(x.grad, 1 + weight.sum(0).expand(2, 3))


def test_a_result_of_fp8_has_gradients(whole):
    x, weight = whole(2, 3).requires_grad_(), whole(4, 3)
    warploom.linear(x, weight, out_dtype="e4m3").float().sum().backward()
    assert_close(x.grad, weight.sum(0).expand(2, 3))


def test_a_tensor_that_outlived_torch_func_is_recorded(whole):
    x, weight, kept = whole(2, 3), whole(4, 3).requires_grad_(), []
    torch.func.grad(lambda x: kept.append(2 * x) or x.sum())(x)
    warploom.linear(kept[0], weight).sum().backward()
    assert_close(weight.grad, 2 * x.sum(0).expand(4, 3))


def test_numpy_s_numbers_pass_the_dispatcher(whole):
    a = whole(3, 3).requires_grad_()
    assert_close(warploom.matmul(a, a, alpha=np.float32(2), out=whole(3, 3)), 2 * a @ a)
    got = warploom.matmul(a, a, add=a, alpha=np.float32(2), beta=np.float32(3), activation="relu")
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in (got, (2 * a @ a + 3 * a).relu())))


def test_bad_tensors_are_named(normal):
    a = normal(3, 3)
    with pytest.raises(TypeError, match=r"^weight is no strided array.*$"):
        warploom.linear(a, a.to_sparse())
    for requires_grad in [False, True]:
        with pytest.raises(TypeError, match="b has elements of type int16"):
            warploom.matmul(a.requires_grad_(requires_grad), a.short())
        with pytest.raises(ValueError, match="out"):
            warploom.matmul(a, a, out=normal(2, 3, 3))
        with pytest.raises(TypeError, match="out must be"):
            warploom.matmul(a, a, out=[a])
        with pytest.raises(TypeError, match="alpha must be a number"):
            warploom.matmul(a, a, alpha=normal(requires_grad=True))
        with pytest.raises(TypeError, match="beta must be a number"):
            warploom.matmul(a, a, beta=normal(), out=normal(3, 3))
        with pytest.raises(TypeError, match="operands"):
            warploom.matmul(a, a, epilogue="acc", operands=[1])
        with pytest.raises(TypeError, match="bias is a masked array"):
            warploom.matmul(a, a, bias=np.ma.masked_less(np.arange(3), 1))
        with pytest.raises(ValueError, match="bias is on meta"):
            warploom.matmul(a, a, bias=torch.empty(3, device="meta"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["gelu", "silu", "sigmoid", "swiglu"])
def test_the_backward_pass_does_not_multiply_again_for_an_activation(normal, activation, dtype):
    inputs = [normal(*shape).div(4).to(dtype).requires_grad_() for shape in [(9, 32), (24, 32), (24,)]]
    got = warploom.linear(*inputs, activation=activation)
    with torch.no_grad():
        assert torch.equal(got, warploom.linear(*inputs, activation=activation))
    with FlopCounterMode(display=False) as counter:
        gradients = torch.autograd.grad(got.sum(), inputs)
    assert counter.get_total_flops() == 2 * (2 * 9 * 32 * 24)
    z = F.linear(*[each.double() for each in inputs])
    want = F.silu(z[:, :12]) * z[:, 12:] if activation == "swiglu" else ACTIVATIONS[activation](z)
    assert_close(gradients, torch.autograd.grad(want.sum(), inputs), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck_passes_twice_over_for_each_activation(normal, activation):
    def layer(x, weight, bias, add):
        return warploom.linear(x, weight, bias, add=add, alpha=0.5, beta=-2, activation=activation)

    shapes = [(2, 3, 5), (4, 5), (4,), (3, 1)]
    x, weight, bias, add = inputs = [normal(*shape, dtype=float, requires_grad=True) for shape in shapes]
    assert_close(layer(*inputs), ACTIVATIONS[activation](0.5 * x @ weight.T - 2 * add + bias))
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,)],
        [(3,), (2, 3, 4)],
        [(2, 4, 3), (3,)],
        [(2, 1, 4, 3), (5, 3, 2)],
        [(4, 3), (2, 3, 1)],
        [(0, 3), (3, 2)],
    ],
)
def test_gradcheck_passes_for_vectors_and_broadcast_batches(normal, shapes):
    a, b = (normal(*shape, dtype=float, requires_grad=True) for shape in shapes)
    assert torch.autograd.gradcheck(warploom.matmul, (a, b), fast_mode=True)
    assert torch.autograd.gradcheck(warploom.linear, (a, b.mT if b.ndim > 1 else b), fast_mode=True)


def test_each_gradient_is_the_same_when_it_alone_is_needed(whole, call):
    def layer(x, weight, bias, add):
        return warploom.linear(x, weight, bias, add=add, beta=-2)

    for index in range(4):
        x, weight, bias, add = inputs = [whole(*shape) for shape in [(2, 3, 5), (4, 5), (4,), (3, 1)]]
        wanted, grad = inputs[index].requires_grad_(), whole(2, 3, 4)
        results = call(layer, *inputs), F.linear(x, weight, bias) - 2 * add
        assert_close(*(torch.autograd.grad(result, wanted, grad) for result in results))


def test_forward_mode_gradients_are_refused_and_not_dropped(normal):
    a = normal(3, 3)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        warploom.matmul(torch.autograd.forward_ad.make_dual(a, normal(3, 3)), a)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_opcheck_passes(normal, activation):
    a, b, bias = (normal(*shape, requires_grad=True) for shape in [(2, 3, 5), (5, 4), (4,)])
    arguments = (a, b, bias, None, None, activation, 0.5, 1, False, False, False, None)
    assert set(torch.library.opcheck(torch.ops.warploom.matmul.default, arguments).values()) == {"SUCCESS"}


def test_opcheck_passes_for_the_operator_that_takes_everything(normal):
    a, b, up, scale = (normal(*shape) for shape in [(3, 5), (5, 4), (5, 4), (4,)])
    common = (a, b, None, None, None, None, 1, 1, False, False, False, None)
    epilogue = ("gate * up * s + c, row_sum(gate)", ["s", "c"], [scale], [], [0.5])
    arguments = (*common, up, None, None, None, None, False, None, None, *epilogue)
    assert set(torch.library.opcheck(torch.ops.warploom.product.default, arguments).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_number_of_rows_with_gradients(normal):
    def mlp(x, up, bias, down):
        hidden = warploom.linear(x, up, bias, activation="gelu-tanh")
        return warploom.matmul(hidden, down, add=x, out_dtype=torch.float32)

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    weights = [normal(*shape, requires_grad=True) for shape in [(24, 16), (24,), (24, 16)]]
    for rows, stance in [(5, "default"), (9, "fail_on_recompile"), (70, "fail_on_recompile")]:
        x = normal(rows, 16)
        with torch.compiler.set_stance(stance):
            got, want = compiled(x, *weights), mlp(x, *weights)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(each.mean(), weights) for each in (got, want)))


def test_autocast_narrows_the_operands_and_gradients_come_back_wide(normal, device):
    x, weight, bias = (normal(*shape, requires_grad=True) for shape in [(3, 8), (5, 8), (5,)])
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        result = warploom.linear(x, weight, bias)
        assert warploom.linear(x.double(), weight.double()).dtype == torch.float64
    assert_close(result, warploom.linear(x.bfloat16(), weight.bfloat16(), bias))
    result.sum().backward()
    assert_close(weight.grad, x.sum(0).expand(5, 8), atol=0.05, rtol=0.02)
    assert_close(bias.grad, torch.full_like(bias, 3))


def test_meta_tensors_give_a_shape_and_a_type():
    a, b = (
        torch.empty(2, 3, 4, dtype=torch.int8, device="meta"),
        torch.empty(4, dtype=torch.int8, device="meta"),
    )
    result = warploom.matmul(a, b)
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3), torch.int32, True)
