"""The contrastive script with a teacher: both towers cut, fixed views, and the losses over the global batch."""

from pathlib import Path

from tests.cases import contrastive

TASK, DROPOUT = "contrastive", contrastive.DROPOUT


def flags(folder: Path) -> list[str]:
    from tests.tasks.contrastive.test_towers import save_whole

    contrastive.flags(folder)
    if not (folder / "teacher").exists():
        save_whole("siglip", folder, folder / "teacher", layers=2)
    return [
        *("--train_data", str(folder / "pictures"), "--val_fraction", "0.2", "--augment", "crop", "flip"),
        *("--teacher", str(folder / "teacher"), "--image_size", "16", "--text_layers", "1", "--max_text_length", "12"),
        *("--affinity_weight", "0.5", "--contrastive_weight", "0.1"),
    ]
