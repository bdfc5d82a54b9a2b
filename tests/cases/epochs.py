"""The fine-tuning script on filtered EEG, cut at its events."""

from pathlib import Path

from tests.tasks.series.eeg_files import TRIGGERS, signal, write_csv

TASK, DROPOUT = "finetune", ["--dropout", "0.1"]


def flags(folder: Path) -> list[str]:
    if not (folder / "erp").exists():
        for number in range(3):
            write_csv(folder / f"erp/{number}.csv", signal(number), Marker=TRIGGERS.astype(int))
    return [
        *("--train_data", str(folder / "erp"), "--events", "Marker", "--event_window", "-0.05", "0.5"),
        *("--window", "0.25s", "--band", "1", "30", "--notch", "50", "--reference", "average"),
        *("--width", "8", "--layers", "1", "--heads", "1", "--landmarks", "4"),
    ]
