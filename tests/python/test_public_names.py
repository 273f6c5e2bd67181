"""A released name, parameter or default stays as it is, and nothing becomes public by accident."""

import ast
from pathlib import Path

from support import ROOT, assert_listed

PACKAGES = ROOT / "client/python"
MODULES = ["tensord", "tensord.ray", "tensord.torch", "tensord.transformers", "tensord.vllm"]
# Their members are vLLM's interface.
ONLY_BY_NAME = {"tensord.vllm.TensordConnector"}


def source_of(module):
    stem = PACKAGES / module.replace(".", "/")
    (path,) = filter(Path.exists, [stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")])
    return ast.parse(path.read_text())


def definition_of(name, module):
    source = source_of(module)
    for node in source.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
            return node
    for node in ast.walk(source):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definition_of(name, node.module)
    raise LookupError(f"{module} has no {name}")


def parameters(arguments):
    placed = [one for one in arguments.posonlyargs + arguments.args if one.arg not in ("self", "cls")]
    defaults = [None] * (len(placed) - len(arguments.defaults)) + arguments.defaults
    labels = [f"{place}:" + ("" if one in arguments.posonlyargs else one.arg) for place, one in enumerate(placed)]
    labels += [one.arg for one in arguments.kwonlyargs]
    for label, default in zip(labels, defaults + arguments.kw_defaults, strict=True):
        yield label if default is None else f"{label}={ast.unparse(default)}"
    yield from (stars for stars, one in (("*", arguments.vararg), ("**", arguments.kwarg)) if one)


def is_property(function):
    return any(ast.unparse(one).endswith(("property", ".setter")) for one in function.decorator_list)


def lines_of(node, path):
    if isinstance(node, ast.ClassDef):
        yield path
        if path in ONLY_BY_NAME:
            return
        yield from (f"{path} is a {ast.unparse(base)}" for base in node.bases)
        for member in node.body:
            name = member.target.id if isinstance(member, ast.AnnAssign) else getattr(member, "name", "_")
            if not name.startswith("_") or (name.endswith("__") and name != "__init__"):
                yield from lines_of(member, f"{path}.{name}")
    elif isinstance(node, ast.AnnAssign) or is_property(node) or path.endswith("__"):
        yield path
    else:
        yield f"{path}()"
        yield from (f"{path}({parameter})" for parameter in parameters(node.args))


def test_the_public_names_are_exactly_those_that_are_listed():
    lines = set()
    for module in MODULES:
        assignments = (node for node in source_of(module).body if isinstance(node, ast.Assign))
        (names,) = (ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__")
        for name in names:
            lines.update(lines_of(definition_of(name, module), f"{module}.{name}"))
    assert_listed(lines, Path(__file__).with_name("public_names.txt"))
