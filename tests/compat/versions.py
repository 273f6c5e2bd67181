"""The releases that scripts/build-releases has built, today's build, and the clients that each makes."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

import tensord

PEERS = Path(__file__).with_name("peers")
RELEASES = [line.split()[0] for line in PEERS.with_name("releases.txt").read_text().splitlines() if line[:1].isdigit()]


@dataclass
class Program:
    name: str
    command: list
    environment: dict
    library: Path


@dataclass
class Version:
    name: str
    source: Path
    prefix: Path
    python: Path
    package: Path

    @classmethod
    def released(cls, name):
        folder = ROOT / "build/releases" / name
        assert any(folder.glob("built-from-*")), "run scripts/build-releases"
        return cls(
            name, folder / "source", folder / "prefix", folder / "venv/bin/python", folder / "build/python/tensord"
        )

    @classmethod
    def today(cls, folder):
        install = ["cmake", "--install", ROOT / "build/release", "--prefix", "/prefix"]
        subprocess.run(install, env={**os.environ, "DESTDIR": folder}, check=True, stdout=subprocess.DEVNULL)
        return cls("today", ROOT, folder / "prefix", Path(sys.executable), Path(tensord.__file__).parent)

    def compile_clients(self, folder, libraries):
        """Its Python client, and its C and C++ clients once with the library of each version in `libraries`."""
        environment = {**os.environ, "PYTHONPATH": self.package.parent}
        programs = [Program(f"{self.name} Python", [self.python, PEERS / "peer.py"], environment, self.extension())]
        for source, compiler in (("peer.c", ["cc"]), ("peer.cpp", ["c++", "-std=c++20"])):
            binary = folder / f"{self.name}-{source}.out"
            flags = ["-O1", f"-I{self.prefix}/include", f"-L{self.prefix}/lib", "-ltensord"]
            subprocess.run([*compiler, PEERS / source, "-o", binary, *flags], check=True)
            for version in libraries:
                name = f"{source} with the headers of {self.name} and the library of {version.name}"
                environment = {**os.environ, "LD_LIBRARY_PATH": version.prefix / "lib"}
                programs.append(Program(name, [binary], environment, version.prefix / "lib/libtensord.so.0"))
        return programs

    def extension(self):
        (module,) = self.package.glob("_core*.so")
        return module
