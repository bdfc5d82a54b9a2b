"""From options to a model that is ready to train."""

from collections.abc import Iterable
from pathlib import Path

from samestep.engine.toolkit import deferring_weights
from samestep.tasks.common.dual_encoder.building import prepare_for_training
from samestep.tasks.common.dual_encoder.heads import make_head
from samestep.tasks.common.towers.frozen_blocks import freeze_all_but_last_blocks
from samestep.tasks.common.towers.image import build_image_tower
from samestep.tasks.common.towers.patch_dropout import drop_patches
from samestep.tasks.common.towers.text import build_text_tower
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.options import ContrastiveOptions
from samestep.tasks.contrastive.origin import record_origin
from samestep.tasks.contrastive.saving import load_trainable, refuse_untrainable
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.saved import resumed_model

IMAGE_MODEL, TEXT_MODEL = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


def build_model(args: ContrastiveOptions, source: Path | None, texts: Iterable[str] = ()) -> ContrastiveModel:
    return prepare_model(model_at_start(args, source, texts), args)


def model_at_start(
    args: ContrastiveOptions, source: Path | None, texts: Iterable[str] = (), logger: Logger | None = None
) -> ContrastiveModel:
    """`source` is a saved model to start from. A tiny text tower takes its vocabulary from `texts`.

    With a `logger`, a new run records which weights it began with.
    """
    with deferring_weights(args):
        name = source or args.model
        if name:
            model = load_trainable(name, args.max_text_length, args.loss, args.arch)
        else:
            image = build_image_tower(
                args.image_model or IMAGE_MODEL, args.image_size, args.image_pooling, args.whole_picture
            )
            text = build_text_tower(
                args.text_model or TEXT_MODEL, args.max_text_length, args.text_pooling, texts, resumed_model(args)
            )
            heads = make_head(args.head, image.width, args.embed_dim), make_head(args.head, text.width, args.embed_dim)
            model = ContrastiveModel(
                image, text, *heads, args.loss or "infonce", 10 if args.loss == "sigmoid" else 1 / 0.07
            )
        side = model.image_tower.preprocessing.height
        if args.image_size not in (None, side) and not args.test_only:
            raise UserError(f"{name} takes images of {side} pixels. Leave out --image_size.")
        model.starts_trained = bool(name)  # two pretrained towers still need new heads
        if logger and not (args.resumes or args.test_only):
            towers = {"image_model": model.image_tower.model, "text_model": model.text_tower.model}
            record_origin({"model": model} if name else towers, logger)
        return model


def prepare_model(model: ContrastiveModel, args: ContrastiveOptions) -> ContrastiveModel:
    """Apply the options that say what learns."""
    with deferring_weights(args):
        if not args.test_only:
            _choose_what_learns(model, args)
        prepare_for_training(model, args)
        if args.patch_dropout and not args.test_only:
            tower, (rows, columns) = model.image_tower, model.image_tower.grid
            depth = tower.frozen_blocks or 0
            tower.dropped_patches = drop_patches(tower.model, rows * columns, args.patch_dropout, depth)
        return model


def _choose_what_learns(model: ContrastiveModel, args: ContrastiveOptions) -> None:
    refuse_untrainable(model, args)
    model.space = None  # it leaves that of any teacher
    counts = args.train_last_blocks
    for name, tower, count in (("image", model.image_tower, counts[:1]), ("text", model.text_tower, counts[-1:])):
        if count and args.freeze != name:
            tower.frozen_blocks = freeze_all_but_last_blocks(tower.model, *count)
    if max(args.matryoshka_dims, default=0) > model.width:
        raise UserError(f"--matryoshka_dims {max(args.matryoshka_dims)} is wider than the model's {model.width}.")
    model.matryoshka_dims = tuple(sorted(set(args.matryoshka_dims) - {model.width}))
