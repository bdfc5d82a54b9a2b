"""Contrastive training of ResNet-18 and MiniLM, data loading included, against open_clip's own training script."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from benchmarks import open_clip_script
from benchmarks.harness import Clock, compare
from benchmarks.open_clip_script import MEAN, NAME, STD, TEXT_MODEL, WIDTH
from benchmarks.pairs import PairOptions, read_pairs, shared_batch, train_ours
from samestep.utils.script import run_script

IMAGE_MODEL, SIDE, SHARD_ROWS = "resnet18.a1_in1k", 96, 8192


@dataclass
class Options(PairOptions):
    batch_size: int = 64
    steps: int = 3
    """open_clip's bucketed batches vary in length, so a turn needs several."""


def _set_heads(*heads: Any) -> None:
    import torch

    for head in heads:
        head.weight.data.copy_(torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(0)) / 20)


def samestep(options: Options, clock: Clock) -> None:
    train_the_towers(options, clock, batch_norm="batch", augment=("crop",), min_crop_area=0.9)


def train_the_towers(options: Options, clock: Clock, **settings: Any) -> None:
    from dataclasses import replace

    def adjust(model: Any) -> None:
        _set_heads(model.image_head, model.text_head)
        model.image_tower.preprocessing = replace(model.image_tower.preprocessing, shorter_side=SIDE)

    towers = {"image_model": f"timm/{IMAGE_MODEL}", "text_model": TEXT_MODEL, "image_size": SIDE, "embed_dim": WIDTH}
    train_ours(options, clock, adjust, batch_size=options.batch_size, num_workers=1, **towers, **settings)


def padded(options: Options, clock: Clock) -> None:
    run_open_clip(options, clock, variable_text=False)


def bucketed(options: Options, clock: Clock) -> None:
    run_open_clip(options, clock, variable_text=True)


def run_open_clip(
    options: Options,
    clock: Clock,
    variable_text: bool,
    more: Sequence[object] = (),
    check: Callable[[Any], object] = id,
) -> None:
    """`more` are further flags, and `check` sees the model before it trains."""
    import torch

    vision = {"timm_model_name": IMAGE_MODEL, "timm_pool": "avg", "timm_proj": "linear", "image_size": SIDE}
    open_clip_script.define_model(clock.folder, vision, {"hf_proj_type": "linear", "variable_text": variable_text})
    library = open_clip_script.library()

    def prepare(state: Any) -> None:
        model = state.task.trainable_module.eval()
        check(model)
        trunk = import_module("timm").create_model(IMAGE_MODEL, pretrained=True, num_classes=0)
        model.visual.trunk.load_state_dict(trunk.state_dict())
        _set_heads(model.visual.head.proj, model.text.proj)
        pictures, texts = shared_batch(options)
        pixels = torch.stack([*map(library.image_transform(SIDE, False, MEAN, STD), pictures)])
        with torch.no_grad():
            batch = {"image": pixels, "text": library.get_tokenizer(NAME)(texts)}
            clock.losses.append(state.task.train().apply(_still)(_on(batch, options.device))[0]["loss"].item())
        open_clip_script.after_each_step(state, lambda loss: clock.tick(loss, options.batch_size))

    pairs = random.Random(0).choices(read_pairs(options.data), k=SHARD_ROWS)
    flags = open_clip_script.data_flags(clock.folder, pairs, options.batch_size, variable_text)
    open_clip_script.train(
        options, clock.folder, [*flags, "--epochs", 1000, "--lr", 1e-5, "--warmup", 1, *more], prepare
    )


def _still(layer: Any) -> None:
    """No dropout and no batch statistics, while the task still computes its training loss."""
    layer.training = type(layer).__name__.endswith("Task")


def _on(batch: dict[str, Any], device: str) -> dict[str, Any]:
    return {name: each.to(device) for name, each in batch.items()}


def main(options: Options) -> None:
    sides = {"samestep": samestep, "open_clip, 77 tokens": padded, "open_clip, bucketed": bucketed}
    title = f"ResNet-18 + MiniLM, {SIDE} px, batch {options.batch_size}, batch statistics on all sides"
    compare(title, options, sides, dict.fromkeys(list(sides)[1:], "samestep"))


if __name__ == "__main__":
    run_script(main, Options)
