"""Write a model's embedding of each example, beside the columns that say where it is from."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from samestep.readers.image_text.options import SourceOptions
from samestep.readers.series.options import NewDataOptions
from samestep.utils.errors import UserError
from samestep.utils.options import EmbeddingOptions, OptionGroup, option, rules_of
from samestep.utils.outputs import replacing_output
from samestep.utils.script import run_script, starting_up
from samestep.utils.text.terminal import say

if TYPE_CHECKING:
    import pyarrow as pa
    from accelerate import Accelerator

    from samestep.readers.tables.table import OpenTable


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


@dataclass
class _ImageTextOptions(SourceOptions):
    of: Literal["images", "texts"] | None = None
    """What to embed. Default: the images, unless there are none or only --text_column is given."""
    dim: int | None = option(None, least=1)
    """Keep only so many dimensions. The model must have been trained with --matryoshka_dims of that many or fewer."""


@dataclass
class Options(EmbeddingOptions, NewDataOptions, _ImageTextOptions, _Arguments):
    """Write a row for each example, with its source and its `embedding`. Of recordings, each window is an example.

    Under `accelerate launch` the processes share the work. Of images and texts, an interrupted command continues.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("Name the data to embed, after the model.")


def main(args: Options) -> None:
    from samestep.readers.tables.writing import check_table, write_table
    from samestep.utils.saved import read_model_config, saved_model

    folder = saved_model(args.model)
    task = read_model_config(folder, "contrastive", "series")["task"] if folder else "contrastive"
    own, other = (NewDataOptions, _ImageTextOptions) if task == "series" else (_ImageTextOptions, NewDataOptions)
    for name in (name for name in rules_of(other) if name not in rules_of(own)):
        if getattr(args, name) != getattr(Options, name):
            raise UserError(f"--{name} does not apply to a {task} model. Remove it.")
    if args.out is None:
        raise UserError("Name the table to write, such as --out embeddings.parquet.")
    out = args.out.expanduser()
    check_table("--out", out, "embed", [*args.data, *args.labels])

    with starting_up():
        from samestep.tasks.common.inference import sharing_work

        import_module(f"samestep.tasks.{task}.saving")

    with sharing_work(args.device) as accelerator:
        device = str(accelerator.device) if accelerator else args.device
        if folder and task == "series":
            source, table, remark = None, _embed_recordings(folder, args, device, accelerator), ""
        else:
            source, table, remark = _embed_images_or_texts(args, device, accelerator)
    if accelerator and not accelerator.is_main_process:
        return
    with replacing_output("--out", "embed", out) as temporary:
        write_table(temporary, table, source)
    width = table["embedding"].type.list_size
    say(f"Wrote {out}: {len(table):,} rows, with embeddings of {width:,} numbers.{remark}", file=sys.stderr)


def _embed_images_or_texts(
    args: Options, device: str | None, accelerator: "Accelerator | None"
) -> tuple["OpenTable", "pa.Table", str]:
    from samestep.tasks.contrastive.index.embedding import Rows, embed_rows
    from samestep.tasks.contrastive.saving import open_model

    rows = Rows.of(args.data, args, args.of)
    has_both = all(each.image_column and each.has_texts for each in rows.listings)
    other = f" --of {'texts' if rows.modality == 'images' else 'images'} embeds the others." if has_both else ""
    processes = f" on {accelerator.num_processes} processes" if accelerator else ""
    model = open_model(args.model, device, args.mixed_precision, args.arch)
    say(f"Embedding the {rows.modality}{processes}.{other}", file=sys.stderr)
    done = embed_rows(model, rows, args.dim, args.batch_size, args.num_workers, accelerator)
    remark = f" {done.reused:,} of the {done.distinct:,} distinct {rows.modality} came from an earlier run."
    return done.source, done.added, remark if done.reused else ""


def _embed_recordings(folder: Path, args: Options, name: str | None, accelerator: "Accelerator | None") -> "pa.Table":
    from samestep.tasks.common.inference import autocast, pick_device
    from samestep.tasks.series.inference.applying import over_windows, read_windows
    from samestep.tasks.series.inference.tables import embedding_table
    from samestep.tasks.series.saving import load
    from samestep.utils.progress import Progress

    device = pick_device(name)
    model = load(folder).to(device).eval()
    windows = read_windows(model.card, args.data, args)
    with autocast(args.mixed_precision, device), Progress("Embedding", len(windows), "windows") as progress:
        vectors = over_windows(model.embeddings, model.card, windows, args.batch_size, accelerator, progress)
    return embedding_table(windows, vectors)


if __name__ == "__main__":
    run_script(main, Options)
