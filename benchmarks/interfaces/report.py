"""Runs each case in a new process with an empty cache, and prints a table of start-up, throughput and peak memory."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks import RECIPES
from benchmarks.interfaces.cases import CASES, COUNTS, MAKERS, Case
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script

_SIZES = ("small", "large")


@dataclass
class Options:
    """A line through the times of the small and the large input gives the start-up and the throughput."""

    only: tuple[str, ...] = ()
    """Time the cases whose names begin with one of these, such as embed. Default: all."""
    threads: int = 2
    folder: Path | None = None
    """Keep the inputs and the models here, for another call."""


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(command: str, folder: Path, threads: int) -> Measured:
    first, *words = shlex.split(command)
    module = ["samestep.cli"] if first == "samestep" else ["benchmarks.interfaces.programs", first]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"SAMESTEP_CACHE": cache, "OMP_NUM_THREADS": str(threads)}
        environment["PYTHONPATH"] = os.pathsep.join([str(RECIPES.parent), *filter(None, [os.getenv("PYTHONPATH")])])
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", *module, *words], cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RunError(f"`{command}` failed:\n{output.read()[-2000:]}")
    return Measured(seconds, 1024 * usage.ru_maxrss)


def _in_fresh_folder(command: str, root: Path, size: int, threads: int) -> Measured:
    """So that no run finds the results of an earlier one."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        for each in (root / _SIZES[size]).iterdir():
            if each.name not in ("runs", "exported"):
                Path(folder, each.name).symlink_to(each)
        return measure(command, Path(folder), threads)


def _cells(command: str, unit: str | None, root: Path, threads: int) -> str:
    if unit is None:
        only = _in_fresh_folder(command, root, 0, threads)
        return f"{only.seconds:.1f} | | {only.peak_bytes / 1e6:,.0f}"
    few, many = COUNTS[unit]
    small = _in_fresh_folder(command.format(count=few), root, 0, threads)
    large = _in_fresh_folder(command.format(count=many), root, 1, threads)
    each = max(large.seconds - small.seconds, 0.01) / (many - few)
    return f"{small.seconds - few * each:.1f} | {1 / each:,.1f} | {large.peak_bytes / 1e6:,.0f}"


def _prepare(root: Path, threads: int) -> None:
    for size, name in enumerate(_SIZES):
        if not (root / name).exists():
            subprocess.run([sys.executable, "-m", "benchmarks.interfaces.inputs", root / name, str(size)], check=True)
    if not (done := root / "models are made").exists():
        for case in MAKERS:
            measure(case.command, root / "small", threads)
        done.touch()


def _report(cases: list[Case], root: Path, threads: int) -> None:
    _prepare(root, threads)
    print("| interface | large input | start-up, s | inputs a second | peak MB |\n" + "| --- " * 5 + "|")
    for case in cases:
        size = f"{COUNTS[case.unit][1]:,} {case.unit.removeprefix('few_')}" if case.unit else ""
        print(f"| `{case.name}` | {size} | {_cells(case.command, case.unit, root, threads)} |", flush=True)
        if case.peer:
            name, command = case.peer
            print(f"| The same in {name} | {size} | {_cells(command, case.unit, root, threads)} |", flush=True)


def main(options: Options) -> None:
    cases = [case for case in CASES if not options.only or case.name.startswith(options.only)]
    if not cases:
        raise UserError(f"--only matches none of the cases: {', '.join(case.name for case in CASES)}.")
    with tempfile.TemporaryDirectory() as temporary:
        _report(cases, (options.folder or Path(temporary)).absolute(), options.threads)


if __name__ == "__main__":
    run_script(main, Options)
