"""Train a language model to write triangle meshes, in the manner of MeshXL, on a folder of 3D models."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.tasks.mesh.options import MeshOptions
from samestep.utils.named_sets import by_split
from samestep.utils.script import run_script


@dataclass
class Options(MeshOptions):
    """Train a mesh generator on OBJ, PLY, STL, OFF and glTF files. With no data, it learns simple shapes."""

    batch_size: int = 8
    """The global batch size: meshes per optimizer step, over all processes."""
    weight_decay: float = 0.1
    """Weight decay, for all parameters but normalization layers and biases."""


def main(args: Options) -> None:
    from samestep.engine import build_optimizer, do_test, do_train, make_loader, start_run, starting_model
    from samestep.tasks.common.towers.unknown_text import check_texts
    from samestep.tasks.mesh.building import build_model
    from samestep.tasks.mesh.data import MeshDataset
    from samestep.tasks.mesh.model import MeshModel
    from samestep.tasks.mesh.points.data import PointsDataset, pack
    from samestep.tasks.mesh.points.model import PointsModel
    from samestep.tasks.mesh.reader import load_sets
    from samestep.tasks.mesh.store import Meshes

    accelerator, logger = start_run(args)
    with accelerator.local_main_process_first():
        sets = load_sets(args, logger)
    train_meshes = sets.pop("train")

    def load(source: Path | None) -> MeshModel | PointsModel:
        model = build_model(args, source)
        model.training_meshes = train_meshes
        return model

    model = load(starting_model(args))
    if isinstance(model, MeshModel) and model.prompter:
        for key, meshes in {"train": train_meshes, **sets}.items():
            check_texts(model.prompter.tokenizing.tokenizer, filter(None, meshes.column("text")), key, args, logger)

    def loader(meshes: Meshes, training: bool = False) -> Any:
        if isinstance(model, PointsModel):
            return make_loader(PointsDataset(meshes, args, training), pack)
        return make_loader(MeshDataset(meshes, model.tokenization, augment=args if training else None), model.packer)

    train = loader(train_meshes, training=True)
    scored = {key: loader(meshes) for key, meshes in sets.items()}
    _, val, test = by_split(scored)

    if not args.test_only:
        optimizer = build_optimizer(args, model)
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)
    if args.test_only:
        return
    run = shlex.quote(args.checkpoint_dir)
    if isinstance(model, PointsModel):
        logger.log_messages(f"Try next: samestep remesh {run} YOUR_SCAN.ply --out remeshed")
    else:
        prompt = f" --prompt {shlex.quote(train_meshes.text(0))}" if model.prompter and train_meshes else ""
        logger.log_messages(f"Try next: samestep sample {run} --out samples{prompt}")


if __name__ == "__main__":
    run_script(main, Options)
