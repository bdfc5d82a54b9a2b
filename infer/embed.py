"""Write a model's embedding of each example, beside the columns that say where it is from."""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from tyro.conf import Positional

from samestep.readers.series.options import RecordingOptions, WindowOptions
from samestep.utils.errors import UserError
from samestep.utils.option_values import check_at_least
from samestep.utils.script import run_script

# For each task, the module whose `embed` gives a table with a row for each example, and their vectors.
_EMBEDDERS = {"series": "samestep.tasks.series.inference"}


@dataclass
class _Arguments:
    model: Positional[Path]
    """A run folder, or its model/ or best/."""
    data: Positional[tuple[str, ...]]
    """Files, folders or patterns, in any form that training reads."""
    out: Path | None = None
    """The table to write: a .parquet, .jsonl or .csv file."""
    batch_size: int = 64
    """Examples embedded at once."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""


@dataclass
class Options(WindowOptions, RecordingOptions, _Arguments):
    """Write a row for each example, with its source and its `embedding`. Of recordings, each window is an example."""

    window: int | str | None = None
    """The window length, in samples or as a time such as 5s; 0 is the full recording. Default: as in training."""
    stride: int | str | None = None
    """From one window's start to the next, in samples or as a time. Default: as in training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 1, "batch_size")
        if not self.data:
            raise UserError("Name the data to embed, after the model.")


def main(args: Options) -> None:
    import pyarrow as pa

    from samestep.readers.tables.writing import claim_table, write_table
    from samestep.utils.saved import find_model, read_card

    folder = find_model(args.model)
    task = read_card(folder)["task"]
    if task not in _EMBEDDERS:
        raise UserError(f"{folder} holds a model of the {task} task. samestep embed takes: {', '.join(_EMBEDDERS)}.")
    if args.out is None:
        raise UserError("Name the table to write, such as --out embeddings.parquet.")
    out = args.out.expanduser()
    claim_table("--out", out, "embed", [*args.data, *args.labels])

    table, vectors = import_module(_EMBEDDERS[task]).embed(folder, args.data, args, args.batch_size, args.device)
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    write_table(out, table.append_column("embedding", embeddings))
    print(f"Wrote {out}: {len(vectors):,} rows, with embeddings of {vectors.shape[1]:,} numbers.", file=sys.stderr)


if __name__ == "__main__":
    run_script(main, Options)
