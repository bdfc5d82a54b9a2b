"""`make test-gpu`: run the checks on this machine's accelerator, and print a report to send to the maintainers."""

import os
import platform
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from unittest import mock

from samestep import __version__
from samestep.cli import TASKS
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script

CASES = (*TASKS, "dpo", "kto", "simpo")


@dataclass
class Options:
    """Compares each training script and command on this machine's accelerator with the CPU. Downloads nothing."""

    tasks: tuple[str, ...] = CASES
    """The training scripts and preference objectives to check."""
    skip: tuple[str, ...] = ()
    """Checks to leave out, by their names in the report, such as one that ends the process."""
    pretend: bool = False
    """Check the tests' pretend device, which runs the GPU's code path with the CPU's kernels."""
    float64: bool = True
    """--no_float64 makes the pretend device refuse float64, as Apple's MPS does."""


def describe_machine(device):
    import torch

    from samestep.engine.devices import device_name, memory_meter

    names = ("torch", "accelerate", "transformers")
    packages = ", ".join([f"samestep {__version__}", *(f"{name} {metadata.version(name)}" for name in names)])
    meter, count = memory_meter(device), torch.get_device_module(device).device_count()
    memory = f", {meter.mem_get_info(device)[1] / 2**30:.0f} GiB" if meter else ""
    lines = [packages, f"Python {platform.python_version()}, {platform.platform()}"]
    lines.append(f"{count} x {device_name(device)} ({device.type}{memory})")
    if device.type == "cuda":
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        lines.append(f"{toolkit}, cuDNN {torch.backends.cudnn.version()}, compute capability {capability}")
    return "\n".join(lines)


def run_checks(task, folder, skip):
    """Each check's name, its outcome, what it found, and its traceback if it failed."""
    from tests.device.checks import Case, Skipped, checks_of

    case = Case(task, folder)
    for name, check in checks_of(task).items():
        try:
            if name in skip:
                raise Skipped("as asked")
            yield name, "passed", check(case), ""
        except Skipped as reason:
            yield name, "skipped", str(reason), ""
        except Exception as error:
            yield name, "FAILED", type(error).__name__, traceback.format_exc(limit=-8)


def main(args):
    if unknown := [task for task in args.tasks if task not in CASES]:
        raise UserError(f"There is no task '{unknown[0]}'. The tasks are: {', '.join(CASES)}.")
    os.environ.update(HF_HUB_OFFLINE="1", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    import torch

    from tests.support import pretend_device

    if args.pretend:
        pretend_device.install()
        pretend_device.rules.float64 = args.float64
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise UserError(
            f"torch {torch.__version__} finds no accelerator, so nothing was checked. If this machine has one, look at "
            "its driver, at $CUDA_VISIBLE_DEVICES and at whether this is a CPU build of torch. "
            "`make test-gpu FLAGS=--pretend` runs the checks on a pretend device."
        )
    print(describe_machine(device), end="\n\n")
    began, outcomes, failures = time.monotonic(), Counter(), []
    for task in args.tasks:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SAMESTEP_CACHE=f"{folder}/cache"):
            for name, outcome, finding, trace in run_checks(task, Path(folder), args.skip):
                print(f"{task:12}{name:15}{outcome:9}{finding}", flush=True)
                outcomes[outcome] += 1
                failures += [f"\n{task}, {name}:\n{trace}"] if trace else []
    counts = ", ".join(f"{count} {outcome.lower()}" for outcome, count in outcomes.items())
    print(*failures, f"\n{counts} in {time.monotonic() - began:.0f} s.", flush=True)
    if failures:
        raise RunError("Some checks failed. Please send the maintainers all of the above.")


if __name__ == "__main__":
    run_script(main, Options)
