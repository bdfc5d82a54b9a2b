"""`samestep inspect pretrain|finetune`: what training would see of some recordings."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.tasks.common.inspection import InspectOptions, print_problems, save_sheet, say, spread
from samestep.utils.errors import UserError

if TYPE_CHECKING:
    from samestep.readers.series.recording import Recording
    from samestep.readers.series.windows import Windows

_SHOWN, _SAMPLES_SHOWN = 24, 1000


@dataclass
class Options(RecordingOptions, WindowOptions, InspectOptions):
    """Show the recordings, channels, classes and windows in some data, and why any would be left out."""


def main(args: Options) -> None:
    import numpy as np

    from samestep.readers.series.sources import read_recordings
    from samestep.readers.series.windows import Windows, settle_window
    from samestep.tasks.series.plots import signal_picture

    if not args.path:
        raise UserError("Name the recordings to inspect: files or a folder.")
    found = read_recordings(args.path, args)
    windows = Windows(found.recordings, *settle_window(args, found.recordings))
    for note in found.notes:
        say(note, to_stderr=args.jsonl)
    if args.jsonl:
        for recording, count in zip(found.recordings, np.bincount(windows.owners).tolist(), strict=True):
            print(json.dumps(_as_json(recording) | {"windows": count}))
    else:
        _describe(windows)
    print_problems(found.skipped, len(found.recordings) + len(found.skipped), to_stderr=args.jsonl)
    if args.sheet or not args.jsonl:
        cells = []
        for index in np.unique(np.linspace(0, len(windows) - 1, _SHOWN).astype(int)).tolist():
            recording, picture = (
                windows.recording(index),
                signal_picture(windows.read(index)[:, :_SAMPLES_SHOWN], (160, 160)),
            )
            cells.append((picture, f"{recording.label or 'no class'}\n{recording.name.rpartition('/')[2][-22:]}"))
        say(f"Contact sheet: {save_sheet(cells, args.sheet)}", to_stderr=args.jsonl)


def _as_json(recording: "Recording") -> dict[str, Any]:
    import numpy as np

    sums = np.sum([np.nansum(block, 1, dtype=float) for block in recording.signal.blocks()], 0).tolist()
    counts = [recording.length - gaps for gaps in recording.missing]
    return {
        "file": recording.file,
        "id": recording.id or None,
        "start": recording.offset or 0,
        "label": recording.label,
        "group": recording.group,
        "channels": len(recording.channels),
        "channel_names": recording.channels,
        "length": recording.length,
        "missing": sum(recording.missing),
        "mean": [float(f"{total / count:.6g}") if count else None for total, count in zip(sums, counts, strict=True)],
    }


def _describe(windows: "Windows") -> None:
    from samestep.readers.series.channels import described
    from samestep.readers.series.labels import HOW_TO_LABEL
    from samestep.readers.series.recording import counted, listed, natural_order

    recordings = windows.recordings
    say(f"{counted(len(recordings), 'recording')} with {described(recordings[0].channels)}")
    say(f"  samples: {spread(each.length for each in recordings)}")
    if windows.window:
        say(f"  {len(windows):,} windows of {windows.window:,} samples, {windows.stride:,} apart")
    if gaps := sum(sum(each.missing) for each in recordings):
        say(f"  missing values: {gaps:,} of {sum(each.length * len(each.channels) for each in recordings):,}")
    kinds = {"classes": [each.label for each in recordings], "groups": [each.group for each in recordings]}
    for word, names in kinds.items():
        if counts := Counter(filter(None, names)):
            each = listed((f"{name} ({counts[name]:,})" for name in sorted(counts, key=natural_order)), 30)
            say(f"  {len(counts):,} {word}: {each}")
    if unlabelled := kinds["classes"].count(None):
        say(f"  {unlabelled:,} have no class, so they serve pre-training only. {HOW_TO_LABEL}")
