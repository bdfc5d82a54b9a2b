"""An optimizer's part of a checkpoint: its own `state_dict`, with names where that has the parameters' numbers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.engine.checkpoints.format import load_data
from samestep.engine.checkpoints.migrations import migrate_optimizer
from samestep.engine.distributed.backends import Backend, is_sharded, like, mirrors
from samestep.engine.modules import state_tensors
from samestep.utils.errors import UserError

# Derived from the options anew at each start, or a matter of the device.
_UNREPORTED = ("lr", "initial_lr", "fused", "foreach", "capturable", "param_names")


class OptimizerState:
    """A group's entry may be a setting, such as `betas`, or state, such as Prodigy's `d`, and nothing marks which.

    So each checkpoint also holds the groups as the script built them. An entry that the script now builds otherwise
    was changed by the user, and stays. All others are restored.
    """

    def __init__(self, backend: Backend, optimizer: Any, kind: str) -> None:
        self.backend, self.optimizer, self.kind = backend, optimizer, kind
        self.as_built = [_settings(group) for group in optimizer.param_groups]
        self.names = {parameter: name for name, parameter in state_tensors(backend.module).items()}
        self.names |= {parameter: f"outside the model {index}" for index, parameter in enumerate(backend.outside)}

    def gather(self) -> dict[str, Any]:
        """All processes call this."""
        own = self.optimizer.state_dict()
        names = {number: self._name(parameter) for number, parameter in self._numbered(own).items()}
        state = {names.get(number, number): values for number, values in own["state"].items()}
        groups = [_settings(group) | {"params": [names[n] for n in group["params"]]} for group in own["param_groups"]]
        return {**own, "state": state, "param_groups": groups, "kind": self.kind, "as_built": self.as_built}

    def load(self, path: Path, keep_lr: bool) -> list[str]:
        """Returns the settings that the user has changed. `keep_lr` is for a scheduler, which is restored too."""
        saved = load_data(path, mapped=is_sharded(self.backend.module))  # each rank needs only its rows
        trained = [[self._name(each) for each in group["params"]] for group in self.optimizer.param_groups]
        saved = migrate_optimizer(path.parent, saved, self.kind, trained)
        if saved.pop("kind") != self.kind:
            raise _another_optimizer(path, f"it was not {self.kind}")
        as_built = saved.pop("as_built")
        self._add_later_groups(saved["param_groups"][len(as_built) :])
        own = self.optimizer.state_dict()
        parameters = self._numbered(own)
        numbers = {self._name(parameter): number for number, parameter in parameters.items()}
        group_of = {name: at for at, group in enumerate(saved["param_groups"]) for name in group["params"]}
        if differing := sorted(numbers.keys() ^ group_of.keys()):
            raise _another_optimizer(path, f"only one of the two trains {', '.join(differing[:3])}")

        groups, changes = [], []
        for group in own["param_groups"]:
            at = group_of[self._name(parameters[group["params"][0]])] if group["params"] else None
            restored = {} if at is None else _settings(saved["param_groups"][at])
            before = as_built[at] if at is not None and at < len(as_built) else group
            changed = [key for key in group if key in restored and not _equal(group[key], before.get(key, group[key]))]
            kept = {key: group[key] for key in changed if not (keep_lr and key in ("lr", "initial_lr"))}
            changes += [
                f"the optimizer's {key} was {restored[key]} and is now {value}"
                for key, value in kept.items()
                if key not in _UNREPORTED and not _equal(value, restored[key])
            ]
            groups.append(group | _on_devices_of(group, restored) | kept)
        state = {
            numbers.get(name, name): _placed(parameters[numbers[name]], values) if name in numbers else values
            for name, values in saved["state"].items()
        }
        self._load({**saved, "state": state, "param_groups": groups}, parameters, path)
        return list(dict.fromkeys(changes))

    def _load(self, saved: dict[str, Any], parameters: Mapping[Any, Tensor], path: Path) -> None:
        try:
            self.optimizer.load_state_dict(saved)
        except KeyError as error:
            raise _another_optimizer(path, f"its state has no {error}") from None
        # torch casts all state to the parameter's type, also counters and float32 copies of bf16 weights.
        for number, parameter in parameters.items():
            loaded = getattr(self.optimizer, "state", {}).get(parameter, {})
            for key, value in saved["state"].get(number, {}).items():
                if key != "step" and isinstance(value, Tensor) and key in loaded and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)

    def _add_later_groups(self, groups: list[dict[str, Any]]) -> None:
        """Those that the script added during the run, for layers that it unfroze."""
        parameters = {name: parameter for parameter, name in self.names.items()}
        present = {self._name(each) for group in self.optimizer.param_groups for each in group["params"]}
        for group in groups:
            if present.isdisjoint(group["params"]) and parameters.keys() >= set(group["params"]):
                self.optimizer.add_param_group(group | {"params": [parameters[name] for name in group["params"]]})

    def _numbered(self, state_dict: Mapping[str, Any]) -> dict[Any, Tensor]:
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        return dict(zip(numbers, parameters, strict=True))

    def _name(self, parameter: Tensor) -> str:
        if parameter not in self.names:
            raise UserError("A parameter was created during the run. Create it before do_train, frozen if need be.")
        return self.names[parameter]


def _placed(parameter: Tensor, values: dict[str, Any]) -> dict[str, Any]:
    def place(key: str, value: Any) -> Any:
        return like(parameter, value) if mirrors(parameter, key, value) else _in_memory(value)

    return {key: place(key, value) for key, value in values.items()}


def _in_memory(value: Any) -> Any:
    """The checkpoint's files will be deleted."""
    if type(value) is dict:
        return {key: _in_memory(each) for key, each in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value


def _on_devices_of(group: Mapping[str, Any], restored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.to(group[key].device) if isinstance(value, Tensor) and isinstance(group.get(key), Tensor) else value
        for key, value in restored.items()
    }


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with NumPy's numbers as Python's, which a stock `load_state` accepts."""

    def copied(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return value.detach().clone() if isinstance(value, Tensor) else value.copy() if type(value) is list else value

    return {key: copied(value) for key, value in group.items() if key != "params"}


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a.cpu(), b.cpu())
    return a is b or repr(a) == repr(b) or (isinstance(a, int | float) and bool(a == b))


def _another_optimizer(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path.parent} is from another optimizer: {cause}. Build it as before, or name another --checkpoint_dir."
    )
