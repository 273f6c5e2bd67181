"""The benchmark calls a target met or missed only if its run can tell."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench/python"
STEADY = [4.0, 4.1, 4.2, 3.9, 4.0]


@pytest.mark.parametrize(
    ("floor", "stolen", "target", "outcome"),
    [
        (STEADY, 0, 2, {"met": True}),
        (STEADY, 0, 8, {"met": False}),
        ([4.0, 4.1, 160.0, 3.9, 4.0], 0, 2, {"met": True}),
        ([4.0, 4.0, 160.0, 160.0, 4.0], 0, 2, {"unstable": "the floor varied by 40x"}),
        (STEADY, 0.25, 8, {"unstable": "the host took 25%"}),
    ],
)
def test_a_rows_outcome(tmp_path, floor, stolen, target, outcome):
    row = f"speed_row('work', Timing([1.0] * 5, {stolen}), 'floor', Timing({floor}), {target})"
    program = f"from harness import *; run_subjects({{'subject': lambda: [{row}]}})"
    environment = os.environ | {"PYTHONPATH": str(BENCH), "TENSORD_BENCH_JSON": str(tmp_path / "rows")}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    (written,) = json.loads((tmp_path / "rows").read_text())
    assert {key: written[key] for key in ("met", "unstable") if key in written} == outcome
    assert ("unstable" in ended.stdout) == ("unstable" in outcome)
    assert "subject 1 of 1" in ended.stderr
