"""Preference data: two answers to one prompt, or one answer that is rated good or bad.

A pair is a chat that ends in the chosen answer, which holds the other under "rejected". A rated answer holds "label".
What reads a row raises ValueError with the reason for skipped.csv.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samestep.readers.image_text.schema.cells import text_in
from samestep.readers.image_text.schema.chats import LABEL, REJECTED, Message, as_context, turns_in
from samestep.readers.image_text.schema.ratings import PreferenceData, is_good, pair_columns, verdict_column
from samestep.readers.image_text.schema.rows import PAIR, RATED, Example
from samestep.readers.tables.table import Cells, plain_name
from samestep.utils.errors import UserError

_SPEAKERS = re.compile(r"(?:\A|\n\n)(Human|Assistant):")  # of a transcript, as in Anthropic's HH-RLHF


@dataclass
class Preferences:
    unpairs: bool  # whether a pair gives two rated answers
    answers: Sequence[str] = ()  # chosen and rejected; two rivals; or only rejected, beside the row's usual answer
    verdict: str | None = None  # names the better of two rivals or, without any, rates the row's answer

    @classmethod
    def choose(cls, file: str, names: Sequence[str], objective: str, chosen: str | None) -> "Preferences":
        """`chosen` is the column that the user has named as the text."""
        better, worse, rivals, winners = pair_columns(names)
        if worse:
            return cls(objective == "kto", [*([chosen] if chosen in names else better[:1]), worse[0]])
        if len(rivals) == 2 and len(winners) == 1:
            return cls(objective == "kto", rivals, winners[0])
        verdict = verdict_column(names)
        if verdict and objective == "kto":
            return cls(True, (), verdict)
        found = ", ".join(names)
        if verdict:
            raise PreferenceData(
                f"--objective {objective} needs pairs in the columns chosen and rejected, and {file} has none (found: "
                f"{found}). If '{verdict}' rates each answer as good or bad, pass --objective kto."
            )
        wanted = "a column label that is true or false, or " * (objective == "kto") + "the columns chosen and rejected"
        raise UserError(
            f"--objective {objective} needs {wanted}, which {file} lacks (found: {found}). To learn its answers as "
            "they are, leave out --objective."
        )

    @property
    def used(self) -> list[str]:
        return [*self.answers, *filter(None, [self.verdict])]

    @property
    def roles(self) -> dict[str, str | None]:
        if self.answers and self.verdict:
            return {"other text": self.answers[1], "winner": self.verdict}
        return {"rejected": self.answers[-1]} if self.answers else {"label": self.verdict}

    def rate(self, example: Example, cells: Cells) -> Example:
        assert self.verdict is not None
        return _ending_in(example, RATED, {LABEL: is_good(self.verdict, cells.get(self.verdict))})

    def examples(
        self, cells: Cells, asked: list[Message], usual: Any, has_image: bool, read: Callable[[Any], Example]
    ) -> list[Example]:
        """Of a row with two answers. `asked` are the turns of its prompt, and `usual` is its ordinary answer."""
        first, second = (usual, *map(cells.get, self.answers))[-2:]
        if self.verdict and self._winner(cells) == self.answers[1]:
            first, second = second, first
        if not asked and isinstance(first, str) and isinstance(second, str) and not turns_in(first):
            asked, first, second = _implied_prompt(first, second, has_image)
        is_answered = len(self.answers) == 1 and usual is None  # the chat itself ends in the chosen answer
        chosen = read(asked if is_answered else _continued(asked, first))
        rejected = read(_continued(asked[:-1] if is_answered else asked, second))
        *before, answer = as_context(chosen.messages)
        *others, rival = as_context(rejected.messages)
        if before != others or chosen.images != rejected.images:
            raise ValueError("its chosen and rejected chats differ before their last answer, and only that is compared")
        if answer == rival:
            raise ValueError("its chosen and rejected answers are the same")
        if self.unpairs:
            return [_ending_in(chosen, RATED, {LABEL: True}), _ending_in(rejected, RATED, {LABEL: False})]
        return [_ending_in(chosen, PAIR, {REJECTED: rejected.messages[-1]})]

    def _winner(self, cells: Cells) -> str:
        """`a`, `model_a` and `response_a` all name the column response_a."""
        said = text_in(cells.get(self.verdict or "")).lower()
        for name in self.answers:
            if re.fullmatch(rf"(\w*[_ ]|model|response)?{plain_name(name)[-1]}", said):
                return name
        raise ValueError(f"its {self.verdict} '{said[:40]}' names neither {' nor '.join(self.answers)}")


def _ending_in(example: Example, kind: str, marks: Message) -> Example:
    *before, answer = example.messages
    return example.with_chat([*as_context(before), answer | marks])._replace(kind=kind)


def _continued(asked: list[Message], cell: Any) -> list[Message]:
    """A cell holds an answer's text, its message, or the chat from its start."""
    turns = turns_in(cell) or [{"role": "assistant", "content": cell}]
    speakers = {str(turn.get("role") or turn.get("from")).lower() for turn in turns[:-1]}
    if speakers.isdisjoint(("user", "human")):
        return asked + turns
    has_system = bool(asked) and asked[0].get("role") == "system" and "system" not in speakers
    return asked[:has_system] + turns


def _implied_prompt(first: str, second: str, has_image: bool) -> tuple[list[Message], Any, Any]:
    """Of two texts without a prompt: transcripts, captions, or texts that begin with it."""
    if _SPEAKERS.match(first.lstrip()) and _SPEAKERS.match(second.lstrip()):
        return [], _transcript(first), _transcript(second)
    if has_image:
        return [{"role": "user", "content": ""}], first, second
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    # Up to the last whole word that both go on from.
    prompt = shared.rpartition(" ")[0] if " " in shared else shared
    if not prompt.strip():
        raise ValueError("it has no prompt, and its two answers do not begin with one")
    return [{"role": "user", "content": prompt}], first[len(prompt) :], second[len(prompt) :]


def _transcript(text: str) -> list[Message]:
    _, *pieces = _SPEAKERS.split(text.lstrip())
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]
