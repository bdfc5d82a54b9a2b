"""`samestep inspect vlm`."""

from dataclasses import dataclass

from samestep.readers.image_text.options import PromptSourceOptions
from samestep.tasks.common.inspection import InspectOptions, inspect_examples


@dataclass
class Options(PromptSourceOptions, InspectOptions):
    """Show the images, prompts and answers that training would see, and those that it would leave out."""


def main(args: Options) -> None:
    from samestep.tasks.vlm.detection.boxes import box_problem
    from samestep.tasks.vlm.detection.display import cell, describe, inspected_fields

    inspect_examples(args, args, inspected_fields, lambda example: box_problem(example.text), describe, cell)
