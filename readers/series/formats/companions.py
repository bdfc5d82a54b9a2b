"""The files that lie beside a recording and describe it: its markers, its samples, and the tables of BIDS."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.signal.events import Events, annotate
from samestep.readers.series.signal.recording import Found, Recording, label_text
from samestep.readers.series.tables.columns import FILES, LABELS
from samestep.readers.series.tables.numbers import read_numbers
from samestep.readers.tables.table import ROW, column_names, find_column, read_table
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.compression import inner_suffix

BAD_CHANNELS = "Channels that are marked as bad are read as missing values."
_ONSETS = ("onset", "onset_s", "start", "start_time", "time", "seconds")
_KINDS = ("trial_type", *LABELS, "description", "value", "event", "event_type", "type", "marker", "code")
_BIDS_KIND = re.compile(r"(_split-\d+)?[-_](eeg|ieeg|meg|raw)$", re.IGNORECASE)
_HEADERS = {".eeg": ".vhdr", ".vmrk": ".vhdr", ".fdt": ".set"}
_SCORINGS = ("Hypnogram", "hypnogram", "sleepscoring", "annotations")
_NO_RECORDING = re.compile(
    rf"[-_.]({'|'.join(_SCORINGS)})\.edf$|_split-(?!0*1_)\d+_\w+\.fif$"
    r"|[-_](ica|cov|ave|eve|annot|trans|fwd|inv|src|bem|sol|proj|fiducials|dig)\.fif(\.gz)?$"
)


def suffix_of(path: Path) -> str:
    """Of a compressed table or FIF file, that of what it holds."""
    inner = inner_suffix(path)
    is_read = inner in (".csv", ".tsv", ".tab", ".txt", ".dat", ".ts") or path.name.lower().endswith(".fif.gz")
    return inner if is_read else path.suffix.lower()


def header_of(path: Path) -> Path:
    """The file that stands for a recording of several files, if `path` is another of them."""
    header = path.with_suffix(_HEADERS[path.suffix]) if path.suffix in _HEADERS else path
    return header if header.is_file() else path


def is_companion(path: Path) -> bool:
    """It has a recording's format, and is none by itself: a hypnogram, an ICA, or a later part of a long FIF file."""
    part = re.fullmatch(r"(.+)-\d+\.fif", path.name)
    continues = bool(part and path.with_name(f"{part[1]}.fif").is_file() and _is_continued(path, part[1]))
    return continues or bool(_NO_RECORDING.search(path.name))


def _is_continued(path: Path, stem: str) -> bool:
    """MNE calls the parts raw.fif, raw-1.fif and so on, as people call runs. A part ends with the next one's name."""
    with path.with_name(f"{stem}.fif").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return f"{stem}-1.fif".encode() in file.read()


def files_of(path: Path) -> list[Path]:
    """The other files that reading this one may open."""
    stem, suffix = glob.escape(path.name.partition("_split-")[0].removesuffix(path.suffix)), suffix_of(path)
    others: list[Path | None] = [beside(path, "channels.tsv"), scoring_file(path)]
    if suffix == ".vhdr":
        names = re.findall(r"(?im)^(?:Data|Marker)File=(.+?)\s*$", path.read_text("utf-8", errors="replace"))
        others += [*(path.parent / name for name in names), path.with_suffix(".eeg"), path.with_suffix(".vmrk")]
    elif suffix == ".set":
        own = path.with_suffix(".fdt")
        others += [own] if own.is_file() else sorted(path.parent.glob("*.fdt"))
    elif suffix == ".fif":
        others += sorted(path.parent.glob(f"{stem}[-_]*.fif"))
    return [each for each in others if each and each.is_file()]


def scoring_file(path: Path) -> Path | None:
    """An EDF file of nothing but the annotations of this one. Sleep-EDF's ends in the letter of whoever scored it."""
    if path.name.endswith("-PSG.edf"):
        return min(path.parent.glob(glob.escape(path.name[: -len("0-PSG.edf")]) + "?-Hypnogram.edf"), default=None)
    return next(filter(None, (beside(path, f"{name}.edf") for name in _SCORINGS)), None)


def channel_table(recording: Path, encoding: str) -> tuple[dict[str, str], list[str]]:
    """From the channels.tsv of BIDS: each channel's type, and the bad ones."""
    path = beside(recording, "channels.tsv")
    rows = read_table(path, ["name", "type"], encoding=encoding).to_pylist() if path else []
    rows = [row for row in rows if row.get("name")]
    kinds = {row["name"]: row["type"].lower() for row in rows if label_text(row.get("type"))}
    known = {name: kind for name, kind in kinds.items() if not kind.startswith("meg")}  # which FIF files tell apart
    return known, [row["name"] for row in rows if str(row.get("status")).lower() == "bad"]


