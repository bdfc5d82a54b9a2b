"""Which meshes a path means, with the text and split of each. No mesh is read here."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from samestep.readers.images.files import IMAGE_SUFFIXES
from samestep.readers.io.leftovers import by_kind, is_paperwork
from samestep.readers.io.paths import resolve_path, walk
from samestep.readers.mesh.files import CLOUD_SUFFIXES, SHAPE_FORMATS, SUFFIXES, Triangles, read_archive, read_mesh
from samestep.readers.splits.group_columns import group_column
from samestep.readers.splits.names import split_in, split_name
from samestep.readers.tables.table import METADATA_NAMES, find_column, is_table, open_table
from samestep.readers.tables.truncation import refusing_truncation
from samestep.utils.errors import BadExample, UserError

_READABLE = (*SUFFIXES, ".npz")
_COMPANIONS = (".mtl", ".bin", ".tga", ".dds", ".ktx2", ".exr", ".hdr", *IMAGE_SUFFIXES)  # materials, buffers, textures
_FILE_COLUMNS = ("file_name", "file", "path", "file_path", "mesh", "mesh_path", "model")
_TEXT_COLUMNS = ("text", "caption", "prompt", "description")


@dataclass(frozen=True)
class MeshFile:
    path: Path
    name: str  # relative to the folder or table that the user named, if it lies there
    text: str = ""
    split: str | None = None
    group: str = ""  # the value of --hold_out_column

    def read(self, max_faces: int | None, allow_pickle: bool) -> Iterator[tuple[str, Triangles | BadExample]]:
        """The name and triangles of each mesh in the file, or why it cannot be used."""
        if self.path.suffix.lower() == ".npz":
            for name, mesh in read_archive(self.path, allow_pickle, max_faces):
                yield self.name + name.removeprefix(str(self.path)), mesh
            return
        try:
            yield self.name, read_mesh(self.path, max_faces)
        except BadExample as bad:
            yield self.name, bad


@dataclass
class Listing:
    hold_out_column: str | None = "ignore"
    files: list[MeshFile] = field(default_factory=list)
    bad: list[tuple[str | None, BadExample]] = field(default_factory=list)  # unusable rows, each with its split
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)


def list_meshes(
    path: Path, encoding: str, text_column: str | None = None, hold_out_column: str | None = "ignore"
) -> Listing:
    """A folder means every mesh under it, and its metadata files describe them. A table means only its own rows."""
    listing = Listing(hold_out_column)
    if path.is_dir():
        _list_folder(path, encoding, text_column, listing)
    elif not path.exists():
        raise UserError(f"{path} does not exist. Name a folder of 3D models, a table that lists them, or one model.")
    elif is_table(path):
        listing.files += _rows(path, None, encoding, text_column, listing)
    else:
        listing.files.append(MeshFile(path, path.name))
    if not listing.files:
        causes = "".join(f" {cause}" for cause in [*(bad for _, bad in listing.bad[:1]), *listing.warnings])
        raise UserError(f"{path} holds no OBJ, PLY, STL, OFF, GLB, glTF or .npz file.{causes}")
    return listing


def list_shapes(paths: Sequence[Path], warnings: list[str]) -> list[Path]:
    """Each file once. A folder means the meshes and point clouds under it, but not .txt and .csv files."""
    wanted = {*SUFFIXES, *CLOUD_SUFFIXES} - {".txt", ".csv"}
    found: dict[str, Path] = {}
    for path in paths:
        under = [path]
        if path.is_dir():
            names = list(walk(path))
            under = [path / name for name in names if Path(name).suffix.lower() in wanted]
            advice = "Name a .txt or .csv file of points by itself, and convert other formats to PLY."
            unread = _unread(path, names, {*under, *paths}, advice)
            if not under:
                raise UserError(" ".join([f"{path} holds no {SHAPE_FORMATS} file.", *unread]))
            warnings += unread
        for file in under:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _unread(folder: Path, names: list[str], read: set[Path], advice: str) -> list[str]:
    """A warning, if any file is neither read nor one that comes with a mesh."""
    left = [name for name in names if folder / name not in read and not name.lower().endswith(_COMPANIONS)]
    left = [name for name in left if not is_paperwork(name) and Path(name).name.lower() not in METADATA_NAMES]
    return [f"These files in {folder} are not read: {by_kind(left)}. {advice}"] if left else []


def _list_folder(folder: Path, encoding: str, text_column: str | None, listing: Listing) -> None:
    names = list(walk(folder))
    paths = [folder / name for name in names]
    tables = [path for path in paths if path.name.lower() in METADATA_NAMES]
    if text_column and not tables:
        raise UserError(f"{folder} has no metadata.csv to take --text_column {text_column} from.")
    described = [file for table in tables for file in _rows(table, folder, encoding, text_column, listing)]
    known = {file.path.resolve() for file in described}
    rest = [path for path in paths if path.suffix.lower() in _READABLE and path.resolve() not in known]
    if tables and rest:
        listing.warnings.append(
            f"{len(rest):,} meshes, such as {rest[0]}, are not in {tables[0].name}; they are used without a text. "
            "To use only the listed ones, name that file in place of its folder."
        )
    advice = "Convert other 3D formats to GLB. Texts and splits are read from a metadata.csv."
    listing.warnings += _unread(folder, names, {path for path in paths if path.suffix.lower() in _READABLE}, advice)
    for file in described + [MeshFile(path, path.relative_to(folder).as_posix()) for path in rest]:
        archive = split_in(file.path.stem) if file.path.suffix.lower() == ".npz" else None  # MeshXL's 03001627_train
        listing.files.append(replace(file, split=file.split or _folder_split(file.name) or archive))


def _folder_split(name: str) -> str | None:
    """At any depth, as in ModelNet's chair/train/*.off."""
    return next(filter(None, map(split_name, name.split("/")[:-1])), None)


