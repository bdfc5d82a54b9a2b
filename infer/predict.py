"""Classify recordings with a fine-tuned model, or predict their targets."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.readers.series.options import NewDataOptions
from samestep.utils.errors import UserError
from samestep.utils.options import DeviceOptions, OptionGroup, option
from samestep.utils.outputs import check_replaceable, replacing_output, write_output
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say


@dataclass
class _Arguments(OptionGroup):
    model: Positional[Path]
    """A run folder of `samestep train finetune`, or its model/ or best/."""
    files: Positional[tuple[str, ...]]
    """Recordings, in any form that training reads: files, folders or patterns."""


@dataclass
class Options(DeviceOptions, NewDataOptions, _Arguments):
    """Write each recording's most likely class and every class's probability, or a regressor's prediction, as CSV."""

    out: Path | None = None
    """The CSV file to write. Default: standard output."""
    per: Literal["recording", "window"] = "recording"
    """A row for each recording, which averages its windows' probabilities, or for each window."""
    batch_size: int = option(64, least=1, is_size=True)
    """Windows classified at once."""
    plot: Path | None = None
    """A .png file to draw the predictions in, over the signal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.files:
            raise UserError("Name the recordings to classify, after the model.")
        if self.plot and self.plot.suffix.lower() != ".png":
            raise UserError(f"--plot {self.plot} must end in .png.")


def main(args: Options) -> None:
    from samestep.tasks.common.inference import autocast, pick_device
    from samestep.tasks.series.config import ModelConfig
    from samestep.tasks.series.inference.applying import over_windows, read_windows
    from samestep.tasks.series.inference.tables import prediction_columns
    from samestep.tasks.series.inference.timeline import MOST_DRAWN, timeline_image, whole_recordings
    from samestep.tasks.series.model import Classifier
    from samestep.tasks.series.saving import load
    from samestep.utils.saved import find_model
    from samestep.utils.text.csv_output import csv_text

    folder = find_model(args.model)
    config = ModelConfig.read(folder)
    if not config.outputs:
        raise UserError(
            f"{args.model} is pre-trained and knows no classes. "
            "Train a classifier first: samestep train finetune "
            f"--pretrained_weights {shlex.quote(str(args.model))} --train_data LABELLED"
        )
    out, plot = (each and each.expanduser() for each in (args.out, args.plot))
    if out:
        check_replaceable("--out", "predict", [out], [*args.files, *args.labels])
    if plot:
        check_replaceable("--plot", "predict", [plot], [*args.files, *args.labels])

    windows = read_windows(config, args.files, args)
    if config.stretch and args.per == "recording" and len(windows) > len(windows.recordings):
        say("The class changed within training recordings. To follow it over time: --per window", file=sys.stderr)
    device = pick_device(args.device)
    model = load(folder).to(device).eval()
    assert isinstance(model, Classifier)
    with autocast(args.mixed_precision, device):
        outputs = over_windows(model.predictions, config, windows, args.batch_size).astype(float)
    columns = prediction_columns(windows, outputs, config.classes, args.per == "window")
    text = csv_text(list(columns), zip(*columns.values(), strict=True))
    if out:
        write_output("--out", "predict", out, text)
        say(f"Wrote {out}: {len(windows.recordings):,} recordings.", file=sys.stderr)
    else:
        say(text, end="")
    if plot:
        with replacing_output("--plot", "predict", plot) as temporary:
            timeline_image(windows, outputs, config.classes).save(temporary)
        count = len(whole_recordings(windows))
        which = f": the first {MOST_DRAWN} of {count:,} recordings" if count > MOST_DRAWN else ""
        say(f"Drew {plot}{which}.", file=sys.stderr)


if __name__ == "__main__":
    run_script(main, Options)
