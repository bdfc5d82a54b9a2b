"""What the two contrastive comparisons share: their data, and our side."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions, Clock, train
from samestep.utils.errors import UserError


@dataclass
class PairOptions(BenchOptions):
    data: str = "data/flickr8k/train"
    """A folder of JPEG photos with a metadata.csv."""

    def __post_init__(self) -> None:
        if not Path(self.data, "metadata.csv").is_file():
            raise UserError(f"{self.data} has no metadata.csv. Name Flickr8k's training folder with --data.")


def read_pairs(folder: str | Path) -> list[tuple[str, str]]:
    from samestep.readers.image_text.options import ImageTextOptions
    from samestep.readers.image_text.reader import load_splits

    examples: Any = load_splits(ImageTextOptions(train_data=(str(folder),), val_fraction=0)).train
    return [(str(example.image.path), example.text) for example in examples]


def shared_batch(options: PairOptions) -> tuple[list[Any], list[str]]:
    """Sixteen distinct photos, cut square so that no side's cropping matters, and a caption of each."""
    from PIL import Image

    pairs = list(dict(read_pairs(options.data)).items())[:16]
    return [Image.open(path).convert("RGB").crop((0, 0, 96, 96)) for path, _ in pairs], [text for _, text in pairs]


def train_ours(
    options: PairOptions,
    clock: Clock,
    adjust: Callable[[Any], object],
    prepare: Callable[[Any, Any, Any], object] | None = None,
    /,
    **settings: Any,
) -> None:
    """`train/contrastive.py`'s steps. `adjust` gives the model the weights that the peer has.

    `prepare` sees the options, the model and the loader before training.
    """
    import torch

    from samestep.engine import build_optimizer, start_run
    from samestep.readers.image_text.reader import load_splits
    from samestep.tasks.common.dual_encoder.building import lr_scales
    from samestep.tasks.contrastive.building import build_model
    from samestep.tasks.contrastive.data import make_loaders
    from samestep.train.contrastive import Options

    args = Options(train_data=(options.data,), val_fraction=0, base_lr=1e-5, **clock.run_options(), **settings)
    accelerator, logger = start_run(args)
    model = build_model(args, None).eval()
    adjust(model)
    pictures, texts = shared_batch(options)
    ids = torch.arange(len(texts))
    rows = {"images": model.encode_images(pictures), "texts": model.encode_texts(texts), "scale": model.scale()}
    clock.losses.append(model.losses(rows | {"image_ids": ids, "text_ids": ids})["loss"].item())
    loader = make_loaders(args, load_splits(args), model, accelerator, logger)[0]
    if prepare:
        prepare(args, model, loader)
    train(clock, args, model, accelerator, build_optimizer(args, model, lr_scales(args)), loader)
