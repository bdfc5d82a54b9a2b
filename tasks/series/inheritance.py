"""What new data takes over from a saved model: its preprocessing and its events."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.recording import Found
from samestep.readers.series.signal.preparing import Reading
from samestep.readers.series.signal.preprocessing import Preprocessing
from samestep.tasks.series.config import Card
from samestep.tasks.series.options import SeriesOptions
from samestep.utils.errors import UserError


def read_for_model(card: Card, paths: Sequence[str], options: RecordingOptions) -> Found:
    """New recordings as the model needs them: with its channels and preprocessing, and never cut by their labels.

    A model of epochs gets epochs. Events that last, such as sleep stages, are labels, and are read only on request.
    """
    options = replace(options, targets="none", **inherited_events(options, card) if card.events.window else {})
    reading = Reading(card.preprocessing)
    return read_recordings(paths, options, "test", card.channels, "the model", card.selected, reading)


def inherited_events(options: RecordingOptions, card: Card) -> dict[str, Any]:
    return {name: getattr(options, name) or saved for name, saved in card.events.options.items()}


def inherited_preprocessing(args: SeriesOptions, start: Card | None, owner: str, warnings: list[str]) -> Preprocessing:
    """That of the saved model, if there is one, with what the user changes. A model that is only scored allows none."""
    given = Preprocessing.of(args)
    if start is None:
        return given
    for name, flag in given.steps.items():
        before = start.preprocessing.steps.get(name, f"no --{name}")
        if flag != before and not (name == "resample" and given.resample == start.rate):
            difference = f"{flag} differs from {owner}, which was trained with {before}."
            if args.test_only:
                raise UserError(f"{difference} Leave the option out.")
            warnings.append(f"{difference} Its encoder will see another signal.")
    return replace(start.preprocessing, **{name: getattr(given, name) for name in given.steps})
