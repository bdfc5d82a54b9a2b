"""The heads that do not tell left from right."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from samestep.readers.series.signal.electrodes import mirrored
from samestep.tasks.series.closed_form.fixed_heads import FixedHeads
from samestep.tasks.series.config import ModelConfig
from tests.tasks.series.test_fixed_heads import CPU, sample_of, window_of
from tests.tasks.series.test_weighing import train

CHANNELS = ("F3", "Cz", "EEG F4-REF", "O1", "O2")
PEOPLE, LABELS = np.arange(120) // 12, np.arange(120) % 2


@pytest.mark.parametrize(
    ("names", "twins"),
    [
        ("TP9 AF7 AF8 TP10 AUX", [3, 2, 1, 0, 4]),
        ("T3 Fz T8 P3", [2, 1, 0, 3]),
        ("Fp1-F7 Fp2-F8 Fp1-F8 C3-M2 C4-M1", [1, 0, 2, 4, 3]),
        ("ch1 ch2 acc1 acc2 1 2", [0, 1, 2, 3, 4, 5]),
        ("F3 f3 F4", [0, 1, 2]),
    ],
)
def test_an_electrodes_twin_has_the_next_even_number(names, twins):
    assert mirrored(names.split()) == twins


def signals(of_first, of_second):
    """Noise, and a rhythm whose strength at each channel goes by the class."""
    random = np.random.default_rng(0)
    rhythm = np.sin(np.arange(64) * 1.2 + random.uniform(0, 7, (120, 1, 1)))
    return random.normal(size=(120, 5, 64)) + np.array([of_first, of_second])[LABELS, :, None] * rhythm


def fitted(names, values):
    sizes = {"bank_length": 64, "within_length": 64, "landmarks": 120}
    heads = FixedHeads(ModelConfig(CHANNELS, (0.0,) * 5, (1.0,) * 5, 4, classes=("a", "b"), features=names, **sizes))
    heads.fit(window_of(values), sample_of(LABELS, PEOPLE), 0, CPU)
    return heads


@pytest.mark.parametrize("name", ["symmetric_relative", "symmetric_covariance", "symmetric_within"])
def test_a_symmetric_head_knows_on_the_right_what_it_learned_on_the_left(name):
    heads, on_the_right = fitted((name,), signals([0] * 5, [2, 0, 0, 0, 0])), signals([0] * 5, [0, 0, 2, 0, 0])
    outputs = heads(window_of(on_the_right))
    assert np.mean(outputs.argmax(1).numpy() == LABELS) > 0.9
    assert_close(heads(window_of(on_the_right[:, [2, 1, 0, 4, 3]])), outputs, atol=1e-4, rtol=0)


def test_where_the_side_is_the_class_the_symmetric_head_gets_no_weight():
    heads = fitted(("covariance", "symmetric_covariance"), signals([2, 0, 0, 0, 0], [0, 0, 2, 0, 0]))
    assert heads.weights[1] < 0.05 and heads.scores[-1] > 0.95


@pytest.mark.slow
def test_paired_channels_get_the_heads_unasked_and_from_pretraining(tmp_path, capsys):
    values = signals([0] * 5, [2, 0, 2, 0, 0])
    for label, person in np.ndindex(2, 10):
        (folder := tmp_path / "data" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        own = np.concatenate(values[(label == LABELS) & (person == PEOPLE)], 1)
        np.savetxt(folder / f"s{person}.csv", own.T, delimiter=",", header=",".join(CHANNELS), comments="")
    flags = ("--train_data", tmp_path / "data", "--group", r"s(\d+)", "--window", 64, "--max_steps", 1)
    train("pretrain", tmp_path / "pre", *flags, "--feature_weight", 0)
    train("finetune", tmp_path / "tuned", *flags, "--pretrained_weights", tmp_path / "pre")
    before, after = (load_file(tmp_path / name / "model/model.safetensors") for name in ("pre", "tuned"))
    directions = before["for_fixed_heads.symmetric_within.projection.directions"]
    assert directions.any()
    assert torch.equal(after["mix.fixed.heads.symmetric_within.features.projection.directions"], directions)

    with pytest.raises(SystemExit):
        train("finetune", tmp_path / "no", *flags, "--channels", "F3", "O2", "--features", "symmetric_covariance")
    assert "needs channels that are named in left-right pairs" in capsys.readouterr().err
