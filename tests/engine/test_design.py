"""What keeps the engine readable and its upgrades small."""

import ast

from tests.support.paths import ROOT

OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def private_names(source):
    """Those of anything but the code's own objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(each.name for each in node.names)]
        else:
            continue
        yield from (name for name in names if name[0] == "_" and name[1] != "_" and name not in OF_NAMED_TUPLES)


def test_only_one_module_touches_private_names():
    files = [path for folder in ("engine", "tasks", "infer", "train") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in files if list(private_names(path.read_text()))} == {"internals.py"}
