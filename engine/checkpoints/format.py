"""Writing and reading one checkpoint."""

import json
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn

from samestep.engine.data.order import Position
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import on_all_ranks, on_main
from samestep.engine.modules import changing_tensors
from samestep.utils.errors import UserError
from samestep.utils.files import checksum, replacing_folder

FORMAT = 1
MANIFEST, STATE, WEIGHTS, OPTIMIZER = "manifest.json", "state.json", "model.safetensors", "optimizer.bin"


@dataclass
class State:
    """All that a run needs to go on, beside its tensors. Random generators are seeded afresh at every step."""

    identity: dict[str, Any]
    step: int = 0
    position: Position = field(default_factory=Position)
    processes: int = 1
    micro_batch_size: int = 1
    evaluated_at: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    stale_evaluations: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    examples_seen: int = 0
    examples_dropped: int = 0
    dropped: list[list[Any]] = field(default_factory=list)  # file, reason and row of each
    log_bytes: int = 0


def read_state(folder: Path) -> State:
    values = json.loads((folder / STATE).read_bytes())
    return State(**values | {"position": Position(**values["position"])})


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} has format {manifest['format']}, from a newer samestep. Upgrade samestep.")
        for name in dict.fromkeys([STATE, WEIGHTS, OPTIMIZER, *manifest["files"]]):
            path, entry = folder / name, manifest["files"][name]
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != entry["bytes"] or checksum(path) != entry["xxh3_128"]:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is missing or unreadable"
    return None


def save_checkpoint(backend: Backend, state: State, folder: Path) -> None:
    """All processes call this. `folder` appears whole or not at all."""
    accelerator = backend.accelerator
    backend.share_statistics()
    weights, optimizer = backend.weights(), backend.optimizer_state()
    doing = f"save {folder}"
    with ExitStack() as stack:
        temporary = on_main(accelerator, lambda: stack.enter_context(replacing_folder(folder)), doing)

        def write() -> None:
            if not temporary.is_dir():
                raise UserError(f"Not every machine sees {folder.parent}. Put --checkpoint_dir on a shared disk.")
            with _saving(accelerator, weights, optimizer):
                accelerator.save_state(str(temporary))

        def seal() -> None:
            (temporary / STATE).write_text(json.dumps(asdict(state), indent=1))
            paths = sorted(path for path in temporary.rglob("*") if path.is_file())
            files = {
                path.relative_to(temporary).as_posix(): {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}
                for path in paths
            }
            manifest = {"format": FORMAT, "step": state.step, "files": files}
            (temporary / MANIFEST).write_text(json.dumps(manifest, indent=1))
            stack.close()

        on_all_ranks(accelerator, write, doing)
        on_main(accelerator, seal, doing)


@contextmanager
def _saving(accelerator: Accelerator, weights: dict[str, Tensor], optimizer: dict[str, Any]) -> Iterator[None]:
    """Make `save_state` write these. Left alone it adds frozen weights, and pickled shards tied to one layout."""

    def hook(models: object, to_save: list[dict[str, Tensor]], folder: str) -> None:
        to_save.append(weights)
        accelerator.save(optimizer, Path(folder) / OPTIMIZER)

    hidden = {name: getattr(accelerator, name) for name in ("_models", "_optimizers", "_schedulers", "_dataloaders")}
    naming = accelerator.project_configuration.automatic_checkpoint_naming
    vars(accelerator).update({name: [] for name in hidden})
    accelerator.project_configuration.automatic_checkpoint_naming = False
    try:
        with accelerator.register_save_state_pre_hook(hook):
            yield
    finally:
        vars(accelerator).update(hidden)
        accelerator.project_configuration.automatic_checkpoint_naming = naming


def read_weights(folder: Path, module: nn.Module) -> dict[str, Tensor]:
    """A checkpoint's weights, which must be exactly those that `module` trains."""
    saved, wanted = load_file(folder / WEIGHTS), changing_tensors(module)
    faults = {
        "missing from the checkpoint": [name for name in wanted if name not in saved],
        "unexpected in the checkpoint": [name for name in saved if name not in wanted],
        "of another shape": [name for name in wanted if name in saved and saved[name].shape != wanted[name].shape],
    }
    found = [f"{len(names)} {fault} ({', '.join(names[:3])})" for fault, names in faults.items() if names]
    if found:
        raise UserError(
            f"The weights in {folder} are not this model's: {'; '.join(found)}. "
            "Build the model as before, or name another --checkpoint_dir."
        )
    return saved


def load_checkpoint(backend: Backend, folder: Path) -> None:
    """Not `load_state`: that unpickles registered objects freely, and cannot change the number of shards."""
    accelerator = backend.accelerator
    backend.load_weights(read_weights(folder, backend.module))
    backend.load_optimizer_state(_load_data(folder / OPTIMIZER))
    if accelerator.scaler is not None and (folder / "scaler.pt").exists():
        accelerator.scaler.load_state_dict(_load_data(folder / "scaler.pt"))
    for index, registered in enumerate(accelerator._custom_objects):
        registered.load_state_dict(_load_data(folder / f"custom_checkpoint_{index}.pkl"))


def _load_data(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UserError(f"{path} is missing: the run was saved without that registered object.") from None
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors and plain values, and loading it could run code.") from None
