"""From a user's data to the columns of an index."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from accelerate import Accelerator
from torch.nn import functional

from samestep.readers.image_text.listing import Entry, Listing, joined, list_rows
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.images.files import ImageRef
from samestep.readers.io.urls import is_url
from samestep.readers.tables.table import OpenTable
from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.contrastive.index import layout
from samestep.tasks.contrastive.inference import (
    ROWS_AT_ONCE,
    ImageEmbedder,
    Modality,
    TextEmbedder,
    text_id,
    usable_entries,
)
from samestep.utils.errors import UserError
from samestep.utils.progress import Progress
from samestep.utils.text.terminal import say


@dataclass
class Rows:
    """A user's data, and which side of it is embedded."""

    name: str
    listings: list[Listing]
    modality: Modality

    @classmethod
    def of(cls, sources: Sequence[str], options: SourceOptions, modality: Modality | None = None) -> "Rows":
        """Says what it has found. It needs no model, so a mistake in the data's name costs no wait."""
        if modality is None and options.text_column and not options.image_column:
            modality = "texts"
        listings = list_rows(sources, options, images_suffice=modality != "texts")
        chosen = modality or ("images" if all(each.image_column for each in listings) else "texts")
        for each in listings:
            say(each.layout, file=sys.stderr)
            if not (each.image_column if chosen == "images" else each.has_texts):
                flag = f"--{chosen[:-1]}_column"
                raise UserError(f"There are no {chosen} in {each.layout}. Name their column with {flag}.")
        return cls(", ".join(sources), listings, chosen)

    def count_distinct(self) -> int:
        """For the progress. Copies under another name, and inputs that cannot be read, are found only later."""
        entries = (each for listing in self.listings for each in listing.entries() if isinstance(each, Entry))
        if self.modality == "texts":
            return len({hash(text) for each in entries for text in each.texts})
        return len({hash((each.image.path, each.image.offset, each.image.data)) for each in entries if each.image})


class Embedded(NamedTuple):
    source: OpenTable  # the usable rows. One with several texts comes once for each.
    added: pa.Table  # their new columns
    distinct: int  # inputs
    reused: int  # of those, how many an earlier run had left in the cache


def check_width(model: Encoder, width: int, flag: str) -> None:
    if not 0 < width <= model.width:
        raise UserError(f"{flag} {width} is not between 1 and the model's {model.width}.")
    if width < (least := min(model.matryoshka_dims, default=model.width)):
        raise UserError(
            f"{flag} {width}: this model was not trained for embeddings of under {least} numbers, so cut ones would "
            f"search worse. Leave out {flag}, or train a Matryoshka model with --matryoshka_dims {width}."
        )


def embed_rows(
    model: Encoder,
    rows: Rows,
    width: int | None = None,
    batch_size: int = 64,
    workers: int | None = None,
    accelerator: Accelerator | None = None,
) -> Embedded:
    """Each distinct input is embedded once, wherever it comes again. With an `accelerator`, all processes call this."""
    check_width(model, width := width or model.width, "--dim")
    of_images = rows.modality == "images"
    embedder: Any = partial(ImageEmbedder, workers=workers) if of_images else TextEmbedder
    embed = embedder(model, batch_size=batch_size, accelerator=accelerator)
    at_once = ROWS_AT_ONCE * (accelerator.num_processes if accelerator else 1)
    places: dict[int, int] = {}  # of each distinct input's vector, by its id
    chosen: list[int] = []  # for each new row, such a place
    copies = Counter[int]()  # of each of the source's rows
    origins: list[Any] = []
    parts = []
    with Progress("Embedding", rows.count_distinct(), rows.modality) as progress:
        for some in usable_entries(rows.listings, [rows.modality], model.tokenizer, at_once):
            new: dict[int, ImageRef | str] = {}
            for number, entry, image_id in some:
                inputs: Any = [(image_id, entry.image)] if of_images else [(text_id(x), x) for x in entry.texts]
                for key, given in inputs:
                    if key not in places:
                        places[key], new[key] = len(places), given
                    chosen.append(places[key])
                    origins.append(_origin(given) if of_images else given)
                copies[number] = len(inputs)
            values = list(new.values())
            vectors = embed(values, list(new), progress) if of_images else embed(values, progress)
            parts.append(functional.normalize(vectors[:, :width]).cpu().numpy())
    if not places:
        raise UserError(f"{rows.name} has no usable {rows.modality}.")

    all_vectors = np.concatenate(parts)
    parts.clear()
    all_vectors = all_vectors if len(chosen) == len(places) else all_vectors[chosen]
    texts = {layout.TEXT: pa.array(origins, pa.string())} if not of_images and len(copies) < len(chosen) else {}
    added = _image_columns(origins) if of_images else texts
    added[layout.EMBEDDING] = pa.FixedSizeListArray.from_arrays(all_vectors.ravel(), width)
    metadata = {layout.SPACE_KEY: model.space_id(), layout.MODALITY_KEY: rows.modality}
    metadata[layout.IMAGE_COLUMN_KEY] = rows.listings[0].image_column or ""
    entries = enumerate(each for listing in rows.listings for each in listing.entries())
    cells = (each.cells for number, each in entries if isinstance(each, Entry) for _ in range(copies[number]))
    return Embedded(joined(rows.listings, cells), pa.table(added, metadata=metadata), len(places), progress.reused)


def _origin(image: ImageRef) -> str | dict[str, Any] | None:
    """Where the image can be read again. A URL is left out, as it may hold a password."""
    if not image.path or is_url(image.path) or not _is_utf8(image.path):
        return None
    path = str(Path(image.path).absolute())
    return {"file": path, "offset": image.offset, "size": image.size} if image.offset else path


def _is_utf8(text: str) -> bool:
    """A file's name need not be, and a table can hold no other text."""
    return text.encode(errors="replace").decode() == text


def _image_columns(origins: list[Any]) -> dict[str, pa.Array]:
    kinds = {layout.IMAGE_FILE: str, layout.IMAGE_PART: dict}
    columns = {name: [each if isinstance(each, kind) else None for each in origins] for name, kind in kinds.items()}
    return {name: pa.array(values) for name, values in columns.items() if any(values)}
