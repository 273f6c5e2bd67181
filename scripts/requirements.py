#!/usr/bin/env python3
"""scripts/requirements.py EXTRA: prints what the Python package needs with that extra, one requirement on each line."""

import re
import sys
from pathlib import Path

# Ubuntu 22.04's Python has no TOML parser.
project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
for key in ("dependencies", sys.argv[1]):
    listed = re.search(rf'^{key} = \[((?:\s*"[^"]*",?)*)', project, re.MULTILINE)
    print(*re.findall(r'"([^"]*)"', listed[1]), sep="\n")
