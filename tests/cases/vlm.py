import json
from pathlib import Path

from tests.cases.vlm_models import picture, save_paligemma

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


def write_chats(folder: Path, count: int = 12) -> Path:
    """Chats of one to three turns, by turns with no image, one, none, and two of which one comes late."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for index in range(count):
        images = [f"chat{index}-{number}.png" for number in range([0, 1, 0, 2][index % 4])]
        for number, name in enumerate(images):
            picture(100 + 2 * index + number, [(24, 20), (40, 10), (8, 8)][(index + number) % 3]).save(folder / name)
        questions = [f"{'is it ' * turn}{index}?" for turn in range(1 + index % 3)]
        questions[0] = "<image>" * bool(images) + questions[0]
        questions[-1] += " Or <image> this?" * (len(images) == 2)
        turns = [{"user": question, "assistant": "no" * (1 + turn)} for turn, question in enumerate(questions)]
        lines.append(json.dumps({"images": images, "system": "Say.", "messages": turns}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
    return folder / "chats.jsonl"


def flags(folder: Path) -> list[str]:
    data, model = folder / "examples" / "examples.jsonl", folder / "paligemma"
    if not model.exists():
        write_examples(data.parent)
        write_chats(data.parent, 8)
        save_paligemma(model, 1)
    return [
        *(
            "--train_data",
            str(data),
            str(data.with_name("chats.jsonl")),
            "--val_fraction",
            "0.2",
            "--min_crop_area",
            "0.7",
        ),
        *("--model", str(model), "--base_lr", "1e-3", "--max_new_tokens", "3"),
    ]
