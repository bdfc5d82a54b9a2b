"""What makes a run the run that it is, so that a changed command is not continued by mistake."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from samestep.engine.data.fingerprints import describe_data, describe_examples
from samestep.engine.data.order import LoaderSpec
from samestep.engine.digests import describe_values
from samestep.utils.errors import UserError
from samestep.utils.files import checksum
from samestep.utils.old_runs import began_in_0_1, read_differently
from samestep.utils.options import TrainOptions
from samestep.utils.saved import any_model

_FIXED = ("seed", "batch_size", "optimizer", "pretrained_weights")
# These may change, but the steps change with them, so the run says so.
_REPORTED = (
    *("base_lr", "warm_lr", "final_lr", "warm_lr_iters", "warm_lr_epochs", "weight_decay", "clip_gradient"),
    *("betas", "eps", "max_epoch", "max_steps", "mixed_precision", "criterion", "criterion_direction"),
    *("native_dropout", "bitwise", "ema_decay", "layer_decay", "schedule", "decay_fraction"),
)
# What a run had if it began before these options existed.
_IMPLIED = {"ema_decay": 0.0, "layer_decay": 1.0, "schedule": "cosine"}
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth")


def describe_run(args: TrainOptions, train: LoaderSpec, validation: Sequence[LoaderSpec]) -> dict[str, Any]:
    """The checkpointer adds what only it knows: the frozen weights, the optimizers and the schedulers."""
    common = {field.name for field in fields(TrainOptions)}
    options = asdict(args)
    fixed = [name for name in options if name in _FIXED or not (name in common or name in args.may_change)]
    sources = {"training": train} | {f"validation{f' {n}' * (n > 1)}": each for n, each in enumerate(validation, 1)}
    identity = {
        "fixed": {name: options[name] for name in fixed},
        "reported": {name: options[name] for name in _REPORTED},
        "training data": describe_data(train),
        "validation data": " and ".join(map(describe_data, validation)) or "none",
        "examples": {
            f"{split} {part}": digest
            for split, source in sources.items()
            for part, digest in describe_examples(source, args.seed).items()
        },
        "pretrained weights": _describe_weights(pretrained_path(args)),
    }
    return dict(json.loads(json.dumps(identity, default=str)))


def pretrained_path(args: TrainOptions) -> Path | None:
    name = args.pretrained_weights
    return any_model(name) if name else None


def compare_runs(saved: dict[str, Any], now: dict[str, Any], folder: object) -> list[str]:
    """Refuse what may not change, and return what may and did. What only one of the two records is no difference."""
    refused = _changed_options(saved["fixed"], now["fixed"])
    data = _differing(saved, now, "training data", "validation data")
    refused += [f"the {part} was {saved[part]} and is now {now[part]}" for part in data]
    if not refused and (parts := _differing(saved.get("examples", {}), now["examples"], *now["examples"])):
        refused.append(f"the {parts[0]} has other contents (if it is drawn at random, give that a seeded generator)")
    if not refused and _differing(saved, now, "pretrained weights"):
        refused.append(f"the model in --pretrained_weights {now['fixed']['pretrained_weights']} has changed")
    if not refused and _differing(saved, now, "frozen weights"):
        refused.append("the model's frozen weights differ (if they are random, seed torch before building the model)")
    for part in _differing({"schedulers": "none"} | saved, now, "optimizers", "schedulers"):
        refused.append(f"the {part[:-1]} was {saved.get(part, 'none')} and is now {now[part]}")
    if data and len(refused) == len(data) and began_in_0_1(run := Path(str(folder))):
        raise UserError(f"{different_run(folder, '; '.join(refused))}\n{read_differently(run)}")
    if refused:
        raise different_run(folder, "; ".join(refused))
    changes = _changed_options(_IMPLIED | saved["reported"], now["reported"])
    if _differing(saved, now, "scheduler settings"):
        changes.append("the scheduler was built with other settings, and goes on with those in the checkpoint")
    return changes


def different_run(folder: object, cause: str) -> UserError:
    return UserError(
        f"{folder} holds a different run: {cause}. Put that back to continue it, or name another --checkpoint_dir."
    )


def _differing(saved: dict[str, Any], now: dict[str, Any], *names: str) -> list[str]:
    return [name for name in names if saved.get(name, now[name]) != now[name]]


def _changed_options(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"--{name} was {saved[name]} and is now {now[name]}" for name in _differing(saved, now, *now)]


def _describe_weights(path: Path | None) -> str | None:
    if path is None:
        return None
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.suffix in _WEIGHT_FILES)
    return describe_values([checksum(each) for each in files if each.is_file()])
