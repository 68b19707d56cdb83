"""Times the contenders of several cases against one another, for `models.py`.

Compiling takes far longer than timing, so each case has a process, and all compile at once. Only when all are ready does
each in turn take the machine, check its contenders against the first, and time them in shuffled rounds.
"""

import collections
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from method import Calls, race
from torch import Tensor

#: Through 32 random layers in bf16, two correct programs differ by up to half of this.
TOLERANCE = 0.15
TURN_SECONDS = 0.015
FEWEST_ROUNDS = 5


@dataclass
class Contender:
    #: One step, which returns a tensor to check.
    step: Callable[[], Tensor]
    #: Compiles all that `step` needs, if something can in less memory.
    warm: Callable[[], Tensor] | None = None
    #: Whether it is timed as a CUDA graph.
    is_captured: bool = False
    #: Whether its result should be that of the case's first contender.
    is_checked: bool = True


#: Gives a function that makes each contender, by its name.
Case = Callable[[], dict[str, Callable[[], Contender]]]


@dataclass(frozen=True)
class Rules:
    device: str
    #: How long each case is timed.
    seconds: float
    #: A contender that has not compiled this many seconds after the start is left out.
    deadline: float
    #: The contenders that take part, or all if it is empty.
    only: tuple[str, ...]
    #: Whether to list the kernels of each contender.
    profile: bool


class TooLate(BaseException):
    """A compiler would catch and wrap an ordinary exception."""


def hold(cases: dict[str, Case], rules: Rules, out: Path) -> bool:
    """Prints each case's figures, and writes them all to `out`. Returns whether no contender failed."""
    context, folder = multiprocessing.get_context("spawn"), Path(tempfile.mkdtemp())
    workers = []
    for name, case in cases.items():
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(case, rules, theirs, folder / name))
        process.start()
        theirs.close()
        workers.append((name, process, ours))

    def hear(pipe: Any) -> Any:
        try:
            return pipe.recv()
        except EOFError:
            return None

    is_ready = [hear(pipe) for _, _, pipe in workers]
    results = {}
    for (name, process, pipe), ready in zip(workers, is_ready, strict=True):
        if ready:
            pipe.send("go")
        results[name] = (ready and hear(pipe)) or {"all": {"failed": "its process ended"}}
        process.terminate()
        report(name, results[name])
        out.write_text(json.dumps(results, indent=1))
    return not any("failed" in record for case in results.values() for record in case.values())


def work(case: Case, rules: Rules, pipe: Any, cache: Path) -> None:
    """The process of one case. Its `cache` starts empty, so its compile times are cold ones."""

    def stop(*_: Any) -> None:
        raise TooLate

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    signal.signal(signal.SIGALRM, stop)
    end = time.monotonic() + rules.deadline
    torch.manual_seed(0)
    records: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    contenders: dict[str, Contender] = {}

    def attempt(name: str, action: Callable[[str], None]) -> None:
        try:
            action(name)
        except (Exception, TooLate) as error:  # noqa: BLE001 - The other contenders still run.
            print(name, traceback.format_exc(-8)[-2000:], file=sys.stderr)
            records[name]["failed"] = f"{type(error).__name__}: {error}"[:300]
            contenders.pop(name, None)
        signal.alarm(0)
        torch.cuda.empty_cache()

    def prepare(name: str) -> None:
        start = time.monotonic()
        signal.alarm(max(1, int(end - start)))
        contenders[name] = contender = makers[name]()
        (contender.warm or contender.step)()
        records[name]["compile_s"] = round(time.monotonic() - start, 1)

    def check(name: str) -> None:
        values[name] = first_step(contenders[name], rules.device, records[name])
        if contenders[name].is_checked:
            want = next(iter(values.values()))
            records[name]["difference"] = difference = float((values[name] - want).norm() / want.norm())
            if not difference <= TOLERANCE:
                records[name]["failed"] = f"its result is off by {difference:.1e}"

    makers, values = case(), dict[str, Tensor]()
    for name in makers:
        if name in rules.only or not rules.only:
            attempt(name, prepare)
    pipe.send(True)
    pipe.recv()
    for name in [*contenders]:
        attempt(name, check)
    turns = {name: Calls(each.step, TURN_SECONDS, rules.device) for name, each in contenders.items()}
    for name, times in race(turns, FEWEST_ROUNDS, seconds=rules.seconds).items():
        records[name] |= {"ms": 1e3 * statistics.median(times), "rounds": [round(1e3 * x, 4) for x in times]}
    for name in [*contenders] if rules.profile else []:
        attempt(name, lambda name: records[name].update(kernels=kernels(contenders[name])))
    pipe.send(dict(records))


def first_step(contender: Contender, device: str, record: dict[str, Any]) -> Tensor:
    """Takes a step, notes its peak memory in `record`, and captures it if it is to be."""
    if device == "cpu":
        return contender.step().detach().float()
    torch.cuda.reset_peak_memory_stats()
    value = contender.step()
    record["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
    if contender.is_captured:
        graph, step = torch.cuda.CUDAGraph(), contender.step
        with torch.cuda.graph(graph):
            value = step()

        def replay(keeps_weights: Any = step) -> Tensor:
            graph.replay()
            return value

        contender.step = replay
        replay()
    return value.detach().float().clone()


def kernels(contender: Contender) -> list[str]:
    """The kernels of one step in order, each with the microseconds by which it ends after the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        contender.step()
        torch.cuda.synchronize()
    events = [x for x in profiler.events() if x.device_type.name == "CUDA"]
    lines, end = [], 0.0
    for event in sorted(events, key=lambda x: x.time_range.start):
        start, end = max(end, event.time_range.start), max(end, event.time_range.end)
        lines.append(f"{end - start:.1f} {event.name[:80]}")
    return lines


def report(case: str, records: dict[str, dict[str, Any]]) -> None:
    """Prints each contender's speed as times that of the fastest one without Warploom."""
    peers = [x["ms"] for name, x in records.items() if "ms" in x and name.startswith(("eager", "inductor"))]
    print(case)
    for name, x in records.items():
        figures = f"{x['ms']:9.3f} ms {min(peers or [x['ms']]) / x['ms']:6.3f} x" if "ms" in x else ""
        extras = f"{x.get('peak_gb', 0):5.1f} GB  compiled in {x.get('compile_s', 0):4.0f} s"
        print(f"  {name:<18}{figures} {extras} {x.get('failed', '')[:100]}", flush=True)
