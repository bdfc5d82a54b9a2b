"""Writing `model/` and `best/`."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from samestep.engine.checkpoints.run_folder import SCORES
from samestep.engine.distributed.backends import Backend, is_sharded, whole
from samestep.engine.distributed.collectives import on_main
from samestep.utils.files import replacing_folder
from samestep.utils.logger import json_numbers


def export_model(backend: Backend, folder: Path, step: int, metrics: dict[str, float]) -> None:
    """All processes call this. A model without an `export` of its own is saved as its state dict."""
    with backend.whole_model(on_device=False) as module:
        export: Any = None if is_sharded(module) else getattr(module, "export", None)
        # Cloned, because safetensors refuses tied weights, and `load_state_dict` wants both of their names.
        state = {} if export else {k: whole(v).cpu().contiguous().clone() for k, v in module.state_dict().items()}

        def write() -> None:
            with replacing_folder(folder) as temporary:
                if export:
                    export(temporary)
                else:
                    save_file(state, temporary / "model.safetensors")
                (temporary / SCORES).write_text(json.dumps({"step": step, "metrics": json_numbers(metrics)}, indent=1))

        on_main(backend.accelerator, write, f"save {folder}")
