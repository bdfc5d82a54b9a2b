"""What a new distillation does where its command says nothing."""

import math
from typing import TypeVar

from samestep.tasks.common.towers.frozen_blocks import tower_blocks
from samestep.tasks.common.towers.image import TINY
from samestep.tasks.contrastive.defaults import with_schedule
from samestep.tasks.contrastive.distillation.cutting import half_side
from samestep.tasks.contrastive.distillation.inputs import Inputs
from samestep.tasks.contrastive.distillation.options import DistillationOptions
from samestep.tasks.contrastive.model import ContrastiveModel

Options = TypeVar("Options", bound=DistillationOptions)
_SHARE_OF_THE_PADDED_LENGTH = 7 / 16  # 28 of SigLIP's 64 tokens, which hold nearly every caption
_PASSES, _LEAST_STEPS, _MOST_PASSES, _VALIDATIONS = 4, 200, 20, 4
_BATCH_SIZE = 32
# A tower that has all of the teacher's blocks has little to learn, and much to forget.
_LR_OF_ALL_BLOCKS, _LR_OF_PRETRAINED, _LR_OF_TINY = 1.5e-5, 6e-5, 1e-3


def with_cut(args: Options, teacher: ContrastiveModel, train: Inputs) -> Options:
    """The image tower at half of its size or, without images, the text tower at about half of its cost."""
    if args.resumes or args.start or args.changes("image") or args.changes("text"):
        return args
    if len(train.distinct("image")) and args.freeze != "image":
        return args.with_defaults(image_size=half_side(teacher.image_tower))
    tokenizing = teacher.text_tower.tokenizing
    if tokenizing.fixed_length:
        return args.with_defaults(max_text_length=max(3, round(_SHARE_OF_THE_PADDED_LENGTH * tokenizing.max_length)))
    return args.with_defaults(text_layers=max(1, len(tower_blocks(teacher.text_tower.model)) // 2))


def with_lessons(args: Options, inputs: int, examples: int, validates_pairs: bool) -> Options:
    """There are so many distinct `inputs` of the first tower that learns, among an epoch's `examples`."""
    if args.resumes:
        return args
    args = args.with_defaults(batch_size=_BATCH_SIZE, base_lr=_learning_rate(args))
    args = args.with_defaults(weight_decay=0.0, keep_checkpoints=2, save_every_epochs=0)
    if args.max_epoch is None:
        an_epoch = math.ceil(inputs / args.batch_size)
        args = args.with_defaults(max_steps=max(_PASSES * an_epoch, min(_LEAST_STEPS, _MOST_PASSES * an_epoch)))
    args = with_schedule(args, examples, _VALIDATIONS)
    return args if validates_pairs else args.with_defaults(criterion="loss")


def _learning_rate(args: DistillationOptions) -> float:
    if TINY in (args.image_model, args.text_model):
        return _LR_OF_TINY
    has_other_blocks = args.image_model or args.text_model or args.image_layers or args.text_layers or args.model
    return _LR_OF_PRETRAINED if has_other_blocks else _LR_OF_ALL_BLOCKS
