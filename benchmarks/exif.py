"""EXIF training with the paper's towers, against a plain loop that pads each text to 512 tokens.

Both sides take their first step without dropout, so that their losses can be compared.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions, Clock, compare, train
from samestep.train.exif import Options as RunOptions
from samestep.utils.script import run_script

OURS, PLAIN = "samestep", "plain loop, text padded to 512"
PADDED_LENGTH = 512


@dataclass
class Options(BenchOptions):
    """Time EXIF training against a plain padded loop."""

    data: Path | None = None
    """A folder of photos. Default: simulated ones, with as many tags as real cameras write."""
    image_model: str = "microsoft/resnet-50"
    text_model: str = "distilbert/distilbert-base-uncased"
    batch_size: int = 4
    patches_per_photo: int = 1
    """The paper's is 1. The plain loop encodes a photo's text once for each patch."""
    dropout: float = 0.1
    """DistilBERT's own."""
    steps: int = 1


def write_photos(folder: Path, size: int = 256) -> Path:
    from samestep.readers.exif.tags import TAGS
    from samestep.tasks.exif.simulated import simulate_photos

    for number, path in enumerate(simulate_photos(folder, per_camera=4, size=size)):
        tags = {tag.name: 1 + (number + place) % 3 for place, tag in enumerate(TAGS[5 : 30 + number % 5])}
        path.with_suffix(".json").write_text(json.dumps({"exif": tags}))
    return folder


def _set_up(options: Options, clock: Clock) -> tuple[Any, Any, Any, Any]:
    from samestep.engine import start_run
    from samestep.readers.exif.reader import load_photo_splits
    from samestep.tasks.common.pretrained import set_dropout
    from samestep.tasks.exif.building import build_model
    from samestep.tasks.exif.data import make_loaders

    names = ("image_model", "text_model", "batch_size", "patches_per_photo")
    settings: dict[str, Any] = {name: getattr(options, name) for name in names} | clock.run_options()
    settings |= {"head": "linear", "optimizer": "adam", "base_lr": 1e-4, "weight_decay": 1e-4, "clip_gradient": 0}
    settings |= {"temperature": 0.01, "fixed_temperature": True, "dropout": 0, "val_fraction": 0}
    args = RunOptions(train_data=(str(options.data or write_photos(clock.folder / "photos")),), **settings)
    accelerator, logger = start_run(args)
    splits = load_photo_splits(args, logger)
    model = build_model(args, None, splits)
    tick = clock.tick

    def tick_then_drop_out(loss: float, examples: int = 1) -> None:
        if not clock.losses:
            set_dropout(model, options.dropout)
        tick(loss, examples)

    clock.tick = tick_then_drop_out  # type: ignore[method-assign]
    return args, accelerator, model, make_loaders(args, splits, model, accelerator, logger)[0]


def ours(options: Options, clock: Clock) -> None:
    from samestep.engine import build_optimizer

    args, accelerator, model, loader = _set_up(options, clock)
    train(clock, args, model, accelerator, build_optimizer(args, model), loader)


def plain(options: Options, clock: Clock) -> None:
    import numpy as np
    import torch
    from torch.nn import functional

    from samestep.engine.data.order import LoaderSpec, Position
    from samestep.engine.randomness.seeding import seed_globals

    args, _, model, loader = _set_up(options, clock)
    device = options.device
    model.to(device, memory_format=torch.contiguous_format).train()
    tower, tokenizer = model.image_tower, model.text_tower.tokenizing.tokenizer
    optimizer = torch.optim.Adam(model.parameters(), args.base_lr, args.betas, args.eps, args.weight_decay)
    # The engine's order and crops, so that each turn of each side has the same patches.
    for step in LoaderSpec(loader).steps(args.seed, args.batch_size, Position(), training=True):
        pairs = []
        for number, index in step.items:
            seed_globals(args.seed, "example", step.epoch, number)
            pairs.append(loader.dataset[index])
        pixels = torch.from_numpy(np.concatenate([pair.images for pair in pairs])).contiguous().to(device)
        texts = [pair.text for pair in pairs for _ in pair.images]
        tokens = tokenizer(texts, padding="max_length", max_length=PADDED_LENGTH, truncation=True, return_tensors="pt")
        ids, mask = tokens["input_ids"].to(device), tokens["attention_mask"].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=options.precision == "bf16"):
            images = model.image_head(tower.model((pixels - tower.mean) / tower.std).pooler_output.flatten(1))
            hidden = model.text_tower.model(input_ids=ids, attention_mask=mask).last_hidden_state
        means = (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        logits = functional.normalize(images.float()) @ functional.normalize(means).T / args.temperature
        targets = torch.arange(len(texts), device=device)
        loss = (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets)) / 2
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(loss.item(), args.batch_size)


def main(options: Options) -> None:
    title = (
        f"EXIF, {options.image_model} + {options.text_model}, 124 px, {options.data or 'simulated photos'}, "
        f"batch {options.batch_size} x {options.patches_per_photo} patches, dropout {options.dropout}"
    )
    compare(title, options, {OURS: ours, PLAIN: plain}, same_loss={OURS: PLAIN})


if __name__ == "__main__":
    run_script(main, Options)
