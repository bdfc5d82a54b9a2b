"""A small COCO folder, and the flags of a new model that points."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

TASK, DROPOUT = "vlm", ["--image_dropout", "0.2", "--max_new_tokens", "7"]
COLOURS = ("red", "blue")


def write_coco(folder: Path, count: int, seed: int = 0, size: tuple[int, int] = (64, 48)) -> Path:
    """No, one or two rectangles on white, in the left and the right half. A class is a colour."""
    folder.mkdir(parents=True)
    random, (width, height) = np.random.default_rng(seed), size
    images = []
    annotations: list[dict[str, object]] = []
    for index in range(count):
        picture = Image.new("RGB", size, (255, 255 - seed, 255 - index % 8))
        for half in random.permutation(2)[: [1, 2, 2, 1, 0][index % 5]].tolist():
            wide, high, colour = random.integers([width // 4, height // 4, 0], [width // 2, height // 2, 2]).tolist()
            left, top = random.integers([width // 2 - wide, height - high]).tolist()
            left += half * width // 2
            picture.paste(COLOURS[colour], (left, top, left + wide, top + high))
            fields = {"bbox": [left, top, wide, high], "area": wide * high, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": index, "category_id": colour, **fields})
        picture.save(folder / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": width, "height": height})
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS)]
    path = folder / "_annotations.coco.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def flags(folder: Path) -> list[str]:
    data = folder / "boxes"
    if not data.exists():
        for seed, (split, count) in enumerate((("train", 40), ("valid", 5), ("test", 15))):
            write_coco(data / split, count, seed)
    return [
        *("--train_data", str(data), "--image_model", "tiny", "--image_size", "48", "--image_layers", "2"),
        *("--box_pointer", "--image_grid", "0", "--width", "32", "--layers", "1", "--save_every_epochs", "0"),
        *("--min_crop_area", "0.7", "--box_flips", "both", "--base_lr", "3e-3", "--eval_every_iteration", "1000"),
    ]
