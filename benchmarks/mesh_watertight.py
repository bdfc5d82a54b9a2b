"""Samples with and without --watertight: how many trimesh finds closed, how large they are, and their quality."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from samestep.tasks.mesh.options import MeshOptions
from samestep.utils.script import run_script


@dataclass
class Options:
    """Score a mesh generator's samples, with and without --watertight."""

    model: Positional[Path]
    data: Positional[str]
    """The run's --train_data."""
    split: Literal["val", "train"] = "val"
    """The real meshes to compare with."""
    count: int = 140
    device: str | None = None


def main(options: Options) -> None:
    import os

    import numpy as np
    import trimesh

    from samestep.readers.splits.policy import load
    from samestep.tasks.common.inference import batches, pick_device
    from samestep.tasks.mesh.generation.evaluation import quality
    from samestep.tasks.mesh.generation.sampling import Sampling, sample_batch
    from samestep.tasks.mesh.reader import MeshReader
    from samestep.tasks.mesh.saving import open_model
    from samestep.tasks.mesh.tokenization.grid import indexed

    device = pick_device(options.device)
    model = open_model(options.model).to(device)
    args = MeshOptions(train_data=(options.data,), checkpoint_dir=os.devnull, max_faces=model.max_faces)
    meshes = load(MeshReader(args)).parts[options.split]
    real = [meshes.faces(index) for index in np.random.default_rng(0).permutation(len(meshes))[: options.count]]
    print(f"| {len(real)} samples | closed | faces, mean | median | cut off | COV | MMD | 1-NNA |\n{'| --- ' * 8}|")
    for name, watertight in (("unconstrained", False), ("--watertight", True)):
        sampling = Sampling(model.max_faces, watertight=watertight)
        samples = [each for batch in batches(range(len(real)), 70) for each in sample_batch(model, batch, sampling)]
        closed = np.mean([trimesh.Trimesh(*indexed(sample.faces)).is_watertight for sample in samples])
        faces, cut = [len(sample.faces) for sample in samples], np.mean([not sample.finished for sample in samples])
        scores = quality([sample.faces for sample in samples], real, args.quality_points, 0, device)
        sizes = f"{closed:.0%} | {np.mean(faces):.0f} | {np.median(faces):.0f} | {cut:.0%}"
        print(f"| {name} | {sizes} | {scores['cov']:.2f} | {scores['mmd']:.3f} | {scores['1nna']:.2f} |", flush=True)


if __name__ == "__main__":
    run_script(main, Options)
