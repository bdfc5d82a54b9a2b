"""The options in a user's own `args`: an `argparse.Namespace`, a dict, or any object with attributes."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from numbers import Number
from typing import Any, get_type_hints

from samestep.utils.options.flags import ALIASES
from samestep.utils.options.training import TrainOptions
from samestep.utils.options.values import from_python

# Scripts in the field write 0 or -1 for "not set" in these.
_UNSET_BELOW_ONE = ("start_epoch", "save_every", "eval_every_iteration", "start_eval_after", "early_stopping_patience")
# A script reads its own data and configuration, whatever it calls those options, and its logger names the folder.
_SCRIPTS_OWN = (
    "config",
    "train_data",
    "val_data",
    "test_data",
    "val_fraction",
    "encoding",
    "test_ckpt",
    "checkpoint_dir",
)
# transformers' Trainer, and other scripts of the field.
_OTHER_NAMES = {
    **dict.fromkeys(
        ("max_grad_norm", "grad_clip", "clip_grad", "grad_clip_norm", "gradient_clip_val"), "clip_gradient"
    ),
    **dict.fromkeys(("num_train_epochs", "epochs", "n_epochs"), "max_epoch"),
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), "warm_lr_iters"),
    **dict.fromkeys(("bf16", "fp16"), "mixed_precision"),
    "max_train_steps": "max_steps",
    "learning_rate": "base_lr",
    "warmup_epochs": "warm_lr_epochs",
    "lr_scheduler_type": "schedule",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_accumulation_steps": "batch_size",
    "dataloader_num_workers": "num_workers",
    "logging_steps": "log_every",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "eval_steps": "eval_every_iteration",
    "metric_for_best_model": "criterion",
    "greater_is_better": "criterion_direction",
    "torch_compile": "compile",
    "resume_from_checkpoint": "start_epoch",
}


def read_namespace(args: Any, options: Any) -> tuple[dict[str, Any], list[str]]:
    """The values that `args` gives to fields of the dataclass `options`, and a warning for each of the wrong type."""
    kinds = get_type_hints(options)
    own = [each.name for each in fields(options) if each.name not in _SCRIPTS_OWN]
    given, warnings = {}, []
    for spelling, name in (ALIASES | {name: name for name in own}).items():
        value = args.get(spelling) if isinstance(args, Mapping) else getattr(args, spelling, None)
        if name not in own or value is None or (name == "push_to_hub" and value is False):
            continue
        try:
            value = _converted(name, value, kinds[name])
        except ValueError as error:
            warnings.append(f"args.{spelling} {error}, so the engine leaves it to your script.")
            continue
        is_unset = value is None or (name in _UNSET_BELOW_ONE and value <= 0) or (name == "max_steps" and value == -1)
        if not is_unset:
            given[name] = value
    return given, warnings


def _converted(name: str, value: Any, kind: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    is_plain = all(isinstance(each, str | Number | os.PathLike) or getattr(each, "ndim", None) == 0 for each in parts)
    if not is_plain or (value is True and name in ("push_to_hub", "pretrained_weights")):
        raise ValueError(f"is a {type(value).__name__}")
    return None if value is False and name == "pretrained_weights" else from_python(value, kind)


def misnamed(args: Any, given: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each attribute that looks meant for the engine and is not read: its name, its value, and the option's name."""
    names = [each.name for each in fields(TrainOptions)]
    for spelling, value in (args if isinstance(args, Mapping) else getattr(args, "__dict__", {})).items():
        if spelling in (*names, *ALIASES) or not isinstance(value, str | int | float) or not value:
            continue
        # A slip changes a letter or two. A user's own name, such as val_batch_size, adds a word.
        alike = [name for name in names if name.count("_") >= spelling.count("_") and name not in _SCRIPTS_OWN]
        close = difflib.get_close_matches(spelling.lower(), alike, n=1, cutoff=0.88)
        close = [name for name in close if spelling != f"{name}s"]  # such as the seeds of a sweep
        meant = _OTHER_NAMES.get(spelling) or next(iter(close), None)
        if meant and (meant not in given or spelling not in _OTHER_NAMES) and given.get(meant) != value:
            yield spelling, value, meant
