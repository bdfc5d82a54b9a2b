"""Images per CPU-second from WebDataset shards to batches of crops, against open_clip's loader on the same shards."""

import os
import resource
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path

from benchmarks.harness import spread
from benchmarks.shards import make_jpegs, write_shards
from samestep.utils.errors import RunError, UserError, require
from samestep.utils.script import run_script

SIDE, BATCH, SHARDS = 224, 64, 4
# The JPEGs' size, and the least area of a random crop. 0.9 is open_clip's default, and 0.7 is ours.
CASES = (((640, 480), 0.9), ((640, 640), 0.9), ((640, 427), 0.9), ((640, 480), 0.7))

Epoch = Callable[[], Iterator[int]]  # loads one epoch, and yields the number of images in each batch


@dataclass
class Options:
    """Each side reads the shards with one worker, decodes, crops, tokenizes, collates and hands the batch over."""

    data: str
    """A folder of photos, from which the JPEGs are made."""
    images: int = 1024
    """In each turn."""
    quality: int = 90
    """Of the JPEGs."""
    pairs: int = 5
    """Timed turns of each side."""


def samestep(shards: str, min_area: float, images: int) -> Epoch:
    """As `samestep train contrastive --streaming --augment crop` loads. Its bytes are normalised on the device."""
    from accelerate import Accelerator

    from samestep.engine.data.loading import load_steps, make_loader
    from samestep.engine.data.order import LoaderSpec, Position
    from samestep.readers.image_text.options import ImageTextOptions
    from samestep.readers.image_text.reader import load_splits
    from samestep.tasks.common.dual_encoder.data import Collate, Pairs
    from samestep.tasks.common.dual_encoder.loaders import StreamedPairs, sample_texts
    from samestep.tasks.common.towers.pixels import Preprocessing
    from samestep.tasks.common.towers.text import Tokenizing, word_tokenizer

    stream = load_splits(ImageTextOptions(train_data=(shards,), streaming=True, val_fraction=0)).train
    pairs = StreamedPairs(Pairs(stream, Preprocessing(SIDE, SIDE, SIDE), min_area))
    source = LoaderSpec(make_loader(pairs, Collate(Tokenizing(word_tokenizer(sample_texts(stream)), 77))))
    accelerator = Accelerator(cpu=True)

    def epoch() -> Iterator[int]:
        steps = islice(source.steps(0, BATCH, Position(), training=True), images // BATCH)
        return (len(loaded.batches[0]["pixels"]) for loaded in load_steps(source, steps, accelerator, 0, BATCH, 1))

    return epoch


def open_clip(shards: str, min_area: float, images: int) -> Epoch:
    library = require("open_clip", "open_clip_torch", "This benchmark")
    flags = ["--train-data", shards, "--train-num-samples", images, "--batch-size", BATCH, "--workers", 1]
    args = import_module("open_clip_train.params").parse_args([str(flag) for flag in flags])
    args.world_size, args.persistent_workers = 1, False  # a worker's CPU time is counted when it ends
    transform = library.image_transform(SIDE, is_train=True, aug_cfg={"scale": (min_area, 1.0)})
    build = import_module("open_clip_train.data").get_wds_dataset
    traits = import_module("open_clip.model_traits").CLIP_TRAITS
    loader = build(args, transform, is_train=True, tokenizer=library.SimpleTokenizer(), model_traits=traits).dataloader
    return lambda: (len(batch["image"]) for batch in loader)


def images_per_cpu_second(epoch: Epoch, images: int) -> float:
    def seconds() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    began = seconds()
    if (loaded := sum(epoch())) != images:
        raise RunError(f"A loader gave {loaded:,} of {images:,} images.")
    return images / (seconds() - began)


def main(options: Options) -> None:
    if options.pairs < 1 or options.images < BATCH or options.images % BATCH or not 1 <= options.quality <= 100:
        raise UserError(f"Give --pairs of at least 1, --images as a multiple of {BATCH}, and a --quality up to 100.")
    import torch

    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    print(f"\nLoading shards into {SIDE} px crops; images per CPU-second, median of {options.pairs} turns")
    print(f"  {'JPEGs':>18}{'least crop':>12}{'samestep':>10}{'open_clip':>11}  ratio: median (range)")
    for size, min_area in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SAMESTEP_CACHE"] = f"{folder}/cache"
            jpegs = make_jpegs(options.data, size, options.quality)
            shards = write_shards(Path(folder, "shards"), jpegs, SHARDS, options.images // SHARDS)
            sides = [side(shards, min_area, options.images) for side in (samestep, open_clip)]
            turns = [[images_per_cpu_second(side, options.images) for side in sides] for _ in range(options.pairs)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        described = f"{size[0]}x{size[1]}, {statistics.mean(map(len, jpegs)) / 1000:.0f} kB"
        ratios = spread([a / b for a, b in turns])
        print(f"  {described:>18}{min_area:12}{ours:10.0f}{theirs:11.0f}  {ratios}", flush=True)


if __name__ == "__main__":
    run_script(main, Options)
