"""Writing `model/` and `best/`."""

import json
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from samestep.engine.calling import is_stock
from samestep.engine.checkpoints.format import EXTRA_STATE, WEIGHTS
from samestep.engine.checkpoints.model_card import write_model_card
from samestep.engine.checkpoints.model_state import split_state
from samestep.engine.checkpoints.run_folder import SCORES
from samestep.engine.checkpoints.state import State
from samestep.engine.distributed.backends import Backend, is_sharded, unsharded
from samestep.engine.distributed.collectives import failing_together
from samestep.engine.distributed.on_demand import wait_for_all_ranks
from samestep.engine.protocols import Exports, implements, stays_sharded
from samestep.engine.weights.deferred import Deferred, replace_values
from samestep.engine.weights.files import write_tensors
from samestep.engine.weights.precision import exported_state
from samestep.utils.logger import json_numbers
from samestep.utils.outputs.models import replacing_model


def export_model(backend: Backend, folder: Path, step: int, metrics: dict[str, float], run: State) -> None:
    """All processes call this. A model without an `export` of its own is saved as its state dict."""
    accelerator = backend.accelerator
    with backend.unsharded_model(on_device=False) as module:
        # Only a model that the caller has sharded is still so here, and all ranks must then gather it.
        state = {name: unsharded(each) for name, each in module.state_dict().items()} if is_sharded(module) else None

        def write() -> None:
            with replacing_model(folder) as temporary:
                if state is None and implements(module, Exports):
                    _load_unless_it_stays_sharded(cast(nn.Module, module))
                    module.export(temporary)
                elif is_stock(module):
                    _load_unless_it_stays_sharded(module)
                    cast(Any, module).save_pretrained(temporary, state_dict=state)
                else:
                    weights, rest = split_state(exported_state(module, state))
                    write_tensors(weights, temporary / WEIGHTS)
                    if rest:
                        torch.save(rest, temporary / EXTRA_STATE)
                intervals = run.best_intervals if metrics else run.last_intervals
                write_model_card(temporary, run, step, metrics or run.last_metrics, intervals)
                scores = {"step": step, "metrics": json_numbers(metrics)}
                scores |= {"intervals": intervals} if metrics and intervals else {}
                (temporary / SCORES).write_text(json.dumps(scores, indent=1))

        with failing_together(accelerator, f"save {folder}"):
            try:
                if accelerator.is_main_process:
                    write()
            finally:
                wait_for_all_ranks()


def _load_unless_it_stays_sharded(module: nn.Module) -> None:
    """A user's own `export` gets ordinary tensors, in the main process's host memory."""
    for parameter in () if stays_sharded(module) else module.parameters():
        if isinstance(parameter, Deferred):
            replace_values(parameter, parameter.read())


def save_weights(model: nn.Module, folder: Path) -> None:
    """For the `export` of a model that is not one of transformers'."""
    write_tensors(exported_state(model), folder / WEIGHTS)
