"""The contrastive script with a catalogue's options, and the frozen blocks' cache."""

from pathlib import Path

from tests.cases import contrastive

TASK, DROPOUT = "contrastive", contrastive.DROPOUT


def flags(folder: Path) -> list[str]:
    pictures, towers = folder / "products", folder / "deeper"
    if not (towers / "bert").exists():
        contrastive.write_catalogue(contrastive.write_pictures(pictures))
        contrastive.write_towers(towers, layers=2)
    return [
        *("--train_data", str(pictures / "catalogue.csv"), str(pictures), "--data_weights", "3", "1"),
        *("--group_column", "sku", "--negative_column", "wrong_text", "wrong_image", "--val_fraction", "0.2"),
        *("--image_model", str(towers / "vit"), "--text_model", str(towers / "bert"), "--embed_dim", "8"),
        *("--train_last_blocks", "1", "--patch_dropout", "0.5", "--matryoshka_dims", "4", "--head", "mlp"),
    ]
