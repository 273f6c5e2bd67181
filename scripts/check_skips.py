#!/usr/bin/env python3
"""check_skips.py PART REPORT...: with CI set, fails if the JUnit reports have a skip that the list does not allow."""

import fnmatch
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

ALLOWED = Path(__file__).parents[1] / "tests/allowed_skips.txt"


def allowed_in(part: str) -> Iterator[str]:
    for line in ALLOWED.read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        columns = [column.split() for column in line.split("|")]
        if len(columns) != 3 or not all(columns):
            sys.exit(f"{ALLOWED}: this line needs parts, tests and a reason: {line}")
        if part in columns[0]:
            yield from columns[1]


def skipped_in(report: str) -> Iterator[str]:
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("skipped") is not None or case.get("status") in ("notrun", "disabled"):
            suite, name = case.get("classname", ""), case.get("name", "")
            # CTest gives the whole name twice, and follows it with the bytes of a test's parameter.
            yield (name if suite in ("", name) else f"{suite}.{name}").partition("  #")[0]


def main(part: str, *reports: str) -> None:
    patterns = list(allowed_in(part))
    skipped = [test for report in reports for test in skipped_in(report)]
    refused = [test for test in skipped if not any(fnmatch.fnmatchcase(test, pattern) for pattern in patterns)]
    if refused and os.environ.get("CI"):
        advice = f"Install what they need, or give the reason in {ALLOWED}."
        sys.exit("\n  ".join([f"These tests were skipped in the part '{part}'. {advice}", *refused]))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
