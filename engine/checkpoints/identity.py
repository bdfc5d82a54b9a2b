"""What makes a run the run that it is, so that a changed command is not continued by mistake."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from samestep.engine.checkpoints.format import STATE
from samestep.engine.checkpoints.state import State
from samestep.engine.data.fingerprints import describe_data, describe_examples
from samestep.engine.data.order import LoaderSpec
from samestep.engine.digests import describe_values
from samestep.utils.errors import UserError
from samestep.utils.files import checksum, read_json
from samestep.utils.options import ModelOptions, TrainOptions, rules_of
from samestep.utils.redaction import redacted_options
from samestep.utils.saved import any_model

_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth")


def describe_run(args: TrainOptions, train: LoaderSpec, validation: Sequence[LoaderSpec]) -> dict[str, Any]:
    """The checkpointer adds what only it knows: the frozen weights, the optimizers and the schedulers."""
    options, rules = redacted_options(asdict(args)), rules_of(args)
    sources = {"training": train} | {f"validation{f' {n}' * (n > 1)}": each for n, each in enumerate(validation, 1)}
    identity = {
        "fixed": {name: value for name, value in options.items() if rules[name].resume == "fixed"},
        "reported": {name: value for name, value in options.items() if rules[name].resume == "reported"},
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


def pretrained_path(args: ModelOptions) -> Path | None:
    name = args.pretrained_weights
    return any_model(name) if name else None


def began_with(run: Path, pretrained_weights: str) -> bool | None:
    """Whether that is still the model which the run's checkpoints name. None if they name none."""
    states = (read_json(path) for path in run.glob(f"checkpoints/step-*/{STATE}"))
    saved = next(filter(None, (state.get("identity", {}).get("pretrained weights") for state in states)), None)
    return None if saved is None else bool(saved == _describe_weights(any_model(pretrained_weights)))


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
    if refused:
        raise different_run(folder, "; ".join(refused))
    changes = _changed_options(saved["reported"], now["reported"])
    if _differing(saved, now, "scheduler settings"):
        changes.append("the scheduler was built with other settings, and goes on with those in the checkpoint")
    return changes


def accept_other_examples(state: State, now: dict[str, Any], args: TrainOptions) -> bool:
    """Readers are corrected between releases, so a migrated run goes on with what they make of the same sources now.

    Says whether its examples have changed.
    """
    stored, saved = state.migrated_options, state.identity
    has_our_readers = bool(args.train_data or args.demo)
    if stored is None or not has_our_readers:
        return False
    sources = {"train_data": args.train_data, "val_data": args.val_data}
    if any(redacted_options(stored.get(name)) != redacted_options(each) for name, each in sources.items()):
        return False
    if stored.get("val_fraction") not in (None, args.val_fraction):
        return False
    differing = _differing(saved, now, "training data", "validation data", "examples")
    saved |= {name: now[name] for name in differing}
    return bool(differing)


def different_run(folder: object, cause: str) -> UserError:
    return UserError(
        f"{folder} holds a different run: {cause}. Put that back to continue it, or name another --checkpoint_dir."
    )


def _differing(saved: dict[str, Any], now: dict[str, Any], *names: str) -> list[str]:
    return [name for name in names if saved.get(name, now[name]) != now[name]]


def _changed_options(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    saved = redacted_options(saved)  # a stored run may hold a URL in full
    return [f"--{name} was {saved[name]} and is now {now[name]}" for name in _differing(saved, now, *now)]


def _describe_weights(path: Path | None) -> str | None:
    if path is None:
        return None
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.suffix in _WEIGHT_FILES)
    return describe_values([checksum(each) for each in files if each.is_file()])
