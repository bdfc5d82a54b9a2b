"""WiSE-FT (Wortsman et al., 2022): weights between a tuned model's and those that it started from."""

from pathlib import Path

import torch
import yaml
from torch import nn

from samestep.tasks.common.towers.image import TINY, build_image_tower
from samestep.tasks.common.towers.text import build_text_tower
from samestep.tasks.contrastive.building import IMAGE_MODEL, TEXT_MODEL
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.saving import open_model
from samestep.utils.errors import UserError


def blend(model: ContrastiveModel, folder: Path | None, share: float, original: str | None = None) -> str:
    """Keep that `share` of the way from the original to `model`, which is in `folder`. Returns the original's name."""
    config = folder.parent / "config.yaml" if folder else None
    run = yaml.safe_load(config.read_text()) if config and config.is_file() else {}
    if name := original or run.get("pretrained_weights") or run.get("model"):
        _move_towards(model, open_model(name, "cpu"), share, name)
        return str(name)
    image, text = run.get("image_model") or IMAGE_MODEL, run.get("text_model") or TEXT_MODEL
    if not run or TINY in (image, text):
        raise UserError("--interpolate cannot tell which pretrained model this one began as. Name it with --original.")
    _move_towards(model.image_tower.model, build_image_tower(image).model, share, image)
    _move_towards(model.text_tower.model, build_text_tower(text).model, share, text)
    return f"{image} and {text}; the heads were new, and stay as tuned"


@torch.no_grad()
def _move_towards(model: nn.Module, original: nn.Module, share: float, name: str) -> None:
    tuned, before = model.state_dict(), original.state_dict()
    if {key: each.shape for key, each in tuned.items()} != {key: each.shape for key, each in before.items()}:
        raise UserError(f"{name} has other parameters than the tuned model. Name the right one with --original.")
    for key, weights in tuned.items():
        if weights.is_floating_point():
            weights.copy_(before[key].lerp(weights, share))
