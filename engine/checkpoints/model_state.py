"""The model's part of a checkpoint: all that training has changed, and no weight that stayed frozen."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samestep.engine.checkpoints.format import AVERAGE, EXTRA_STATE, WEIGHTS, check_loadable, load_data
from samestep.engine.checkpoints.migrations import migrate_weights
from samestep.engine.checkpoints.shards import read_shards
from samestep.engine.digests import tensors_digest
from samestep.engine.distributed.backends import Backend, copy_into
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.modules import changing_tensors, layers_with_extra_state, state_tensors
from samestep.engine.weights.deferred import Deferred
from samestep.engine.weights.files import open_tensors
from samestep.engine.weights.precision import identifying_values, upcast
from samestep.utils.errors import UserError

_OUTSIDE = "outside the model"


class ModelState:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.module = backend, backend.module
        # A frozen parameter may change all the same, as an EMA teacher's does, and `.data` leaves no trace but that.
        self.unchanged = {name: _local_digest(each) for name, each in _frozen(self.module).items()}
        for name, layer in layers_with_extra_state(self.module).items():
            check_loadable(f"{type(layer).__name__}.get_extra_state() ({name})", layer.get_extra_state())

    def update(self) -> bool:
        """Look for frozen parameters that have changed or thawed since, and say whether there were any."""
        tensors = state_tensors(self.module)
        changed = [
            name
            for name, digest in self.unchanged.items()
            if tensors[name].requires_grad or _local_digest(tensors[name]) != digest
        ]
        anywhere = {name for part in all_gather_objects(self.backend.accelerator, changed) for name in part}
        self.unchanged = {name: digest for name, digest in self.unchanged.items() if name not in anywhere}
        return bool(anywhere)

    def gather(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """For model.safetensors and for extra_state.bin. All processes call this."""
        tensors = {name: each for name, each in state_tensors(self.module).items() if name not in self.unchanged}
        extra = {name: layer.get_extra_state() for name, layer in layers_with_extra_state(self.module).items()}
        outside = {_OUTSIDE: [each.detach() for each in self.backend.outside]} if self.backend.outside else {}
        return split_state(self.backend.gather_weights(tensors) | extra | outside)

    def frozen_values(self, folder: Path) -> dict[str, Tensor]:
        """A copy of the frozen parameters that loading `folder` would overwrite."""
        saved = saved_names(folder)
        return {name: each.detach().clone() for name, each in _frozen(self.module).items() if name in saved}

    def load(self, folder: Path) -> None:
        saved = read_weights(folder, self.module, self.backend.outside)
        outside = saved.pop(_OUTSIDE, [])
        shapes = [[each.shape for each in group] for group in (outside, self.backend.outside)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"{folder} was saved with {len(outside)} optimizer parameters outside the model, which are not the "
                f"{len(shapes[1])} of this run. Build the optimizer as before, or name another --checkpoint_dir."
            )
        for parameter, value in zip(self.backend.outside, outside, strict=False):
            copy_into(parameter, value)
        self.backend.load_weights(_set_extra_state(self.module, saved))
        self.backend.load_average(read_average(folder))
        self.unchanged = {name: digest for name, digest in self.unchanged.items() if name not in saved}


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What safetensors can hold, and the rest. It refuses tensors that share memory, so those are copied."""
    weights: dict[str, Tensor] = {}
    rest, storages = {}, set()
    for name, value in state.items():
        if isinstance(value, Deferred | DTensor):
            weights[name] = value
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            storage = value.untyped_storage().data_ptr()
            weights[name] = (value.clone() if storage in storages else value).detach().contiguous()
            storages.add(storage)
        else:
            rest[name] = value
    return weights, rest


def saved_names(folder: Path) -> set[str]:
    return set(_open_weights(folder))


def _open_weights(folder: Path) -> dict[str, Deferred]:
    return open_tensors(folder / WEIGHTS) | read_shards(folder / WEIGHTS)


def frozen_digest(module: nn.Module, saved: set[str]) -> str:
    """Of the parameters that a checkpoint leaves out, which the model must therefore bring unchanged."""
    left_out = {name: each for name, each in _frozen(module).items() if name not in saved}
    return tensors_digest(identifying_values(module, left_out))


def read_weights(folder: Path, module: nn.Module, outside: Sequence[Tensor] = ()) -> dict[str, Any]:
    """A checkpoint's part of the state dict, which must have all that `module` trains."""
    saved: dict[str, Any] = dict(_open_weights(folder))
    saved |= load_data(folder / EXTRA_STATE) if (folder / EXTRA_STATE).exists() else {}
    tensors, extra = state_tensors(module), layers_with_extra_state(module)
    as_built = {name: layer.get_extra_state() for name, layer in extra.items()}
    saved = migrate_weights(folder, saved, as_built | {_OUTSIDE: [each.detach() for each in outside]})
    wanted = [*changing_tensors(module), *extra]
    faults = {
        "missing from the checkpoint": [name for name in wanted if name not in saved],
        "unexpected in the checkpoint": sorted(saved.keys() - {*tensors, *extra, _OUTSIDE}),
        "of another shape": [name for name in tensors if name in saved and saved[name].shape != tensors[name].shape],
    }
    found = [f"{len(names)} {fault} ({', '.join(names[:3])})" for fault, names in faults.items() if names]
    if found:
        raise UserError(
            f"The weights in {folder} are not this model's: {'; '.join(found)}. "
            "Build the model as before, or name another --checkpoint_dir."
        )
    return saved


def read_average(folder: Path) -> dict[str, Tensor]:
    return load_data(folder / AVERAGE, mapped=True) if (folder / AVERAGE).exists() else {}


def load_weights(folder: Path, module: nn.Module) -> None:
    """Into a model that is not being trained, and so with the EMA if the checkpoint has one."""
    saved, tensors = read_weights(folder, module) | read_average(folder), state_tensors(module)
    saved.pop(_OUTSIDE, None)
    upcast(module, saved)
    for name, value in _set_extra_state(module, saved).items():
        copy_into(tensors[name], value)


def _set_extra_state(module: nn.Module, saved: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the rest of `saved`."""
    layers = layers_with_extra_state(module)
    for name in [name for name in layers if name in saved]:
        layers[name].set_extra_state(saved[name])
    return {name: value for name, value in saved.items() if name not in layers}


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    tensors = state_tensors(module).items()
    return {name: each for name, each in tensors if isinstance(each, nn.Parameter) and not each.requires_grad}


def _local_digest(tensor: Tensor) -> str:
    return tensors_digest([tensor.to_local() if isinstance(tensor, DTensor) else tensor])
