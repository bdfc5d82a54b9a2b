"""`samestep inspect contrastive`."""

from dataclasses import dataclass

from samestep.readers.image_text.options import CatalogueOptions
from samestep.tasks.common.inspection import InspectOptions, inspect_examples


@dataclass
class Options(CatalogueOptions, InspectOptions):
    """Show the image-text pairs that training would see, and those that it would leave out."""


def main(args: Options) -> None:
    inspect_examples(
        args,
        args,
        lambda example, width, height: {
            "image": example.image.name,
            "text": example.text,
            "width": width,
            "height": height,
            **({"group": example.group} if args.group_column else {}),
        },
    )
