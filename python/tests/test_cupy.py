"""CuPy's arrays, streams and memory on an NVIDIA GPU. Run them with `--device=cuda`."""

import cupy
import ml_dtypes
import numpy as np
import pytest
import torch

import warploom


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 5, shape).astype(dtype)


def assert_same(got, want):
    assert isinstance(got, cupy.ndarray)
    np.testing.assert_array_equal(got.get(), want, strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int32])
@pytest.mark.parametrize("rows", [0, 5])
def test_cupy_arrays_give_a_cupy_array(dtype, rows):
    x, weight, bias = integers(2, rows, 7), integers(3, 7), integers(3)
    result = warploom.linear(*(cupy.asarray(each.astype(dtype)) for each in (x, weight, bias)))
    assert_same(result, (x @ weight.T + bias).astype(dtype))


@pytest.mark.parametrize(
    "view", [lambda x: x[:7, :5].T, lambda x: x[1:11:2, ::2], lambda x: x[10:0:-2, ::-2]]
)
def test_views_are_read_and_written_where_they_lie(view):
    stored, b = integers(12, 14), integers(7, 7)
    want, out = np.zeros_like(stored), cupy.zeros(stored.shape, stored.dtype)
    view(want)[...] = view(stored) @ b
    warploom.matmul(view(cupy.asarray(stored)), cupy.asarray(b), out=view(out))
    assert_same(out, want)


def test_a_product_is_captured_from_the_current_stream():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, out = cupy.ones((64, 64), np.float16), cupy.zeros((64, 64), np.float16)
        stream.begin_capture()
        warploom.matmul(a, a, out=out)
        graph = stream.end_capture()
        assert not out.any()
        a.fill(2)
        graph.launch()
        assert (out == 256).all()


def test_an_array_of_another_library_is_waited_for():
    a, b = cupy.ones((64, 64), np.float32), torch.ones(64, 64, device="cuda")
    warploom.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert (warploom.matmul(a, b.fill_(2)) == 128).all()
        assert (warploom.matmul(b, a) == 128).all()


def test_a_quantised_weight_is_made_on_the_device_or_moved_there():
    x, weight = integers(2, 64), integers(8, 64)
    on_host = warploom.quantize(weight)
    for quantized in [warploom.quantize(cupy.asarray(weight)), on_host.to(cupy.cuda.Device())]:
        assert_same(quantized.dequantize(), on_host.dequantize())
        got = warploom.linear(cupy.asarray(x), quantized)
        np.testing.assert_allclose(got.get(), x @ on_host.dequantize().T, atol=1e-3)


def test_running_out_of_memory_raises_cupy_s_own_error():
    tall = cupy.broadcast_to(cupy.ones(1, np.float32), (1_000_000, 1))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        warploom.matmul(tall, tall.T)


@pytest.mark.parametrize("route", ["cupy", "torch", "autograd"])
def test_a_temporary_of_another_library_lives_until_the_kernel_ends(route):
    ours, theirs = (cupy, torch) if route == "cupy" else (torch, cupy)

    def full(library, value):
        return library.full(
            (64, 64), float(value), **({"device": "cuda"} if library is torch else {"dtype": "f4"})
        )

    a, busy = full(ours, 1), torch.cuda.Stream()
    if route == "autograd":
        a.requires_grad_()
    warploom.matmul(a, full(theirs, 1))
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(500_000_000)
    with cupy.cuda.ExternalStream(busy.cuda_stream) if ours is cupy else torch.cuda.stream(busy):
        result = warploom.matmul(a, full(theirs, 2))
    # This takes the temporary's memory, on a stream that is not busy.
    full(theirs, 0)
    torch.cuda.synchronize()
    assert (result == 128).all()


def test_libraries_on_one_stream_do_not_wait_and_may_be_captured_together():
    a, b = torch.ones(64, 64, device="cuda"), cupy.ones((64, 64), np.float32)
    warploom.matmul(a, b)
    torch.cuda._sleep(500_000_000)
    result = warploom.matmul(a, b)
    assert not torch.cuda.current_stream().query() and (result == 64).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        result = warploom.matmul(a, b)
    b.fill(2)
    graph.replay()
    assert (result == 128).all()


def test_rows_in_no_group_are_zeros():
    a, experts = cupy.ones((4, 8), np.float32), cupy.ones((2, 8, 2), np.float32)
    offs = cupy.asarray([1, 2], np.int32)
    cupy.full((4, 2), np.nan, np.float32)
    assert warploom.grouped_mm(a, experts, offs)[:, 0].tolist() == [8, 8, 0, 0]