def beside(recording: Path, ending: str) -> Path | None:
    """sub-01_task-a_events.tsv for sub-01_task-a_eeg.vhdr, or a_events.tsv for a.csv."""
    stem = recording.name.removesuffix(".gz").rpartition(".")[0]
    stems = dict.fromkeys([stem, _BIDS_KIND.sub("", stem)])
    names = (f"{each}{joint}{ending.lstrip('*_-')}" for each in stems for joint in ("_", "-", "."))
    return next((path for name in names if (path := recording.parent / name).is_file()), None)


def is_events_table(path: Path, events: Events) -> bool:
    return events.is_table and path.name.endswith(Path(events.source or "").name.lstrip("*"))


def read_event_tables(found: Found, options: RecordingOptions) -> None:
    """Each recording's own table comes first, then the one that was named, then one of that name in its folder."""
    named = Path(options.events or "").expanduser()
    tables: dict[Path, list[Recording]] = {}
    for recording in found.recordings:
        file = Path(recording.file)
        # sub-01_events.tsv says nothing of sub-02, if that has its own.
        owner = re.fullmatch(r"(.+)[-_](events\.\w+)", named.name)
        own = beside(file, owner[2]) if owner and not file.name.startswith(owner[1]) else None
        places = (own, beside(file, named.name), named, file.parent / named.name)
        if table := next((each for each in places if each and each.is_file()), None):
            tables.setdefault(table, []).append(recording)
    if not tables:
        usual = f"{_BIDS_KIND.sub('', Path(found.recordings[0].file).stem)}_{named.name.lstrip('*_-')}"
        raise UserError(f"--events {named} does not exist, and neither does {usual} beside its recording. Check it.")
    for table, recordings in tables.items():
        found.notes += _read_event_table(table, recordings, options)


def _read_event_table(path: Path, recordings: Sequence[Recording], options: RecordingOptions) -> list[str]:
    table = read_table(path, [*_ONSETS, *_KINDS, "duration"], encoding=options.encoding)
    names = column_names(table)

    def find(usual: Sequence[str], chosen: str | None = None, required: bool = False) -> str | None:
        return find_column(names, usual, chosen, file=path, what="class", flag="label_column", required=required)

    onset, duration, file = find(_ONSETS), find(["duration"]), find(FILES)
    if onset is None:
        raise UserError(f"{path} has no column onset, in seconds (found: {', '.join(names)}). Add or rename one.")
    filled = [name for name in _KINDS if (column := find([name])) and any(map(label_text, table[column].to_pylist()))]
    kind = str(find(filled or _KINDS, options.label_column, required=True))
    delimiter = (table.schema.metadata or {}).get(b"delimiter", b"").decode()
    numbers = read_numbers({name: table[name] for name in (onset, duration) if name}, "auto", delimiter, str(path))
    for name, parsed in numbers.items():
        if parsed.unreadable.any():
            row = int(parsed.unreadable.argmax())
            raise BadExample(str(path), f"{name} is '{table[name][row]}'; write it in seconds", table[ROW][row].as_py())
    durations = numbers[duration].values.tolist() if duration else [0.0] * len(table)
    rows = list(zip(numbers[onset].values.tolist(), durations, table[kind].to_pylist(), strict=True))
    owners = [Path(str(name).replace("\\", "/")) for name in table[file].to_pylist()] if file else None
    notes = [f"Events are read from the tables' columns {onset} (seconds after the first sample) and {kind}."]
    for recording in recordings:
        own = rows
        if owners is not None:
            own = [row for row, name in zip(rows, owners, strict=True) if _is_called(Path(recording.file), name)]
        placed = [row for row in recording.in_samples(own) if label_text(row[2])]
        annotate(recording, placed, as_events=True)
        notes += ["Events without an onset or a class, or inside a gap, are left out."] * (len(placed) < len(own))
    if len(recordings) > 1 and not file:
        notes.append(f"warning: {path} has no column file, so {len(recordings):,} recordings all get its events.")
    elif not file and not path.name.startswith(_BIDS_KIND.sub("", Path(recordings[0].file).stem)):
        notes.append(f"The events of {recordings[0].file} are those in {path}.")
    return notes


def _is_called(file: Path, name: Path) -> bool:
    return any(each.parts[-len(name.parts) :] == name.parts for each in (file, file.with_suffix("")))
