"""`samestep inspect` for every task. It runs training's own split policy, so its verdict is training's.

Nothing here imports torch, so it answers at once.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL.Image import Image
from tyro.conf import Positional

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.options import ImagePairOptions, ImagePromptOptions, PromptSourceOptions, SourceOptions
from samestep.readers.image_text.reader import load_splits
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.io.cache import cache_root
from samestep.readers.splits.policy import Splits, T
from samestep.utils.errors import BadExample, RunError, UserError
from samestep.utils.options import TextOptions, TrainOptions, option
from samestep.utils.outputs import check_outputs, check_replaceable, replacing_output
from samestep.utils.redaction import redacted
from samestep.utils.sheets import contact_sheet
from samestep.utils.text.terminal import harmless

Training = TypeVar("Training", bound=TrainOptions)
Cell = tuple[Image | None, str]
_PROBLEMS_SHOWN, _SHEET_CELLS = 20, 24


@dataclass
class InspectOptions(TextOptions):
    path: Positional[tuple[str, ...]]
    """The data, as --train_data would name it."""
    jsonl: bool = False
    """Print only one JSON object for each usable example. Everything else goes to standard error."""
    sheet: str | None = None
    """Where to write the contact sheet, a .png or .jpg file. Default: in the cache folder."""
    limit: int | None = option(None, least=1)
    """Look at only this many examples for each source, and stream them from the Hub: for very large data."""
    val_data: tuple[str, ...] = ()
    """The validation data, as in training."""
    test_data: tuple[str, ...] = ()
    """The test data, as in training."""
    val_fraction: float | None = None
    """The fraction held out for validation when there is no validation data. Default: as in training."""
    max_bad_fraction: float = TrainOptions.max_bad_fraction
    """Training stops if more than this fraction of the examples is corrupt or unusable."""
    check: bool = False
    """Exit with status 2 where training would stop. Without it, the status is 0 if any example can be listed."""

    def for_training(self, kind: type[Training]) -> Training:
        """The options of a new training run on this data."""
        if not self.path:
            raise UserError("Name the data to inspect, as --train_data would name it.")
        given = {each.name: value for each in fields(kind) if (value := getattr(self, each.name, None)) is not None}
        return kind(train_data=self.path, checkpoint_dir=os.devnull, **given)


def inspect(
    args: InspectOptions,
    splits: Splits[T],
    to_json: Callable[[T], Iterable[dict[str, Any]]],
    describe: Callable[[T], Iterable[str]],
    cells: Callable[[T], Sequence[Cell]],
    images: Iterable[str] = (),
) -> None:
    """The three functions show one split. `images` are the files that the contact sheet must not replace."""
    sheet = _sheet_path(args, images)
    for note in dict.fromkeys(splits.reader.notes) if args.jsonl else splits.notes:
        say(note, args.jsonl)
    if args.jsonl:
        for examples in splits.as_read.values():
            sys.stdout.writelines(json.dumps(line) + "\n" for line in to_json(examples))
    else:
        for name, count in splits.counts().items():
            say(count)
            for line in describe(splits.parts[name]):
                say(f"  {line}")
    for warning in splits.warnings:
        say(f"warning: {warning}", args.jsonl)
    bad, total = splits.all_bad, sum(splits.totals.values())
    _list_problems(f"{splits.filtered_count()}:", splits.filtered, args.jsonl)
    _list_problems(f"{len(bad):,} of {total:,} {splits.reader.noun} would be left out:", bad, args.jsonl)
    if splits.parts and (args.sheet or not args.jsonl):
        say(_save_sheet(cells(next(iter(splits.parts.values()))), sheet, required=bool(args.sheet)), args.jsonl)
    try:
        splits.check(args.max_bad_fraction)
    except UserError as error:
        verdict = f"Training would stop: {printed(str(error))}"
        if args.check or not splits.parts:
            raise UserError(verdict) from None
        say(verdict, args.jsonl)
        return
    if not args.jsonl:
        sample = f" in the first {total:,} {splits.reader.noun}" if args.limit else ""
        unused = list(dict.fromkeys(splits.reader.unused))
        if unused:
            more = f"; and {len(unused) - _PROBLEMS_SHOWN:,} more" if len(unused) > _PROBLEMS_SHOWN else ""
            say(f"Not used: {'; '.join(unused[:_PROBLEMS_SHOWN])}{more}.")
        troubled = bad or splits.filtered or splits.warnings or unused
        say(f"Nothing{sample} would stop training." if troubled else f"No problems{sample}.")


def inspect_examples(
    args: InspectOptions,
    options: SourceOptions,
    to_json: Callable[[Example, int, int], dict[str, Any]],
    problem: Callable[[Example], str | None] = lambda example: None,
    describe: Callable[[Examples], Iterable[str]] | None = None,
    cell: Callable[[Example, Image], Cell] | None = None,
) -> None:
    """For image-text data. `to_json` takes an example, and its image's upright width and height.

    `problem` gives the reason, if there is one, why the task would leave out an example that the readers accept.
    `describe` and `cell` stand in for `describe_texts` and `text_cell`.
    """
    kind = ImagePromptOptions if isinstance(options, PromptSourceOptions) else ImagePairOptions
    splits = load_splits(args.for_training(kind), args.limit)
    for name, examples in splits.parts.items():
        reasons = list(map(problem, examples))
        bad = [BadExample(each.file, why, each.row) for each, why in zip(examples, reasons, strict=True) if why]
        splits.leave_out(name, examples.select([not why for why in reasons]), bad)

    def lines(examples: Examples) -> Iterator[dict[str, Any]]:
        sized = zip(examples, examples.widths.tolist(), examples.heights.tolist(), strict=True)
        return (to_json(*each) for each in sized if not problem(each[0]))

    images = (image.path for examples in splits.as_read.values() for example in examples for image in example.images)
    inspect(args, splits, lines, describe or describe_texts, partial(_sheet_cells, cell or text_cell), images)


def printed(text: str) -> str:
    """Text from a user's file may hold terminal escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    stream.write(harmless(printed(redacted(text)), stream) + "\n")


