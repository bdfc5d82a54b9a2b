import json
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import samestep
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.reader import load_splits
from samestep.utils.text.csv_output import csv_text
from tests.tasks.series.eeg_files import signal, write_csv
from tests.tasks.series.test_scripts import SMALL, refusal, train, weights

QUICK = (*SMALL, "--features", "covariance", "waveform", "--num_workers", 0)


def write_table(path, column="subject", people=6, label=lambda person, trial: "ab"[trial % 2], seed=0):
    random = np.random.default_rng(seed)
    rows = [
        (person, trial, label(person, trial), *(random.normal(size=2) * [1, 1 + trial % 2]).round(3))
        for person in range(people)
        for trial in range(6)
        for _ in range(24)
    ]
    path.write_text(csv_text([column, "trial", "label", "x", "y"], rows))
    return path


def split(path, **options):
    logger = MagicMock()
    options = SeriesOptions(train_data=(str(path),), val_fraction=0.3, **options)
    return load_splits(options, logger, None, labelled=True)[0], str(logger.log_messages.call_args_list)


def people_in(windows):
    return {each.id.split("/")[0] for each in windows.recordings}


@pytest.mark.parametrize("column", ["subject", "Participant ID", "user", "volunteer"])
def test_a_column_of_people_keeps_each_on_one_side_unless_that_is_turned_off(tmp_path, column):
    data = write_table(tmp_path / "a.csv", column)
    splits, said = split(data)
    assert splits.train.recordings[0].channels == ("x", "y") and f"the column {column}" in said
    for one, other in [(splits.train, splits.val), *((fold.train, fold.test) for fold in splits.folds(3))]:
        assert len(people_in(other)) == 2 and people_in(one).isdisjoint(people_in(other))
    splits, _ = split(data, auto_group=False)
    assert not any(each.group for each in splits.train.recordings)


@pytest.mark.parametrize("name", ["{}/sub-0{}_run-{}.csv", "{}/Subject{}_{}.csv"])
def test_people_are_known_by_their_files_names(tmp_path, name):
    for number in range(24):
        write_csv(tmp_path / name.format("ab"[number % 2], number // 4, number), signal(number, 1))
    splits, _ = split(tmp_path)
    assert [len({each.group for each in side.recordings}) for side in (splits.train, splits.val)] == [4, 2]


def test_people_are_known_by_an_array_or_a_table_of_labels(tmp_path):
    values, people = np.random.default_rng(0).normal(size=(24, 2, 9)), np.arange(24) // 4
    np.savez(tmp_path / "a.npz", X=values, y=np.arange(24) % 2, subjects=people)
    np.save(tmp_path / "a.npy", values)
    (tmp_path / "about.csv").write_text(csv_text(["label", "patient"], zip(np.arange(24) % 2, people, strict=True)))
    for splits, _ in (split(tmp_path / "a.npz"), split(tmp_path / "a.npy", labels=(str(tmp_path / "about.csv"),))):
        assert len(splits.val) == 8 and len({int(each.id) // 4 for each in splits.val.recordings}) == 2


@pytest.mark.parametrize(
    ("options", "note"),
    [({"people": 1}, "are of one person"), ({"label": lambda person, _: f"p{person}"}, "each class is of one person")],
)
def test_recordings_are_held_out_where_no_person_can_be(tmp_path, options, note):
    splits, said = split(write_table(tmp_path / "a.csv", **options))
    assert note in said and people_in(splits.val) == people_in(splits.train)


def test_a_signal_named_like_a_person_stays_a_channel(tmp_path):
    for number in range(4):
        write_csv(tmp_path / "ab"[number % 2] / f"{number}.csv", signal(number, 1).round(), ["x", "pid", "y"])
    assert split(tmp_path)[0].train.recordings[0].channels == ("x", "pid", "y")


def test_the_saved_heads_know_the_held_out_people_and_validation_does_not(tmp_path, capsys):
    data, test = write_table(tmp_path / "a.csv", people=3), write_table(tmp_path / "b.csv", people=2, seed=1)
    flags = ("--train_data", data, "--test_data", test, "--val_fraction", 0.3, *QUICK, "--max_steps", 2)
    refitted, plain = (
        train("finetune", tmp_path / "a", *flags),
        train("finetune", tmp_path / "b", *flags, "--no_refit_heads"),
    )
    assert refitted["val/loss"] == plain["val/loss"] and refitted["test/loss"] != plain["test/loss"]
    for name, count in (("a/model", 18), ("a/best", 18), ("b/best", 12)):
        assert len(load_file(tmp_path / name / "model.safetensors")["mix.fixed.heads.covariance.landmarks"]) == count
    assert "from before that fit" in (tmp_path / "a/best/README.md").read_text()
    assert refitted["overlap/test/groups_in_training"] == 2

    checkpoint = max((tmp_path / "a/checkpoints").iterdir())
    again = train("finetune", tmp_path / "c", *flags, "--test_only", "--test_ckpt", checkpoint)
    assert again["test/loss"] == pytest.approx(refitted["test/loss"])
    scoring = ("--checkpoint_dir", tmp_path / "a", "--test_only", "--train_data", data, "--val_fraction", 0.3)
    assert "cannot score it" in refusal(capsys, "train", "finetune", *scoring)


def test_an_extended_run_saves_the_refitted_model_of_the_longer_run(tmp_path):
    flags = ("--train_data", write_table(tmp_path / "a.csv", people=3), *QUICK, "--schedule", "constant")
    flags += ("--warm_lr_iters", 0)
    train("finetune", tmp_path / "a", *flags, "--max_steps", 2)
    for name in "ab":
        train("finetune", tmp_path / name, *flags, "--max_steps", 4)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)
    assert samestep.load(tmp_path / "a").card == samestep.load(tmp_path / "b").card


def test_final_scores_have_intervals_over_people_and_say_what_pretraining_saw(tmp_path):
    from scipy import stats

    data, test = write_table(tmp_path / "a.csv", people=4), write_table(tmp_path / "b.csv", people=6, seed=1)
    train("pretrain", tmp_path / "pre", "--train_data", data, *SMALL, "--max_steps", 1, "--feature_weight", 0)
    flags = ("--train_data", data, "--test_data", test, "--pretrained_weights", tmp_path / "pre", "--folds", 2)
    results = train("finetune", tmp_path / "run", *flags, *QUICK, "--max_steps", 1)
    assert results["overlap/test/groups_in_pretraining"] == results["overlap/cv/groups_in_pretraining"] == 4
    assert "4 of 6 test groups also occur in the pretraining data" in (tmp_path / "run/model/README.md").read_text()
    for key in ("test/accuracy", "test/balanced_accuracy", "cv/accuracy", "cv/pooled/auroc"):
        assert results[f"ci95_low/{key}"] <= results[key] <= results[f"ci95_high/{key}"]
        assert results[f"chance/{key}"] == 0.5

    # With equal and balanced groups, kappa is the mean of the groups' own, whose interval is Student's.
    kappas = np.genfromtxt(tmp_path / "run/test_groups.csv", delimiter=",", names=True)["kappa"]
    low, _ = stats.t.interval(0.95, 5, kappas.mean(), stats.sem(kappas))
    assert results["ci95_low/test/kappa"] == pytest.approx(low)
    assert "ci95_low/val/loss" not in json.loads((tmp_path / "pre/results.json").read_text())  # of one person
