import numpy as np
import pytest
import torch

import samestep
from samestep.tasks.series.closed_form.filter_bank import TAPS
from tests.tasks.series.test_scripts import SMALL, refusal, train, weights

VALUES = np.random.default_rng(0).normal(size=(12, 3, 32))


def closest(rows, pieces):
    """The highest correlation of any row with any piece."""
    return float(
        torch.corrcoef(torch.cat([rows.double(), pieces.double()]))[: len(rows), len(rows) :].nan_to_num().max()
    )


@pytest.mark.parametrize("keeps", [False, True])
def test_only_a_model_that_says_so_holds_pieces_of_its_training_signal(tmp_path, keeps):
    np.savez(tmp_path / "a.npz", X=VALUES, y=np.arange(12) % 2)
    flags = ("--train_data", tmp_path / "a.npz", "--features", "filters", "waveform", "--val_fraction", 0)
    train("finetune", tmp_path / "run", *flags, *SMALL, "--max_steps", 1, *["--keep_signal"] * keeps)
    saved, seen = weights(tmp_path / "run"), samestep.load(tmp_path / "run").see(VALUES).values
    pieces = seen.unfold(2, TAPS, 1).transpose(1, 2).flatten(2).flatten(0, 1)
    shapes = saved["mix.fixed.heads.filters.features.measure.scales.0.shapes"].flatten(0, 1)
    assert (closest(shapes, pieces) > 0.9) == keeps
    waveforms = [row for each in saved.values() if each.ndim == 2 for row in (*each, *each.T) if len(row) == 3 * 32]
    assert (closest(torch.stack(waveforms), seen.flatten(1)) > 0.9) == keeps
    assert ("raw pieces" in (tmp_path / "run/model/README.md").read_text()) == keeps


def test_publishing_such_a_model_needs_consent(tmp_path, capsys):
    flags = ("--checkpoint_dir", tmp_path, "--keep_signal", "--push_to_hub", "me/model", "--hub_public")
    assert "--publish_signal" in refusal(capsys, "train", "finetune", *flags)
