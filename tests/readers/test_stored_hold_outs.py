"""A run stores which examples it held out, and resumes with those however they would be chosen now."""

import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from samestep.cli import TASKS, main
from samestep.readers.splits import hold_out
from samestep.readers.splits.stored import StoredHoldOuts
from tests.support.commands import enter_copy, mostly_slow, refusal
from tests.support.runs import assert_identical, snapshot

ALGORITHMS = {
    "samestep.readers.splits.policy": "hold_out",
    "samestep.readers.image_text.reader": "hold_out",
    "samestep.readers.exif.reader": "hold_out",
    "samestep.tasks.series.reader": "stratified_hold_out",
    "samestep.readers.splits.folds": "stratified_folds",
}


def change_the_algorithms(monkeypatch):
    others = {
        "hold_out": lambda ids, fraction: hold_out.hold_out(~ids, fraction),
        "stratified_hold_out": lambda *given: hold_out.stratified_hold_out(*given[:-1], seed=99),
        "stratified_folds": lambda *given: hold_out.stratified_folds(*given[:-1], seed=99),
    }
    for module, name in ALGORITHMS.items():
        monkeypatch.setattr(f"{module}.{name}", others[name])
    monkeypatch.setattr(
        "samestep.readers.image_text.reader.hold_out_groups", lambda *given: others["hold_out"](*given[:2])
    )
    monkeypatch.setattr("samestep.readers.exif.reader.rarest_cameras", lambda photos, count: {photos[0].camera})


def command(name, folder):
    case = import_module(f"tests.cases.{name}")
    flags = [*case.flags(folder), *(["--calibration_photos", "7"] if name == "exif" else [])]
    steps = "--batch_size 7 --max_steps 2 --save_every 1 --keep_checkpoints 0 --log_every 1 --num_workers 0"
    return f"train {getattr(case, 'TASK', name)} {' '.join(flags)} {steps} --checkpoint_dir"


def stopped_after_step_1(run, copy):
    later = shutil.ignore_patterns("step-*2", "results.json", "finished.json", "model", "best")
    return shutil.copytree(run, copy, ignore=later)


def held_out(run):
    with np.load(Path(run, "held_out.npz")) as arrays:
        return {name: ids.tolist() for name, ids in arrays.items()}


@pytest.mark.parametrize("name", mostly_slow([*TASKS, "catalogue", "streaming", "folds"], "catalogue", "mesh"))
def test_a_resume_is_bit_identical_after_the_choice_of_held_out_examples_has_changed(
    name, tmp_path, monkeypatch, capsys
):
    train, whole = command(name, tmp_path), tmp_path / "whole"
    main(f"{train} {whole}".split())
    assert all(held_out(whole).values()) and len(held_out(whole)) == {"exif": 2, "folds": 5}.get(name, 1)
    change_the_algorithms(monkeypatch)

    resumed = stopped_after_step_1(whole, tmp_path / "resumed")
    main(f"{train} {resumed}".split())
    for run in [Path(), *(each.relative_to(whole) for each in whole.glob("folds/*"))]:
        assert_identical(resumed / run, whole / run)
    assert held_out(resumed) == held_out(whole)

    forgetful = stopped_after_step_1(whole, tmp_path / "forgetful")
    (forgetful / "held_out.npz").unlink()
    assert "holds a different run" in refusal(capsys, f"{train} {forgetful}")
    assert not (forgetful / "held_out.npz").exists()


def test_only_an_accepted_training_run_replaces_the_hold_out(tmp_path, monkeypatch, capsys):
    run = tmp_path / "run"
    train = f"{command('pretrain', tmp_path)} {run}"
    main(train.split())
    first, before = held_out(run), snapshot(run)
    assert "holds a different run" in refusal(capsys, f"{train} --max_steps 3 --val_fraction 0.4")
    assert snapshot(run) == before

    change_the_algorithms(monkeypatch)
    main(f"{train} --test_only".split())
    assert held_out(run) == first
    main(f"{train} --start_epoch 0".split())
    assert held_out(run / "set_aside/1") == first != held_out(run)
    main(f"{train} --start_epoch 0 --val_data {tmp_path / 'recordings/fast'}".split())
    assert not (run / "held_out.npz").exists()


def test_a_migrated_run_stores_its_hold_out_and_may_not_change_its_size(tmp_path, monkeypatch, capsys):
    enter_copy("mesh", tmp_path, monkeypatch)
    train = "train mesh --config run/config.yaml --checkpoint_dir run --max_steps 5"
    assert "holds a different run" in refusal(capsys, f"{train} --val_fraction 0.5")
    assert not Path("run/held_out.npz").exists()
    main(train.split())
    assert all(held_out("run").values())


def choose(folder, ids, mask):
    stored = StoredHoldOuts(folder, resumes=True)
    held = stored.choose("validation", np.array(ids) << 32, lambda: np.array(mask, bool))
    stored.save()
    return held.astype(int).tolist()


def test_equal_examples_keep_their_sides_and_other_data_is_divided_anew(tmp_path):
    assert choose(tmp_path, [5, 7, 5, 9], [0, 1, 1, 0]) == choose(tmp_path, [5, 7, 5, 9], [1, 0, 0, 0]) == [0, 1, 1, 0]
    assert choose(tmp_path, [3, 9, 7], [1, 0, 0]) == [0, 0, 1]
    assert choose(tmp_path, [1, 2], [1, 0]) == [1, 0]


def test_a_damaged_file_gives_what_it_stored_or_a_new_choice(tmp_path):
    choose(tmp_path, [1, 2, 3], [1, 0, 0])
    path = tmp_path / "held_out.npz"
    intact = path.read_bytes()
    for place in range(0, len(intact), 3):
        for damaged in (intact[:place], intact[:place] + bytes([intact[place] ^ 9]) + intact[place + 1 :]):
            path.write_bytes(damaged)
            assert choose(tmp_path, [1, 2, 3], [0, 0, 1]) in ([1, 0, 0], [0, 0, 1])
