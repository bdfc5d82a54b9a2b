"""Test accuracy with and without pre-training, on all labels and on a tenth of them, beside MiniRocket.

    python -m benchmarks.series_accuracy --data data/ucr_uea

Each run is the real script with its defaults. Pre-training sees the TRAIN file alone, without its labels.
"""

import contextlib
import io
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.recording import Array, Recording
from samestep.readers.series.simulated import simulate
from samestep.readers.series.sources import read_recordings
from samestep.utils.config import parse_options
from samestep.utils.errors import UserError, require
from samestep.utils.script import run_script

COLUMNS = ("MiniRocket", "scratch", "pre-trained", "scratch, encoder alone", "pre-trained, encoder alone")


@dataclass
class Options:
    """Compare classifiers on sets of the UCR and UEA archives."""

    data: Path | None = None
    """A folder that holds NAME/NAME_TRAIN.ts and NAME/NAME_TEST.ts. Default: one simulated set."""
    sets: tuple[str, ...] = ()
    """The names to run. Default: all."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each decides the weights, the data order and which labels are kept."""
    shares: tuple[float, ...] = (1.0, 0.1)
    """The shares of the labels to train on. Every class keeps at least one example."""
    out: Path | None = None
    """Keep the runs here, so that the same command goes on where it stopped. Default: a temporary folder."""


def main(args: Options) -> None:
    aeon = require("aeon.classification.convolution_based", "aeon", "The comparison with MiniRocket")
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        table: defaultdict[tuple[float, str], list[list[float]]] = defaultdict(list)
        sets = list(find_sets(args, out))
        for seed in args.seeds:
            for name, train, test in sets:
                folder = out / name / f"seed-{seed}"
                run("pretrain", folder / "pretrain", seed, "--train_data", train, "--val_fraction", 0)
                for share in args.shares:
                    kept = train if share == 1 else write_ts(folder / f"{share}.ts", keep(read(train), share, seed))
                    data = ("--train_data", kept, "--test_data", test)
                    plain = run("finetune", folder / f"scratch-{share}", seed, *data)
                    start = ("--pretrained_weights", folder / "pretrain")
                    tuned = run("finetune", folder / f"pretrained-{share}", seed, *data, *start)
                    row = [minirocket(aeon, read(kept), read(test), seed)]
                    row += [each[f"test/{key}"] for key in ("accuracy", "encoder_accuracy") for each in (plain, tuned)]
                    table[share, name].append([*row, plain["seconds"]])
                    print(f"{name}, seed {seed}, {share:.0%} of the labels:", *(f"{x:.3f}" for x in row), flush=True)
    for share in args.shares:
        report(share, {name: np.array(table[share, name]) for name, _, _ in sets})


def find_sets(args: Options, out: Path) -> Iterator[tuple[str, Path, Path]]:
    if args.data is None:
        print("No --data, so the signals are simulated.")
        train, test = (write_ts(out / f"simulated-{seed}.ts", simulate(90, seed, seconds=1)) for seed in (0, 1))
        yield "simulated", train, test
        return
    files = {file.stem.removesuffix("_TRAIN"): file for file in sorted(args.data.rglob("*_TRAIN.ts"))}
    for name in args.sets or files or ["NAME"]:
        if name not in files:
            raise UserError(f"{args.data} holds no {name}_TRAIN.ts. Check --data and --sets.")
        yield name, files[name], files[name].with_stem(f"{name}_TEST")


def read(path: Path) -> list[Recording]:
    return read_recordings([str(path)], RecordingOptions()).recordings


def keep(recordings: list[Recording], share: float, seed: int) -> list[Recording]:
    classes = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(recordings)).tolist():
        classes[recordings[index].label].append(recordings[index])
    return [each for own in classes.values() for each in own[: max(1, round(share * len(own)))]]


def write_ts(path: Path, recordings: list[Recording]) -> Path:
    lines = [[*(",".join(map(str, row)) for row in each.signal.read()), str(each.label)] for each in recordings]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("@classLabel true\n@data\n" + "".join(":".join(line) + "\n" for line in lines))
    return path


def run(task: str, folder: Path, seed: int, *flags: object) -> dict[str, Any]:
    """The run's results, and the CPU seconds that it took once Python had imported torch."""
    record = folder / "benchmark.json"
    if not record.exists():
        script, started = import_module(f"samestep.train.{task}"), time.process_time()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            script.main(
                parse_options(script.Options, list(map(str, (*flags, "--seed", seed, "--checkpoint_dir", folder))))
            )
        results = json.loads((folder / "results.json").read_text())
        record.write_text(json.dumps(results | {"seconds": time.process_time() - started}))
    return dict(json.loads(record.read_text()))


def minirocket(aeon: Any, train: list[Recording], test: list[Recording], seed: int) -> float:
    """aeon's classifier with its defaults. It needs equal lengths, so series are padded with zeros."""
    import torch

    longest = max(each.length for each in (*train, *test))

    def arrays(part: list[Recording]) -> tuple[Array, Array]:
        padded = [np.pad(each.signal.read(), ((0, 0), (0, longest - each.length))) for each in part]
        return np.nan_to_num(np.stack(padded)), np.array([each.label for each in part])

    threads = torch.get_num_threads()
    accuracy = aeon.MiniRocketClassifier(random_state=seed).fit(*arrays(train)).score(*arrays(test))
    torch.set_num_threads(threads)  # Numba shares OpenMP with torch, and leaves it set to all cores
    return float(accuracy)


def report(share: float, results: dict[str, Array]) -> None:
    """Each set's results are [seeds, columns]."""
    print(f"\nTest accuracy with {share:.0%} of the labels\n")
    print("| set |", " | ".join(COLUMNS), "| CPU s from scratch |\n|" + " --- |" * (len(COLUMNS) + 2))
    by_seed = np.mean(list(results.values()), 0)
    for name, rows in (results | {"mean": by_seed}).items():
        *means, seconds = rows.mean(0)
        print(f"| {name} |", " | ".join(f"{each:.3f}" for each in means), f"| {seconds:.0f} |")
    print(
        "| mean, by seed |", " | ".join(" ".join(f"{each:.3f}" for each in column) for column in by_seed.T[:-1]), "| |"
    )


if __name__ == "__main__":
    run_script(main, Options)
