"""Exact search in a table of embeddings."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from samestep.engine.toolkit import full_float32
from samestep.readers.image_text.formats.arrow_files import embedded_columns
from samestep.readers.image_text.schema.columns import IMAGE_COLUMNS
from samestep.readers.tables.table import find_column, parquet_batches, parquet_file
from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.contrastive.index import layout
from samestep.utils.errors import UserError

Nearest = list[tuple[float, int]]  # for one query, best first: a cosine similarity and an item
_SCORES_AT_ONCE = 1 << 26
_SAME_BUT_FOR_ROUNDING = 0.999


@dataclass
class Index:
    """Its items are distinct images, each with all the rows that name it. Of texts, each row is an item."""

    vectors: Tensor  # [items, width], of unit length
    rows: pa.Table  # the other columns
    members: np.ndarray  # the rows' numbers, item by item
    starts: np.ndarray  # [items + 1], in `members`

    @classmethod
    def of(cls, vectors: Tensor, rows: pa.Table, keys: Sequence[Hashable] | None = None) -> "Index":
        """From a vector for each row. Rows with equal `keys` are one item, which has the vector of the first."""
        items: dict[Hashable, int] = {}
        owners = np.arange(len(vectors)) if keys is None else np.array([items.setdefault(x, len(items)) for x in keys])
        members, starts = owners.argsort(kind="stable"), np.cumsum([0, *np.bincount(owners).tolist()])
        has_repeats = len(starts) <= len(vectors)
        return cls(vectors[torch.from_numpy(members[starts[:-1]])] if has_repeats else vectors, rows, members, starts)

    @classmethod
    def open(cls, path: str | Path, model: Encoder | None = None, *, distinct: bool = True) -> "Index":
        """From a Parquet file with a column `embedding`. A `model` must give vectors of the index's space.

        Without `distinct`, each row is an item.
        """
        path = Path(path).expanduser()
        with parquet_file(path) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
        names = vector_columns(schema)
        if not names or not count:
            raise UserError(f"{path} has no embedding column of vectors, or no rows. Write it with samestep embed.")
        made_by = (schema.metadata or {}).get(layout.SPACE_KEY)
        if model is not None and made_by and made_by.decode() != model.space_id():
            raise UserError(f"{path} was embedded by another model. Run samestep embed again with this one.")
        vectors = _read_vectors(path, names[-1], count)
        if model is not None and vectors.shape[1] > model.width:
            raise UserError(f"{path} has vectors of {vectors.shape[1]} numbers, and the model's have {model.width}.")
        # Images that the table holds would fill the memory, and no line of results can show them.
        with parquet_file(path) as file:
            rows = file.read([name for name in schema.names if name not in (*names, *embedded_columns(schema))])
        index = cls.of(vectors, rows, _image_keys(schema, rows, vectors) if distinct else None)
        index.vectors = functional.normalize(index.vectors, out=index.vectors).to(model.device if model else "cpu")
        return index

    def __len__(self) -> int:
        return len(self.vectors)

    def search(self, queries: Tensor, top: int = 5) -> list[list[tuple[float, dict[str, Any]]]]:
        """For each query, the nearest items, best first: each one's cosine similarity and its first row."""
        return [[(x, self.row(self.numbers_of(item)[0])) for x, item in each] for each in self.nearest(queries, top)]

    def nearest(self, queries: Tensor, top: int) -> list[Nearest]:
        """Wider queries are truncated."""
        queries = functional.normalize(queries[:, : self.vectors.shape[1]].to(self.vectors))
        found = []
        for some in queries.split(max(1, _SCORES_AT_ONCE // len(self))):
            with full_float32(some.device):
                best = (self.vectors @ some.T).topk(min(top, len(self)), dim=0)
            for scores, items in zip(best.values.T.tolist(), best.indices.T.tolist(), strict=True):
                found.append(list(zip(scores, items, strict=True)))
        return found

    def numbers_of(self, item: int) -> list[int]:
        """Of its rows, in the table's order."""
        return list(self.members[self.starts[item] : self.starts[item + 1]].tolist())

    def row(self, number: int) -> dict[str, Any]:
        return {name: self.rows[name][number].as_py() for name in self.rows.column_names}


def vector_columns(schema: pa.Schema) -> list[str]:
    def holds_vectors(kind: pa.DataType) -> bool:
        is_list = pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)
        return bool(is_list and pa.types.is_floating(kind.value_type))

    return [each.name for each in schema if each.name.startswith(layout.EMBEDDING) and holds_vectors(each.type)]


def image_column(schema: pa.Schema) -> str | None:
    """The source's own column, which names each image or holds it."""
    if (recorded := (schema.metadata or {}).get(layout.IMAGE_COLUMN_KEY, b"").decode()) in schema.names:
        return str(recorded)
    with suppress(UserError):
        usual = [*IMAGE_COLUMNS, *embedded_columns(schema)]
        return find_column(schema.names, usual, file="", what="image", flag="image_column")
    return None


def _image_keys(schema: pa.Schema, rows: pa.Table, vectors: Tensor) -> Sequence[Hashable] | None:
    """Equal for the rows of one image. `samestep embed` gives equal bytes one vector, whatever their name."""
    modality, column = (schema.metadata or {}).get(layout.MODALITY_KEY), image_column(schema)
    column = layout.IMAGE_FILE if layout.IMAGE_FILE in schema.names else column
    if modality == b"texts" or (not modality and (column is None or layout.TEXT in schema.names)):
        return None
    digests = list(map(xxhash.xxh3_64_intdigest, vectors.numpy()))
    if modality or column not in rows.column_names:
        return digests
    # Another writer may have embedded an image in several batches, and its vectors may as well be of the texts.
    keys: list[Hashable] = []
    firsts: dict[str, int] = {}
    for number, name in enumerate(map(str, rows[column].to_pylist())):
        first = firsts.setdefault(name, number)
        is_equal = digests[first] == digests[number]
        is_same = is_equal or torch.cosine_similarity(vectors[first], vectors[number], 0) > _SAME_BUT_FOR_ROUNDING
        keys.append((name, digests[first if is_same else number]))
    return keys


def _read_vectors(path: Path, column: str, count: int) -> Tensor:
    """Through DLPack, because Arrow's `to_numpy` would import pandas."""
    vectors, start = None, 0
    for batch in parquet_batches(path, 1 << 12, columns=[column]):
        lists, values = batch[column], batch[column].flatten()
        if vectors is None:
            vectors = np.empty((count, len(values) // len(batch)), np.float32)
        is_intact = len(values) and not (lists.null_count or values.null_count)
        is_intact = is_intact and (np.from_dlpack(lists.value_lengths()) == vectors.shape[1]).all()
        if not is_intact or not np.isfinite(numbers := np.from_dlpack(values)).all():
            raise UserError(f"{path} has missing vectors, or ones of different lengths. Write it with samestep embed.")
        vectors[start : start + len(batch)] = numbers.reshape(len(batch), -1)
        start += len(batch)
    return torch.from_numpy(vectors)
