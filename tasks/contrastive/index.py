"""Tables of embeddings: writing one for `samestep embed`, and searching it exactly."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from samestep.readers.image_text.formats.arrow_files import embedded_columns
from samestep.readers.image_text.listing import Entry, Listing, joined, list_rows
from samestep.readers.image_text.options import SourceOptions
from samestep.readers.tables.table import OpenTable, parquet_batches, parquet_file
from samestep.tasks.contrastive.inference import ImageEmbedder, Modality, embed_texts, usable_entries
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError
from samestep.utils.terminal import say

EMBEDDING, IMAGE_FILE = "embedding", "embedded_file"
_MODEL_KEY = b"samestep_model"
_SCORES_AT_ONCE = 1 << 26


def embed_rows(
    model: ContrastiveModel,
    sources: Sequence[str],
    options: SourceOptions,
    modality: Modality | None = None,
    width: int | None = None,
    batch_size: int = 64,
) -> tuple[OpenTable, pa.Table]:
    """The sources' usable rows, and the new columns for them. A row with several texts comes once for each."""
    if not 0 < (width or model.width) <= model.width:
        raise UserError(f"--dim {width} is not between 1 and the model's {model.width}.")
    if width and width < (least := min(model.matryoshka_dims, default=model.width)):
        raise UserError(
            f"--dim {width}: this model was not trained for embeddings of under {least} numbers, so cut ones would "
            f"search worse. Leave out --dim, or train a Matryoshka model with --matryoshka_dims {width}."
        )
    if modality is None and options.text_column and not options.image_column:
        modality = "texts"
    listings = list_rows(sources, options, images_suffice=modality != "texts")
    modality = _announce(listings, modality)
    embed_images = ImageEmbedder(model, batch_size=batch_size) if modality == "images" else None
    numbers: list[int] = []
    inputs: list[str | None] = []
    parts = []
    for some in usable_entries(listings, [modality], model.text_tower.tokenizing.tokenizer):
        if embed_images:
            images = [entry.image for _, entry, _ in some if entry.image]
            vectors = embed_images(images, [image_id or 0 for _, _, image_id in some])
            numbers += [number for number, _, _ in some]
            inputs += [str(Path(each.path).absolute()) if each.path and not each.offset else None for each in images]
        else:
            texts = [text for _, entry, _ in some for text in entry.texts]
            vectors = embed_texts(model, texts, batch_size)
            numbers += [number for number, entry, _ in some for _ in entry.texts]
            inputs += texts
        parts.append(functional.normalize(vectors[:, :width]).cpu().numpy())
    if not parts:
        raise UserError(f"{', '.join(sources)} has no usable {modality}.")

    all_vectors, copies = np.concatenate(parts), Counter(numbers)
    added = {EMBEDDING: pa.FixedSizeListArray.from_arrays(all_vectors.ravel(), all_vectors.shape[1])}
    if any(inputs) if embed_images else len(copies) < len(numbers):
        added = {IMAGE_FILE if embed_images else "embedded_text": pa.array(inputs, pa.string())} | added
    entries = enumerate(each for listing in listings for each in listing.entries())
    rows = (each.cells for number, each in entries if isinstance(each, Entry) for _ in range(copies[number]))
    return joined(listings, rows), pa.table(added, metadata={_MODEL_KEY: model.space_id()})


def _announce(listings: Sequence[Listing], modality: Modality | None) -> Modality:
    chosen = modality or ("images" if all(each.image_column for each in listings) else "texts")
    for each in listings:
        say(each.layout, file=sys.stderr)
        if not (each.image_column if chosen == "images" else each.has_texts):
            raise UserError(f"There are no {chosen} in {each.layout}. Name their column with --{chosen[:-1]}_column.")
    has_both = all(each.image_column and each.has_texts for each in listings)
    other = f" --of {'texts' if chosen == 'images' else 'images'} embeds the others." if has_both else ""
    say(f"Embedding the {chosen}.{other}", file=sys.stderr)
    return chosen


@dataclass
class Index:
    vectors: Tensor  # [rows, width], of unit length
    rows: pa.Table  # the other columns

    @classmethod
    def open(cls, path: str | Path, model: ContrastiveModel | None = None) -> "Index":
        """From a Parquet file with a column `embedding`. A `model` must be the one that wrote it."""
        path = Path(path).expanduser()
        with parquet_file(path) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
        names = [each.name for each in schema if each.name.startswith(EMBEDDING) and _holds_vectors(each.type)]
        if not names or not count:
            raise UserError(f"{path} has no {EMBEDDING} column of vectors, or no rows. Write it with samestep embed.")
        made_by = (schema.metadata or {}).get(_MODEL_KEY)
        if model is not None and made_by and made_by.decode() != model.space_id():
            raise UserError(f"{path} was embedded by another model. Run samestep embed again with this one.")
        vectors = _read_vectors(path, names[-1], count)
        if model is not None and vectors.shape[1] > model.width:
            raise UserError(f"{path} has vectors of {vectors.shape[1]} numbers, and the model's have {model.width}.")
        # Images that the table holds would fill the memory, and no line of results can show them.
        shown = [name for name in schema.names if name not in (*names, *embedded_columns(schema))]
        with parquet_file(path) as file:
            return cls(vectors if model is None else vectors.to(model.logit_scale.device), file.read(shown))

    def search(self, queries: Tensor, top: int = 5) -> list[list[tuple[float, dict[str, Any]]]]:
        """For each query, the nearest rows with their cosine similarity, best first. Wider queries are truncated."""
        queries = functional.normalize(queries[:, : self.vectors.shape[1]]).to(self.vectors.device)
        found = []
        for some in queries.split(max(1, _SCORES_AT_ONCE // len(self.vectors))):
            best = (self.vectors @ some.T).topk(min(top, len(self.vectors)), dim=0)
            for scores, places in zip(best.values.T.tolist(), best.indices.T.tolist(), strict=True):
                found.append([(score, self._row(place)) for score, place in zip(scores, places, strict=True)])
        return found

    def _row(self, place: int) -> dict[str, Any]:
        return {name: self.rows[name][place].as_py() for name in self.rows.column_names}


def _holds_vectors(kind: pa.DataType) -> bool:
    is_list = pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and pa.types.is_floating(kind.value_type))


def _read_vectors(path: Path, column: str, count: int) -> Tensor:
    vectors, start = None, 0
    for batch in parquet_batches(path, 1 << 14, columns=[column]):
        lengths = batch[column].value_lengths().to_numpy(zero_copy_only=False)
        values = torch.tensor(batch[column].flatten().to_numpy(zero_copy_only=False), dtype=torch.float32)
        if vectors is None:
            vectors = torch.empty(count, len(values) // len(batch))
        if (lengths != vectors.shape[1]).any() or not values.isfinite().all():
            raise UserError(f"{path} has missing vectors, or ones of different lengths. Write it with samestep embed.")
        vectors[start : start + len(batch)] = functional.normalize(values.view(len(batch), -1))
        start += len(batch)
    assert vectors is not None
    return vectors
