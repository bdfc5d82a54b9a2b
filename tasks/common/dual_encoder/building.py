"""The options that say which parts of a dual encoder learn, and how fast."""

import math

from samestep.engine.toolkit import blocks
from samestep.tasks.common.adapters.lora import add_lora
from samestep.tasks.common.adapters.quantization import quantize_adapted
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.options import DualEncoderOptions
from samestep.tasks.common.pretrained import set_dropout
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.common.speedups.last_block import finish_only_class_token
from samestep.tasks.common.towers.image import TINY


def prepare_for_training(model: DualEncoder, args: DualEncoderOptions) -> None:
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
    if args.load_in_4bit:
        quantize_adapted(model)
    use_speedups(model, args.speedups)
    for tower in (model.image_tower, model.text_tower):
        # After LoRA, which wraps the layers that this hooks. A last block that is frozen may be cached in full.
        if args.speedups and tower.pooling == "own" and tower.frozen_blocks != len(list(blocks(tower.model))):
            finish_only_class_token(tower.model)
    set_dropout(model.image_head, args.head_dropout)
    set_dropout(model.text_head, args.head_dropout if args.text_head_dropout is None else args.text_head_dropout)
    if args.dropout is not None:
        set_dropout(model, args.dropout)


def lr_scales(args: DualEncoderOptions) -> dict[str, float]:
    """New heads learn fast, and would drag pretrained towers from what they know at the same learning rate."""
    if args.tower_lr is not None:
        scale = args.tower_lr / args.base_lr if args.base_lr else 1.0
        return {"image_tower.": scale, "text_tower.": scale}
    if args.lora_rank or getattr(args, "model", None):
        return {}
    towers = {"image_tower.": args.image_model, "text_tower.": args.text_model}
    return {prefix: 0.1 for prefix, name in towers.items() if name != TINY}
