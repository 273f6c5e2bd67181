"""A seeded sample of scripts/sweep-architectures."""

import subprocess
import sys
from pathlib import Path

from support import PATIENCE

COUNT = 12


def test_a_sample_of_architectures_is_equal_to_transformers():
    command = [
        sys.executable,
        Path(__file__).with_name("architectures.py"),
        f"--sample={COUNT}",
        "--seed=0",
        "--jobs=1",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=10 * PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": equal") >= COUNT // 2, result.stdout
