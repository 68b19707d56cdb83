"""The products that the Python benchmarks time: as text, as rows of a suite, and drawn at random."""

import csv
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

SUITE = Path(__file__).with_name("suite.csv")
BYTES = {"bf16": 2, "f16": 2, "f32": 4, "tf32": 4, "f64": 8, "i8": 1, "e4m3": 1, "e5m2": 1}


@dataclass(frozen=True)
class Problem:
    """One product. Its text, such as `8x512x4096x1024 bf16 nt form=grouped weight=int4`, is that of `parse`."""

    m: int
    #: The columns of B. A gated activation leaves half as many.
    n: int
    k: int
    #: The matrices of B, which for groups are the experts.
    batch: int = 1
    #: The type of A, and of a B that is not quantised. Beside e5m2, B holds e4m3.
    dtype: str = "bf16"
    #: A letter for A and one for B: `n` is stored as written, and `t` transposed.
    layout: str = "nt"
    #: `batched`; `broadcast`, for one A with a batch of B; `grouped`; `k-grouped`; `gathered`; `siblings`; `sum`,
    #: with an adapter; or `quantize`, for no product but `quantize_activations` of A.
    form: str = ""
    #: The format of a quantised B, perhaps followed by the size of a group and by `z` for zero points: `int4/32/z`.
    weight: str = ""
    #: What a scale covers: a `tensor`, a `row`, a `span` of 128 in a row, or a span of A and a `block` of B.
    scales: str = ""
    #: Steps joined by `+`: `bias`, then `add` or `accumulate`, and then an activation or another ending.
    epilogue: str = ""
    #: `constant_weight`, `batch_invariant`, `f32-output` or `fp8-activations`.
    option: str = ""
    #: The unused elements after each stored row of A and B.
    spare: int = 0

    def __str__(self) -> str:
        sizes = [self.batch] * (self.batch > 1) + [self.m, self.n, self.k]
        named = [f"{it.name}={value}" for it in fields(self)[6:] if (value := getattr(self, it.name))]
        return " ".join(["x".join(map(str, sizes)), self.dtype, self.layout, *named])

    @staticmethod
    def parse(text: str) -> "Problem":
        sizes, dtype, layout, *words = text.split()
        *batch, m, n, k = map(int, sizes.split("x"))
        named: dict[str, Any] = dict(word.split("=") for word in words)
        named["spare"] = int(named.get("spare", 0))
        return Problem(m, n, k, math.prod(batch), dtype, layout, **named)

    @property
    def steps(self) -> list[str]:
        return self.epilogue.split("+") if self.epilogue else []

    @property
    def is_batched(self) -> bool:
        return self.form in ("batched", "broadcast")

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k * (self.batch if self.is_batched else 1)

    def elements(self) -> tuple[int, int, int]:
        """How many A, B and the sums have."""
        a = self.m * self.k * (self.batch if self.form == "batched" else 1)
        b = self.k * self.n * (1 if self.form == "k-grouped" else self.batch)
        return a, b, self.m * self.n * (1 if self.form == "grouped" else self.batch)

    def suite_row(self) -> dict[str, Any] | None:
        """The row that stands for it in a suite, if one does and cuBLASLt is its peer there."""
        is_scaled = self.scales == "block" and self.layout == "nt" and not self.form
        is_plain = not self.scales and self.form in ("", "batched") and self.dtype != "e5m2"
        if self.weight or self.option or self.spare or not (is_plain or is_scaled):
            return None
        if not {*self.steps} <= {"bias", "add", *ACTIVATIONS}:
            return None
        columns = ["batch", "m", "n", "k", "dtype", "layout", "epilogue"]
        return {"group": "fp8" if is_scaled else "wide"} | {name: getattr(self, name) for name in columns}


ACTIVATIONS = ["relu", "gelu", "gelu-tanh", "silu", "swiglu", "geglu"]
#: What the name of a suite's group, alone or before a hyphen, says of its rows.
_GROUPS: dict[str, dict[str, Any]] = {
    "int4": {"weight": "int4"},
    "fp8": {"scales": "block"},
    "grouped": {"form": "grouped"},
}


