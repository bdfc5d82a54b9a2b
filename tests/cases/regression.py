"""The fine-tuning script with numeric targets."""

from pathlib import Path

import numpy as np

TASK, DROPOUT = "finetune", ["--dropout", "0.1"]


def sines(count, seed):
    """[recordings, 1, time], and each one's period in milliseconds."""
    random = np.random.default_rng(seed)
    periods = random.uniform(6, 16, count)
    values = np.sin(2 * np.pi * (np.arange(48) / periods[:, None] + random.random((count, 1))))
    return values[:, None] + random.normal(0, 0.05, (count, 1, 48)), 1000 * periods


def flags(folder: Path) -> list[str]:
    path = folder / "sines.npz"
    if not path.exists():
        values, periods = sines(24, 0)
        np.savez(path, X=values, y=periods)
    return ["--train_data", str(path), "--width", "16", "--layers", "1", "--heads", "2", "--landmarks", "32"]
