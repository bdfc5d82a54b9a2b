"""From --train_data, --val_data and --test_data to three sets of meshes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from samestep.readers.mesh.files import TooManyFaces
from samestep.readers.mesh.sources import MeshFile, list_meshes
from samestep.readers.split_names import SPLIT_WORDS
from samestep.tasks.mesh.options import MeshOptions
from samestep.tasks.mesh.primitives import demo_folder
from samestep.tasks.mesh.store import Meshes, prepare
from samestep.utils import Logger, UserError
from samestep.utils.errors import BadExample


def load_splits(args: MeshOptions, logger: Logger) -> tuple[Meshes, Meshes, Meshes]:
    """The training, validation and test meshes. The last two may be empty, and so may the first under --test_only."""
    named = {
        "train": (str(demo_folder()),) if args.is_demo else args.train_data,
        "val": args.val_data,
        "test": args.test_data,
    }
    files, bad_rows = _list_files(named, args.text_column, logger)
    meshes, problems = prepare(files, args.max_faces, args.allow_pickle)

    # --max_faces is a choice, so what it leaves out is listed but is no sign of bad data.
    large = [each for each in problems if isinstance(each, TooManyFaces)]
    bad = bad_rows + [each for each in problems if not isinstance(each, TooManyFaces)]
    logger.note_skipped(large)
    logger.log_skipped(bad, len(meshes) + len(large) + len(bad), args.max_bad_fraction)
    if large:
        logger.log_messages(f"Meshes over --max_faces {args.max_faces}, listed in skipped.csv: {len(large):,}")

    split, ids = meshes.column("split"), meshes.column("id")
    if not any(file.split == "val" for file in files):
        # By content, so that copies of a mesh stay on one side, and no file's name or place matters.
        distinct = np.unique(ids[split == "train"])
        count = min(max(1, round(args.val_fraction * len(distinct))), len(distinct) - 1) if args.val_fraction else 0
        split = np.where((split == "train") & np.isin(ids, distinct[:count]), "val", split)
    for name, word in SPLIT_WORDS.items():
        needed = bool(named[name]) and not (name == "train" and args.test_only)
        if needed and not (split == name).any():
            logger.write_skipped()
            cause = f"For one, {(large + bad)[0]}." if large or bad else "All are marked as another split."
            raise UserError(f"{', '.join(named[name])} has no {word} mesh that can be used. {cause}")
        if name != "train" and (copies := np.isin(ids[split == name], ids[split == "train"]).sum()):
            logger.warn(f"{copies:,} {word} meshes equal a training mesh, so their scores will look too good.")
    logger.log_messages(
        "Meshes: " + ", ".join(f"{(split == name).sum():,} {word}" for name, word in SPLIT_WORDS.items())
    )

    train, val, test = (meshes.select(split == name) for name in SPLIT_WORDS)
    if args.text_model and not args.test_only and not any(train.column("text")):
        raise UserError("--text_model needs texts. Add a metadata.csv with the columns file_name and text.")
    return train, val, test


def _list_files(
    named: dict[str, tuple[str, ...]], text_column: str | None, logger: Logger
) -> tuple[list[MeshFile], list[BadExample]]:
    files, bad = [], []
    for role, paths in named.items():
        for path in (Path(path).expanduser() for path in paths):
            listing = list_meshes(path, text_column)
            bad += listing.bad
            for warning in listing.warnings:
                logger.warn(warning)
            if role == "train":  # its own validation and test parts serve unless others are named
                chosen = [replace(file, split=file.split or role) for file in listing.files]
                chosen = [file for file in chosen if file.split == role or not named[file.split or role]]
            else:  # a source with splits gives the part that is asked for, or else its other held-out part
                chosen = [file for file in listing.files if file.split == role]
                chosen = chosen or [file for file in listing.files if file.split in ("val", "test")] or listing.files
                chosen = [replace(file, split=role) for file in chosen]
            several = sum(map(len, named.values())) > 1
            files += [replace(file, name=str(file.path)) for file in chosen] if several else chosen
    return files, bad
