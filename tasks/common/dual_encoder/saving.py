"""Dual encoders on disk: a folder for each tower, and one file for the heads and the temperature."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import load_file
from torch import Tensor

from samestep.engine.toolkit import write_tensors
from samestep.tasks.common.dual_encoder.heads import describe_head, make_head
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.text import TextTower
from samestep.utils.errors import UserError
from samestep.utils.saved import write_model_config

HEADS = "heads.safetensors"
Model = TypeVar("Model", bound=DualEncoder)


def save_towers(model: DualEncoder, folder: Path, task: str, **settings: Any) -> None:
    """LoRA adapters are merged into what is written."""
    model.image_tower.save(folder / "image_tower")
    model.text_tower.save(folder / "text_tower")
    scale = model.logit_scale.detach().clamp(0, model.max_logit_scale)
    write_tensors(_outside_towers(model) | {"logit_scale": scale}, folder / HEADS)
    heads = {"image_head": describe_head(model.image_head), "text_head": describe_head(model.text_head)}
    settings |= {"loss": model.loss, "max_logit_scale": model.max_logit_scale}
    write_model_config(folder, task, layout="towers", **heads, **settings)


def load_towers(
    cls: type[Model], folder: Path, card: dict[str, Any], foreign: Callable[[Path], Any] = lambda _: None
) -> Model:
    """`foreign` opens the folder of a tower that is not of transformers, and gives None for one that is."""
    image, text = folder / "image_tower", folder / "text_tower"
    towers = foreign(image) or ImageTower.load(image), foreign(text) or TextTower.load(text)
    model = cls(*towers, make_head(**card["image_head"]), make_head(**card["text_head"]), card["loss"])
    weights, wanted = load_file(folder / HEADS), _outside_towers(model)
    shapes = [{(name, each.shape) for name, each in side.items()} for side in (weights, wanted)]
    if odd := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise UserError(f"{folder / HEADS} has missing, unexpected or misshapen weights: {', '.join(odd)}.")
    model.load_state_dict(weights, strict=False)
    model.max_logit_scale = card["max_logit_scale"]
    return model


def _outside_towers(model: DualEncoder) -> dict[str, Tensor]:
    towers = ("image_tower", "text_tower")
    return {name: each.contiguous() for name, each in model.state_dict().items() if not name.startswith(towers)}
