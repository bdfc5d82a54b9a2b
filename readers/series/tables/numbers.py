"""Columns of numbers, however their decimals, thousands and gaps are written."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samestep.readers.series.signal.recording import MISSING, Array
from samestep.utils.errors import UserError

NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # a fraction or a thousand
# What only a writer with this decimal mark produces, once the cells that read both ways are set aside.
_PROOF = {
    "comma": r"^[-+]?((\d*|\d{1,3}(\.\d{3})+),\d+(e[-+]?\d+)?|\d{1,3}(\.\d{3}){2,})$",
    "point": r"^[-+]?((\d*|\d{1,3}(,\d{3})+)\.\d+(e[-+]?\d+)?|\d{1,3}(,\d{3}){2,})$",
}
_GROUPED = {"comma": r"^[-+]?\d{1,3}(\.\d{3})+(,\d*)?$", "point": r"^[-+]?\d{1,3}(,\d{3})+(\.\d*)?$"}


class Numbers(NamedTuple):
    values: Array  # float64, NaN where a cell is missing or unreadable
    unreadable: Array  # bool

    @property
    def is_text(self) -> bool:
        return bool(self.unreadable.sum() > np.isfinite(self.values).sum())


def read_numbers(columns: dict[str, Any], decimal: str, delimiter: str, file: str) -> dict[str, Numbers]:
    """Columns of one file are read together, because one of them may decide what the others' commas mean."""
    if decimal != "comma" and all(plain := [_cast(column) for column in columns.values()]):
        return {name: numbers for name, numbers in zip(columns, plain, strict=True) if numbers}
    texts = {name: _tidy(column) for name, column in columns.items() if _is_string(column)}
    proofs = {name: _proven_marks(text) for name, text in texts.items()}
    in_file = set().union(*proofs.values())
    found = {}
    for name, column in columns.items():
        if name not in texts:
            found[name] = _cast(column) or Numbers(np.full(len(column), np.nan), np.ones(len(column), bool))
            continue
        marks = {decimal} if decimal != "auto" else proofs[name] or in_file
        mark = min(marks) if len(marks) == 1 else _guess_mark(texts[name], delimiter, f"{file}, column {name}")
        found[name] = _parse(texts[name], mark)
    return found


def _is_string(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _cast(column: Any) -> Numbers | None:
    if _is_string(column):
        column = pc.if_else(pc.equal(column, ""), None, column)
    try:
        values = pc.cast(column, pa.float64(), safe=False).to_numpy()
    except pa.ArrowException:
        return None
    return Numbers(values, np.zeros(len(values), bool))


def _tidy(column: Any) -> Any:
    text = pc.utf8_lower(pc.fill_null(column, ""))
    text = pc.replace_substring_regex(text, "[\\s\xa0\u202f\u2009'\u2019]", "")
    text = pc.replace_substring_regex(text, "^[\N{MINUS SIGN}\N{EN DASH}]", "-")
    return pc.replace_substring_regex(text, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")


def _proven_marks(text: Any) -> set[str]:
    clear = text.filter(pc.invert(pc.match_substring_regex(text, _EITHER)))
    return {mark for mark, proof in _PROOF.items() if pc.any(pc.match_substring_regex(clear, proof)).as_py()}


def _guess_mark(text: Any, delimiter: str, place: str) -> str:
    doubtful = text.filter(pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$"))
    if len(doubtful) and delimiter != ";":
        raise UserError(
            f"{place}: {doubtful[0]} may be a fraction or a thousand. "
            "Add --decimal comma for a fraction, or --decimal point for a thousand."
        )
    return "comma" if len(doubtful) else "point"


def _parse(text: Any, mark: str) -> Numbers:
    grouped = pc.match_substring_regex(text, _GROUPED[mark])
    bare = pc.if_else(grouped, pc.replace_substring(text, "." if mark == "comma" else ",", ""), text)
    bare = pc.replace_substring(bare, ",", ".")
    readable = pc.match_substring_regex(bare, NUMBER)
    values = pc.cast(pc.if_else(readable, bare, None), pa.float64()).to_numpy()
    return Numbers(values, ~(readable.to_numpy() | pc.is_in(text, pa.array(MISSING)).to_numpy()))
