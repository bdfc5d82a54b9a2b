"""Tools, their calls and results, and reasoning, as OpenAI, Anthropic, LLaMA-Factory and ms-swift write them.

All become what transformers' chat templates take. Each function raises ValueError with the reason for skipped.csv.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from samestep.readers.io.paths import printable

Turn = dict[str, Any]
# Keys of a message. The chat's first user's turn holds its tools, and the other two belong to an answer.
TOOLS, CALLS, REASONING = "tools", "tool_calls", "reasoning_content"
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_RESULT_KEYS = ("name", "tool_call_id")
CALLERS = ("function_call", "tool_call")
_TAGGED_CALL = re.compile(r"(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>)?", re.DOTALL)


class Reading(NamedTuple):
    reasoning: bool = True  # whether an answer's is read
    drops_nulls: bool = False  # for a table in Arrow's format


def describes_tools(cell: Any) -> bool:
    """A column named tools may as well list hammers."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) or (isinstance(first, str) and bool(re.match(r"""[\s\["']*\{""", first)))


def openai_turns(turns: Sequence[Turn]) -> list[Turn]:
    """With calls and reasoning beside an answer's content, and each result in a turn of its own."""
    found: list[Turn] = []
    for turn in turns:
        key = "content" if "content" in turn else "value"
        if _speaker(turn) not in CALLERS:
            found += _without_parts(turn, key) if isinstance(turn.get(key), list) else [turn]
            continue
        calls, reasoning = turn.get(key), None
        if isinstance(calls, str) and (tagged := _TAGGED_CALL.fullmatch(calls.strip())):
            reasoning, calls = tagged.groups()
        # ms-swift gives each call a turn, after the one with the answer's text.
        answer = found.pop() if found and _speaker(found[-1]) in ("assistant", "gpt") else {}
        own = {name: value for name, value in turn.items() if name not in (key, "from")} | {"role": "assistant"}
        own[CALLS] = [*_listed(answer.get(CALLS)), *_listed(calls)]
        found.append(answer | own | ({REASONING: reasoning} if reasoning else {}))
    return found


def take_extras(turn: Turn, role: str, reading: Reading) -> Turn:
    """What a message of this role holds beside its content. Those keys are removed from `turn`."""
    if role == "tool":
        return {key: printable(str(turn.pop(key))) for key in _RESULT_KEYS if key in turn}
    if role != "assistant":
        return {}
    thoughts = [turn.pop(key) for key in _REASONING_KEYS if reading.reasoning and isinstance(turn.get(key), str)]
    calls = [*_listed(turn.pop(CALLS, None)), *_listed(turn.pop("function_call", None))]
    extras = {
        REASONING: next((printable(each.strip()) for each in thoughts if each.strip()), ""),
        CALLS: [_call(each, reading.drops_nulls) for each in calls],
    }
    return {key: value for key, value in extras.items() if value}


def read_tools(cell: Any, drops_nulls: bool) -> list[Turn]:
    """Each as {"type": "function", "function": {"name": ..., "parameters": ...}}."""
    tools = []
    for tool in _listed(cell):
        function = dict(_function(_cleaned(tool, drops_nulls), "a tool"))
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _cleaned(function["parameters"], drops_nulls)
        function.pop("type", None)
        tools.append({"type": "function", "function": function})
    return tools


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with each of its strings changed."""
    if isinstance(value, dict):
        return {change(str(key)): with_strings(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [with_strings(each, change) for each in value]
    return value if value is None or isinstance(value, int | float) else change(str(value))


def _speaker(turn: Turn) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _without_parts(turn: Turn, key: str) -> Iterator[Turn]:
    """Anthropic's calls, results and reasoning are parts of a content."""
    is_asked, rest, has_results = _speaker(turn) in ("user", "human"), [], False
    turn = dict(turn)
    for part in turn[key]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_result" and is_asked:
            has_results = True
            answered = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            yield {"role": "tool", "content": part.get("content"), **answered}
        elif kind in ("tool_use", "tool_call") and not is_asked:
            turn[CALLS] = [*_listed(turn.get(CALLS)), part]
        elif kind in ("thinking", "reasoning") and not is_asked:
            turn[REASONING] = f"{turn.get(REASONING, '')}\n{part.get(kind) or part.get('text') or ''}"
        else:
            rest.append(part)
    if rest or not has_results:
        yield turn | {key: rest}


def _call(call: Any, drops_nulls: bool) -> Turn:
    call = _cleaned(call, drops_nulls)
    function = _function(call, "a tool call")
    given: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    # OpenAI writes the arguments as a text, and templates take an object.
    if not isinstance(arguments := _cleaned(given, drops_nulls=False), dict):
        raise ValueError(f"the arguments of its call of {function['name'][:40]} are not a JSON object")
    named = {"id": str(call["id"])} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _function(described: Any, what: str) -> Turn:
    function = described.get("function") or described if isinstance(described, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"{what} is not an object with the function's name")
    return function


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str):  # its nulls are meant, so each object stays a text until `_cleaned` has it
        parsed = _parsed(cell) if cell.strip() else None
        return [each if isinstance(each, str) else json.dumps(each) for each in _listed_once(parsed)]
    return _listed_once(cell)


def _listed_once(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _cleaned(value: Any, drops_nulls: bool) -> Any:
    """Arrow gives each object the keys of all others in its column, with null for those that it lacks."""
    try:
        if isinstance(value, str):
            return with_strings(_parsed(value), printable)
        return with_strings(_without_nulls(value) if drops_nulls else value, printable)
    except RecursionError:
        raise ValueError("a tool or its call is nested too deeply") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"a tool or its call is not valid JSON: {printable(text[:60])}") from None
