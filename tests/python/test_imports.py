"""A process may lose sight of its installation, as after setuid or chroot."""

import ast
import pkgutil
import re
from pathlib import Path

from support import ROOT, run_python

import tensord

PACKAGE = Path(tensord.__file__).parent
MODULES = {module.name for module in pkgutil.iter_modules(tensord.__path__)}


def loaded_by(*names):
    return set(run_python(f"import sys, {', '.join(names)}; print(*sys.modules)").split())


def qualified(names):
    return {f"tensord.{name}" for name in names}


def test_the_modules_that_the_extension_calls_load_with_the_package_and_no_large_library_does():
    sources = "".join(file.read_text() for file in (ROOT / "client/python/src").iterdir())
    called = qualified(re.findall(r'from_package\(\s*"(\w+)"', sources))
    loaded = loaded_by("tensord")
    assert called
    assert called <= loaded
    # gevent must patch ssl, which asyncio imports, before anything else does.
    assert not loaded & {"torch", "transformers", "ray", "ssl"}


def test_no_function_imports_a_module_of_the_package():
    late = [
        f"{file.name}: {ast.unparse(statement)}"
        for file in PACKAGE.glob("*.py")
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef))
        for statement in ast.walk(function)
        if isinstance(statement, (ast.Import, ast.ImportFrom)) and "tensord" in ast.unparse(statement)
    ]
    assert late == []


def test_every_module_loads_with_a_public_one_or_a_command():
    commands = re.findall(r'"(tensord\.\w+):\w+"', (ROOT / "pyproject.toml").read_text())
    public = qualified(name for name in MODULES if not name.startswith("_"))
    assert qualified(MODULES) <= loaded_by(*public, *commands)


def test_the_package_works_when_nothing_more_can_be_imported(daemon):
    program = """
        import asyncio, pickle, sys, tensord
        sys.meta_path.clear()

        client = tensord.connect()
        client.put("name", {"list": [[1, 2.5]], "image": client.empty_image(tensord.Image("RGB", 2, 2))})
        bundle = pickle.loads(pickle.dumps(asyncio.run(client.get_async("name"))))
        receiver = client.receiver("channel")
        asyncio.run(client.sender("channel").send_async(client.zeros(1, float)))
        print(bundle["list"].numpy().tolist(), asyncio.run(receiver.recv_async()).value.numpy().tolist())
    """
    assert run_python(program) == "[[1.0, 2.5]] [0.0]\n"
