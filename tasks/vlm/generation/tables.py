"""Answering each row of a table, in batches that are kept as they are finished."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import pyarrow as pa
import xxhash
from torch import nn
from tqdm import tqdm

from samestep.readers.image_text.detection.records import Box
from samestep.readers.image_text.questions import Questions
from samestep.readers.image_text.schema.rows import GROUNDED, Example
from samestep.readers.tables.table import plain_name
from samestep.readers.tables.writing import write_table
from samestep.tasks.common.inference import batches
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.data.batches import Prompt
from samestep.tasks.vlm.data.formats import UnfitChat, describe_processor
from samestep.tasks.vlm.detection.boxes import find_boxes, resizing
from samestep.tasks.vlm.detection.display import as_json
from samestep.tasks.vlm.detection.examples import BoxWriter
from samestep.tasks.vlm.generation.confidence import confident_boxes
from samestep.tasks.vlm.generation.decoding import Generates, Sampling, generate_answers, prompt_for
from samestep.utils.errors import BadExample, UserError
from samestep.utils.journal import Journal
from samestep.utils.text.terminal import harmless

_BATCHES_SORTED_TOGETHER = 16  # so that a batch's prompts are of like length, and little is padding
_MOST_WARNINGS = 20


@dataclass
class Answering:
    """An answer is kept under a digest of what was asked, so a row that is edited is answered again, and no other."""

    model: Generates
    batch_size: int
    journal: Journal
    keys: list[str] = field(default_factory=list)  # of each row
    faults: dict[int, BadExample] = field(default_factory=dict)  # by the row's position
    unasked: int = 0  # rows with no question of their own

    def run(self, questions: Questions) -> list[dict[str, Any]]:
        """Write the journal's output. Returns the new cells of each row."""
        out, stamp = self.journal.output, questions.stamp()
        if changes := self.journal.begin(self._settings()):
            _say(f"The answers in {out} will be replaced: {'; '.join(changes)}.")
        earlier = set(self.journal.results)
        total = sum(1 for _ in questions.open().rows)
        with tqdm(total=total, unit=" rows", leave=False, disable=None) as progress:
            for rows in batches(enumerate(questions), self.batch_size * _BATCHES_SORTED_TOGETHER):
                window = self._readable(rows)
                for group in batches(self._unanswered(window), self.batch_size):
                    answers = generate_answers(self.model, group, self.batch_size)
                    done = ((prompt.number, answer) for prompt, answer in zip(group, answers, strict=True))
                    self.journal.add({self.keys[row]: self._cells(window[row], answer) for row, answer in done})
                    progress.update(len(group))
                progress.update(len(self.keys) - progress.n)
        if len(self.faults) == total:
            raise UserError(f"No row can be answered. {self.faults.get(0, 'The table has none.')}")
        if questions.stamp() != stamp:
            raise UserError(f"{questions.columns.file} has changed meanwhile. Run again: the answers so far are kept.")
        source = questions.open()
        added = self._columns(source.columns)
        with self.journal.finishing("caption") as staged:
            names = write_table(staged, added, source)
        if self.unasked:
            _say(f"Rows without a question: {self.unasked:,}. They were asked {self.model.prompting.prompt!r}.")
        kept = sum(key in earlier for key in self.keys)
        _say(
            f"Wrote {out}: {total - len(self.faults):,} answers in the column '{names[0]}'"
            + (f", {kept:,} of them from an earlier run." if kept else ".")
            + (f" Rows without one: {len(self.faults):,}, with the reason in '{names[-1]}'." if self.faults else "")
        )
        return list(added.to_pylist())

    def _settings(self) -> dict[str, Any]:
        """All that decides an answer, besides its row."""
        processing = describe_processor(self.model.processor)
        flags = asdict(self.model.prompting) | asdict(self.model.sampling or Sampling(0.0))
        return {
            "the model": model_digest(cast(nn.Module, self.model)),
            "the image size or the chat template": xxhash.xxh3_128_hexdigest(processing.encode()),
            **{f"--{name}": value for name, value in flags.items()},
        }

    def _readable(self, rows: list[tuple[int, Example | BadExample]]) -> dict[int, Example]:
        readable = {}
        for position, example in rows:
            self.keys.append("")
            try:
                if isinstance(example, BadExample):
                    raise example
                self.keys[position] = self._key(position, example)
                readable[position] = example
                self.unasked += not example.prompt
            except BadExample as bad:
                self._leave_out(position, bad)
        return readable

    def _unanswered(self, window: dict[int, Example]) -> Iterator[Prompt]:
        asked: set[str] = set()
        for position, example in sorted(window.items(), key=lambda row: (len(row[1].images), len(row[1].context))):
            if self.keys[position] in self.journal.results or self.keys[position] in asked:
                continue
            try:
                prompt = self._prompt(position, example)
            except BadExample as bad:
                self._leave_out(position, bad)
            else:
                asked.add(self.keys[position])
                yield prompt

    def _key(self, position: int, example: Example) -> str:
        """Equal rows share a greedy answer, and each gets a sample of its own."""
        with example.traced():
            images = [xxhash.xxh3_128_hexdigest(image.read_bytes()) for image in example.images]
        asked = [example.messages[:-1], images, position if self.model.sampling else None]
        return xxhash.xxh3_128_hexdigest(json.dumps(asked).encode())

    def _prompt(self, position: int, example: Example) -> Prompt:
        try:
            prompt = _ask(self.model, example)
        except UnfitChat as error:
            raise BadExample(example.file, str(error), example.row) from None
        if len(prompt.ids) >= self.model.max_positions:
            reason = f"its {len(prompt.ids):,} tokens fill the model's {self.model.max_positions:,} positions"
            raise BadExample(example.file, reason, example.row)
        prompt.number = position
        return prompt

    def _cells(self, example: Example, answer: str) -> dict[str, Any]:
        if not (boxes := boxes_in(self.model, example, answer)):
            return {"answer": answer}
        size = _last_size(example)
        return {"answer": answer, "boxes": [as_json(box, size) for box in boxes]}

    def _leave_out(self, position: int, bad: BadExample) -> None:
        self.faults[position] = BadExample(bad.file, bad.reason, bad.row)  # a traceback would keep its image alive
        if len(self.faults) <= _MOST_WARNINGS:
            _say(f"warning: no answer for {bad}")

    def _columns(self, own: list[str]) -> pa.Table:
        """The columns of boxes and of errors are there only if some row has one."""
        rows = [self.journal.results.get(key) for key in self.keys]
        columns = {"answer": [row and row["answer"] for row in rows]}
        if any(row and "boxes" in row for row in rows):
            columns["boxes"] = [row and row.get("boxes", []) for row in rows]
        if self.faults:
            faults = map(self.faults.get, range(len(self.keys)))
            columns["error"] = [bad and f"row {bad.row}: {bad.reason}" for bad in faults]
        taken = set(map(plain_name, own))
        return pa.table({f"model_{name}" if name in taken else name: each for name, each in columns.items()})


def boxes_in(model: Generates, example: Example, answer: str) -> list[Box]:
    """In the model's own convention, and on the example's last image."""
    if not example.images or next(find_boxes(answer, model.prompting.box_format), None) is None:
        return []
    return next(confident_boxes(model, [(_ask(model, example), answer, _last_size(example))], 1))


def _ask(model: Generates, example: Example) -> Prompt:
    if example.kind == GROUNDED:
        format = model.prompting.box_format
        example = BoxWriter(format, resizing(format, model.processor)).written(example, _last_size(example))
    return prompt_for(model, example.messages[:-1], model.format.open_images(example, model.prompting.white))


def _last_size(example: Example) -> tuple[int, int]:
    return example.open(None, len(example.images) - 1).size


def _say(message: str) -> None:
    tqdm.write(harmless(message, sys.stderr), file=sys.stderr)
