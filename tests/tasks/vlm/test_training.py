"""The training script and `samestep caption`, from files to files."""

import json
import shutil
import sys

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file

import samestep
from samestep.cli import main
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.evaluation import other_images
from tests.cases import vlm_models as tiny
from tests.cases.vlm import write_examples
from tests.support.processes import samestep as launch

BOX = "<loc0000><loc0512><loc0512><loc1023> spot"
NEW = ("--image_model", "tiny", "--image_size", 32, "--width", 32, "--layers", 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("data") / "examples", 12)


def flags(data, folder, *more):
    short = ("--batch_size", 4, "--max_steps", 2, "--max_new_tokens", 4, "--log_every", 1, "--base_lr", 1e-2)
    return ("train", "vlm", "--train_data", data, "--checkpoint_dir", folder, "--val_fraction", 0.25, *short, *more)


def run(*words):
    main([str(word) for word in words])


def train(data, folder, *more):
    run(*flags(data, folder, *more))
    return json.loads((folder / "results.json").read_text())


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines for name in ("train/loss", "train/grad_norm", "val/loss") if name in line]


def weights(folder):
    return {
        (path.relative_to(folder), k): v for path in folder.rglob("*.safetensors") for k, v in load_file(path).items()
    }


def write_rows(folder, rows):
    for number, row in enumerate(rows):
        colour = row.pop("colour", None)
        (Image.new("RGB", (40, 20), colour) if colour else tiny.picture(number)).save(folder / f"{number}.png")
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({"image": f"{n}.png", **row}) + "\n" for n, row in enumerate(rows)))
    return path


def test_a_new_model_learns_to_look_and_the_command_draws_its_boxes(tmp_path, capsys):
    rows = [{"colour": name, "prefix": "what colour?", "suffix": name} for name in ("red", "green", "blue")]
    data = write_rows(tmp_path, [*rows, {"colour": "red", "prefix": "detect spot", "suffix": BOX}])
    more = ("--max_steps", 60, "--base_lr", 3e-3, "--freeze", "image", "--val_fraction", 0, "--save_every_epochs", 0)
    results = train(
        data, tmp_path / "run", *NEW, *more, "--test_data", data, "--shuffled_images", "--max_new_tokens", 9
    )
    assert results["test/exact_match"] == results["test/iou"] == 1
    assert results["test/shuffled_exact_match"] <= 0.25
    assert (tmp_path / "run/pictures/test_answers.png").exists()

    capsys.readouterr()
    (tmp_path / "broken.png").write_text("not a picture")
    run("caption", tmp_path / "run", *(tmp_path / f"{n}.png" for n in (1, "broken", 2)), "--prompt", "what colour?")
    printed = capsys.readouterr()
    assert printed.out == f"{tmp_path}/1.png\tgreen\n{tmp_path}/2.png\tblue\n"
    assert "broken.png" in printed.err

    original = (tmp_path / "0.png").read_bytes()
    run("caption", tmp_path / "run", tmp_path / "0.png", "--prompt", "detect spot", "--out", tmp_path, "--jsonl")
    line = json.loads(capsys.readouterr().out)
    assert line["boxes"] == [{"label": "spot", "box": [20, 0, 40, 10]}]
    assert len(Image.open(line["picture"]).getcolors(1000)) > 1
    assert (tmp_path / "0.png").read_bytes() == original


@pytest.mark.parametrize("more", [(), ("--lora_rank", 2, "--gradient_checkpointing")], ids=["full", "lora"])
@pytest.mark.slow
def test_every_tensor_is_restored_on_resume(data, folders, tmp_path, more):
    more = ("--model", folders["paligemma"], "--max_steps", 5, "--dropout", 0.1, "--val_answers", 0, *more)
    train(data, tmp_path / "whole", *more)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/model")
    train(data, tmp_path / "resumed", *more, "--start_epoch", 1)
    for part in ("model", "checkpoints/step-00000005"):
        torch.testing.assert_close(*(weights(tmp_path / each / part) for each in ("whole", "resumed")), rtol=0, atol=0)
    start, end = (
        load_file(folders["paligemma"] / "model.safetensors"),
        load_file(tmp_path / "whole/model/model.safetensors"),
    )
    assert {name.split(".")[0] for name in start if not start[name].equal(end[name])} >= {
        "vision_tower",
        "language_model",
    }


@pytest.mark.slow
def test_two_processes_generate_and_score_what_one_does(data, tmp_path):
    more = (*NEW, "--freeze", "image", "--test_data", data, "--shuffled_images")
    job = launch(*flags(data, tmp_path / "two", *more, "--micro_batch_size", 1), processes=2)
    one = train(data, tmp_path / "one", *more)
    job.finish()
    assert json.loads((tmp_path / "two/results.json").read_text()) == pytest.approx(one, rel=1e-4)
    assert (tmp_path / "two/test_answers.jsonl").read_text() == (tmp_path / "one/test_answers.jsonl").read_text()


