"""scripts/check_skips.py, on the reports that pytest and CTest really write."""

import os
import subprocess
import sys

import pytest
from support import ROOT


def refused(part, folder, ci="true"):
    command = [sys.executable, ROOT / "scripts/check_skips.py", part, *folder.glob("*.xml")]
    result = subprocess.run(command, env={**os.environ, "CI": ci}, capture_output=True, text=True)
    assert (result.returncode != 0) == bool(result.stderr)
    return sorted(result.stderr.strip().split("\n  ")[1:])


def test_a_skip_of_pytest_fails_in_ci_unless_it_is_listed(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_dma.py").write_text("import pytest\ndef test_listed(): pytest.skip('why')")
    (tmp_path / "tests/test_import.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    (tmp_path / "tests/test_new.py").write_text("import pytest\ndef test_runs(): pass\ndef test_x(): pytest.xfail()")
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=report.xml"], cwd=tmp_path, env=environment, check=True)
    assert refused("python", tmp_path) == ["tests.test_import", "tests.test_new.test_x"]
    assert "tests.test_dma.test_listed" in refused("gpu", tmp_path)
    assert refused("python", tmp_path, ci="") == []


@pytest.mark.parametrize("setting", ["SKIP_REGULAR_EXPRESSION SKIPPED", "DISABLED TRUE"])
def test_a_skip_of_ctest_fails_in_ci_unless_it_is_listed_for_that_part(tmp_path, setting):
    (tmp_path / "CTestTestfile.cmake").write_text(f"""
        add_test(client.Runs true)
        add_test(client.HotPaths.Listed echo SKIPPED)
        set_tests_properties(client.HotPaths.Listed PROPERTIES {setting})
    """)
    subprocess.run(["ctest", "--output-junit", "report.xml"], cwd=tmp_path, check=True)
    assert refused("release", tmp_path) == ["client.HotPaths.Listed"]
    assert refused("asan", tmp_path) == []
