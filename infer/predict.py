"""Classify recordings with a fine-tuned model."""

import glob
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.utils.errors import UserError
from samestep.utils.option_values import check_at_least
from samestep.utils.outputs import check_outputs, claim_folder, starts_with
from samestep.utils.script import run_script


@dataclass
class _Arguments:
    model: Positional[Path]
    """A run folder of `samestep train finetune`, or its model/ or best/."""
    files: Positional[tuple[str, ...]]
    """Recordings, in any form that training reads: files, folders or patterns."""


@dataclass
class Options(RecordingOptions, _Arguments):
    """Write each recording's most likely class, and the probability of every class, as CSV."""

    out: Path | None = None
    """The CSV file to write. Default: standard output."""
    per: Literal["recording", "window"] = "recording"
    """A row for each recording, which averages its windows' probabilities, or for each window."""
    window: int | str | None = None
    """The window length, in samples or as a time such as 5s; 0 is the full recording. Default: as in training."""
    stride: int | str | None = None
    """From one window's start to the next, in samples or as a time. Default: as in training."""
    batch_size: int = 64
    """Windows classified at once."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""

    def __post_init__(self) -> None:
        WindowOptions(self.window, self.stride)
        if not self.files:
            raise UserError("Name the recordings to classify, after the model.")
        check_at_least(self, 1, "batch_size")


def main(args: Options) -> None:
    from samestep.readers.series.windows import Windows, settle_window
    from samestep.tasks.series.card import Card
    from samestep.tasks.series.inference import COLUMNS, prediction_rows, window_probabilities
    from samestep.tasks.series.reader import read_for_model
    from samestep.utils.csv_output import csv_text
    from samestep.utils.files import write_if_changed
    from samestep.utils.saved import find_model

    folder = find_model(args.model)
    card = Card.read(folder)
    if not card.outputs:
        raise UserError(
            f"{args.model} is pre-trained and knows no classes. "
            f"Train a classifier first: samestep train finetune --pretrained_weights {args.model} --train_data LABELLED"
        )
    out = args.out.expanduser() if args.out else None
    if out:
        check_outputs("--out", [out], [*args.files, *args.labels])
        # Release 0.1 left no mark. Any other file is refused here, such as a table of labels beside the recordings.
        is_ours = starts_with(out, ",".join(COLUMNS)) or (out.is_file() and not out.stat().st_size)
        claim_folder("--out", out.parent, "predict", [glob.escape(out.name)], adopt=is_ours)
    found = read_for_model(card, args.files, args)
    if other := next((each for each in found.recordings if each.rate and card.rate and each.rate != card.rate), None):
        found.notes.append(f"warning: {other.file} is sampled at {other.rate:g} Hz, and the model at {card.rate:g}.")
    for line in (*found.notes, *(f"left out: {problem}" for problem in found.skipped)):
        print(line, file=sys.stderr)

    windows = Windows(found.recordings, *settle_window(card.cutting(args.window, args.stride), found.recordings))
    probabilities = window_probabilities(folder, windows, args.batch_size, args.device)
    text = csv_text(*prediction_rows(windows, probabilities, card.classes, args.per == "window"))
    if out is None:
        sys.stdout.write(text)
        return
    try:
        write_if_changed(out, text)
    except OSError as error:
        raise UserError(f"--out {out} cannot be written: {error.strerror}. Name another file.") from None
    print(f"Wrote {out}: {len(found.recordings):,} recordings.", file=sys.stderr)


if __name__ == "__main__":
    run_script(main, Options)
