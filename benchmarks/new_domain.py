"""What recipes/contrastive_last_blocks.yaml gains on a new domain, what it forgets of photos, and how long it takes."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import RECIPES
from benchmarks.pairs import read_pairs
from samestep.tasks.common.glyphs import glyph_folder
from samestep.utils.script import run_script
from samestep.utils.text.csv_output import csv_text


@dataclass
class Options:
    """The scores are the last step's, so validation chooses nothing. The run starts with an empty cache."""

    photos: Path = Path("data/flickr8k/validation")
    """Captioned photos, which the model knows already."""
    domain: Path | None = None
    """Has train/ and validation/, each with a metadata.csv. Default: the demo's glyphs."""
    examples: int = 1500
    """Images to train on."""
    photo_count: int = 200
    out: Path | None = None
    """Keep the run here. Default: a temporary folder."""


def write_sample(table: Path, folder: Path, images: int) -> Path:
    """So many of the folder's images, drawn at random, with all of their captions."""
    pairs = read_pairs(folder)
    paths = sorted(dict(pairs))
    chosen = set(random.Random(0).sample(paths, min(images, len(paths))))
    table.write_text(csv_text(["file_name", "text"], [pair for pair in pairs if pair[0] in chosen]), encoding="utf-8")
    return table


def measure(args: Options, out: Path) -> None:
    domain = args.domain or glyph_folder()
    train = write_sample(out / "train.csv", domain / "train", args.examples)
    photos = write_sample(out / "photos.csv", args.photos, args.photo_count)
    words = ["train", "contrastive", "--config", RECIPES / "contrastive_last_blocks.yaml", "--train_data", train]
    words += ["--val_data", f"domain={domain / 'validation'}", f"photos={photos}", "--checkpoint_dir", out / "run"]
    environment, began = os.environ | {"SAMESTEP_CACHE": str(out / "cache")}, time.perf_counter()
    subprocess.run([sys.executable, "-m", "samestep.cli", *map(str, words)], env=environment, check=True)
    print(f"\n{(time.perf_counter() - began) / 60:.1f} minutes. Recall at 1, at step 0 and at the end:")
    lines = [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]
    for name in (name for name in lines[0] if name.endswith("_r1")):
        scores = [line[name] for line in lines if name in line]
        print(f"  {name}: {scores[0]:.3f} to {scores[-1]:.3f}")


def main(args: Options) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (out := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        measure(args, out)


if __name__ == "__main__":
    run_script(main, Options)
