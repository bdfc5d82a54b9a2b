"""Run folders as released versions wrote them. The files under released/ are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

import samestep
from samestep.cli import main
from tests.runs import logged

RELEASED = sorted(Path(__file__).parent.glob("released/format-*/*"))


@pytest.mark.parametrize("source", RELEASED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_run_loads_and_resumes_with_the_steps_that_it_would_have_taken(
    source, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "copy"))
    recorded = json.loads(Path("recorded.json").read_text())
    weights = samestep.load("run/best").state_dict()
    assert sum(each.double().abs().sum().item() for each in weights.values()) == pytest.approx(recorded["best_weights"])
    main(["train", source.name, "--config", "run/config.yaml"])
    assert "Resuming from run/checkpoints/step-00000002" in capsys.readouterr().out
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert list(logged(Path("run"), name).values()) == pytest.approx(recorded[name], rel=1e-4)
