"""open_clip's models give its embeddings, keep both promises, and go back to it. `make test-open-clip` runs these."""

import argparse
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import samestep
from samestep.cli import main
from samestep.tasks.contrastive.saving import open_model
from samestep.utils.errors import UserError
from tests.cases.open_clip import KINDS, write_model
from tests.support import pretend_device
from tests.support.crash import campaign
from tests.support.processes import FSDP, Job
from tests.support.processes import samestep as command
from tests.support.runs import assert_same_steps, logged

open_clip = pytest.importorskip("open_clip")

# At 32 pixels, the centres of the first two lie at 1.5 and 0.5, which libraries round differently.
SIZES = [(70, 64), (64, 66), (200, 45), (20, 31)]
PICTURES = [Image.fromarray(np.random.default_rng(0).integers(256, size=(h, w, 3), dtype=np.uint8)) for w, h in SIZES]
TEXTS = ["a", "A Red, red ellipse &amp; more!", "picture_shows something blue", "very " * 40]
WEIGHTS = "open_clip_model.safetensors"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("open_clip")


@pytest.fixture
def tune(home, tmp_path):
    def run(kind, name, *flags):
        words = ["--model", write_model(kind, home), "--train_data", home / "pictures", "--val_fraction", 0.2]
        words += ["--batch_size", 7, "--max_steps", 3, "--base_lr", 1e-3, "--warm_lr_iters", 0, "--log_every", 1]
        words += ["--num_workers", 0, "--checkpoint_dir", tmp_path / name, *flags]
        main(["train", "contrastive", *map(str, words)])
        return tmp_path / name

    return run


def assert_as_in_open_clip(model, folder):
    theirs, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    tokens, pixels = open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS), torch.stack(list(map(transform, PICTURES)))
    with torch.no_grad():
        images, texts = theirs.eval().encode_image(pixels, True), theirs.encode_text(tokens, True)
        logits = theirs.get_logits(pixels, tokens)[0]
    found = model.encode_images(PICTURES), model.encode_texts(TEXTS)
    torch.testing.assert_close(found, (images, texts), atol=2e-5, rtol=0)
    torch.testing.assert_close(model.encode_texts(TEXTS[:1]), texts[:1], atol=2e-5, rtol=0)
    torch.testing.assert_close(model.logits(*found), logits, atol=1e-3, rtol=0)


def changed(run, start):
    before, after = load_file(start / WEIGHTS), load_file(run / "model" / WEIGHTS)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])} - {"logit_scale", "logit_bias"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_embeddings_are_open_clips_own(kind, home):
    folder = write_model(kind, home)
    assert_as_in_open_clip(model := samestep.load(folder), folder)
    assert len(model.tokenizer("a red")["input_ids"]) == 4  # as the server counts: two words, between two marks


@pytest.mark.parametrize("kind", KINDS)
def test_micro_batches_take_the_same_step_and_open_clip_opens_the_result(kind, home, tune):
    flags = "--dropout", 0.1, "--augment", "crop"
    whole, split = tune(kind, "whole", *flags), tune(kind, "split", *flags, "--micro_batch_size", 2)
    assert_same_steps(split, whole, 1e-4)
    assert_same_steps(tune(kind, "lean", *flags, "--gradient_checkpointing"), whole, 1e-4)
    assert "not tied to an example" not in (split / "train.log").read_text()
    assert_as_in_open_clip(samestep.load(whole / "model"), whole / "model")
    trained = changed(whole, home / kind)
    assert {name.startswith("visual.") for name in trained} == {True, False}
    assert not any("running_" in name for name in trained)


def test_the_first_loss_is_open_clips(home, tune, tmp_path):
    folder = write_model("vit", home)
    for number, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"{number}.png")
    rows = [json.dumps({"file_name": f"{number}.png", "text": text}) for number, text in enumerate(TEXTS)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    run = tune("vit", "run", "--train_data", tmp_path / "pairs.jsonl", "--val_fraction", 0, "--batch_size", 4)
    theirs, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS)
    expected = open_clip.ClipLoss()(*theirs.eval()(torch.stack(list(map(transform, PICTURES))), tokens))
    assert logged(run, "train/loss")[1] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("vit", ("resblocks.1.", "ln_post", "visual.proj", "ln_final", "text_projection")),
        ("resnet", ("layer4.", "attnpool", "resblocks.1.", "ln_final", "text_projection")),
        ("biomed", ("blocks.1.", "trunk.norm", "head.proj", "layer.1.", "pooler", "text.proj")),
        ("convnext", ("stages.3.", "trunk.head", "head.proj", "layer.1.", "text.proj")),
    ],
)
def test_only_the_last_blocks_and_what_follows_them_learn_with_or_without_the_cache(kind, last, home, tune):
    cached = tune(kind, "cached", "--train_last_blocks", 1)
    assert (cached / "train.log").read_text().count("frozen blocks takes") == 4
    assert_same_steps(cached, tune(kind, "plain", "--train_last_blocks", 1, "--no_speedups"), 5e-3)
    trained = changed(cached, home / kind)
    assert all(any(part in name for part in last) for name in trained)
    assert all(any(part in name for name in trained) for part in last)


