"""Times the CPU back end beside NumPy and PyTorch, by the method in docs/cpu.md, and prints that page's table.

Every side uses each core that the process may: choose them with taskset.
"""

import argparse
import copy
import importlib
import itertools
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

# The libraries read these as they are loaded. Idle threads then spin for about as long as Warploom's, and not
# through the next side's turn.
THREADS = len(os.sched_getaffinity(0))
os.environ |= {f"{name}_NUM_THREADS": str(THREADS) for name in ("RAYON", "OMP", "MKL", "OPENBLAS")}
os.environ |= {"KMP_BLOCKTIME": "2", "GOMP_SPINCOUNT": "20000", "OPENBLAS_THREAD_TIMEOUT": "21"}

import numpy as np
import torch
from method import Calls, Reading, Turn
from method import race as take_turns

import warploom
import warploom.torch

TYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "i8": torch.int8}
ROWS = [(1, 1), (2, 16), (17, 128), (129, 2048)]
ROTATED_BYTES = 100e6
TURN_SECONDS = 0.004
#: Waking threads can take milliseconds in a virtual machine, so a shorter call than this is first made once untimed.
WAKING_SECONDS = 0.03
GROUP = 128

Call = Callable[[], Any]


@dataclass
class Race:
    name: str
    ours: Call
    peers: dict[str, Call]
    #: The arguments with which the example `timed_turns` does the same in Rust, if it can.
    rust: tuple[Any, ...] = ()


def drawn(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape).uniform_(-100, 100).to(dtype)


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
    if not (got[..., -1:, :].double() - want).abs().max() < 0.02 * want.abs().max():
        raise SystemExit(f"a wrong result for {name}")


def dense(dtype: str, shape: tuple[int, ...], layout: str) -> Race:
    *batch, m, n, k = shape
    sizes = "x".join(map(str, shape))
    name = f"{sizes} {dtype} {layout}"
    a = drawn((*batch, m, k), TYPES[dtype])
    b = drawn((*batch, n, k), a.dtype).mT if layout == "nt" else drawn((*batch, k, n), a.dtype)
    out = warploom.matmul(a, b)
    expect(name, out, a, b)
    weights = [b] if batch else copies(b)
    rust = ((len(weights) - 1) * b.nbytes, dtype, layout, sizes)
    stock: Any = torch._int_mm if dtype == "i8" else torch.matmul
    peers = {"PyTorch": rotating(lambda b: stock(a, b, out=out), weights)}
    if dtype not in ("f32", "f64"):
        return Race(name, rotating(lambda b: warploom.matmul(a, b, out=out), weights), peers, rust)
    x, y, arrays = a.numpy(), out.numpy(), [b.numpy() for b in weights]
    peers["NumPy"] = rotating(lambda b: np.matmul(x, b, out=y), arrays)
    return Race(name, rotating(lambda b: warploom.matmul(x, b, out=y), arrays), peers, rust)


