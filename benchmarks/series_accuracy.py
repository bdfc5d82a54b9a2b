"""Accuracy on UCR sets, on evoked responses across days and on unseen people, and the gain from pre-training.

    python -m benchmarks.series_accuracy --data data/ucr_more --shares 1 --no_pretraining
    python -m benchmarks.series_accuracy --days data/muse_p300/session1 data/muse_p300/session2
    python -m benchmarks.series_accuracy --people data/eeg_arithmetic

Each run is the real script, with its defaults or a recipe. Pre-training sees the training part alone, without its
labels. aeon's MiniRocket and pyRiemann run on the same splits where they are installed.
"""

import contextlib
import csv
import io
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from benchmarks import RECIPES, series_peers
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.preparing import Reading
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.readers.series.signal.recording import Array, Recording
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.simulated import simulate
from samestep.utils.errors import UserError
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script

FOLDS, SECONDS = 6, 5
Scores = dict[tuple[str, str, str], float]  # by table, row and column


@dataclass
class Options:
    """Compare series classifiers. With no data at all, it runs on one simulated set."""

    data: Path | None = None
    """A folder that holds NAME_TRAIN and NAME_TEST files of the UCR and UEA archives, as .ts or .tsv."""
    sets: tuple[str, ...] = ()
    """The names in --data to run. Default: all."""
    days: tuple[Path, Path] | None = None
    """Recordings for recipes/finetune_erp.yaml, with two kinds of event: those to train on, and those to test."""
    people: Path | None = None
    """EEG for recipes/finetune_eeg.yaml: a folder for each class, with a file for each person."""
    group: str = r"(\d+)"
    """The person, in the name of a file in --people."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each decides the weights, the data order, the folds and which labels are kept."""
    shares: tuple[float, ...] = (1.0, 0.1)
    """The shares of the labels to train on: of each class's examples, or of the people."""
    pretraining: bool = True
    """Also fine-tune from a pre-trained model."""
    transformer: bool = True
    """Train the transformer. Without it, every run takes one step, and only the fixed heads' scores count."""
    features: tuple[str, ...] = ()
    """The fixed heads, in place of the usual ones."""
    keep_signal: bool = False
    """Let the fixed heads hold raw pieces of the training signal."""
    jobs: int = 1
    """Runs at once, each on one thread."""
    out: Path | None = None
    """Keep the runs here, so that the same command goes on where it stopped. Default: a temporary folder."""


