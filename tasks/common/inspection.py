"""What the `samestep inspect` commands share. Nothing here imports torch, so they answer at once."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from samestep.readers.cache import cache_root
from samestep.readers.image_text.options import SourceOptions
from samestep.utils.errors import BadExample, UserError
from samestep.utils.files import replacing_file
from samestep.utils.options import TrainOptions

if TYPE_CHECKING:
    from PIL.Image import Image

    from samestep.readers.image_text.examples import Examples
    from samestep.readers.image_text.row_cache import Spool
    from samestep.readers.image_text.rows import Example

_PROBLEMS_SHOWN, _SHEET_CELLS = 20, 24


@dataclass
class InspectOptions:
    path: Positional[tuple[str, ...]]
    """The data, as --train_data would name it."""
    jsonl: bool = False
    """Print only one JSON object for each usable example. Problems go to standard error."""
    sheet: str | None = None
    """Where to write the contact sheet, a .png or .jpg file. Default: in the cache folder."""
    limit: int | None = None
    """Look at only the first this many examples of each source, and stream them from the Hub: for very large data."""


def inspect_examples(
    args: InspectOptions,
    options: SourceOptions,
    to_json: Callable[["Example", int, int], dict[str, Any]],
    problem: Callable[["Example"], str | None] | None = None,
) -> None:
    """For image-text data. `to_json` takes an example, and its image's upright width and height.

    `problem` gives the reason, if there is one, why the task would leave out an example that the readers accept.
    """
    from samestep.readers.image_text.row_cache import SPLIT_CODES, warnings_of
    from samestep.readers.splits import check_selections, source_options

    if not args.path:
        raise UserError("Name the data to inspect: a folder, a table, shards or a Hub data set.")
    if args.limit is not None and args.limit < 1:
        raise UserError(f"--limit must be at least 1, not {args.limit}.")
    spools = [each for source in args.path for each in _spools(source, source_options(options), args.limit)]
    examples, bad = check_selections([(each, set(SPLIT_CODES)) for each in spools])
    if problem is not None:
        reasons = list(map(problem, examples))
        bad += [BadExample(each.file, why, each.row) for each, why in zip(examples, reasons, strict=True) if why]
        examples = examples.select([not why for why in reasons])
    if args.jsonl:
        for example, width, height in zip(examples, examples.widths, examples.heights, strict=True):
            print(json.dumps(to_json(example, int(width), int(height))))
    else:
        _summarise(spools, examples)
    for warning in warnings_of(spools):
        say(f"warning: {warning}", to_stderr=args.jsonl)
    if not len(examples) and not bad:
        raise UserError(f"{', '.join(args.path)} holds no examples. Check the path.")
    print_problems(bad, len(examples) + len(bad), to_stderr=args.jsonl)
    if not len(examples):
        raise UserError(f"None of the examples can be used. The first is {bad[0]}")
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
        target = Path(path).expanduser() if path else cache_root() / "inspect" / "sheet.png"
        if target.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise UserError(f"--sheet {target} must end in .png or .jpg.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(target) as temporary:
            contact_sheet(cells).save(temporary)
    except OSError as error:
        raise UserError(f"The contact sheet cannot be written: {error}. Name another place with --sheet.") from None
    return target


def _spools(source: str, options: SourceOptions, limit: int | None) -> Iterator["Spool"]:
    from samestep.readers.image_text.row_cache import map_rows, spool
    from samestep.readers.image_text.sources import find_parts

    for part in find_parts(source, options, streaming=limit is not None):
        if limit is None:
            yield spool(part, options)
        elif limit > 0:
            yield (some := spool(part.first(limit), options))
            limit -= len(map_rows([some.path]))


def _summarise(spools: Sequence["Spool"], examples: "Examples") -> None:
    from samestep.readers.image_text.overlaps import overlaps
    from samestep.readers.image_text.row_cache import layouts
    from samestep.readers.split_names import SPLIT_WORDS
    from samestep.readers.splits import hold_out

    for line in layouts(spools):
        say(line)
    splits = {name: part for name, part in examples.by_split().items() if len(part)}
    for name, part in splits.items():
        _describe(SPLIT_WORDS[name] if len(splits) > 1 else "usable", part)
    if train := splits.pop("train", None):
        fraction = TrainOptions.val_fraction
        if "val" not in splits and (held := int(hold_out(train.image_ids, fraction).sum())):
            say(f"Without --val_data, training holds out {held:,} examples for validation (--val_fraction {fraction}).")
        for warning in overlaps(train, splits):
            say(f"warning: {warning}")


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

    firsts = np.sort(np.unique(examples.image_ids, return_index=True)[1])
    cells: list[tuple[Image | None, str]] = []
    for example in examples.select(firsts[np.linspace(0, len(firsts) - 1, min(len(firsts), _SHEET_CELLS), dtype=int)]):
        picture = example.open(shrink_to=320)
        picture.thumbnail((320, 320))
        cells.append((picture, f"{example.prompt[:70]}\n→ {example.text}" if example.prompt else example.text))
    return cells
