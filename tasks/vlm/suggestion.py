"""The command that a finished run suggests trying."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from samestep.readers.image_text.detection.records import BOXES
from samestep.readers.image_text.schema.chats import answer_places, system_of
from samestep.readers.image_text.schema.rows import Example
from samestep.tasks.vlm.data.formats import Prompting


def caption_command(folder: Path, examples: Iterable[Example], prompting: Prompting) -> str:
    """It asks the first question that is about one image, as training did."""
    openings = (example.up_to(answer_places(example.messages)[0]) for example in examples)
    if (example := next((each for each in openings if len(each.images) == 1), None)) is None:
        return shlex.join(["samestep", "caption", str(folder), "IMAGE"])
    is_file = example.image.size < 0 and example.image.data is None
    words = ["samestep", "caption", str(folder), example.image.path if is_file else "IMAGE"]
    prompt = (example.kind == BOXES and prompting.box_prompt) or example.prompt
    words += ["--prompt", prompt] if prompt else []
    system = system_of(example.messages)
    return shlex.join(words + (["--system", system] if system not in ("", prompting.system) else []))
