"""The events of a trigger channel, which are those of `mne.find_events` in every format."""

import numpy as np

from samestep.readers.series.signal.events import Events, marked
from samestep.readers.series.signal.recording import Annotation, Array
from samestep.utils.errors import require
from samestep.utils.text.phrases import listed

_LARGEST_CODE = 2**31 - 1


def trigger_events(values: Array, events: Events, notes: list[str], is_column: bool = False) -> tuple[Annotation, ...]:
    """Words, empty cells and fractions are markers and no trigger lines, so there each change is an event.

    A recorder may start in the middle of a pulse, but a table `is_column` that starts with a marker means it.
    """
    changes, codes = marked(values), _codes(values, is_column)
    if events.triggers == "changes" or codes is None or not changes:
        return changes
    mne = require("mne", "mne", f"Finding the triggers in {events.source}")
    rests_at_zero = is_column and np.count_nonzero(codes) <= len(codes) / 2
    with mne.use_log_level("error"):
        raw = mne.io.RawArray(codes[None], mne.create_info(["trigger"], 1.0, "stim"))
        rows = mne.find_events(raw, "trigger", shortest_event=1, initial_event=rests_at_zero).tolist()
    found = tuple(Annotation(sample, 0, str(code)) for sample, _, code in rows)
    onsets = {each.onset for each in found}
    if others := sorted({each.label for each in changes if each.onset not in onsets}):
        notes.append(
            f"As in mne.find_events, the first level of {events.source} and its steps down are no events "
            f"(codes: {listed(others)}). To take them too: --triggers changes."
        )
    return found


def _codes(values: Array, is_column: bool) -> Array | None:
    """None unless all are whole numbers. MNE drops the sign, which in a table would merge the classes -1 and 1."""
    try:
        codes = values.astype(float)
    except (TypeError, ValueError):
        return None
    is_whole = (np.abs(codes) <= _LARGEST_CODE).all() and not (codes % 1).any()
    return codes if is_whole and not (is_column and (codes < 0).any()) else None
