import json
from pathlib import Path

from benchmarks.cases.vlm_models import picture, save_paligemma

DROPOUT = ["--dropout", "0.1"]


def write_examples(folder: Path, count: int = 30) -> Path:
    """Captions, answers and boxes, of many lengths."""
    folder.mkdir(parents=True)
    lines = []
    for index in range(count):
        picture(index, (24 + index % 3, 20)).save(folder / f"{index:03d}.png")
        prefix, suffix = [
            ("caption en", f"a {'very ' * (index % 4)}odd picture"),
            (f"answer en is it {index}?", "yes"),
            ("detect spot", f"<loc0000><loc{index:04d}><loc0500><loc0900> spot"),
        ][index % 3]
        lines.append(json.dumps({"image": f"{index:03d}.png", "prefix": prefix, "suffix": suffix}) + "\n")
    (folder / "examples.jsonl").write_text("".join(lines))
    return folder / "examples.jsonl"


def flags(folder: Path) -> list[str]:
    data, model = folder / "examples" / "examples.jsonl", folder / "paligemma"
    if not model.exists():
        write_examples(data.parent)
        save_paligemma(model, 1)
    return [
        *("--train_data", str(data), "--val_fraction", "0.2", "--min_crop_area", "0.7"),
        *("--model", str(model), "--base_lr", "1e-3", "--max_new_tokens", "3"),
    ]
