"""Times seeded random problems of every kind beside the fastest peer and the floor, and lists the worst first.

docs/benchmark.md has the method. A ratio is the peer's time over Warploom's. The exit status is 1 if a product failed.
"""

import argparse
import csv
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import problems
import sides
import torch
from method import SUSTAINED, TURN_SECONDS, Calls, Graph, Times, Turn, machine, race
from operands import Operands, Set, moved_bytes
from problems import Problem
from sides import Side

from warploom import _native

#: An H100's operations in a second, and its bytes. In planes, f32 takes three multiplies of f16.
RATES = {"bf16": 989e12, "f16": 989e12, "tf32": 494e12, "f32": 330e12, "f64": 67e12}
BYTE_RATE, BANDWIDTH = 1979e12, 3.35e12
#: A peer leaves the race if its first turn takes this multiple of another peer's.
HOPELESS = 1.3
#: A ratio within this share of its bar gets `CLOSE_ROUNDS` times as many rounds.
CLOSE, CLOSE_ROUNDS = 0.06, 3
#: What a call raises when it refuses a problem or fails.
FAILURES = ArithmeticError, RuntimeError, TypeError, ValueError


@dataclass
class Result:
    problem: str
    #: Whether Warploom was called from `Python` or, by `warploom bench`, from `Rust`.
    caller: str = "Python"
    microseconds: float = 0
    floor: float = 0
    #: The peer that leaves the least margin over its bar, if PyTorch has any.
    peer: str = ""
    ratio: float = 0
    bar: float = sides.SAME_WORK
    plan: str = ""
    #: The microseconds under each further plan that was asked for.
    other_plans: dict[str, float] = field(default_factory=dict)
    #: Why each peer that was left out was.
    refusals: dict[str, str] = field(default_factory=dict)
    failure: str = ""

    @property
    def margin(self) -> float:
        return self.ratio / self.bar

    def __str__(self) -> str:
        if self.failure:
            return f"FAILED {self.problem}: {self.failure}"
        ratio = f"{self.ratio:6.3f}" if self.peer else "     -"
        peer = f"{self.peer} {self.ratio * self.microseconds:.1f}" if self.peer else "no peer"
        return f"{ratio} {self.problem:<70}{self.microseconds:8.1f} µs, floor {self.floor:.1f}, {peer}"

    def with_plans(self) -> str:
        others = [f"{time:8.1f} µs {plan}" for plan, time in self.other_plans.items()]
        return "\n       ".join(filter(None, [str(self), self.plan, *others]))


def plans(side: Side, x: Set, others: int) -> list[str]:
    """The plan of Warploom's `side` for the set `x`, and the planner's best `others`. Siblings tell none."""
    found: list[str] = []

    def ask(framework: Any, request: Any) -> None:
        found.extend(_native.plans(framework, request, others))

    with mock.patch.object(_native, "product", ask):
        side.call(x)
    return found


def rivals(problem: Problem, x: Set, options: argparse.Namespace) -> list[Side]:
    """Warploom under each plan that is to be timed beside its default."""
    if problem.form == "quantize":
        return []
    candidates = plans(sides.ours(problem), x, options.candidates)[1:] if options.candidates else []
    return [sides.ours(problem, plan) for plan in options.plan + candidates]


def compile_ahead(options: argparse.Namespace, problem: Problem) -> None:
    """Fills the caches on disk. Whatever goes wrong here does so again when the problem is timed."""
    with suppress(*FAILURES):
        operands = Operands(problem, options.device, rotates=False)
        own = [*sides.peers(operands)] if problem.option == "batch_invariant" else []
        [x] = operands.sets()
        for side in [sides.ours(problem), *own, *rivals(problem, x, options)]:
            with suppress(*FAILURES):
                # A captured call may take another kernel than the first.
                Graph(side.call, [(x,)], seconds=0)
    # The processes share the card.
    torch.cuda.empty_cache()


def load_ahead(options: argparse.Namespace, problem: Problem) -> None:
    """Plans the problem and loads its kernels, which threads can do side by side."""
    with suppress(*FAILURES):
        sides.ours(problem).call(*Operands(problem, options.device, rotates=False).sets())


