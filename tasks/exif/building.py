"""From options, a saved model or the authors' checkpoint, to a model that is ready to train or to use."""

from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

from torch import nn

from samestep.engine.toolkit import deferring_weights
from samestep.readers.exif.photos import Photos
from samestep.readers.exif.reader import PhotoSplits
from samestep.tasks.common.dual_encoder.building import prepare_for_training
from samestep.tasks.common.dual_encoder.heads import make_head
from samestep.tasks.common.towers.image import TINY, ImagePooling, ImageTower, build_image_tower
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import TextTower, build_text_tower, load_tokenizer
from samestep.tasks.exif import official_checkpoint
from samestep.tasks.exif.model import ExifModel
from samestep.tasks.exif.options import ExifOptions, TowerOptions
from samestep.tasks.exif.saving import load
from samestep.tasks.exif.trace_net import TraceConfig, TraceNet
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.saved import read_model_config, resumed_model, saved_model

# CLIP's, which the paper uses whatever the tower.
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_VOCABULARY_TEXTS = 20_000


def saved_settings(args: TrainOptions, source: Path | None) -> tuple[int | None, tuple[str, ...]]:
    """The patch size and tags of `source`, or else of the run that goes on. The authors' files record neither."""
    folder = saved_model(source) if source else None
    if folder is None and not (source and args.test_only):
        folder = resumed_model(args)
    settings = read_model_config(folder, "exif") if folder else {}
    return settings.get("patch_size"), tuple(settings.get("tags", ()))


def build_model(args: ExifOptions, source: Path | None, splits: PhotoSplits) -> ExifModel:
    """`source` is a model to start from: ours, or in the authors' layout."""
    with deferring_weights(args):
        if source is None:
            model = _new_model(args, splits.train)
        elif saved_model(source):
            model = load(source)
            model.image_tower = with_patch_size(model.image_tower, args.patch_side)
        else:
            model = _official_model(args, source)
        model.tags = splits.tags
        if not args.test_only:
            model.set_agreement(args.agreement)
        prepare_for_training(model, args)
        return model


def _new_model(args: TowerOptions, photos: Photos | None) -> ExifModel:
    name = args.image_model or TINY
    network = TraceNet(TraceConfig()) if name == TINY else build_image_tower(name).model
    image = patch_tower(network, args.patch_side, args.image_pooling)
    texts = islice(photos.texts(), 0, None, ceil(len(photos) / _VOCABULARY_TEXTS)) if photos else ()
    text = build_text_tower(
        args.text_model or TINY, args.max_text_length, args.text_pooling, texts, resumed_model(args)
    )
    width = args.embed_dim or text.width
    image_head = make_head(args.head, image.width, width, bias=True)
    text_head = make_head(args.head if args.embed_dim else "none", text.width, width)
    return ExifModel(image, text, image_head, text_head, scale=10 if args.loss == "sigmoid" else 1 / 0.07)


def _official_model(args: TowerOptions, path: Path) -> ExifModel:
    checkpoint = official_checkpoint.read_checkpoint(path)
    resnet, head = checkpoint.image_tower()
    distilbert = checkpoint.text_tower()
    name = official_checkpoint.TOKENIZER if args.text_model in (None, TINY) else str(args.text_model)
    tokenizer, known = load_tokenizer(name), distilbert.config.vocab_size
    if len(tokenizer) > known:
        raise UserError(
            f"{path} knows {known:,} tokens, and the tokenizer of {name} has {len(tokenizer):,}. "
            "Name the checkpoint's own tokenizer with --text_model."
        )
    if head.out_features != distilbert.config.dim:
        raise UserError(f"{path}: model.visual.fc and model.transformer differ in width, so they cannot be compared.")
    text = TextTower(distilbert, tokenizer, args.max_text_length, args.text_pooling)
    return ExifModel(patch_tower(resnet, args.patch_side), text, head, nn.Identity(), scale=official_checkpoint.SCALE)


def with_patch_size(tower: ImageTower, side: int) -> ImageTower:
    resized = patch_tower(tower.model, side, tower.pooling)
    resized.set_white(tower.preprocessing.white)
    return resized


def patch_tower(network: Any, side: int, pooling: ImagePooling = "own") -> ImageTower:
    try:
        return ImageTower(network, Preprocessing(side, side, mean=MEAN, std=STD), pooling)
    except UserError as error:
        raise UserError(str(error).replace("--image_size", "--patch_size")) from None
