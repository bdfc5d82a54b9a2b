"""From recordings as their files hold them to examples: cut at gaps, filtered whole, and then cut at events."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import xxhash

from samestep.readers.series.formats.companions import read_event_tables
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.cache import stored_signals, survey
from samestep.readers.series.signal.clock import same_rate, usual_rate
from samestep.readers.series.signal.electrodes import is_brain
from samestep.readers.series.signal.events import Events, cut_at_events
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.recording import Array, Found, Gap, Recording
from samestep.utils.errors import UserError
from samestep.utils.text.phrases import counted, listed

_FURTHEST_UP, _FURTHEST_DOWN = 100, 500  # times. A time column in the wrong unit is off by 1,000.


@dataclass(frozen=True)
class Reading:
    """What the run or the model decides about reading, beside the user's options."""

    preprocessing: SignalProcessing = field(default_factory=SignalProcessing)
    may_adapt: bool = False  # the channels asked for are those of an encoder, which can start on others too
    checks_options: bool = True  # for those that the files have no use for. A resumed run cannot change them.
    rate: float | None = None  # which the model sees. Default: that of most recordings


def prepare(found: Found, options: RecordingOptions, reading: Reading) -> None:
    """The recordings must have the same channels."""
    events, preprocessing = Events.of(options), reading.preprocessing
    _settle_rates(found, options, preprocessing, events)
    preprocessing = replace(preprocessing, rate=usual_rate(found.recordings))
    if events.is_table:
        read_event_tables(found, options)
    if unused := dict.fromkeys(name for each in found.recordings for name in each.unused_events):
        found.notes += [] if events.source else [f"Annotations, which --events annotations reads: {listed(unused)}."]
    _note_gaps(found)
    found.recordings = [piece for each in found.recordings for piece in _between_gaps(each)]
    matched = (reading.rate or preprocessing.rate) if options.match_rates and not preprocessing.resample else None
    if preprocessing.steps or any(_is_at_another(matched, each) for each in found.recordings):
        _preprocess(found, preprocessing, matched)
    found.recordings = [piece for each in found.recordings for piece in _without_rejected(each)]
    if events.source:
        cut_at_events(found, events)
    survey(found.recordings)
    if empty := sum(min(each.missing) == each.length for each in found.recordings):
        found.notes.append(f"Epochs or pieces left out, as all of their values are missing: {empty:,}.")
        found.recordings = [each for each in found.recordings if min(each.missing) < each.length]
    for recording in found.recordings:
        recording.preprocessing = preprocessing
        if recording.origin:  # A filter's last bits differ between processors, and a run must resume on any.
            recording.digest = _digest((recording.origin, recording.offset, recording.length))


def _digest(description: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(description).encode())


def _settle_rates(found: Found, options: RecordingOptions, preprocessing: SignalProcessing, events: Events) -> None:
    """--rate wins over a time column, whose unit may be a guess. A header is never wrong about it."""
    notes = []
    for each in found.recordings:
        if options.rate and each.rate and not same_rate(options.rate, each.rate):
            if not each.time_column:
                fix = "To change the sampling rate, use --resample"
                raise UserError(f"--rate is {options.rate:g}, and {each.file} says {each.rate:g} Hz. {fix}.")
            notes.append(f"warning: --rate {options.rate:g} is used, and {each.time_column} gives {each.rate:.3g} Hz.")
            each.rate = None
        if options.rate:
            each.rate, each.drift = options.rate, each.drift * options.rate / each.rate if each.rate else 1.0
        elif not each.rate and preprocessing.rate:
            each.rate = preprocessing.rate
            notes.append(f"The files give no sampling rate, so the model's {each.rate:g} Hz is assumed (--rate).")
        elif not each.rate and (preprocessing.needs_rate or events.source):
            flag = next(iter(preprocessing.steps.values())) if preprocessing.needs_rate else "--events"
            raise UserError(f"{flag} needs the sampling rate, which {each.file} does not give. Give it with --rate HZ.")
    timed = [each for each in found.recordings if each.time_column and each.rate]
    if timed and not options.rate and not notes:
        rate, column = usual_rate(timed), timed[0].time_column
        notes.append(f"The sampling rate is {rate:g} Hz, by the column {column}. If that is wrong, set --rate.")
    found.notes += dict.fromkeys(notes)


def _note_gaps(found: Found) -> None:
    wholes = {(each.file, each.id): each for each in found.recordings}.values()
    if gaps := sum(len(each.gaps) for each in wholes):
        first = next(each for each in wholes if each.gaps)
        place = f"in {first.file}, before sample {first.gaps[0].sample:,}"
        found.notes.append(f"Recordings are cut at {counted(gaps, 'gap')} in time. The first is {place}.")
    if spans := sum(len(each.rejected) for each in wholes):
        found.notes.append(f"Recordings are cut around {counted(spans, 'annotation')} of bad spans and boundaries.")


def _between_gaps(recording: Recording) -> list[Recording]:
    """A rejected span of no length is a join of two recordings, which no filter may cross either."""
    joins = [round(start) for start, stop in recording.rejected if start == stop]
    cuts = {at - (recording.offset or 0) for at in (*joins, *(gap.sample for gap in recording.gaps))}
    inner = sorted(at for at in cuts if 0 < at < recording.length)
    return [recording.part(*span) for span in pairwise([0, *inner, recording.length])] if inner else [recording]


def _without_rejected(recording: Recording) -> Iterator[Recording]:
    offset, start = recording.offset or 0, 0
    for low, high in sorted((round(low) - offset, round(high) - offset) for low, high in recording.rejected):
        if low < high and low < recording.length and high > start:
            if low > start:
                yield recording.part(start, low)
            start = high
    if start < recording.length:
        yield recording.part(start, recording.length) if start else recording


