"""From options to a model that is ready to train."""

from collections.abc import Iterable
from pathlib import Path

from samestep.engine.weights.placement import deferring_weights
from samestep.tasks.common.dual_encoder.building import prepare_for_training
from samestep.tasks.common.dual_encoder.heads import make_head
from samestep.tasks.common.image_tower import build_image_tower
from samestep.tasks.common.text_tower import build_text_tower
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.options import ContrastiveOptions
from samestep.tasks.contrastive.saving import load, load_clip
from samestep.utils.errors import UserError
from samestep.utils.saved import saved_model

IMAGE_MODEL, TEXT_MODEL = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


def build_model(args: ContrastiveOptions, source: Path | None, texts: Iterable[str] = ()) -> ContrastiveModel:
    """`source` is a saved model to start from. A tiny text tower takes its vocabulary from `texts`."""
    with deferring_weights(args):
        name = source or args.model
        if name:
            folder = saved_model(name)
            model = load(folder) if folder else load_clip(name, args.max_text_length, args.loss)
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
            raise UserError(f"{name} takes images of {side} pixels. Leave out --image_size.")
        model.starts_trained = bool(name)  # two pretrained towers still need new heads
        prepare_for_training(model, args)
        return model
