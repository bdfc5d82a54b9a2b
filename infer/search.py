"""Find the images in a folder, or the rows of a table of embeddings, that best match a text or an image."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tyro.conf import Positional

from samestep.utils.errors import BadExample, UserError
from samestep.utils.options import EmbeddingOptions, TextOptions
from samestep.utils.outputs import check_replaceable, own_paths, replacing_output
from samestep.utils.script import run_script, starting_up
from samestep.utils.text.terminal import one_line, say

if TYPE_CHECKING:
    from torch import Tensor

    from samestep.readers.images.files import ImageRef
    from samestep.tasks.common.dual_encoder.encoder import Encoder


class Result(NamedTuple):
    score: float
    rows: list[dict[str, Any]]  # all that have this image
    image: "ImageRef | None"


@dataclass
class Options(EmbeddingOptions, TextOptions):
    """Prints a cosine similarity and a path or a row's columns on each line, best first."""

    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    folder: Positional[Path]
    """A folder of images, searched recursively, or a .parquet file from samestep embed."""
    text: Positional[str] = ""
    """What to look for."""
    top: int = 5
    """How many results to list for each query."""
    sheet: Path | None = None
    """Also draw them into this picture."""
    image: Path | None = None
    """Look for what is like this image, in place of a text."""
    queries: Path | None = None
    """A file with a text or an image's path on each line. Each line of results then starts with its query."""
    jsonl: bool = False
    """Print a JSON object for each result: query, rank, score and row, and other_rows that have its image."""
    all_rows: bool = False
    """List an image once for each row or file that has it. Default: each image once, with its first."""


def main(args: Options) -> None:
    from samestep.readers.images.files import find_images
    from samestep.readers.tables import table as tables

    queries = _queries(args)
    if args.sheet and (args.sheet.suffix.lower() not in (".png", ".jpg", ".jpeg") or not args.sheet.parent.is_dir()):
        raise UserError(f"--sheet {args.sheet} must be a .png or .jpg file in a folder that exists.")
    is_table = tables.is_table(args.folder) and not args.folder.is_dir()
    if is_table and args.folder.suffix.lower() not in tables.PARQUET_SUFFIXES:
        command = shlex.join(["samestep", "embed", args.model, str(args.folder), "--out", "index.parquet"])
        raise UserError(f"Embed the table first: {command}")
    paths = [] if is_table else find_images([args.folder])
    if args.sheet:
        is_ours = args.sheet in own_paths(args.sheet.parent)
        paths = [path for path in paths if not (is_ours and path.resolve() == args.sheet.resolve())]
        inputs = [*paths, *(each for each in queries if isinstance(each, Path))]
        check_replaceable("--sheet", "search", [args.sheet], inputs)

    with starting_up():
        import torch

        from samestep.tasks.contrastive.saving import open_model

        model = open_model(args.model, args.device, args.mixed_precision, args.arch)
    texts, pictures = ([each for each in queries if isinstance(each, kind)] for kind in (str, Path))
    vectors = dict(zip(texts, model.encode_texts(map(str, texts)) if texts else (), strict=True))
    vectors |= dict(zip(pictures, model.encode_images(pictures) if pictures else (), strict=True))
    asked = torch.stack([vectors[each] for each in queries])
    results = _in_table(args, model, asked) if is_table else _in_folder(args, model, asked, paths)
    _print(args, queries, results, has_header=is_table)
    if args.sheet:
        _draw(args.sheet, queries, results, model.preprocessing.white)


def _in_table(args: Options, model: "Encoder", queries: "Tensor") -> list[list[Result]]:
    from samestep.tasks.contrastive.index import Index
    from samestep.tasks.contrastive.index.images import IndexImages

    index = Index.open(args.folder, model, distinct=not args.all_rows)
    images = IndexImages(args.folder.expanduser(), index.rows)

    def result(score: float, item: int) -> Result:
        numbers = index.numbers_of(item)
        return Result(score, list(map(index.row, numbers)), images.of(numbers[0]) if args.sheet else None)

    return [[result(*each) for each in found] for found in index.nearest(queries, args.top)]


