"""Draws the results of `models.py`: each model's speed under Warploom's back end, beside default `torch.compile`."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import pyplot, rcParams  # type: ignore[import-not-found, unused-ignore]

#: By section, each row's title, its case and Warploom's contender.
SECTIONS = {
    "Training": [
        ("GPT-2", "train-gpt2", "warploom"),
        ("Llama-1B", "train-llama", "warploom"),
        ("Llama-1B with LoRA", "train-lora", "warploom"),
        ("Qwen3-MoE block", "train-experts", "warploom"),
        ("BERT-large, 2 layers", "bert", "warploom"),
        ("GPT-NeoX, 2 layers", "gpt-neox", "warploom"),
    ],
    "Prefill and encoders": [
        ("Llama-8B", "prefill", "warploom"),
        ("ViT-B", "vit-bf16", "warploom"),
        ("ViT-B in f32", "vit-f32", "warploom"),
        ("Phi-3, 2 layers", "phi3", "warploom"),
        ("Gemma 2, 2 layers", "gemma2", "warploom"),
        ("OPT, 2 layers", "opt", "warploom"),
    ],
    "Decoding": [
        ("Llama-8B, 1 row", "decode-1", "warploom"),
        ("Llama-8B, 1 row, int4 against bf16", "decode-1", "warploom int4"),
        ("Llama-8B, 16 rows", "decode-16", "warploom"),
        ("Qwen-0.5B, 1 row", "decode-small", "warploom"),
        ("Qwen-0.5B, generate", "generate", "warploom"),
    ],
}
#: The contenders in which Inductor has had help.
HELPED = ("tuned", "inductor padded")


class Row(NamedTuple):
    title: str
    #: The speeds of Warploom and of each helped Inductor, as times that of the default one.
    ours: float
    helped: list[float]


def rows_of(section: str, results: dict[str, Any]) -> list[Row]:
    """The rows of `section` for which `results` has both sides' times, and no failure."""
    rows = []
    for title, case, ours in SECTIONS[section]:
        times = {
            name: x["ms"] for name, x in results.get(case, {}).items() if "ms" in x and "failed" not in x
        }
        if {"inductor", ours} <= times.keys():
            speeds = {name: times["inductor"] / ms for name, ms in times.items()}
            rows.append(Row(title, speeds[ours], [speeds[name] for name in HELPED if name in speeds]))
    return rows


def draw(saved: Path, plot: Path) -> None:
    """Writes to `plot` a bar for each model in the file `saved`."""
    results = json.loads(saved.read_text())
    sections = {name: rows for name in SECTIONS if (rows := rows_of(name, results))}
    if not sections:
        raise SystemExit(f"{saved} has no model with times of both inductor and warploom")
    # Text stays text, and the same results give the same bytes.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "warploom"})
    heights = [len(rows) for rows in sections.values()]
    figure, panels = pyplot.subplots(
        len(sections), sharex=True, squeeze=False, height_ratios=heights, layout="constrained"
    )
    figure.set_size_inches(8, 0.26 * sum(heights) + 0.4 * len(sections) + 0.8)
    legend = {}
    for axes, (name, rows) in zip(panels[:, 0], sections.items(), strict=True):
        titles, speeds = [row.title for row in rows], [row.ours for row in rows]
        legend['backend="warploom"'] = bars = axes.barh(titles, speeds, color="#1f77b4")
        axes.bar_label(bars, fmt="%.2f", padding=3)
        legend["default torch.compile"] = axes.axvline(1, color="black", linewidth=1)
        for row in rows:
            for speed in row.helped:
                (legend["tuned, or with a padded vocabulary"],) = axes.plot(
                    speed, row.title, "D", color="#f6ad55"
                )
        axes.set_title(name, loc="left", fontsize="medium", fontweight="bold")
        axes.margins(x=0.08)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1, 0].set_xlabel("Speed, as times that of default torch.compile")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(plot, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that models.py wrote")
    parser.add_argument("picture", type=Path, help="the file to write, such as docs/models.svg")
    given = parser.parse_args()
    draw(given.results, given.picture)


if __name__ == "__main__":
    main()
