"""Every task gets the same folders and bad files, and gives the same splits, counts and verdict. So does `inspect`."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

from samestep.cli import TASKS, main
from samestep.readers.io.paths import matching, walk
from samestep.readers.mesh.files import write_mesh
from samestep.readers.splits.policy import Splits
from samestep.tasks.mesh.primitives import primitive
from samestep.utils.errors import UserError
from samestep.utils.outputs import write_output
from tests.readers.formats import load
from tests.support.commands import mostly_slow
from tests.support.runs import logged

BAD = "bad"


def write_photo(path, number):
    exif = Image.Exif()
    exif[Base.Make] = f"Camera {number % 2}"
    pixels = np.random.default_rng(number).integers(0, 256, (20, 20, 3), np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)


def write_recording(path, number):
    rows = np.random.default_rng(number).normal(size=(32, 2)).round(3)
    path.write_text("x,y,label\n" + "".join(f"{x},{y},{'ab'[number % 2]}\n" for x, y in rows))


def write_box(path, number):
    write_mesh(path, *primitive("box", 0.1 + number / 30))


KINDS = {
    **dict.fromkeys(("contrastive", "vlm", "exif"), (".jpg", write_photo)),
    **dict.fromkeys(("pretrain", "finetune"), (".csv", write_recording)),
    "mesh": (".obj", write_box),
}


def write_folders(task, folders):
    """An example for each number, equal where the numbers are equal, and an empty file for each BAD."""
    suffix, write = KINDS[task]
    for folder, numbers in folders.items():
        Path(folder).mkdir(parents=True, exist_ok=True)
        for position, number in enumerate(numbers):
            path = Path(folder, f"item{position}{suffix}")
            path.touch() if number == BAD else write(path, number)
            if task in ("contrastive", "vlm"):
                path.with_suffix(".txt").write_text(f"number {number}")


class Outcome(NamedTuple):
    counts: tuple[int, int, int] | None  # training, validation, test; None if the run stops
    bad: int = 0
    says: str = ""


TRAIN, VAL, TEST = range(20), range(20, 24), range(24, 30)
DIVIDED = {"d/train": TRAIN, "d/val": VAL, "d/test": TEST}
CASES = {
    "one folder": ({"d": TRAIN}, "", Outcome((18, 2, 0))),
    "nothing held out": ({"d": TRAIN}, "--val_fraction 0", Outcome((20, 0, 0))),
    "copies stay together": ({"d": [*TRAIN, *TRAIN]}, "", Outcome((36, 4, 0))),
    "three splits": (DIVIDED, "", Outcome((20, 4, 6))),
    "other spellings": ({"d/Training": TRAIN, "d/dev": VAL, "d/test_set": TEST}, "", Outcome((20, 4, 6))),
    "no validation split": ({"d/train": TRAIN, "d/test": TEST}, "", Outcome((18, 2, 6))),
    "named data wins": (DIVIDED | {"v": [30, 31]}, "--val_data v", Outcome((20, 2, 6))),
    "one folder for all three": (DIVIDED, "--val_data d --test_data d", Outcome((20, 4, 6))),
    "a stand-in": (
        {"d": TRAIN, "t/train": [30, 31], "t/val": VAL},
        "--test_data t --val_fraction 0.1",
        Outcome((18, 2, 4), 0, "t has no test data, so its validation data is used"),
    ),
    "no training split": ({"d/val": VAL, "d/test": TEST}, "", Outcome(None, 0, "but no training data")),
    "no files": ({"d": []}, "", Outcome(None, 0, "d holds no")),
    "a leak": (DIVIDED | {"d/test": [*TEST, 3]}, "", Outcome((20, 4, 7), 0, "1 of 7 test")),
    "few bad files": (DIVIDED | {"d/train": [*TRAIN, BAD], "d/val": [*VAL, BAD]}, "", Outcome((20, 4, 6), 2)),
    "many bad training files": (DIVIDED | {"d/train": [*TRAIN, *[BAD] * 3]}, "", Outcome(None, 3, "3 of 23")),
    "a higher limit": (DIVIDED | {"d/train": [*TRAIN, *[BAD] * 3]}, "--max_bad_fraction 0.2", Outcome((20, 4, 6), 3)),
    "many bad files in all": (DIVIDED | {"d/test": [*TEST, *[BAD] * 4]}, "", Outcome(None, 4, "4 of 34")),
    "a mostly bad split": (DIVIDED | {"d/val": [20, 21, *[BAD] * 3]}, "", Outcome(None, 3, "3 of 5")),
    "a split of bad files": (DIVIDED | {"d/val": [BAD]}, "", Outcome(None, 1, "None of the validation")),
}


def run(capsys, command, task, flags):
    """The exit status, and all that was printed."""
    try:
        main([command, task, *flags.split(), *(["--patch_size", "16"] if task == "exif" else [])])
    except SystemExit as stopped:
        return stopped.code, "".join(capsys.readouterr())
    return 0, "".join(capsys.readouterr())


def counts_in(printed):
    found = {word: int(count) for count, word in re.findall(r"^ *(\d+) (training|validation|test) ", printed, re.M)}
    return tuple(found.get(word, 0) for word in ("training", "validation", "test"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


EACH_READER = mostly_slow(TASKS, "contrastive", "finetune")


@pytest.mark.parametrize("task", EACH_READER)
@pytest.mark.parametrize("case", CASES)
def test_every_task_and_inspect_give_the_same_splits_counts_and_verdict(task, case, capsys, monkeypatch):
    folders, flags, expected = CASES[case]
    write_folders(task, folders)
    report = Splits.report

    def end_before_the_model(splits, logger, args):
        report(splits, logger, args)
        logger.write_skipped()
        raise SystemExit(0)

    monkeypatch.setattr(Splits, "report", end_before_the_model)
    monkeypatch.setattr("samestep.tasks.common.inspection.contact_sheet", lambda cells: Image.new("RGB", (1, 1)))
    training = run(capsys, "train", task, f"--train_data d --checkpoint_dir run {flags}")
    inspection = run(capsys, "inspect", task, f"d --check {flags}")

    for status, printed in (training, inspection):
        assert status == (0 if expected.counts else 2), printed
        assert expected.counts in (None, counts_in(printed))
        assert expected.says in printed
        assert ("also occur in the training data" in printed) == (case == "a leak")
    assert ("No problems." in inspection[1]) == (expected == Outcome(expected.counts))
    if expected.bad:
        assert f"\n{expected.bad} of " in inspection[1]
        assert len(list(csv.DictReader(Path("run/skipped.csv").read_text().splitlines()))) == expected.bad


@pytest.mark.parametrize("task", EACH_READER)
@pytest.mark.parametrize("case", ["no training split", "many bad training files", "a split of bad files"])
def test_without_check_inspect_succeeds_if_it_can_list_examples_and_still_gives_the_verdict(task, case, capsys):
    folders, _, expected = CASES[case]
    write_folders(task, folders)
    status, printed = run(capsys, "inspect", task, "d")
    assert status == 0 and "No problems" not in printed
    assert re.match(f"Training would stop: .*{expected.says}", printed.splitlines()[-1])
    assert run(capsys, "inspect", task, "d --jsonl")[0] == 0


@pytest.mark.parametrize("task", TASKS)
def test_inspect_fails_if_no_example_can_be_listed(task, capsys):
    write_folders(task, {"d": [BAD, BAD]})
    assert run(capsys, "inspect", task, "d")[0] == 2


@pytest.mark.parametrize("task", EACH_READER)
@pytest.mark.parametrize(("limit", "counts"), [(3, (3, 0, 0)), (22, (20, 2, 0)), (99, (20, 4, 6))])
def test_a_limit_takes_the_first_examples_of_every_task(task, limit, counts, capsys):
    write_folders(task, DIVIDED)
    assert counts_in(run(capsys, "inspect", task, f"d --limit {limit} --val_fraction 0")[1]) == counts
    assert run(capsys, "inspect", task, f"d --limit {limit} --jsonl")[1].count('{"') == sum(counts)


def test_an_archive_brings_its_test_arrays_and_a_limit_counts_recordings(capsys):
    values = np.random.default_rng(0).normal(size=(26, 2, 16))
    np.savez("a.npz", X_train=values[:20], y_train=np.arange(20) % 2, X_test=values[20:], y_test=np.arange(6) % 2)
    assert counts_in(run(capsys, "inspect", "finetune", "a.npz")[1]) == (18, 2, 6)
    assert run(capsys, "inspect", "finetune", "a.npz --limit 5 --jsonl")[1].count('{"') == 5


def test_a_test_split_without_labels_is_passed_over_unless_it_is_named(capsys):
    write_folders("finetune", {"d/train": TRAIN, "d/test": []})
    Path("d/test/a.csv").write_text("x,y\n1,2\n3,4\n")
    status, printed = run(capsys, "inspect", "finetune", "d")
    assert (status, counts_in(printed)) == (0, (18, 2, 0)) and "test split of the training data is not used" in printed
    assert run(capsys, "inspect", "finetune", "d --test_data d")[0] == 2


@pytest.mark.parametrize(("numbers", "cause"), [([0, 2, 4], "a classifier needs two"), ([], "gives no classes")])
def test_inspect_knows_that_only_finetune_needs_classes(numbers, cause, capsys):
    write_folders("finetune", {"d": numbers})
    if not numbers:
        Path("d/a.csv").write_text("x,y\n1,2\n3,4\n")
    status, printed = run(capsys, "inspect", "finetune", "d --check")
    assert status == 2 and cause in printed
    assert run(capsys, "inspect", "pretrain", "d --check")[0] == 0


@pytest.mark.parametrize(("data", "folder"), [(".", "runs/a"), (".", "."), ("**/*.csv", "test")])
def test_a_run_inside_its_data_resumes(data, folder, capsys):
    write_folders("pretrain", {".": TRAIN})
    flags = f"--train_data {data} --checkpoint_dir {folder} --width 8 --layers 1 --feature_weight 0 --log_every 1"
    for steps in (1, 2):
        status, printed = run(capsys, "train", "pretrain", f"{flags} --max_steps {steps} --max_bad_fraction 0")
        assert (status, counts_in(printed)) == (0, (18, 2, 0)), printed
    assert list(logged(Path(folder), "train/loss")) == [1, 2]


@pytest.mark.parametrize(
    ("folders", "options", "goes_on"),
    [
        (DIVIDED, {"text_column": "note"}, True),
        (DIVIDED | {"d/val": [BAD]}, {}, True),
        (CASES["many bad training files"][0], {}, True),
        (CASES["many bad files in all"][0], {}, False),
    ],
)
def test_only_the_overall_share_of_bad_examples_stops_a_run_that_resumes(folders, options, goes_on):
    def verdict(**more):
        try:
            load("d", checkpoint_dir="run", **options, **more).check(max_bad_fraction=0.1)
        except UserError:
            return False
        return True

    write_folders("contrastive", folders)
    assert not verdict()
    Path("run/checkpoints/step-00000001").mkdir(parents=True)
    assert verdict() == goes_on
    assert not verdict(start_epoch=0)


def test_a_commands_outputs_are_data_only_where_their_folder_is_named():
    write_folders("mesh", {"d": [1]})
    write_output("--out", "remesh", Path("d/samples/item0.obj"), Path("d/item0.obj").read_text())
    assert list(walk(Path("d"))) == list(walk(Path("d/samples"))) == ["item0.obj"]
    assert matching("d/**/*.obj") == [Path("d/item0.obj")]
    assert matching("d/samples/*.obj") == [Path("d/samples/item0.obj")]


@pytest.mark.parametrize("task", ["contrastive", "exif"])
def test_a_sheet_replaces_no_photo_and_never_becomes_one(task, capsys):
    write_folders(task, {"d": [*TRAIN, BAD]})
    for photo in (Path("d/item0.jpg"), Path("d/item20.jpg")):
        before = photo.read_bytes()
        status, printed = run(capsys, "inspect", task, f"d --sheet {photo}")
        assert (status, photo.read_bytes()) == (2, before) and "would replace" in printed
    assert run(capsys, "inspect", task, "d --sheet d/sheet.png") == run(
        capsys, "inspect", task, "d --sheet d/sheet.png"
    )
