import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy.signal import resample_poly

import samestep
from samestep.cli import main
from samestep.utils.errors import UserError
from samestep.utils.text.csv_output import csv_text
from tests.support.commands import RELEASED
from tests.tasks.series.test_scripts import predictions, refusal, train

SMALL = {"width": 16, "layers": 1, "heads": 2, "landmarks": 16, "num_workers": 0, "val_fraction": 0}
RATE, STRETCH = 100, 60
LABELS = np.repeat(["slow", "fast"] * 4, STRETCH)


def signal(seed):
    """[2, time], whose period changes with LABELS."""
    phase = np.cumsum(np.where(LABELS == "slow", 1 / 20, 1 / 5))
    return (40 * np.sin(2 * np.pi * phase) + np.random.default_rng(seed).normal(0, 4, (2, len(LABELS)))).round(4)


def write(path, values, rate=RATE, **more):
    columns = {"time": np.arange(values.shape[1]) / rate, "x": values[0], "y": values[1], **more}
    path.write_text(csv_text(list(columns), zip(*(each.tolist() for each in columns.values()), strict=True)))
    return path


def fit(folder, data, **options):
    samestep.fit("finetune", train_data=[data], checkpoint_dir=folder / "run", **SMALL | options)
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each stretch of one class is a window."""
    folder = tmp_path_factory.mktemp("predict")
    return fit(folder, write(folder / "train.csv", signal(0), label=LABELS), max_steps=30)


def probabilities(rows):
    return [[float(row[f"p_{name}"]) for name in ("fast", "slow")] for row in rows]


@pytest.mark.parametrize("per", ["recording", "window"])
def test_predictions_are_the_same_with_true_labels_wrong_ones_and_none(run, tmp_path, capsys, per):
    found = []
    for labels in ({}, {"label": LABELS}, {"label": np.roll(LABELS, 25)}):
        found.append(predictions(capsys, run, write(tmp_path / "a.csv", signal(1), **labels), "--per", per))
    assert found[0] == found[1] == found[2]
    assert len(found[0]) == (1 if per == "recording" else 8)


def test_windows_have_their_times_and_are_drawn_in_the_colour_of_their_class(run, tmp_path, capsys):
    file, plot = write(tmp_path / "a.csv", signal(1)), tmp_path / "plot.png"
    rows = predictions(capsys, run, file, "--per", "window", "--plot", plot)
    assert [row["label"] for row in rows] == list(LABELS[::STRETCH])
    times = [(float(row["start_seconds"]), float(row["stop_seconds"])) for row in rows]
    np.testing.assert_allclose(times, 0.6 * (np.arange(8)[:, None] + [0, 1]), atol=1e-4)
    pixels = np.asarray(Image.open(plot), int)
    is_coloured = np.ptp(pixels, axis=2) > 20
    row = np.flatnonzero(is_coloured.mean(1) > 0.8)[-2]  # under the last channel's trace
    left, right = np.flatnonzero(is_coloured[row])[[0, -1]]
    colours = [tuple(pixels[row, round(left + (right - left) * (window + 0.5) / 8)]) for window in range(8)]
    assert len(set(colours[::2])) == len(set(colours[1::2])) == 1 and colours[0] != colours[1]
    (tmp_path / "mine.png").write_text("mine")
    assert "did not write" in refusal(capsys, "predict", run, file, "--plot", tmp_path / "mine.png")


@pytest.mark.parametrize("factor", [1e-6, 1e-3, 9.81])
def test_other_units_are_refused_until_their_scale_is_given(run, tmp_path, capsys, factor):
    expected = probabilities(predictions(capsys, run, write(tmp_path / "a.csv", signal(1)), "--per", "window"))
    other = write(tmp_path / "b.csv", signal(1) * factor, label=LABELS)
    scoring = ("train", "finetune", "--test_only", "--test_ckpt", run, "--checkpoint_dir", tmp_path / "scored")
    for words in (("predict", run), ("embed", "--out", tmp_path / "a.parquet", run), (*scoring, "--test_data")):
        assert "as if in other units" in refusal(capsys, *words, other)
    converted = predictions(capsys, run, other, "--per", "window", "--scale", 1 / factor)
    np.testing.assert_allclose(probabilities(converted), expected, atol=1e-3)
    assert predictions(capsys, run, other, "--scale", 1)


def test_a_recording_as_quiet_as_one_class_of_training_is_no_other_unit(tmp_path, capsys):
    loudness = np.where(LABELS == "slow", 0.01, 1)
    run = fit(tmp_path, write(tmp_path / "train.csv", signal(0) * loudness, label=LABELS), max_steps=1)
    for factor in (0.005, 3):
        main(["predict", str(run), str(write(tmp_path / "a.csv", signal(1)[:, :STRETCH] * factor))])
        assert "warning" not in capsys.readouterr().err


def test_another_sampling_rate_is_resampled_to_the_models(run, tmp_path, capsys):
    faster = resample_poly(signal(1), 4, 1, axis=1).round(4)  # so the fast class has the slow one's period in samples
    file = write(tmp_path / "a.csv", faster, 4 * RATE, label=np.repeat(LABELS, 4))
    rows = predictions(capsys, run, file, "--per", "window")
    assert [row["label"] for row in rows] == list(LABELS[::STRETCH])
    assert [float(row["start_seconds"]) for row in rows] == pytest.approx(0.6 * np.arange(8))
    in_python = samestep.load(run).predict(faster, per="window", rate=4 * RATE)
    np.testing.assert_allclose(in_python, probabilities(rows), atol=1e-4)
    scored = train("finetune", tmp_path / "scored", "--test_only", "--test_ckpt", run, "--test_data", file)
    assert scored["test/accuracy"] == 1
    assert len(predictions(capsys, run, file, "--per", "window", "--no_match_rates")) == 32


def test_a_loaded_model_treats_an_array_as_the_commands_treat_its_file(run, tmp_path, capsys):
    model, values = samestep.load(run), signal(1)
    file = write(tmp_path / "a.csv", values, label=np.full(len(LABELS), "mixed"))
    expected = probabilities(predictions(capsys, run, file, "--per", "window"))
    np.testing.assert_allclose(model.predict(values, per="window"), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(np.stack([values] * 2)), [np.mean(expected, 0)] * 2, atol=1e-5)
    backwards = values[::-1][None, ::-1, :STRETCH][..., ::-1]
    assert torch.equal(model(backwards), model(torch.tensor(backwards.copy())))
    with pytest.raises(UserError, match=r"times smaller.*scale=1e"):
        model.predict(values * 1e-6)
    np.testing.assert_allclose(model.predict(values * 1e-6, per="window", scale=1e6), expected, atol=1e-4)

    main(["embed", str(run), str(file), "--out", str(tmp_path / "vectors.parquet")])
    table = pq.read_table(tmp_path / "vectors.parquet").to_pydict()
    assert (table["file"], table["label"]) == ([str(file)] * 8, ["mixed"] * 8)
    assert table["start"] == list(range(0, 480, 60)) and table["stop_seconds"][0] == pytest.approx(0.6)
    vectors = np.array(table["embedding"])
    np.testing.assert_allclose(model.embed(values, per="window"), vectors, atol=1e-5)
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2) + 1e9 * np.eye(8)
    assert (distances.argmin(1) % 2 == np.arange(8) % 2).all()


def test_embed_refuses_another_tasks_model_and_a_file_that_is_not_its_own(run, tmp_path, capsys):
    file = write(tmp_path / "a.csv", signal(1))
    assert "of the mesh task" in refusal(capsys, "embed", RELEASED / "mesh/run", file, "--out", tmp_path / "a.parquet")
    assert "is an input" in refusal(capsys, "embed", run, file, "--out", file)


def test_a_model_of_epochs_predicts_each_event_whichever_its_marker(tmp_path, capsys):
    markers = np.zeros(len(LABELS), int)
    markers[::STRETCH] = [1, 2] * 4
    data = write(tmp_path / "train.csv", signal(0), marker=markers)
    run = fit(tmp_path, data, events="marker", event_window=(0.1, 0.5), max_steps=20)
    rows = predictions(capsys, run, write(tmp_path / "a.csv", signal(1), marker=markers))
    assert [row["label"] for row in rows] == ["1", "2"] * 4
    assert [float(row["start_seconds"]) for row in rows] == pytest.approx(0.1 + 0.6 * np.arange(8))
    assert predictions(capsys, run, write(tmp_path / "a.csv", signal(1), marker=markers.clip(max=1))) == rows


def test_a_regressor_predicts_files_and_arrays_after_its_own_preprocessing(tmp_path, capsys):
    data = write(tmp_path / "train.csv", signal(0), target=np.linspace(5, 9, len(LABELS)).round(4))
    run = fit(tmp_path, data, window=30, resample=50, max_steps=5)
    model, faster = samestep.load(run), resample_poly(signal(1), 2, 1, axis=1).round(4)
    rows = predictions(capsys, run, write(tmp_path / "a.csv", faster, 200), "--per", "window", "--plot", run / "a.png")
    assert [float(row["start_seconds"]) for row in rows] == pytest.approx(0.6 * np.arange(8))
    expected = [float(row["prediction"]) for row in rows]
    np.testing.assert_allclose(model.predict(faster, per="window", rate=200), expected, rtol=1e-4)
