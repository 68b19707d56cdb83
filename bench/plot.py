"""Draws the results of `models.py`: each model's speed under Warploom's back end, beside default `torch.compile`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

#: The colours of `warploom bench --plot`.
WIN, LOSS = "#1f77b4", "#e06c00"


def speedups(cases: dict[str, dict[str, dict[str, Any]]]) -> dict[str, float]:
    """Inductor's time over that of each contender with Warploom's back end, under the case's name."""
    ratios = {}
    for case, records in cases.items():
        times = {name: x["ms"] for name, x in records.items() if "ms" in x and "failed" not in x}
        # `host` times one call, and is no model.
        if case == "host" or "inductor" not in times:
            continue
        for name, time in times.items():
            if name.startswith("warploom"):
                ratios[case + name.removeprefix("warploom")] = times["inductor"] / time
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that models.py wrote")
    parser.add_argument("picture", type=Path, help="the file to write, such as docs/models.svg")
    given = parser.parse_args()
    ratios = speedups(json.loads(given.results.read_text()))
    if not ratios:
        parser.error(f"no case in {given.results} has times for both inductor and warploom")

    figure = Figure(figsize=(8, 1 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [WIN if ratio >= 1 else LOSS for ratio in ratios.values()]
    bars = axes.barh([*ratios], [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as default torch.compile")
    figure.savefig(given.picture)


if __name__ == "__main__":
    main()
