"""Image files, decoded as a viewer shows them."""

import io
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import xxhash
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from samestep.readers.images.depth import EACH_ITS_OWN, Levels, brightened_colour, grey_to_8_bits
from samestep.readers.io.paths import walk
from samestep.readers.io.urls import is_url, read_range
from samestep.readers.io.versions import may_pass, read_version
from samestep.utils.errors import BadExample, UserError
from samestep.utils.outages import Unavailable, patiently

MAX_PIXELS = 210_000_000
MAX_IMAGE_BYTES = 1 << 30
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".tif", ".tiff", ".bmp"),
    *(".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".jp2"),
)
# Not all that Pillow knows: it would hand a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Where an image's bytes are: a whole file, `size` bytes of one from `offset`, or (in a stream) `data`.

    `path` is absolute, or the URL of a shard that the user named. It is never a URL out of a data file.
    """

    name: str
    path: str
    offset: int = 0
    size: int = -1
    data: bytes | None = field(default=None, repr=False)
    # With either of these the image is known to be there, and a failure to read it is an outage and no bad example.
    checked_id: int = field(default=0, repr=False, compare=False)  # its `content_id` at the opening check
    version: int = field(default=0, repr=False, compare=False)  # of its file, in a stream that had no such check

    @classmethod
    def of(cls, path: str | os.PathLike[str], name: str | None = None) -> "ImageRef":
        return cls(name or os.fspath(path), os.fspath(Path(path).absolute()))

    def stat(self) -> os.stat_result:
        try:
            status = os.stat(self.path)  # noqa: PTH116 - a Path for each of millions of images triples the time
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise BadExample(self.name, f"is missing (looked for {self.path})") from None
        except OSError as error:
            raise self._unreadable(error) from None
        # Reading a pipe or a device would never end.
        if not stat.S_ISREG(status.st_mode):
            raise BadExample(self.name, "is not a regular file")
        return status

    def byte_count(self) -> int:
        if self.data is not None:
            return len(self.data)
        return self.size if self.size >= 0 else read_version(self.path, self.version, self.stat).st_size

    def read_bytes(self) -> bytes:
        if self.data is not None:
            return self.data
        if self.version:
            return read_version(self.path, self.version, self._read)
        return patiently(self._read_as_checked if self.checked_id else self._read, self.path)

    def _read_as_checked(self) -> bytes:
        try:
            data = self._read()
        except BadExample as bad:
            raise Unavailable(self.path, f"it passed the opening check, and now {bad.reason}") from None
        if content_id(data) != self.checked_id:
            raise Unavailable(self.path, "it has changed since the opening check")
        return data

    def _read(self) -> bytes:
        size = self.size if self.size >= 0 else self.stat().st_size
        if size > MAX_IMAGE_BYTES:
            raise BadExample(self.name, f"is over the limit of {MAX_IMAGE_BYTES:,} bytes")
        if is_url(self.path):
            return read_range(self.path, self.offset, size)
        try:
            with open(self.path, "rb") as file:  # noqa: PTH123
                file.seek(self.offset)
                return file.read(size)
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> Exception:
        # A place within a file is known only because that file has been read.
        if may_pass(error) or self.offset:
            return error
        return BadExample(self.name, f"cannot be read: {error.strerror}")


def content_id(data: bytes) -> int:
    """A hash that fits int64."""
    return xxhash.xxh3_64_intdigest(data) >> 1


def starts_as_image(data: bytes) -> bool:
    return (
        data.startswith((b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"II*", b"MM\0", b"BM")) or data[4:8] == b"ftyp"
    )


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The named files, and the images anywhere under the named folders in sorted order, each once."""
    found: dict[Path, None] = {}
    for path in (Path(each).expanduser() for each in paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        images = [path / name for name in walk(path) if is_image_name(name)] if path.is_dir() else [path]
        if not images:
            raise UserError(f"{path} holds no images (JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC). Check the path.")
        found.update(dict.fromkeys(images))
    return list(found)


def open_image(image: ImageRef | Path, shrink_to: int | None = None, white: Levels = EACH_ITS_OWN) -> Image.Image:
    """Upright 8-bit RGB. A JPEG may come back reduced, with its shorter side no less than `shrink_to`.

    `white` is a model's scale for images of more than 8 bits.
    """
    with open_raw(image) as raw:
        if shrink_to:
            raw.draft(None, (shrink_to, shrink_to))
        if raw.format == "JPEG" and raw.mode == "RGB" and orientation(raw) == 1:
            # Nearly every training image. `as_shown` would only copy it, at a quarter of the cost of decoding.
            raw.load()
            raw.info = {}
            return raw
        return as_shown(raw, white)


@contextmanager
def open_raw(image: ImageRef | Path) -> Iterator[Image.Image]:
    """The image as Pillow opens it, undecoded and with its EXIF. Any failure in the block becomes a BadExample."""
    ref = image if isinstance(image, ImageRef) else ImageRef.of(image)
    data = ref.read_bytes()
    _set_up_pillow()
    heic = data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS
    try:
        yield Image.open(io.BytesIO(data), formats=(*_FORMATS, "HEIF") if heic and _load_heic() else _FORMATS)
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadExample(ref.name, f"is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadExample(ref.name, _why_unknown(data, heic)) from None
    except Exception as error:  # Decoders raise nearly every kind, down to SyntaxError and struct.error.
        cause = "is cut off" if "truncated" in str(error).lower() else "is damaged or cut off"
        raise BadExample(ref.name, f"{cause} ({' '.join(str(error).split())})") from None


def has_deep_colour(raw: Image.Image) -> bool:
    """Ask before it is decoded: Pillow keeps only the high byte of 16-bit colour, and then forgets the depth."""
    return raw.mode in ("RGB", "RGBA") and bool(re.search(r";16[BLN]", str(getattr(raw, "tile", ""))))


def as_shown(raw: Image.Image, white: Levels = EACH_ITS_OWN) -> Image.Image:
    is_deep_colour = has_deep_colour(raw)
    raw.load()
    image = _to_rgb(raw, white)
    if is_deep_colour:
        image = brightened_colour(image, white)
    # The orientation alone is passed on, since Pillow would write the rest of the EXIF again and may fail on it.
    image = image.copy() if image is raw else image
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = orientation(raw)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def stored_and_upright_size(image: ImageRef) -> tuple[tuple[int, int], tuple[int, int], int]:
    """The two sizes, without decoding the image, and the EXIF orientation that leads from one to the other."""
    with open_raw(image) as raw:
        turn, (width, height), is_tiff = orientation(raw), raw.size, raw.format == "TIFF"
    size, turned = (width, height), (height, width) if turn >= 5 else (width, height)
    return (turned, size, turn) if is_tiff else (size, turned, turn)  # Pillow gives a TIFF's size as it is shown


def orientation(raw: Image.Image) -> int:
    """The EXIF orientation that a loaded image still needs. Pillow has already applied a TIFF's."""
    try:
        return int(raw.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a photo with broken EXIF as it is stored.
        return 1


def _to_rgb(image: Image.Image, white: Levels) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = grey_to_8_bits(image, white)
    if image.mode == "CMYK" and (transform := _cmyk_transform(image.info.get("icc_profile"))):
        image = transform.apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _cmyk_transform(profile: bytes | None) -> Any:
    """Inks mean nothing without the printer's profile. Pillow's plain formula, the fallback, is far too vivid."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB") if profile else None
    except (ImageCms.PyCMSError, OSError):
        return None


@cache
def _set_up_pillow() -> None:
    """Pillow has only global settings, so they are changed when the first image is opened, and not on import."""
    # Pillow refuses at twice its setting. Its own would turn away a 200-megapixel phone photo.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    # Photoshop's edit history and ComfyUI's workflows exceed the 1 MB that one chunk may hold by default.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    # Complaints about odd EXIF name no file, and would come again in every epoch.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


@cache
def _load_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _why_unknown(data: bytes, heic: bool) -> str:
    if heic and not _load_heic():
        return "is a HEIC image, which needs the package pillow-heif. Run: pip install pillow-heif"
    if not data:
        return "is an empty file"
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an image. Run: git lfs pull"
    if data[:200].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, not an image"
    return "is not an image in a known format, or is cut off"
