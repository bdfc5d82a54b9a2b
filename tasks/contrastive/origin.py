"""The fingerprints of the weights that a run began with, by which `export --interpolate` knows them again."""

import json
from pathlib import Path

from torch import nn

from samestep.tasks.common.pretrained import weights_digest
from samestep.utils.files import read_json
from samestep.utils.logger import Logger
from samestep.utils.outputs import write_run_file

ORIGIN = "origin.json"


def record_origin(parts: dict[str, nn.Module], logger: Logger) -> None:
    """For a new run, before anything changes the weights. `parts` are the pretrained model, or its towers."""
    if logger.is_main:
        text = json.dumps({name: weights_digest(part) for name, part in parts.items()}, indent=1) + "\n"
        logger.once_accepted.append(lambda: write_run_file(logger.folder, ORIGIN, text))


def is_origin(run: Path, name: str, part: nn.Module) -> bool | None:
    """None if the run has no record of that part."""
    recorded = read_json(run / ORIGIN).get(name)
    return None if recorded is None else bool(recorded == weights_digest(part))
