"""What a catalogue's table adds to image-text pairs: a column of product ids, and columns of hard negatives."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.readers.image_text.options import CatalogueOptions, HoldOutOptions
from samestep.readers.image_text.schema.cells import image_cells, image_in, text_in, texts_in
from samestep.readers.image_text.schema.rows import NO_IMAGE, Example
from samestep.readers.images.files import is_image_name
from samestep.readers.splits.group_columns import group_column
from samestep.readers.tables.table import Cells, find_column, plain_name

NEGATIVE = "negative"  # the kind of an example that has only a text or only an image, and belongs to its row
_NAMES_AN_ID = re.compile(r".*(id|sku|asin|ean|upc|gtin|code|number|no)|group|product|item|article|style|model")
_ROWS_WATCHED = 10_000
_LARGEST_MEAN_GROUP = 50  # images. Larger groups are categories


@dataclass
class CatalogueColumns:
    """A table may lack the columns that the options name, as a validation set lacks negatives."""

    group: str | None = None
    negatives: Sequence[str] = ()
    possible_ids: Sequence[str] = ()  # unused columns whose name suggests one
    only_holds_out: bool = False  # the group's rows are no positives of one another
    _images: dict[str, dict[str, set[int]]] = field(default_factory=dict, repr=False)  # by column and value
    _watched: int = 0

    @classmethod
    def choose(cls, file: str, unused: Sequence[str], options: HoldOutOptions) -> "CatalogueColumns":
        def find(name: str, flag: str) -> str | None:
            if name in unused:
                return name
            return find_column(unused, [name], file=file, what="", flag=flag, required=False)

        catalogue = options if isinstance(options, CatalogueOptions) else CatalogueOptions()
        negatives = [found for name in catalogue.negative_column if (found := find(name, "negative_column"))]
        if catalogue.group_column:
            return cls(find(catalogue.group_column, "group_column"), negatives)
        if (named := options.hold_out_column) == "ignore":
            return cls(None, negatives)
        if held := find(named, "hold_out_column") if named else group_column(unused):
            return cls(held, negatives, only_holds_out=True)
        if catalogue is not options:
            return cls()
        return cls(None, negatives, [name for name in unused if _NAMES_AN_ID.fullmatch(plain_name(name))])

    @property
    def used(self) -> list[str]:
        return [*filter(None, [self.group]), *self.negatives, *self.possible_ids]

    @property
    def group_role(self) -> str:
        return "hold-out groups" if self.only_holds_out else "group"

    def completed(self, example: Example, cells: Cells) -> Example:
        if self.possible_ids and self._watched < _ROWS_WATCHED:
            self._watched += 1
            # Not by its path, since the first rows are tried in several folders.
            image = hash((example.image.name, example.image.offset, example.image.data))
            for name in self.possible_ids:
                if isinstance(value := cells.get(name), str | int) and value != "":
                    self._images.setdefault(name, defaultdict(set))[str(value)].add(image)
        return example._replace(group=text_in(cells.get(self.group))) if self.group else example

    def negatives_of(self, cells: Cells, file: str, number: int, folder: str | None) -> Iterator[Example]:
        """A negative is an image if it has an image's bytes or file extension, and else a text."""
        for name in self.negatives:
            for cell in image_cells(cells.get(name)):
                if _is_image(cell):
                    yield Example(image_in(cell, folder, f"{file}#{number}"), "", "", NEGATIVE, file, number)
                else:
                    yield from (Example(NO_IMAGE, text, "", NEGATIVE, file, number) for text in texts_in(cell) if text)

    def warning(self, file: str) -> str:
        for name, groups in self._images.items():
            sizes = [len(images) for images in groups.values()]
            shared = sum(size for size in sizes if size > 1)
            if len(sizes) >= 4 and shared >= sum(sizes) / 5 and sum(sizes) <= _LARGEST_MEAN_GROUP * len(sizes):
                return (
                    f"{file}: several images share each '{name}', which is not used. If they show one thing, add "
                    f"--group_column '{name}', or they count as each other's negatives and validation is too easy."
                )
        return ""


def _is_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return is_image_name(cell.strip()) or cell.startswith(("data:image/", "data:application/octet-stream;"))
    return isinstance(cell, bytes) or (isinstance(cell, dict) and ("bytes" in cell or "path" in cell))
