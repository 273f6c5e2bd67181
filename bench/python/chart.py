"""Joins the results of the C++ and the Python benchmarks, and draws tensord beside each peer."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# Each panel's title, and how the work that it shows starts.
PANELS = {
    "From a trainer's step to 4 workers": "from a step of",
    "A 1080p frame to 4 processes": "a 1080p frame, filled",
    "Channel round trip, C++": "channel round trip of 64 B",
    "Channel round trip, Python": "a channel's round trip",
    "Obtain and touch 1 GiB of weights": "obtain 1 GiB in 300 tensors and touch every page, as torch",
    "put of 1 KiB": "`put` of 1 KiB",
    "get of 1 KiB": "`get` + `numpy()` of 1 KiB",
}
FLOORS = {"spinning ping-pong", "touching them when they are mapped"}
OURS, THEIRS = "#1f6feb", "#9aa4af"


def _duration(seconds: float) -> str:
    scale, unit = (1e9, "ns") if seconds < 1e-6 else (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.3g} {unit}"


def _bars(rows: list[dict[str, Any]], work: str) -> list[tuple[str, float, float]]:
    chosen = [
        row for row in rows if row["work"].startswith(work) and "peer_median" in row and row["peer"] not in FLOORS
    ]
    bars = [(row["peer"].replace("`", ""), row["peer_median"], row["peer_p99"]) for row in chosen]
    bars += [("tensord", row["median"], row["p99"]) for row in chosen[:1]]
    return sorted(bars, key=lambda bar: -bar[1])


def draw(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    found = {title: _bars(results["cpp" if "C++" in title else "python"], work) for title, work in PANELS.items()}
    panels = {title: bars for title, bars in found.items() if bars}
    heights = [len(bars) + 1 for bars in panels.values()]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.8), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, bars) in zip(all_axes, panels.items(), strict=True):
        labels, medians, tails = zip(*bars, strict=True)
        axes.barh(labels, medians, color=[OURS if label == "tensord" else THEIRS for label in labels], log=True)
        axes.plot(tails, labels, "|", color="black")
        for label, median, tail in bars:
            axes.text(1.25 * max(median, tail), label, _duration(median), va="center", fontsize=8)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(labelsize=8, length=0, which="both")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[-1].set_xlim(5e-8, 5)
    all_axes[-1].set_xlabel("Seconds, on a log scale. Bars are medians, and ticks are p99.", fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensord"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main(folder: Path) -> None:
    results = {part: json.loads((folder / f"{part}.json").read_text()) for part in ("cpp", "python")}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    draw(results, folder / "chart.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
