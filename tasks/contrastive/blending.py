"""WiSE-FT (Wortsman et al., 2022): weights between a tuned model's and those that it started from."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from samestep.engine.toolkit import began_with, stored_options
from samestep.tasks.common.towers.image import TINY, build_image_tower
from samestep.tasks.common.towers.text import build_text_tower
from samestep.tasks.contrastive.building import IMAGE_MODEL, TEXT_MODEL
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.origin import is_origin
from samestep.tasks.contrastive.saving import open_model
from samestep.utils.errors import UserError
from samestep.utils.text.terminal import say


def blend(
    model: ContrastiveModel, folder: Path | None, share: float, original: str | None = None, arch: str | None = None
) -> str:
    """Keep that `share` of the way from the original to `model`, which is in `folder`. Returns the original's name."""
    run = folder.resolve().parent if folder else Path(os.devnull)
    options = stored_options(run)
    if name := original or options.get("pretrained_weights") or options.get("model"):
        start = open_model(name, "cpu", arch=arch or options.get("arch"))
        is_same = is_origin(run, "model", start)
        if not original:
            _check(began_with(run, name) if is_same is None and options.get("pretrained_weights") else is_same, name)
        elif is_same is False:
            say(f"note: --original {name} is not the model that the run began with.", file=sys.stderr)
        if model.space and model.space != start.space_id():
            model.space = None
        _move_towards(model, start, share, name)
        return str(name)
    image, text = options.get("image_model") or IMAGE_MODEL, options.get("text_model") or TEXT_MODEL
    if not options or TINY in (image, text):
        raise UserError("--interpolate cannot tell which pretrained model this one began as. Name it with --original.")
    towers = [
        ("image_model", image, model.image_tower.model, build_image_tower(image).model),
        ("text_model", text, model.text_tower.model, build_text_tower(text).model),
    ]
    for option, name, tuned, before in towers:
        _check(is_origin(run, option, before), name)
        _move_towards(tuned, before, share, name)
    return f"{image} and {text}; the heads were new, and stay as tuned"


def _check(is_same: bool | None, name: str) -> None:
    if is_same is None:
        say(f"warning: the run has no fingerprint of {name}, so it is taken to be unchanged.", file=sys.stderr)
    elif not is_same:
        raise UserError(
            f"{name} has changed since the run began with it, so --interpolate would blend with other weights. "
            "Restore it, or name the starting model with --original."
        )


@torch.no_grad()
def _move_towards(model: nn.Module, original: nn.Module, share: float, name: str) -> None:
    tuned, before = model.state_dict(), original.state_dict()
    if {key: each.shape for key, each in tuned.items()} != {key: each.shape for key, each in before.items()}:
        raise UserError(f"{name} has other parameters than the tuned model. Name the right one with --original.")
    for key, weights in tuned.items():
        if weights.is_floating_point():
            weights.copy_(before[key].lerp(weights, share))
