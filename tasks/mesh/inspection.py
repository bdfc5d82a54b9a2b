"""`samestep inspect mesh`: what training would see of some 3D models."""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.tasks.mesh.options import MAX_FACES
from samestep.utils.errors import UserError

_SHOWN = 24


@dataclass
class Options:
    """Show which meshes can be used, how long their token sequences are, and why the others are left out."""

    path: Positional[Path]
    """A folder of 3D models, a table that lists them, or one model."""
    jsonl: bool = False
    """Print a JSON line for each mesh: mesh, faces (triangles as read), tokens (with BOS and EOS) and more."""
    sheet: Path | None = None
    """Draw some of the meshes, as they are on the grid, to this picture."""
    encoding: Literal["compact", "meshxl"] = "compact"
    """The encoding whose tokens are counted."""
    max_faces: int | None = None
    """Leave out meshes with more triangles, as training does. Default: show all."""
    allow_pickle: bool = False
    """Load MeshXL's pickled .npz files. That can run any code, so use it only for files that you trust."""
    text_column: str | None = None
    """The metadata column with the texts."""


def main(args: Options) -> None:
    import numpy as np

    from samestep.readers.mesh.sources import list_meshes
    from samestep.tasks.mesh.encodings import encode
    from samestep.tasks.mesh.render import mesh_sheet
    from samestep.tasks.mesh.store import prepare

    listing = list_meshes(args.path.expanduser(), args.text_column)
    meshes, bad = prepare(listing.files, args.max_faces, args.allow_pickle)
    bad = listing.bad + bad
    if len(bad) == 1 and not meshes:
        raise bad[0]
    for warning in listing.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    for problem in bad:
        print(f"left out: {problem}", file=sys.stderr)
    if not meshes:
        raise UserError(f"None of the {len(bad):,} meshes in {args.path} can be used; the reasons are above.")

    names, splits, areas = map(meshes.column, ("name", "split", "area"))
    faces, tokens = [], []
    for index, name in enumerate(names):
        faces.append(len(meshes.triangles(index)))
        tokens.append(len(encode(meshes.faces(index), args.encoding)[0]))
        if args.jsonl:
            line = {"mesh": name, "faces": faces[-1], "tokens": tokens[-1]}
            line |= {"encoded_faces": int(meshes.face_counts[index]), "area": float(f"{areas[index]:.6g}")}
            print(json.dumps(line | {"text": meshes.text(index), "split": splits[index] or None}))
    if not args.jsonl:
        encoded = meshes.face_counts.sum()
        print(f"{len(meshes):,} meshes, {np.count_nonzero(meshes.column('text')):,} with a text; {len(bad):,} left out")
        print("splits: " + ", ".join(f"{count:,} {name or 'unmarked'}" for name, count in Counter(splits).items()))
        for word, values in (("faces", faces), ("tokens", tokens)):
            print(
                f"{word}: {min(values):,} to {max(values):,}, median {np.median(values):,.0f}, {sum(values):,} in all"
            )
        print(f"{encoded:,} faces remain on the grid, at {sum(tokens) / encoded:.2f} {args.encoding} tokens each")
        if args.max_faces is None and (large := sum(count > MAX_FACES for count in faces)):
            print(f"{large:,} meshes are over training's default --max_faces {MAX_FACES}")
    if args.sheet:
        shown = np.unique(np.linspace(0, len(meshes) - 1, _SHOWN).astype(int)).tolist()
        labels = [f"{Path(names[index]).name}\n{meshes.text(index)}".strip() for index in shown]
        try:
            args.sheet.parent.mkdir(parents=True, exist_ok=True)
            mesh_sheet([meshes.faces(index) for index in shown], labels).save(args.sheet)
        except (OSError, ValueError) as error:
            raise UserError(f"--sheet {args.sheet} cannot be written ({error}). Name a .png file.") from None
