"""A shop's export, in which a product has several rows or photos, and its text only once."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from typing import Any

from samestep.readers.images.files import is_image_name
from samestep.readers.tables.table import Cells, NumberedRows, plain_name

TITLE_COLUMNS = ("product_title", "product_name", "item_name", "name")
# Shopify's, Medusa's, Wix's, Google's and the others'. The wider group comes first.
_KEYS = ("handle", "urlhandle", "producthandle", "handleid", "itemgroupid", "parentsku", "productid", "sku")
_MORE_PHOTOS = re.compile(
    r"(product)?(image|photo|picture)(url|src)?\d+(url)?|(additional|other|gallery)image(s|links?|urls?)?\d*"
)
_BETWEEN_PHOTOS = re.compile(r"\s*[,;|\n]\s*|\s+(?=https?://)")
_TAG = re.compile(r"</(p|div|span|li|ul|b|strong|em|h\d)>|<br ?/?>", re.IGNORECASE)
_PRODUCTS_KEPT = 100_000


def product_column(names: Sequence[str]) -> str | None:
    by_plain_name = {plain_name(name): name for name in names}
    return next((by_plain_name[key] for key in _KEYS if key in by_plain_name), None)


@dataclass
class Shop:
    key: str  # the column that is equal in the rows of one product
    photos: list[str]
    text: str
    split: str | None
    without_photo: int = 0  # rows so far, of a variant that has none of its own
    has_joined: bool = False  # whether any row so far took something from another

    @classmethod
    def choose(cls, key: str, image: str, text: str, split: str | None, unused: Sequence[str]) -> "Shop":
        return cls(key, [image, *(name for name in unused if _MORE_PHOTOS.fullmatch(plain_name(name)))], text, split)

    def rows(self, rows: NumberedRows) -> NumberedRows:
        """One for each photo, with the text and the split of the product's earlier row where it has none."""
        earlier: dict[str, dict[str, Any]] = {}
        for number, cells in rows:
            if not isinstance(cells, dict):
                yield number, cells
                continue
            key = str(cells.get(self.key) or "")
            photos = [photo for name in self.photos for photo in _photos(cells.get(name))]
            is_variant = key in earlier or cells.get("Parent") or not (key or cells.get(self.text))
            own = {name: cells[name] for name in (self.text, self.split) if name and cells.get(name) not in (None, "")}
            shared = earlier.get(key, {})
            if key:
                earlier[key] = own | shared
                if len(earlier) > _PRODUCTS_KEPT:
                    del earlier[next(iter(earlier))]
            if is_variant and not photos:
                self.without_photo += 1
                continue
            self.has_joined |= not shared.keys() <= own.keys()
            filled: Cells = cells | shared | own
            if isinstance(text := filled.get(self.text), str) and _TAG.search(text):
                filled[self.text] = _Words.of(text)
            yield from ((number, filled | {self.photos[0]: photo}) for photo in photos or [None])


def _photos(cell: Any) -> Iterator[Any]:
    if isinstance(cell, str) and not cell.startswith("data:"):
        pieces = list(filter(None, _BETWEEN_PHOTOS.split(cell.strip())))
        is_list = all(is_image_name(piece) or "://" in piece for piece in pieces)
        yield from pieces if is_list else [cell]
    elif cell:
        yield from cell if isinstance(cell, list) else [cell]


class _Words(HTMLParser):
    """What a browser shows of a product's description."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[str] = []

    @classmethod
    def of(cls, html: str) -> str:
        parser = cls()
        parser.feed(html)
        parser.close()
        return " ".join("".join(parser._pieces).split())

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.handle_endtag(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag not in ("a", "b", "i", "u", "em", "span", "strong", "sub", "sup"):
            self._pieces.append(" ")

    def handle_data(self, data: str) -> None:
        if self.cdata_elem is None:  # in a script or a style
            self._pieces.append(data)
