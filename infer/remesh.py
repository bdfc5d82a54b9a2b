"""Turn point clouds, scans and dense meshes into low-poly meshes."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tyro.conf import Positional

from samestep.tasks.mesh.options import FEWEST_POINTS, TEMPERATURE
from samestep.utils.errors import BadExample, UserError
from samestep.utils.options import DeviceOptions, option
from samestep.utils.outputs import check_replaceable, replacing_output
from samestep.utils.outputs.commands import distinct_stems
from samestep.utils.script import run_script
from samestep.utils.text.phrases import counted
from samestep.utils.text.terminal import say

_SUFFIXES = (".obj", ".png")
_MOST_FACES = 5000


@dataclass
class Options(DeviceOptions):
    """Make a low-poly mesh of each point cloud or mesh, in its units and place, and draw the two side by side."""

    help_groups: ClassVar[dict[str, str]] = {"temperature": "sampling"}

    model: Positional[Path]
    """A run folder trained with --condition points, or its model/ or best/."""
    files: Positional[tuple[Path, ...]]
    """Point clouds (PLY, XYZ, NPY, PCD, LAS), meshes of any size (OBJ, PLY, STL, OFF, GLB, glTF), or their folders."""
    out: Path
    """The folder for each file's STEM.obj and STEM.png."""
    faces: int | None = option(None, least=4, most=_MOST_FACES)
    """The target: never more faces than this, and fewer where they suffice. Default: the model's --max_faces."""
    tries: int = option(8, least=1, most=2**10, is_size=True)
    """Meshes sampled for each file. The one with the least Chamfer distance to the input is kept."""
    watertight: bool = False
    """Close every surface, also where the input has none, such as under a scanned object."""
    temperature: float = option(TEMPERATURE, least=0)
    """Of the tries after the first, which is greedy. Higher is more varied."""
    points: int | None = option(None, least=FEWEST_POINTS, most=2**18, is_size=True)
    """Points taken from each file. More show finer detail. Default: as many as in training."""
    seed: int = option(0, least=0, most=math.inf)
    """The same seed and file give the same mesh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.files:
            raise UserError("Name the files after the model: samestep remesh MODEL FILE... --out DIR")


def main(args: Options) -> None:
    from samestep.readers.mesh.gltf import buffer_files
    from samestep.readers.mesh.sources import list_shapes

    out = args.out.expanduser()
    warnings: list[str] = []
    paths = list_shapes([path.expanduser() for path in args.files], warnings)
    for warning in warnings:
        say(f"warning: {warning}", file=sys.stderr)
    stems = _stems(paths)
    names = [stem + suffix for stem in stems for suffix in _SUFFIXES]
    inputs = [*paths, *(buffer for path in paths for buffer in buffer_files(path))]
    check_replaceable("--out", "remesh", [out / name for name in names], inputs)

    from samestep.readers.io.paths import printable
    from samestep.readers.mesh.files import write_mesh
    from samestep.tasks.common.inference import autocast, pick_device
    from samestep.tasks.mesh.generation.sampling import Sampling
    from samestep.tasks.mesh.points.inputs import read_cloud
    from samestep.tasks.mesh.points.remeshing import remesh
    from samestep.tasks.mesh.render import comparison_sheet
    from samestep.tasks.mesh.saving import open_points_model

    device = pick_device(args.device)
    model = open_points_model(args.model.expanduser()).to(device)
    faces = args.faces or model.max_faces
    if faces > model.max_faces:
        say(f"note: {args.model} was trained on at most {model.max_faces:,} faces.", file=sys.stderr)
    sampling = Sampling(faces, temperature=args.temperature, seed=args.seed, watertight=args.watertight)
    written = 0
    for path, stem in zip(paths, stems, strict=True):
        try:
            points, notes = read_cloud(path, args.points or model.points, args.seed)
        except BadExample as bad:
            if len(paths) == 1:
                raise
            say(f"warning: left out {bad}", file=sys.stderr)
            continue
        for note in notes:
            say(f"note: {path}: {note}.", file=sys.stderr)
        with autocast(args.mixed_precision, device):
            result = remesh(model, points, sampling, args.tries)
        with replacing_output("--out", "remesh", out / f"{stem}.obj") as temporary:
            write_mesh(temporary, result.vertices, result.faces)
        with replacing_output("--out", "remesh", out / f"{stem}.png") as temporary:
            comparison_sheet([(points, result.triangles, printable(path.name))], size=400).save(temporary)
        say(f"{out / stem}.obj: {result.label}, Chamfer distance {result.chamfer:.5f}", flush=True)
        written += 1
    if not written:
        raise UserError(f"None of the {len(paths):,} files can be used; the warnings above say why.")
    left_out = f" Left out {counted(len(paths) - written, 'file')}." if written < len(paths) else ""
    each = ", each" if written > 1 else ""
    say(f"Wrote {counted(written, 'mesh', 'meshes')} to {out}{each} with an image beside it.{left_out}")


def _stems(paths: Sequence[Path]) -> list[str]:
    stems = distinct_stems(paths, lambda path, attempt: f"{path.stem}-{attempt + 1}")
    for path, stem in zip(paths, stems, strict=True):
        if stem != path.stem:
            say(f"note: {path} is written as {stem}.obj, because an earlier file has its name.", file=sys.stderr)
    return stems


if __name__ == "__main__":
    run_script(main, Options)
