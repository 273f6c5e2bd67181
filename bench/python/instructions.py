"""Counts the instructions of the hot paths with Callgrind, and compares them with those in bench/instructions.json."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from harness import server, temporary_folder

ROOT = Path(__file__).resolve().parents[2]
RECORD = ROOT / "bench/instructions.json"
PASSES = 2000
TOLERANCE = 0.03
SIDES = {
    "allocate": ["client"],
    "guards": ["client"],
    "message": ["client"],
    "get": ["client", "daemon"],
    "put": ["client", "daemon"],
}


def _callgrind(output: Path) -> list[str]:
    return ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={output}"]


def _totals(tree: Path, work: str, passes: int) -> dict[str, int]:
    with temporary_folder() as folder:
        config, start = Path(folder, "config"), Path(folder, "start")
        config.write_text("spin = 0\n[pool.default]\ncapacity = '256MiB'\n")
        daemon = _callgrind(Path(folder, "daemon")) if "daemon" in SIDES[work] else []
        start.write_text(f'#!/bin/sh\nexec {shlex.join([*daemon, str(tree / "build/release/bin/tensord")])} "$@"')
        start.chmod(0o700)
        with server(start, "--no-keeper", "--config", str(config)) as socket:
            client = [ROOT / "build/release/bin/tensord-counts", socket, work, str(passes)]
            library = {"LD_LIBRARY_PATH": str(tree / "build/release/lib")}
            subprocess.run([*_callgrind(Path(folder, "client")), *client], env=os.environ | library, check=True)
        summaries = {side: Path(folder, side).read_text().partition("\nsummary: ")[2] for side in SIDES[work]}
        return {side: int(summary.split()[0]) for side, summary in summaries.items()}


def counts(tree: Path) -> dict[str, float]:
    """For one pass, as the difference between a long run and a short one."""
    figures = {}
    for work, sides in SIDES.items():
        short, long = (_totals(tree, work, passes) for passes in (PASSES, 2 * PASSES))
        figures |= {f"{work}, in the {side}": (long[side] - short[side]) / PASSES for side in sides}
    return figures


def _toolchain() -> str:
    """Counts do not depend on the host or its load, but they do on the compiler and the libraries."""
    compiler = subprocess.check_output([os.environ.get("CXX", "c++"), "-dumpfullversion", "-dumpversion"], text=True)
    return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {platform.machine()}, compiler {compiler.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-instructions", description=__doc__)
    parser.add_argument("--write", action="store_true", help="make the counts the new record")
    write = parser.parse_args().write
    measured = {path: round(count) for path, count in counts(ROOT).items()}
    if write:
        RECORD.write_text(json.dumps({"toolchain": _toolchain(), "instructions": measured}, indent=2) + "\n")
    record = json.loads(RECORD.read_text())
    recorded = record["instructions"]
    print("| instructions | now | on record |\n|---|---|---|")
    for path, count in measured.items():
        print(f"| {path} | {count} | {recorded.get(path, '')} |")
    if record["toolchain"] != _toolchain():
        print(f"Not compared: the record is of {record['toolchain']}. Use scripts/bench-compare COMMIT counts.")
        return
    if moved := [path for path, count in measured.items() if abs(count - recorded.get(path, 0)) > TOLERANCE * count]:
        sys.exit(
            f"These have changed by more than {TOLERANCE:.0%}: {'; '.join(moved)}. "
            "If that is meant, record it with scripts/check-instructions --write."
        )


if __name__ == "__main__":
    main()
