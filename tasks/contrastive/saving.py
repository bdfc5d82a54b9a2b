"""Opening a saved contrastive model, or a transformers CLIP or SigLIP model."""

import math
from pathlib import Path

import transformers
from torch import nn

from samestep.readers.images.depth import Levels
from samestep.tasks.common.dual_encoder.saving import load_towers
from samestep.tasks.common.inference import pick_device, pick_precision
from samestep.tasks.common.pretrained import load_config, load_model, load_pretrained
from samestep.tasks.common.towers.image import ImageTower, refuse_naflex
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import TextTower, load_tokenizer, tokenizer_for
from samestep.tasks.contrastive.classes import Classes
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError
from samestep.utils.saved import read_model_config, reading_model, saved_model


def load(folder: Path) -> ContrastiveModel:
    card = read_model_config(folder, "contrastive", "exif")
    with reading_model(folder):
        if card["layout"] == "whole":
            model = load_clip(folder, card["max_text_length"], card["loss"], strict=True)
            model.logit_bias.data.fill_(card["logit_bias"])
            model.max_logit_scale = card["max_logit_scale"]
            model.image_tower.set_white(Levels(*card.get("white", ())))
        else:
            model = load_towers(ContrastiveModel, folder, card)
        model.matryoshka_dims = tuple(card.get("matryoshka_dims", ()))
        model.space = card.get("space")
        model.classes = Classes.from_json(card.get("classes"))
        return model


def load_clip(
    name: str | Path, max_length: int | None = None, loss: str | None = None, strict: bool = False
) -> ContrastiveModel:
    """A transformers CLIP or SigLIP model, with its own preprocessing, padding and pooling."""
    config = load_config(name)
    refuse_naflex(name, config)
    kind = config.model_type
    if kind not in ("clip", "siglip"):
        raise UserError(f"--model {name} is a {kind} model, not CLIP or SigLIP. Use --image_model and --text_model.")
    clip = load_model(transformers.AutoModel, name, strict)
    processor = load_pretrained(transformers.AutoImageProcessor, name)
    tokenizer = load_tokenizer(name) if strict else tokenizer_for(name, config)
    model = ContrastiveModel(
        ImageTower(clip.vision_model, Preprocessing.of(processor)),
        TextTower(clip.text_model, tokenizer, max_length),
        getattr(clip, "visual_projection", nn.Identity()),
        getattr(clip, "text_projection", nn.Identity()),
        loss or ("sigmoid" if kind == "siglip" else "infonce"),
        math.exp(clip.logit_scale.item()),
        clip.logit_bias.item() if kind == "siglip" else -10.0,
    )
    model.clip_config, model.image_processor = clip.config, processor
    return model


def open_model(name: str, device: str | None = None, mixed_precision: str | None = None) -> ContrastiveModel:
    """A run folder, a saved model, or any transformers CLIP or SigLIP model, ready to use."""
    target = pick_device(device)
    precision = pick_precision(mixed_precision, target)
    if folder := saved_model(name):
        read_model_config(folder, "contrastive")
    model = load(folder) if folder else load_clip(name)
    model.precision = precision
    return model.to(target).eval()
