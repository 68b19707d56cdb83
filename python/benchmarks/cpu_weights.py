"""Times one token through a 4096 x 4096 weight on the CPU: in bf16, and in each quantised format.

Each contender rotates through 200 MB of copies, so its weight comes from memory, as a model's does. They take
turns, and a ratio is the median over the rounds of a contender's time divided by that of bf16.
"""

import copy
import statistics
import time
from typing import Any

import ml_dtypes
import numpy as np

import warploom

SIZE = 4096
ROTATED_BYTES = 200_000_000
ROUNDS = 30


def milliseconds(x: Any, weights: list[Any]) -> float:
    start = time.perf_counter()
    for weight in weights:
        warploom.linear(x, weight)
    return 1e3 * (time.perf_counter() - start) / len(weights)


def main() -> None:
    generator = np.random.default_rng(0)
    x, plain = (
        generator.standard_normal((rows, SIZE), np.float32).astype(ml_dtypes.bfloat16) for rows in (1, SIZE)
    )
    weights: dict[str, Any] = {"bf16": plain}
    for format in ("int4", "mxfp4", "int8", "fp8"):
        weights[format] = weight = warploom.quantize(plain, format)
        got, want = (warploom.linear(x, each, out_dtype="f32") for each in (weight, weight.dequantize()))
        if not np.abs(got - want).max() < 1e-4 * np.abs(want).max():
            raise SystemExit(f"a wrong result for {format}")

    copies = {
        name: [copy.deepcopy(w) for _ in range(ROTATED_BYTES // w.nbytes + 1)] for name, w in weights.items()
    }
    rounds = [{name: milliseconds(x, copies[name]) for name in copies} for _ in range(ROUNDS)]
    for name in copies:
        taken = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["bf16"] for times in rounds)
        print(f"{name:<6}{taken:>7.2f} ms{ratio:>7.2f} of bf16's time")


if __name__ == "__main__":
    main()
