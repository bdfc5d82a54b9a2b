"""How a model is asked: its default prompt, its template, its system prompt and its generation settings."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from samestep.readers.image_text.schema.chats import (
    IMAGE,
    Message,
    answer_places,
    count_images,
    system_of,
    text_message,
    text_of,
)
from samestep.readers.image_text.schema.rows import BOXES, Example
from samestep.readers.images.depth import EACH_ITS_OWN, Levels
from samestep.tasks.vlm.options import BoxFormat, GenerationOptions, PromptOptions

_LONGEST_SHOWN = 200  # characters of a question in the suggested command


@dataclass
class Prompting:
    """How a model is asked. Saved with it, so that it is later asked as it was trained."""

    prompt: str = ""  # for examples that have none
    prompt_template: str = "{}"
    max_new_tokens: int = 64
    num_beams: int = 1
    length_penalty: float = 1.0
    system: str = ""  # for chats that have none
    # A prefix-LM's prefix ends at a chat's first answer. A model saved without this has all turns in its prefix.
    causal_turns: bool = False
    box_format: BoxFormat = "loc"
    box_prompt: str = ""  # for the images of a detection data set
    white: Levels = EACH_ITS_OWN  # the scale of images of more than 8 bits

    def __post_init__(self) -> None:
        self.white = Levels(*self.white)  # JSON has it as a list

    def __call__(self, prompt: str) -> str:
        if not prompt or prompt == self.prompt:
            return self.prompt
        before, _, after = self.prompt_template.partition("{}")
        return prompt if prompt.startswith(before) and prompt.endswith(after) else f"{before}{prompt}{after}"

    def with_options(self, args: PromptOptions | GenerationOptions) -> Self:
        """Whatever the options set wins over what the model was saved with."""
        given: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def applied(self, messages: Sequence[Message]) -> list[Message]:
        """With the system prompt, and with each user's turn that is answered in the template."""
        following = [*(message["role"] for message in messages[1:]), "assistant"]
        turns = [
            self._wrapped(message) if (message["role"], role) == ("user", "assistant") else message
            for message, role in zip(messages, following, strict=True)
        ]
        return [text_message("system", self.system), *turns] if self.system and not system_of(turns) else turns

    def _wrapped(self, message: Message) -> Message:
        text = text_of(message["content"])
        if self(text) == text:
            return message
        if not text:
            return message | text_message("user", self.prompt, count_images([message]))
        parts = [dict(part) for part in message["content"]]
        texts = [part for part in parts if part != IMAGE]
        before, _, after = self.prompt_template.partition("{}")
        texts[0]["text"] = before + texts[0]["text"]
        texts[-1]["text"] += after
        return message | {"content": parts}


def count_systems(examples: Iterable[Example]) -> Counter[str]:
    """The empty text counts the examples without one."""
    return Counter(system_of(each.messages) if '"system"' in each.chat[:20] else "" for each in examples)


def quoted(system: str) -> str:
    return repr(system if len(system) <= 60 else f"{system[:57]}...")


def caption_command(folder: Path, examples: Iterable[Example], prompting: Prompting) -> str:
    """The command that a finished run suggests. It asks the first question that is about one image, as training did.

    Where no example has an image, it asks the first question.
    """
    openings = (example.up_to(answer_places(example.messages)[0]) for example in examples)
    question = ""
    for example in openings:
        if len(example.images) == 1:
            break
        question = question or ("" if example.images else example.prompt)
    else:
        asked = ["--prompt", question if len(question) <= _LONGEST_SHOWN else "QUESTION"] if question else ["IMAGE"]
        return shlex.join(["samestep", "caption", str(folder), *asked])
    is_file = example.image.size < 0 and example.image.data is None
    words = ["samestep", "caption", str(folder), example.image.path if is_file else "IMAGE"]
    prompt = (example.kind == BOXES and prompting.box_prompt) or example.prompt
    words += ["--prompt", prompt] if prompt else []
    system = system_of(example.messages)
    return shlex.join(words + (["--system", system] if system not in ("", prompting.system) else []))
