"""The CPU remembers recent products by their requests and layouts. Each call here is made again, to meet that memory."""

import numpy as np
import pytest
import torch

import warploom


@pytest.fixture
def device():
    return "cpu"


def test_products_that_differ_in_one_thing_are_told_apart(whole):
    for _ in range(3):
        a, b, c, d = (whole(6, 6) for _ in range(4))
        ab, scaled = a @ b, {"epilogue": "acc * s + t"}
        for got, want in [
            (warploom.matmul(a, a), a @ a),
            (warploom.matmul(a, b), ab),
            (warploom.matmul(b, b), b @ b),
            (warploom.matmul(a, b.T), a @ b.T),
            (warploom.matmul(a[1:], b), ab[1:]),
            (warploom.matmul(a.int(), b.int()), ab.int()),
            (warploom.linear(a, b), a @ b.T),
            (warploom.matmul(a, b, alpha=2), 2 * ab),
            (warploom.matmul(a, b, alpha=3.0), 3 * ab),
            (warploom.matmul(a, b, activation="relu"), ab.relu()),
            (warploom.matmul(a, b, out_dtype="float16"), ab.half()),
            (warploom.matmul(a, b, bias=c, beta=2), ab + c),
            (warploom.matmul(a, b, add=c, beta=2), ab + 2 * c),
            (warploom.matmul(a, b, **scaled, operands={"s": c, "t": d}), ab * c + d),
            (warploom.matmul(a, b, **scaled, operands={"t": c, "s": d}), ab * d + c),
            (warploom.matmul(a, b, **scaled, operands={"s": 2.0, "t": d}), ab * 2 + d),
            (warploom.matmul(a, b, **scaled, operands={"s": 3.0, "t": d}), ab * 3 + d),
            (warploom.matmul(a, b, out=whole(6, 6).T), ab),
            (warploom.matmul(a, b, out=whole(6, 6).half()), ab.half()),
        ]:
            assert got.dtype == want.dtype and torch.equal(got, want)


def test_the_sign_of_a_zero_tells_products_apart(whole):
    a, b = whole(2, 3).abs() + 1, whole(3, 2).abs() + 1
    for zero in 0.0, -0.0, 0.0:
        result = warploom.matmul(a, b, epilogue="acc * s", operands={"s": zero})
        assert (result.signbit() == np.signbit(zero).item()).all()


def test_quantised_weights_of_one_size_are_told_apart(whole):
    for _ in range(3):
        x = whole(2, 128)
        for format in "int8", "fp8", "q4_0", "iq4_nl":
            weight = warploom.quantize(whole(16, 128), format)
            torch.testing.assert_close(
                warploom.linear(x, weight), x @ weight.dequantize().T, atol=1e-3, rtol=0
            )


def test_negative_strides_and_the_halves_of_a_gated_weight_follow_their_arrays(whole):
    for _ in range(3):
        a, b = whole(3, 4), whole(4, 6)
        gate, up = (a @ b).flip(0).chunk(2, 1)
        result = warploom.matmul(a.numpy()[::-1], b.numpy(), activation="swiglu")
        torch.testing.assert_close(torch.from_numpy(result), torch.nn.functional.silu(gate) * up)


def test_an_output_may_still_be_the_addend_and_nothing_else(whole):
    a, b, c, out = (whole(4, 4) for _ in range(4))
    for addend in c, c, out, c, out:
        want = a @ b + addend
        assert torch.equal(warploom.matmul(a, b, add=addend, out=out), want)
    with pytest.raises(ValueError, match="out overlaps a"):
        warploom.matmul(a, b, add=c, out=a)


def test_rows_after_the_last_group_are_cleared_each_time(whole):
    for end in 5, 5, 2:
        a, b = whole(5, 4), whole(1, 4, 3)
        result = warploom.grouped_mm(a, b, torch.tensor([end], dtype=torch.int32))
        assert torch.equal(result[:end], a[:end] @ b[0]) and not result[end:].any()
