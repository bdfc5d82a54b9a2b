import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import samestep
from samestep.cli import main
from samestep.readers.splits.hold_out import stratified_folds
from samestep.tasks.series.splits import WindowSplits
from samestep.utils.errors import UserError
from tests.cases import folds as case
from tests.cases.finetune import write_recordings
from tests.engine.test_launches import FSDP, ZERO
from tests.support import processes
from tests.support.crash import campaign
from tests.support.runs import assert_identical, assert_same_steps, snapshot

SMALL = {"width": 16, "layers": 1, "heads": 2, "patch": 8, "window": 24, "stride": 8, "max_steps": 3, "num_workers": 0}
GROUP = r"s(\d+)"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("folds") / "data")


def fit(data, folder, **options):
    usual = {"train_data": [data], "folds": 2, "group": GROUP, "landmarks": 0}
    return samestep.fit("finetune", checkpoint_dir=folder, **SMALL | usual | options)


@pytest.fixture(scope="module")
def run(data):
    fit(data, data.with_name("run"), test_data=[data / "*/s0_*"], label_pattern=r"/([a-z]+)/s\d")
    return data.with_name("run")


def again(run, **options):
    return samestep.fit("finetune", config=run / "config.yaml", **options)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def held_out(run, fold):
    return {row["group"] for row in rows(run / "folds.csv") if row["fold"] == str(fold)}


