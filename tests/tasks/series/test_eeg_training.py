"""From EEG files to trained models: what is held out, what counts as a leak, and what a model carries with it."""

import csv
import json
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import samestep
from samestep.cli import main
from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.encoder import PatchTransformer, load_encoder
from samestep.tasks.series.options import SeriesOptions
from samestep.tasks.series.reader import load_splits
from samestep.tasks.series.signals import visible
from samestep.utils.errors import UserError
from tests.tasks.series.eeg_files import NAMES, RATE, TRIGGERS, VALUES, raw_of, signal, write_csv

NOISE = np.random.default_rng(9).normal(size=VALUES.shape)
COPIES = {
    "in volts": VALUES * 1e-6,
    "rounded": VALUES.round(0),
    "with noise and an offset": VALUES + 0.5 * NOISE + 800,
    "cut elsewhere": np.hstack([VALUES[:, 1777:], signal(50)[:, :1777]]),
    "with a dead channel": VALUES * [[0], [1], [1]],
}
SMALL = "--max_steps 2 --width 8 --layers 1 --heads 1 --num_workers 0"


def splits_of(train, start=None, labelled=False, **options):
    logger = MagicMock()
    splits, _ = load_splits(SeriesOptions(train_data=(str(train),), **options), logger, start, labelled)
    return splits, " ".join(call.args[0] for call in logger.warn.call_args_list)


def save(folder, arrays):
    folder.mkdir()
    for number, values in enumerate(arrays):
        np.save(folder / f"{number}.npy", values)
    return folder


@pytest.mark.parametrize("copy", COPIES)
def test_a_near_copy_is_a_leak_and_stays_with_its_original(tmp_path, copy):
    train = save(tmp_path / "a", map(signal, range(4)))
    test = save(tmp_path / "b", [signal(7), COPIES[copy]])
    _, warnings = splits_of(train, test_data=(str(test),))
    assert "1 of 2 test recordings also occur" in warnings and "b/1.npy" in warnings
    both = save(tmp_path / "c", [VALUES, signal(1), COPIES[copy]])
    held = (splits_of(both, val_fraction=0.3, seed=seed)[0].val.recordings for seed in range(6))
    assert {"".join(each.file[-5] for each in own) for own in held} == {"02", "1"}


def test_recordings_that_share_only_mains_noise_or_a_shape_are_no_copies(tmp_path):
    time, random = np.arange(600), np.random.default_rng(0)
    mains = [50 * np.sin(time * 1.23 + random.uniform(0, 6)) + random.normal(size=(2, 600)) for _ in range(40)]
    beats = [50 * np.exp(-(((time % 600 - 200) / 9) ** 2)) + 0.1 * random.normal(size=(2, 600)) for _ in range(40)]
    for name, arrays in (("mains", mains), ("beats", beats)):
        train, test = save(tmp_path / name, arrays[:20]), save(tmp_path / f"{name}2", arrays[20:])
        assert splits_of(train, test_data=(str(test),))[1] == ""


