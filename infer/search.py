"""Find the images in a folder that best match a text."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.script import run_script


@dataclass
class Options:
    """Prints a cosine similarity and a path on each line, best first."""

    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    folder: Positional[Path]
    """Searched with its subfolders."""
    text: Positional[str]
    """What to look for."""
    top: int = 5
    """How many images to list."""
    sheet: Path | None = None
    """Also draw them into this picture."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: the accelerator, if there is one."""


def main(args: Options) -> None:
    from samestep.readers.images.files import find_images, open_image

    if args.top < 1 or not args.text.strip():
        raise UserError("Give a text to look for, and a --top of at least 1.")
    if args.sheet and (args.sheet.suffix.lower() not in (".png", ".jpg", ".jpeg") or not args.sheet.parent.is_dir()):
        raise UserError(f"--sheet {args.sheet} must be a .png or .jpg file in a folder that exists.")
    paths = find_images([args.folder])

    from samestep.tasks.contrastive.inference import embed_files
    from samestep.tasks.contrastive.saving import open_model
    from samestep.utils.sheets import contact_sheet

    model = open_model(args.model, args.device)
    paths, images = embed_files(model, paths)
    scores, nearest = (images @ model.encode_texts([args.text])[0]).topk(min(args.top, len(paths)))
    found = [(score, paths[index]) for score, index in zip(scores.tolist(), nearest.tolist(), strict=True)]
    for score, path in found:
        print(f"{score:.4f}\t{path}")
    if args.sheet:
        contact_sheet([(open_image(path, 160), f"{score:.2f} {path.name}") for score, path in found]).save(args.sheet)


if __name__ == "__main__":
    run_script(main, Options)
