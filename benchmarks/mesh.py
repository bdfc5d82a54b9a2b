"""Meshes per second against a plain loop that pads each batch to its longest mesh.

All sides train the same decoder on the same batches. The plain loop is at its best: its padding comes last, so it needs
no attention mask and gets the fused causal kernel.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions, Clock, compare, spread, train
from samestep.tasks.mesh.options import MAX_FACES, Tokenization
from samestep.tasks.mesh.tokenization.walks import PAD
from samestep.train.mesh import Options as RunOptions
from samestep.utils.script import run_script

COMPACT, NINE, PLAIN = (
    "samestep, compact tokenization",
    "samestep, nine tokens a face",
    "plain loop, padded to the longest",
)


@dataclass
class Options(BenchOptions):
    """Time mesh training against a plain padded loop."""

    data: Path | None = None
    """A folder of 3D models. Default: made-up cylinders with as many faces as low-poly models have."""
    max_faces: int = MAX_FACES
    batch_size: int = 8
    width: int = 128
    layers: int = 2
    heads: int = 2


def write_cylinders(folder: Path, count: int = 256, most_faces: int = MAX_FACES) -> Path:
    import numpy as np
    from trimesh.creation import cylinder

    folder.mkdir()
    random = np.random.default_rng(0)
    for number, faces in enumerate(random.lognormal(np.log(128), 0.8, count).clip(12, most_faces)):
        cylinder(radius=1, height=random.uniform(0.5, 2), sections=int(faces) // 4).export(folder / f"{number}.off")
    return folder


def _set_up(options: Options, clock: Clock, tokenization: Tokenization) -> tuple[Any, Any, Any, Any]:
    from samestep.engine import start_run
    from samestep.tasks.mesh.building import build_model
    from samestep.tasks.mesh.data import MeshDataset
    from samestep.tasks.mesh.reader import load_sets

    data = options.data or write_cylinders(clock.folder / "cylinders")
    shared = {name: getattr(options, name) for name in ("max_faces", "batch_size", "width", "layers", "heads")}
    args = RunOptions(
        train_data=(str(data),), val_fraction=0, tokenization=tokenization, **shared, **clock.run_options()
    )
    accelerator, logger = start_run(args)
    model = build_model(args)
    return args, accelerator, model, MeshDataset(load_sets(args, logger)["train"], tokenization, augment=args)


def _ours(options: Options, clock: Clock, tokenization: Tokenization) -> None:
    from samestep.engine import build_optimizer, make_loader

    args, accelerator, model, dataset = _set_up(options, clock, tokenization)
    train(clock, args, model, accelerator, build_optimizer(args, model), make_loader(dataset, model.packer))


def compact(options: Options, clock: Clock) -> None:
    _ours(options, clock, "compact")


def nine_tokens(options: Options, clock: Clock) -> None:
    _ours(options, clock, "meshxl")


def plain(options: Options, clock: Clock) -> None:
    import torch

    from samestep.engine import build_optimizer, make_loader
    from samestep.engine.data.order import LoaderSpec, Position
    from samestep.engine.randomness.seeding import seed_globals

    args, _, ours, dataset = _set_up(options, clock, "meshxl")
    model = ours.decoder.to(options.device).train()
    model.set_attn_implementation("sdpa")
    optimizer = build_optimizer(args, model)
    # The engine's order and augmentation, so that each turn of each side has the same meshes.
    for step in LoaderSpec(make_loader(dataset)).steps(args.seed, args.batch_size, Position(), training=True):
        rows = []
        for number, index in step.items:
            seed_globals(args.seed, "example", step.epoch, number)
            rows.append(torch.from_numpy(dataset[index].tokens))
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bf16"):
            loss = model(input_ids=tokens, labels=tokens.masked_fill(tokens == PAD, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip_gradient)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(loss.item(), args.batch_size)


def main(options: Options) -> None:
    title = (
        f"Meshes of up to {options.max_faces} faces from {options.data or 'made-up data'}, batch {options.batch_size}, "
        f"Llama decoder of width {options.width} and {options.layers} layers"
    )
    timings = compare(title, options, {COMPACT: compact, NINE: nine_tokens, PLAIN: plain}, same_loss={NINE: PLAIN})
    by_clock, by_cpu = (
        [a / b for a, b in zip(getattr(timings[NINE], kind), getattr(timings[PLAIN], kind), strict=True)]
        for kind in ("rates", "cpu_rates")
    )
    print(f"  Nine tokens a face against the plain loop: {spread(by_clock)}, by CPU time {spread(by_cpu)}")


if __name__ == "__main__":
    run_script(main, Options)
