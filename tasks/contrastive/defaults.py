"""What a new run does where its command says nothing. The run stores these choices, and a resumed one keeps them."""

import math
from collections.abc import Sized
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from samestep.engine.toolkit import memory_meter, stored_options
from samestep.tasks.common.towers.frozen_blocks import tower_blocks
from samestep.tasks.common.towers.patch_dropout import takes_any_patches
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.options import PUBLISHED_MODEL, ContrastiveOptions
from samestep.utils.saved import read_model_config, saved_model

Options = TypeVar("Options", bound=ContrastiveOptions)

# Whoever names one of these asks for two towers under new heads.
_OF_TOWERS = (
    *("image_model", "text_model", "image_pooling", "text_pooling", "image_size", "whole_picture", "freeze"),
    *("head", "embed_dim", "head_dropout", "text_head_dropout"),
)
_WHAT_LEARNS = ("freeze", "train_last_blocks", "lora_rank", "full_tuning")
_WITH_WHAT_LEARNS = ("lora_alpha", "patch_dropout", "fixed_temperature")
_SMALL_MODEL_BYTES = 100e6  # one that is smaller is trained in full on any device
_LR_OF_NEW_PARTS, _LR_OF_ONE_BLOCK, _LR_OF_ALL = 5e-4, 1e-4, 1e-5
_BYTES_TO_TRAIN = 16  # for each parameter: its value, its gradient and Adam's two moments
_VIEWS_OF_AN_IMAGE, _LEAST_STEPS, _MOST_EPOCHS, _VALIDATIONS = 5, 50, 20, 8
_LARGEST_BATCH = 512


def with_start(args: Options) -> Options:
    """The model to start from, and what follows from that. For before `start_run`, which needs the precision."""
    if args.resumes or args.test_only:
        return args
    names_towers = any(args.given.get(name) is not None for name in _OF_TOWERS)
    if not (args.start or args.is_demo or names_towers):
        args = args.with_defaults(model=PUBLISHED_MODEL)
    if not args.start:
        return args
    args = _as_in_earlier_run(args)
    args = with_precision(args, args.start or "")
    has_new_parts = args.lora_rank or _has_own_heads(args.start or "")
    return args.with_defaults(base_lr=_LR_OF_NEW_PARTS if has_new_parts else _LR_OF_ALL)


def with_tuning(args: Options, model: ContrastiveModel, train: Any, device: torch.device) -> Options:
    """What depends on the model, the training examples and the device."""
    if args.resumes or args.test_only or not args.start:
        return args
    if _tunes_large_model(args):
        args = _with_blocks(args, model, device)
        args = _with_length(_with_batch_size(args, train, device), train)
        # The first updates shift all similarities together. InfoNCE ignores that, and the sigmoid loss does not.
        args = args.with_defaults(loss="infonce", weight_decay=0.0, keep_checkpoints=2)
    return _with_tower_lr(args)


def planned_steps(args: ContrastiveOptions, examples: int) -> int:
    epochs = args.default_epochs if args.max_epoch is None and args.max_steps is None else args.max_epoch
    by_epochs = None if epochs is None else epochs * math.ceil(examples / args.batch_size)
    return min(each for each in (by_epochs, args.max_steps) if each is not None)


