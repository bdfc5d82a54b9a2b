"""What importing may not do. `make lint` checks the direction of imports."""

import ast
import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

FOLDERS = ("utils", "engine", "readers", "tasks", "train", "infer")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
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


@pytest.mark.slow
def test_importing_any_module_changes_no_global_setting():
    trees = [ast.parse(path.read_text()) for path in SOURCES]
    imports = {
        ast.unparse(node) for tree in trees for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)
    }
    libraries = sorted(each for each in imports if "samestep" not in each and "__future__" not in each)
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in SOURCES]
    names = json.dumps([libraries, ["cli", *modules]])
    done = subprocess.run([sys.executable, "-c", SETTINGS, names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after == before
