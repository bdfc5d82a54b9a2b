from pathlib import Path

from samestep.tasks.mesh.primitives import write_primitives

DROPOUT = ["--dropout", "0.1"]


def flags(folder: Path) -> list[str]:
    return [*flags_without_text(folder), "--text_model", "bytes", "--text_queries", "2"]


def flags_without_text(folder: Path) -> list[str]:
    data = folder / "primitives"
    if not (data / "metadata.csv").exists():
        write_primitives(data, 30)
    return [
        *("--train_data", str(data), "--val_fraction", "0.17", "--max_faces", "32", "--sheet_samples", "0"),
        *("--width", "16", "--layers", "1", "--heads", "2"),
    ]
