"""Pairs for a tiny prefix-LM with a sliding window, with LoRA and the image cache."""

from pathlib import Path

from tests.cases import dpo
from tests.cases.vlm_models import save_paligemma

TASK, DROPOUT = "vlm", dpo.DROPOUT


def flags(folder: Path) -> list[str]:
    data, model = folder / "pairs" / "pairs.jsonl", folder / "paligemma2"
    if not model.exists():
        dpo.write_rows(data, dpo.pairs(30))
        save_paligemma(model, 2)
    tuning = ["--objective", "simpo", "--beta", "2", "--lora_rank", "2", "--freeze", "image"]
    return ["--train_data", str(data), "--model", str(model), *tuning, *dpo.SHORT]