def suite(groups: Sequence[str], path: Path = SUITE) -> list[Problem]:
    """The rows of these `groups` in the suite at `path`, which has the columns of the one in this folder."""
    problems = []
    for row in csv.DictReader(path.read_text("utf-8").splitlines()):
        if row["group"] in groups:
            m, n, k, batch = (int(row[size]) for size in ("m", "n", "k", "batch"))
            form = "batched" if batch > 1 else ""
            problem = Problem(m, n, k, batch, row["dtype"], row["layout"], form, epilogue=row["epilogue"])
            problems.append(replace(problem, **_GROUPS.get(row["group"].partition("-")[0], {})))
    return problems


# Random problems. Each entry of a list is drawn as often as it stands there.

_TYPES = ["bf16"] * 6 + ["f16"] * 2 + ["f32"] * 3 + ["tf32", "f64", "i8"] * 2 + ["e4m3"]
_LAYOUTS = ["nt"] * 4 + ["nn"] * 2 + ["tn", "tt"]
_EPILOGUES = ["bias", "bias", "add", "bias+add", "bias+relu", "bias+gelu", "bias+gelu-tanh", "silu", "swiglu"]
_EPILOGUES += ["bias+geglu", "accumulate", "bias+saved-gelu", "gelu-slope", "add+row-squares", "logsumexp"]
_EXPERT_WEIGHTS = ["int4", "int4", "int4/32", "int8", "fp8", "mxfp4", "nvfp4", "q4_k"]
_WEIGHTS = [*_EXPERT_WEIGHTS, "int4/128/z", "int4/64/z", "int4/-1", "int8/-1", "int8/32/z", "fp8/-1", "q8_0"]
_WEIGHTS += ["q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
#: The most operations in 16 bits, which take a large card about a millisecond, and the most bytes before quantising.
_MOST_OPERATIONS, _MOST_BYTES = 7e11, 850e6
_SLOWNESS = {"f32": 10, "f64": 10, "tf32": 2}


class _Draw(random.Random):
    def problem(self) -> Problem:
        kinds = {self.dense: 48, self.quantized: 17, self.scaled: 12, self.grouped: 10, self.joint: 6}
        kinds |= {self.invariant: 4, self.activations: 3}
        unsized = self.choices([*kinds], [*kinds.values()])[0]()
        while True:
            problem = self.sized(unsized)
            is_quick = problem.operations * _SLOWNESS.get(problem.dtype, 1) <= _MOST_OPERATIONS
            if is_quick and sum(problem.elements()) * max(2, BYTES[problem.dtype]) <= _MOST_BYTES:
                return problem

    def maybe(self, chance: float, *choices: str) -> str:
        return self.choice(choices) if self.random() < chance else ""

    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """A size whose logarithm is uniform, rounded up to `multiple`."""
        return math.ceil(round(least * (most / least) ** self.random()) / multiple) * multiple

    def dense(self) -> Problem:
        dtype, layout = self.choice(_TYPES), self.choice(_LAYOUTS)
        if BYTES[dtype] == 1:
            return Problem(0, 0, 0, 1, dtype, layout, epilogue=self.maybe(0.3, "bias"))
        form, epilogue = self.maybe(0.17, "batched", "batched", "broadcast"), self.maybe(0.35, *_EPILOGUES)
        option = self.maybe(0.1, "f32-output") if BYTES[dtype] == 2 and not epilogue else ""
        spare = self.choice([1, 8, 24, 64]) if self.random() < 0.08 else 0
        return Problem(0, 0, 0, 1, dtype, layout, form, epilogue=epilogue, option=option, spare=spare)

    def quantized(self) -> Problem:
        dtype, weight = self.choice(["bf16", "bf16", "f16"]), self.choice(_WEIGHTS)
        may_round = weight in ("int4", "fp8", "int4/-1", "fp8/-1")
        option = self.maybe(0.4, "constant_weight", "fp8-activations" if may_round else "")
        epilogue = self.maybe(0.3, "bias", "add", "bias+gelu", "swiglu")
        return Problem(0, 0, 0, 1, dtype, weight=weight, epilogue=epilogue, option=option)

    def scaled(self) -> Problem:
        scales = self.choice(["tensor", "row", "block", "block", "span"])
        dtype = self.choice(["e4m3", "e4m3", "e5m2", "i8"]) if scales in ("tensor", "row") else "e4m3"
        return Problem(0, 0, 0, 1, dtype, scales=scales, epilogue=self.maybe(0.3, "bias", "add", "swiglu"))

    def grouped(self) -> Problem:
        rows = Problem(0, 0, 0, form="grouped", epilogue=self.maybe(0.3, "bias", "swiglu"))
        plain = replace(rows, layout=self.choice(["nt", "nn"]))
        quantized = replace(rows, weight=self.choice(_EXPERT_WEIGHTS))
        scaled = replace(rows, dtype="e4m3", scales=self.choice(["row", "block"]))
        return self.choice(
            [plain, plain, quantized, quantized, scaled, Problem(0, 0, 0, 1, "bf16", "tn", "k-grouped")]
        )

    def joint(self) -> Problem:
        form = self.choice(["gathered", "siblings", "sum"])
        return Problem(0, 0, 0, form=form, epilogue="" if form == "siblings" else self.maybe(0.3, "bias"))

    def invariant(self) -> Problem:
        return Problem(0, 0, 0, weight=self.maybe(0.4, "int4", "int8", "mxfp4"), option="batch_invariant")

    def activations(self) -> Problem:
        return Problem(0, 0, 0, form="quantize", scales=self.choice(["row", "span"]))

    def sized(self, problem: Problem) -> Problem:
        """`problem` with sizes: mostly those of a model's layer, and otherwise a long sum or anything."""
        size, batch, multiple = self.size, 1, self.choice([1, 8, 16, 64])
        is_dense = not (
            problem.form or problem.weight or problem.scales or problem.option == "batch_invariant"
        )
        shape = self.choices(["layer", "long", "any"], [5, 1, 4])[0] if is_dense else "layer"
        if problem.is_batched:
            batch, multiple = size(2, 16384), min(multiple, 16)
            m, n, k = size(1, 2048, multiple), size(2, 2048, multiple), size(2, 1024, multiple)
        elif problem.form == "grouped":
            batch, m, n, k = (
                2 ** self.randint(2, 8),
                size(8, 32768),
                size(512, 8192, 128),
                size(512, 8192, 256),
            )
        elif problem.form == "k-grouped":
            batch, m, n = 2 ** self.randint(2, 7), size(512, 8192, 128), size(512, 8192, 128)
            k = size(32 * batch, 65536, 16)
        elif problem.form == "quantize":
            m, n, k = size(64, 16384), 1, size(512, 32768, 128)
        elif shape == "layer":
            m, n = size(1, 16384, self.choice([1, 8])), size(512, 32768, 128 if problem.scales else 64)
            k = size(512, 16384, 256 if problem.weight else 128)
        elif shape == "long":
            m, n, k = size(4, 512, multiple), size(4, 512, multiple), size(4096, 2**20, 16)
        else:
            m, n, k = (size(4, 16384, multiple) for _ in range(3))
        if BYTES[problem.dtype] == 1:
            # PyTorch takes bytes only in stored rows of whole vectors.
            m, n, k = (m if problem.layout[0] == "n" else m + -m % 32), n + -n % 16, k + -k % 16
        if problem.epilogue.endswith("glu"):
            n += -n % (256 if problem.scales else 2)
        return replace(problem, m=m, n=n, k=k, batch=batch)


def drawn(count: int, seed: int) -> list[Problem]:
    """`count` random problems of every form, type, layout, weight format, kind of scale, epilogue and option."""
    draw = _Draw(seed)
    return [draw.problem() for _ in range(count)]
