"""Caption images, answer a question about them, find things in them, or answer a table of questions."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.files import replacing_file
from samestep.utils.options import DeviceOptions, TextOptions, option
from samestep.utils.outputs import explaining_writes
from samestep.utils.script import run_script
from samestep.utils.text.terminal import one_line, say

if TYPE_CHECKING:
    from PIL.Image import Image

    from samestep.readers.image_text.questions import Questions
    from samestep.tasks.vlm.model import VisionLanguageModel

_OF_A_TABLE = ("image_column", "prompt_column", "image_root")


@dataclass
class Options(DeviceOptions, TextOptions):
    """Prints a path, a tab and the answer on each line. An answer with boxes is also drawn on a copy of its image.

    A table is written again with the answers beside its columns. After an interruption, the same command continues.
    """

    model: Positional[str]
    """A run folder, a saved model or adapter, or a vision-language model or language model on the Hub."""
    images: Positional[tuple[Path, ...]]
    """Image files or folders, or one table of questions or chats in any format that training reads.
    With none, --prompt is asked by itself."""
    prompt: str | None = None
    """A question or a task, such as 'detect cat'. Default: the prompt that the model learned captions with."""
    system: str | None = None
    """The system prompt. Default: the one that the model was saved with. '' gives none."""
    out: Path = Path("boxes")
    """The folder for images with boxes, or a .csv, .jsonl or .parquet file. For a table: NAME_answers beside it."""
    jsonl: bool = False
    """Print a JSON object for each image or row, with its boxes in pixels."""
    max_new_tokens: int | None = option(None, least=1)
    """The most tokens of an answer. Default: as in training, or 64."""
    num_beams: int | None = option(None, least=1, most=2**10, is_size=True)
    """The number of beams in beam search. Default: as in training, or 1."""
    image_size: int | None = option(None, least=1, most=2**16, is_size=True)
    """The longer side that SmolVLM sees. Smaller is faster. Default: as in training."""
    batch_size: int = option(8, least=1, is_size=True)
    """Images or rows per batch."""
    max_pixels: int | None = option(None, least=1)
    """The largest area of an image that Qwen or SmolVLM sees. Default: as in training."""
    temperature: float | None = option(None, least=0)
    """Above 0, answers are sampled at this temperature. Default: 0, or 1 with --top_p."""
    top_p: float | None = option(None, above=0, most=1)
    """Sample from the likeliest tokens that together have this probability, such as 0.9."""
    seed: int = option(0, most=math.inf)
    """With a row's or an image's position, it decides a sampled answer."""
    image_column: str | None = None
    """A table's column with each row's images. Default: file_name, image, images and the like."""
    prompt_column: str | None = None
    """A table's column with the question. Default: messages, conversations, prefix, question, prompt or instruction."""
    image_root: str | None = None
    """The folder that a table's relative paths start from. Default: the table's own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p is not None and self.temperature == 0:
            raise UserError("--top_p is for sampling, which --temperature 0 turns off. Leave out one of them.")
        if (self.temperature or self.top_p) and (self.num_beams or 1) > 1:
            raise UserError("An answer is either sampled or searched for. Leave out --num_beams.")
        if not self.images and not (self.prompt or "").strip():
            raise UserError(
                "Name the images after the model: files, a folder of them, or a table of questions. To ask a question "
                "without an image, pass --prompt."
            )
        if not self.images and (flag := next((name for name in _OF_A_TABLE if getattr(self, name)), None)):
            raise UserError(f"--{flag} is for a table, and none is named. Name it after the model, or leave that out.")
        if not self.images and self.out != Options.out:
            raise UserError("--out is for images and tables. The answer to --prompt alone is printed, so leave it out.")


def main(args: Options) -> None:
    from samestep.readers.image_text.options import PromptSourceOptions
    from samestep.readers.image_text.questions import is_table, open_questions, questions_about
    from samestep.readers.images.files import find_images
    from samestep.readers.tables.table import TABLE_SUFFIXES

    named, out = [path.expanduser() for path in args.images], args.out.expanduser()
    columns = {name: getattr(args, name) for name in _OF_A_TABLE}
    if not named:
        _answer_prompt(args)
    elif table := next(filter(is_table, named), None):
        if len(named) > 1:
            raise UserError(f"{table} is a table. Name one table alone, or only images.")
        questions = open_questions(table, PromptSourceOptions(encoding=args.encoding, **columns))
        _answer_table(args, questions, _table_output(table, out))
    elif unused := next((name for name in columns if columns[name]), None):
        raise UserError(f"--{unused} is for a table, and {named[0]} is none. Name the table, or leave it out.")
    elif out.suffix.lower() in TABLE_SUFFIXES and not out.is_dir():
        _answer_table(args, questions_about(find_images(named)), out)
    else:
        paths = find_images(named)
        with _open_model(args) as model:
            _answer_images(args, model, paths)


@contextmanager
def _open_model(args: Options) -> Iterator["VisionLanguageModel"]:
    from samestep.tasks.common.inference import autocast, pick_device
    from samestep.tasks.vlm.generation.decoding import Sampling
    from samestep.tasks.vlm.saving import open_model

    device = pick_device(args.device)
    model = open_model(args.model, args.image_size).to(device).eval()
    if args.max_pixels and (warning := model.limit_pixels(args.max_pixels)):
        say(f"warning: {warning}", file=sys.stderr)
    model.prompting.max_new_tokens = args.max_new_tokens or model.prompting.max_new_tokens
    model.prompting.num_beams = args.num_beams or model.prompting.num_beams
    model.prompting.system = model.prompting.system if args.system is None else args.system
    if args.temperature or args.top_p:
        model.sampling = Sampling(args.temperature or 1.0, args.top_p or 1.0, args.seed)
    with autocast(args.mixed_precision, device):
        yield model


def _answer_prompt(args: Options) -> None:
    with _open_model(args) as model:
        (answer,) = model.answer(None, args.prompt or "")
    say(json.dumps({"prompt": args.prompt, "answer": answer}) if args.jsonl else answer)


def _table_output(table: Path, out: Path) -> Path:
    """By default beside the table, where its relative paths still hold."""
    from samestep.readers.tables.workbooks import is_workbook
    from samestep.utils.text.compression import inner_suffix

    is_arrow = table.is_dir() or table.suffix.lower() == ".arrow"
    suffix = ".parquet" if is_arrow else ".csv" if is_workbook(table) else inner_suffix(table)
    name = f"{table.resolve().name if table.is_dir() else table.stem.removesuffix(suffix)}_answers{suffix}"
    if out == Options.out:
        return (table.resolve() if table.is_dir() else table).with_name(name)
    return out / name if out.is_dir() or not out.suffix else out


def _answer_table(args: Options, questions: "Questions", out: Path) -> None:
    from samestep.readers.image_text.schema.cells import text_in
    from samestep.readers.tables.writing import check_table
    from samestep.utils.journal import open_journal

    check_table("--out", out, "caption", questions.files)
    if questions.layout:
        say(f"{questions.columns.file}: {questions.layout}", file=sys.stderr)
    with open_journal(out) as journal:
        from samestep.tasks.vlm.generation.tables import Answering

        with _open_model(args) as model:
            model.prompting.prompt = model.prompting(text_in(args.prompt))
            rows = Answering(model, args.batch_size, journal).run(questions)
    for cells in rows if args.jsonl else ():
        say(json.dumps(cells))


def _answer_images(args: Options, model: "VisionLanguageModel", paths: list[Path]) -> None:
    from samestep.readers.image_text.schema.cells import text_in
    from samestep.readers.image_text.schema.rows import Example
    from samestep.readers.images.files import ImageRef, open_image
    from samestep.tasks.common.inference import batches, readable_images
    from samestep.tasks.vlm.detection.display import draw_boxes
    from samestep.tasks.vlm.generation.tables import boxes_in

    for number, group in enumerate(batches(readable_images(paths)[0], args.batch_size)):
        answers = model.answer(group, args.prompt or "", args.batch_size, number * args.batch_size)
        for path, answer in zip(group, answers, strict=True):
            line: dict[str, object] = {"image": str(path), "answer": answer}
            if boxes := boxes_in(model, Example(ImageRef.of(path), answer, text_in(args.prompt)), answer):
                image = open_image(path, white=model.prompting.white)
                drawn = _save(draw_boxes(image, boxes), args.out, path.stem)
                found = [{"label": box.label, "box": box.pixels(image.size)} for box in boxes]
                line |= {"boxes": found, "confidences": [box.confidence for box in boxes], "picture": str(drawn)}
                say(f"Boxes: {drawn}", file=sys.stderr)
            say(json.dumps(line) if args.jsonl else f"{one_line(path)}\t{one_line(answer)}", flush=True)


def _save(image: "Image", folder: Path, stem: str) -> Path:
    names = (folder.expanduser() / f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in count(1))
    with explaining_writes("--out", folder):
        target = next(name for name in names if not os.path.lexists(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(target) as temporary:
            image.save(temporary)
    return target


if __name__ == "__main__":
    run_script(main, Options)
