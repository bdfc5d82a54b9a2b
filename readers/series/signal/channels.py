"""Choosing channels, and lining them up between files and with a model."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

from samestep.readers.series.signal.cache import survey
from samestep.readers.series.signal.electrodes import electrode, is_on_scalp, site
from samestep.readers.series.signal.events import Events
from samestep.readers.series.signal.recording import Recording, positions
from samestep.readers.series.signal.triggers import trigger_events
from samestep.readers.tables.table import plain_name
from samestep.utils.errors import BadExample
from samestep.utils.text.phrases import counted, listed


def is_unnamed(channels: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in channels)


def split_names(chosen: Sequence[str], channels: Container[str]) -> list[str]:
    """The names in --channels. A comma separates two, unless it is part of a channel's name."""
    return [name.strip() for each in chosen for name in ([each] if each in channels else each.split(","))]


def select(recording: Recording, chosen: Sequence[str]) -> Recording:
    """--channels: names, or else positions from 0."""
    columns = []
    for name in filter(None, split_names(chosen, recording.channels)):
        column = find_channel(name, recording.channels)
        if column is None and name not in positions(len(recording.channels)):
            raise recording.problem(f"has no channel '{name}' (found: {listed(recording.channels)}). Check --channels.")
        columns.append(int(name) if column is None else column)
    return _take(recording, columns)


def asked_for(names: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """The channels that --channels names, in the file's order. None of them, unless the file has all."""
    columns = {find_channel(name, names) for name in split_names(chosen, names)}
    return [] if None in columns else [name for column, name in enumerate(names) if column in columns]


def adapted(own: tuple[str, ...], wanted: Sequence[str], chosen: bool) -> tuple[Sequence[str], list[str]]:
    """The channels on which to fine-tune an encoder that knows `wanted`, and a note if they differ.

    Data that has all of the encoder's gives only those, unless the user has `chosen` more. Data that shares none
    may be a mistake, unless it is EEG, as the encoder's was, or the channels are `chosen`.
    """
    known = [name for name in own if find_channel(name, wanted) is not None]
    absent = [name for name in wanted if find_channel(name, own) is None]
    if is_unnamed(own) or is_unnamed(wanted) or not (absent or (chosen and len(own) > len(wanted))):
        return wanted, []
    if not (known or chosen or (any(map(is_on_scalp, own)) and any(map(is_on_scalp, wanted)))):
        return wanted, []
    note = f"The pre-trained encoder knows {len(known)} of the data's {counted(len(own), 'channel')}."
    note += f" It goes without {listed(absent)}." * bool(absent)
    if new := [name for name in own if name not in known]:
        note += f" Its first layers start anew for {listed(new)}."
    return own, [note if known else f"warning: {note}"]


def trigger_in(channels: Sequence[str], name: str | None, file: str) -> str | None:
    """The channel that --events names, as the file spells it."""
    if name is None:
        return None
    if (column := find_channel(name, channels)) is None:
        raise BadExample(file, f"has no channel '{name}' (found: {listed(channels, 200)}). Check --events.")
    return channels[column]


def take_trigger(recording: Recording, events: Events, notes: list[str]) -> Recording:
    """--events, in an array: the channel gives the events, and is no input."""
    if recording.events is not None:
        return recording
    column = recording.channels.index(trigger_in(recording.channels, events.column, recording.file))
    codes = _take(recording, [column]).signal
    found = trigger_events(replace(codes, gain=1.0).read()[0], events, notes, is_column=True)
    rest = _take(recording, [each for each in range(len(recording.channels)) if each != column])
    return replace(rest, events=found)


def line_up(recording: Recording, wanted: Sequence[str], owner: str) -> Recording:
    """Put the channels in the order of `wanted`: by name or, where either side has none, by position."""
    own = recording.channels
    if is_unnamed(own) or is_unnamed(wanted):
        if len(own) == len(wanted):
            return replace(recording, channels=tuple(wanted))
    else:
        exact = {name: column for column, name in reversed(list(enumerate(own)))}  # a table may have thousands
        found = (exact[name] if name in exact else find_channel(name, own) for name in wanted)
        columns = [column for column in found if column is not None]
        if len(set(columns)) == len(set(wanted)) and len(columns) == len(wanted):
            return replace(_take(recording, columns), channels=tuple(wanted))
    fix = "Choose with --channels" if len(own) > len(wanted) else "Use data with the same channels on both sides"
    raise recording.problem(f"has {described(own)}, and {owner} has {described(wanted)}. {fix}.")


def described(channels: Sequence[str]) -> str:
    count = counted(len(channels), "channel")
    return count if is_unnamed(channels) else f"{count} ({listed(channels)})"


def usual_channels(recordings: Sequence[Recording]) -> tuple[str, ...]:
    """Those of most recordings, less the named ones that hold no value anywhere, such as an empty notes column."""
    usual = Counter(each.channels for each in recordings).most_common(1)[0][0]
    filled = {
        name
        for each in recordings
        for name, gaps in zip(each.channels, each.missing, strict=True)
        if gaps < each.length
    }
    return usual if is_unnamed(usual) else tuple(name for name in usual if name in filled) or usual


def unused_channels(recordings: Sequence[Recording], wanted: Sequence[str]) -> list[str]:
    """A note, if `line_up` drops any."""
    names: dict[str, None] = {}
    for own in dict.fromkeys(each.channels for each in recordings):
        if len(own) > len(wanted) and not is_unnamed(own):
            kept = {find_channel(name, own) for name in wanted}
            names |= dict.fromkeys(name for column, name in enumerate(own) if column not in kept)
    return [f"Channels ignored as empty, or absent elsewhere: {listed(names, 200)}."] if names else []


def find_channel(name: str, channels: Sequence[str]) -> int | None:
    """The closest spelling wins. None if no channel matches, or several do."""
    if name in channels:
        return channels.index(name)
    for spelling in (plain_name, electrode, site):
        if close := [column for column, each in enumerate(channels) if spelling(each) == spelling(name)]:
            return close[0] if len(close) == 1 else None
    return None


def _take(recording: Recording, columns: list[int]) -> Recording:
    if columns == list(range(len(recording.channels))):
        return recording
    before = recording.signal.columns or range(len(recording.channels))
    signal = replace(recording.signal, columns=tuple(before[column] for column in columns))
    channels = tuple(recording.channels[column] for column in columns)
    taken = replace(recording, signal=signal, channels=channels, digest="")
    survey([taken])
    return taken
