"""What makes a run the run that it is, so that a changed command is not continued by mistake."""

import json
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from samestep.engine.data.order import Source
from samestep.engine.distributed.backends import whole
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions

_FIXED = ("seed", "batch_size", "optimizer", "pretrained_weights")
# These may change, but the steps change with them, so the run says so.
_REPORTED = ("base_lr", "warm_lr", "final_lr", "warm_lr_iters", "warm_lr_epochs", "weight_decay", "clip_gradient")
_REPORTED_TOO = ("betas", "eps", "max_epoch", "max_steps", "mixed_precision", "criterion")
_SAMPLED_ROWS = 4096


def describe_run(args: TrainOptions, module: nn.Module, train: Source, validation: list[Source]) -> dict[str, Any]:
    common = {field.name for field in fields(TrainOptions)}
    options = asdict(args)
    fixed = [name for name in options if name in _FIXED or not (name in common or name in args.may_change)]
    identity = {
        "fixed": {name: options[name] for name in fixed},
        "reported": {name: options[name] for name in (*_REPORTED, *_REPORTED_TOO)},
        "training data": _describe_data(train),
        "validation data": " and ".join(map(_describe_data, validation)) or "none",
        "frozen weights": _digest(whole(each) for each in module.parameters() if not each.requires_grad),
    }
    return dict(json.loads(json.dumps(identity, default=str)))


def compare_runs(saved: dict[str, Any], now: dict[str, Any], folder: object) -> list[str]:
    """Refuse what may not change, and return what may and did."""
    refused = _changed_options(saved["fixed"], now["fixed"])
    data = [part for part in ("training data", "validation data") if saved[part] != now[part]]
    refused += [f"the {part} was {saved[part]} and is now {now[part]}" for part in data]
    if not refused and saved["frozen weights"] != now["frozen weights"]:
        refused.append("the model's frozen weights differ (if they are random, seed torch before building the model)")
    if refused:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(refused)}. "
            "Put that back to continue it, or name another --checkpoint_dir."
        )
    return _changed_options(saved["reported"], now["reported"])


def _changed_options(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """An option that one of the two versions lacks is no difference."""
    return [
        f"--{name} was {saved[name]} and is now {now[name]}" for name in now if saved.get(name, now[name]) != now[name]
    ]


def _describe_data(source: Source) -> str:
    dataset = source.dataset
    size = "a stream" if source.is_stream else f"{len(dataset):,} examples"
    fingerprint = getattr(dataset, "fingerprint", None) or _digest(_arrays(dataset))
    return f"{size} (fingerprint {xxhash.xxh3_64_hexdigest(str(fingerprint).encode())[:10]})"


def _arrays(held: Any, depth: int = 0) -> list[torch.Tensor]:
    """A sample of the arrays that a dataset without a fingerprint holds. No example is read for it."""
    if isinstance(held, torch.Tensor | np.ndarray):
        if held.ndim == 0 or (isinstance(held, np.ndarray) and held.dtype.kind not in "biuf"):
            return []
        rows = held[:: max(1, len(held) // _SAMPLED_ROWS)]
        return [rows if isinstance(rows, torch.Tensor) else torch.from_numpy(np.array(rows))]
    if depth == 4:
        return []
    if isinstance(held, list | tuple):
        parts = list(held[:: max(1, len(held) // _SAMPLED_ROWS)])
    elif isinstance(held, dict):
        parts = list(held.values())[:_SAMPLED_ROWS]
    else:
        # Lists that a dataset keeps are often caches that fill as it is read.
        attributes = getattr(held, "__dict__", {}) if depth == 0 or hasattr(held, "__getitem__") else {}
        parts = [each for each in attributes.values() if not isinstance(each, list | dict)]
    return [array for part in parts for array in _arrays(part, depth + 1)]


def _digest(tensors: Any) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
