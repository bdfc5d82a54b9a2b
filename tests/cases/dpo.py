"""Pairs with no, one and two images, for a tiny SmolVLM of which everything trains."""

import json
from pathlib import Path
from typing import Any

from tests.cases.vlm_models import picture, save_smolvlm

TASK, DROPOUT = "vlm", ["--dropout", "0.1"]
SHORT = ("--val_fraction", "0.2", "--base_lr", "1e-3", "--max_new_tokens", "3", "--val_answers", "2")


def pairs(count: int, has_images: bool = True) -> list[dict[str, Any]]:
    """TRL's conversational format. Every third prompt has an earlier exchange, and the answers' lengths vary."""
    rows = []
    for index in range(count):
        images = [f"pair{index}-{number}.png" for number in range([1, 0, 2, 1][index % 4] * has_images)]
        asked = [{"type": "image"}] * len(images) + [{"type": "text", "text": f"is it {index}?"}]
        later = [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": "Well?"}] * (index % 3 == 2)
        answers = {"chosen": "yes" + ", it is" * (index % 3), "rejected": "n" + "o" * (index * 5 % 11)}
        sides = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
        rows.append({"images": images, "prompt": [{"role": "user", "content": asked}, *later], **sides})
    return rows


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(name for row in rows for name in row.get("images", ())):
        if not path.with_name(name).exists():
            picture(number, [(24, 20), (40, 10), (8, 8)][number % 3]).save(path.with_name(name))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(folder: Path) -> list[str]:
    data, model = folder / "pairs" / "pairs.jsonl", folder / "smolvlm"
    if not model.exists():
        write_rows(data, pairs(30))
        save_smolvlm(model)
    return ["--train_data", str(data), "--model", str(model), "--objective", "dpo", *SHORT]
