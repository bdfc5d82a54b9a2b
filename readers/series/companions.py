"""The files that lie beside a recording and describe it: its markers, its samples, and the tables of BIDS."""

import re
from collections.abc import Sequence
from pathlib import Path

from samestep.readers.series.columns import FILES, LABELS
from samestep.readers.series.events import Events, annotate
from samestep.readers.series.numbers import read_numbers
from samestep.readers.series.recording import Found, Recording, label_text
from samestep.readers.tables.table import ROW, column_names, find_column, read_table
from samestep.utils.errors import BadExample, UserError

_ONSETS = ("onset", "onset_s", "start", "start_time", "time", "seconds")
_KINDS = ("trial_type", *LABELS, "description", "value", "event", "event_type", "type", "marker", "code")
_BIDS_KIND = re.compile(r"[-_](eeg|ieeg|meg|raw)$", re.IGNORECASE)


def beside(recording: Path, ending: str) -> Path | None:
    """sub-01_task-a_events.tsv for sub-01_task-a_eeg.vhdr, or a_events.tsv for a.csv."""
    stem = recording.name.removesuffix(".gz").rpartition(".")[0]
    stems = dict.fromkeys([stem, _BIDS_KIND.sub("", stem)])
    names = (f"{each}{joint}{ending.lstrip('*_-')}" for each in stems for joint in ("_", "-", "."))
    return next((path for name in names if (path := recording.parent / name).is_file()), None)


def is_events_table(path: Path, events: Events) -> bool:
    return events.is_table and path.name.endswith(Path(events.source or "").name.lstrip("*"))


def read_event_tables(found: Found, events: Events, label_column: str | None) -> None:
    """Each recording's own table comes first, then the one that was named, then one of that name in its folder."""
    named = Path(events.source or "").expanduser()
    tables: dict[Path, list[Recording]] = {}
    for recording in found.recordings:
        file = Path(recording.file)
        places = (beside(file, named.name), named, file.parent / named.name)
        if table := next((each for each in places if each and each.is_file()), None):
            tables.setdefault(table, []).append(recording)
    if not tables:
        own = f"{_BIDS_KIND.sub('', Path(found.recordings[0].file).stem)}_{named.name.lstrip('*_-')}"
        raise UserError(f"--events {named} does not exist, and neither does {own} beside its recording. Check it.")
    for table, recordings in tables.items():
        found.notes += _read_event_table(table, recordings, label_column)


def _read_event_table(path: Path, recordings: Sequence[Recording], label_column: str | None) -> list[str]:
    table = read_table(path, [*_ONSETS, *_KINDS, "duration"])
    names = column_names(table)

    def find(usual: Sequence[str], chosen: str | None = None, required: bool = False) -> str | None:
        return find_column(names, usual, chosen, file=path, what="class", flag="label_column", required=required)

    onset, duration, file = find(_ONSETS), find(["duration"]), find(FILES)
    if onset is None:
        raise UserError(f"{path} has no column onset, in seconds (found: {', '.join(names)}). Add or rename one.")
    filled = [name for name in _KINDS if (column := find([name])) and any(map(label_text, table[column].to_pylist()))]
    kind = str(find(filled or _KINDS, label_column, required=True))
    delimiter = (table.schema.metadata or {}).get(b"delimiter", b"").decode()
    numbers = read_numbers({name: table[name] for name in (onset, duration) if name}, "auto", delimiter, str(path))
    for name, column in numbers.items():
        if column.unreadable.any():
            row = int(column.unreadable.argmax())
            raise BadExample(str(path), f"{name} is '{table[name][row]}'; write it in seconds", table[ROW][row].as_py())
    durations = numbers[duration].values.tolist() if duration else [0.0] * len(table)
    rows = list(zip(numbers[onset].values.tolist(), durations, table[kind].to_pylist(), strict=True))
    owners = [Path(str(name).replace("\\", "/")) for name in table[file].to_pylist()] if file else None
    for recording in recordings:
        own = rows
        if owners is not None:
            own = [row for row, name in zip(rows, owners, strict=True) if _is_called(Path(recording.file), name)]
        annotate(recording, recording.in_samples(own), as_events=True)
    notes = [f"Events are read from {onset} and {kind}, in tables such as {path.name.rpartition('_')[2]}."]
    if len(recordings) > 1 and not file:
        notes.append(f"warning: {path} has no column file, so {len(recordings):,} recordings all get its events.")
    return notes


def _is_called(file: Path, name: Path) -> bool:
    return any(each.parts[-len(name.parts) :] == name.parts for each in (file, file.with_suffix("")))
