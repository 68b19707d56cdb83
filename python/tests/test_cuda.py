"""Streams, graphs and memory on an NVIDIA GPU. Run them with `--device=cuda`."""

import pytest
import torch
from torch.testing import assert_close

import warploom

# So long a sum over so few outputs is split, and may need scratch memory. An odd pitch may need it too.
SHAPES = [(64, 64, 64), (1, 128, 16384), (255, 257, 259)]


def ones(m, n, k):
    return (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in [(m, k), (k, n)])


def product(a, b):
    return warploom.matmul(a, b, out_dtype=torch.float32)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_captured_product_replays_on_new_data_after_other_work(shape, is_warm):
    a, b = ones(*shape)
    if is_warm:
        product(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = product(a, b)
    product(*ones(*(2 * size for size in shape)))
    torch.cuda.empty_cache()
    a.fill_(2)
    graph.replay()
    assert (result == 2 * shape[2]).all()


def test_a_product_waits_its_turn_on_the_current_stream_and_the_host_does_not():
    a, b = ones(64, 64, 64)
    product(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        result = product(a.fill_(2), b)
        assert not torch.cuda.current_stream().query()
        assert (result == 128).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_two_streams_share_no_scratch(shape):
    a, b = ones(*shape)
    jobs = [(torch.cuda.Stream(), a * scale, []) for scale in (1, 2)]
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, scaled, results in jobs:
            with torch.cuda.stream(stream):
                results.append(product(scaled, b))
    torch.cuda.synchronize()
    for scale, (*_, results) in enumerate(jobs, start=1):
        assert (torch.stack(results) == scale * shape[2]).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_memory_comes_from_pytorch_and_goes_back(shape):
    a, b = ones(*shape)
    before = torch.cuda.memory_allocated()
    result = product(a, b)
    assert torch.cuda.memory_allocated() >= before + result.nbytes
    del result
    assert torch.cuda.memory_allocated() == before


def test_running_out_of_memory_raises_pytorch_s_own_error():
    tall = torch.ones(1, 1, device="cuda").expand(1_000_000, 1)
    with pytest.raises(torch.OutOfMemoryError):
        product(tall, tall.T)


def test_mixed_devices_are_named():
    a, b = ones(4, 4, 4)
    with pytest.raises(ValueError, match="bias is on cpu, but x is on cuda:0"):
        warploom.linear(a, b, torch.ones(4))


def test_a_captured_grouped_product_follows_new_offsets():
    a, b = ones(48, 64, 128)
    experts, offs = torch.stack([b, 2 * b]), torch.tensor([16, 48], dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = warploom.grouped_mm(a, experts, offs)
    offs[0] = 45
    graph.replay()
    assert (result[:45] == 128).all() and (result[45:] == 256).all()


def test_a_compiled_function_runs_under_cuda_graphs():
    compiled = torch.compile(lambda a, b: product(a, b) + 1, fullgraph=True, mode="reduce-overhead")
    a, b = ones(64, 64, 64)
    for scale in range(4):
        assert_close(compiled(a * scale, b), torch.full((64, 64), 64.0 * scale + 1, device="cuda"))
