from pathlib import Path

from tests.cases import mesh

TASK, DROPOUT = "mesh", mesh.DROPOUT


def flags(folder: Path) -> list[str]:
    points = ("--condition", "points", "--points", "256", "--procedural", "0.2", "--tries", "2")
    return [*mesh.flags_without_text(folder), *points]
