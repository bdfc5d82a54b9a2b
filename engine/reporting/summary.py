"""The closing summary of a script."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.utils.logger import Logger
from samestep.utils.uncertainty import describe_scores, remark

START = "start/"  # results.json has start/NAME for val/NAME before training, and start/test/NAME for test/NAME


def summarise(results: dict[str, Any], path: Path, logger: Logger, trained: bool) -> None:
    folder = logger.folder
    lines = ["", f"Results, in {path}:"]
    if trained:
        best = (
            f"; the scores are those of the best model, from step {results['best_step']}"
            if "best_step" in results
            else ""
        )
        lines.append(f"  {results['step']:,} steps{best}")
    for split in ("val/", "test/"):
        if scores := _before_and_after(results, split) or describe_scores(results, split):
            overlaps = [each for each in logger.overlaps if f"{each.split}/".startswith(split)]
            lines += [
                f"  {line}" for line in (*scores, *(f"{each}, so these are too optimistic." for each in overlaps))
            ]
    if trained and results.get("best_step") == 0:
        lines.append("  Training did not improve on the start, so best/ is the start. Try a lower --base_lr.")
    if logger.skipped:
        lines.append(f"  {len(logger.skipped):,} examples were left out (skipped); see {folder / 'skipped.csv'}")
    places = {"Best model": "best", "Final model": "model", "Pictures": "pictures"} if trained else {}
    lines += [f"{label}: {folder / name}" for label, name in places.items() if (folder / name).exists()]
    if trained:
        lines.append(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")
    logger.log_messages("\n".join(lines))


def _before(results: Mapping[str, Any], key: str) -> float | None:
    return results.get(START + key.removeprefix("val/"))


def _before_and_after(results: Mapping[str, Any], split: str) -> list[str]:
    """A table, or nothing where the start was not scored."""
    scores = {key: value for key, value in results.items() if key.startswith(split) and value is not None}
    if all(_before(results, key) is None for key in scores):
        return []
    width = max(map(len, scores))
    lines = [f"{'':{width}}  {'before':>9}  {'after':>9}  {'difference':>10}"]
    for key, after in scores.items():
        before = _before(results, key)
        start, change = ("", "") if before is None else (f"{before:#.4g}", f"{after - before:+.4f}")
        lines.append(f"{key:{width}}  {start:>9}  {after:>#9.4g}  {change:>10}  {remark(results, key)}".rstrip())
    return lines
