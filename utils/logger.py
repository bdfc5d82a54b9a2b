"""Messages, metrics, images and skipped examples of a run. Only the main process writes or prints."""

import glob
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.utils.errors import BadExample
from samestep.utils.files import sync
from samestep.utils.outputs import RUN_FILES, claim_run_files, replacing_run_file, write_run_file
from samestep.utils.outputs.board import Board
from samestep.utils.overlaps import Overlap
from samestep.utils.redaction import redacted
from samestep.utils.text.csv_output import csv_text
from samestep.utils.text.terminal import harmless

if TYPE_CHECKING:
    from accelerate import Accelerator
    from PIL.Image import Image


def json_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


class Logger:
    """Touches the run folder only once there is a metric to write, so a finished or refused run stays as it is."""

    def __init__(self, checkpoint_dir: str | os.PathLike[str], accelerator: "Accelerator") -> None:
        self.folder = Path(checkpoint_dir).expanduser()
        self.accelerator = accelerator
        self.is_main: bool = accelerator.is_main_process
        self.step = 0
        self.with_step_metric: set[str] = set()  # the trackers that get the step as one more value
        self.skipped: dict[tuple[str, int | None, str], None] = {}  # a set that keeps its order
        self.overlaps: list[Overlap] = []  # for results.json and the model card
        # Writes that must wait until the run is accepted as the folder's own.
        self.once_accepted: list[Callable[[], None]] = []
        self.spares_scored_files = False  # under --test_only in a run's folder
        self._warnings: set[str] = set()
        self._unwritten: list[str] = []
        self._board: Board | None = None

    def log_messages(self, *messages: object) -> None:
        if not self.is_main:
            return
        from tqdm import tqdm

        text = harmless(redacted(" ".join(map(str, messages))))
        tqdm.write(harmless(text, sys.stdout))
        sys.stdout.flush()
        self._unwritten.append(text + "\n")
        if self._board is not None:
            self._write_messages()

    def warn(self, message: str) -> None:
        self.log_messages(f"warning: {message}")

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.warn(message)

    def log_scalars(self, scalars: Mapping[str, Any], step: int, prefix: str = "", epoch: int | None = None) -> None:
        """Add a line to metrics.jsonl, and send it to TensorBoard and the other trackers."""
        if not self.is_main:
            return
        values = {prefix + name: float(value) for name, value in scalars.items()}
        self.track(values, step)
        line = {"step": step, **({} if epoch is None else {"epoch": epoch}), **json_numbers(values)}
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def track(self, values: Mapping[str, float], step: int) -> None:
        """For the trackers alone: timings stay out of metrics.jsonl, so that equal runs give equal files."""
        if self.is_main:
            self.open()
            assert self._board is not None
            self._board.add_scalars(values, step)
            for tracker in self.accelerator.trackers:
                if tracker.name in self.with_step_metric:
                    tracker.log({**values, "step": step})
                else:
                    tracker.log(dict(values), step=step)

    def log_image(self, name: str, image: "Image") -> None:
        """Write `pictures/NAME.png`, replacing the last one. TensorBoard keeps them all, by step."""
        self.track_image(name, image)
        self.save_image(name, image)

    def save_image(self, name: str, image: "Image") -> None:
        if not self.is_main:
            return
        file = self._spared(f"pictures/{name}.png")
        claim_run_files(self.folder, [each for each in RUN_FILES if fnmatch(file, each)])
        with replacing_run_file(self.folder, file) as temporary:
            image.save(temporary, compress_level=1)

    def track_image(self, name: str, image: "Image") -> None:
        """For TensorBoard alone."""
        if self.is_main and self._board is not None:
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            self._board.add_png(name, file.getvalue(), image.size, self.step)

    def log_table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Write `NAME.csv`, replacing the last one."""
        if self.is_main:
            file = self._spared(f"{name}.csv")
            claim_run_files(self.folder, [glob.escape(file)])
            write_run_file(self.folder, file, csv_text(header, rows))

    def log_file(self, name: str, text: str) -> None:
        if self.is_main:
            write_run_file(self.folder, self._spared(name), text)

    def note_skipped(self, skipped: Iterable[BadExample]) -> None:
        """For skipped.csv."""
        self.skipped.update(dict.fromkeys((each.file, each.row, each.reason) for each in skipped))

    def write_skipped(self) -> None:
        self.log_table("skipped", ["file", "row", "reason"], self.skipped)

    def write_accepted(self) -> None:
        for write in self.once_accepted if self.is_main else ():
            write()

    def open(self, resumed_step: int | None = None) -> None:
        """Start writing. TensorBoard forgets what an earlier attempt logged after `resumed_step`."""
        if not self.is_main or (self._board is not None and resumed_step is None):
            return
        self.close()
        claim_run_files(self.folder, ["metrics.jsonl"])
        purge_step = None if resumed_step is None else resumed_step + 1
        self._board = Board(self.folder / "tensorboard", purge_step)
        self._write_messages()

    def flush(self) -> int:
        """Put everything logged so far on the disk, and return the length of metrics.jsonl."""
        metrics = self.folder / "metrics.jsonl"
        if self._board is not None:
            self.write_skipped()
        if not metrics.exists():
            return 0
        sync(metrics)
        return metrics.stat().st_size

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def _spared(self, file: str) -> str:
        """Such as test_only_ranks.csv, where test_ranks.csv is the run's own."""
        if self.spares_scored_files and "_only_" not in file and (self.folder / file).exists():
            return re.sub(r"\b(val|test)_", r"\1_only_", file, count=1)
        return file

    def _write_messages(self) -> None:
        with (self.folder / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self._unwritten)
        self._unwritten.clear()
