"""Runs every code block of the README and the docs.

A page is one story, with a daemon and a folder of its own. Its Python blocks are one program, and so are its C++
blocks; the rest follow in order. doc_setups/FOLDER/PAGE.py runs first, and makes what the page takes for granted.

A block that is not run here says so in the line above it: `<!-- not run: REASON -->` or `<!-- run by TEST_FILE -->`.
One that is not code has the language `text` or `mermaid`.
"""

import ast
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from support import PATIENCE, PROGRAMS, ROOT

import tensord

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
BUILD = Path(os.environ.get("TENSORD_TEST_BUILD", ROOT / "build/release"))

FENCED = re.compile(r"^(?:\s*<!-- (?P<mark>.*) -->\n+)? *```(?P<language>.*)\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)
NOT_CODE = {"text", "mermaid"}
COMPILED = {"cpp", "c", "cmake"}
RUNNABLE = {"python", "sh", "console", "toml", "json", *COMPILED}
CHANGES_THE_MACHINE = re.compile(r"\b(sudo|systemctl|apt|apt-get|pip|usermod|docker|kubectl)\b|/etc/|/run/")


class Block(NamedTuple):
    language: str
    code: str


def blocks_to_run(text, page):
    matches = list(FENCED.finditer(text))
    assert 2 * len(matches) == len(re.findall(r"^[ >]*(```|~~~)", text, re.MULTILINE)), f"{page} has an odd fence"
    blocks = []
    for match in matches:
        mark, language, code = match["mark"] or "", match["language"], textwrap.dedent(match["code"])
        if mark.startswith("run by "):
            assert page in (ROOT / mark.removeprefix("run by ")).read_text(), f"{page} is not {mark}"
        elif re.match(r"not run: \S", mark):
            if language == "python":
                compile(code, page, "exec")
        elif language not in NOT_CODE:
            assert language in RUNNABLE, f"{page} has a block that is neither run nor marked:\n{code}"
            unsafe = language in ("sh", "console") and CHANGES_THE_MACHINE.search(code)
            assert not unsafe, f"{page} has a block that must be marked as not run:\n{code}"
            blocks.append(Block(language, code))
    return blocks


def run(*command):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5 * PATIENCE)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_python(setup, fragments):
    program = "\n".join(fragments)
    Path("page.py").write_text(setup + program)
    printed = run(sys.executable, "page.py").splitlines()
    # A comment beside a print says what it prints.
    for promised in re.findall(r"print\(.*\) +# (.*)", program):
        assert promised in printed


def cpp_program(fragments):
    """Fragments continue the first block's main(), or get one."""
    includes = re.compile(r"^#include.*\n", re.MULTILINE)
    head = "".join(includes.findall("".join(fragments)))
    first, *rest = (includes.sub("", fragment) for fragment in fragments)
    opening = first.rstrip().removesuffix("}") if "int main(" in first else "int main() {\n" + first
    return f"{head}{opening}{''.join(rest)}}}\n"


def compile_and_run(prefix, *compiler):
    flags = run("pkg-config", "--cflags", "--libs", "tensord").split()
    run(*compiler, "-o", "program", *flags, f"-Wl,-rpath,{prefix}/lib")
    run("./program")


def run_block(block, prefix):
    if block.language == "c":
        Path("block.c").write_text(block.code)
        compile_and_run(prefix, "cc", "-Wall", "-Werror", "block.c")
    elif block.language == "cmake":
        project = "cmake_minimum_required(VERSION 3.22)\nproject(app C)\nadd_executable(app app.c)\n"
        Path("CMakeLists.txt").write_text(project + block.code)
        run("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", "build")
    elif block.language == "toml":
        Path("block.toml").write_text(block.code)
        run("tensord", "--config", "block.toml", "--check-config")
    elif block.language == "json":
        json.loads(block.code)
    else:
        script = (
            "\n".join(re.findall(r"^\$ (.*)", block.code, re.MULTILINE)) if block.language == "console" else block.code
        )
        run("bash", "-euo", "pipefail", "-c", re.sub(r"\bPREFIX\b", str(prefix), script))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    if not (BUILD / "lib/libtensord.so").exists():
        pytest.skip(f"the page has C or C++, and the library is not in {BUILD}; run scripts/test release")
    folder = tmp_path_factory.mktemp("installed")
    run("env", f"DESTDIR={folder}", "cmake", "--install", BUILD, "--prefix", "/prefix")
    return folder / "prefix"


@pytest.mark.parametrize("page", PAGES)
def test_every_block_runs_or_says_why_not(page, daemon, tmp_path, monkeypatch, request):
    blocks = blocks_to_run((ROOT / page).read_text(), page)
    code = {language: [block.code for block in blocks if block.language == language] for language in RUNNABLE}
    prefix = request.getfixturevalue("installed") if any(code[language] for language in COMPILED) else None
    if any("distilgpt2" in fragment for fragment in code["python"]):
        from model_support import require_distilgpt2

        require_distilgpt2()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(PROGRAMS), prepend=os.pathsep)
    monkeypatch.setenv("PKG_CONFIG_PATH", f"{prefix}/lib/pkgconfig")

    setup = Path(__file__).parent / "doc_setups" / Path(page.removeprefix("docs/")).with_suffix(".py")
    if code["python"] or setup.exists():
        run_python(setup.read_text() if setup.exists() else "", code["python"])
    if code["c"]:
        Path("app.c").write_text(code["c"][0])
    for block in blocks:
        if block.language == "cpp" and code["cpp"]:
            Path("page.cpp").write_text(cpp_program(code["cpp"]))
            code["cpp"] = []
            compile_and_run(prefix, "c++", "-std=c++20", "page.cpp")
        elif block.language not in ("python", "cpp"):
            run_block(block, prefix)


@pytest.mark.parametrize(
    "text",
    ["```\nx\n```", "```rust\nx\n```", "<!-- not run: -->\n```go\nx\n```", "```sh\nsudo true\n```", "~~~sh\nx\n~~~"],
)
def test_a_block_that_is_neither_run_nor_marked_fails(text):
    with pytest.raises(AssertionError):
        blocks_to_run(text, "page")


def test_the_python_reference_lists_every_public_name():
    public = [f"tensord.{name}" for name in tensord.__all__]
    # Importing these would import their libraries.
    for module in ("ray", "torch", "transformers"):
        source = (ROOT / f"client/python/tensord/{module}.py").read_text()
        names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1])
        public += [f"tensord.{module}.{name}" for name in names]
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(public)
