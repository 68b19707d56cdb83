"""What the back end of `torch.compile` makes of small graphs, and that they still compute the same."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewritten, check
from torch.utils.checkpoint import checkpoint

from warploom.torch import accelerate
from warploom.torch._compile import inductor
from warploom.torch._compile.graph import sums_columns


@pytest.fixture
def normal(device):
    torch.manual_seed(0)

    def make(*shape, grad=False, dtype=torch.bfloat16):
        scale = shape[-1] ** -0.5 if len(shape) == 2 else 1
        return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_(grad)

    return make


def gpt2_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def heads(x, size=16):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_by_halves(x, cos, sin):
    (first, second), cos, sin = (x[..., :8], x[..., 8:]), cos[..., :8], sin[..., :8]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@pytest.mark.parametrize(
    ("activation", "name"),
    [(F.gelu, "gelu"), (gpt2_gelu, "gelu_tanh"), (torch.nn.GELU("tanh"), "gelu_tanh"), (F.silu, "silu")],
)
def test_an_activation_its_slope_and_the_bias_gradient_are_fused(activation, name, normal):
    arguments = [normal(*shape, grad=True) for shape in [(2, 9, 32), (48, 32), (48,), (24, 48)]]
    mlp = check(lambda x, w, b, v: F.linear(activation(F.linear(x, w, b)), v), *arguments)
    assert mlp.others(0) == mlp.others(1) == set()
    assert f"{name}(" in mlp.epilogues(0)[0]
    assert any(f"{name}_slope(" in text and "column_sum" in text for text in mlp.epilogues(1))


def test_a_function_that_is_an_activation_only_near_zero_keeps_its_formula(normal):
    x, w = normal(1, 8, 32) * 40, normal(16, 32)
    clamped = check(lambda x, w: (h := F.linear(x, w)).clamp(max=20) * h.sigmoid(), x, w)
    assert "silu" not in clamped.epilogues()[0]


def test_a_small_sigmoid_keeps_its_digits(normal):
    x, w = normal(1, 8, 32), normal(16, 32)
    got = Rewritten(lambda x, w: (F.linear(x, w) - 16).sigmoid())(x, w)
    torch.testing.assert_close(
        got.double(), (F.linear(x.double(), w.double()) - 16).sigmoid(), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_gate_and_up_are_one_product_and_their_input_gradient_one_sum(dynamic, normal):
    arguments = [normal(*shape, grad=True) for shape in [(2, 9, 32), (48, 32), (48, 32), (24, 48)]]
    mlp = check(
        lambda x, g, u, d: F.linear(F.silu(F.linear(x, g)) * F.linear(x, u), d), *arguments, dynamic=dynamic
    )
    assert mlp.others(0) == mlp.others(1) == set()
    assert ["up" in request for (request,) in mlp.launches(0)] == [True, False]
    assert sum("terms" in request for launch in mlp.launches(1) for request in launch) == 1


def test_the_halves_of_one_weight_are_a_gate_and_an_up(normal):
    def mlp(x, w, b):
        gate, up = F.linear(x, w, b).chunk(2, -1)
        return up * F.silu(gate)

    compiled = check(mlp, normal(2, 9, 32), normal(48, 32), normal(48))
    assert compiled.others() == set() and "up" in compiled.launches()[0][0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_halves_of_one_weight_and_of_their_gradient_are_stored_side_by_side(dynamic, normal):
    def mlp(x, w, b, v):
        gate, up = F.linear(x, w, b).chunk(2, -1)
        return F.linear(up * F.silu(gate), v)

    x, *rest = (normal(*shape, grad=True) for shape in [(2, 9, 32), (48, 32), (48,), (40, 24)])
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    compiled = check(mlp, x, *rest, dynamic=None)
    # Older versions save a half with dynamic strides, which must stay as they were traced.
    if not dynamic or torch.__version__ >= "2.11":
        assert compiled.others(0) == set() and compiled.others(1) <= {"sum"}
        assert "up" in compiled.launches(0)[0][0]


def test_a_piece_that_is_also_returned_keeps_its_own_memory(normal):
    def pieces(x, w, v):
        first = F.linear(x, w)
        return first, torch.cat([first, F.linear(x, v)], -1)

    arguments = normal(2, 9, 32), normal(16, 32), normal(24, 32)
    first, whole = check(pieces, *arguments)(*arguments)
    assert first.is_contiguous() and first.data_ptr() != whole.data_ptr()


def gate_and_up(x, w):
    whole = F.linear(x, w)
    return whole, whole[..., :24], whole[..., 24:]


def turned_heads(x, w):
    first, second = heads(F.linear(x, w)).chunk(2, -1)
    return torch.cat([first - second, first + second], -1)


def whole_and_half(x, w):
    whole, gate, up = gate_and_up(x, w)
    return whole, up, F.silu(gate) * up


def views_of_heads(x, w):
    turned = turned_heads(x, w)
    return turned.view(-1)[5:], turned[:, :, x.shape[1] // 2 :]


def views_of_an_outer_product(x, w):
    outer = x.permute(2, 1, 0)[..., :1] @ w.T[:, None]
    return outer.view(-1)[5:], outer[:, x.shape[1] // 2 :]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [whole_and_half, views_of_heads, views_of_an_outer_product])
def test_results_that_share_memory_lie_in_it_as_in_eager_mode(function, trains, normal):
    x, w = normal(2, 9, 32, grad=trains), normal(48, 32, grad=trains)
    torch._dynamo.mark_dynamic(x, 1)
    got, want = check(function, x, w, dynamic=None)(x, w)[:2], function(x, w)[:2]
    assert inductor.share_memory(*got)
    assert [(y.stride(), y.storage_offset()) for y in got] == [(y.stride(), y.storage_offset()) for y in want]


def saves_heads(x, w):
    return F.scaled_dot_product_attention(turned_heads(x, w[:32]), heads(x), heads(x))


def saves_odd_rows(x, w):
    return F.linear(x, w).tanh().cumsum(-1)


def saves_a_half(x, w):
    _, gate, up = gate_and_up(x, w[:48] / 2)
    return gate + up, up.cumprod(-1)


@pytest.mark.parametrize("function", [saves_heads, saves_odd_rows, saves_a_half])
def test_a_saved_tensor_of_dynamic_size_keeps_its_strides(function, normal):
    """`Rewritten` holds each graph to that."""
    x, w = normal(2, 9, 32, grad=True), normal(301, 32, grad=True)
    torch._dynamo.mark_dynamic(x, 1)
    check(function, x, w, dynamic=None)


@pytest.mark.parametrize("norm", [rms_norm, lambda x, gain: F.layer_norm(x, [32], gain, gain.flip(0))])
def test_the_gradients_of_a_norms_parameters_are_summed_in_an_epilogue(norm, normal):
    arguments = [normal(*shape, grad=True) for shape in [(2, 9, 32), (32,), (24, 32)]]
    compiled = check(lambda x, gain, w: F.linear(norm(x, gain), w), *arguments)
    assert any("column_sum" in text and "row_sum" not in text for text in compiled.epilogues(1))
    assert not any(map(sums_columns, compiled.graphs[1].nodes))


def test_the_gradients_of_biases_over_many_rows_are_one_launch(normal):
    def layer(x, w, b):
        return F.linear(x, w, b).chunk(3, -1)

    compiled = check(layer, *(normal(*shape, grad=True) for shape in [(2, 300, 16), (192, 16), (192,)]))
    assert compiled.others(1) == {"full"} and sorted(map(len, compiled.launches(1))) == [1, 3, 3]


def test_a_product_is_saved_with_its_residual_and_not_apart(normal):
    def block(x, gain, w):
        return rms_norm(x + F.linear(x, w), gain)

    arguments = [normal(*shape, grad=True) for shape in [(2, 90, 32), (32,), (32, 32)]]
    assert check(block, *arguments).epilogues(0) == ["bf16(x0 + acc)"]


def test_heads_are_stored_in_the_order_that_a_batched_product_needs(normal):
    def attend(x, w, weights):
        mixed = weights @ heads(F.linear(x, w))
        return mixed.transpose(1, 2).reshape(x.shape)

    shapes = [(3, 5, 32), (32, 32), (3, 2, 5, 5)]
    compiled = check(attend, *(normal(*shape, grad=True) for shape in shapes))
    assert compiled.others(0) == set() and all("scatter" in text for text in compiled.epilogues(0))


def test_siblings_of_any_widths_share_a_launch(normal):
    arguments = [normal(*shape, grad=True) for shape in [(2, 9, 32), (64, 32), (16, 32), (24, 32), (16,)]]
    layer = check(
        lambda x, q, k, v, b: (F.linear(x, q), F.linear(x, k, b), F.linear(x, v).relu()), *arguments
    )
    assert [len(launch) for launch in layer.launches(0)] == [3]
    assert max(len(request.get("terms", ())) for launch in layer.launches(1) for request in launch) == 2


@pytest.mark.parametrize("is_conv1d", [False, True])
def test_the_gradients_of_one_weight_for_several_outputs_need_no_concatenation(is_conv1d, normal):
    def layer(x, w, b):
        return [each * 2 for each in F.linear(x, w.T if is_conv1d else w, b).split([128, 64, 64], -1)]

    shapes = [(2, 40, 16), (16, 256) if is_conv1d else (256, 16), (256,)]
    compiled = check(layer, *(normal(*shape, grad=True) for shape in shapes))
    requests = [request for launch in compiled.launches(1) for request in launch]
    assert sorted(len(request.get("terms", ())) for request in requests) == [0, 0, 0, 2]
    assert all(
        node.meta["val"].numel() <= 16 * 256 for node in compiled.graphs[1].nodes if "cat" in node.name
    )


def test_a_factor_of_one_piece_of_a_concatenation_stays_with_it(normal):
    arguments = normal(2, 9, 64), normal(2, 9, 64), normal(24, 128)
    check(lambda x, y, w: F.linear(torch.cat([x * 0.25, y], -1), w), *arguments)


def test_a_norm_of_one_piece_of_a_concatenation_stays_with_it(normal):
    def layer(x, y, v, gain, w):
        return F.linear(torch.cat([rms_norm(F.linear(x, v), gain), y], -1), w)

    check(layer, normal(3, 1, 32), normal(3, 1, 64), normal(64, 32), normal(64), normal(24, 128))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_count_stays_in_integers(axis, whole):
    x, w = whole(40, 32).bfloat16(), whole(32, 300).bfloat16()
    assert torch.equal(Rewritten(lambda x, w: (x @ w > 0).sum(axis))(x, w), (x @ w > 0).sum(axis))


def test_a_product_is_not_added_to_one_that_is_then_rounded_more_coarsely(normal):
    arguments = [normal(*shape, dtype=torch.float32) for shape in [(9, 32), (9, 32), (32, 24)]]
    x, y, w = arguments
    got = Rewritten(lambda x, y, w: ((x @ w).bfloat16().float() + y @ w).cumsum(0))(x / 1e6, y, w)
    torch.testing.assert_close(got, (y @ w).cumsum(0), atol=1e-4, rtol=0)


def test_without_fusing_a_product_keeps_only_its_bias(normal):
    arguments = normal(2, 9, 32), normal(24, 32), normal(24)
    compiled = check(lambda x, w, b: F.linear(x, w, b).relu(), *arguments, options={"warploom.fuse": False})
    assert compiled.epilogues() == ["bf16(acc + x0)"] and compiled.others() == {"relu"}


def test_lora_adds_no_kernel_of_inductors(normal):
    x, w, a, b = (
        normal(2, 9, 64, grad=True),
        normal(48, 64),
        normal(8, 64, grad=True),
        normal(48, 8, grad=True),
    )
    layer = check(lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.3, x, w, a, b)
    assert layer.others(0) == layer.others(1) == set()
    assert all(any("terms" in launch[0] for launch in layer.launches(index)) for index in (0, 1))


def test_a_sum_in_f32_of_two_f16_products_does_not_overflow(device):
    x, w = torch.full((8, 16), 60.0, device=device).half(), torch.full((16, 8), 60.0, device=device).half()
    total = Rewritten(lambda x, y, w: ((x @ w).float() + (y @ w).float()).cumsum(0))(x, x.clone(), w)
    assert total[0, 0] == 2 * 57600


def test_a_norm_between_products_has_no_kernel_with_few_rows(normal):
    def block(x, residual, o, gain, g, u):
        x = residual + F.linear(x, o)
        normed = rms_norm(x, gain)
        return x, F.silu(F.linear(normed, g)) * F.linear(normed, u)

    def compiled(rows, dtype):
        shapes = [(rows, 1, 32), (rows, 1, 64), (64, 32), (64,), (48, 64), (48, 64)]
        return check(block, *(normal(*shape, dtype=dtype) for shape in shapes))

    for rows, reduction in [(1, "head_sum"), (3, "head_sum"), (40, "row_sum")]:
        folded = compiled(rows, torch.bfloat16)
        assert folded.others() == set() and reduction in folded.epilogues()[0]
    assert "rsqrt" in compiled(200, torch.bfloat16).others()
    # `x * gain` could overflow in f16.
    assert "rsqrt" in compiled(3, torch.float16).others()


@pytest.mark.parametrize("rotation", [rotate, rotate_by_halves])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 1), (1, 5), (3, 5)])
def test_a_rotary_embedding_is_fused(rotation, batch, length, normal):
    arguments = normal(batch, length, 32), normal(64, 32), normal(1, 1, length, 16), normal(1, 1, length, 16)
    queries = check(lambda x, w, cos, sin: rotation(heads(F.linear(x, w)), cos, sin), *arguments)
    assert queries.others() == set() and "partner" in queries.epilogues()[0]


@pytest.mark.parametrize("positions", [[6], [2, -1, 0]])
def test_keys_and_values_go_straight_into_their_caches(positions, normal, device):
    def write(x, k, v, cos, sin, keys, values, at):
        keys[:, :, at] = rotate(heads(F.linear(x, k)), cos, sin)
        values[:, :, at] = heads(F.linear(x, v))
        return keys.sum() + values.sum()

    length, at = len(positions), torch.tensor(positions, device=device)
    given = (
        normal(3, length, 32),
        normal(32, 32),
        normal(32, 32),
        normal(1, length, 16),
        normal(1, length, 16),
    )
    got = [normal(3, 2, 8, 16) for _ in range(2)]
    want = [cache.clone() for cache in got]
    compiled = Rewritten(write)
    compiled(*given, *got, at), write(*given, *want, at)
    torch.testing.assert_close(got, want, atol=0.05, rtol=0.02)
    assert len(compiled.launches()) == 1 and all("scatter" in text for text in compiled.epilogues())


def test_an_operand_for_each_sample_is_looked_up(normal):
    arguments = normal(3, 5, 32), normal(24, 32), normal(3, 1, 24), normal(3, 5, 24)
    assert check(lambda x, w, gate, skip: skip + gate * F.linear(x, w), *arguments).others() == set()


def test_what_needs_a_rows_statistics_stays_with_inductor(normal):
    arguments = normal(2, 9, 32, grad=True), normal(24, 32, grad=True)
    compiled = check(lambda x, w: (h := F.linear(x, w)) * F.layer_norm(h, [24]).softmax(-1), *arguments)
    assert compiled.epilogues(0) == [""] and not compiled.stock_products()


def test_a_comparison_sees_the_value_that_is_stored(normal):
    x, w = normal(1, 16, 32), normal(24, 32)
    stored = Rewritten(F.linear)(x, w)
    compiled = Rewritten(lambda x, w, y: F.linear(x, w) == y)
    assert compiled(x, w, stored).all() and "eq" not in compiled.others()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_rounded_where_pytorch_rounds_it(whole, dtype):
    def cases(x, w, m, bound):
        tests = [torch.eq, torch.ne, torch.le, torch.gt, torch.ge, torch.lt]
        # Each of the tests has a bit of its own.
        bits = sum(
            torch.where(test(m, n), 2.0**i, 0.0) for i, test in enumerate(tests) for n in (0.3, -10001)
        )
        results = [
            lambda y: y.float() + bits,
            lambda y: torch.where(m == bound, 7.0, y),
            lambda y: torch.where(y.clamp(max=0.3) == 0.3, 7.0, y),
            lambda y: y.masked_fill(m < 0, 0.3).float() * 1024,
            lambda y: torch.where(y > 0, y, 0.3).float() * 1024,
            lambda y: torch.maximum(y, torch.full_like(y, 0.3)).float() * 1024,
        ]
        return [result(x @ each) for result, each in zip(results, w, strict=True)]

    x, w = whole(8, 16).to(dtype), [whole(16, 24).to(dtype) for _ in range(6)]
    m = x.new_tensor([0.3, -10001, 0]).repeat(8, 8)
    arguments, compiled = (x, w, m, x.new_tensor(0.3, dtype=torch.float32)), Rewritten(cases)
    torch.testing.assert_close(compiled(*arguments), cases(*arguments), rtol=0, atol=0)
    assert not compiled.others() & {"eq", "where", "maximum"}


def test_a_graph_that_reads_strides_gets_those_that_it_was_traced_with(normal):
    def window(x, w, cos, sin):
        return rotate_by_halves(heads(F.linear(x, w)), cos, sin).as_strided([7, 5], [16, 3]) * 2

    check(window, normal(2, 5, 32), normal(64, 32), normal(1, 5, 16), normal(1, 5, 16))


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, -2), (3, 0)])
def test_batches_and_coefficients(alpha, beta, normal):
    addend = (
        normal(3, 1, 24, dtype=torch.float32) if beta else torch.full_like(normal(3, 1, 24).float(), math.nan)
    )
    a, b = (normal(*shape, dtype=torch.float32, grad=True) for shape in [(3, 9, 16), (3, 16, 24)])
    check(lambda c, a, b: torch.baddbmm(c, a, b, alpha=alpha, beta=beta).tanh(), addend, a, b)


def test_f64_keeps_its_digits(normal):
    arguments = [normal(*shape, dtype=torch.float64, grad=True) for shape in [(2, 9, 32), (48, 32), (48,)]]
    check(lambda x, w, b: F.gelu(F.linear(x, w, b)), *arguments)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has no grouped product")
def test_rows_in_no_group_are_as_the_graph_masks_them(normal, device):
    def experts(x, w, offs, is_spare, fill):
        gate, up = F.grouped_mm(x, w.mT, offs=offs).masked_fill(is_spare, fill).chunk(2, -1)
        return F.silu(gate) * up

    x, w = normal(1, 20, 32)[0], normal(3, 48, 32) / 6
    offs, is_spare = (
        torch.tensor([5, 5, 14], device=device).int(),
        torch.arange(20, device=device)[:, None] >= 14,
    )
    for fill, is_fused in [(0.0, True), (2.0, False)]:
        compiled = Rewritten(lambda *given, fill=fill: experts(*given, fill))
        want = experts(x, w, offs, is_spare, fill)
        torch.testing.assert_close(compiled(x, w, offs, is_spare), want, atol=0.05, rtol=0.05)
        assert (compiled.others() == set()) == is_fused


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has no grouped product")
def test_experts_train(normal, device):
    offs = torch.tensor([8, 8, 24], device=device).int()

    def one_by_one(x, w):
        return torch.cat([rows @ each.T for rows, each in zip(x.split([8, 0, 16]), w, strict=True)]).tanh()

    arguments = normal(24, 32, grad=True), normal(3, 48, 32, grad=True)
    compiled = check(lambda x, w: F.grouped_mm(x, w.mT, offs=offs).tanh(), *arguments, exact=one_by_one)
    assert len(compiled.launches(1)) == 2


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has no grouped product")
def test_the_gradient_through_the_gate_of_masked_experts_is_an_epilogue(normal, device):
    offs, is_spare = (
        torch.tensor([8, 8, 16], device=device).int(),
        torch.arange(24, device=device)[:, None] >= 16,
    )

    def experts(multiply, x, w, v):
        gate, up = multiply(x.masked_fill(is_spare, 0), w).masked_fill(is_spare, 0).chunk(2, -1)
        return multiply(F.silu(gate) * up, v).masked_fill(is_spare, 0)

    def one_by_one(x, w):
        return torch.cat([x[:8] @ w[0].T, x[8:] @ w[2].T])

    arguments = [normal(*shape, grad=True) for shape in [(24, 32), (3, 48, 32), (3, 32, 24)]]
    grouped = partial(experts, lambda x, w: F.grouped_mm(x, w.mT, offs=offs))
    compiled = check(grouped, *arguments, exact=partial(experts, one_by_one))
    assert any("silu_slope" in text for text in compiled.epilogues(1)) and "cat" not in compiled.others(1)


def routed(x, w, repeats):
    """Each row of `x` `repeats` times in a sorted order, through a product, and added up where it came from."""
    order = x.topk(repeats).indices.flatten().argsort()
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return (x[order // repeats] @ w).tanh()[inverse].view(len(x), repeats, -1).sum(1)


@pytest.mark.parametrize(("repeats", "is_dynamic"), [(1, False), (3, False), (8, False), (8, True)])
def test_the_gradient_of_sorted_rows_is_gathered_and_a_few_are_added_one_by_one(repeats, is_dynamic, normal):
    x, w = normal(6, 32, grad=True), normal(32, 48, grad=True)
    if is_dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    compiled = check(lambda x, w: routed(x, w, repeats), x, w, dynamic=None)
    assert not any("index_put" in name for name in compiled.others(1))
    assert repeats < 8 or "sum" not in compiled.others(0) | compiled.others(1)


@pytest.mark.parametrize("arrange", [lambda keys: keys.sort().values, lambda keys: keys.argsort() // 2 * 2])
def test_the_gradient_of_rows_that_may_repeat_is_still_added(arrange, normal, device):
    keys = torch.randint(6, [6], device=device)
    compiled = check(lambda x, w: x[arrange(keys)] @ w, normal(6, 32, grad=True), normal(32, 48, grad=True))
    assert any("index_put" in name for name in compiled.others(1))


def test_fp8_with_scales(normal, device):
    a, b = (normal(1, *shape)[0].to(torch.float8_e4m3fn) for shape in [(16, 32), (48, 32)])
    scales = [torch.tensor(scale, device=device) for scale in (0.5, 0.25)]
    compiled = Rewritten(
        lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16).relu()
    )
    want = (a.float() @ b.float().T / 8).relu().bfloat16()
    torch.testing.assert_close(compiled(a, b, *scales), want)


def test_autocast_and_checkpointing(normal, device):
    def mlp(x, w, b, v):
        return F.linear(F.gelu(F.linear(x, w, b)), v)

    def narrowed(*arguments):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(mlp, *arguments, use_reentrant=False)

    shapes = [(2, 9, 32), (48, 32), (48,), (24, 48)]
    compiled = check(
        narrowed, *(normal(*shape, dtype=torch.float32, grad=True) for shape in shapes), exact=mlp
    )
    assert not compiled.stock_products() and any("gelu(" in text for text in compiled.epilogues(1))


def test_one_graph_serves_every_size(normal):
    def block(x, w, b, cos, sin):
        return rotate(heads(F.gelu(F.linear(x, w, b))), cos, sin)

    w, b = (torch.nn.Parameter(x) for x in (normal(64, 32), normal(64)))
    compiled = Rewritten(block, dynamic=True)
    for batch, length in [(3, 5), (2, 11), (7, 3)]:
        given = normal(batch, length, 32), w, b, *(normal(batch, 1, length, 16) for _ in range(2))
        with torch.no_grad():
            torch.testing.assert_close(compiled(*given), block(*given), atol=0.06, rtol=0.03)
    assert len(compiled.graphs) == 1 and "gelu" in compiled.epilogues()[0]


@pytest.mark.parametrize("quantize", [None, "int4"])
@torch.no_grad()
def test_accelerated_layers_take_part(quantize, normal, device):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=64)
    model = transformers.AutoModel.from_config(config).to(device, torch.bfloat16).eval()
    accelerate(model, quantize=quantize)
    tokens, compiled = torch.tensor([[3, 1, 4]], device=device), Rewritten(model)
    got, want = (each(tokens, use_cache=False).last_hidden_state for each in (compiled, model))
    torch.testing.assert_close(got, want, atol=0.1, rtol=0.03)
    assert [len(launch) for launch in compiled.launches()][-4:] == [3, 1, 1, 1]
    assert not compiled.others() & {"product", "matmul"}
    assert "rsqrt" in compiled.epilogues()[-2] and "silu" in compiled.epilogues()[-2]
