"""Meshes, as the split policy reads them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.readers.images.checks import content_id
from samestep.readers.io.leftovers import columns_phrase
from samestep.readers.mesh.files import TooManyFaces
from samestep.readers.mesh.sources import MeshFile, list_meshes
from samestep.readers.splits.hold_out import hold_out_groups, linked_ids
from samestep.readers.splits.policy import Listed, Reader, Records, Splits, load
from samestep.readers.splits.stored import Mask
from samestep.readers.tables.table import is_table
from samestep.tasks.mesh.options import MeshOptions
from samestep.tasks.mesh.primitives import demo_folder
from samestep.tasks.mesh.store import Meshes, prepare
from samestep.utils.errors import BadExample, UserError
from samestep.utils.logger import Logger


def load_sets(args: MeshOptions, logger: Logger) -> dict[str, Meshes]:
    """`train`, `val`, `test` and any named sets. The second and third may be empty, and `train` under --test_only."""
    splits = load(MeshReader(args), demo_folder() if args.is_demo else "")
    splits.report(logger, args)
    empty, _ = prepare([], args)
    return dict.fromkeys(("train", "val", "test"), empty) | splits.parts


class MeshReader(Reader[Meshes]):
    args: MeshOptions
    noun, why_filtered, pools_sources = "meshes", "are over --max_faces", True

    def __init__(self, args: MeshOptions, limit: int | None = None) -> None:
        super().__init__(args, limit)
        self._group_of: dict[str, str] = {}  # by a mesh's name

    def list_source(self, source: str, splits: list[str]) -> Listed:
        args, path = self.args, Path(source).expanduser()
        listing = list_meshes(path, args.encoding, args.text_column, args.hold_out_column)
        is_one_mesh = path.is_file() and not is_table(path)
        if args.text_column and is_one_mesh and not args.resumes:
            raise UserError(f"--text_column applies only to tables, not to {path}. Remove it.")
        self.warnings += listing.warnings
        self.notes += listing.notes
        self.unused += columns_phrase(list(dict.fromkeys(listing.unused_columns)))
        several = len([*args.train_data, *args.val_data, *args.test_data]) > 1
        files = [replace(file, name=str(file.path)) if several else file for file in listing.files]
        self._group_of |= {file.name: file.group for file in files if file.group}
        return [*((file.split, file) for file in files), *listing.bad]

    def _group_ids(self, meshes: Meshes) -> NDArray[np.int64]:
        """A mesh without a group has its own id."""
        groups = zip(map(self._group_of.get, meshes.column("name")), self.content_ids(meshes).tolist(), strict=True)
        return np.array([content_id(group.encode()) if group else own >> 1 for group, own in groups], np.int64)

    def choose_validation(self, train: Meshes) -> Mask:
        if len(set(self._group_of.values())) < 2:
            return super().choose_validation(train)
        own = (self.content_ids(train) >> 1).astype(np.int64)
        groups = linked_ids(self._group_ids(train), np.arange(len(train)), own)
        return hold_out_groups(groups, self.args.val_fraction)

    def content_ids(self, examples: Meshes) -> NDArray[Any]:
        return examples.column("id")

    def read(self, listed: Listed, split: str) -> Records:
        files = [each for _, each in listed if isinstance(each, MeshFile)]
        meshes, problems = prepare(files, self.args)
        self.notes += _losses(meshes, self.args.max_faces)
        problems = [each for _, each in listed if isinstance(each, BadExample)] + problems
        large = [each for each in problems if isinstance(each, TooManyFaces)]
        return Records(meshes, [each for each in problems if not isinstance(each, TooManyFaces)], large)

    def identities(self, examples: Meshes) -> dict[str, NDArray[Any]]:
        groups = {"groups": self._group_ids(examples)} if self._group_of else {}
        return {"meshes": self.content_ids(examples)} | groups

    def name(self, examples: Meshes, index: int) -> str:
        return str(examples.column("name")[index])

    def review(self, splits: Splits[Meshes]) -> None:
        if splits.train and (named := self.args.hold_out_column) not in (None, "ignore") and not self._group_of:
            raise UserError(f"--hold_out_column {named}: the data has no table with such a column, or it is empty.")
        if self.args.text_model and not self.args.test_only and splits.train and not any(splits.train.column("text")):
            raise UserError("--text_model needs texts. Add a metadata.csv with the columns file_name and text.")


def _losses(meshes: Meshes, max_faces: int) -> Iterator[str]:
    """What the files hold and training does not see."""
    names, unread = meshes.column("name"), meshes.column("unread")
    if len(simplified := names[meshes.column("simplified").astype(bool)]):
        yield f"{len(simplified):,} meshes, such as {simplified[0]}, are simplified to at most {max_faces:,} faces."
    if len(richer := names[unread != ""]):
        properties = ", ".join(dict.fromkeys(each for listed in unread if listed for each in listed.split(", ")))
        yield f"{len(richer):,} PLY files, such as {richer[0]}, have properties that are ignored: {properties}."
