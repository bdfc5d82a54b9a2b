"""The manual and the recipes say what the code does."""

import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from runpy import run_path

import pytest

from samestep.cli import COMMANDS, TASKS
from samestep.utils.options.flags import ALIASES
from samestep.utils.options.parsing import parse_options
from tests.support.paths import ROOT
from tests.support.processes import Job
from tests.support.runs import assert_identical, logged

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BENCHMARKS = [f"benchmarks.{path.stem}" for path in ROOT.glob("benchmarks/*.py") if "def main(" in path.read_text()]
SCRIPTS = {
    **{f"samestep train {task}": f"samestep.train.{task}" for task in TASKS},
    **{f"train/{task}.py": f"samestep.train.{task}" for task in TASKS},
    **{f"samestep inspect {task}": f"samestep.tasks.{folder}.inspection" for task, folder in TASKS.items()},
    **{f"samestep {name}": f"samestep.infer.{name}" for name in COMMANDS if name not in ("train", "inspect")},
    **{f"-m {name}": name for name in BENCHMARKS},
    "-m benchmarks.gpu.report": "benchmarks.gpu.report",
    "-m benchmarks.interfaces.report": "benchmarks.interfaces.report",
    "-m tests.device.report": "tests.device.report",
}
LAUNCHER = {"config_file", "num_processes", "num_machines", "machine_rank", "main_process_ip", "cpu", "gpu_ids"}


def commands(page):
    """Each command of a fenced block that runs one of our scripts: its module, and the words after it."""
    fenced = re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S)
    blocks = "\n".join(code for language, code in fenced if language in ("", "sh", "bash", "console", "shell"))
    for line in blocks.replace("\\\n", " ").splitlines():
        for start, module in SCRIPTS.items():
            if found := re.search(rf"(?:^|[ /]){re.escape(start)}(?= |$)([^|>]*)", line):
                yield module, shlex.split(found[1], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_flags_commands_and_paths_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    known = {field.name for module in SCRIPTS.values() for field in fields(import_module(module).Options)}
    known |= {"help", *ALIASES, *LAUNCHER, *(f"no_{name}" for name in known)}
    assert set(re.findall(r"(?<![\w-])--([a-z]\w*)", text)) - known == set()
    for module, words in commands(page):
        options = import_module(module).Options
        if module.startswith("benchmarks") or "--help" in words:  # these check their paths as they are parsed
            flags = {word[2:].removeprefix("no_") for word in words if word.startswith("--")}
            assert flags <= {"help", *(field.name for field in fields(options))}
        else:
            parse_options(options, words)
    links = [page.parent / link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)]
    paths = re.findall(
        r"\b((?:tests|recipes|accelerate_configs|benchmarks|engine|tasks)/[\w./-]+\.(?:yaml|py|sh))", text
    )
    assert [path for path in [*links, *map(Path, paths)] if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_headings_and_the_readme_lists_it(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.+)", (page.parent / (name or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_a_recipe_is_documented_names_no_data_and_suits_its_script(recipe):
    task = {"paligemma": "vlm"}.get(recipe.stem, recipe.stem.split("_")[0])
    args = parse_options(import_module(f"samestep.train.{task}").Options, ["--config", str(recipe)])
    assert args.is_demo
    assert any(recipe.name in page.read_text() for page in PAGES)


def test_help_answers_without_importing_torch():
    modules = sorted({module for module in SCRIPTS.values() if module.startswith("samestep")})
    program = f"""
import contextlib, importlib, sys
from samestep.utils.script import run_script
for name in {modules}:
    with contextlib.suppress(SystemExit):
        run_script(None, importlib.import_module(name).Options, ["--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage:") == len(modules)


def run_in(folder, script):
    import os

    os.chdir(folder)
    run_path(script)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_task_in_the_docs_trains_and_resumes(tmp_path, processes):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your_task.md").read_text(), re.S)[0]
    assert len([line for line in code.splitlines() if line]) <= 30
    (tmp_path / "mine.py").write_text(code)
    whole, killed = (tmp_path / name / "runs/mine" for name in ("whole", "killed"))

    def start(run):
        run.parents[1].mkdir(exist_ok=True)
        return Job(run_in, run.parents[1], str(tmp_path / "mine.py"), processes=processes)

    job = start(killed)
    while job.running and not (killed / "best").exists():
        time.sleep(0.005)
    job.send(signal.SIGKILL)
    assert -signal.SIGKILL in job.wait()
    assert "Resuming from" in start(killed).finish()
    assert f"on {processes} cpu process" in start(whole).finish()
    assert_identical(killed, whole)
    scores = list(logged(whole, "val/loss").values())
    assert scores[-1] < scores[0] / 4