def test_overlapping_epochs_of_one_recording_are_never_on_both_sides(tmp_path):
    markers = np.where(np.arange(VALUES.shape[1]) % 40 == 0, 1 + np.arange(VALUES.shape[1]) // 40 % 2, 0)
    path = write_csv(tmp_path / "a.csv", Marker=markers)
    splits, _ = splits_of(path, labelled=True, events="Marker", event_window=(0, 1), val_fraction=0.2)
    train, val = splits.train.recordings, splits.val.recordings
    assert (len(train), len(val)) == (46, 12)  # of 61, of which three reach into the first held-out one
    assert max(each.offset + each.length for each in train) <= min(each.offset for each in val)


def test_files_of_different_rates_are_resampled_unless_that_is_turned_off(tmp_path):
    write_csv(tmp_path / "1.csv")
    write_csv(tmp_path / "2.csv", signal(1), clock=np.arange(VALUES.shape[1]) / 256)
    assert len(splits_of(tmp_path, window="1s", val_fraction=0)[0].train) == 20 + 10
    assert "at 256 Hz, not 128, and not resampled" in splits_of(tmp_path, window=100, match_rates=False)[1]
    with pytest.raises(UserError, match="--resample 128"):
        splits_of(tmp_path, window="1s", match_rates=False)
    splits, _ = splits_of(tmp_path, window="1s", resample=100, val_fraction=0)
    assert (splits.train.window, len(splits.train)) == (100, 20 + 10)


def test_a_remnant_between_gaps_is_no_window(tmp_path):
    steps = np.arange(VALUES.shape[1])
    path = write_csv(tmp_path / "a.csv", clock=steps / RATE + 9 * (steps >= 1000) + 9 * (steps >= 1005))
    train = splits_of(path, window="2s", val_fraction=0)[0].train
    assert train.lengths.tolist() == [256] * (1000 // 256 + 1555 // 256)


def test_the_fingerprint_follows_the_filters_options_and_not_their_rounding(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "a.csv", signal(seconds=4))
    first, other = (splits_of(path, resample=rate)[0].train for rate in (64, 64.001))
    apply = SignalProcessing.apply
    monkeypatch.setattr(SignalProcessing, "apply", lambda *given: np.nextafter(apply(*given), np.float32(0)))
    again = splits_of(path, resample=64)[0].train
    assert (again.read(0) != first.read(0)).any()
    assert other.fingerprint != first.fingerprint == again.fingerprint


def test_preprocessing_is_inherited_from_a_saved_model_or_checked_against_it(tmp_path):
    pytest.importorskip("mne")
    saved = SignalProcessing(RATE, (1, 30), resample=64)
    start = ModelConfig(tuple(NAMES), (0,) * 3, (1,) * 3, 4, rate=64, preprocessing=saved)
    path = write_csv(tmp_path / "a.csv")
    splits, warnings = splits_of(path, start, val_fraction=0)
    assert (splits.train.recordings[0].preprocessing, warnings) == (saved, "")
    splits, warnings = splits_of(path, start, band=(8, 30))
    assert splits.train.recordings[0].preprocessing == SignalProcessing(RATE, (8, 30), resample=64)
    assert "--band 8 30 differs from --pretrained_weights, which was trained with --band 1 30" in warnings
    with pytest.raises(UserError, match="trained with no --notch"):
        splits_of(path, start, notch=50, test_only=True, test_data=(str(path),))


def test_an_encoder_on_other_channels_treats_the_shared_ones_as_before():
    old, new = (ModelConfig(names, (0,) * 3, (1,) * 3, 4) for names in (("C3", "Cz", "T3"), ("EEG T7-REF", "Oz", "c3")))
    source, encoder = PatchTransformer(old), PatchTransformer(new)
    torch.nn.init.normal_(source.from_samples.weight)
    load_encoder(encoder, new, source, old)
    values, lengths = torch.randn(2, 3, 16) * torch.tensor([[1], [0], [1]]), torch.tensor([16, 16])
    torch.testing.assert_close(encoder(visible(values.flip(1), lengths)), source(visible(values, lengths)))


def test_from_pretraining_on_one_montage_to_predictions_on_another(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mne")
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        write_csv(tmp_path / f"all/{number}.csv", signal(number, channels=4), ["EEG FP1-REF", "EEG CZ-REF", "C3", "C4"])
        write_csv(tmp_path / f"erp/{number}.csv", signal(number + 3), Marker=TRIGGERS.astype(int))
    main(f"train pretrain --train_data all --window 1s --band 1 30 --resample 64 --feature_weight 0 {SMALL}".split())
    events = "--events Marker --event_window 0 0.5 --event_classes 1=frequent 2=rare"
    main(f"train finetune --train_data erp --pretrained_weights runs/pretrain {events} --landmarks 4 {SMALL}".split())
    assert "knows 2 of the data's 3 channels. It goes without C3, C4." in capsys.readouterr().out

    main(["predict", "runs/finetune", "erp/0.csv"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    by_mne = raw_of(signal(3)).filter(1, 30).resample(64, method="polyphase").get_data() * 1e6
    epochs = np.stack([by_mne[:, start : start + 33] for start in (5, 150, 175, 450, 750, 1000)])
    expected = samestep.load("runs/finetune")(epochs).softmax(1)[:, 1].detach()
    assert_allclose([float(row["p_rare"]) for row in rows], expected, atol=1e-4)

    main(f"inspect finetune erp --jsonl {events}".split())
    line = json.loads(capsys.readouterr().out.splitlines()[1])
    assert (line["label"], line["rate"], line["start_seconds"]) == ("rare", RATE, 300 / RATE)
