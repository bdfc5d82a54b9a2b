"""Events, and the examples that they mark: epochs around them, or the stretches that they last."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.clock import same_rate, usual_rate
from samestep.readers.series.signal.recording import MISSING, Annotation, Array, Found, Recording, label_text, tally
from samestep.readers.tables.table import TABLE_ENDINGS
from samestep.utils.errors import UserError
from samestep.utils.text.phrases import counted, listed

ANNOTATIONS = "annotations"
_NO_EVENT = ("0", "false", *MISSING)
_JOIN = re.compile(r"(bad |edge )?boundary|new segment/.*", re.IGNORECASE)  # of MNE, EEGLAB and BrainVision


@dataclass(frozen=True)
class Events:
    """--events and the options that go with it. A model saves them, so that new data is cut alike."""

    source: str | None = None
    window: tuple[float, float] | None = None
    classes: tuple[str, ...] = ()
    triggers: str = "onsets"

    def __post_init__(self) -> None:
        if not self.source and (self.window or self.classes):
            flag = "--event_window" if self.window else "--event_classes"
            raise UserError(f"{flag} needs --events: a marker column, a trigger channel, annotations, or a table.")
        if self.window and not -1e9 < self.window[0] < self.window[1]:
            raise UserError("--event_window takes the start and then the stop, in seconds, such as -0.1 0.8.")
        if self.column and not self.window:
            raise UserError(
                f"--events {self.source} needs --event_window START STOP, in seconds. "
                "For a column that holds each sample's class, use --label_column."
            )

    @classmethod
    def of(cls, options: RecordingOptions) -> "Events":
        return cls(options.events, options.event_window, options.event_classes, options.triggers or cls.triggers)

    @property
    def portable(self) -> "Events":
        """For a saved model: new recordings have tables of their own, and not the one that training read."""
        return replace(self, source=Path(self.source).name) if self.source and self.is_table else self

    def unless_given(self, options: RecordingOptions) -> dict[str, Any]:
        """The options by name: as in `options`, or else these."""
        own = {"events": self.source, "event_window": self.window, "event_classes": self.classes}
        own["triggers"] = self.triggers
        return {name: getattr(options, name) or value for name, value in own.items()}

    @property
    def is_annotations(self) -> bool:
        return (self.source or "").lower() == ANNOTATIONS

    @property
    def is_table(self) -> bool:
        return (self.source or "").lower().endswith((*TABLE_ENDINGS, ".txt"))

    @property
    def column(self) -> str | None:
        return None if self.is_annotations or self.is_table else self.source


def marked(codes: Array) -> tuple[Annotation, ...]:
    """The events of a marker column: each change to a value other than 0 or none."""
    codes = np.nan_to_num(codes) if codes.dtype.kind == "f" else codes
    changes = np.flatnonzero(np.concatenate([[True], codes[1:] != codes[:-1]]))
    labels = (label_text(code) for code in codes[changes].tolist())
    pairs = zip(changes.tolist(), labels, strict=True)
    return tuple(Annotation(at, 0, label) for at, label in pairs if label and label.lower() not in _NO_EVENT)


def annotate(recording: Recording, annotations: Iterable[tuple[float, float, str]], as_events: bool) -> None:
    """From onsets and durations in samples. As in MNE, a description that starts with BAD rejects its span."""
    events = []
    for onset, duration, description in annotations:
        text = label_text(description) or ""
        if _JOIN.fullmatch(text):  # EEGLAB's duration is that of what was removed
            recording.rejected += ((onset, onset),) * (onset > 0)
        elif text.lower().startswith("bad"):
            recording.rejected += ((onset, onset + duration),)
        elif text:
            events.append(Annotation(onset, duration, text))
    if as_events:
        recording.events = tuple(events)
    elif events:
        recording.unused_events = tuple(dict.fromkeys(each.label for each in events))


def cut_at_events(found: Found, events: Events) -> None:
    """Replace continuous recordings by the examples that their events mark."""
    wholes: dict[tuple[str, str], list[Recording]] = {}
    for piece in found.recordings:
        wholes.setdefault((piece.file, piece.id), []).append(piece)
    labels = [event.label for pieces in wholes.values() for event in pieces[0].events or ()]
    classes = _classes(events, labels, found)
    rate = usual_rate(found.recordings) or 0
    found.recordings, lost = [], Counter[str]()
    for pieces in wholes.values():
        first = pieces[0]
        own = sorted(each._replace(label=classes[each.label]) for each in first.events or () if each.label in classes)
        if events.window:
            cut = list(_epochs(pieces, own, events.window, rate if same_rate(rate, first.rate or 0) else first.rate))
            lost["reach past an end, across a gap or into a span marked as bad"] += len(own) - len(cut)
        else:
            lasting = [each for each in own if each.duration > 1.5]  # BrainVision gives every marker one sample
            if own and not lasting:
                raise UserError(f"The events of {first.file} have no duration. Add --event_window START STOP.")
            lost["have no duration"] += len(own) - len(lasting)
            cut = list(_stretches(pieces, lasting))
        found.recordings += cut
        if not cut:
            cause = "has no event that fits into it. Check --event_window, and that onsets are in seconds"
            found.skipped.append(first.problem(cause if own else f"has no events for --events {events.source}"))
    found.notes += [f"{counted(count, 'event')} left out: they {why}." for why, count in lost.items() if count]


def _classes(events: Events, labels: Sequence[str], found: Found) -> dict[str, str]:
    """The class of each event that is used."""
    present = {_spelling(label): label for label in labels}
    if not events.classes:
        return {label: label for label in labels}
    wanted = {}
    for each in events.classes:
        name, sign, renamed = (each, "", "") if _spelling(each) in present or "=" not in each else each.rpartition("=")
        wanted[name] = label_text(renamed) if sign else None
    by_spelling = {_spelling(name): renamed or present.get(_spelling(name), name) for name, renamed in wanted.items()}
    classes = {label: by_spelling[_spelling(label)] for label in labels if _spelling(label) in by_spelling}
    if labels and not classes:
        raise UserError(f"--event_classes {listed(wanted)}: there are no such events. Choose among {tally(labels)}.")
    if absent := [name for name in wanted if _spelling(name) not in present]:
        found.notes.append(f"warning: some of --event_classes do not occur: {listed(absent)}.")
    if others := tally(label for label in labels if label not in classes):
        found.notes.append(f"Events ignored, as --event_classes does not name them: {others}.")
    return classes


def _spelling(label: str) -> str:
    """BrainVision pads its markers, as in `Stimulus/S  1`."""
    return (label_text(label) or "").replace(" ", "")


def _epochs(
    pieces: list[Recording], events: list[Annotation], window: tuple[float, float], rate: float | None
) -> Iterator[Recording]:
    """As in MNE, both ends are included."""
    first, last = (round(seconds * (rate or 0)) for seconds in window)
    starts = np.array([each.offset or 0 for each in pieces])
    for event in events:
        onset = round(event.onset)
        piece = pieces[max(0, int(np.searchsorted(starts, onset + first, "right")) - 1)]
        start = onset + first - (piece.offset or 0)
        if 0 <= start < piece.length - (last - first):
            yield replace(piece.part(start, start + last - first + 1), label=event.label, events=None)


def _stretches(pieces: list[Recording], events: list[Annotation]) -> Iterator[Recording]:
    for event in events:
        for piece in pieces:
            start = max(0, round(event.onset) - (piece.offset or 0))
            stop = min(piece.length, round(event.onset + event.duration) - (piece.offset or 0))
            if start < stop:
                yield replace(piece.part(start, stop), label=event.label, events=None)
