"""Turns what an earlier release stored into today's. No other module knows the formats apart.

Release 0.1 wrote format 1, and release 0.2 format 2. They are converted as they are read, and stay as they are on disk.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.engine.checkpoints.format import FORMAT, MANIFEST, STATE, stored_options
from samestep.engine.checkpoints.state import State
from samestep.engine.data.order import Position
from samestep.utils.files import read_json
from samestep.utils.logger import json_numbers

# For each option that a stored run may lack, the value that leaves such a run as it was. An option whose default
# changes what a run does needs a line here.
_BEFORE_THE_OPTION: dict[str, Any] = {
    # New in release 0.2
    **{"schedule": "cosine", "layer_decay": 1.0, "ema_decay": 0.0, "bitwise": False, "eval_on_start": False},
    **{"native_dropout": True, "export_dtype": "float32", "load_in_4bit": False},
    **{"group_column": None, "negative_column": [], "data_weights": []},
    **{"train_last_blocks": [], "patch_dropout": 0.0, "matryoshka_dims": []},
    **{"agreement": 0.0, "resave_share": 0.0, "resize_share": 0.0, "flip": False, "calibration_photos": 0},
    **{"max_pixels": None, "image_layers": None, "box_pointer": False, "box_flips": "none", "system": None},
    **{"events": None, "band": None, "notch": None, "resample": None, "reference": None, "folds": None},
    **{"targets": "classes", "features": []},
    **{"simplify": False, "condition": "none"},
    **{"folder_classes": False, "bare_labels": True, "literal_rows": True},
    # New since
    **{"hold_out_column": "ignore", "near_copies": "ignore", "stratify": False, "white_level": "each"},
    "allow_truncated": True,
    "objective": "sft",
    **{"auto_group": False, "match_rates": False, "triggers": "changes", "refit_heads": False, "keep_signal": True},
    **{"full_tuning": False, "teacher": None},
}


def _format_of(checkpoint: Path) -> int:
    return int(read_json(checkpoint / MANIFEST).get("format", FORMAT))


def _began_in_format_1(checkpoint: Path) -> bool:
    return _format_of(checkpoint) == 1 or read_json(checkpoint / STATE).get("first_format") == 1


def migrate_options(options: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The options of the run that wrote `checkpoint`, as today's scripts name them."""
    migrated = _renamed({**_BEFORE_THE_OPTION, **options})
    if _began_in_format_1(checkpoint):
        migrated["native_dropout"] = True
        migrated["continue_adapter"] = not migrated.get("merge_lora")
        if migrated["targets"] == "auto":  # release 0.2 stored its default, and took the labels as classes even so
            migrated["targets"] = "classes"
    return migrated


def newer_options(options: Mapping[str, Any], checkpoint: Path) -> list[str]:
    """Those that did not exist when the run began. Its recipe may have gained them since."""
    recorded = read_json(checkpoint / STATE).get("identity", {}).get("newer options", [])
    return [name for name in _BEFORE_THE_OPTION if name in recorded or name not in options]


def _renamed(options: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(options)
    if renamed.get("encoding") in ("compact", "meshxl"):
        renamed["tokenization"] = renamed.pop("encoding")
    return renamed


def read_state(checkpoint: Path) -> State:
    values = json.loads((checkpoint / STATE).read_bytes())
    values.pop("first_format", None)
    state = State(**values | {"position": Position(**values["position"])})
    if _format_of(checkpoint) == FORMAT:
        return state

    state.migrated_options = stored_options(checkpoint.parent.parent)
    state.identity["newer options"] = newer_options(state.migrated_options, checkpoint)
    for kind in ("fixed", "reported"):
        state.identity[kind] = migrate_options(state.identity[kind], checkpoint)
    if not state.migrated_options.get("train_data"):  # of a user's own `args`, these were stored as their defaults
        state.identity.pop("pretrained weights", None)
        for name in ("optimizer", "pretrained_weights"):
            state.identity["fixed"].pop(name, None)
    if _format_of(checkpoint) == 1:
        state.sound_step = state.step - state.skipped_in_a_row - bool(state.skipped_in_a_row)
        state.best_step = _step_with_best_metrics(checkpoint.parent.parent / "metrics.jsonl", state)
    return state


def _step_with_best_metrics(log: Path, state: State) -> int:
    """Format 1 does not record the best step, so it is found by its scores."""
    best = {f"val/{name}": value for name, value in json_numbers(state.best_metrics).items()}
    lines = log.read_bytes()[: state.log_bytes].splitlines() if log.exists() and best else []
    return next((line["step"] for line in map(json.loads, lines) if best.items() <= line.items()), 0)


def unfingerprinted_weights(checkpoint: Path, saved_names: set[str]) -> set[str]:
    """The frozen weights that the run's fingerprint leaves out. That of format 1 covers those that are saved too."""
    return set() if _format_of(checkpoint) == 1 else saved_names


def migrate_weights(checkpoint: Path, saved: dict[str, Any], as_built: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no extra state and no parameters outside the model, so those stay `as_built`."""
    return {**as_built, **saved} if _format_of(checkpoint) == 1 else saved


def migrate_optimizer(checkpoint: Path, saved: dict[str, Any], kind: str, groups: list[list[str]]) -> dict[str, Any]:
    """Format 1 holds each parameter's state alone. `kind` and `groups` describe the optimizer that is to load it."""
    if _format_of(checkpoint) > 1:
        return saved
    has_moments = any("exp_avg" in values for values in saved.values())
    misfits = ("SGD", "RMSprop", "Adagrad") if has_moments else ("Adam", "AdamW")
    trained = {name for group in groups for name in group}
    return {
        "state": {name: values for name, values in saved.items() if name in trained},
        "param_groups": [{"params": group} for group in groups],
        "kind": "another" if saved and kind in misfits else kind,
        "as_built": [{} for _ in groups],
    }