@pytest.mark.parametrize("kind", ["vit", "resnet", "biomed"])
def test_lora_is_merged_into_the_blocks_and_a_frozen_tower_stays(kind, home, tune):
    run = tune(kind, "lora", "--lora_rank", 2, "--freeze", "text" if kind == "resnet" else "none")
    trained = changed(run, home / kind)
    assert {name.startswith("visual.") for name in trained} == ({True} if kind == "resnet" else {True, False})
    assert all(name.endswith(".weight") and any(map(str.isdigit, name.split("."))) for name in trained)
    assert_as_in_open_clip(samestep.load(run / "model"), run / "model")


def test_patch_dropout_keeps_the_step(tune):
    whole = tune("vit", "whole", "--patch_dropout", 0.5)
    assert_same_steps(tune("vit", "split", "--patch_dropout", 0.5, "--micro_batch_size", 3), whole, 1e-4)


@pytest.mark.parametrize(
    "flags", [("--freeze", "both"), ("--load_in_4bit", "--lora_rank", 2), ("--patch_dropout", 0.5)]
)
def test_what_cannot_be_done_is_refused_by_name(flags, tune, capsys):
    with pytest.raises(SystemExit, match="2"):
        tune("convnext", "run", *flags)
    assert f"error: {flags[0]}" in capsys.readouterr().err


def test_a_training_checkpoint_needs_its_architecture_in_every_command(home, tune, tmp_path, capsys):
    folder = write_model("vit", home)
    state = {f"module.{name}": each for name, each in load_file(folder / WEIGHTS).items()}
    torch.save({"epoch": 3, "state_dict": state, "args": argparse.Namespace(lr=1)}, file := tmp_path / "epoch_3.pt")
    arch = tmp_path / "tiny-vit.json"
    arch.write_text(json.dumps(open_clip.get_model_config(f"local-dir:{folder}")))
    open_clip.add_model_config(arch)
    for name in (str(arch), "tiny-vit", str(folder)):
        assert_as_in_open_clip(open_model(str(file), "cpu", arch=name), folder)
    assert_as_in_open_clip(samestep.load(file, arch="tiny-vit"), folder)

    main(["search", str(file), str(home / "pictures"), "a red ellipse", "--arch", str(arch)])
    by_file = capsys.readouterr().out
    main(["search", str(folder), str(home / "pictures"), "a red ellipse"])
    assert capsys.readouterr().out == by_file != ""

    run = tune("vit", "run", "--model", file, "--arch", arch)
    open_clip.create_model("tiny-vit", pretrained=str(run / "model" / WEIGHTS))  # it has the names that it came with
    main(["export", str(run / "model"), "--interpolate", "0", "--out", str(tmp_path / "blend")])
    assert_as_in_open_clip(samestep.load(tmp_path / "blend"), folder)

    resnet, biomed = write_model("resnet", home), write_model("biomed", home)
    for name, message in [(None, "as in --arch"), ("ViT-B32", "Did you mean ViT-B-32"), ("coca_ViT-B-32", "a CoCa")]:
        with pytest.raises(UserError, match=message):
            open_model(str(file), "cpu", arch=name)
    for other in (resnet, biomed):
        with pytest.raises(UserError, match="do not fit --arch"):
            open_model(str(file), "cpu", arch=str(other))


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_checkpoint_that_holds_code_or_is_cut_off_is_refused(home, tmp_path):
    folder = shutil.copytree(write_model("vit", home), tmp_path / "model")
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:5000])
    with pytest.raises(UserError, match="cut off"):
        open_model(str(folder))
    (folder / WEIGHTS).unlink()
    with pytest.raises(UserError, match="has no weights"):
        open_model(str(folder))
    torch.save({"state_dict": _Touch(str(tmp_path / "touched"))}, folder / "open_clip_pytorch_model.bin")
    with pytest.raises(UserError, match="asks to run Python code"):
        open_model(str(folder))
    assert not (tmp_path / "touched").exists()


