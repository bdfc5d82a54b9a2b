"""The generated data of one size. It runs in a process of its own, so that the one that measures stays small."""

import random
import shutil
import sys
from pathlib import Path

import mne
import numpy as np
from PIL import ExifTags, Image

from benchmarks.gpu.inputs import sentence
from benchmarks.interfaces.cases import COUNTS, EVENTS_A_RECORDING
from samestep.tasks.mesh.primitives import write_primitives
from samestep.utils.text.csv_output import csv_text

_RATE, _CHANNELS = 256, ("Fz", "Cz", "Pz", "Oz", "P3", "P4", "PO7", "PO8")


def write_photos(folder: Path, count: int) -> None:
    """JPEGs of 640 by 480 pixels from eight cameras, each with a caption."""
    folder.mkdir(parents=True)
    noise, draw, rows = np.random.default_rng(0), random.Random(0), []
    for number in range(count):
        exif = Image.Exif()
        exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Maker", f"Model {number % 8}"
        coarse = Image.fromarray(noise.integers(256, size=(30, 40, 3), dtype=np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90, exif=exif)
        rows.append((f"{number}.jpg", sentence(draw, 12)))
    (folder / "metadata.csv").write_text(csv_text(["file_name", "text"], rows))


def write_recordings(folder: Path, count: int) -> None:
    """EEG with an event every second, a fifth of which evoke a response."""
    folder.mkdir()
    noise = np.random.default_rng(0)
    info = mne.create_info([*_CHANNELS, "Marker"], _RATE, [*["eeg"] * len(_CHANNELS), "stim"])
    for number in range(count):
        values = noise.normal(0, 1e-5, (len(_CHANNELS) + 1, (EVENTS_A_RECORDING + 2) * _RATE))
        values[-1] = 0
        for event in range(1, EVENTS_A_RECORDING + 1):
            onset, is_target = event * _RATE, noise.random() < 0.2
            values[-1, onset] = 1 + is_target
            values[:-1, onset + 64 : onset + 96] += 3e-6 * is_target
        mne.io.RawArray(values, info, verbose="error").save(folder / f"run{number}_raw.fif", verbose="error")


def write_first(source: Path, pattern: str, target: Path, count: int) -> None:
    target.mkdir()
    for path in sorted(source.glob(pattern))[:count]:
        shutil.copy(path, target)


def write_inputs(folder: Path, size: int) -> None:
    """`size` is 0 for the small input and 1 for the large one."""
    counts, draw = {name: both[size] for name, both in COUNTS.items()}, random.Random(1)
    write_photos(folder / "photos", counts["photos"])
    write_first(folder / "photos", "*.jpg", folder / "few_photos", counts["few_photos"])
    write_recordings(folder / "recordings", counts["epochs"] // EVENTS_A_RECORDING)
    write_primitives(folder / "meshes", counts["meshes"])
    write_first(folder / "meshes", "**/*.obj", folder / "few_meshes", counts["few_meshes"])
    (folder / "texts.txt").write_text("".join(f"{sentence(draw, 12)}\n" for _ in range(counts["texts"])))
    questions = [(f"What happens when {sentence(draw, 12)}?",) for _ in range(counts["questions"])]
    (folder / "questions.csv").write_text(csv_text(["prompt"], questions))


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]), int(sys.argv[2]))
