"""Which of a folder's files are results, and so never data."""

from pathlib import Path

from samestep.utils.files import checksum
from samestep.utils.outputs.ledger import Ledger, Record
from samestep.utils.outputs.runs import RUN, RUN_LOGS, marked_names, matches

# Above this, the size alone says that a result is unchanged, or each listing would read gigabytes of embeddings.
_LARGEST_HASHED = 1 << 20


def own_paths(folder: Path) -> set[Path]:
    """A run's files count by their names, and other commands' results only while they hold what was written."""
    marks = marked_names(folder)
    patterns = [pattern for own in marks.values() for pattern in own]
    named = matches(folder, [*patterns, *RUN_LOGS] if RUN in marks else patterns)
    records = [(folder / each.name, each) for each in Ledger(folder).records() if each.command != RUN]
    recorded = {path for path, _ in records}
    return (named - recorded) | {path for path, record in records if _holds(path, record)}


def _holds(path: Path, record: Record) -> bool:
    try:
        if path.stat().st_size != record.size:
            return False
        return record.size > _LARGEST_HASHED or checksum(path) == record.digest
    except OSError:
        return False
