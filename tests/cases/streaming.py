import csv
from pathlib import Path

from benchmarks.shards import write_shard
from tests.cases import contrastive

TASK, DROPOUT = "contrastive", contrastive.DROPOUT


def flags(folder: Path) -> list[str]:
    """The contrastive case's pictures in three shards, with a buffer that is refilled several times an epoch."""
    others, pictures = contrastive.flags(folder)[2:], folder / "pictures"
    rows = list(csv.reader((pictures / "metadata.csv").read_text().splitlines()))[1:]
    samples = [{"png": (pictures / name).read_bytes(), "txt": text.encode()} for name, text in rows]
    for number in range(3):
        if not (shard := folder / f"{number}.tar").exists():
            write_shard(shard, samples[number::3], first=100 * number)
    return ["--train_data", f"{folder}/{{0..2}}.tar", "--streaming", "--shuffle_buffer", "10", *others]
