"""The direction of imports, and what importing may not do."""

import ast
import json
import subprocess
import sys
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.support.paths import ROOT

# A folder may import itself and those of a lower level.
LEVELS = {"utils": 0, "engine": 1, "readers": 1, "tasks": 2, "train": 3, "infer": 3}


@cache
def import_graph(root):
    """For each module, the modules that it imports: at the top, inside functions, or only for their types."""
    files = [path for folder in LEVELS for path in (root / folder).rglob("*.py")]
    modules = {".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path for path in files}
    graph = {}
    for module, path in modules.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                named = [(f"{node.module}.{each.name}", node.module) for each in node.names]
            else:
                named = [(each.name,) for each in node.names] if isinstance(node, ast.Import) else []
            for candidates in named:
                ours = [name.removeprefix("samestep.") for name in candidates if name.startswith("samestep.")]
                found = [name for name in ours if name in modules]
                assert found or not ours or ours[0].partition(".")[0] not in LEVELS, f"{path} imports an old path"
                graph[module].update(found[:1])
    return graph


def wrong_way(graph):
    def is_allowed(importer, imported):
        if importer[0] != imported[0]:
            return LEVELS[importer[0]] > LEVELS[imported[0]]
        return importer[0] != "tasks" or imported[1:2] in (importer[1:2], ["common"])

    return sorted((a, b) for a in graph for b in graph[a] if not is_allowed(a.split("."), b.split(".")))


def circle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_imports_run_one_way_and_no_task_imports_another():
    assert wrong_way(import_graph(ROOT)) == []


@pytest.mark.parametrize("folder", LEVELS)
def test_no_modules_import_each_other_in_a_circle(folder):
    assert circle({name: own for name, own in import_graph(ROOT).items() if name.startswith(folder)}) == []


@pytest.mark.parametrize(
    ("a", "b", "allowed"),
    [
        ("tasks.mesh.a", "tasks.common.b", True),
        ("tasks.mesh.a", "engine.b", True),
        ("tasks.common.a", "tasks.mesh.b", False),
        ("tasks.mesh.a", "tasks.vlm.b", False),
        ("engine.a", "readers.b", False),
        ("utils.a", "tasks.mesh.b", False),
    ],
)
def test_the_checks_see_imports_inside_functions(a, b, allowed, tmp_path):
    for module, other in ((a, b), (b, a)):
        path = tmp_path / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"def late():\n    from samestep.{other} import name\n")
    graph = import_graph(tmp_path)
    assert ((a, b) not in wrong_way(graph)) == allowed
    assert set(circle(graph)) == {a, b}


# What torch and the others do to each other as they load is not ours, so they are imported first.
SETTINGS = """
import importlib, json, logging, os, random, signal, sys, warnings
import numpy, PIL.Image, PIL.ImageFile, torch, transformers

def settings():
    return {
        "environment": dict(os.environ),
        "warnings": repr(warnings.filters),
        "logging": [logging.root.level, len(logging.root.handlers), transformers.logging.get_verbosity()],
        "progress bars": transformers.logging.is_progress_bar_enabled(),
        "Pillow": [PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES],
        "torch": [torch.get_num_threads(), str(torch.get_default_dtype()), torch.get_float32_matmul_precision()],
        "modes": [torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()],
        "generators": [hash(random.getstate()), int(torch.get_rng_state().sum()), numpy.random.get_state()[2]],
        "signals": [repr(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM)],
    }

libraries, modules = json.loads(sys.argv[1])
for statement in libraries:
    exec(statement)
before = settings()
for name in modules:
    importlib.import_module(f"samestep.{name}")
print(json.dumps([before, settings()]))
"""


def test_importing_any_module_changes_no_global_setting():
    trees = [ast.parse(path.read_text()) for folder in LEVELS for path in (ROOT / folder).rglob("*.py")]
    imports = {
        ast.unparse(node) for tree in trees for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)
    }
    libraries = sorted(each for each in imports if "samestep" not in each and "__future__" not in each)
    names = json.dumps([libraries, ["cli", *import_graph(ROOT)]])
    done = subprocess.run([sys.executable, "-c", SETTINGS, names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after == before