def with_schedule(args: Options, examples: int, validations: int) -> Options:
    """The warmup, and evenly spaced validations, for a run whose length is known."""
    steps = planned_steps(args, examples)
    if args.warm_lr_epochs is None:
        args = args.with_defaults(warm_lr_iters=min(steps // 4, max(10, steps // 20)))
    return args.with_defaults(eval_every_iteration=max(1, math.ceil(steps / validations)))


def with_precision(args: Options, name: str) -> Options:
    """bf16 where the hardware has it, if the model of that name is large."""
    return args if args.resumes or not _is_large(name) else args.with_defaults(mixed_precision="auto")


def _as_in_earlier_run(args: Options) -> Options:
    """What was frozen stays frozen, unless the command says what learns."""
    folder = saved_model(args.start or "")
    if folder is None or folder.name not in ("best", "model") or any(name in args.given for name in _WHAT_LEARNS):
        return args
    stored = stored_options(folder.parent)
    kept = {name: stored[name] for name in (*_WHAT_LEARNS, *_WITH_WHAT_LEARNS) if name in stored}
    return args.with_defaults(**kept | {"train_last_blocks": tuple(kept.get("train_last_blocks", ()))})


def _has_own_heads(name: str) -> bool:
    """Whether it is two towers under heads that samestep made."""
    folder = saved_model(name)
    return folder is not None and read_model_config(folder).get("layout") == "towers"


def _tunes_large_model(args: ContrastiveOptions) -> bool:
    return _is_large(args.start or "") and not _has_own_heads(args.start or "")


def _is_large(name: str) -> bool:
    path = saved_model(name) or Path(name).expanduser()
    files = [path] if path.is_file() else [each for each in path.glob("*") if each.is_file()]
    return not path.exists() or sum(each.stat().st_size for each in files) >= _SMALL_MODEL_BYTES


def _with_blocks(args: Options, model: ContrastiveModel, device: torch.device) -> Options:
    is_open = not (args.full_tuning or args.lora_rank or args.freeze == "both" or args.train_last_blocks)
    if is_open and (count := _blocks_that_suit(model, device)):
        args = args.with_defaults(train_last_blocks=(count,))
        if device.type == "cpu" and args.freeze != "image" and takes_any_patches(model.image_tower.model):
            args = args.with_defaults(patch_dropout=0.5)
    most = max(args.train_last_blocks, default=None)
    return args if most is None else args.with_defaults(base_lr=max(_LR_OF_ALL, _LR_OF_ONE_BLOCK / max(1, most)))


def _blocks_that_suit(model: ContrastiveModel, device: torch.device) -> int:
    """One on a CPU. On a GPU, as many as leave half of its memory to the activations. 0 if there are no blocks."""
    towers = [tower_blocks(each.model) for each in (model.image_tower, model.text_tower)]
    if not all(towers):
        return 0
    if device.type == "cpu":
        return 1
    meter, deepest = memory_meter(device), max(map(len, towers))
    room = meter.mem_get_info(device)[1] / 2 if meter else math.inf

    def needed(count: int) -> int:
        trained = (each for blocks in towers for block in blocks[-count:] for each in block.parameters())
        return _BYTES_TO_TRAIN * sum(each.numel() for each in trained)

    return next((count for count in range(deepest, 1, -1) if needed(count) <= room), 1)


def _with_batch_size(args: Options, train: Any, device: torch.device) -> Options:
    """A good model already tells a small batch's pairs apart, so its gradient there is mostly noise.

    With one block to train, a large batch costs little memory and no more time.
    """
    if args.train_last_blocks != (1,) or not isinstance(train, Sized) or "batch_size" in args.given:
        return args
    size = args.batch_size
    while 2 * size <= min(_LARGEST_BATCH, len(train) / _LEAST_STEPS):
        size *= 2
    if size > args.batch_size and device.type == "cpu":  # a GPU searches for its micro-batch size
        args = args.with_defaults(micro_batch_size=args.batch_size)
    return args.with_defaults(batch_size=size)


def _with_length(args: Options, train: Any) -> Options:
    """A small set gets more epochs, and is validated often enough to catch the step before it overfits."""
    if not isinstance(train, Sized):
        return args if args.max_steps is not None else args.with_defaults(max_epoch=1)
    examples: Any = train
    if args.max_steps is None:
        by_images = round(_VIEWS_OF_AN_IMAGE * len(np.unique(examples.image_ids)) / len(examples))
        by_steps = math.ceil(_LEAST_STEPS / math.ceil(len(examples) / args.batch_size))
        args = args.with_defaults(max_epoch=min(_MOST_EPOCHS, max(by_images, by_steps)))
    return with_schedule(args, len(examples), _VALIDATIONS)


def _with_tower_lr(args: Options) -> Options:
    """It goes by the kind of model, whichever of --model and --pretrained_weights names it."""
    has_own_heads = _has_own_heads(args.start or "")
    if args.lora_rank or args.is_demo or has_own_heads != bool(args.model):
        return args
    return args.with_defaults(tower_lr=args.base_lr / 10 if has_own_heads else args.base_lr)
