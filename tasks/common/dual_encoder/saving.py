"""Contrastive models on disk: a whole CLIP or SigLIP in transformers' layout, or a folder for each tower."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from samestep.tasks.common.dual_encoder.heads import describe_head, make_head
from samestep.tasks.common.image_tower import ImageTower
from samestep.tasks.common.lora import merged_weights
from samestep.tasks.common.pixels import Preprocessing
from samestep.tasks.common.pretrained import load_model, load_pretrained, save_model
from samestep.tasks.common.text_tower import TextTower, load_tokenizer, save_tokenizer
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError
from samestep.utils.saved import read_card, write_card

HEADS = "heads.safetensors"


def save(model: ContrastiveModel, folder: Path, task: str = "contrastive", **settings: Any) -> None:
    """LoRA adapters are merged into what is written."""
    settings |= {"loss": model.loss, "max_logit_scale": model.max_logit_scale}
    scale = model.logit_scale.detach().clamp(0, model.max_logit_scale)
    if model.whole_config is not None:
        _save_whole(model, scale, folder)
        length, bias = model.text_tower.tokenizing.max_length, model.logit_bias.item()
        write_card(folder, task, layout="whole", max_text_length=length, logit_bias=bias, **settings)
        return
    model.image_tower.save(folder / "image_tower")
    model.text_tower.save(folder / "text_tower")
    save_file(_outside_towers(model) | {"logit_scale": scale}, folder / HEADS)
    heads = {"image_head": describe_head(model.image_head), "text_head": describe_head(model.text_head)}
    write_card(folder, task, layout="towers", **heads, **settings)


def read(folder: Path, kind: type[ContrastiveModel] = ContrastiveModel) -> Any:
    card = read_card(folder, "contrastive", "exif")
    try:
        if card["layout"] == "whole":
            model = read_whole(folder, card["max_text_length"], card["loss"], strict=True)
            model.logit_bias.data.fill_(card["logit_bias"])
        else:
            towers = ImageTower.load(folder / "image_tower"), TextTower.load(folder / "text_tower")
            model = kind(*towers, make_head(**card["image_head"]), make_head(**card["text_head"]), card["loss"])
            weights, wanted = load_file(folder / HEADS), _outside_towers(model)
            shapes = [{(name, each.shape) for name, each in side.items()} for side in (weights, wanted)]
            if odd := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
                raise UserError(f"{folder / HEADS} has missing, unexpected or misshapen weights: {', '.join(odd)}.")
            model.load_state_dict(weights, strict=False)
        model.max_logit_scale = card["max_logit_scale"]
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise UserError(f"{folder} is not a whole saved model ({error}). Copy the folder again.") from None
    return model


def read_whole(
    name: str | Path, max_length: int | None = None, loss: str | None = None, strict: bool = False
) -> ContrastiveModel:
    """A transformers CLIP or SigLIP model, with its own preprocessing, padding and pooling."""
    kind = load_pretrained(transformers.AutoConfig, name).model_type
    if kind not in ("clip", "siglip"):
        raise UserError(f"--model {name} is a {kind} model, not CLIP or SigLIP. Use --image_model and --text_model.")
    whole = load_model(transformers.AutoModel, name, strict)
    processor = load_pretrained(transformers.AutoImageProcessor, name)
    model = ContrastiveModel(
        ImageTower(whole.vision_model, Preprocessing.of(processor)),
        TextTower(whole.text_model, load_tokenizer(name), max_length),
        getattr(whole, "visual_projection", nn.Identity()),
        getattr(whole, "text_projection", nn.Identity()),
        loss or ("sigmoid" if kind == "siglip" else "infonce"),
        math.exp(whole.logit_scale.item()),
        whole.logit_bias.item() if kind == "siglip" else -10.0,
    )
    model.whole_config, model.image_processor = whole.config, processor
    return model


def _outside_towers(model: ContrastiveModel) -> dict[str, torch.Tensor]:
    state = model.state_dict()
    return {
        name: each.contiguous() for name, each in state.items() if not name.startswith(("image_tower", "text_tower"))
    }


def _save_whole(model: ContrastiveModel, scale: torch.Tensor, folder: Path) -> None:
    parts = {
        "vision_model": model.image_tower.model,
        "text_model": model.text_tower.model,
        "visual_projection": model.image_head,
        "text_projection": model.text_head,
    }
    weights = {
        f"{prefix}.{name}": each for prefix, part in parts.items() for name, each in merged_weights(part).items()
    }
    with torch.device("meta"):
        shell = transformers.AutoModel.from_config(model.whole_config)
    weights["logit_scale"] = scale.reshape(shell.logit_scale.shape)
    if hasattr(shell, "logit_bias"):
        weights["logit_bias"] = model.logit_bias
    save_model(shell, folder, weights)
    model.image_processor.save_pretrained(folder)
    save_tokenizer(model.text_tower.tokenizing.tokenizer, folder)
