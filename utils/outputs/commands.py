"""The outputs of the commands that use a model. Where a user's file is in the way, the command names it and stops."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from samestep.utils.errors import RunError, UserError, is_disk_full
from samestep.utils.files import replacing_file
from samestep.utils.outputs.ledger import Ledger

AnyPath = str | os.PathLike[str]


def check_outputs(flag: str, outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    """Refuse an output that is one of the inputs, under any name, or a folder that holds one."""
    written = {_file_identity(path): path for path in outputs if _file_identity(path)}
    for source in filter(_file_identity, inputs) if written else ():
        real = Path(source).expanduser().resolve()
        for place in (real, *real.parents):
            if target := written.get(_file_identity(place)):
                raise UserError(f"{flag} would replace {target}, and {source} is an input. Name another place.")


def check_replaceable(flag: str, command: str, outputs: Iterable[Path], inputs: Iterable[AnyPath] = ()) -> None:
    """Call it before the work. Each output must be free, or hold what `command` wrote. It leaves no trace."""
    outputs = list(outputs)
    check_outputs(flag, outputs, inputs)
    _refuse_foreign(flag, command, outputs)
    for folder in {path.parent for path in outputs}:
        with explaining_writes(flag, folder):
            nearest = next(filter(os.path.lexists, (folder, *folder.parents)), folder)
            tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def replacing_output(flag: str, command: str, path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to. If the block ends well, that becomes `path`, and is `command`'s own."""
    with explaining_writes(flag, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(path) as temporary:
            yield temporary
            _refuse_foreign(flag, command, [path])  # the user may have saved it while the command worked
            Ledger(path.parent).add(command, {path: temporary})


def write_output(flag: str, command: str, path: Path, text: str) -> None:
    with replacing_output(flag, command, path) as temporary:
        temporary.write_bytes(text.encode(errors="backslashreplace"))


def distinct_stems(paths: Sequence[Path], other_name: Callable[[Path, int], str]) -> list[str]:
    """For the outputs of these inputs. The first with a stem keeps it. Case does not count, as on macOS.

    A later one gets the first `other_name` that is free, for an attempt that counts from 1.
    """
    own, given = {path.stem.casefold() for path in paths}, dict[str, str]()
    for path in paths:
        stem, attempt = path.stem, 0
        while stem.casefold() in given or (attempt and stem.casefold() in own):
            attempt += 1
            stem = other_name(path, attempt)
        given[stem.casefold()] = stem
    return list(given.values())


@contextmanager
def explaining_writes(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:  # Each library has its own class for a full disk.
        if is_disk_full(error):
            raise RunError(
                f"{flag} {path} cannot be written: the disk is full or a size limit was reached. Free some space, or "
                "name another place."
            ) from None
        if isinstance(error, OSError):
            cause = error.strerror or error
            raise UserError(f"{flag} {path} cannot be written to: {cause}. Name another place.") from None
        raise


def would_replace(flag: str, command: str, folder: Path, foreign: list[Path], is_edited: bool = False) -> UserError:
    more = f" and {len(foreign) - 1:,} more" if len(foreign) > 1 else ""
    edited = " It has been edited or replaced since the command wrote a file of that name." if is_edited else ""
    return UserError(
        f"{flag} {folder} holds {foreign[0].relative_to(folder)}{more}, which `samestep {command}` did not write "
        f"and would replace.{edited} Name another place, or move that away."
    )


def _refuse_foreign(flag: str, command: str, outputs: list[Path]) -> None:
    ledger_of = cache(Ledger)
    taken = filter(os.path.lexists, outputs)
    if foreign := [path for path in taken if not ledger_of(path.parent).is_own(command, path)]:
        folder = foreign[0].parent
        raise would_replace(flag, command, folder, foreign, ledger_of(folder).has_written(command, foreign[0]))


def _file_identity(path: AnyPath) -> tuple[int, int] | None:
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
