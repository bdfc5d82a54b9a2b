import json

import numpy as np
import pytest
from sklearn import metrics

import samestep
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.readers.series.signal.windows import Windows
from samestep.readers.series.targets import window_targets
from samestep.utils.errors import UserError
from samestep.utils.text.csv_output import csv_text
from tests.cases.regression import flags, sines
from tests.support import processes
from tests.tasks.test_every_task import watch

SMALL = {"width": 16, "layers": 1, "heads": 2, "landmarks": 32}


def fit(folder, **options):
    return samestep.fit("finetune", checkpoint_dir=folder / "run", **SMALL | options)


def test_a_regressor_learns_in_the_targets_own_units_and_its_scores_agree_with_scikit_learn(tmp_path):
    (train, targets), (test, truth) = sines(48, 0), sines(16, 1)
    np.savez(tmp_path / "a.npz", X_train=train, y_train=targets, X_test=test, y_test=truth)
    results = fit(tmp_path, train_data=[tmp_path / "a.npz"], max_steps=60, val_fraction=0)
    predicted = samestep.load(tmp_path / "run")(test).detach().numpy()
    assert results["test/mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted), rel=1e-3)
    assert results["test/rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, predicted), rel=1e-3)
    assert results["test/r2"] == pytest.approx(metrics.r2_score(truth, predicted), rel=1e-3)
    assert results["test/r2"] > 0.8
    assert (tmp_path / "run/pictures/test_scatter.png").exists()


@pytest.mark.parametrize(
    ("labels", "targets", "classes", "said"),
    [
        (np.arange(20, 32), "auto", 12, "each is a class. For a regressor: --targets numbers"),
        (np.arange(20, 32), "numbers", 0, "targets from 20 to 31"),
        (np.arange(12) + 0.5, "classes", 12, "classes 0.5 (1)"),
    ],
)
def test_integers_stay_classes_unless_the_user_says_otherwise(tmp_path, capsys, labels, targets, classes, said):
    np.savez(tmp_path / "a.npz", X=sines(12, 0)[0], y=labels)
    fit(tmp_path, train_data=[tmp_path / "a.npz"], max_steps=1, val_fraction=0, targets=targets, landmarks=0)
    assert len(samestep.load(tmp_path / "run").card.classes) == classes
    assert said in capsys.readouterr().out


def test_words_and_class_weights_are_refused_for_a_regressor(tmp_path):
    np.savez(tmp_path / "words.npz", X=sines(4, 0)[0], y=list("abab"))
    with pytest.raises(UserError, match="has the target 'a', which is not a number"):
        fit(tmp_path, train_data=[tmp_path / "words.npz"], targets="numbers")
    np.savez(tmp_path / "numbers.npz", X=sines(8, 0)[0], y=sines(8, 0)[1])
    with pytest.raises(UserError, match="--class_weights does not apply"):
        fit(tmp_path, train_data=[tmp_path / "numbers.npz"], class_weights=["balanced"])


@pytest.mark.parametrize("rows", [200, 20_000], ids=["in memory", "cached"])
def test_a_target_that_changes_over_time_is_no_input_and_is_averaged_over_each_window(tmp_path, rows):
    table = np.random.default_rng(0).normal(size=(rows, 3)).round(4)
    (tmp_path / "a.csv").write_text(csv_text(["x", "target", "z"], table.tolist()))
    windows = Windows(read_recordings([str(tmp_path / "a.csv")], RecordingOptions()).recordings, 50, 50)
    np.testing.assert_allclose(windows.read(1), table[50:100, [0, 2]].T, atol=1e-6)
    np.testing.assert_allclose(window_targets(windows), table[:, 1].reshape(-1, 50).mean(1), atol=1e-6)


@pytest.mark.slow
def test_a_regressor_is_cross_validated_on_a_device_with_one_host_synchronisation_a_step(tmp_path):
    own = [*flags(tmp_path), "--batch_size", 7, "--micro_batch_size", 2, "--max_steps", 4, "--log_every", 1]
    own += ["--folds", 2, "--checkpoint_dir", tmp_path / "run"]
    steps = json.loads(processes.Job(watch, "finetune", own).finish().rpartition("watched")[2])
    assert [len(waits) for waits, _, _ in steps] == [1] * 12
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["cv/mae"] == pytest.approx(results["cv/pooled/mae"])  # the folds are of one size


def test_a_target_from_a_slower_sensor_is_interpolated(tmp_path):
    rows = [[np.sin(n), "" if n % 10 else n + 0.5] for n in range(101)]
    (tmp_path / "a.csv").write_text(csv_text(["x", "target"], rows))
    windows = Windows(read_recordings([str(tmp_path / "a.csv")], RecordingOptions()).recordings, 50, 50)
    np.testing.assert_allclose(window_targets(windows), [25, 75])
