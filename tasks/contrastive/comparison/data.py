"""The part of a user's data that models are scored on: never the training data, where there is any other."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.engine.toolkit import stored_options
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.options import GroupOptions, HoldOutOptions, ImagePairOptions, SourceOptions
from samestep.readers.image_text.reader import ImageTextReader
from samestep.readers.splits.names import SPLIT_WORDS, SPLITS, split_name
from samestep.readers.splits.policy import Listed
from samestep.readers.splits.stored import held_out_by
from samestep.utils.errors import UserError
from samestep.utils.saved import saved_model
from samestep.utils.text.terminal import say

_READING = tuple(dict.fromkeys(each.name for kind in (HoldOutOptions, GroupOptions) for each in fields(kind)))


@dataclass
class ScoredData:
    examples: Examples  # a class's text is its bare name
    split: str  # test, val, train, held_out or all
    description: str
    classes: tuple[str, ...]  # of the training split
    groups_match: bool


def read_scored_data(
    sources: Sequence[str], options: SourceOptions | None = None, split: str | None = None, models: Sequence[str] = ()
) -> ScoredData:
    """That `split`, or else the test split, the validation split, what the runs among `models` held out, or all."""
    runs = {name: run for name in models if (run := _run_folder(name))}
    args = _reading_options(sources, options or SourceOptions(), runs)
    reader = ImageTextReader(args)
    chosen = {source: _choose(reader, source, split) for source in sources}
    examples, bad, _ = reader.read([each for _, listed in chosen.values() for each in listed], "test")
    for note in dict.fromkeys([*reader.notes[:3], *(f"warning: {each}" for each in reader.warnings)]):
        say(note, file=sys.stderr)
    named = ", ".join(sources)
    if not examples:
        raise UserError(f"{named} has no usable example{f'. The first is {bad[0]}' if bad else '. Check the path.'}")
    if bad:
        count = f"{len(bad):,} of {len(examples) + len(bad):,} examples"
        say(f"warning: {count} cannot be used, and are left out. The first is {bad[0]}", file=sys.stderr)
    if args.group_column and not examples.has_groups:
        raise UserError(f"--group_column {args.group_column}: {named} has no such column, or it is empty.")

    classes: set[str] = set()
    for source in sources if examples.kinds == {"label"} else ():
        classes |= reader.class_names(reader.list_source(source, ["train"]))
    splits = [name for name, _ in chosen.values()]
    used = splits[0] if len(set(splits)) == 1 else "all"
    description = " and ".join(
        f"all of {source}" if name == "all" else f"the {SPLIT_WORDS[name]} split of {source}"
        for source, name in zip(chosen, splits, strict=True)
    )
    held = _held_out(examples, runs) if set(splits) == {"all"} and split is None else {}
    if held:
        examples, used = examples.select(np.logical_and.reduce(list(held.values()))), "held_out"
        description = f"the part of {named} that {' and '.join(held)} held out"
    as_a_whole = [source for source, name in zip(chosen, splits, strict=True) if name in ("all", "train")]
    for name, run in runs.items():
        if name not in held and _has_read(run, _with_parents(as_a_whole, ["train"]), ["train_data"]):
            say(f"warning: {name} was trained on this data, so its scores are too optimistic.", file=sys.stderr)
    description += f": {len(examples):,} examples{reader.details(examples)}"
    return ScoredData(examples, used, description, tuple(sorted(classes)), bool(args.group_column))


def _choose(reader: ImageTextReader, source: str, split: str | None) -> tuple[str, Listed]:
    listed = reader.list_source(source, list(SPLITS) if split == "all" else [split or "test"])
    by_split = {name: [each for each in listed if (each[0] or "train") == name] for name in SPLITS}
    if split and split != "all" and not by_split[split]:
        raise UserError(f"{source} has no {SPLIT_WORDS[split]} split. Leave out --split, or give --split all.")
    name = split or next((name for name in ("test", "val") if by_split[name]), "all")
    return name, by_split.get(name, listed)


def _run_folder(model: str) -> Path | None:
    """Of a run, or of its best/ or model/."""
    folder = saved_model(model)
    return folder.absolute().parent if folder and folder.absolute().name in ("best", "model") else None


def _with_parents(sources: Sequence[str], splits: Sequence[str]) -> list[str]:
    """A run that was given the folder `photos` has also read `photos/train`."""
    return [*sources, *(str(Path(each).parent) for each in sources if split_name(Path(each).name) in splits)]


def _has_read(run: Path, sources: Sequence[str], flags: Sequence[str]) -> bool:
    named = [str(each) for flag in flags for each in stored_options(run).get(flag) or ()]
    own, given = ({Path(each).expanduser().resolve() for each in paths} for paths in (named, sources))
    return bool(own & given)


def _reading_options(sources: Sequence[str], options: SourceOptions, runs: dict[str, Path]) -> ImagePairOptions:
    """Data that a run has read is read in the same way, except for what the user says."""
    given = {name: value for name, value in options.given.items() if name in _READING}
    kept: dict[str, Any] = {}
    for name, run in runs.items():
        if _has_read(run, _with_parents(sources, SPLITS), ["train_data", "val_data", "test_data"]):
            stored = {flag: value for flag, value in stored_options(run).items() if flag in _READING}
            kept = {flag: value for flag, value in stored.items() if value != getattr(ImagePairOptions, flag)}
            kept = {flag: value for flag, value in kept.items() if flag not in (*given, "class_template")}
            if kept:
                flags = (f"--{flag}" if on is True else f"--{flag} {shlex.quote(str(on))}" for flag, on in kept.items())
                say(f"The data is read as {name} read it: {' '.join(flags)}", file=sys.stderr)
            break
    settings: dict[str, Any] = kept | given | {"class_template": "{}"}
    return ImagePairOptions(test_data=tuple(sources), test_only=True, checkpoint_dir="-", **settings)


def _held_out(examples: Examples, runs: dict[str, Path]) -> dict[str, NDArray[np.bool_]]:
    """What each run on this data held out of it."""
    masks = {name: mask for name, run in runs.items() if (mask := held_out_by(run, examples.image_ids)) is not None}
    if masks and not np.logical_and.reduce(list(masks.values())).any():
        names = " and ".join(masks)
        raise UserError(f"{names} held out different examples of this data. Name other data, or give --split all.")
    return masks
