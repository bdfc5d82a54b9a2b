"""From options to a model that is ready to train."""

import math
from collections.abc import Iterable
from pathlib import Path

from samestep.tasks.common.dual_encoder.heads import make_head
from samestep.tasks.common.dual_encoder.saving import read, read_whole
from samestep.tasks.common.image_tower import TINY, build_image_tower
from samestep.tasks.common.lora import add_lora
from samestep.tasks.common.pretrained import set_dropout
from samestep.tasks.common.text_tower import build_text_tower
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.options import ContrastiveOptions, DualEncoderOptions
from samestep.utils.errors import UserError
from samestep.utils.saved import saved_model

IMAGE_MODEL, TEXT_MODEL = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


def build_model(args: ContrastiveOptions, source: Path | None, texts: Iterable[str] = ()) -> ContrastiveModel:
    """`source` is a saved model to start from. A tiny text tower takes its vocabulary from `texts`."""
    source = source or (saved_model(args.model) if args.model else None)
    model: ContrastiveModel
    if source is not None:
        model = read(source)
    elif args.model:
        model = read_whole(args.model, args.max_text_length, args.loss)
    else:
        image = build_image_tower(
            args.image_model or IMAGE_MODEL, args.image_size, args.image_pooling, args.whole_picture
        )
        text = build_text_tower(args.text_model or TEXT_MODEL, args.max_text_length, args.text_pooling, texts)
        heads = make_head(args.head, image.width, args.embed_dim), make_head(args.head, text.width, args.embed_dim)
        model = ContrastiveModel(
            image, text, *heads, args.loss or "infonce", 10 if args.loss == "sigmoid" else 1 / 0.07
        )
    side = model.image_tower.preprocessing.height
    if args.image_size not in (None, side) and not args.test_only:
        raise UserError(f"{source or args.model} takes images of {side} pixels. Leave out --image_size.")
    return prepare_for_training(model, args)


def prepare_for_training(model: ContrastiveModel, args: DualEncoderOptions) -> ContrastiveModel:
    """Apply the options that say what learns, and how."""
    if args.loss and not args.test_only:
        model.loss = args.loss
    if args.temperature is not None and not args.test_only:
        model.logit_scale.data.fill_(-math.log(args.temperature))
        model.max_logit_scale = max(model.max_logit_scale, -math.log(args.temperature))
    model.logit_scale.requires_grad_(not args.fixed_temperature)
    model.logit_bias.requires_grad_(model.loss == "sigmoid")
    model.image_tower.batch_statistics = args.batch_norm == "batch"
    for name, tower in (("image", model.image_tower), ("text", model.text_tower)):
        if args.freeze in (name, "both"):
            tower.requires_grad_(False)
        elif args.lora_rank:
            add_lora(tower.model, args.lora_rank, args.lora_alpha)
    model.image_tower.skip_unused_patches()  # after LoRA, which wraps the layers that this hooks
    set_dropout(model.image_head, args.head_dropout)
    set_dropout(model.text_head, args.head_dropout if args.text_head_dropout is None else args.text_head_dropout)
    if args.dropout is not None:
        set_dropout(model, args.dropout)
    return model


def lr_scales(args: DualEncoderOptions) -> dict[str, float]:
    """New heads learn fast, and would drag pretrained towers from what they know at the same rate."""
    if args.tower_lr is not None:
        scale = args.tower_lr / args.base_lr if args.base_lr else 1.0
        return {"image_tower.": scale, "text_tower.": scale}
    if args.lora_rank or getattr(args, "model", None):
        return {}
    towers = {"image_tower.": args.image_model, "text_tower.": args.text_model}
    return {prefix: 0.1 for prefix, name in towers.items() if name != TINY}
