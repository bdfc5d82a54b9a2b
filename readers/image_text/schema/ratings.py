"""Columns that mark a text as one to avoid. Such data is for preference tuning, and plain training must not learn it.

`refuse_pairs` and `Ratings` find it. All that is refused for it is raised as `PreferenceData`.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from samestep.readers.tables.table import Cells, plain_name
from samestep.utils.errors import UserError

_ANSWER = "(response|answer|completion|output|messages?|caption|text)?s?"
_CHOSEN = re.compile(f"{_ANSWER}(chosen|preferred|winning){_ANSWER}")
_REJECTED = re.compile(f"{_ANSWER}(rejected|nonpreferred|dispreferred|losing){_ANSWER}")
_RIVAL = re.compile("(response|answer|completion|output|conversation)[ab12jk0]")
_VERDICT = re.compile("(human)?(winner|preference|preferred|better).*")
# A false value marks the row as bad, and for the second kind a true one does.
_GOOD = re.compile("label|ktotag|(is)?(correct|good|accepted|approved|desirable|chosen|preferred|helpful|match(ed)?)")
_BAD = re.compile("(is)?(rejected|bad|wrong|incorrect|hallucinated|hallucination)")
_OPINION = re.compile("(user|human)?(feedback|vote|thumbs?|verdict|judge?ment|review|rating)(status)?")
_SCALE = re.compile("(user|human|overall|quality|sample|loss)?(rating|score|reward)|stars|(sample|loss)weight|quality")
_NO, _YES = ("false", "no"), ("true", "yes")
_BAD_WORDS = re.compile(
    "bad|wrong|incorrect|reject(ed)?|undesirable|dislike|(thumbs?)?down(vote)?|\N{THUMBS DOWN SIGN}"
)
_GOOD_WORDS = re.compile("good|correct|accept(ed)?|chosen|desirable|like|(thumbs?)?up(vote)?|\N{THUMBS UP SIGN}")
_LOW = 0.4  # of the highest rating: one or two stars of five
_TURN_OFF = "To learn every row as it is written, add --literal_rows."


class PreferenceData(UserError):
    """The data has answers to avoid."""


@dataclass
class Ratings:
    file: str
    is_asked: bool  # Beside a caption and not an answer, a score or a label of 0 is more likely about the picture.
    used: list[str]  # the columns that may rate a row
    taken: Sequence[str]  # those that have another role
    _lowest: dict[str, tuple[float, int]] = field(default_factory=dict)  # by column: the value and its row
    _highest: dict[str, float] = field(default_factory=dict)

    @classmethod
    def choose(cls, file: str, unused: Sequence[str], taken: Sequence[str], is_asked: bool) -> "Ratings":
        return cls(file, is_asked, list(filter(_may_rate, unused)), taken)

    def check_messages(self, turns: Any, number: int) -> None:
        for turn in turns if isinstance(turns, list) else []:
            if isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() not in ("user", "human"):
                # A message's weight leaves it out of the loss, so that needs no refusal.
                self.check({key: value for key, value in turn.items() if key != "loss_weight"}, number)

    def check(self, cells: Cells, number: int) -> None:
        for name, cell in cells.items():
            if cell is None or isinstance(cell, dict | list) or name in self.taken or not _may_rate(name):
                continue
            if self._marks_as_bad(plain_name(name), cell):
                self._refuse(name, cell, number)
            if self.is_asked and (value := _number(cell)) is not None:
                self._lowest[name] = min(self._lowest.get(name, (value, number)), (value, number))
                self._highest[name] = max(self._highest.get(name, value), value)

    def finish(self) -> None:
        """A number is low only beside the others."""
        for name, (lowest, number) in self._lowest.items():
            highest = self._highest[name]
            is_binary = _GOOD.fullmatch(plain_name(name)) and lowest <= 0 and highest == 1
            is_scale = _SCALE.fullmatch(plain_name(name)) or _OPINION.fullmatch(plain_name(name))
            if is_binary or (is_scale and lowest < highest and lowest <= max(_LOW * highest, 0)):
                self._refuse(name, f"{lowest:g}", number, f", where others have {highest:g}")

    def _marks_as_bad(self, name: str, cell: Any) -> bool:
        word = plain_name(str(cell))
        if name == "label":  # `no` and `bad` may be classes
            return word == "false" or (self.is_asked and word in ("rejected", "undesirable", "incorrect", "bad"))
        if _BAD.fullmatch(name):
            return word in _YES or _number(cell) == 1
        if _GOOD.fullmatch(name):
            return word in _NO or _number(cell) == 0
        return self.is_asked and (word == "false" or bool(_BAD_WORDS.fullmatch(word)))

    def _refuse(self, name: str, cell: Any, number: int, remark: str = "") -> None:
        value = str(cell).lower() if isinstance(cell, bool) else str(cell)[:40]
        raise PreferenceData(
            f"{self.file} (row {number}) has '{name}': {value}{remark}, which marks a text to avoid, as in unpaired "
            "preference data. Remove the rows that are marked, or have `train vlm` learn from them with --objective "
            f"kto, which takes a column label that is true or false. {_TURN_OFF}"
        )


def refuse_pairs(file: str, names: Sequence[str]) -> None:
    chosen, rejected, rivals, verdicts = pair_columns(names)
    if pair := [*chosen, *rejected] if rejected else [*rivals, *verdicts]:
        raise PreferenceData(
            f"{file} holds preference pairs ({', '.join(pair)}), which `train vlm` learns from with --objective dpo "
            "(or simpo, or kto). To learn only the better answers, name their column with --text_column."
        )


def pair_columns(names: Sequence[str]) -> tuple[list[str], list[str], list[str], list[str]]:
    """Those of chosen and of rejected answers, or else of rivals and of their winner.

    As TRL's chosen and rejected, ms-swift's rejected_response, or an arena's response_a, response_b and winner.
    """
    chosen, rejected, rivals, verdicts = (
        [name for name in names if pattern.fullmatch(plain_name(name))]
        for pattern in (_CHOSEN, _REJECTED, _RIVAL, _VERDICT)
    )
    if rejected and (chosen or plain_name(rejected[0]) != "rejected"):  # by itself, that is a flag
        return chosen, rejected, [], []
    return ([], [], rivals, verdicts) if len(rivals) > 1 and verdicts else ([], [], [], [])


def verdict_column(names: Sequence[str]) -> str | None:
    """The one that says whether a row's answer is good."""
    found = (name for pattern in (_GOOD, _BAD, _OPINION) for name in names if pattern.fullmatch(plain_name(name)))
    return next(found, None)


def is_good(column: str, cell: Any) -> bool:
    """Raises ValueError with the reason for skipped.csv."""
    word, number = plain_name(str(cell)), _number(cell)
    if word in (*_YES, *_NO) or number in (1, 0, -1):
        return (word in _YES or number == 1) != bool(_BAD.fullmatch(plain_name(column)))
    if _GOOD_WORDS.fullmatch(word) or _BAD_WORDS.fullmatch(word):
        return bool(_GOOD_WORDS.fullmatch(word))
    raise ValueError(f"its {column} is '{'' if cell is None else str(cell)[:40]}', and not true or false")


@lru_cache(maxsize=4096)
def _may_rate(name: str) -> bool:
    return any(pattern.fullmatch(plain_name(name)) for pattern in (_GOOD, _BAD, _OPINION, _SCALE))


def _number(cell: Any) -> float | None:
    try:
        return float(cell) if math.isfinite(float(cell)) else None
    except (TypeError, ValueError, OverflowError):
        return None
