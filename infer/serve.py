"""Serve a search page for images, with search and embeddings over HTTP."""

import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.io.paths import printable
from samestep.tasks.contrastive.serving.options import ServerOptions
from samestep.utils.errors import BadExample, UserError
from samestep.utils.options import EmbeddingOptions, OptionGroup
from samestep.utils.redaction import redacted
from samestep.utils.script import run_script, starting_up
from samestep.utils.text.terminal import say

if TYPE_CHECKING:
    from samestep.tasks.common.dual_encoder.encoder import Encoder
    from samestep.tasks.contrastive.index.embedding import Rows
    from samestep.tasks.contrastive.serving.catalogue import Catalogue

_PACKAGES = {"fastapi": "fastapi", "uvicorn": "uvicorn", "python_multipart": "python-multipart"}


@dataclass
class _Arguments(OptionGroup):
    model: Positional[str]
    """A run folder, a saved or exported model, or a CLIP or SigLIP model."""
    data: Positional[str]
    """A folder of images, a table, or a .parquet file from samestep embed. What is not embedded yet is done first."""


@dataclass
class Options(EmbeddingOptions, SourceOptions, ServerOptions, _Arguments):
    """Serve a search page, GET /search and an OpenAI-style POST /v1/embeddings, until Ctrl-C."""


def main(args: Options) -> None:
    from samestep.tasks.contrastive.serving.address import is_loopback, reserve, url_of

    if missing := [package for module, package in _PACKAGES.items() if find_spec(module) is None]:
        raise UserError(f"samestep serve needs the serve extra. Run: pip install {' '.join(missing)}")
    # A service manager's request to stop is Ctrl-C, which leaves no temporary file behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reserve(args.host, args.port) as reserved, tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        with starting_up():
            from samestep.tasks.contrastive.index.embedding import Rows
            from samestep.tasks.contrastive.saving import open_model
            from samestep.tasks.contrastive.serving.running import listening

            rows = None if _is_index(Path(args.data).expanduser()) else Rows.of([args.data], args)
            model = open_model(args.model, args.device, args.mixed_precision, args.arch)
        catalogue = _open_catalogue(args, model, rows, Path(scratch))
        names = {"model": _short_name(args.model), "data": _short_name(args.data)}
        with listening(model, catalogue, names, reserved, args) as server:
            if not is_loopback(reserved):
                say("warning: there is no password, so whoever can reach this machine sees the data.", file=sys.stderr)
            what = "images" if catalogue.images.are_named else "texts"
            say(f"Serving {len(catalogue.index):,} {what} at {url_of(reserved)} (Ctrl-C stops it)", flush=True)
            with suppress(KeyboardInterrupt):
                server.run([reserved])


def _is_index(path: Path) -> bool:
    from samestep.readers.tables.table import PARQUET_SUFFIXES, parquet_file
    from samestep.tasks.contrastive.index.layout import SPACE_KEY
    from samestep.tasks.contrastive.index.searching import vector_columns

    if path.suffix.lower() not in PARQUET_SUFFIXES or not path.is_file():
        return False
    with parquet_file(path) as file:
        schema = file.schema_arrow
    if (names := vector_columns(schema)) and SPACE_KEY not in (schema.metadata or {}):
        say(f"note: {path} does not say which model made '{names[-1]}'. It is taken to be this one.", file=sys.stderr)
    return bool(names)


def _open_catalogue(args: Options, model: "Encoder", rows: "Rows | None", scratch: Path) -> "Catalogue":
    from samestep.readers.tables.writing import write_table
    from samestep.tasks.contrastive.index import Index
    from samestep.tasks.contrastive.index.embedding import embed_rows
    from samestep.tasks.contrastive.index.images import IndexImages
    from samestep.tasks.contrastive.serving.catalogue import Catalogue

    path = data = Path(args.data).expanduser()
    if rows:
        done = embed_rows(model, rows, batch_size=args.batch_size, workers=args.num_workers)
        write_table(path := scratch / "index.parquet", done.added, done.source)
        del done
    index = Index.open(path, model)
    images = IndexImages(path, index.rows, args.image_root or str(data if data.is_dir() else data.parent))
    catalogue = Catalogue(index, images, args.text_column)
    if images.are_named and not any(_is_there(catalogue, item) for item in catalogue.spread(20)):
        say(f"warning: the images of {args.data} are not found. Name their folder with --image_root.", file=sys.stderr)
    return catalogue


def _is_there(catalogue: "Catalogue", item: int) -> bool:
    with suppress(BadExample):
        return bool((image := catalogue.image_of(item)) and image.byte_count())
    return False


def _short_name(name: str) -> str:
    """The page shows no folder above it, and no password of a URL."""
    path = Path(name).expanduser()
    return printable(path.resolve().name if path.exists() else redacted(name))


if __name__ == "__main__":
    run_script(main, Options)
