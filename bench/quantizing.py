"""Times quantising a whole weight on a CUDA device and dequantising it, the host's share included."""

from functools import partial

import torch
from method import Calls, race

import warploom

WEIGHT = (28672, 4096)
ROUNDS = 5


def main() -> None:
    print(f"a weight of {WEIGHT}: ms to quantise, to dequantise")
    plain = torch.randn(WEIGHT, device="cuda", dtype=torch.bfloat16)
    for name, group in [("int4", 128), ("int4", 32), ("int8", 128), ("fp8", -1), ("mxfp4", 32)]:
        quantize = partial(warploom.quantize, plain, name, group)
        turns = {"there": Calls(quantize, 0, "cuda"), "back": Calls(quantize().dequantize, 0, "cuda")}
        times = race(turns, ROUNDS)
        print(name, group, *(f"{times.microseconds(way) / 1e3:.2f}" for way in turns))


if __name__ == "__main__":
    main()
