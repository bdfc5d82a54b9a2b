"""Caption images, answer a question about them, or find things in them."""

import json
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.option_values import check_at_least
from samestep.utils.script import run_script

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class Options:
    """Prints a path, a tab and the answer on each line. An answer with boxes is also drawn on a copy of its image."""

    model: Positional[str]
    """A run folder, a saved model or adapter, or a PaliGemma or chat model on the Hub."""
    images: Positional[tuple[Path, ...]]
    """Image files or folders."""
    prompt: str | None = None
    """A question or a task, such as 'detect cat'. Default: the prompt that the model learned captions with."""
    system: str | None = None
    """The system prompt. Default: the one that the model was saved with. '' gives none."""
    out: Path = Path("boxes")
    """The folder for pictures with boxes. No file there is replaced."""
    jsonl: bool = False
    """Print a JSON object for each image, with its boxes in pixels."""
    max_new_tokens: int | None = None
    """The most tokens of an answer. Default: as in training, or 64."""
    num_beams: int | None = None
    """The number of beams in beam search. Default: as in training, or 1."""
    image_size: int | None = None
    """The longer side that SmolVLM sees. Smaller is faster. Default: as in training."""
    batch_size: int = 8
    """Images per batch."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""


def main(args: Options) -> None:
    from samestep.readers.images.files import find_images, open_image

    check_at_least(args, 1, "max_new_tokens", "num_beams", "image_size", "batch_size")
    if not args.images:
        raise UserError("Name the images after the model: files, or a folder of them.")
    paths = find_images(args.images)

    from samestep.tasks.common.inference import batches, pick_device, readable_images
    from samestep.tasks.vlm.boxes import draw_boxes, parse_boxes
    from samestep.tasks.vlm.saving import open_model

    device = pick_device(args.device)
    model = open_model(args.model, args.image_size).to(device).eval()
    model.prompting.max_new_tokens = args.max_new_tokens or model.prompting.max_new_tokens
    model.prompting.num_beams = args.num_beams or model.prompting.num_beams
    model.prompting.system = model.prompting.system if args.system is None else args.system
    for group in batches(readable_images(paths)[0], args.batch_size):
        for path, answer in zip(group, model.answer(group, args.prompt or "", args.batch_size), strict=True):
            line: dict[str, object] = {"image": str(path), "answer": answer}
            if boxes := parse_boxes(answer):
                picture = open_image(path)
                drawn = _save(draw_boxes(picture, boxes), args.out, path.stem)
                found = [{"label": box.label, "box": box.pixels(picture.size)} for box in boxes]
                line |= {"boxes": found, "picture": str(drawn)}
                print(f"Boxes: {drawn}", file=sys.stderr)
            print(json.dumps(line) if args.jsonl else f"{_one_line(str(path))}\t{_one_line(answer)}", flush=True)


def _save(picture: "Image", folder: Path, stem: str) -> Path:
    names = (folder.expanduser() / f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in count(1))
    try:
        target = next(name for name in names if not name.exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        picture.save(target)
    except OSError as error:
        raise UserError(f"The boxes cannot be drawn in {folder}: {error}. Name another folder with --out.") from None
    return target


def _one_line(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    shown = "".join(each if each.isprintable() else " " for each in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


if __name__ == "__main__":
    run_script(main, Options)
