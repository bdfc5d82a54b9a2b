"""What the `samestep inspect` commands share. Nothing here imports torch, so they answer at once."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from samestep.readers.options import SourceOptions
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import cache_dir, replacing_file
from samestep.utils.options import TrainOptions

if TYPE_CHECKING:
    from PIL.Image import Image

    from samestep.readers.examples import Examples
    from samestep.readers.rows import Example

_PROBLEMS_SHOWN, _SOURCES_SHOWN, _SHEET_CELLS = 20, 6, 24


@dataclass
class InspectOptions:
    path: Positional[tuple[str, ...]]
    """The data, as --train_data would name it."""
    jsonl: bool = False
    """Print only one JSON object for each usable example. Problems go to standard error."""
    sheet: str | None = None
    """Where to write the contact sheet, a .png or .jpg file. Default: in the cache folder."""


def inspect_examples(
    args: InspectOptions, options: SourceOptions, to_json: Callable[["Example", int, int], dict[str, Any]]
) -> None:
    """For image-text data. `to_json` takes an example, and its image's upright width and height."""
    from samestep.readers.sources import find_parts
    from samestep.readers.splits import SPLIT_WORDS, check_selections, overlaps, source_options
    from samestep.readers.spool import SPLIT_CODES, spool

    if not args.path:
        raise UserError("Name the data to inspect: a folder, a table, shards or a Hub data set.")
    options = source_options(options)
    spools = [spool(part, options) for source in args.path for part in find_parts(source, options)]
    examples, bad = check_selections([(each, set(SPLIT_CODES)) for each in spools])
    total = len(examples) + len(bad)
    if args.jsonl:
        for example, width, height in zip(examples, examples.widths, examples.heights, strict=True):
            print(json.dumps(to_json(example, int(width), int(height))))
    else:
        for each in spools[:_SOURCES_SHOWN]:
            say(f"{each.name}: {each.notes.layout}")
        if len(spools) > _SOURCES_SHOWN:
            say(f"... and {len(spools) - _SOURCES_SHOWN:,} more files")
        splits = {name: part for name, part in examples.by_split().items() if len(part)}
        for name, part in splits.items():
            _describe(SPLIT_WORDS[name] if len(splits) > 1 else "usable", part)
        warnings = [each.notes.warning for each in spools if each.notes.warning]
        if train := splits.pop("train", None):
            warnings += overlaps(train, dict(splits))
        for warning in dict.fromkeys(warnings):
            say(f"warning: {warning}")
    print_problems(bad, total, to_stderr=args.jsonl)
    if not len(examples):
        raise UserError(f"{', '.join(args.path)} holds no {'usable ' if bad else ''}examples.")
    if args.sheet or not args.jsonl:
        say(f"Contact sheet: {save_sheet(_sheet_cells(examples), args.sheet)}", to_stderr=args.jsonl)


def say(text: str, to_stderr: bool = False) -> None:
    """Text from a user's file may hold terminal escapes, or what the terminal's encoding lacks."""
    stream = sys.stderr if to_stderr else sys.stdout
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def spread(values: Iterable[float]) -> str:
    import numpy as np

    numbers = values if isinstance(values, np.ndarray) else np.fromiter(values, float)
    if not len(numbers):
        return "none"
    low, median, high = (f"{round(float(each), 1):,.10g}" for each in np.percentile(numbers, [0, 50, 100]))
    return low if low == high else f"{low} to {high}, median {median}"


def print_problems(bad: Sequence[BadExample], total: int, to_stderr: bool = False) -> None:
    if not bad:
        if not to_stderr:
            say("No problems.")
        return
    say(f"{len(bad):,} of {total:,} examples would be left out:", to_stderr)
    for each in bad if to_stderr else bad[:_PROBLEMS_SHOWN]:
        say(f"  {each}", to_stderr)
    if len(bad) > _PROBLEMS_SHOWN and not to_stderr:
        say(f"  ... and {len(bad) - _PROBLEMS_SHOWN:,} more; --jsonl lists them all on standard error")
    if len(bad) > TrainOptions.max_bad_fraction * total:
        say(f"Training would stop: that is above --max_bad_fraction {TrainOptions.max_bad_fraction}.", to_stderr)


def save_sheet(cells: Sequence[tuple["Image | None", str]], path: str | Path | None) -> Path:
    """Write a contact sheet to `path`, or else to the cache folder, and return where it is."""
    from samestep.utils.sheets import contact_sheet

    try:
        target = Path(path).expanduser() if path else cache_dir("inspect") / "sheet.png"
        if target.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise UserError(f"--sheet {target} must end in .png or .jpg.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(target) as temporary:
            contact_sheet(cells).save(temporary)
    except OSError as error:
        raise UserError(f"The contact sheet cannot be written: {error}. Name another place with --sheet.") from None
    return target


def _describe(name: str, examples: "Examples") -> None:
    import numpy as np

    images, texts = (len(np.unique(ids)) for ids in (examples.image_ids, examples.text_ids))
    say(f"{len(examples):,} {name} examples of {images:,} images, with {texts:,} different texts")
    say(f"  image width: {spread(examples.widths)}; height: {spread(examples.heights)}")
    say(f"  words in a text: {spread(len(text.split()) for text in examples.texts())}")
    if any(examples.prompts()):
        say(f"  words in a prompt: {spread(len(prompt.split()) for prompt in examples.prompts())}")
    if texts <= len(examples) // 2:
        common = Counter(examples.texts()).most_common(5)
        say(f"  commonest texts: {', '.join(f'{text[:40]!r} ({count:,})' for text, count in common)}")


def _sheet_cells(examples: "Examples") -> list[tuple["Image | None", str]]:
    import numpy as np

    from samestep.readers.images import open_image

    firsts = np.sort(np.unique(examples.image_ids, return_index=True)[1])
    cells: list[tuple[Image | None, str]] = []
    for example in examples.select(firsts[np.linspace(0, len(firsts) - 1, min(len(firsts), _SHEET_CELLS), dtype=int)]):
        picture = open_image(example.image, shrink_to=320)
        picture.thumbnail((320, 320))
        cells.append((picture, f"{example.prompt[:70]}\n→ {example.text}" if example.prompt else example.text))
    return cells
