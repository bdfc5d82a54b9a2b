"""From a teacher and the options to a student."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from samestep.tasks.common.dual_encoder.building import lr_scales
from samestep.tasks.common.towers.image import build_image_tower
from samestep.tasks.common.towers.text import build_text_tower
from samestep.tasks.contrastive.building import prepare_model
from samestep.tasks.contrastive.distillation.cutting import cut_image_tower, cut_text_tower
from samestep.tasks.contrastive.distillation.inputs import TOWERS
from samestep.tasks.contrastive.distillation.objectives import objectives_of
from samestep.tasks.contrastive.distillation.options import DistillationOptions
from samestep.tasks.contrastive.distillation.positions import PROBED_TEXTS
from samestep.tasks.contrastive.distillation.student import Student
from samestep.tasks.contrastive.inference import text_id
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.open_clip import files as open_clip
from samestep.tasks.contrastive.open_clip.source import is_open_clip
from samestep.utils.errors import UserError
from samestep.utils.saved import resumed_model, saved_model

_TEXT_POSITIONS, _POSITIONS_LR_SCALE = "text_tower.model.embeddings.position_embedding.", 200


def change_towers(model: ContrastiveModel, name: str | Path, args: DistillationOptions, texts: Iterable[str]) -> None:
    """`model` was loaded from `name`. `texts` give a tiny text tower its vocabulary, and a cut one its positions."""
    width = model.width
    if (args.image_model and args.image_layers) or (args.text_model and args.text_layers):
        raise UserError("--image_layers and --text_layers cut the teacher's towers, and not those that are named.")
    if is_open_clip(saved_model(name) or name, args.arch):
        _cut_open_clip(model, saved_model(name) or name, args)
    else:
        _cut(model, args, texts)
    if args.image_model:
        model.image_tower = build_image_tower(args.image_model, args.image_size, args.image_pooling, args.whole_picture)
        model.image_head = nn.Linear(model.image_tower.width, width)
    if args.text_model:
        settings = args.max_text_length, args.text_pooling, texts, resumed_model(args)
        model.text_tower = build_text_tower(args.text_model, *settings)
        model.text_head = nn.Linear(model.text_tower.width, width)
    if args.image_model or args.text_model:
        model.clip_config = None


def _cut(model: ContrastiveModel, args: DistillationOptions, texts: Iterable[str]) -> None:
    if args.changes("image") and not args.image_model:
        model.image_tower = cut_image_tower(model.image_tower, args.image_size, args.image_layers)
    if args.changes("text") and not args.text_model:
        probed = sorted(set(filter(None, texts)), key=text_id)[:PROBED_TEXTS]
        model.text_tower = cut_text_tower(model.text_tower, args.max_text_length, args.text_layers, probed)
    if model.clip_config is not None:
        model.clip_config.vision_config = model.image_tower.model.config
        model.clip_config.text_config = model.text_tower.model.config
        if args.image_size is not None:
            _resize(model.image_processor, model.preprocessing.processor_settings())


def _resize(processor: Any, settings: dict[str, Any]) -> None:
    resized = type(processor).from_dict(processor.to_dict() | {"size": settings["size"]})
    processor.size = resized.size
    if getattr(processor, "do_center_crop", False):
        processor.crop_size = type(processor).from_dict({"crop_size": settings["crop_size"]}).crop_size


def _cut_open_clip(model: ContrastiveModel, name: str | Path, args: DistillationOptions) -> None:
    if args.image_layers or args.text_layers:
        raise UserError("The blocks of an open_clip model cannot be cut. Use --image_size, or name another tower.")
    size, length = None if args.image_model else args.image_size, None if args.text_model else args.max_text_length
    if size or length:
        parts = open_clip.read_model(name, args.arch, length, size)
        model.image_tower, model.text_tower = parts.image, parts.text


def student_lr_scales(args: DistillationOptions) -> dict[str, float]:
    """A text tower's positions must move far, because some of them have a new part to play."""
    scales = {} if args.tower_lr is None else lr_scales(args)
    is_cut = args.max_text_length and not args.text_model
    return scales | ({_TEXT_POSITIONS: _POSITIONS_LR_SCALE * scales.get("text_tower.", 1.0)} if is_cut else {})


def ready_to_learn(model: ContrastiveModel, learning: list[str], space: str, args: DistillationOptions) -> Student:
    """The temperature stays the teacher's, and so does a tower that is not `learning`."""
    student = Student.of(model)
    frozen = next((tower for tower in TOWERS if tower not in learning), "none")
    prepare_model(student, args.with_values(freeze=frozen, fixed_temperature=True))
    student.logit_bias.requires_grad_(False)
    if frozen != "none":
        getattr(student, f"{frozen}_head").requires_grad_(False)
    # Most tokens are rare in the data, and should keep the meaning that the teacher gave them.
    if not args.text_model and hasattr(student.text_tower.model, "get_input_embeddings"):
        student.text_tower.model.get_input_embeddings().requires_grad_(False)
    student.space, student.starts_trained = space, True
    student.objectives, student.needs_whole_batch = objectives_of(args, learning), args.needs_pairs
    return student
