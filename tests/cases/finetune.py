from pathlib import Path

import numpy as np

from samestep.utils.text.csv_output import csv_text

DROPOUT = ["--dropout", "0.1"]


def write_recordings(folder: Path, count: int = 32) -> Path:
    """Two noisy sines in each file, of unequal lengths and with a few gaps. The classes are of unequal size."""
    random = np.random.default_rng(0)
    for index in range(count):
        label, period = (("slow", 19), ("slow", 19), ("middle", 9), ("fast", 4))[index % 4]
        time = np.arange(30 + index)
        values = np.sin(2 * np.pi * (time[:, None] / period + random.random(2))) + random.normal(0, 0.1, (len(time), 2))
        rows = [
            (t, "" if t == index else round(50 + 10 * x, 3), round(y, 3)) for t, (x, y) in enumerate(values.tolist())
        ]
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"s{index // 4}_{index:02d}.csv").write_text(csv_text(["time", "x", "y"], rows))
    return folder


def shared_flags(folder: Path) -> list[str]:
    if not (folder / "recordings").exists():
        write_recordings(folder / "recordings")
    return [
        *("--train_data", str(folder / "recordings"), "--val_fraction", "0.2"),
        *("--width", "16", "--layers", "1", "--heads", "2", "--patch", "8"),
    ]


def flags(folder: Path) -> list[str]:
    return [*shared_flags(folder), "--class_weights", "balanced"]