def _in_folder(args: Options, model: "Encoder", queries: "Tensor", paths: list[Path]) -> list[list[Result]]:
    import pyarrow as pa

    from samestep.readers.images.files import ImageRef
    from samestep.tasks.common.inference import readable_images
    from samestep.tasks.contrastive.index import Index
    from samestep.tasks.contrastive.inference import ImageEmbedder

    paths, ids = readable_images(paths)
    images = [ImageRef.of(path) for path in paths]
    index = Index.of(ImageEmbedder(model, args.num_workers)(images, ids), pa.table({}), None if args.all_rows else ids)

    def result(score: float, item: int) -> Result:
        numbers = index.numbers_of(item)
        return Result(score, [{"path": str(paths[number])} for number in numbers], images[numbers[0]])

    return [[result(*each) for each in found] for found in index.nearest(queries, args.top)]


def _queries(args: Options) -> list[str | Path]:
    from samestep.readers.images.files import is_image_name
    from samestep.utils.text.decoding import read_lines

    if args.top < 1 or [bool(args.text.strip()), bool(args.image), bool(args.queries)].count(True) != 1:
        raise UserError("Give a text to look for, or else --image or --queries, and a --top of at least 1.")
    if args.image:
        return [args.image]
    if args.queries is None:
        if is_image_name(args.text) and Path(args.text).is_file():
            say(f"{args.text} is an image file, so the search is for what it shows.", file=sys.stderr)
            return [Path(args.text)]
        return [args.text]
    lines = read_lines(args.queries, args.encoding) if args.queries.is_file() else ()
    queries = [line.strip() for line in lines if line.strip()]
    if not queries:
        raise UserError(f"--queries {args.queries} is missing or empty. Write a text or an image's path on each line.")
    return [args.queries.parent / line if is_image_name(line) else line for line in queries]


def _print(args: Options, queries: list[str | Path], results: list[list[Result]], has_header: bool) -> None:
    from samestep.readers.tables.writing import json_value
    from samestep.tasks.contrastive.index.images import own_columns

    def line(*cells: object) -> None:
        say(*("" if each is None else one_line(each) for each in cells), sep="\t")

    shown = list(own_columns(results[0][0].rows[0]))
    if has_header and not args.jsonl:
        line(*(["query"] if args.queries else []), "score", *shown)
    for query, found in zip(queries, results, strict=True):
        for rank, (score, (row, *others), _) in enumerate(found, 1):
            if args.jsonl:
                cells = {"query": str(query), "rank": rank, "score": round(score, 6), "row": row}
                say(json.dumps(json_value(cells | ({"other_rows": others} if others else {}))))
            else:
                line(*([query] if args.queries else []), f"{score:.4f}", *(row[name] for name in shown))


def _draw(target: Path, queries: list[str | Path], results: list[list[Result]], white: Any, most: int = 20) -> None:
    from samestep.readers.images.files import open_image
    from samestep.tasks.contrastive.index.images import own_columns
    from samestep.utils.sheets import contact_sheet

    def cell(score: float, rows: list[dict[str, Any]], image: "ImageRef | None") -> tuple[Any, str]:
        cells = " ".join(str(each) for each in own_columns(rows[0]).values() if each is not None)
        with suppress(BadExample):
            if image:
                is_file = image.path and not image.offset
                return open_image(image, 160, white), f"{score:.2f} {Path(image.path).name if is_file else cells}"
        return None, f"{score:.2f} {cells}"

    cells, columns = [cell(*each) for each in results[0]], 6
    if len(queries) > 1:
        asked = [
            (open_image(each, 160, white), each.name) if isinstance(each, Path) else (None, each)
            for each in queries[:most]
        ]
        cells = [
            each for query, found in zip(asked, results, strict=False) for each in (query, *(cell(*x) for x in found))
        ]
        columns = len(results[0]) + 1
    with replacing_output("--sheet", "search", target) as sheet:
        contact_sheet(cells, columns).save(sheet)


if __name__ == "__main__":
    run_script(main, Options)
