from pathlib import Path

from tests.cases import finetune

TASK, DROPOUT = "finetune", finetune.DROPOUT
RUNS = 3  # the two folds, and the run's own model


def flags(folder: Path) -> list[str]:
    return [*finetune.flags(folder), "--folds", "2", "--group", r"s(\d+)"]
