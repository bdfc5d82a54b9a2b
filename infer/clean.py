"""Drop the pairs that do not match, near copies and images filed under two classes, and write the rest."""

import math
import shlex
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tyro.conf import Positional

from samestep.readers.image_text.options import SourceOptions
from samestep.utils.errors import UserError
from samestep.utils.options import EmbeddingOptions, OptionGroup, option
from samestep.utils.outputs import check_replaceable, replacing_output
from samestep.utils.script import run_script
from samestep.utils.text.terminal import aligned, say

if TYPE_CHECKING:
    from samestep.readers.image_text.examples import Examples
    from samestep.readers.images.depth import Levels
    from samestep.tasks.common.dual_encoder.encoder import Encoder
    from samestep.tasks.contrastive.cleaning.report import Report
    from samestep.tasks.contrastive.cleaning.scores import PairScores


@dataclass
class _Arguments(OptionGroup):
    model: Positional[str]
    """A run folder, a saved or exported model, or a pretrained one. It should not have been trained on this data."""
    data: Positional[tuple[str, ...]]
    """Images with captions or classes, in any form that training reads. It is only read."""
    out: Path | None = None
    """The table of kept pairs: a .csv, .jsonl or .parquet file. NAME.dropped.csv and NAME.worst.png go beside it."""
    keep: float | None = option(None, above=0, most=1)
    """The share of the pairs to keep, such as 0.9. Default: a threshold from the data, which spares clean data."""


@dataclass
class Options(EmbeddingOptions, SourceOptions, _Arguments):
    """Write the pairs that are worth training on, the dropped ones with their reasons, and a sheet of the worst."""


class _Outputs(NamedTuple):
    kept: Path
    dropped: Path
    sheet: Path


def main(args: Options) -> None:
    from samestep.readers.image_text.rewriting import read_data
    from samestep.readers.tables.writing import check_table

    if args.out is None or not args.data:
        raise UserError("Name the data after the model, and the table to write, such as --out kept.csv.")
    if "{}" not in args.class_template:
        raise UserError("--class_template needs {} where the class name goes, as in 'a photo of a {}'.")
    out = args.out.expanduser()
    check_table("--out", out, "clean", args.data)
    outputs = _Outputs(out, out.with_suffix(".dropped.csv"), out.with_suffix(".worst.png"))
    check_replaceable("--out", "clean", outputs[1:], args.data)

    from samestep.tasks.contrastive.cleaning.report import Report
    from samestep.tasks.contrastive.cleaning.threshold import choose_threshold
    from samestep.tasks.contrastive.cleaning.verdicts import Reason, decide
    from samestep.tasks.contrastive.saving import open_model

    model = open_model(args.model, args.device, args.mixed_precision, args.arch)
    reading = {each.name: getattr(args, each.name) for each in fields(SourceOptions)}
    data = read_data(args.data, replace(SourceOptions(**reading), class_template="{}"))
    for note in data.notes:
        say(note, file=sys.stderr)
    scores = _score(model, data.examples, args)
    wrong, origins = scores.wrong
    threshold = choose_threshold(scores.known, wrong, origins, scores.are_margins)
    report = Report(data, scores, threshold, decide(data, scores.own, threshold.score, args.keep), args.keep)
    _write(report, outputs, model.preprocessing.white)

    for warning in report.warnings(args.model):
        say(f"warning: {warning}", file=sys.stderr)
    kept, total = len(report.verdicts.rows(Reason.KEPT)), len(data.examples) + len(data.bad)
    say(f"Kept {kept:,} of {total:,} pairs ({kept / total:.1%}) in {outputs.kept}")
    say(f"Dropped {total - kept:,}, with their scores and reasons in {outputs.dropped}")
    if counts := report.counts():
        say(aligned(counts))
    say(f"The lowest scores: {outputs.sheet}")
    flags = [f"--{name}" for name in ("bare_labels", "literal_rows") if getattr(args, name)]
    flags += ["--class_template", args.class_template] if args.class_template != "{}" else []
    say(f"Train with: samestep train contrastive {shlex.join(['--train_data', str(out), *flags])}")


def _score(model: "Encoder", examples: "Examples", args: Options) -> "PairScores":
    """A text that the model cannot read gets no score, and so stays."""
    import numpy as np

    from samestep.tasks.common.inference import batches
    from samestep.tasks.common.towers.unknown_text import unreadable, why_unreadable
    from samestep.tasks.contrastive.classes import Classes
    from samestep.tasks.contrastive.cleaning.scores import score_pairs

    classes = getattr(model, "classes", Classes())
    classes = replace(classes, template=args.class_template) if "class_template" in args.given else classes
    is_lost: list[bool] = []
    for texts in batches(examples.texts(), 4096):
        is_lost += map(set(unreadable(model.tokenizer, texts)).__contains__, texts)
    if any(is_lost):
        count, first = f"{sum(is_lost):,} of {len(examples):,} texts", examples[is_lost.index(True)].text
        if sum(is_lost) > len(examples) / 2:
            raise UserError(f"{args.model} cannot read {count}: {why_unreadable(first)}. Name a multilingual model.")
        say(f"warning: {count} get no score, and are kept: {why_unreadable(first)}.", file=sys.stderr)
    readable = np.flatnonzero(np.logical_not(is_lost))
    return score_pairs(model, examples.select(readable), classes, args.num_workers).placed(readable, len(examples))


def _write(report: "Report", outputs: _Outputs, white: "Levels") -> None:
    """All three files appear together, at the end."""
    from samestep.readers.image_text.rewriting import PairTable
    from samestep.tasks.contrastive.cleaning.verdicts import Reason
    from samestep.utils.errors import BadExample

    reasons, scores = report.verdicts.reasons, report.scores.own
    with ExitStack() as stack:
        temporary = _Outputs(*(stack.enter_context(replacing_output("--out", "clean", path)) for path in outputs))
        spools = [stack.enter_context(tempfile.TemporaryFile(dir=outputs.kept.parent)) for _ in range(2)]
        kept = PairTable(outputs.kept, spools[0])
        dropped = PairTable(outputs.dropped, spools[1], holds_images=False, added=("score", "reason", "detail"))
        for row in report.data.rows():
            if isinstance(row.example, BadExample):
                dropped.add(row, (None, str(Reason.UNUSABLE), str(row.example)))
            elif reason := reasons[row.place]:
                score = None if math.isnan(scores[row.place]) else round(float(scores[row.place]), 3)
                dropped.add(row, (score, str(Reason(reason)), report.detail(row.place)))
            else:
                kept.add(row)
        kept.write(temporary.kept)
        dropped.write(temporary.dropped)
        report.sheet(white).save(temporary.sheet)


if __name__ == "__main__":
    run_script(main, Options)
