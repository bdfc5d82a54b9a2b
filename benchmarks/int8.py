"""A student in int8, against its teacher in sentence-transformers' default precision: speed, bytes and recall."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions, describe_machine, spread
from samestep.utils.errors import require
from samestep.utils.files import read_json
from samestep.utils.saved import MODEL_CONFIG
from samestep.utils.script import run_script


@dataclass
class Options:
    student: str
    """A run folder or a saved model."""
    data: Path
    """A folder of photos with captions, such as Flickr8k's test split."""
    teacher: str = "google/siglip-base-patch16-224"
    """A CLIP or SigLIP model of transformers."""
    out: Path | None = None
    """Keep the export here. One that is there already is only timed."""
    examples: int = 1000
    """Photos that are scored, beside those that calibrate."""
    timed: int = 16
    """Photos in a turn."""
    turns: int = 3


def main(options: Options) -> None:
    import torch

    from samestep import load
    from samestep.cli import main as command
    from samestep.readers.images.files import find_images, open_image

    torch.set_num_threads(1)
    library = require("sentence_transformers", "sentence-transformers", "This benchmark")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.out or Path(temporary, "int8")
        if not (folder / MODEL_CONFIG).exists():
            words = ["--format", "onnx", "--quantize", "int8", "--check_data", options.data, "--out", folder]
            # With any loss allowed there is no second attempt, so the scored photos choose nothing.
            command(
                [
                    "export",
                    options.student,
                    *map(str, [*words, "--check_examples", options.examples, "--max_loss", 100]),
                ]
            )
        student, teacher = load(folder), library.SentenceTransformer(options.teacher, device="cpu")
        pictures = [open_image(path) for path in find_images([options.data])[: options.timed]]
        ours, theirs = _rates([student.encode_images, teacher.encode], pictures, options.turns)
        size = sum(each.stat().st_size for each in folder.iterdir())
        recall = read_json(folder / MODEL_CONFIG)["quantization"]["text_to_image_r1"]

    teacher_size = sum(each.numel() * each.element_size() for each in teacher.parameters())
    print(f"{describe_machine(BenchOptions(threads=1, pairs=options.turns))}, by CPU time, with the preprocessing")
    print("| | the teacher in sentence-transformers | the student in int8 | ratio |\n| --- | --- | --- | --- |")
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    print(f"| images a second | {spread(theirs, 1)} | {spread(ours, 1)} | {spread(ratios, 1)} |")
    print(f"| MB | {teacher_size / 1e6:,.0f} | {size / 1e6:,.0f} | {size / teacher_size:.2f} |")
    before, after = recall["model"], recall["int8"]
    print(f"The student's recall at 1 is {before:.3f}, and in int8 {after:.3f} ({100 * (after - before):+.1f} points).")


def _rates(sides: list[Callable[[list[Any]], object]], pictures: list[Any], turns: int) -> list[list[float]]:
    """For each side, its images a second in each turn. They take turns, after one that warms them up."""
    rates: list[list[float]] = [[] for _ in sides]
    for encode in sides:
        encode(pictures[:2])
    for _ in range(turns):
        for encode, own in zip(sides, rates, strict=True):
            began = time.process_time()
            encode(pictures)
            own.append(len(pictures) / (time.process_time() - began))
    return rates


if __name__ == "__main__":
    run_script(main, Options)
