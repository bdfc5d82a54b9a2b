"""Writing `model/` and `best/`."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from samestep.engine.checkpoints.format import EXTRA_STATE, WEIGHTS
from samestep.engine.checkpoints.model_state import split_state
from samestep.engine.checkpoints.run_folder import SCORES
from samestep.engine.distributed.backends import Backend, is_sharded, unsharded
from samestep.engine.distributed.collectives import on_main
from samestep.engine.protocols import Exports, implements
from samestep.engine.reporting.model_card import write_model_card
from samestep.engine.state import State
from samestep.utils.files import replacing_folder
from samestep.utils.logger import json_numbers


def export_model(backend: Backend, folder: Path, step: int, metrics: dict[str, float], run: State) -> None:
    """All processes call this. A model without an `export` of its own is saved as its state dict."""
    with backend.unsharded_model(on_device=False) as module:
        export = module.export if not is_sharded(module) and implements(module, Exports) else None
        state: dict[str, Any] = {} if export else {name: unsharded(each) for name, each in module.state_dict().items()}

        def write() -> None:
            with replacing_folder(folder) as temporary:
                if export:
                    export(temporary)
                else:
                    weights, rest = split_state(state)
                    save_file(weights, temporary / WEIGHTS)
                    if rest:
                        torch.save(rest, temporary / EXTRA_STATE)
                write_model_card(temporary, run, step, metrics or run.last_metrics)
                (temporary / SCORES).write_text(json.dumps({"step": step, "metrics": json_numbers(metrics)}, indent=1))

        on_main(backend.accelerator, write, f"save {folder}")
