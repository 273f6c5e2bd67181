"""What a wheel of scripts/wheel holds. The driver's double lies beside this folder."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

import tensord
from tensord import _core

PROGRAMS = Path(tensord.__file__).parent / "bin"


def test_it_needs_only_the_c_library():
    for binary in (Path(_core.__file__), *PROGRAMS.iterdir()):
        with binary.open("rb") as file:
            needed = [tag.needed for tag in ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        assert "libc.so.6" in needed
        assert all(re.match(r"lib(c|m|dl|rt|pthread|gcc_s|tensord)\.so|ld-linux", name) for name in needed), needed


def test_it_has_the_licence_of_each_library_in_it():
    files = importlib.metadata.files("tensord")
    texts = {file.stem: file.read_text() for file in files if file.parent.name == "third-party"}
    compiled_in = "cli11 fmt libboost-headers nanobind nlohmann_json protobuf spdlog tomlplusplus xxhash"
    assert sorted(texts) == compiled_in.split()
    assert all("copyright" in text.lower() for text in texts.values())


def test_it_has_both_commands():
    for command in ("tensord", "tensorctl"):
        assert subprocess.check_output([command, "--version"], text=True) == f"{command} {tensord.__version__}\n"


def test_it_has_cuda(tmp_path):
    program = "import tensord; print(tensord.connect().tensor(b'abc', device='cuda:1').to('cpu').tobytes())"
    double = Path(__file__).parent.parent / "cuda_double"
    environment = {
        **os.environ,
        "XDG_RUNTIME_DIR": str(tmp_path),
        "HOME": str(tmp_path),
        "LD_LIBRARY_PATH": str(double),
    }
    try:
        assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"b'abc'\n"
    finally:
        subprocess.run(["tensorctl", "--socket", tmp_path / "tensord/tensord.sock", "stop", "--force"], check=True)
