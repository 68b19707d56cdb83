"""Times the CPU back end beside NumPy and PyTorch, by the method in docs/cpu.md, and prints that page's table.

Every side uses each core that the process may: choose them with taskset.
"""

import argparse
import copy
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# The libraries read these as they are loaded. Idle threads then spin for about as long as Warploom's, and not
# through the next side's turn.
THREADS = len(os.sched_getaffinity(0))
os.environ |= {f"{name}_NUM_THREADS": str(THREADS) for name in ("RAYON", "OMP", "MKL", "OPENBLAS")}
os.environ |= {"KMP_BLOCKTIME": "2", "GOMP_SPINCOUNT": "20000", "OPENBLAS_THREAD_TIMEOUT": "21"}

import numpy as np
import torch

import warploom

TYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "i8": torch.int8}
ROWS = [(1, 1), (2, 16), (17, 128), (129, 2048)]
ROTATED_BYTES = 100e6
TURN_SECONDS = 0.004
GROUP = 128

Call = Callable[[], Any]


@dataclass
class Race:
    group: str
    name: str
    ours: Call
    peers: dict[str, Call]


def drawn(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return (torch.randn(shape) * 20).clamp(-127, 127).to(dtype)


def copies(weight: Any) -> list[Any]:
    """Enough of a large weight that it comes from memory, as a model's does."""
    count = int(ROTATED_BYTES // weight.nbytes) if weight.nbytes > 1e6 else 0
    return [weight, *(copy.deepcopy(weight) for _ in range(count))]


def rotating(multiply: Callable[[Any], Any], weights: list[Any]) -> Call:
    cycle = itertools.cycle(weights)
    return lambda: multiply(next(cycle))


def expect(name: str, got: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Checks the last row of each matrix."""
    want = a[..., -1:, :].double() @ b.double()
    if not (got[..., -1:, :].double() - want).abs().max() < 0.01 * want.abs().max():
        raise SystemExit(f"a wrong result for {name}")


def dense(group: str, dtype: str, shape: tuple[int, ...], layout: str) -> Race:
    *batch, m, n, k = shape
    name = f"{'x'.join(map(str, shape))} {dtype} {layout}"
    a = drawn((*batch, m, k), TYPES[dtype])
    b = drawn((*batch, n, k), a.dtype).mT if layout == "nt" else drawn((*batch, k, n), a.dtype)
    out = warploom.matmul(a, b)
    expect(name, out, a, b)
    weights = [b] if batch else copies(b)
    stock: Any = torch._int_mm if dtype == "i8" else torch.matmul
    peers = {"PyTorch": rotating(lambda b: stock(a, b, out=out), weights)}
    if dtype not in ("f32", "f64"):
        return Race(group, name, rotating(lambda b: warploom.matmul(a, b, out=out), weights), peers)
    x, y, arrays = a.numpy(), out.numpy(), [b.numpy() for b in weights]
    peers["NumPy"] = rotating(lambda b: np.matmul(x, b, out=y), arrays)
    return Race(group, name, rotating(lambda b: warploom.matmul(x, b, out=y), arrays), peers)


def quantized(format: str, m: int, n: int, k: int) -> Race:
    """PyTorch has a kernel for int4. The other formats race its product with the weight in bf16."""
    name = f"{m}x{n}x{k} {format}"
    x, plain = drawn((m, k), torch.bfloat16), drawn((n, k), torch.bfloat16)
    weight = warploom.quantize(plain, format)
    expect(name, warploom.linear(x, weight), x, weight.dequantize().T)
    ours = rotating(lambda weight: warploom.linear(x, weight), copies(weight))
    if format != "int4":
        stock = rotating(lambda plain: torch.nn.functional.linear(x, plain), copies(plain))
        return Race(f"{format} weights, against bf16", name, ours, {"PyTorch": stock})
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    scales = drawn((k // GROUP, n, 2), torch.bfloat16)
    stock = rotating(lambda codes: torch._weight_int4pack_mm_for_cpu(x, codes, GROUP, scales), copies(codes))
    return Race("int4 weights", name, ours, {"PyTorch": stock})


def races(generator: random.Random) -> Iterator[Race]:
    def shape(rows: tuple[int, int]) -> tuple[int, int, int]:
        m = round(rows[0] * (rows[1] / rows[0]) ** generator.random())
        n, k = (GROUP * generator.randint(6, 12 if m > 128 else 32) for _ in range(2))
        return m, n, k

    for dtype, rows, layout in itertools.product(TYPES, ROWS, ("nt", "nn")):
        yield dense(dtype, dtype, shape(rows), layout)
    for format in ("int4", "mxfp4", "int8", "fp8"):
        for rows in ROWS[:3] * (2 if format == "int4" else 1):
            yield quantized(format, *shape(rows))
    for side, dtype in itertools.product((2, 3, 4, 8, 16), ("f32", "f64")):
        yield dense("Batches of 2x2 to 16x16", dtype, (250_000 // side**2, side, side, side), "nn")
    for k in (3, 64):
        yield dense("Row-wise dot products", "f64", (500_000 // k, 1, 1, k), "nn")
    for side in (3, 16):
        yield dense("Tall and thin", "f64", (1_500_000 // side, side, side), "nn")
    yield dense("One 3x3 product", "f64", (3, 3, 3), "nn")


def seconds(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def run(race: Race, rounds: int) -> float:
    """Prints the median times, and gives the median of the fastest peer's time over ours."""
    sides = {"Warploom": race.ours, **race.peers}
    counts = {name: int(TURN_SECONDS / seconds(call, 2)) + 1 for name, call in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name in random.sample(list(sides), len(sides)):
            # A short product is timed with its own threads awake, and the other sides' asleep.
            time.sleep(0.002)
            if counts[name] > 1:
                sides[name]()
            times[name].append(seconds(sides[name], counts[name]))
    peer = min(race.peers, key=lambda name: statistics.median(times[name]))
    ratio = statistics.median(x / y for x, y in zip(times[peer], times["Warploom"], strict=True))
    ours, theirs = (1e6 * statistics.median(times[name]) for name in ("Warploom", peer))
    print(f"{race.name:<28}{ours:10.1f} µs   {peer:<8}{theirs:10.1f} µs{ratio:7.2f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    print(f"{THREADS} threads, NumPy {np.__version__} with {blas}, PyTorch {torch.__version__}")
    ratios: dict[str, list[float]] = {}
    for race in races(random.Random(options.seed)):
        ratios.setdefault(race.group, []).append(run(race, options.rounds))
    print("\n| Products | Geometric mean | Worst |\n|---|---|---|")
    for group, values in ratios.items():
        print(f"| {group} | {statistics.geometric_mean(values):.2f} | {min(values):.2f} |")


if __name__ == "__main__":
    main()
