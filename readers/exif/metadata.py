"""One photo's EXIF, from its own bytes or from JSON beside it, as readable values that identify nobody."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from samestep.readers.exif import values as exif_values
from samestep.readers.exif.tags import IDENTITY, TAGS, find_tag, plain
from samestep.readers.images.files import ImageRef, open_raw
from samestep.readers.tables.json_files import parse_json
from samestep.utils.errors import BadExample
from samestep.utils.text.decoding import decode

MAX_SIDECAR_BYTES = 16 << 20
_JPEG_HEADER_BYTES = 1 << 18
_GROUPS = {"exif", "tags", "metadata", "0th", "ifd0", "exififd", "exifsubifd", "exififd0", "image", "photo"}
_GROUPS |= {"xmpexif", "xmptiff"}
# ExifTool has turned these from EXIF's logarithms into plain numbers, and prints no unit.
_EXIFTOOL_UNITS = {"Shutter Speed Value": "{} sec", "Aperture Value": "f/{}", "Max Aperture Value": "f/{}"}
_FREE_TEXT = [tag.name for tag in TAGS if tag.writer is exif_values.text and tag.name != "Make"]
_SHORTEST_IDENTITY = 4


def read_tags(photo: ImageRef, encoding: str) -> dict[str, str]:
    """Each allowed tag's name and readable value, in the fixed order. JSON beside the photo wins over its own EXIF."""
    raw = _embedded(photo)
    names_camera = any(name in ("Make", "Model") for name, _ in raw)
    raw += _beside(Path(photo.path), names_camera, encoding)
    values = {}
    for name, value in raw:
        if _is_standard(name) and (tag := find_tag(name)) and (words := tag.writer(value)):
            values[tag.name] = words
    identities = {exif_values.text(value) or "" for name, value in raw if IDENTITY.search(plain(name))}
    _strike(values, identities)
    return {tag.name: values[tag.name] for tag in TAGS if values.get(tag.name)}


def to_text(values: Mapping[str, str], tags: Iterable[str]) -> str:
    return ", ".join(f"{name}: {values[name]}" for name in tags if name in values)


def _is_standard(name: str) -> bool:
    """`MakerNotes:ExposureTime` and `Exif.Thumbnail.XResolution` share only their names with the photo's tags."""
    groups = re.split(r"[:.]", name)[:-1]
    return not groups or plain(groups[-1]) in _GROUPS


def _strike(values: dict[str, str], identities: set[str]) -> None:
    # Some cameras sign their photos with their own name.
    camera = {values.get(name, "").lower() for name in ("Make", "Model")}
    for identity in sorted(identities, key=lambda each: (-len(each), each)):
        if len(identity) >= _SHORTEST_IDENTITY and identity.strip("0") and identity.lower() not in camera:
            for name in values.keys() & _FREE_TEXT:
                values[name] = " ".join(re.sub(re.escape(identity), "", values[name], flags=re.IGNORECASE).split())


def _embedded(photo: ImageRef) -> list[tuple[str, Any]]:
    if photo.path.lower().endswith((".jpg", ".jpeg")):
        # A JPEG's EXIF comes before its pixels, so there is seldom need to read them.
        with suppress(BadExample), open_raw(replace(photo, size=_JPEG_HEADER_BYTES, checked_id=0)) as raw:
            if raw.format in ("JPEG", "MPO"):
                return list(_entries(raw))
    with open_raw(photo) as raw:
        return list(_entries(raw))


def _entries(raw: Image.Image) -> Iterator[tuple[str, Any]]:
    """Pillow parses each tag when it is asked for, and may raise anything. One bad tag must not cost the others."""
    folders: list[Mapping[int, Any]] = []
    with suppress(Exception):
        folders.append(exif := raw.getexif())
        folders.append(exif.get_ifd(ExifTags.IFD.Exif))
    for folder in folders:
        for code in sorted(folder.keys() & ExifTags.TAGS.keys()):
            with suppress(Exception):
                yield ExifTags.TAGS[code], folder[code]


def _beside(photo: Path, names_camera: bool, encoding: str) -> list[tuple[str, Any]]:
    names = (f"{photo.name}.json", f"{photo.stem}.json", f"{photo.stem}.JSON")
    path = next(filter(Path.is_file, map(photo.with_name, names)), None)
    if path is None:
        return []
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise BadExample(str(path), f"is over the limit of {MAX_SIDECAR_BYTES:,} bytes for one photo's JSON")
    try:
        content = decode(path.read_bytes(), str(path), encoding)
    except OSError as error:
        raise BadExample(str(path), f"cannot be read: {error.strerror}") from None
    if not content.strip():
        raise BadExample(str(path), "is empty; fill it or delete it")
    document = parse_json(content, str(path))
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    if not isinstance(document, dict):
        raise BadExample(str(path), 'must hold one object, such as {"exif": {"Make": "Canon"}}')
    # The other keys of a data set's record, such as "model" or "orientation", are not about the camera.
    entries = _flatten({key: value for key, value in document.items() if plain(key) == "exif"} or document, str(path))
    if "SourceFile" in document:
        # ExifTool rewords the photo's own EXIF and mixes in maker notes, so it only stands in for EXIF that is gone.
        return [] if names_camera else [(name, _with_unit(name, value)) for name, value in entries]
    return list(entries)


def _flatten(group: dict[str, Any], file: str) -> Iterator[tuple[str, Any]]:
    for key, value in group.items():
        if plain(key) == "exif" and isinstance(value, str):
            # img2dataset stores JSON in a string; others store the text itself.
            pairs = re.findall(r"(?:^|, )([\w /-]{1,40}): (.*?)(?=, [\w /-]{1,40}: |$)", value)
            value = parse_json(value, file) if value.lstrip().startswith("{") else dict(pairs)
        if isinstance(value, dict):
            yield from _flatten(value, file) if plain(key) in _GROUPS else ()
        elif re.fullmatch(r"[1-9][0-9]{0,4}|0x[0-9a-fA-F]{1,4}", key):
            yield ExifTags.TAGS.get(int(key, 0), key), value
        else:
            yield key, value


def _with_unit(name: str, value: Any) -> Any:
    unit = _EXIFTOOL_UNITS.get(tag.name) if (tag := find_tag(name)) else None
    is_bare_number = exif_values.number(value) is not None and not exif_values.is_worded(value)
    return unit.format(value) if unit and is_bare_number else value
