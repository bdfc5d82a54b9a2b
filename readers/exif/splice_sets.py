"""Photos to search for splices, with their true masks where a table or a public set's layout gives them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from samestep.readers.exif.options import SpliceSetOptions
from samestep.readers.images.files import as_shown, find_images, open_raw, orientation
from samestep.readers.io.paths import list_folder, resolve_path
from samestep.readers.tables.table import METADATA_NAMES, find_column, is_table, open_table, plain_name
from samestep.utils.errors import BadExample, UserError

Marking = Literal["bright", "black", "green"]
_PHOTO_COLUMNS = ("file_name", "filepath", "image", "path", "photo", "file", "image_path")
_MASK_COLUMNS = ("mask", "mask_file_name", "mask_path", "mask_file", "ground_truth", "gt")
_ORIGINAL_COLUMNS = ("authentic", "original", "pristine")
_NO_FILE = {"", "-", "na", "n/a", "nan", "none", "null", "true", "false", "yes", "no", "0", "1"}
_ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Case:
    photo: Path
    spliced: bool | None = None  # None: not known
    mask: Path | None = None
    marking: Marking = "bright"  # how the mask shows the spliced region


def find_cases(paths: Sequence[str], args: SpliceSetOptions, ignore: Path | None = None) -> list[Case]:
    """Each photo once. In a folder, everything under `ignore` (an earlier run's output) is skipped."""
    cases: dict[Path, Case] = {}
    for path in (Path(each).expanduser() for each in paths):
        if is_table(path) and not path.is_dir():
            found = _from_table(path, args, required=True)
        else:
            tables = [name for name in list_folder(path)[0] if name.lower() in METADATA_NAMES] if path.is_dir() else []
            found = _from_table(path / tables[0], args, bool(args.mask_column)) if tables else []
            found = found or _from_layout(path, ignore)
        if not found:
            raise UserError(f"{path} names no photos. Check the path.")
        for case in found:
            cases.setdefault(case.photo.absolute(), case)
    return list(cases.values())


def _from_table(path: Path, args: SpliceSetOptions, required: bool) -> list[Case]:
    """A row without a mask is an authentic photo, and so is any that a column of originals names."""
    table = open_table(path, expect=(*_PHOTO_COLUMNS, *_MASK_COLUMNS), encoding=args.encoding)
    names = table.columns
    masks = find_column(
        names, _MASK_COLUMNS, args.mask_column, file=path, what="mask", flag="mask_column", required=False
    )
    if masks is None and not required:
        return []
    photos = find_column(names, _PHOTO_COLUMNS, args.image_column, file=path, what="image", flag="image_column")
    originals = next((name for name in names if plain_name(name) in _ORIGINAL_COLUMNS), None)
    listed, authentic = [], []
    for number, cells in table.rows:
        if isinstance(cells, BadExample):
            raise cells
        photo, mask, original = (_file(path.parent, cells.get(name or "")) for name in (photos, masks, originals))
        if photo is None:
            raise BadExample(str(path), f"names no photo under {photos}; fill the cell or remove the row", number)
        listed.append(Case(photo, mask is not None if masks else None, mask))
        authentic += [Case(original, False)] if original else []
    return listed + authentic


def _file(folder: Path, cell: object) -> Path | None:
    return resolve_path(folder, cell) if isinstance(cell, str) and cell.strip().lower() not in _NO_FILE else None


def _from_layout(path: Path, ignore: Path | None) -> list[Case]:
    images = find_images([path])
    if not path.is_dir():
        return [Case(path)]
    if ignore is not None and ignore.resolve().is_relative_to(path.resolve()):
        images = [image for image in images if not image.parent.resolve().is_relative_to(ignore.resolve())]
    files = _Files(images)
    for layout in (_columbia, _dso_1, _realistic_tampering, _in_the_wild, _hays):
        cases = list(layout(files))
        if any(case.mask for case in cases):
            return sorted(cases, key=lambda case: not case.spliced)
    return [Case(image) for image in images]


class _Files:
    """Images by folder and stem, in any letter case and with any suffix, as copies of the public sets differ."""

    def __init__(self, images: list[Path]) -> None:
        self.images = images
        self._by_stem = {str(image.with_suffix("")).lower(): image for image in images}

    def inside(self, folder_name: str) -> list[Path]:
        return [image for image in self.images if image.parent.name.lower() == folder_name.lower()]

    def find(self, folder: Path, stem: str) -> Path | None:
        return self._by_stem.get(str(folder / stem).lower())


def _columbia(files: _Files) -> Iterator[Case]:
    for photo in files.inside("4cam_splc"):
        yield Case(photo, True, files.find(photo.parent / "edgemask", f"{photo.stem}_edgemask"), "green")
    yield from (Case(photo, False) for photo in files.inside("4cam_auth"))


def _dso_1(files: _Files) -> Iterator[Case]:
    for photo in files.inside("DSO-1"):
        mask = files.find(photo.parent.parent / "DSO-1-Fake-Images-Masks", photo.stem)
        yield Case(photo, False) if photo.name.lower().startswith("normal") else Case(photo, True, mask, "black")


def _realistic_tampering(files: _Files) -> Iterator[Case]:
    for photo in files.inside("tampered-realistic"):
        yield Case(photo, True, files.find(photo.parent.parent / "ground-truth", photo.stem))
    yield from (Case(photo, False) for photo in files.inside("pristine"))


def _in_the_wild(files: _Files) -> Iterator[Case]:
    for photo in files.inside("images"):
        yield Case(photo, True, files.find(photo.parent.parent / "masks", photo.stem))


def _hays(files: _Files) -> Iterator[Case]:
    for photo in files.images:
        if not photo.stem.lower().endswith("_mask"):
            mask = files.find(photo.parent, f"{photo.stem}_mask")
            yield Case(photo, True, mask) if mask else Case(photo)


def read_mask(case: Case, height: int, width: int) -> NDArray[np.bool_]:
    """True where the upright photo, of this size, is spliced."""
    assert case.mask is not None
    with open_raw(case.mask) as raw:
        mask = Image.fromarray(_marked(raw, case.marking))
    if (mask.width - mask.height) * (width - height) < 0:
        # Drawn by a tool that ignores EXIF, on a photo that is stored on its side.
        with open_raw(case.photo) as raw:
            mask.getexif()[0x0112] = orientation(raw)
        mask = as_shown(mask).convert("1")
    if abs(mask.width * height / (mask.height * width) - 1) > _ASPECT_TOLERANCE:
        raise BadExample(str(case.mask), f"is {mask.width}x{mask.height}, and its photo is {width}x{height}")
    return np.asarray(mask.resize((width, height), Image.Resampling.NEAREST).convert("L")) > 0


def _marked(raw: Image.Image, marking: Marking) -> NDArray[np.bool_]:
    lossy = raw.format in ("JPEG", "MPO")
    values = np.asarray(
        raw if raw.mode in ("1", "L", "I", "I;16", "F") and marking == "bright" else raw.convert("RGBA")
    )
    if marking == "green":
        return np.asarray(values[..., 1] > values[..., 0])
    if values.ndim == 3:
        colour, alpha = np.maximum(np.maximum(values[..., 0], values[..., 1]), values[..., 2]), values[..., 3]
        # A region painted on a transparent layer is marked whatever its colour.
        values = alpha if alpha.min() == 0 and not colour[alpha > 0].any() else np.where(alpha > 0, colour, 0)
    # JPEG leaves faint ripples around an edge, which are not marks.
    return np.asarray(values < 128 if marking == "black" else values > (int(values.max()) // 2 if lossy else 0))
