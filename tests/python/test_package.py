"""The package as it is installed: its programs and its stubs."""

import ast
import importlib.metadata
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from support import PROGRAMS, ROOT, eventually, run_python

import tensord
from tensord import _core

PACKAGE = Path(tensord.__file__).parent

needs_installation = pytest.mark.skipif(
    (PACKAGE / "bin").is_symlink(), reason="tensord is imported from a build folder, and was not installed by pip"
)


@needs_installation
def test_it_has_commands_and_types_and_requires_only_numpy(daemon):
    commands = Path(sysconfig.get_path("scripts"))
    assert tensord.__version__ in subprocess.check_output([commands / "tensord", "--version"], text=True)
    assert str(daemon.pid) in subprocess.check_output([commands / "tensorctl", "status"], text=True)
    assert subprocess.run([commands / "tensorctl", "no-such-verb"], capture_output=True).returncode == 2
    assert importlib.metadata.version("tensord") == tensord.__version__
    assert [line for line in importlib.metadata.requires("tensord") if "extra" not in line] == ["numpy>=1.24"]
    assert (PACKAGE / "py.typed").is_file()
    assert (PACKAGE / "_core.pyi").is_file()


@pytest.mark.parametrize("tensord_first", [True, False])
def test_it_works_beside_other_users_of_protobuf(daemon, tensord_first):
    others = "import onnxruntime, torch; from google.protobuf import struct_pb2"
    imports = ["import tensord", others] if tensord_first else [others, "import tensord"]
    program = f"""
        {"; ".join(imports)}
        client = tensord.connect()
        client.put("name", torch.arange(3), {{"a": "b"}})
        message = struct_pb2.Value.FromString(struct_pb2.Value(string_value="text").SerializeToString())
        print(client.get("name").torch().tolist(), message.string_value, onnxruntime.get_device())
    """
    assert run_python(program) == "[0, 1, 2] text CPU\n"


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def new_machine():
    """Options for a process that finds no daemon and none on its PATH, and that runs outside the checkout."""
    if Path("/run/tensord/tensord.sock").exists():
        pytest.skip("connect() would find the system's daemon")
    with tempfile.TemporaryDirectory(prefix="tensord-") as folder:
        environment = {**os.environ, "XDG_RUNTIME_DIR": folder, "PATH": folder}
        environment.pop("TENSORD_SOCKET", None)
        yield {"env": environment, "cwd": folder}
        with tensord.connect(f"{folder}/tensord/tensord.sock") as client:
            pid = client.status()["pid"]
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not is_running(pid))


def test_connect_starts_the_packages_own_daemon_which_outlives_its_starter(new_machine):
    run_python("import tensord; tensord.connect().put('name', b'kept')", **new_machine)
    program = """
        import os, tensord
        client = tensord.connect()
        print(client.get("name").tobytes(), os.readlink(f"/proc/{client.status()['pid']}/exe"))
    """
    assert run_python(program, **new_machine) == f"b'kept' {(PROGRAMS / 'tensord').resolve()}\n"


def stub_members(body):
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id, node


def parameters(function):
    """Their names and defaults, without those that only a position gives."""
    arguments = function.args
    named = [argument.arg for argument in arguments.args + arguments.kwonlyargs if argument.arg != "self"]
    return named, [ast.dump(default) for default in arguments.defaults + arguments.kw_defaults]


def assert_described(scope, body):
    stubs = dict(stub_members(body))
    public = {name for name in vars(scope) if not name.startswith("_")}
    assert public == {name for name in stubs if not name.startswith("_")}
    for name, stub in stubs.items():
        if name == "__buffer__" and sys.version_info < (3, 12):
            continue
        member = getattr(scope, name)
        if isinstance(stub, ast.ClassDef):
            assert_described(member, stub.body)
        elif isinstance(stub, ast.FunctionDef):
            assert isinstance(member, property) == bool(stub.decorator_list), name
            if not stub.decorator_list and name in public:
                signature = ast.parse(f"def {member.__doc__.splitlines()[0]}: ...").body[0]
                assert parameters(signature) == parameters(stub), name


def test_the_stubs_agree_with_the_module():
    assert_described(_core, ast.parse((ROOT / "client/python/tensord/_core.pyi").read_text()).body)


def test_the_stubs_have_the_modules_docstrings():
    stubs = dict(stub_members(ast.parse((ROOT / "client/python/tensord/_core.pyi").read_text()).body))
    for kind in (_core.Tensor, _core.Guard, _core.Message, _core.Sender, _core.Receiver, _core.AnswerStream):
        stub = stubs[kind.__name__]
        pairs = {kind.__name__: (stub, kind.__doc__)}
        # In reverse, so that a property's getter replaces its setter.
        for name, node in reversed(list(stub_members(stub.body))):
            if not name.startswith("_"):
                member = getattr(kind, name)
                # A method's docstring starts with its signature.
                text = member.__doc__ if isinstance(member, property) else member.__doc__.partition("\n\n")[2]
                pairs[name] = (node, text)
        for name, (node, text) in pairs.items():
            assert text, f"{name} has no docstring"
            assert (ast.get_docstring(node) or "").split() == text.split(), name
