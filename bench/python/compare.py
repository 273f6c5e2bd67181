"""Measures two built trees in turns, and prints how each row has changed. scripts/bench-compare prepares them."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from harness import temporary_folder
from instructions import counts

ROUNDS = int(os.environ.get("ROUNDS", "5"))
AFTER = Path(__file__).resolve().parents[2]

Figures = dict[str, float]


def _rows(tree: Path, *command: str | Path, **variables: str) -> Figures:
    with temporary_folder() as folder:
        results = Path(folder, "results.json")
        environment = os.environ | variables | {"TENSORD_BENCH_JSON": str(results)}
        ended = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
        if ended.returncode != 0:
            sys.exit(f"{command[0]} has failed in {tree}:\n{ended.stderr}")
        figures: Figures = {}
        previous = ""
        for row in json.loads(results.read_text()):
            # A label such as "system calls in those" continues the row before it.
            work = row["work"] if not re.search(r"^the same|those|them", row["work"]) else f"{previous}: {row['work']}"
            previous = work.partition(": ")[0]
            if "median" in row:
                figures[work] = row["median"]
        return figures


def cpp(tree: Path) -> Figures:
    return _rows(tree, tree / "build/release/bin/tensord-bench", "--benchmark_repetitions=1")


def python(tree: Path) -> Figures:
    command = AFTER / "build/bench-venv/bin/python", AFTER / "bench/python/run.py", "--repetitions", "1"
    return _rows(tree, *command, PYTHONPATH=str(tree / "build/bench-package"))


def compare(measure: Callable[[Path], Figures], trees: tuple[Path, Path], rounds: int) -> None:
    samples: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(rounds):
        for tree in trees if turn % 2 == 0 else trees[::-1]:
            for work, figure in measure(tree).items():
                samples[work][tree].append(figure)
    for work, by_tree in samples.items():
        if len(by_tree) < len(trees):
            continue
        before, after = (statistics.median(by_tree[tree]) for tree in trees)
        spread = max(by_tree[trees[0]]) - min(by_tree[trees[0]])
        change = f"{after / before - 1:+.1%} | {spread / before:.0%}" if before else " | "
        print(f"| {work} | {before:.4g} | {after:.4g} | {change} |", flush=True)


def main() -> None:
    before, after, *parts = sys.argv[1:]
    measures = {"counts": (counts, 1), "cpp": (cpp, ROUNDS), "python": (python, ROUNDS)}
    if unknown := set(parts) - measures.keys():
        sys.exit(f"there is no part {unknown.pop()!r}; choose from {', '.join(measures)}")
    print("| work, in seconds, bytes or instructions | before | after | change | range before |\n|---|---|---|---|---|")
    for measure, rounds in map(measures.__getitem__, parts):
        compare(measure, (Path(before), Path(after)), rounds)


if __name__ == "__main__":
    main()