def spread(values: Iterable[float]) -> str:
    numbers = values if isinstance(values, np.ndarray) else np.fromiter(values, float)
    low, median, high = (f"{round(float(each), 1):,.10g}" for each in np.percentile(numbers, [0, 50, 100]))
    return low if low == high else f"{low} to {high}, median {median}"


def shown(count: int) -> list[int]:
    """Which of `count` examples the contact sheet shows."""
    return list(np.linspace(0, count - 1, min(count, _SHEET_CELLS), dtype=int).tolist())


def _list_problems(title: str, problems: Sequence[BadExample], to_stderr: bool) -> None:
    if problems:
        say(title, to_stderr)
    for each in problems if to_stderr else problems[:_PROBLEMS_SHOWN]:
        say(f"  {each}", to_stderr)
    if len(problems) > _PROBLEMS_SHOWN and not to_stderr:
        say(f"  ... and {len(problems) - _PROBLEMS_SHOWN:,} more; --jsonl lists them all on standard error")


def _sheet_path(args: InspectOptions, images: Iterable[str]) -> Path:
    target = Path(args.sheet).expanduser() if args.sheet else cache_root() / "inspect" / "sheet.png"
    if target.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--sheet {target} must end in .png or .jpg.")
    if args.sheet:
        check_replaceable("--sheet", "inspect", [target], images)
    elif not args.jsonl:
        check_outputs("--sheet", [target], images)
    return target


def _save_sheet(cells: Sequence[Cell], target: Path, required: bool) -> str:
    try:
        if not required:
            target.unlink(missing_ok=True)  # the cache's own
        with replacing_output("--sheet", "inspect", target) as temporary:
            contact_sheet(cells).save(temporary, compress_level=1)
    except (OSError, UserError, RunError) as error:
        if required:
            raise
        return f"The contact sheet cannot be written: {error}"
    return f"Contact sheet: {target}"


def describe_texts(examples: Examples) -> Iterator[str]:
    texts = len(np.unique(examples.text_ids))
    if (has_image := examples.widths > 0).any():
        yield f"image width: {spread(examples.widths[has_image])}; height: {spread(examples.heights[has_image])}"
    yield f"{texts:,} different texts; words in a text: {spread(len(text.split()) for text in examples.texts())}"
    if any(examples.prompts()):
        yield f"words in a prompt: {spread(len(prompt.split()) for prompt in examples.prompts())}"
    if texts <= len(examples) // 2:
        common = Counter(examples.texts()).most_common(5)
        yield f"commonest texts: {', '.join(f'{text[:40]!r} ({count:,})' for text, count in common)}"


def text_cell(example: Example, image: Image) -> Cell:
    return image, f"{example.prompt[:70]}\n→ {example.text}" if example.prompt else example.text


def _sheet_cells(cell: Callable[[Example, Image], Cell], examples: Examples) -> list[Cell]:
    firsts = np.sort(np.unique(examples.image_ids, return_index=True)[1])
    chosen = examples.select(firsts[shown(len(firsts))])
    return [cell(example, example.preview(320)) for example in chosen]