def main(args: Options) -> None:
    for package in ("aeon", "pyriemann"):
        if not find_spec(package):
            print(f"{package} is not installed, so it does not run.")
    if args.jobs < 1:
        raise UserError("--jobs must be at least 1.")
    os.environ["OMP_NUM_THREADS"] = "1"  # for the pool's processes
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        cells: defaultdict[tuple[str, str, str], defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        jobs = list(plan(args, args.out or Path(scratch)))
        for (seed, _), scores in zip(jobs, pool.map(call, [job for _, job in jobs]), strict=True):
            for (table, row, column), score in scores.items():
                print(f"{table}; {row}; {column}; seed {seed}: {score:.3f}", flush=True)
                cells[table, row, column][seed].append(score)
    report({key: [float(np.mean(own)) for own in by_seed.values()] for key, by_seed in cells.items()})


def plan(args: Options, out: Path) -> Iterator[tuple[int, Callable[[], Scores]]]:
    """Each job with its seed."""
    for seed in args.seeds if args.people else ():
        yield seed, partial(across_people, args, out / "people" / f"seed-{seed}", seed)
    for seed in args.seeds if args.days else ():
        yield seed, partial(across_days, args, out / "days" / f"seed-{seed}", seed)
    for name, train, test in find_sets(args, out):
        for seed in args.seeds:
            yield seed, partial(archive_set, args, out / name / f"seed-{seed}", seed, name, train, test)
    for seed in args.seeds if args.people and args.pretraining else ():
        for fold in range(FOLDS):
            yield seed, partial(pretraining_gain, args, out / "gain" / f"seed-{seed}-fold-{fold}", seed, fold)


def archive_set(args: Options, folder: Path, seed: int, name: str, train: Path, test: Path) -> Scores:
    starts: dict[str, tuple[object, ...]] = {"scratch": ()}
    if args.pretraining:
        run(args, "pretrain", folder / "pretrain", seed, "--train_data", train, "--val_fraction", 0)
        starts["pre-trained"] = ("--pretrained_weights", folder / "pretrain")
    scores = {}
    for share in args.shares:
        kept = train if share == 1 else write_ts(folder / f"{share}.ts", keep(read(train), share, seed))
        table = f"Test accuracy with {share:.0%} of the labels"
        for start, flags in starts.items():
            found = run(
                args, "finetune", folder / f"{start}-{share}", seed, "--train_data", kept, "--test_data", test, *flags
            )
            scores[table, name, start] = found["test/accuracy"]
            scores[table, name, f"{start}, transformer alone"] = found["test/encoder_accuracy"]
            scores[table, name, f"{start}, fixed heads alone"] = found["test/fixed_accuracy"]
        if find_spec("aeon"):
            peer = partial(series_peers.minirocket, seed=seed)
            scores[table, name, "MiniRocket"] = peer_score(peer, accuracy_score, read(kept), read(test))
    return scores


def across_days(args: Options, folder: Path, seed: int) -> Scores:
    assert args.days
    recipe, table = RECIPES / "finetune_erp.yaml", "AUROC on another day"
    found = run(
        args, "finetune", folder, seed, "--config", recipe, "--train_data", args.days[0], "--test_data", args.days[1]
    )
    scores = {(table, "", "samestep"): found["test/auroc"]}
    if find_spec("pyriemann"):
        options = parse_options(import_module("samestep.train.finetune").Options, ["--config", str(recipe)])
        reading = Reading(SignalProcessing.of(options))
        train, test = (read_recordings([str(day)], options, reading=reading).recordings for day in args.days)
        scores[table, "", "pyRiemann"] = peer_score(series_peers.xdawn_tangent_space, roc_auc_score, train, test)
    return scores


def across_people(args: Options, folder: Path, seed: int) -> Scores:
    assert args.people
    table, flags = "Balanced accuracy on unseen people", ("--group", args.group, "--folds", FOLDS, "--no_refit")
    found = run(
        args, "finetune", folder, seed, "--config", RECIPES / "finetune_eeg.yaml", "--train_data", args.people, *flags
    )
    scores = {(table, "", "samestep"): found["cv/balanced_accuracy"]}
    scores[table, "", "fixed heads' accuracy"] = found["cv/fixed_accuracy"]
    scores[table, "", "transformer's accuracy"] = found["cv/encoder_accuracy"]
    if find_spec("pyriemann"):
        recordings = read_recordings([str(args.people)], RecordingOptions(group=args.group)).recordings
        folds = {row["group"]: row["fold"] for row in csv.DictReader((folder / "folds.csv").read_text().splitlines())}
        rate, each = recordings[0].rate or 0, []
        peer = partial(series_peers.band_tangent_space, rate=rate)
        for fold in set(folds.values()):
            train, test = ([own for own in recordings if (folds[own.group] == fold) == held] for held in (False, True))
            each.append(peer_score(peer, balanced_accuracy_score, train, test, round(SECONDS * rate)))
        scores[table, "", "pyRiemann"] = float(np.mean(each))
    return scores


def pretraining_gain(args: Options, folder: Path, seed: int, fold: int) -> Scores:
    """Every sixth person is held out, also from pre-training."""
    assert args.people
    files = defaultdict(list)
    for file in sorted(args.people.glob("*/*")):
        files[re.findall(args.group, file.stem)[0]].append(file)
    held = sorted(files)[fold::FOLDS]
    others = np.random.default_rng([seed, fold]).permutation(sorted(set(files) - set(held))).tolist()

    def data(flag: str, people: list[str]) -> list[object]:
        return [flag, *(file for person in sorted(people) for file in files[person])]

    shared = ("--group", args.group, "--val_fraction", 0)
    recipe = ("--config", RECIPES / "pretrain_eeg.yaml")
    run(args, "pretrain", folder / "pretrain", seed, *recipe, *shared, *data("--train_data", others))
    scores, table = {}, "Balanced accuracy on unseen people, with and without pre-training"
    for share in args.shares:
        labelled = others[: max(1, round(share * len(others)))]
        flags = ("--config", RECIPES / "finetune_eeg.yaml", *data("--train_data", labelled), *data("--test_data", held))
        for start, own in (("scratch", ()), ("pre-trained", ("--pretrained_weights", folder / "pretrain"))):
            found = run(args, "finetune", folder / f"{start}-{share}", seed, *flags, *shared, *own)
            row = f"{share:.0%} of the people labelled"
            scores[table, row, start] = found["test/balanced_accuracy"]
            scores[table, row, f"{start}, fixed heads' accuracy"] = found["test/fixed_accuracy"]
            scores[table, row, f"{start}, transformer's accuracy"] = found["test/encoder_accuracy"]
    return scores


def find_sets(args: Options, out: Path) -> Iterator[tuple[str, Path, Path]]:
    if args.data:
        files = {file.stem.removesuffix("_TRAIN"): file for file in sorted(args.data.rglob("*_TRAIN.ts*"))}
        for name in args.sets or files or ["NAME"]:
            if name not in files:
                raise UserError(f"{args.data} holds no {name}_TRAIN.ts or .tsv. Check --data and --sets.")
            yield name, files[name], files[name].with_stem(f"{name}_TEST")
    elif not (args.days or args.people):
        print("No --data, so the signals are simulated.")
        train, test = (write_ts(out / f"simulated-{seed}.ts", simulate(90, seed, seconds=1)) for seed in (0, 1))
        yield "simulated", train, test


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


def run(args: Options, task: str, folder: Path, seed: int, *flags: object) -> dict[str, Any]:
    record = folder / "benchmark.json"
    if not record.exists():
        script = import_module(f"samestep.train.{task}")
        if not args.transformer:
            flags += ("--max_steps", 1, *(("--feature_weight", 0) if task == "pretrain" else ()))
        if args.features and task == "finetune":
            flags += ("--features", *args.features)
        if args.keep_signal and task == "finetune":
            flags += ("--keep_signal",)
        words = (*flags, "--seed", seed, "--checkpoint_dir", folder, "--num_workers", 0)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            script.main(parse_options(script.Options, list(map(str, words))))
        record.write_bytes((folder / "results.json").read_bytes())
    return dict(json.loads(record.read_text()))


def peer_score(peer: Any, metric: Any, train: list[Recording], test: list[Recording], window: int = 0) -> float:
    """Peers need equal lengths, so windows are padded with zeros."""
    parts = [Windows(each, window, window) for each in (train, test)]
    longest = max(part.lengths.max() for part in parts)

    def arrays(part: Windows) -> tuple[Array, Array]:
        padded = [
            np.pad(part.read(index), ((0, 0), (0, longest - length))) for index, length in enumerate(part.lengths)
        ]
        labels = np.array([each.label for each in part.recordings])[part.owners]
        return np.nan_to_num(np.stack(padded)).astype(float), labels

    (known, labels), (new, truth) = map(arrays, parts)
    probabilities = peer(known, labels, new)
    given = probabilities[:, 1] if metric is roc_auc_score else np.unique(labels)[probabilities.argmax(1)]
    return float(metric(truth, given))


def report(cells: dict[tuple[str, str, str], list[float]]) -> None:
    """Each cell has a score for each seed."""
    for table in dict.fromkeys(key[0] for key in cells):
        names, columns = (list(dict.fromkeys(key[part] for key in cells if key[0] == table)) for part in (1, 2))
        rows = {name: np.array([cells[table, name, column] for column in columns]) for name in names}
        rows |= {"mean": np.mean(list(rows.values()), 0)} if table.startswith("Test accuracy") else {}
        print(f"\n{table}: the mean, and each seed\n\n| |", " | ".join(columns), "|\n|" + " --- |" * (len(columns) + 1))
        for name, row in rows.items():
            texts = (f"{seeds.mean():.4f} ({' '.join(f'{each:.3f}' for each in seeds)})" for seeds in row)
            print(f"| {name} |", " | ".join(texts), "|")


if __name__ == "__main__":
    run_script(main, Options)
