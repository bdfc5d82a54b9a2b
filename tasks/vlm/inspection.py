"""`samestep inspect vlm`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from samestep.readers.image_text.options import PromptSourceOptions
from samestep.tasks.common.inspection import InspectOptions, inspect_examples

if TYPE_CHECKING:
    from samestep.readers.image_text.schema.rows import Example


@dataclass
class Options(PromptSourceOptions, InspectOptions):
    """Show the images, prompts and answers that training would see, and those that it would leave out."""


def main(args: Options) -> None:
    from samestep.tasks.vlm.boxes import box_problem
    from samestep.tasks.vlm.detection.display import cell, describe

    inspect_examples(args, args, _to_json, lambda example: box_problem(example.text), describe, cell)


def _to_json(example: "Example", width: int, height: int) -> dict[str, Any]:
    from samestep.tasks.vlm.detection.display import box_fields

    line: dict[str, Any] = {"image": example.image.name or None, "prefix": example.prompt, "suffix": example.text}
    if len(example.images) != 1:
        line["images"] = [image.name for image in example.images]
    line |= box_fields(example, width, height)
    return line | {"width": width, "height": height} | ({"messages": example.messages} if example.chat else {})
