"""Times quantising on a CUDA device: activations beside a bare cast to fp8, and a whole weight there and back."""

import time
from collections.abc import Callable
from functools import partial

import torch

import warploom

ACTIVATIONS = [(64, 4096), (64, 14336), (512, 4096), (4096, 4096), (4096, 14336)]
WEIGHT = (28672, 4096)
CALLS = 20


def in_a_graph(call: Callable[[], object]) -> float:
    """The GPU's microseconds for `call`, at best."""
    call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    for _ in range(10):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / CALLS)
    return min(times)


def by_the_clock(call: Callable[[], object]) -> float:
    """The milliseconds until `call` has ended on the host and the GPU, at best."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def main() -> None:
    print("activations: µs for a cast, for spans of 128, for whole rows")
    for shape in ACTIVATIONS:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        calls: list[Callable[[], object]] = [partial(x.to, torch.float8_e4m3fn)]
        calls += [partial(warploom.quantize_activations, x, per_row=per_row) for per_row in (False, True)]
        print(shape, *(f"{in_a_graph(call):.1f}" for call in calls))
    print(f"a weight of {WEIGHT}: ms to quantise, to dequantise")
    plain = torch.randn(WEIGHT, device="cuda", dtype=torch.bfloat16)
    for name, group in [("int4", 128), ("int4", 32), ("int8", 128), ("fp8", -1), ("mxfp4", 32)]:
        quantize = partial(warploom.quantize, plain, name, group)
        print(name, group, f"{by_the_clock(quantize):.2f} {by_the_clock(quantize().dequantize):.2f}")


if __name__ == "__main__":
    main()
