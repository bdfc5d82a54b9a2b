"""A model's system prompt: which one it is saved with, and a chat template that gives it by default."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from samestep.readers.image_text.schema.chats import system_of
from samestep.readers.image_text.schema.rows import Example

_START = (
    "{#- The system prompt of this model's training, for a chat that has none. -#}"
    "{%- if messages[0]['role'] != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': [{'type': 'text', 'text': "
)
_END = "}]}] + messages | list -%}{%- endif -%}{{- '' }}"
_DEFAULT = re.compile(rf'{re.escape(_START)}("(?:[^"\\]|\\.)*"){re.escape(_END)}')


def count_systems(examples: Iterable[Example]) -> Counter[str]:
    """The empty text counts the examples without one."""
    return Counter(system_of(each.messages) if '"system"' in each.chat[:20] else "" for each in examples)


def with_default_system(template: str, system: str) -> str:
    return f"{_START}{json.dumps(system, ensure_ascii=False)}{_END}{template}" if system else template


def without_default_system(template: str) -> tuple[str, str]:
    """The template and the system prompt that `with_default_system` was given."""
    match = _DEFAULT.match(template)
    return (template[match.end() :], json.loads(match[1])) if match else (template, "")


def quoted(system: str) -> str:
    return repr(system if len(system) <= 60 else f"{system[:57]}...")
