"""`samestep.fit`: a training script as a function."""

import json
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from samestep.cli import TASKS, check_choice
from samestep.utils.errors import RunError
from samestep.utils.files import read_json
from samestep.utils.options.parsing import options_from_keywords
from samestep.utils.script import explaining_errors, prepare_environment


def run_task(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    check_choice("task", task, list(TASKS))
    prepare_environment()
    script = import_module(f"samestep.train.{task}")
    args = options_from_keywords(script.Options, options)
    folder = Path(args.checkpoint_dir).expanduser()
    with explaining_errors(args), _leaving_no_trace(folder):
        try:
            script.main(args)
        except SystemExit as stopped:  # by a signal, after a checkpoint
            message = f"The run in {folder} was stopped and saved. The same call continues it."
            raise (KeyboardInterrupt if stopped.code == 128 + signal.SIGINT else RunError)(message) from None
    return read_json(folder / (_last_test(folder)["file"] if args.test_only else "results.json"))


def _last_test(folder: Path) -> Any:
    return json.loads((folder / "tests.jsonl").read_bytes().splitlines()[-1])


@contextmanager
def _leaving_no_trace(folder: Path) -> Iterator[None]:
    """A script sets the process up for its one run. The next run, and the caller, get it as it was."""
    import torch

    from samestep.engine.toolkit import run_folder
    from samestep.engine.toolkit import borrowed_globals
    from samestep.engine.toolkit import internals

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    tf32, attention = torch.backends.cudnn.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()
    try:
        with internals.fresh_accelerate_state(), borrowed_globals(device), warnings.catch_warnings():
            yield
    finally:
        run_folder.unlock(folder)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = tf32
        torch.backends.cuda.enable_cudnn_sdp(attention)
