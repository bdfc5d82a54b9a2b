"""Write a contrastive model for ONNX Runtime or sentence-transformers, or blend it with the model that it began as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.readers.image_text.options import GroupOptions, HoldOutOptions
from samestep.utils.errors import UserError
from samestep.utils.files import replacing_folder
from samestep.utils.options import ArchOptions, OptionGroup, option
from samestep.utils.outputs import explaining_writes
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say


@dataclass
class _Arguments(OptionGroup):
    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model of transformers or open_clip."""
    out: Path | None = None
    """The folder to write, which must be new or empty."""
    format: Literal["onnx", "sentence-transformers", "samestep"] = "samestep"
    """samestep is the layout of a run's model/, which transformers reads too."""
    interpolate: float = option(1.0, least=0, most=1)
    """WiSE-FT: blend the tuned weights with the original ones. 1 is the tuned model, and 0 the original."""
    original: str | None = None
    """The model to blend with. Default: the one that the run started from."""
    quantize: Literal["int8"] | None = None
    """For --format onnx: round most layers to 8 bits, for a quarter of the size and several times the speed."""
    check_data: tuple[str, ...] = ()
    """For --quantize: images or texts like those that the model will see, best as pairs. A few calibrate the rounding,
    and the export is scored against the model on others."""
    check_examples: int = option(1000, least=8, is_size=True)
    """How many images of --check_data are scored, at most."""
    max_loss: float = option(1.0, least=0, most=100)
    """The points of recall at 1, or of agreement without captions, that --quantize may lose."""


@dataclass
class Options(HoldOutOptions, GroupOptions, ArchOptions, _Arguments):
    """The export is run by its own library, and is kept only if it gives the model's vectors, or in int8 its score."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.original and self.interpolate == 1:
            raise UserError("--original goes with --interpolate, such as --interpolate 0.5.")
        if self.quantize and self.format != "onnx":
            raise UserError("--quantize int8 goes with --format onnx.")
        if self.quantize and not self.check_data:
            raise UserError(
                "--quantize needs --check_data, with some hundred images or pairs to calibrate and score on."
            )
        if self.check_data and not self.quantize:
            raise UserError("--check_data goes with --quantize int8. To score another export, use samestep eval.")


def main(args: Options) -> None:
    if args.out is None:
        raise UserError("Name the folder to write, such as --out exported.")
    out = args.out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {args.out} exists, and an export replaces nothing. Name a new folder.")

    from samestep.tasks.contrastive.blending import blend
    from samestep.tasks.contrastive.exports import check, from_onnx, to_onnx, to_sentence_transformers
    from samestep.tasks.contrastive.exports.int8.data import read_check_data
    from samestep.tasks.contrastive.exports.int8.quantizing import Quantizing
    from samestep.tasks.contrastive.saving import load, open_model
    from samestep.utils.saved import saved_model

    model = open_model(args.model, "cpu", "no", args.arch)
    if isinstance(model, from_onnx.OnnxModel):
        raise UserError(f"{args.model} is an ONNX export already. Name the model that it was exported from.")
    data = read_check_data(args.check_data, args, args.check_examples, args.model, model) if args.quantize else None
    if args.interpolate < 1:
        original = blend(model, saved_model(args.model), args.interpolate, args.original, args.arch)
        say(f"Blended: {args.interpolate:g} of the tuned model, and {1 - args.interpolate:g} of {original}.")
    expected = check.Expected.of(model)
    with explaining_writes("--out", args.out), replacing_folder(out) as folder:
        if args.format == "sentence-transformers":
            encode = to_sentence_transformers.write(model, folder)
        elif args.format == "samestep":
            model.export(folder)
            encode = check.encoder_of(load(folder).eval())
        else:
            to_onnx.write(model, folder)
            if data:
                Quantizing(model, data, expected, load).replace_graphs(folder, args.max_loss)
            is_plain = to_onnx.has_plain_inputs(model)
            encode = to_onnx.plain_encoder(folder) if is_plain else check.encoder_of(load(folder).eval())
        cosine = expected.least_cosine(encode, args.format, is_rounded=bool(data))
    found = f" On test images and texts, its least cosine with the model's vectors is {cosine:.6f}."
    say(f"Wrote {args.out}.{'' if data else found}")


if __name__ == "__main__":
    run_script(main, Options)
