"""Scores of answers that should be JSON: how many parse, and how many have each field right."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from samestep.tasks.vlm.metrics.intervals import Draws
from samestep.tasks.vlm.metrics.text import normalised

_MOST_FIELDS = 50  # an object whose keys are data, such as a count for each word, has any number
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def json_scores(
    answers: Sequence[str], references: Sequence[Sequence[str]], draws: Draws | None = None
) -> dict[str, float]:
    """Over the answers with a JSON object or list among their references. Without any, there are no scores."""
    scored, valid, equal = [], [], []
    right: dict[str, list[tuple[int, bool]]] = defaultdict(list)  # by field: each answer's number, and its mark
    for index, (text, texts) in enumerate(zip(answers, references, strict=True)):
        wanted = [value for value in map(_parse, texts) if value is not None]
        if not wanted:
            continue
        answer = _parse(text)
        scored.append(index)
        valid.append(answer is not None)
        equal.append(answer in wanted)
        given = dict(_fields(answer))
        marks = [
            {path: path in given and given[path] == value for path, value in _fields(reference)} for reference in wanted
        ]
        for path, is_right in max(marks, key=lambda each: fmean(each.values() or [0])).items():
            right[re.sub(r"[^\w.-]+", "_", ".".join(path))].append((index, is_right))
    if not valid:
        return {}
    all_draws = draws or Draws.unused(len(answers))

    def share(name: str, marks: list[tuple[int, bool]]) -> dict[str, float]:
        return all_draws.of([index for index, _ in marks]).mean(name, [mark for _, mark in marks])

    scores = all_draws.of(scored).mean("json_valid", valid) | all_draws.of(scored).mean("json_match", equal)
    if right:
        scores |= share("json_fields", [mark for marks in right.values() for mark in marks])
    for name in sorted(right, key=lambda name: -len(right[name]))[:_MOST_FIELDS]:
        scores |= share(f"field_{name}", right[name])
    return scores


def _parse(text: str) -> Any:
    """The object or list that all of `text` is, in Markdown's fence or bare, or else None."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=_refuse)
        return _comparable(value) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is Python's, and not JSON")


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_comparable(each) for each in value]
    if isinstance(value, bool):
        return (value, "bool")  # True equals 1 in Python
    return normalised(value) if isinstance(value, str) else value


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """An object inside an object is its fields. A list is one value."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _fields(each, (*path, key))
    elif path:
        yield path, value
