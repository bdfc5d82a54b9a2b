"""Replacing a run's model/ or best/ without losing what a user has put or changed there."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep.utils.files import link_or_copy, replacing_folder, sync_tree
from samestep.utils.outputs.ledger import Ledger
from samestep.utils.outputs.runs import RUN, free_place
from samestep.utils.text.terminal import say

# A file of these kinds was made from the old weights, and beside the new ones it would pass for theirs.
_WEIGHTS = (
    *(".safetensors", ".bin", ".pt", ".pt2", ".pte", ".pth", ".ckpt", ".pkl", ".npy", ".npz", ".h5", ".msgpack"),
    *(".onnx", ".onnx.data", ".onnx_data", ".ort", ".gguf", ".tflite", ".pb", ".engine", ".plan", ".mlmodel"),
    *(".torchscript", ".zip", ".tar", ".tar.gz", ".tgz"),
)


@contextmanager
def replacing_model(model: Path) -> Iterator[Path]:
    """As `replacing_folder`. A user's added files stay, and edited ones and exports of the old model are set aside."""
    run = model.parent
    with replacing_folder(model) as new:
        yield new
        ledger = Ledger(run)
        ledger.add(RUN, {model / name: new / name for name in _files(new)})
        theirs = [name for name in _files(model) if not ledger.is_own(RUN, model / name)]
        weights = [name for name in theirs if name.name.lower().endswith(_WEIGHTS)]
        exports = {name.parts[0] for name in weights if not (new / name.parts[0]).is_dir()}
        outdated = dict.fromkeys(name for name in theirs if name.parts[0] in exports or os.path.lexists(new / name))
        outdated |= dict.fromkeys(weights)
        aside = free_place(run, model.name)
        # The old folder stays intact until the swap, so a kill loses nothing.
        for name in theirs:
            link_or_copy(model / name, (aside if name in outdated else new) / name)
        if outdated:
            sync_tree(aside)
    if outdated:
        names = ", ".join(sorted({name.parts[0] for name in outdated}))
        say(
            f"{model} has a new model. Files of the old one that may be yours are in {aside}: {names}.", file=sys.stderr
        )


def _files(folder: Path) -> list[Path]:
    """Relative to `folder`. A link counts as a file."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or path.is_file())
