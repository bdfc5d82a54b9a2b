"""Run folders as released versions had them. The files under released/ are never rewritten."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import samestep
from samestep.cli import main
from samestep.engine.randomness import dropout
from samestep.tasks.common.towers import text as text_tower
from tests.support.commands import enter_copy
from tests.support.paths import ROOT
from tests.support.runs import logged

RELEASED = sorted(Path(__file__).parent.glob("released/format-*/*"))
# What the commands printed for the models of format 1, in the release that made them.
PRINTED = json.loads((ROOT / "tests/released/printed.json").read_text())


def attention_of_release_0_2(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **settings):
    """It dropped single attention weights, and the recorded steps have those masks. Today's go by the key alone."""
    if not dropout_p:
        return scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **settings)
    identity = torch.eye(key.shape[2]).expand(*key.shape[:2], -1, -1)
    weights = scaled_dot_product_attention(query, key, identity, attn_mask, 0.0, is_causal, **settings)
    return dropout.dropout(weights, dropout_p) @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)


@pytest.mark.parametrize("source", RELEASED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_run_loads_and_resumes_with_the_steps_that_it_would_have_taken(
    source, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "copy"))
    if source.parent.name in ("format-1", "format-2"):
        monkeypatch.setitem(dropout._KEYED, scaled_dot_product_attention, attention_of_release_0_2)
        monkeypatch.setattr(text_tower, "_prefers_one_row", lambda *_: False)  # so that all attention goes through that
    recorded = json.loads(Path("recorded.json").read_text())
    weights = samestep.load("run/best").state_dict()
    assert sum(each.double().abs().sum().item() for each in weights.values()) == pytest.approx(recorded["best_weights"])
    main(["train", source.name, "--config", "run/config.yaml"])
    assert "Resuming from run/checkpoints/step-00000002" in capsys.readouterr().out
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert list(logged(Path("run"), name).values()) == pytest.approx(recorded[name], rel=1e-4)


def words_and_numbers(text):
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+\.\d+)", text))]


@pytest.mark.parametrize("command", PRINTED)
def test_a_released_model_answers_as_it_did(command, tmp_path, monkeypatch, capsys):
    case = PRINTED[command]
    enter_copy(case["task"], tmp_path, monkeypatch)
    main([command, *case["arguments"].split()])
    assert words_and_numbers(capsys.readouterr().out) == pytest.approx(words_and_numbers(case["printed"]), abs=2e-4)
