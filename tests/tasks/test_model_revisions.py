"""A model on the Hub can be pinned as NAME@REVISION."""

import json

import pytest
import transformers

from samestep.cli import main
from samestep.tasks.common.pretrained import load_config
from samestep.tasks.vlm.saving import open_model
from samestep.utils.errors import UserError
from tests.cases import vlm, vlm_models


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The Hub's cache, which is all that is read offline. It has the branches main and v1 of me/tiny."""
    repository, found = tmp_path / "hub/models--me--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        (repository / "refs" / branch).write_text(commit)
        found[branch] = repository / "snapshots" / commit
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return found


def test_each_revision_is_its_own_model_and_a_folder_keeps_its_name(snapshots, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for layers, folder in enumerate([*snapshots.values(), tmp_path / "me/other@v1"], 1):
        transformers.BertConfig(num_hidden_layers=layers).save_pretrained(folder)
    names = ("me/tiny", "me/tiny@v1", f"me/tiny@{'b' * 40}", "me/other@v1")
    assert [load_config(name).num_hidden_layers for name in names] == [1, 2, 2, 3]
    with pytest.raises(UserError, match="the revision"):
        load_config("me/tiny@v2")


def test_an_adapter_remembers_the_revision_of_its_base(snapshots, tmp_path):
    vlm_models.save_smolvlm(snapshots["v1"])
    flags = ["--model", "me/tiny@v1", "--lora_rank", 2, "--no_merge_lora", "--max_steps", 1, "--val_fraction", 0]
    flags += ["--train_data", vlm.write_examples(tmp_path / "examples"), "--checkpoint_dir", tmp_path / "run"]
    main(["train", "vlm", *map(str, flags)])
    config = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/tiny", "v1")
    assert open_model(tmp_path / "run").network.config.model_type == "idefics3"
