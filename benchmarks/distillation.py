"""Five epochs of distillation from an empty cache, against open_clip's, which runs its teacher at every step."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import open_clip_script
from benchmarks.pairs import PairOptions, read_pairs
from samestep.utils.script import run_script
from samestep.utils.text.csv_output import csv_text

# open_clip's student must have the teacher's image size and tokenizer.
STUDENT = {
    "embed_dim": 512,
    "vision_cfg": {"image_size": 224, "patch_size": 32, "width": 256, "layers": 6},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 2, "layers": 3},
}


@dataclass
class Options(PairOptions):
    """Both models have random weights. Each side has the affinity and contrastive losses."""

    teacher: str = "ViT-B-16"
    """One of open_clip's architectures, with embeddings of 512."""
    examples: int = 512
    batch_size: int = 64
    epochs: int = 5


def write_inputs(options: Options, folder: Path) -> None:
    import torch

    library = open_clip_script.library()
    open_clip_script.register(folder, STUDENT)
    torch.save(library.create_model(options.teacher).state_dict(), folder / "teacher.pt")
    for name, config in (("teacher", library.get_model_config(options.teacher)), ("student", STUDENT)):
        (folder / name).mkdir()
        (folder / name / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    (folder / "teacher/open_clip_pytorch_model.bin").symlink_to(folder / "teacher.pt")
    torch.save(library.create_model(open_clip_script.NAME).state_dict(), folder / "student/open_clip_pytorch_model.bin")
    pairs = list(dict(read_pairs(Path(options.data).absolute())).items())[: options.examples]
    (folder / "pairs.csv").write_text(csv_text(["filepath", "title"], pairs), encoding="utf-8")


def in_samestep(options: Options, folder: Path) -> None:
    import samestep

    os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
    models = {"teacher": folder / "teacher", "model": folder / "student", "affinity_weight": 1, "contrastive_weight": 1}
    sizes = {"batch_size": options.batch_size, "max_epoch": options.epochs, "val_fraction": 0}
    places = {"train_data": folder / "pairs.csv", "checkpoint_dir": folder / "run"}
    samestep.fit("contrastive", mixed_precision=options.precision, **models, **sizes, **places)


def in_open_clip(options: Options, folder: Path) -> None:
    open_clip_script.register(folder, STUDENT)
    flags: list[object] = ["--train-data", folder / "pairs.csv", "--dataset-type", "csv", "--csv-separator", ","]
    flags += ["--distill-model", options.teacher, "--distill-pretrained", folder / "teacher.pt", "--workers", 0]
    flags += ["--batch-size", options.batch_size, "--epochs", options.epochs]
    open_clip_script.train(options, folder, flags, lambda state: None)


def timed(side: Callable[[Options, Path], None], options: Options, folder: Path) -> tuple[float, float]:
    """Seconds of the clock and of the CPU, from loading the models to the end. For a process of its own."""
    open_clip_script.library()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    began = time.perf_counter(), time.process_time()
    side(options, folder)
    return time.perf_counter() - began[0], time.process_time() - began[1]


def main(options: Options) -> None:
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as name:
        write_inputs(options, folder := Path(name))
        seconds = {}
        for label, side in (("samestep", in_samestep), ("open_clip", in_open_clip)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds[label] = pool.apply(timed, (side, options, folder))
            print(f"{label:10} {seconds[label][0]:7.1f} s, {seconds[label][1]:7.1f} s of CPU time", flush=True)
    shares = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"samestep takes {shares[0]:.2f} of open_clip's time, and {shares[1]:.2f} of its CPU time.")


if __name__ == "__main__":
    run_script(main, Options)
