"""Find hard negatives with a contrastive model, and write them beside a table's columns."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import Positional

from samestep.readers.image_text.options import GroupOptions
from samestep.utils.errors import UserError
from samestep.utils.options import EmbeddingOptions, OptionGroup, option
from samestep.utils.outputs import replacing_output
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say

if TYPE_CHECKING:
    from samestep.readers.images.files import ImageRef


@dataclass
class _Arguments(OptionGroup):
    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    data: Positional[tuple[str, ...]]
    """Images with captions, in any form that training reads."""
    out: Path | None = None
    """The table to write: a .csv, .jsonl or .parquet file."""
    of: Literal["texts", "images"] = "texts"
    """Wrong texts for each row's image, or wrong images for its text."""
    count: int = option(1, least=1)
    """Negatives for each row. Several make a list."""
    margin: float = option(0.02, least=-2, most=2)
    """A negative's cosine similarity is at least this far below the row's own, because closer ones are often right."""


@dataclass
class Options(EmbeddingOptions, GroupOptions, _Arguments):
    """Write each row with a column `negative`, for --negative_column. A row's negatives come from its own split."""


def main(args: Options) -> None:
    import numpy as np
    import pyarrow as pa
    import torch

    from samestep.readers.image_text.listing import joined, list_rows
    from samestep.readers.tables.writing import check_table, write_table

    if args.out is None or not args.data:
        raise UserError("Name the data after the model, and the table to write, such as --out mined.csv.")
    out = args.out.expanduser()
    check_table("--out", out, "mine", args.data)
    listings = list_rows(args.data, args, images_suffice=False)
    for each in listings:
        say(each.layout, file=sys.stderr)
        if not (each.image_column and each.has_texts):
            raise UserError(f"Mining needs images and texts ({each.layout}). Add --image_column or --text_column.")
    if len({each.image_column for each in listings}) > 1:
        raise UserError("These tables name their image columns differently. Mine one at a time.")

    from samestep.tasks.contrastive.inference import ImageEmbedder, TextEmbedder, usable_entries
    from samestep.tasks.contrastive.mining import mine, pair_up
    from samestep.tasks.contrastive.saving import open_model

    model = open_model(args.model, args.device, args.mixed_precision, args.arch)
    found_usable = usable_entries(listings, ["images", "texts"], model.tokenizer)
    usable = [each for some in found_usable for each in some]
    if not usable:
        raise UserError(f"{', '.join(args.data)} has no usable row.")
    entries, image_ids = [entry for _, entry, _ in usable], [image_id or 0 for _, _, image_id in usable]
    images, texts = [entry.image for entry in entries if entry.image], [entry.texts[0] for entry in entries]
    vectors = ImageEmbedder(model, args.num_workers)(images, image_ids), TextEmbedder(model)(texts)
    content_ids = np.array(image_ids)
    groups = np.array([entry.group or f"\0{image}" for entry, image in zip(entries, image_ids, strict=True)], object)
    query, answer = (0, 1) if args.of == "texts" else (1, 0)
    splits = np.array([entry.split or "train" for entry in entries])
    negatives: list[Any] = [None] * len(entries)
    for rows in (np.flatnonzero(splits == split) for split in np.unique(splits)):
        chosen, captions = torch.from_numpy(rows), [entries[row].texts for row in rows]
        answer_ids, right = pair_up(captions, content_ids[rows], groups[rows], args.of == "texts")
        found = mine(vectors[query][chosen], vectors[answer][chosen], answer_ids, right, args.count, args.margin)
        for row, others in zip(rows, found, strict=True):
            cells = [texts[each] if args.of == "texts" else _cell(images[each], out) for each in rows[others]]
            negatives[row] = cells if args.count > 1 else next(iter(cells), None)

    column = listings[0].image_column or ""
    own = (
        entry.cells | ({column: _cell(image, out)} if isinstance(entry.cells[column], str) else {})
        for entry, image in zip(entries, images, strict=True)
    )
    added = {"negative": pa.array(negatives)}
    if len(set(splits)) > 1 and not all(each.split_column for each in listings):
        added = {"split": pa.array(splits)} | added
    with replacing_output("--out", "mine", out) as temporary:
        name = write_table(temporary, pa.table(added), joined(listings, own))[-1]
    with_some = sum(map(bool, negatives))
    say(f"Wrote {out}: {with_some:,} of {len(entries):,} rows have a negative within --margin {args.margin}.")
    say(f"Train with: --train_data {shlex.quote(str(out))} --negative_column {shlex.quote(name)}")


def _cell(image: "ImageRef", table: Path) -> str | bytes:
    """A file's path from the new table's folder, or else the image itself."""
    if image.data is not None or image.offset:
        return image.read_bytes()
    return Path(os.path.relpath(image.path, table.parent.resolve())).as_posix()


if __name__ == "__main__":
    run_script(main, Options)
