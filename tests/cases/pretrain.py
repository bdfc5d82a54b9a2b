from pathlib import Path

from tests.cases.finetune import shared_flags

DROPOUT = ["--dropout", "0.1"]


def flags(folder: Path) -> list[str]:
    return [*shared_flags(folder), "--mask_ratio", "0.3"]
