"""Opening whatever a MODEL argument names: a saved model, or a pretrained one of transformers or open_clip."""

import math
import re
import sys
from pathlib import Path
from typing import Any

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
from samestep.tasks.contrastive.exports import from_onnx
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.open_clip import files as open_clip
from samestep.tasks.contrastive.open_clip.source import is_open_clip
from samestep.tasks.contrastive.options import ContrastiveOptions
from samestep.utils.errors import UserError
from samestep.utils.saved import MODEL_CONFIG, read_model_config, reading_model, saved_model
from samestep.utils.text.terminal import say


def load(folder: Path) -> ContrastiveModel:
    card = read_model_config(folder, "contrastive", "exif")
    with reading_model(folder):
        if card["layout"] in ("whole", "open_clip"):
            model = load_clip(folder, card["max_text_length"], card["loss"], strict=True)
            model.logit_bias.data.fill_(card["logit_bias"])
            model.max_logit_scale = card["max_logit_scale"]
            model.image_tower.set_white(Levels(*card.get("white", ())))
        elif card["layout"] == "onnx":
            model = from_onnx.read(folder, card)
        else:
            model = load_towers(ContrastiveModel, folder, card, _open_clip_tower)
        model.matryoshka_dims = tuple(card.get("matryoshka_dims", ()))
        model.space = card.get("space")
        model.classes = Classes.from_json(card.get("classes"))
        return model


def load_trainable(
    name: str | Path, max_length: int | None = None, loss: str | None = None, arch: str | None = None
) -> ContrastiveModel:
    """Whatever --model takes. The settings are for a model that samestep did not save."""
    folder = saved_model(name)
    return load(folder) if folder else load_clip(name, max_length, loss, arch=arch)


def load_clip(
    name: str | Path,
    max_length: int | None = None,
    loss: str | None = None,
    strict: bool = False,
    arch: str | None = None,
) -> ContrastiveModel:
    """A CLIP or SigLIP model of transformers or open_clip, with its own preprocessing, padding and pooling.

    `arch` is open_clip's name for the architecture of a bare checkpoint.
    """
    if is_open_clip(name, arch):
        return _load_open_clip(name, arch, max_length, loss)
    config = _transformers_config(name)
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


def _transformers_config(name: str | Path) -> Any:
    try:
        return load_config(name)
    except UserError as error:
        if (Path(name).expanduser() / "image.onnx").exists():
            raise UserError(f"{name} is an ONNX export without a {MODEL_CONFIG}. Export the model again.") from None
        if not re.fullmatch(r"\w[\w.-]*/[\w.@-]+", str(name)) or Path(name).parent.exists():
            raise
        raise UserError(f"{error} If it is an open_clip model, name it as hf-hub:{name}.") from None


def _load_open_clip(name: str | Path, arch: str | None, max_length: int | None, loss: str | None) -> ContrastiveModel:
    parts = open_clip.read_model(name, arch, max_length)
    own_loss, bias = ("infonce", -10.0) if parts.logit_bias is None else ("sigmoid", parts.logit_bias)
    heads = nn.Identity(), nn.Identity()
    return ContrastiveModel(parts.image, parts.text, *heads, loss or own_loss, math.exp(parts.logit_scale), bias)


def _open_clip_tower(folder: Path) -> nn.Module | None:
    return open_clip.read_tower(folder) if is_open_clip(folder) else None


def refuse_untrainable(model: ContrastiveModel, args: ContrastiveOptions) -> None:
    """What cannot be done with a model of that kind."""
    if isinstance(model, from_onnx.OnnxModel):
        raise UserError("An ONNX export cannot be trained. Start from the model that it was exported from.")
    if open_clip.is_whole(model) and args.freeze == "both":
        raise UserError(
            "--freeze both leaves nothing to train in an open_clip model, whose projections are parts of its towers. "
            "--train_last_blocks 0 trains only those."
        )
    if open_clip.is_whole(model) and args.load_in_4bit:
        raise UserError("--load_in_4bit does not work with open_clip's models. Train LoRA without it.")


def open_model(
    name: str, device: str | None = None, mixed_precision: str | None = None, arch: str | None = None
) -> ContrastiveModel:
    """A run folder, a saved model, or any model that `load_clip` takes, ready to use."""
    target = pick_device(device)
    precision = pick_precision(mixed_precision, target)
    if folder := saved_model(name):
        read_model_config(folder, "contrastive")
    model = load(folder) if folder else load_clip(name, arch=arch)
    if isinstance(model, from_onnx.OnnxModel):
        if (device and target.type != "cpu") or mixed_precision in ("bf16", "fp16"):
            say(f"note: {name} is an ONNX export, and runs on the CPU in the precision that it has.", file=sys.stderr)
        return model.eval()
    model.precision = precision
    return model.to(target).eval()
