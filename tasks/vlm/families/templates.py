"""What a chat template takes beside texts: tools, their calls and results, reasoning, and the date."""

import json
import re
from collections.abc import Callable
from datetime import date

from samestep.readers.image_text.schema.chats import Message, text_message
from samestep.readers.image_text.schema.tools import CALLS, REASONING, TOOLS, with_strings

PROBE = "PROBED"
_TRAINING_DATE = date(2024, 7, 26)  # which Llama's templates write where they have no clock
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def extras_of(message: Message, marked: Callable[[str], str]) -> Message:
    """What a template gets of a message, beside its role and content."""
    extras = {key: message[key] for key in (CALLS, REASONING, "name", "tool_call_id") if key in message}
    return dict(with_strings(extras, marked))


def probe_for(extra: str) -> list[Message]:
    """A chat whose text has `PROBE` only if the template writes this extra."""

    def word(of: str) -> str:
        return PROBE if of == extra else "other"

    number = "abcdefghi"  # Mistral's templates want nine letters
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"name": "look", "description": word(TOOLS), "parameters": parameters | {"required": ["key"]}}
    call = {"id": number, "type": "function", "function": {"name": "look", "arguments": {"key": word(CALLS)}}}
    asked = text_message("user", "?") | {TOOLS: [{"type": "function", "function": tool}]}
    calling = text_message("assistant", "") | {CALLS: [call]}
    result = text_message("tool", word("tool")) | {"name": "look", "tool_call_id": number}
    return {TOOLS: [asked], CALLS: [asked, calling], "tool": [asked, calling, result]}[extra]


def with_fixed_date(template: str) -> str:
    return _TODAY.sub(lambda call: json.dumps(_TRAINING_DATE.strftime(call[2])), template)