def measure(problem: Problem, options: argparse.Namespace) -> Result:
    torch.backends.cuda.matmul.allow_tf32 = problem.dtype == "tf32"
    operands = Operands(problem, options.device, rotates=options.device != "cpu")
    ours, peers = sides.ours(problem), [*sides.peers(operands)]
    sets, result = operands.sets(), Result(str(problem))
    others, check = rivals(problem, sets[0], options), sides.Check(problem, sets[0])

    def qualified(side: Side) -> Turn:
        check.expect_right(side)
        if options.device == "cpu":
            return Calls(partial(side.call, sets[0]), TURN_SECONDS)
        return Graph(side.call, [(x,) for x in sets])

    turns = {ours.name: qualified(ours)}
    for side in peers + others:
        try:
            turns[side.name] = qualified(side)
        except FAILURES as refusal:
            result.refusals[side.name] = str(refusal)[:300]
    bars = {side.name: side.bar for side in peers if side.name in turns}
    least = min((turns[name].call_seconds / bar for name, bar in bars.items()), default=0)
    for name in [name for name, bar in bars.items() if turns[name].call_seconds / bar > HOPELESS * least]:
        del turns[name], bars[name]

    def judge(times: Times) -> None:
        result.microseconds = times.microseconds(ours.name)
        result.other_plans = {
            side.name: times.microseconds(side.name) for side in others if side.name in turns
        }
        if bars:
            result.peer = min(bars, key=lambda name: times.microseconds(name) / bars[name])
            result.ratio, result.bar = times.ratio(result.peer, ours.name), bars[result.peer]

    judge(
        times := race(turns, options.rounds, SUSTAINED) if options.sustained else race(turns, options.rounds)
    )
    if abs(result.margin - 1) < CLOSE and not options.sustained:
        more = race(turns, (CLOSE_ROUNDS - 1) * options.rounds)
        judge(Times({name: times[name] + more[name] for name in turns}))
    rate = BYTE_RATE if problem.option == "fp8-activations" else RATES.get(problem.dtype, BYTE_RATE)
    result.floor = 1e6 * max(problem.operations / rate, moved_bytes(problem, options.device) / BANDWIDTH)
    if result.ratio < 1 or others:
        result.plan = "".join(plans(ours, sets[0], 0))
    return result


def through_python(chosen: list[Problem], options: argparse.Namespace) -> Iterator[Result]:
    with ThreadPoolExecutor() as threads:
        threads.map(partial(load_ahead, options), chosen)
    for problem in chosen:
        try:
            yield measure(problem, options)
        except FAILURES as failure:
            yield Result(str(problem), failure=f"{type(failure).__name__}: {failure}"[:500])
        # After a fault on the device, this ends the run.
        torch.get_device_module(options.device).synchronize()


def through_rust(chosen: list[Problem], options: argparse.Namespace) -> Iterator[Result]:
    """Lets the command race the problems that a suite can list against cuBLASLt at its best."""
    # Problems of one type share the command's operands, if they come together.
    listed = [(it, row) for it in sorted(chosen, key=lambda it: it.dtype) if (row := it.suite_row())]
    if not listed:
        return
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as suite:
        writer = csv.DictWriter(suite, [*listed[0][1]])
        writer.writeheader()
        writer.writerows(row for _, row in listed)
        suite.flush()
        flags = ["--json", "--device", options.device, "--rounds", str(options.rounds)]
        run = subprocess.run(
            [options.command, "bench", suite.name, *flags], stdout=subprocess.PIPE, check=False
        )
    for (problem, _), found in zip(listed, json.loads(run.stdout)["results"], strict=True):
        time, ratio = 1e6 * (found["seconds"] or 0), found["ratio"] or 0
        floor, peer = time * (found["fraction_of_bound"] or 0), "cuBLASLt" if ratio else ""
        plan, failure = found["plan"] or "", found["error"] or ""
        yield Result(str(problem), "Rust", time, floor, peer, ratio, plan=plan, failure=failure)


