"""How long the tuning of a pretrained model will take, from the time of a forward pass through each tower."""

import time
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedType

from samestep.engine.toolkit import place
from samestep.tasks.common.dual_encoder.loaders import sample_texts
from samestep.tasks.common.towers.frozen_blocks import tower_blocks
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.text import TextTower
from samestep.tasks.contrastive.defaults import planned_steps
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.options import ContrastiveOptions

_SAMPLE = {"cpu": 4, "other": 64}  # inputs in a pass that is timed
_PASSES_IN_A_STEP = 3  # the backward pass costs two
_AFTER_THE_BLOCKS = 0.03  # the pooling, the heads and the optimizer, as a share of a tower's time
_SHARDED = (DistributedType.FSDP, DistributedType.DEEPSPEED)


def describe_duration(args: ContrastiveOptions, model: ContrastiveModel, splits: Any, accelerator: Accelerator) -> str:
    """Empty where it cannot be known beforehand, as for a stream or a model that is still to be sharded."""
    is_known = isinstance(splits.train, Sized) and accelerator.distributed_type not in _SHARDED
    if not (is_known and args.start and args.train_last_blocks) or args.test_only or args.resumes:
        return ""
    steps = planned_steps(args, len(splits.train))
    validations = 1 + steps // (args.eval_every_iteration or max(1, len(splits.train) // args.batch_size))
    once = training = 0.0
    towers: list[tuple[ImageTower | TextTower, str, float]] = [
        (model.image_tower, "image_ids", 1 - args.patch_dropout),  # the share of its tokens that training sees
        (model.text_tower, "text_ids", 1.0),
    ]
    for (tower, ids, tokens), seconds in zip(towers, _seconds_an_input(model, splits.train, accelerator), strict=True):
        counts = {name: len(np.unique(getattr(examples, ids))) for name, examples in splits.parts.items()}
        frozen = 1.0 if tower.frozen_blocks is None else tower.frozen_blocks / len(tower_blocks(tower.model))
        trained = 1 - frozen + _AFTER_THE_BLOCKS
        seen = steps * min(args.batch_size, counts["train"])
        scored = validations * (sum(counts.values()) - counts["train"])
        is_augmented = ids == "image_ids" and bool(args.augment)
        once += seconds * frozen * (sum(counts.values()) - is_augmented * counts["train"])
        training += seconds * (seen * (_PASSES_IN_A_STEP * trained * tokens + is_augmented * frozen) + scored * trained)
    once, training = once / accelerator.num_processes, training / accelerator.num_processes
    filling = f", and {_roughly(once)} to run the frozen blocks on what is not in the cache yet" if once else ""
    return f"Tuning {args.start}. This will take {_roughly(training)} to train{filling}."


def _seconds_an_input(model: ContrastiveModel, train: Any, accelerator: Accelerator) -> list[float]:
    count, preprocessing = _SAMPLE.get(accelerator.device.type, _SAMPLE["other"]), model.image_tower.preprocessing
    pixels = np.zeros((count, 3, preprocessing.height, preprocessing.width), np.uint8)
    texts = list(sample_texts(train.select(np.linspace(0, len(train) - 1, 4 * count, dtype=int))))

    def timed(encode: Callable[[], torch.Tensor]) -> float:
        encode().cpu()  # the first pass also builds the kernels
        began = time.perf_counter()
        inputs = len(encode().cpu())
        return (time.perf_counter() - began) / inputs

    place(model.eval(), accelerator)
    with accelerator.autocast():
        return [
            timed(lambda: model.encode_pixels(pixels)),
            timed(lambda: model.encode_texts(texts, allow_unknown=True)),
        ]


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 30 else "under a minute"
    return f"about {seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"about {seconds / 3600:,.0f} hours"
