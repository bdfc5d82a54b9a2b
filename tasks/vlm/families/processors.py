"""A chat model's processor: loading it with or without torchvision, and a default system prompt in its template."""

import json
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.video_processing_auto import get_video_processor_config
from transformers.utils import is_torchvision_available

from samestep.tasks.common.pretrained import load_pretrained, name_and_revision
from samestep.utils.errors import UserError

_VIDEO = "video_processor"
_START = (
    "{#- The system prompt of this model's training, for a chat that has none. -#}"
    "{%- if messages[0]['role'] != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': "
)
_PART_START, _PART_END = "[{'type': 'text', 'text': ", "}]"
_END = "}] + messages | list -%}{%- endif -%}{{- '' }}"
_DEFAULT = re.compile(
    rf'{re.escape(_START)}(?:{re.escape(_PART_START)})?("(?:[^"\\]|\\.)*")(?:{re.escape(_PART_END)})?{re.escape(_END)}'
)


def load_processor(name: str | Path, config: Any) -> Any:
    """Qwen's processors need torchvision only for videos, which no example has. Without it, Pillow resizes images."""
    kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if is_torchvision_available() or kind is None or _VIDEO not in kind.get_attributes():
        return load_pretrained(transformers.AutoProcessor, name)
    try:
        processor = load_pretrained(without_videos(kind), name)
    except UserError as error:
        raise UserError(f"{error} Its processor may need torchvision. Run: pip install 'samestep[qwen]'") from None
    # The settings are saved again, so that transformers loads the tuned model's processor in full.
    place, revision = name_and_revision(name)
    processor.video_processor = get_video_processor_config(Path(place).expanduser(), revision=revision) or None
    return processor


def without_videos(kind: Any) -> Any:
    """It keeps the class's name, which `save_pretrained` records."""
    parts = [part for part in kind.get_attributes() if part != _VIDEO]
    methods = {
        "get_attributes": classmethod(lambda _: parts),
        "__reduce__": lambda self: (_empty_without_videos, (kind,), vars(self)),  # for a loader worker
    }
    return type(kind.__name__, (kind,), methods)


def _empty_without_videos(kind: Any) -> Any:
    return object.__new__(without_videos(kind))


def with_default_system(template: str, system: str, as_part: bool) -> str:
    """A language model's template takes a text as a message's content, and a vision-language model's a list."""
    text = json.dumps(system, ensure_ascii=False)
    content = f"{_PART_START}{text}{_PART_END}" if as_part else text
    return f"{_START}{content}{_END}{template}" if system else template


def without_default_system(template: str) -> tuple[str, str]:
    """The template and the system prompt that `with_default_system` was given."""
    match = _DEFAULT.match(template)
    return (template[match.end() :], json.loads(match[1])) if match else (template, "")
