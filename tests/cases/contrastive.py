from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from samestep.utils.text.csv_output import csv_text

DROPOUT = ["--dropout", "0.1"]
COLOURS, SHAPES = ("red", "green", "blue", "orange", "purple"), ("ellipse", "rectangle")


def write_pictures(folder: Path, count: int = 30) -> Path:
    """Shapes on noise, with captions of several lengths. Some rows share a picture, and some a caption."""
    folder.mkdir(parents=True)
    random, kinds, rows = np.random.default_rng(0), list(product(COLOURS, SHAPES)), []
    for index in range(count):
        colour, shape = kinds[index % len(kinds)]
        picture = Image.fromarray(random.integers(200, 256, (40, 44 + index % 3, 3), np.uint8))
        getattr(ImageDraw.Draw(picture), shape)((4 + index % 7, 6, 34, 30 + index % 5), colour)
        picture.save(folder / f"{index:03d}.png")
        rows.append((f"{index:03d}.png", f"a {'very ' * (index % 4)}{colour} {shape}"))
        if index % 4 == 0:
            rows.append((f"{index:03d}.png", f"picture {index} shows something {colour}"))
    (folder / "metadata.csv").write_text(csv_text(["file_name", "text"], rows))
    return folder


def write_catalogue(pictures: Path) -> Path:
    """A table of those pictures as ten products. Most rows have a wrong text, a wrong image or both."""
    rows = []
    for index, (colour, shape) in enumerate(list(product(COLOURS, SHAPES)) * 3):
        wrong_text = f"something {COLOURS[(index + 2) % 5]}" if index % 3 else ""
        wrong_image = f"{29 - index // 2:03d}.png" if index % 2 else ""
        text = f"a {'very ' * (index // 10)}{colour} {shape}"
        rows.append((f"{index:03d}.png", text, f"{colour}-{shape}", wrong_text, wrong_image))
    (table := pictures / "catalogue.csv").write_text(
        csv_text(["file_name", "text", "sku", "wrong_text", "wrong_image"], rows)
    )
    return table


def write_towers(folder: Path, layers: int = 1) -> None:
    import torch
    import transformers

    from samestep.tasks.common.pretrained import save_model
    from samestep.tasks.common.towers.text import save_tokenizer, word_tokenizer

    tokenizer = word_tokenizer(["a very picture shows something", *COLOURS, *SHAPES])
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 32}
    sizes_of_text = {"vocab_size": len(tokenizer), "max_position_embeddings": 32, **sizes}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    save_model(transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)), folder / "vit")
    save_model(transformers.BertModel(transformers.BertConfig(**sizes_of_text, **still)), folder / "bert")
    save_tokenizer(tokenizer, folder / "bert")


def flags(folder: Path) -> list[str]:
    if not (folder / "bert").exists():
        write_pictures(folder / "pictures")
        write_towers(folder)
    return [
        *("--train_data", str(folder / "pictures"), "--val_fraction", "0.2", "--augment", "crop", "flip"),
        *("--image_model", str(folder / "vit"), "--text_model", str(folder / "bert"), "--embed_dim", "8"),
    ]