@pytest.mark.parametrize("name", [pytest.param("paligemma2", marks=pytest.mark.slow), "smolvlm"])
def test_a_lora_model_answers_alike_in_transformers_merged_and_in_peft_as_an_adapter(data, folders, tmp_path, name):
    peft = pytest.importorskip("peft")
    size = ("--image_size", 8, "--freeze", "image") if name == "smolvlm" else ()
    train(data, tmp_path, "--model", folders[name], "--lora_rank", 2, "--base_lr", 0.1, "--val_answers", 0, *size)
    folder, image = tmp_path / "model", tiny.picture(5)

    def load(path):
        return hf.AutoModelForImageTextToText.from_pretrained(path)

    processor = hf.AutoProcessor.from_pretrained(folder)
    text = "<bos>user:<image> who?<end>\nassistant:" if size else "<image>who?"
    inputs = processor(images=[[image]], text=[text], return_tensors="pt")
    inputs.pop("labels", None)
    merged, adapted = load(folder), peft.PeftModel.from_pretrained(load(folders[name]), folder / "adapter")
    torch.testing.assert_close(merged(**inputs).logits, adapted(**inputs).logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(merged(**inputs).logits, load(folders[name])(**inputs).logits, atol=0.01)
    ids = merged.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    for path in (folder, folder / "adapter"):
        model = samestep.load(path)
        assert model.answer([image], "who?") == [model.format.decode(ids.tolist())]
    assert merged.generation_config.eos_token_id == model.format.stop


@pytest.mark.slow
def test_an_adapter_can_be_saved_alone(data, folders, tmp_path):
    pytest.importorskip("peft")
    more = ("--model", folders["paligemma"], "--lora_rank", 2, "--no_merge_lora", "--test_data", data)
    results = train(data, tmp_path, *more, "--val_data", data, "--val_answers", 0)
    assert [path.name for path in (tmp_path / "best").glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert results["test/loss"] == pytest.approx(results["val/loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["paligemma", pytest.param("smolvlm", marks=pytest.mark.slow)])
def test_the_cache_does_not_change_the_step(data, folders, tmp_path, capsys, name):
    more = ("--model", folders[name], "--freeze", "image", "--val_answers", 0, "--dropout", 0.2)
    train(data, tmp_path / "plain", *more, "--no_image_cache")
    assert "mbedding" not in capsys.readouterr().out
    train(data, tmp_path / "cached", *more, "--micro_batch_size", 3)
    assert "mbedding" in capsys.readouterr().out
    assert losses(tmp_path / "cached") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)


def test_a_frozen_tower_sees_each_image_once(data, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    seen, features = [], ImageTower.features
    monkeypatch.setattr(
        ImageTower, "features", lambda *args: seen.append(int(args[1].any()) * len(args[1])) or features(*args)
    )
    train(data, tmp_path / "run", *NEW, "--freeze", "image", "--max_steps", 6)
    assert sum(seen) == 12


def test_over_long_examples_are_reported_and_keep_their_image_and_some_answer(folders, tmp_path, capsys):
    rows = [{"prefix": "a", "suffix": "b"}, {"prefix": "a", "suffix": "b" * 50}, {"prefix": "a" * 50, "suffix": "b"}]
    more = ("--model", folders["paligemma"], "--max_length", 10, "--max_bad_fraction", 0.5, "--val_fraction", 0)
    train(write_rows(tmp_path, rows), tmp_path / "run", *more, "--max_steps", 1)
    assert "1 of 2 training answers lose their end" in capsys.readouterr().out
    assert "3,its prompt of 52 tokens leaves no room" in (tmp_path / "run/skipped.csv").read_text()


def test_chats_stream_in_bf16(folders, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    data = write_rows(tmp_path, [{"messages": turns} for _ in range(4)])
    more = ("--model", folders["smolvlm"], "--streaming", "--val_answers", 0, "--warm_lr", 0)
    exact = train(data, tmp_path / "exact", *more)
    AcceleratorState._reset_state(reset_partial_state=True)
    rounded = train(data, tmp_path / "rounded", *more, "--mixed_precision", "bf16")
    assert rounded["val/loss"] == pytest.approx(exact["val/loss"], rel=0.05)
    assert rounded["val/loss"] != exact["val/loss"]


def test_paligemma_is_asked_questions_in_its_own_words(folders, tmp_path):
    data = write_rows(tmp_path, [{"question": "who?", "answer": "me"}])
    train(data, tmp_path / "run", "--model", folders["paligemma"], "--val_fraction", 0, "--max_steps", 1)
    prompting = samestep.load(tmp_path / "run").prompting
    assert [prompting(each) for each in ("who?", "answer en who?", "")] == [*["answer en who?"] * 2, "caption en"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--config", "recipes/paligemma.yaml", "--mixed_precision", "no"), "is gated, and no Hugging Face token"),
        (("--model", "{paligemma}", "--image_size", "32"), "takes images of 16 pixels"),
        (("--model", "{smolvlm}", "--image_size", "12"), "multiple of 8"),
        (("--model", "{paligemma}", "--image_grid", "1"), "shape a new model"),
        (("--image_model", "tiny", "--lora_rank", "2"), "no pretrained part"),
        (("--model", "{paligemma}", "--max_length", "3"), "leaves no room"),
    ],
)
def test_a_mistake_gets_one_message(data, folders, tmp_path, capsys, monkeypatch, more, message):
    monkeypatch.setattr(sys.modules["huggingface_hub"], "get_token", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        train(data, tmp_path, *(word.format(**folders) for word in more))
    assert message in capsys.readouterr().err


def test_inspect_shows_prompts_and_answers(data, capsys):
    run("inspect", "vlm", data, "--jsonl")
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == {"image": "001.png", "prefix": "answer en is it 1?", "suffix": "yes", "width": 25, "height": 20}


def test_inspect_leaves_out_a_miswritten_box(tmp_path, capsys):
    run("inspect", "vlm", write_rows(tmp_path, [{"suffix": BOX}, {"suffix": "<loc0001> spot"}]), "--jsonl")
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 1
    assert "(row 2): a box does not have four locations" in printed.err


def test_shuffling_gives_every_example_another_image():
    ids = [7, 7, 3, 9, 3, 1]
    assert all(ids[other] != own for own, other in zip(ids, other_images(ids), strict=True))
