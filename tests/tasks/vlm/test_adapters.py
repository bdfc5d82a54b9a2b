"""Training that starts from a LoRA adapter goes on training it, and peft loads the result onto the first base model."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import samestep
from samestep.tasks.vlm.saving import open_model
from samestep.utils.errors import UserError
from tests.cases import vlm_models as tiny
from tests.cases.vlm import write_examples
from tests.engine.test_weights import stopped_copy
from tests.support.runs import assert_identical, logged
from tests.tasks.vlm.test_training import train

peft = pytest.importorskip("peft")
LORA = ("--lora_rank", 2, "--val_answers", 0)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("data") / "examples", 8)


def base(folders):
    return hf.AutoModelForImageTextToText.from_pretrained(folders["paligemma"])


def pefts_adapter(folders, folder, **settings):
    torch.manual_seed(0)
    settings = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "linear"], "init_lora_weights": False} | settings
    peft.get_peft_model(base(folders), peft.LoraConfig(**settings)).save_pretrained(folder)
    return folder


def logits(network, folders):
    processor = hf.AutoProcessor.from_pretrained(folders["paligemma"])
    inputs = processor(images=[[tiny.picture(5)]], text=["<image>who?"], return_tensors="pt")
    return network.eval()(**inputs).logits


@pytest.mark.parametrize("flag", ["--model", pytest.param("--pretrained_weights", marks=pytest.mark.slow)])
def test_a_second_run_goes_on_where_the_first_adapter_ended(data, folders, tmp_path, flag):
    more = (*LORA, "--no_merge_lora", "--val_data", data)
    first = train(data, tmp_path / "first", "--model", folders["paligemma"], *more)
    second = train(data, tmp_path / "second", flag, tmp_path / "first", *more, "--test_data", data)
    start = json.loads((tmp_path / "second/metrics.jsonl").read_text().splitlines()[0])
    assert (start["step"], start["val/loss"]) == (0, pytest.approx(first["val/loss"], rel=1e-5))
    assert second["test/loss"] == pytest.approx(second["val/loss"], rel=1e-4)
    assert second["test/loss"] < first["val/loss"]
    before, after = (load_file(tmp_path / each / "best" / WEIGHTS) for each in ("first", "second"))
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    theirs = peft.PeftModel.from_pretrained(base(folders), tmp_path / "second/best")
    assert theirs.peft_config["default"].base_model_name_or_path == str(folders["paligemma"])
    ours = samestep.load(tmp_path / "second").network
    torch.testing.assert_close(logits(theirs, folders), logits(ours, folders), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_qlora_goes_on_from_its_adapter(data, folders, tmp_path):
    pytest.importorskip("bitsandbytes")
    more = (*LORA, "--no_merge_lora", "--load_in_4bit", "--val_data", data, "--test_data", data)
    first = train(data, tmp_path / "first", "--model", folders["paligemma"], *more)
    second = train(data, tmp_path / "second", "--model", tmp_path / "first", *more)
    assert logged(tmp_path / "second", "val/loss")[0] == pytest.approx(first["val/loss"], rel=1e-5)
    assert second["test/loss"] == pytest.approx(second["val/loss"], rel=1e-4)


def test_pefts_own_adapter_keeps_its_settings_and_resumes_exactly(data, folders, tmp_path):
    adapter = pefts_adapter(folders, tmp_path / "adapter", use_rslora=True, lora_dropout=0.2)
    more = ("--model", adapter, *LORA, "--save_every", 1)
    train(data, tmp_path / "run", *more)
    saved = tmp_path / "run/model"
    before, after = load_file(adapter / WEIGHTS), load_file(saved / "adapter" / WEIGHTS)
    torch.testing.assert_close(after, before, atol=0.03, rtol=0)  # two steps of Adam at 0.01
    assert not any(before[name].equal(after[name]) for name in before if "language_model" in name)
    theirs = peft.PeftModel.from_pretrained(base(folders), saved / "adapter")
    merged = hf.AutoModelForImageTextToText.from_pretrained(saved)
    torch.testing.assert_close(logits(theirs, folders), logits(merged, folders), atol=1e-3, rtol=1e-3)
    train(data, stopped_copy(tmp_path / "run", tmp_path / "resumed", 1), *more)
    assert_identical(tmp_path / "resumed", tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "more", "reason"),
    [
        ({"r": 3}, (), "--lora_rank 3"),
        pytest.param({}, ("--lora_alpha", 8), "--lora_alpha 3", marks=pytest.mark.slow),
        pytest.param({"use_dora": True}, (), "lora_magnitude_vector", marks=pytest.mark.slow),
        pytest.param({"modules_to_save": ["lm_head"]}, (), "lm_head", marks=pytest.mark.slow),
    ],
)
def test_an_adapter_that_cannot_go_on_is_merged_with_a_warning_or_refused(
    data, folders, tmp_path, capsys, settings, more, reason
):
    more = ("--model", pefts_adapter(folders, tmp_path / "adapter", **settings), *LORA, "--max_steps", 1, *more)
    with pytest.raises(SystemExit, match="2"):
        train(data, tmp_path / "alone", *more, "--no_merge_lora")
    assert reason in capsys.readouterr().err
    train(data, tmp_path / "run", *more)
    assert reason in capsys.readouterr().out
    assert not (tmp_path / "run/model/adapter").exists()


def test_an_adapter_of_another_model_is_refused(folders, tmp_path):
    adapter = pefts_adapter(folders, tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(folders["smolvlm"])
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="does not load onto"):
        open_model(adapter)
