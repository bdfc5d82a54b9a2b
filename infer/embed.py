"""Write a model's embedding of each example, beside the columns that say where it is from."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup, option
from samestep.utils.script import run_script


@dataclass
class _Arguments(OptionGroup):
    model: Positional[str]
    """A run folder or a saved model, of images and texts or of recordings; or a CLIP or SigLIP model."""
    data: Positional[tuple[str, ...]]
    """Files, folders or patterns, in any form that training reads."""
    out: Path | None = None
    """The table to write: a .parquet, .jsonl or .csv file."""
    batch_size: int = option(64, least=1, is_size=True)
    """Examples embedded at once."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""


@dataclass
class _ImageTextOptions(SourceOptions):
    of: Literal["images", "texts"] | None = None
    """What to embed. Default: the images, unless there are none or only --text_column is given."""
    dim: int | None = option(None, least=1)
    """Keep only so many dimensions, as one of the model's --matryoshka_dims allows."""


@dataclass
class Options(WindowOptions, RecordingOptions, _ImageTextOptions, _Arguments):
    """Write a row for each example, with its source and its `embedding`. Of recordings, each window is an example."""

    window: int | str | None = None
    """The window length, in samples or as a time such as 5s; 0 is the full recording. Default: as in training."""
    stride: int | str | None = None
    """From one window's start to the next, in samples or as a time. Default: as in training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("Name the data to embed, after the model.")


def main(args: Options) -> None:
    from samestep.readers.tables.writing import claim_table, write_table
    from samestep.utils.saved import read_model_config, saved_model

    folder = saved_model(args.model)
    task = read_model_config(folder, "contrastive", "series")["task"] if folder else "contrastive"
    others = (RecordingOptions, WindowOptions) if task == "contrastive" else (_ImageTextOptions,)
    for name in (each.name for kind in others for each in fields(kind)):
        if name != "encoding" and getattr(args, name) != getattr(Options, name):
            raise UserError(f"--{name} does not apply to a {task} model. Remove it.")
    if args.out is None:
        raise UserError("Name the table to write, such as --out embeddings.parquet.")
    out = args.out.expanduser()
    claim_table("--out", out, "embed", [*args.data, *args.labels])

    source = None
    if folder and task == "series":
        import pyarrow as pa

        from samestep.tasks.series.inference.tables import embed

        table, vectors = embed(folder, args.data, args, args.batch_size, args.device)
        table = table.append_column("embedding", pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]))
    else:
        from samestep.tasks.contrastive.index import embed_rows
        from samestep.tasks.contrastive.saving import open_model

        model = open_model(args.model, args.device)
        source, table = embed_rows(model, args.data, args, args.of, args.dim, args.batch_size)
    write_table(out, table, source)
    width = table["embedding"].type.list_size
    print(f"Wrote {out}: {len(table):,} rows, with embeddings of {width:,} numbers.", file=sys.stderr)


if __name__ == "__main__":
    run_script(main, Options)