def quantized(format: str, m: int, n: int, k: int) -> Race:
    """PyTorch has a kernel for int4. The other formats race its product with the weight in bf16."""
    name = f"{m}x{n}x{k} {format}"
    x, plain = drawn((m, k), torch.bfloat16), drawn((n, k), torch.bfloat16)
    weight = warploom.quantize(plain, format)
    expect(name, warploom.linear(x, weight), x, weight.dequantize().T)
    weights = copies(weight)
    ours = rotating(lambda weight: warploom.linear(x, weight), weights)
    rust = ((len(weights) - 1) * weight.nbytes, "bf16", format, f"{m}x{n}x{k}")
    if format != "int4":
        stock = rotating(lambda plain: torch.nn.functional.linear(x, plain), copies(plain))
        return Race(name, ours, {"PyTorch": stock}, rust)
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    scales = drawn((k // GROUP, n, 2), torch.bfloat16)
    stock = rotating(lambda codes: torch._weight_int4pack_mm_for_cpu(x, codes, GROUP, scales), copies(codes))
    return Race(name, ours, {"PyTorch": stock}, rust)


def one_more_row(n: int, k: int, m: int) -> Race:
    """Races int4 for `m` rows against itself for one row fewer."""
    x, weights = drawn((m, k), torch.bfloat16), int4_weights(n, k)
    ours, fewer = (rotating(partial(warploom.linear, x), weights) for x in (x, x[1:]))
    return Race(f"{m}x{n}x{k} int4", ours, {f"{m - 1} rows": fewer})


@cache
def int4_weights(n: int, k: int) -> list[Any]:
    return copies(warploom.quantize(drawn((n, k), torch.bfloat16), "int4"))


def llama_layer(ggml: Any, format: str, m: int, hidden: int, inner: int) -> Race:
    """The three shapes of product in a layer, with the same bytes and f32 activations for both sides."""
    import gguf

    name, kind = f"{m} rows, {hidden} and {inner} wide, {format}", gguf.GGMLQuantizationType[format]
    ggml.release()
    ours: list[Call] = []
    theirs: list[Call] = []
    shapes = (hidden, hidden), (inner, hidden), (hidden, inner)
    for n, k in shapes:
        # Quantising is slow, so the rows repeat.
        blocks = np.tile(ggml.quantize(drawn((64, k), torch.float32).numpy(), kind), (n // 64, 1))
        with tempfile.TemporaryDirectory() as folder:
            writer = gguf.GGUFWriter(f"{folder}/weight.gguf", "llama")
            writer.add_tensor("weight", blocks, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            weight = warploom.load_quantized(f"{folder}/weight.gguf", "weight")
        x, count = drawn((m, k), torch.float32), int(ROTATED_BYTES / 2 // blocks.nbytes) + 1
        multiply = partial(warploom.linear, x, activations="int8", out=torch.empty(m, n))
        products = [ggml.product(x.numpy(), blocks, kind) for _ in range(count)]
        plain = torch.from_numpy(gguf.dequantize(blocks[-64:], kind))
        for result in multiply(weight), torch.from_numpy(products[0][1]):
            expect(name, result[:, -64:], x, plain.T)
        ours.append(rotating(multiply, [copy.deepcopy(weight) for _ in range(count)]))
        theirs.append(rotating(lambda product: product[0](), products))
    rust = (int(ROTATED_BYTES / 2), "f32", f"{format}+i8", *(f"{m}x{n}x{k}" for n, k in shapes))
    peers: dict[str, Call] = {"llama.cpp": lambda: [call() for call in theirs]}
    return Race(name, lambda: [call() for call in ours], peers, rust)


def gpt2(dtype: str, tokens: int) -> Race:
    """A forward pass of the whole model, which has random weights."""
    name, (stock, ours) = f"GPT-2, {dtype}, {tokens} tokens", gpt2_pair(TYPES[dtype])
    ids = torch.randint(stock.config.vocab_size, (1, tokens))
    got, want = (model(ids).logits.float() for model in (ours, stock))
    if not (got - want).abs().max() < 0.05 * want.abs().max():
        raise SystemExit(f"a wrong result for {name}")
    return Race(name, lambda: ours(ids), {"PyTorch": lambda: stock(ids)})


@lru_cache(1)
def gpt2_pair(dtype: torch.dtype) -> tuple[Any, Any]:
    """The stock model and an accelerated copy."""
    import transformers

    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(dtype).eval()
    ours = copy.deepcopy(stock)
    warploom.torch.accelerate(ours)
    return stock, ours


def races(generator: random.Random, ggml: Any) -> Iterator[tuple[str, Callable[[], Race]]]:
    """Each race's row of the table, and what sets it up."""

    def shape(rows: tuple[int, int]) -> tuple[int, int, int]:
        m = round(rows[0] * (rows[1] / rows[0]) ** generator.random())
        n, k = (GROUP * generator.randint(6, 12 if m > 128 else 32) for _ in range(2))
        return m, n, k

    for dtype, rows, layout in itertools.product(TYPES, ROWS, ("nt", "nn")):
        yield dtype, partial(dense, dtype, shape(rows), layout)
    for rows in ROWS[:3] * 2:
        yield "int4 weights", partial(quantized, "int4", *shape(rows))
    for format, rows in itertools.product(("mxfp4", "int8", "fp8"), ROWS[:3]):
        yield f"{format} weights, against bf16", partial(quantized, format, *shape(rows))
    _, n, k = shape(ROWS[0])
    for m in range(5, 35):
        yield "One more row of int4, from 4 to 34", partial(one_more_row, n, k, m)
    for side, dtype in itertools.product((2, 3, 4, 8, 16), ("f32", "f64")):
        yield "Batches of 2x2 to 16x16", partial(dense, dtype, (250_000 // side**2, side, side, side), "nn")
    for k in (3, 64):
        yield "Row-wise dot products", partial(dense, "f64", (500_000 // k, 1, 1, k), "nn")
    for side in (3, 16):
        yield "Tall and thin", partial(dense, "f64", (1_500_000 // side, side, side), "nn")
    yield "One 3x3 product", partial(dense, "f64", (3, 3, 3), "nn")
    hidden, inner = 256 * generator.randint(8, 12), 256 * generator.randint(22, 32)
    for format, m in itertools.product(("Q4_0", "Q4_K", "Q8_0") if ggml else (), (1, 8, 128)):
        yield f"{format}, against llama.cpp", partial(llama_layer, ggml, format, m, hidden, inner)
    for dtype, tokens in itertools.product(("f32", "bf16"), (1, 128)):
        yield "GPT-2", partial(gpt2, dtype, tokens)


class RestedCalls(Calls):
    """Times a product with its own threads awake, as they are in a model, and the other sides' asleep."""

    call_seconds = 0.0

    def before(self) -> None:
        time.sleep(0.002)
        if self.call_seconds < WAKING_SECONDS:
            self.call()


class RustCalls(Turn):
    """The same for the calls that `child`, a process of the example `timed_turns`, makes and times."""

    def __init__(self, child: "subprocess.Popen[str]") -> None:
        self._child = child
        self.call_seconds = min(self._time(1) for _ in range(3))
        self._count = max(1, round(TURN_SECONDS / self.call_seconds))
        self.seconds = self._count * self.call_seconds

    def _time(self, *counts: int) -> float:
        """The seconds of one call, in the last of some runs of these `counts`."""
        assert self._child.stdin and self._child.stdout
        print(*counts, sep="\n", file=self._child.stdin, flush=True)
        return [float(self._child.stdout.readline()) / count for count in counts][-1]

    def take(self, repeats: int = 1) -> Reading:
        time.sleep(0.002)
        seconds = self._time(*[1] * (self.call_seconds < WAKING_SECONDS), repeats * self._count)
        return lambda: seconds


def run(race: Race, rounds: int, rust: Path | None) -> dict[str, float]:
    """Prints the median times, and gives the median of the fastest peer's time over ours, from each language."""
    with ExitStack() as stack:
        ours: dict[str, Turn] = {"Python": RestedCalls(race.ours, TURN_SECONDS)}
        if rust and race.rust:
            command, pipe = [*map(str, (rust.resolve(), *race.rust))], subprocess.PIPE
            child = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            ours["Rust"] = RustCalls(child)
        peers = {name: RestedCalls(call, TURN_SECONDS) for name, call in race.peers.items()}
        times = take_turns(ours | peers, rounds)
    peer = times.fastest(peers)
    ratios = {language: times.ratio(peer, language) for language in ours}
    cells = [f"{name} {times.microseconds(name):9.1f} µs {ratio:5.2f}" for name, ratio in ratios.items()]
    print(f"{race.name:<38}{peer:>9} {times.microseconds(peer):9.1f} µs", *cells, sep="   ", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="a regular expression for the rows of the table")
    parser.add_argument("--ggml", type=Path, help="the folder with a native build's libggml-cpu.so")
    parser.add_argument("--rust", type=Path, help="a release build of the example timed_turns")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    ggml = options.ggml and importlib.import_module("ggml").Ggml(options.ggml, THREADS)
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    print(f"{THREADS} threads, NumPy {np.__version__} with {blas}, PyTorch {torch.__version__}")
    rows: dict[str, list[dict[str, float]]] = {}
    for group, set_up in races(random.Random(options.seed), ggml):
        if re.search(options.only, group):
            rows.setdefault(group, []).append(run(set_up(), options.rounds, options.rust))
    print("\n| Products | Python: geometric mean, worst | Rust |\n|---|---|---|")
    for group, shapes in rows.items():
        columns = [[each[language] for each in shapes if language in each] for language in ("Python", "Rust")]
        cells = [
            f"{statistics.geometric_mean(each):.2f}, {min(each):.2f}" if each else "" for each in columns
        ]
        print(f"| {' | '.join([group, *cells])} |")


if __name__ == "__main__":
    main()
