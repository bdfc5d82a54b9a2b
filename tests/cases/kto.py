"""Rated answers, for a tiny language model."""

from pathlib import Path
from typing import Any

from tests.cases import dpo
from tests.cases.vlm_models import save_language_model

TASK, DROPOUT = "vlm", dpo.DROPOUT


def rated(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """TRL's unpaired format, with one answer of each pair."""
    rows = []
    for index, pair in enumerate(pairs):
        answer = pair["chosen" if index % 2 else "rejected"]
        rows.append({"images": pair["images"], "prompt": pair["prompt"], "completion": answer, "label": index % 2 == 1})
    return rows


def flags(folder: Path) -> list[str]:
    data, model = folder / "rated" / "rated.jsonl", folder / "llama"
    if not model.exists():
        dpo.write_rows(data, rated(dpo.pairs(30, has_images=False)))
        save_language_model(model, "llama")
    return ["--train_data", str(data), "--model", str(model), "--objective", "kto", *dpo.SHORT]