def _is_at_another(rate: float | None, recording: Recording) -> bool:
    return bool(rate and recording.rate and not same_rate(rate, recording.rate))


def resampling_to(rate: float | None, preprocessing: SignalProcessing, recording: Recording) -> SignalProcessing:
    """`preprocessing`, with resampling if the recording has another sampling rate."""
    if not (rate and recording.rate and _is_at_another(rate, recording)):
        return preprocessing
    if not 1 / _FURTHEST_DOWN <= rate / recording.rate <= _FURTHEST_UP:
        raise UserError(
            f"{recording.file} is sampled at {recording.rate:g} Hz, which is too far from {rate:g} Hz to resample it. "
            "Check the unit of its times, or take the samples as they are with --no_match_rates."
        )
    return replace(preprocessing, resample=rate)


def _preprocess(found: Found, preprocessing: SignalProcessing, matched: float | None) -> None:
    """Recordings of another sampling rate than `matched` are resampled to it."""
    channels = found.recordings[0].channels
    if preprocessing.reference:
        if sum(map(is_brain, channels)) < 2:
            raise UserError(f"--reference average needs two EEG channels or more (found: {listed(channels)}).")
        if others := [name for name in channels if not is_brain(name)]:
            found.notes.append(f"These channels are not EEG, and stay out of the average reference: {listed(others)}.")
    survey(found.recordings)
    done, short = list[Recording](), list[str]()
    if others_rates := sorted({each.rate or 0 for each in found.recordings if _is_at_another(matched, each)}):
        first = next(each.file for each in found.recordings if _is_at_another(matched, each))
        rates = listed(f"{each:g}" for each in others_rates)
        found.notes.append(
            f"Recordings at {rates} Hz, such as {first}, are resampled to {matched:g} Hz. "
            "--no_match_rates leaves them as they are."
        )

    def treatment(recording: Recording) -> tuple[str, SignalProcessing]:
        return recording.file, resampling_to(matched, preprocessing, recording)

    for (file, processing), own in groupby(found.recordings, treatment):
        if not processing.steps:
            done += own
            continue
        runs = _continuous(list(own))
        for rate in {run[0].rate for run in runs if run[0].rate and processing.needs_rate}:
            processing.check(rate, file)
        short += [file for run in runs if _seconds(run) < preprocessing.filter_seconds()]
        done += _preprocessed(runs, processing)
    found.recordings = done
    harmonics = ", with its harmonics" * bool(preprocessing.notch)
    steps = [flag + harmonics * (name == "notch") for name, flag in preprocessing.steps.items()]
    found.notes += [f"Preprocessing: {'; '.join(steps)}."] * bool(steps)
    if short:
        found.notes.append(
            f"warning: the high-pass filter lasts {preprocessing.filter_seconds():.3g} s, which is longer than "
            f"{counted(len(short), 'recording')}, such as one in {short[0]}. Their slow waves are distorted."
        )


def _continuous(recordings: list[Recording]) -> list[list[Recording]]:
    """The stretches that follow each other without a gap: a change of class must leave no mark on the signal."""
    runs = [recordings[:1]]
    for before, after in pairwise(recordings):
        adjacent = before.id == after.id and before.offset is not None and before.offset + before.length == after.offset
        is_next_class = after.row is not None and before.label != after.label  # of a table's column of classes
        if adjacent and is_next_class and all(gap.sample != after.offset for gap in after.gaps):
            runs[-1].append(after)
        else:
            runs.append([after])
    return runs


def _seconds(run: list[Recording]) -> float:
    return sum(each.length for each in run) / (run[0].rate or 1)


def _preprocessed(runs: list[list[Recording]], preprocessing: SignalProcessing) -> Iterator[Recording]:
    def filtered() -> Iterator[Array]:
        for run in runs:
            values = run[0].signal.read() if len(run) == 1 else np.hstack([each.signal.read() for each in run])
            yield preprocessing.apply(values, run[0].channels, run[0].rate)

    first = runs[0][0]
    steps = (list(preprocessing.steps.values()), list(map(is_brain, first.channels)) * bool(preprocessing.reference))
    origins = [_digest((steps, float(run[0].rate or 0), [each.digest for each in run])) for run in runs]
    size = len(first.channels) * sum(each.length for run in runs for each in run)
    signals = stored_signals((origins, replace(preprocessing, rate=None)), size, filtered)
    marks: dict[str, dict[str, Any]] = {}
    for run, signal, made_from in zip(runs, signals, origins, strict=True):
        ratio, offset = float(preprocessing.ratio(run[0].rate)), run[0].offset or 0
        rate = preprocessing.resample or run[0].rate
        # The ratio is a small fraction, so the new samples may come a little faster or slower than `rate`.
        drift = run[0].drift * (rate or 1) / (run[0].rate or 1) / ratio
        if run[0].id not in marks:  # they are those of the whole recording, and may be as many as its pieces
            marks[run[0].id] = {
                "gaps": tuple(Gap(round(at * ratio), lost * ratio) for at, lost in run[0].gaps),
                "rejected": tuple((start * ratio, stop * ratio) for start, stop in run[0].rejected),
                "events": run[0].events and tuple(each.scaled(ratio) for each in run[0].events),
            }
        whole = replace(
            run[0],
            signal=signal,
            offset=None if run[0].offset is None else round(offset * ratio),
            rate=rate,
            drift=drift,
            length=signal.view().shape[1],
            digest="",
            origin=made_from,
            **marks[run[0].id],
        )
        if len(run) == 1:
            yield whole
            continue
        for each in run:
            start, stop = (round(((each.offset or 0) - offset + at) * ratio) for at in (0, each.length))
            if start < stop:
                yield replace(whole.part(start, stop), label=each.label, row=each.row)