def _group_key(path: Path, columns: Sequence[str], listing: Listing) -> str | None:
    if (named := listing.hold_out_column) == "ignore":
        return None
    if named:
        return find_column(columns, (named,), file=path, what="group", flag="hold_out_column", required=False)
    if found := group_column(columns):
        listing.notes.append(
            f"Meshes with one '{found}' stay on one side of the hold-out. --hold_out_column ignore turns that off."
        )
    return found


def _rows(
    path: Path, folder: Path | None, encoding: str, text_column: str | None, listing: Listing
) -> Iterator[MeshFile]:
    """`folder` is the one that the user named, if not the table itself."""
    root = folder or path.parent
    table = open_table(path, expect=(*_FILE_COLUMNS, *_TEXT_COLUMNS, "split"), encoding=encoding)
    table = refusing_truncation(path, table)
    listing.warnings += table.warnings
    file_key = find_column(table.columns, _FILE_COLUMNS, file=path, what="file", flag="", required=False)
    if file_key is None:
        raise UserError(f"{path} needs a column file_name with each mesh's path (found: {', '.join(table.columns)}).")
    text_key = find_column(
        table.columns, _TEXT_COLUMNS, text_column, file=path, what="text", flag="text_column", required=False
    )
    split_key = find_column(table.columns, ("split",), file=path, what="split", flag="", required=False)
    group_key = _group_key(path, table.columns, listing)
    if unused := [name for name in table.columns if name not in (file_key, text_key, split_key, group_key)]:
        listing.notes.append(f"{path}: columns ignored: {', '.join(unused)}.")
        listing.unused_columns += unused
    for row, cells in table.rows:
        if isinstance(cells, BadExample):
            listing.bad.append((None, cells))
            continue
        values = (cells.get(key or "") for key in (file_key, text_key, split_key, group_key))
        name, text, split, group = ("" if value is None else " ".join(str(value).split()) for value in values)
        mesh = resolve_path(path.parent, str(cells.get(file_key) or ""))
        shown = (mesh.relative_to(root) if mesh.is_relative_to(root) else mesh).as_posix()
        if not (name and os.path.isfile(mesh)):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            bad = BadExample(str(path), f"{name} does not exist" if name else "names no file", row)
            listing.bad.append((split_name(split) or (_folder_split(shown) if folder else None), bad))
        elif split and not split_name(split):
            bad = BadExample(str(path), f"has the split '{split}'; use train, validation or test", row)
            listing.bad.append((None, bad))
        else:
            yield MeshFile(mesh, shown, text, split_name(split), group)