def trained_on(run):
    """The subjects, by the files' names."""
    files = [key[1] for key in json.loads((run / "trained_on.json").read_text())["ties"] if key[0] == "recording"]
    return {Path(file).name[1] for file in files}


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abc")), min_size=1), st.integers(2, 5), st.integers(0, 9))
def test_no_group_is_in_two_folds_and_no_fold_is_empty(examples, count, seed):
    groups, labels = zip(*examples, strict=True)
    folds = stratified_folds([[each] for each in groups], labels, count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert set(folds) == set(range(min(count, len(set(groups)))))


def test_each_fold_has_its_share_of_each_class():
    labels = "a" * 40 + "b" * 10 + "c" * 5
    folds = stratified_folds([[each] for each in range(55)], labels, 5, 0)
    for fold in range(5):
        assert Counter(np.array(list(labels))[folds == fold]) == {"a": 8, "b": 2, "c": 1}


def test_the_scores_are_those_of_models_that_never_saw_the_held_out_groups(run, data, capsys):
    results, groups = json.loads((run / "results.json").read_text()), rows(run / "cv_groups.csv")
    truth, predicted, subjects, scores = [], [], [], []
    for fold in (1, 2):
        folder, held = run / f"folds/fold-{fold}", held_out(run, fold)
        assert len(held) == 4 and trained_on(folder) == set("01234567") - held
        capsys.readouterr()
        main(["predict", str(folder), *(f"{data}/*/s{each}_*" for each in held), "--per", "window"])
        found = list(csv.DictReader(capsys.readouterr().out.splitlines()))
        own, given = [Path(row["file"]).parent.name for row in found], [row["label"] for row in found]
        scores.append(metrics.f1_score(own, given, average="macro"))
        truth, predicted = truth + own, predicted + given
        subjects += [Path(row["file"]).name[1] for row in found]
    assert [results[f"cv/fold_{fold}/macro_f1"] for fold in (1, 2)] == pytest.approx(scores)
    assert [results["cv/macro_f1"], results["cv/std/macro_f1"]] == pytest.approx([np.mean(scores), np.std(scores)])
    assert results["cv/pooled/macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    right, subjects = np.array(truth) == np.array(predicted), np.array(subjects)
    expected = {each: right[subjects == each].mean() for each in "01234567"}
    assert {row["group"]: float(row["accuracy"]) for row in groups} == pytest.approx(expected)
    assert (run / "pictures/cv_groups.png").exists() and (run / "pictures/cv_confusion.png").exists()


def test_the_runs_own_model_is_the_one_that_it_would_be_without_folds(run, tmp_path):
    plain = again(run, folds="None", checkpoint_dir=tmp_path)
    assert (run / "model/model.safetensors").read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()
    assert plain.items() < json.loads((run / "results.json").read_text()).items()
    (group,) = rows(tmp_path / "test_groups.csv")
    assert (group["group"], float(group["accuracy"])) == ("0", plain["test/accuracy"])
    with pytest.raises(UserError, match="--folds was None and is now 2"):
        again(run, checkpoint_dir=tmp_path)
    assert not (tmp_path / "folds").exists()


def test_a_finished_run_stays_as_it_is_and_can_be_compared(run, tmp_path, capsys):
    before = snapshot(run)
    results = again(run)
    with pytest.raises(UserError, match="--folds was 2 and is now 3"):
        again(run, folds=3)
    assert snapshot(run) == before
    capsys.readouterr()
    main(["compare", str(run), "--out", str(tmp_path / "a.png")])
    table = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.startswith("cv/"))
    assert float(table["cv/loss"]) == pytest.approx(results["cv/loss"], rel=1e-3)


def test_a_fold_that_was_finished_before_an_option_existed_stays_finished(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    for config in copy.rglob("config.yaml"):
        config.write_text(config.read_text().replace("encoding: utf-8\n", ""))
    for mark in copy.glob("folds/*/finished.json"):
        mark.write_text(json.dumps(json.loads(mark.read_text()) | {"options": "a digest"}))
    main(["train", "finetune", "--checkpoint_dir", str(copy)])
    assert capsys.readouterr().out.count("of 2 is finished.") == 2


def test_a_run_that_is_stopped_in_a_fold_keeps_its_options_and_their_last_change(data, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    for steps in (1, 2):
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(WindowSplits, "record_training", stop)
            fit(data, tmp_path, refit=False, max_steps=steps, val_fraction=0)
    samestep.fit("finetune", checkpoint_dir=tmp_path)
    assert json.loads((tmp_path / "folds/fold-2/results.json").read_text())["step"] == 2
    assert samestep.load(tmp_path / "folds/fold-2").card.width == 16


def test_validation_data_of_a_held_out_group_does_not_pick_that_folds_model(data, tmp_path):
    fit(data, tmp_path, val_data=[data], refit=False, max_steps=1)
    assert trained_on(tmp_path / "folds/fold-1").isdisjoint(held_out(tmp_path, 1))
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_an_encoder_that_saw_held_out_groups_is_named_unless_each_fold_repeats_it(data, tmp_path, capsys):
    samestep.fit("pretrain", train_data=[data], checkpoint_dir=tmp_path / "pre", feature_weight=0, **SMALL)
    options = {"pretrained_weights": tmp_path / "pre", "refit": False, "max_steps": 1}
    assert fit(data, tmp_path / "leaky", **options)["cv/seen_in_pretraining"] == 8
    assert "encoder has seen 8 held-out groups" in capsys.readouterr().out
    assert fit(data, tmp_path / "run", repeat_pretraining=True, **options)["cv/seen_in_pretraining"] == 0
    assert "has seen" not in capsys.readouterr().out
    for fold in (1, 2):
        repeated = tmp_path / f"run/folds/pretrain-{fold}"
        assert trained_on(repeated) == set("01234567") - held_out(tmp_path / "run", fold)
        assert samestep.load(tmp_path / f"run/folds/fold-{fold}").card.mean == samestep.load(repeated).card.mean


@pytest.mark.slow
def test_an_encoder_whose_subjects_are_unknown_is_not_called_clean(data, tmp_path, capsys):
    unnamed = write_recordings(tmp_path / "unnamed", 40)
    for file in list(unnamed.glob("*/*")):
        file.rename(unnamed / f"{file.stem[3:]}.csv") if int(file.stem[3:]) >= 32 else file.unlink()
    options = SMALL | {"max_steps": 1, "feature_weight": 0}
    samestep.fit("pretrain", train_data=[unnamed], checkpoint_dir=tmp_path / "pre", **options)
    results = fit(data, tmp_path / "run", pretrained_weights=tmp_path / "pre", refit=False, max_steps=1)
    assert "cv/seen_in_pretraining" not in results
    assert "has no record of the groups" in capsys.readouterr().out


def test_without_groups_the_stretches_of_a_recording_stay_in_one_fold(tmp_path):
    random = np.random.default_rng(0)
    for name in "abcd":
        lines = [f"{value:.3f},{('up', 'down')[n // 30 % 2]}\n" for n, value in enumerate(random.normal(size=120))]
        (tmp_path / f"{name}.csv").write_text("x,label\n" + "".join(lines))
    fit(tmp_path / "?.csv", tmp_path / "run", group=None, refit=False, max_steps=1)
    assert sorted(Path(row["file"]).stem for row in rows(tmp_path / "run/folds.csv")) == list("abcd")
    with pytest.raises(UserError, match=r"only 4 groups or distinct recordings.*Use --folds 4"):
        fit(tmp_path / "?.csv", tmp_path / "other", group=None, folds=5)


@pytest.mark.slow
def test_a_run_is_extended_or_started_again_in_every_fold(data, tmp_path):
    fit(data, tmp_path / "a", refit=False, max_steps=2)
    assert fit(data, tmp_path / "a", max_steps=4)["step"] == 4
    assert json.loads((tmp_path / "a/folds/fold-2/results.json").read_text())["step"] == 4
    fit(data, tmp_path / "a", folds=3, start_epoch=0)
    fit(data, tmp_path / "b", folds=3)
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "a/set_aside/folds-1/fold-2/model").exists()


@pytest.mark.slow
def test_kills_between_folds_lose_nothing(tmp_path):
    assert len(campaign("folds", tmp_path, "one", kills=2, seed=0)) == 2


@pytest.mark.slow
def test_a_bitwise_cross_validation_resumes_on_other_process_counts(tmp_path):
    assert len(campaign("folds", tmp_path, "bitwise", kills=3, seed=0)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("env", [FSDP, ZERO], ids=["fsdp", "zero"])
def test_each_fold_takes_the_same_steps_on_shards(tmp_path, env):
    words = ["train", "finetune", *case.flags(tmp_path), "--max_steps", 3, "--log_every", 1, "--checkpoint_dir"]
    processes.samestep(*words, tmp_path / "alone").finish()
    processes.samestep(*words, tmp_path / "sharded", processes=2, env=env).finish()
    for run in ("folds/fold-1", "folds/fold-2", "."):
        assert_same_steps(tmp_path / "sharded" / run, tmp_path / "alone" / run, 1e-4)
