"""Train a language model to write triangle meshes, in the manner of MeshXL, on a folder of 3D models."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from samestep.tasks.mesh.options import MeshOptions
from samestep.utils.named_sets import by_split
from samestep.utils.script import run_script


@dataclass
class Options(MeshOptions):
    """Train a mesh generator on OBJ, PLY, STL, OFF and GLB files. With no data, it learns simple shapes."""

    batch_size: int = 8
    """The global batch size: meshes per optimizer step, over all processes."""
    weight_decay: float = 0.1
    """Weight decay, for all parameters but normalization layers and biases."""


def main(args: Options) -> None:
    from samestep.engine import build_optimizer, do_test, do_train, make_loader, start_run, starting_model
    from samestep.tasks.mesh.building import build_model
    from samestep.tasks.mesh.data import MeshDataset
    from samestep.tasks.mesh.model import MeshModel
    from samestep.tasks.mesh.reader import load_sets

    accelerator, logger = start_run(args)
    with accelerator.local_main_process_first():
        sets = load_sets(args, logger)
    train_meshes = sets.pop("train")

    def load(source: Path | None) -> MeshModel:
        model = build_model(args, source)
        model.training_meshes = train_meshes
        return model

    model = load(starting_model(args))
    train = make_loader(MeshDataset(train_meshes, model.encoding, augment=args), model.packer)
    scored = {key: make_loader(MeshDataset(meshes, model.encoding), model.packer) for key, meshes in sets.items()}
    _, val, test = by_split(scored)

    if not args.test_only:
        optimizer = build_optimizer(args, model)
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)
    prompt = f" --prompt {shlex.quote(train_meshes.text(0))}" if model.prompter and train_meshes else ""
    if not args.test_only:
        logger.log_messages(f"Try next: samestep sample {shlex.quote(args.checkpoint_dir)} --out samples{prompt}")


if __name__ == "__main__":
    run_script(main, Options)