def test_a_model_on_the_hub_is_read_from_its_revision(home, monkeypatch):
    folder = write_model("biomed", home)

    def download(repo_id, filename, revision, cache_dir):
        if (repo_id, revision) != ("lab/clip", "v2") or not (folder / filename).exists():
            raise FileNotFoundError(filename)
        return str(folder / filename)

    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", download)
    assert_as_in_open_clip(samestep.load("hf-hub:lab/clip@v2"), folder)
    with pytest.raises(UserError, match="hf-hub:lab/other could not be downloaded"):
        open_model("hf-hub:lab/other")


def test_a_tuned_model_opens_without_the_text_model_that_it_names(tmp_path):
    start = write_model("biomed", tmp_path)
    main(["export", str(start), "--out", str(tmp_path / "saved")])
    expected = samestep.load(start).encode_texts(TEXTS)
    shutil.rmtree(tmp_path / "towers")
    torch.testing.assert_close(samestep.load(tmp_path / "saved").encode_texts(TEXTS), expected)


@pytest.mark.parametrize("kind", ["vit", "biomed"])
def test_its_towers_are_saved_under_other_heads_too(kind, home, tmp_path):
    model = samestep.load(write_model(kind, home))
    model.image_head, model.text_head = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)
    model.export(tmp_path)
    loaded = samestep.load(tmp_path)
    torch.testing.assert_close(loaded.encode_images(PICTURES), model.encode_images(PICTURES))
    torch.testing.assert_close(loaded.encode_texts(TEXTS), model.encode_texts(TEXTS))


@pytest.mark.parametrize("kind", ["vit", "biomed", "siglip"])
def test_an_onnx_export_has_the_same_preprocessing_and_tokenizer(kind, home, tmp_path):
    pytest.importorskip("onnxscript")
    folder, export = write_model(kind, home), ["--format", "onnx", "--out", str(tmp_path / "onnx")]
    if kind == "vit":
        export += ["--quantize", "int8", "--check_data", str(home / "pictures"), "--max_loss", "100"]
    main(["export", str(folder), *export])
    found, model = samestep.load(tmp_path / "onnx"), samestep.load(folder)
    tolerance = {"atol": 0.03 if kind == "vit" else 2e-5, "rtol": 0}
    torch.testing.assert_close(found.encode_images(PICTURES), model.encode_images(PICTURES), **tolerance)
    torch.testing.assert_close(found.encode_texts(TEXTS), model.encode_texts(TEXTS), **tolerance)


def on_the_pretend_device(words):
    pretend_device.install()
    torch.accelerator.random.get_rng_state = pretend_device.generator.get_state  # torch 2.14 would ask its C++ hooks
    main(words)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "biomed"])
def test_processes_shards_and_a_device_take_the_same_step(kind, home, tmp_path):
    words = ["train", "contrastive", "--model", write_model(kind, home), "--train_data", home / "pictures"]
    words += ["--val_fraction", 0.2, "--batch_size", 7, "--max_steps", 3, "--log_every", 1, "--dropout", 0.1]
    words += ["--num_workers", 0, "--mixed_precision", "no", "--checkpoint_dir"]
    command(*words, tmp_path / "one").finish()
    command(*words, tmp_path / "ddp", "--micro_batch_size", 2, processes=2).finish()
    command(*words, tmp_path / "fsdp", processes=2, env=FSDP).finish()
    Job(on_the_pretend_device, [*map(str, words), str(tmp_path / "device")]).finish()
    for name in ("ddp", "fsdp", "device"):
        assert_same_steps(tmp_path / name, tmp_path / "one", 1e-4)
    assert_as_in_open_clip(samestep.load(tmp_path / "fsdp/model"), tmp_path / "fsdp/model")


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    assert campaign("open_clip", tmp_path, "one", kills=2, seed=0)[-1].inside_save


def test_a_student_that_is_cut_from_it_goes_back_to_open_clip(home, tmp_path):
    words = ["--teacher", write_model("vit", home), "--train_data", home / "pictures", "--max_steps", 2]
    main(["train", "contrastive", *map(str, words), "--checkpoint_dir", str(tmp_path)])
    student = open_model(str(tmp_path / "model"))
    assert student.preprocessing.height == 16
    assert_as_in_open_clip(student, tmp_path / "model")
