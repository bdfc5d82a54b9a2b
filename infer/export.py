"""Write a contrastive model for ONNX Runtime or sentence-transformers, or blend it with the model that it began as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.files import replacing_folder
from samestep.utils.options import ArchOptions, option
from samestep.utils.outputs import explaining_writes
from samestep.utils.script import run_script
from samestep.utils.terminal import say


@dataclass
class Options(ArchOptions):
    """The export is run by its own library, and is kept only if it gives the model's vectors."""

    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    out: Path | None = None
    """The folder to write, which must be new or empty."""
    format: Literal["onnx", "sentence-transformers", "samestep"] = "samestep"
    """samestep is the layout of a run's model/, which transformers reads too."""
    interpolate: float = option(1.0, least=0, most=1)
    """WiSE-FT: blend the tuned weights with the original ones. 1 is the tuned model, and 0 the original."""
    original: str | None = None
    """The model to blend with. Default: the one that the run started from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.original and self.interpolate == 1:
            raise UserError("--original goes with --interpolate, such as --interpolate 0.5.")


def main(args: Options) -> None:
    if args.out is None:
        raise UserError("Name the folder to write, such as --out exported.")
    out = args.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {args.out} exists, and an export replaces nothing. Name a new folder.")

    from samestep.tasks.contrastive.blending import blend
    from samestep.tasks.contrastive.exports import check, to_onnx, to_sentence_transformers
    from samestep.tasks.contrastive.saving import load, open_model
    from samestep.utils.saved import saved_model

    model = open_model(args.model, "cpu", arch=args.arch)
    if args.interpolate < 1:
        original = blend(model, saved_model(args.model), args.interpolate, args.original, args.arch)
        say(f"Blended: {args.interpolate:g} of the tuned model, and {1 - args.interpolate:g} of {original}.")
    expected = check.Expected.of(model)
    with explaining_writes("--out", args.out), replacing_folder(out) as folder:
        if args.format == "samestep":
            model.export(folder)
            encode = check.encoder_of(load(folder).eval())
        else:
            encode = (to_onnx if args.format == "onnx" else to_sentence_transformers).write(model, folder)
        cosine = expected.least_cosine(encode, args.format)
    say(f"Wrote {args.out}. On test images and texts, its least cosine with the model's vectors is {cosine:.6f}.")


if __name__ == "__main__":
    run_script(main, Options)