def kind_of(result: Result) -> str:
    """The row of the summary that counts `result`."""
    problem = Problem.parse(result.problem)
    kinds = {
        "From Rust, against cuBLASLt": result.caller == "Rust",
        "`quantize_activations`, against a bare cast": problem.form == "quantize",
        "`batch_invariant`, against the default": problem.option == "batch_invariant",
        "Groups": problem.form.endswith("grouped"),
        "Quantised weights": problem.weight,
        "Scales": problem.scales,
        "Batches": problem.is_batched,
        "Gathered rows, siblings and sums": problem.form,
        "Plain bf16 and f16": problems.BYTES[problem.dtype] == 2,
        f"Plain {problem.dtype}": True,
    }
    return next(kind for kind, holds in kinds.items() if holds)


def report(results: list[Result], worst: int) -> None:
    raced = sorted((result for result in results if result.peer), key=lambda result: result.margin)
    print("\nThe worst first, by the ratio over its bar")
    for result in [result for result in results if result.failure] + raced[:worst]:
        print(result.with_plans())
    print(
        "\n| Products | Count | Geometric mean | Worst | Below the bar | Share of the floor |\n|---|---|---|---|---|---|"
    )
    kinds = {kind: [x for x in raced if kind_of(x) == kind] for kind in sorted({*map(kind_of, raced)})}
    for kind, some in (kinds | {"All": raced}).items() if raced else []:
        ratios, shares = [x.ratio for x in some], [x.floor / x.microseconds for x in some]
        figures = (
            f"{statistics.geometric_mean(ratios):.2f} | {min(ratios):.2f} | {sum(x.margin < 1 for x in some)}"
        )
        print(f"| {kind} | {len(some)} | {figures} | {statistics.geometric_mean(shares):.2f} |")
    failures = sum(bool(result.failure) for result in results)
    print(f"\n{failures} failed, and {len(results) - len(raced) - failures} had no peer")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "problems",
        nargs="*",
        type=Problem.parse,
        metavar="PROBLEM",
        help="as printed, in place of random ones",
    )
    add("--group", nargs="+", default=[], help="groups of suite.csv, in place of random problems")
    add("--count", type=int, default=400, help="how many random problems")
    add("--seed", type=int, default=0)
    add("--only", default="", help="a regular expression that a problem's text must hold")
    add("--rounds", type=int, default=5)
    add("--sustained", action="store_true", help="time each side at its own power draw, for 2.1 s a round")
    add("--plan", action="append", default=[], help="also time this partial plan; may be repeated")
    add("--candidates", type=int, default=0, metavar="N", help="also time the planner's best N other plans")
    add("--command", help="the warploom command, to time the Rust API against cuBLASLt too")
    add("--stage", choices=["compile", "time"], help="only fill the caches on disk, or take them as filled")
    add(
        "--log",
        type=Path,
        metavar="FILE.jsonl",
        help="gains each result; those that it has are not timed again",
    )
    add("--worst", type=int, default=25, metavar="N", help="how many to list at the end")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the script out")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    chosen = options.problems + problems.suite(options.group) or problems.drawn(options.count, options.seed)
    chosen = [problem for problem in chosen if re.search(options.only, str(problem))]
    if options.stage != "time" and options.device == "cuda":
        # NVIDIA's driver compiles one kernel at a time in a process.
        cores = min(len(os.sched_getaffinity(0)), len(chosen) or 1)
        with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as processes:
            processes.map(partial(compile_ahead, options), chosen)
    if options.stage == "compile":
        return

    torch.manual_seed(options.seed)
    print(machine() if options.device == "cuda" else "On the CPU, whose times mean nothing")
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = [Result(**json.loads(line)) for line in logged]
    callers = {"Python": through_python} | ({"Rust": through_rust} if options.command else {})
    for caller, through in callers.items():
        known = {result.problem for result in results if result.caller == caller}
        for result in through([problem for problem in chosen if str(problem) not in known], options):
            results.append(result)
            print(result.with_plans() if result.other_plans else result, flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(asdict(result)), file=log)
    report(results, options.worst)
    sys.exit(any(result.failure for result in results))


if __name__ == "__main__":
    main()
