"""Find the images in a folder that best match a text."""

import glob
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.files import replacing_file
from samestep.utils.outputs import check_outputs, claim_folder
from samestep.utils.script import run_script


@dataclass
class Options:
    """Prints a cosine similarity and a path on each line, best first."""

    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    folder: Positional[Path]
    """The folder of images, searched recursively."""
    text: Positional[str]
    """What to look for."""
    top: int = 5
    """How many images to list."""
    sheet: Path | None = None
    """Also draw them into this picture."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""
    num_workers: int | None = None
    """Threads that decode images ahead of the model; 0 uses none. Default: from the CPU cores and the device."""


def main(args: Options) -> None:
    from samestep.readers.images.files import find_images, open_image

    if args.top < 1 or not args.text.strip():
        raise UserError("Give a text to look for, and a --top of at least 1.")
    if args.sheet and (args.sheet.suffix.lower() not in (".png", ".jpg", ".jpeg") or not args.sheet.parent.is_dir()):
        raise UserError(f"--sheet {args.sheet} must be a .png or .jpg file in a folder that exists.")
    paths = find_images([args.folder])
    if args.sheet:
        is_ours = _is_sheet(args.sheet)
        paths = [path for path in paths if not (is_ours and path.resolve() == args.sheet.resolve())]
        check_outputs("--sheet", [args.sheet], paths)
        claim_folder("--sheet", args.sheet.parent, "search", [glob.escape(args.sheet.name)], adopt=is_ours)

    from samestep.tasks.contrastive.inference import embed_files
    from samestep.tasks.contrastive.saving import open_model
    from samestep.utils.sheets import contact_sheet

    model = open_model(args.model, args.device)
    paths, images = embed_files(model, paths, args.num_workers)
    scores, nearest = (images @ model.encode_texts([args.text])[0]).topk(min(args.top, len(paths)))
    found = [(score, paths[index]) for score, index in zip(scores.tolist(), nearest.tolist(), strict=True)]
    for score, path in found:
        print(f"{score:.4f}\t{path}")
    if args.sheet:
        with replacing_file(args.sheet) as sheet:
            contact_sheet([(open_image(path, 160), f"{score:.2f} {path.name}") for score, path in found]).save(sheet)


def _is_sheet(path: Path) -> bool:
    """Release 0.1 left no mark, so its sheets are known by their grid: cells of 166 pixels, and a white margin of 6."""
    from PIL import Image, ImageStat

    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as picture:
        width, height = picture.width - 6, picture.height - 6
        fits = width in range(166, 1000, 166) and any(height % (166 + 14 * lines) == 0 for lines in range(1, 5))
        return fits and not picture.getexif() and min(ImageStat.Stat(picture.crop((0, 0, width, 4))).mean) > 245
    return False


if __name__ == "__main__":
    run_script(main, Options)
