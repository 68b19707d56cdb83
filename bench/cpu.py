"""Times the suite's `cpu` group against NumPy's OpenBLAS, by the method in docs/cpu.md.

It needs numpy, ml_dtypes and warploom. Both sides use every core that the process may: choose them with taskset.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

import warploom

TYPES = {"f32": np.float32, "f64": np.float64, "bf16": ml_dtypes.bfloat16, "i8": np.int8}
# OpenBLAS's kernels, with the processor's feature that each needs. Its own choice is tried too.
KERNELS = {"Haswell": "avx2", "SkylakeX": "avx512bw"}
ROTATED_BYTES = 200e6
TURN_SECONDS = 0.01
MEBIBYTE = 1 << 20

Result = TypeVar("Result")


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    dtype: str
    layout: str

    @property
    def has_peer(self) -> bool:
        """NumPy has no fast product of the other types, which are raced against Warploom's own f32."""
        return self.dtype in ("f32", "f64")

    def operands(self, make: Callable[[tuple[int, int]], Any]) -> list[Any]:
        shapes = zip([(self.m, self.k), (self.k, self.n)], self.layout, strict=True)
        return [make((y, x)).T if letter == "t" else make((x, y)) for (x, y), letter in shapes]


def contender(problem: Problem, dtype: str, matmul: Callable[..., Any]) -> Callable[[], float]:
    """Checks one side, and gives the function that times a turn of it in seconds a call."""
    generator = np.random.default_rng(0)
    scale = 20 if dtype == "i8" else 1
    a, b = problem.operands(
        lambda shape: (scale * generator.standard_normal(shape, np.float32)).astype(TYPES[dtype])
    )
    out = matmul(a, b)
    expected = np.einsum("k,kn->n", a[-1].astype(np.float64), b.astype(np.float64))
    if not np.abs(out[-1].astype(np.float64) - expected).max() < 0.01 * np.abs(expected).max():
        raise SystemExit(f"a wrong result for {problem}")
    count = min(256, int(ROTATED_BYTES // (a.nbytes + b.nbytes + out.nbytes)) + 1)
    sets = itertools.cycle([[x.copy("K") for x in (a, b, out)] for _ in range(count)])

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for a, b, out in itertools.islice(sets, calls):
            matmul(a, b, out=out)
        return (time.perf_counter() - start) / calls

    calls = int(TURN_SECONDS / timed(1)) + 1

    def turn() -> float:
        # A short product is timed with its threads awake, and the other side's asleep.
        if calls > 1:
            timed(1)
        return timed(calls)

    return turn


def peer_seconds(problems: list[Problem]) -> list[float]:
    turns = (contender(problem, problem.dtype, np.matmul) for problem in problems)
    return [min(turn() for _ in range(5)) for turn in turns]


def race(problem: Problem, rounds: int) -> tuple[float, float, float]:
    """The median seconds of each side, and the median of the other side's time over ours."""
    other = (problem.dtype, np.matmul) if problem.has_peer else ("f32", warploom.matmul)
    turns = [contender(problem, problem.dtype, warploom.matmul), contender(problem, *other)]
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side in random.sample([0, 1], 2):
            times[side].append(turns[side]())
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    return statistics.median(times[0]), statistics.median(times[1]), statistics.median(ratios)


def spare_bytes(problem: Problem) -> int:
    """A whole process's peak memory, less the operands and the output."""
    a, b = problem.operands(lambda shape: np.ones(shape, TYPES[problem.dtype]))
    held = a.nbytes + b.nbytes + warploom.matmul(a, b).nbytes
    return int(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held)


def in_process(kernel: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """OpenBLAS reads its settings once, as it is loaded."""
    os.environ.pop("OPENBLAS_CORETYPE", None)
    if kernel in KERNELS:
        os.environ["OPENBLAS_CORETYPE"] = kernel
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", type=Path, default=Path(__file__).with_name("suite.csv"))
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    rows = [row for row in csv.DictReader(options.suite.read_text().splitlines()) if row["group"] == "cpu"]
    problems = [Problem(int(x["m"]), int(x["n"]), int(x["k"]), x["dtype"], x["layout"]) for x in rows]

    threads, about = len(os.sched_getaffinity(0)), Path("/proc/cpuinfo").read_text()
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    # Idle OpenBLAS threads spin for 2^21 cycles, about as long as Warploom's, and not through the next turn.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "21"
    model = about.partition("model name")[2].splitlines()[0].strip("\t :")
    print(f"{model}, {threads} threads, NumPy {np.__version__}")

    raced = [problem for problem in problems if problem.has_peer]
    kernels = ["default", *(kernel for kernel, feature in KERNELS.items() if feature in about.split())]
    seconds = {name: dict(zip(raced, in_process(name, peer_seconds, raced), strict=True)) for name in kernels}
    ratios = []
    print(f"{'problem':<24}{'GOP/s':>8}  {'against':<18}{'GOP/s':>8}{'ratio':>7}{'spare MiB':>11}")
    for problem in problems:
        _, kernel = min((seconds[name].get(problem, 0), name) for name in kernels)
        ours, theirs, ratio = in_process(kernel, race, problem, options.rounds)
        ratios += [ratio] * problem.has_peer
        spare = in_process(kernel, spare_bytes, problem) / MEBIBYTE
        name = f"{problem.m}x{problem.n}x{problem.k} {problem.dtype} {problem.layout}"
        work = 2e-9 * problem.m * problem.n * problem.k
        other = f"OpenBLAS {kernel}" if problem.has_peer else "Warploom f32"
        print(f"{name:<24}{work / ours:8.1f}  {other:<18}{work / theirs:8.1f}{ratio:7.2f}{spare:11.0f}")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"against OpenBLAS: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
