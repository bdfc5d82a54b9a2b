"""Generate meshes with a trained model."""

import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.files import replacing_file
from samestep.utils.options import DeviceOptions, option
from samestep.utils.outputs import explaining_writes
from samestep.utils.script import run_script
from samestep.utils.text.phrases import counted
from samestep.utils.text.terminal import say

_MOST_SHOWN = 100


@dataclass
class Options(DeviceOptions):
    """Generate meshes, and a contact sheet that shows them."""

    help_groups: ClassVar[dict[str, str]] = {"top_k": "sampling", "batch_size": "speed"}

    model: Positional[Path]
    """A run folder, its model/ or best/, or a MeshXL checkpoint."""
    out: Path = Path("samples")
    """The folder to write to. Files already there are kept, and the numbers go on after theirs."""
    count: int = option(12, least=1)
    """How many meshes."""
    prompt: str | None = None
    """What to make, for a model trained with --text_model."""
    complete: Path | None = None
    """A part of a mesh. Every sample holds its faces, and is written in its units and place."""
    part_frame: Literal["auto", "fit", "keep"] = "auto"
    """fit scales the part to fill the grid; keep takes its coordinates in -1..1 as they are.
    auto keeps those that already lie on the grid, as a sample's do."""
    part_fraction: float = option(1.0, above=0, most=1)
    """Keep only this fraction of the part's faces, from the bottom up: for trying completion on a complete mesh."""
    watertight: bool = False
    """Constrain sampling so that every surface closes: each edge then has exactly two faces."""
    format: Literal["obj", "glb", "ply"] = "obj"
    """The kind of file to write."""
    top_k: int = option(50, least=0)
    """Top-k sampling: keep this many of the likeliest tokens. 0 keeps all."""
    top_p: float = option(0.95, above=0, most=1)
    """Nucleus sampling: of those, keep the fewest that hold this much probability."""
    temperature: float = option(1.0, least=0)
    """The sampling temperature: lower is tidier and less varied. 0 is greedy decoding."""
    max_faces: int | None = option(None, least=1)
    """Stop a mesh at this many faces. Default: the limit that the model was trained with."""
    seed: int = option(0, least=0, most=math.inf)
    """The same seed and number give the same mesh."""
    batch_size: int = option(16, least=1, is_size=True)
    """Meshes generated at once."""


def main(args: Options) -> None:
    from tqdm import tqdm

    from samestep.readers.mesh.files import need_trimesh, read_mesh, write_mesh
    from samestep.tasks.common.inference import autocast, batches, pick_device
    from samestep.tasks.common.towers.unknown_text import refuse_unreadable
    from samestep.tasks.mesh.generation.completion import place_part
    from samestep.tasks.mesh.generation.sampling import Sampling, sample_batch
    from samestep.tasks.mesh.generation.watertight import check_closable
    from samestep.tasks.mesh.render import mesh_sheet
    from samestep.tasks.mesh.saving import open_model
    from samestep.tasks.mesh.tokenization.grid import Ints, indexed

    if args.format != "obj":
        need_trimesh(f".{args.format}")
    part = None
    if args.complete:
        part = place_part(read_mesh(args.complete.expanduser()), args.part_frame, args.part_fraction)
    device = pick_device(args.device)
    model = open_model(args.model.expanduser()).to(device)
    if args.prompt and not model.prompter:
        raise UserError(f"{args.model} was trained without texts. Leave out --prompt, or train with --text_model.")
    if args.prompt and model.prompter:
        refuse_unreadable(model.prompter.tokenizing.tokenizer, [args.prompt])
    max_faces = args.max_faces or model.max_faces
    sampling = Sampling(max_faces, args.top_k, args.top_p, args.temperature, args.seed, args.watertight)
    model.check_room(sampling.max_faces)
    if part and len(part.faces) >= sampling.max_faces:
        raise UserError(
            f"{args.complete} has {len(part.faces):,} faces, and samples stop at {sampling.max_faces:,}. "
            "Lower --part_fraction, or raise --max_faces."
        )

    given = part.faces if part else None
    if args.watertight:
        check_closable(given, max_faces)

    out = args.out.expanduser()
    first = _first_free_number(out)
    numbers = range(first, first + args.count)
    shown: list[Ints] = []
    labels, cut = [], 0
    with autocast(args.mixed_precision, device), tqdm(total=args.count, unit="mesh", leave=False, disable=None) as bar:
        for batch in batches(numbers, args.batch_size):
            samples = sample_batch(model, batch, sampling, args.prompt, given)
            for number, sample in zip(batch, samples, strict=True):
                vertices, faces = indexed(sample.faces)
                path = out / f"sample-{number:04}.{args.format}"
                with explaining_writes("--out", path):
                    write_mesh(path, part.restore(vertices) if part else vertices, faces)
                cut += not sample.finished
                if len(shown) < _MOST_SHOWN:
                    shown.append(sample.faces)
                    labels.append(f"{number:04}: {sample.label}")
            bar.update(len(batch))
    sheet = out / (f"sheet-{first:04}.png" if first else "sheet.png")
    with explaining_writes("--out", sheet), replacing_file(sheet) as temporary:
        mesh_sheet(shown, labels).save(temporary)
    written = counted(args.count, "mesh", "meshes")
    say(f"Wrote {written} to {out}. {sheet} shows {'them' if len(shown) == args.count else len(shown)}.")
    if cut:
        say(f"{cut:,} of them were cut off at {sampling.max_faces:,} faces (--max_faces).")


def _first_free_number(out: Path) -> int:
    with explaining_writes("--out", out):
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    taken = (re.fullmatch(r"(?:sample|sheet)(?:-(\d+))?", path.stem) for path in out.iterdir())
    return max((int(match[1] or 0) + 1 for match in taken if match), default=0)


if __name__ == "__main__":
    run_script(main, Options)
