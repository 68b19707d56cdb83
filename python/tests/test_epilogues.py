"""Users' own epilogues, directly and where PyTorch's compiler and autograd see them."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import warploom
import warploom.torch


def test_arrays_broadcast_and_numbers_are_bound_at_run_time(whole, call):
    a, b, scale, bias = whole(2, 5, 7), whole(7, 6), whole(5, 1), whole(6)
    text = "cap * tanh((acc * scale + bias) / cap) + column // step"
    for cap in (30.0, 2.5):
        operands = {"scale": scale, "bias": bias, "cap": cap, "step": 4}
        got = call(lambda given: warploom.matmul(a, b, epilogue=text, operands=given), operands)
        assert_close(got, cap * torch.tanh((a @ b * scale + bias) / cap) + torch.arange(6).to(a) // 4)


def test_the_three_layouts_of_a_gated_weight_agree(whole, call):
    x, gate, up, bias = whole(5, 7), whole(6, 7), whole(6, 7), whole(12)
    expected = F.silu(x @ gate.T + bias[:6]) * (x @ up.T + bias[6:])
    halves, woven = torch.cat([gate, up]), torch.stack([gate, up], 1).flatten(0, 1)
    woven_bias = bias.view(2, 6).T.flatten()
    assert_close(call(lambda: warploom.linear(x, halves, bias, activation="swiglu")), expected)
    assert_close(call(lambda: warploom.linear(x, gate, bias, up=up, activation="swiglu")), expected)
    got = call(lambda: warploom.linear(x, woven, woven_bias, interleaved=True, activation="swiglu"))
    assert_close(got, expected)


def test_several_results_come_as_a_tuple_with_their_own_types(whole, call):
    a, b = whole(2, 5, 7), whole(7, 6)
    z = a @ b
    text = "relu(acc), f16(acc), row_sum(acc), column_max(acc), total_absmax(acc)"
    expected = (z.relu(), z.half(), z.sum(-1), z.amax(-2), z.abs().amax((-2, -1)))
    assert_close(call(lambda: warploom.matmul(a, b, epilogue=text)), expected, rtol=0, atol=0)
    out = tuple(torch.empty_like(x) for x in expected)
    call(lambda: warploom.matmul(a, b, epilogue=text, out=out))
    assert_close(out, expected, rtol=0, atol=0)


def test_rows_are_gathered_and_one_out_of_range_is_zeros(whole, call):
    a, b = whole(5, 7), whole(7, 6)
    rows = torch.tensor([4, 0, 5, -1], device=a.device)
    expected = F.pad(a[[4, 0]] @ b, (0, 0, 0, 2))
    assert_close(call(lambda: warploom.matmul(a, b, rows=rows)), expected)


def test_a_scatter_leaves_out_alone_elsewhere_and_a_new_result_zero(whole):
    a, b = whole(3, 7), whole(7, 4)
    operands = {"to": torch.tensor([[5], [0], [99]], device=a.device)}
    out, expected = torch.ones(6, 4).to(a), torch.ones(6, 4).to(a)
    expected[[5, 0]] = (a @ b)[:2]
    warploom.matmul(a, b, epilogue="scatter(acc, to * 4 + column)", operands=operands, out=out)
    assert_close(out, expected)
    assert_close(
        warploom.matmul(a, b, epilogue="scatter(acc, row * 4 + column, column <= row)"), (a @ b).tril()
    )


def test_rotary_embedding_writes_both_caches_in_place_at_a_position_on_the_device(whole, call):
    x, w, cos, sin = whole(3, 7), whole(48, 7), whole(9, 8), whole(9, 8)
    start, keys, values = torch.tensor([4], device=x.device), whole(2, 9, 8), whole(2, 9, 8)
    text = """
        at = start + row; c = column % 8; place = (column % 16 // 8 * 9 + at) * 8 + c
        turned = acc * cos[at, c] + where(c < 4, -1, 1) * partner(acc, 4) * sin[at, c]
        turned, scatter(turned, place, column // 16 == 1), scatter(acc, place, column >= 32), head_sum(acc, 8)
    """
    heads = (x @ w.T).view(3, 6, 8)
    turned = heads * cos[4:7, None] + torch.cat([-heads[..., 4:], heads[..., :4]], -1) * sin[4:7, None]
    expected = [keys.clone(), values.clone()]
    expected[0][:, 4:7], expected[1][:, 4:7] = turned[:, 2:4].transpose(0, 1), heads[:, 4:].transpose(0, 1)

    def project(x, keys, values):
        operands = {"start": start, "cos": cos, "sin": sin}
        return warploom.linear(x, w, epilogue=text, operands=operands, out=(None, keys, values, None))

    q, *caches, sums = call(project, x, keys, values)
    assert_close([q, sums, keys, values, *caches], [turned.view(3, 48), heads.sum(-1), *expected, *expected])


def test_inductor_scatters_into_a_cache_without_copying_it(whole):
    from torch._inductor.utils import run_and_get_code

    def append(x, w, cache, start):
        text, operands = "acc, scatter(acc, (start + row) * 4 + column)", {"start": start}
        return warploom.matmul(x, w, epilogue=text, operands=operands, out=(None, cache))[0]

    x, w, cache = whole(2, 7), whole(7, 4), whole(1000, 4)
    expected = torch.cat([cache[:5], x @ w, cache[7:]])
    start = torch.tensor([5], device=x.device)
    y, (code,) = run_and_get_code(torch.compile(append, fullgraph=True), x, w, cache, start)
    assert_close([y, cache], [x @ w, expected])
    assert "products_into" in code
    assert not any("empty_strided" in line and "1000" in line for line in code.splitlines())


def test_a_product_may_give_reductions_alone(whole, call):
    a, b = whole(2, 5, 7) * 1000, whole(7, 6)
    assert_close(call(lambda: warploom.matmul(a, b, epilogue="row_logsumexp(acc)")), (a @ b).logsumexp(-1))
    got = call(lambda: warploom.matmul(a, b, epilogue="head_absmax(acc, 3), column_sum(acc)"))
    assert_close(got, ((a @ b).view(2, 5, 2, 3).abs().amax(-1), (a @ b).sum(-2)))


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_a_slope_is_the_gradient_that_pytorch_finds(device, name):
    h = torch.linspace(-9, 9, 181, device=device).round(decimals=1)[None].requires_grad_()
    function = (lambda x: F.gelu(x, approximate="tanh")) if name == "gelu_tanh" else getattr(F, name)
    (expected,) = torch.autograd.grad(function(h).sum(), h)
    got = warploom.matmul(torch.ones(1, 1, device=device), h.detach(), epilogue=f"{name}_slope(acc)")
    assert_close(got, expected)


def test_only_a_backward_pass_through_an_expression_is_refused(whole, call):
    a, b, scale = whole(3, 7).requires_grad_(), whole(7, 4), whole(4).requires_grad_()
    results = call(
        lambda a: warploom.matmul(a, b, epilogue="acc * s, row_sum(acc)", operands={"s": scale}), a
    )
    assert_close(results[0], a @ b * scale)
    with pytest.raises(NotImplementedError, match="no gradient"):
        results[1].sum().backward()


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        ({"epilogue": "acc + * 2"}, ValueError, "column 7"),
        ({"epilogue": "acc + bais", "operands": {"bias": 1}}, ValueError, 'did you mean "bias"'),
        ({"epilogue": "acc + x", "operands": {"x": np.ones(3)}}, ValueError, r"\[3\].*\[2, 2\]"),
        ({"epilogue": "acc + x", "operands": {"x": "1"}}, TypeError, "x must be .* not str"),
        ({"epilogue": "acc", "activation": "relu"}, ValueError, "cannot be combined"),
        ({"epilogue": "acc, acc", "out": np.ones((2, 2))}, ValueError, "2 results"),
        ({"epilogue": "acc + x", "operands": {"x": 1 << 70}}, ValueError, "x does not fit"),
        ({"epilogue": "acc", "operands": [1]}, TypeError, "operands"),
        ({"operands": {"x": 1}}, ValueError, "no epilogue"),
        ({"up": np.ones((2, 2))}, ValueError, "gated"),
        ({"epilogue": "partner(acc, 2)"}, ValueError, "outside the output's 2 columns"),
        ({"epilogue": "head_sum(acc, 4)"}, ValueError, "heads of 4 columns do not divide"),
        ({"epilogue": "x[row]", "operands": {"x": np.ones((2, 2))}}, ValueError, "but 1 index"),
        ({"epilogue": "acc, acc", "out": (None,)}, ValueError, "2 results"),
        ({"rows": 1}, TypeError, "rows must be .* not int"),
    ],
)
def test_a_mistake_names_its_cause(keywords, kind, cause):
    with pytest.raises(kind, match=cause):
        warploom.matmul(np.ones((2, 2)), np.ones((2, 2)), **keywords)


def test_the_gpt2_example_matches_numpy(monkeypatch, capsys, device, request, tmp_path):
    arguments = ["gpt2_mlp.py", "--device", device]
    if request.config.getoption("offline"):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=256, n_layer=1, bos_token_id=0, eos_token_id=0)
        transformers.GPT2Model(config).save_pretrained(tmp_path)
        arguments.append(str(tmp_path / "model.safetensors"))
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(Path(__file__).parents[1] / "examples/gpt2_mlp.py"), run_name="__main__")
    assert "(256, 768)" in capsys.readouterr().out
