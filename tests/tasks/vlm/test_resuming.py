"""A resumed run takes from its saved model what that learned from the data, whatever the data gives now."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import torch

import samestep
from tests.cases.vlm import write_examples
from tests.engine.test_weights import stopped_copy
from tests.support.paths import RELEASED
from tests.support.runs import assert_identical, logged
from tests.tasks.vlm.test_adapters import LORA, pefts_adapter
from tests.tasks.vlm.test_training import run, train


def test_a_stored_run_keeps_its_vocabulary_and_prompting_when_its_rows_become_chats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format-1/vlm", tmp_path / "copy"))
    before, table = samestep.load("run/best"), Path("data/examples/examples.jsonl")
    turns = [{"user": "Quux quux?", "assistant": "Zyzzy zyzzy."}, {"user": "Sure?", "assistant": "Zyzzy."}]
    rows = map(json.loads, table.read_text().splitlines())
    chats = [{"image": row["image"], "system": "Say.", "messages": turns} for row in rows]
    table.write_text("".join(json.dumps(chat) + "\n" for chat in chats))

    run("train", "vlm", "--checkpoint_dir", "run")

    assert "now gives other examples" in capsys.readouterr().out
    assert list(logged(Path("run"), "train/loss")) == [1, 2, 3, 4]
    optimizer = torch.load("run/checkpoints/step-00000004/optimizer.bin")
    assert {int(each["step"]) for each in optimizer["state"].values()} == {4}
    after = samestep.load("run/model")
    assert after.format.tokenizer.get_vocab() == before.format.tokenizer.get_vocab()
    assert asdict(after.prompting) == asdict(before.prompting)


def test_a_run_that_merged_its_adapter_resumes_with_it_merged(folders, tmp_path):
    data = write_examples(tmp_path / "examples", 8)
    more = ("--model", pefts_adapter(folders, tmp_path / "adapter"), *LORA, "--save_every", 1)
    train(data, tmp_path / "run", *more, "--no_continue_adapter")
    assert not (tmp_path / "run/model/adapter").exists()
    train(data, stopped_copy(tmp_path / "run", tmp_path / "resumed", 1), *more)
    assert_identical(tmp_path / "resumed", tmp_path / "run")
