"""Contrastive training of ResNet-18 and MiniLM, data loading included, against open_clip's own training script."""

import json
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import Clock, compare
from benchmarks.pairs import PairOptions, read_pairs, shared_batch, train_ours
from benchmarks.shards import write_shard
from samestep.utils.errors import require
from samestep.utils.script import run_script

IMAGE_MODEL, TEXT_MODEL = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
SIDE, WIDTH, SHARD_ROWS = 96, 256, 8192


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

    logging.disable(logging.INFO)
    library = require("open_clip", "open_clip_torch", "This benchmark")
    script: Any = import_module("open_clip_train.main")
    vision = {"timm_model_name": IMAGE_MODEL, "timm_pool": "avg", "timm_proj": "linear", "image_size": SIDE}
    text = {"hf_model_name": TEXT_MODEL, "hf_tokenizer_name": TEXT_MODEL, "hf_pooler_type": "mean_pooler"}
    text_settings = {"hf_proj_type": "linear", "context_length": 77, "variable_text": variable_text}
    config = {"embed_dim": WIDTH, "custom_text": True, "vision_cfg": vision, "text_cfg": text | text_settings}
    (clock.folder / "bench.json").write_text(json.dumps(config))
    library.add_model_config(clock.folder / "bench.json")
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    train_one_epoch = script.train_one_epoch

    def watched(state: Any, *args: Any, **named: Any) -> None:
        if not clock.losses:
            model = state.task.trainable_module.eval()
            check(model)
            trunk = import_module("timm").create_model(IMAGE_MODEL, pretrained=True, num_classes=0)
            model.visual.trunk.load_state_dict(trunk.state_dict())
            _set_heads(model.visual.head.proj, model.text.proj)
            pictures, texts = shared_batch(options)
            pixels = torch.stack([*map(library.image_transform(SIDE, False, mean, std), pictures)])
            with torch.no_grad():
                batch = {"image": pixels, "text": library.get_tokenizer("bench")(texts)}
                clock.losses.append(state.task.train().apply(_still)(_on(batch, options.device))[0]["loss"].item())
            losses: list[Any] = []
            state.task.register_forward_hook(lambda task, inputs, outputs: losses.append(outputs[0]["loss"].detach()))
            state.optimizer.register_step_post_hook(lambda *_: clock.tick(losses.pop(), options.batch_size))
        train_one_epoch(state, *args, **named)

    script.train_one_epoch = watched
    flags = ["--model", "bench", "--train-data", _write_shard(options, clock.folder), "--dataset-type", "webdataset"]
    flags += ["--train-num-samples", SHARD_ROWS, "--batch-size", options.batch_size, "--epochs", 1000, "--workers", 1]
    flags += ["--precision", "fp32" if options.precision == "no" else "amp_bf16", "--device", options.device]
    flags += ["--lr", 1e-5, "--warmup", 1, "--grad-clip-norm", 1, "--save-frequency", 0, "--logs", clock.folder]
    flags += ["--image-mean", *mean, "--image-std", *std, *more]
    if variable_text:
        flags += ["--length-bucketing", "--bucket-chunk", options.batch_size]
    script.main([str(flag) for flag in flags])


def _still(layer: Any) -> None:
    """No dropout and no batch statistics, while the task still computes its training loss."""
    layer.training = type(layer).__name__.endswith("Task")


def _on(batch: dict[str, Any], device: str) -> dict[str, Any]:
    return {name: each.to(device) for name, each in batch.items()}


def _write_shard(options: Options, folder: Path) -> Path:
    """open_clip buckets by length only when it reads WebDataset shards."""
    pairs = random.Random(0).choices(read_pairs(options), k=SHARD_ROWS)
    samples = ({"jpg": Path(path).read_bytes(), "txt": text.encode()} for path, text in pairs)
    return write_shard(folder / "pairs.tar", samples)


def main(options: Options) -> None:
    sides = {"samestep": samestep, "open_clip, 77 tokens": padded, "open_clip, bucketed": bucketed}
    title = f"ResNet-18 + MiniLM, {SIDE} px, batch {options.batch_size}, batch statistics on all sides"
    compare(title, options, sides, dict.fromkeys(list(sides)[1:], "samestep"))


if __name__ == "__main__":
    run_script(main, Options)
