"""Qwen2.5-VL, Qwen3-VL, Gemma 3 and LLaVA against transformers' own processor, loss and generation."""

import json
import pickle
import shutil

import pytest
import torch
import transformers as hf

from samestep.readers.image_text.schema.chats import count_images
from samestep.tasks.vlm.building import build_model
from samestep.tasks.vlm.data.batches import pack
from samestep.tasks.vlm.data.datasets import sequences
from samestep.tasks.vlm.generation.decoding import generate_answers
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.errors import UserError
from tests.cases.vlm_families import FAMILIES, plain_processor, save_qwen2_vl
from tests.cases.vlm_models import about_one_image, picture
from tests.engine.test_launches import FSDP
from tests.engine.test_weights import stopped_copy
from tests.support import pretend_device
from tests.support.processes import Job
from tests.support.processes import samestep as launch
from tests.support.runs import assert_identical, assert_same_steps
from tests.tasks.vlm.test_chats import opened
from tests.tasks.vlm.test_training import flags, run, train


def turns(*said):
    """`@` stands for an image."""
    roles = ["system"] * (len(said) % 2) + ["user", "assistant"] * (len(said) // 2)
    contents = (
        [{"type": "image"} if word == "@" else {"type": "text", "text": word} for word in text.split("|")]
        for text in said
    )
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


CHATS = [
    turns("Hi.", "Hello."),
    turns("Be brief.", "@|Who?", "A cat on a mat.", "And|@|here?", "A dog.", "Sure?", "Yes."),
    turns("@|Who?", "Me."),
    turns("@|@|Same?", "No."),
    turns("2+2?", "4"),
]
SIZES = [(24, 20), (40, 8), (16, 40)]
PICTURES = [
    [picture(10 * row + number, SIZES[(row + number) % 3]) for number in range(count_images(chat))]
    for row, chat in enumerate(CHATS)
]
# An answer as each model learns it.
ANSWER = {"qwen2_5_vl": "{}<|im_end|>", "qwen3_vl": "{}<|im_end|>", "gemma3": "{}<end_of_turn>", "llava": " {}<eos>"}
every_family = pytest.mark.parametrize("name", FAMILIES)


def slow_but(*quick):
    return pytest.mark.parametrize(
        "name", [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
    )


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: save(root / name) for name, save in FAMILIES.items()}


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("chats"), []
    for row, (chat, pictures) in enumerate(zip(CHATS, PICTURES, strict=True)):
        names = [f"{row}-{number}.png" for number in range(len(pictures))]
        for name, each in zip(names, pictures, strict=True):
            each.save(folder / name)
        lines.append(json.dumps({"messages": chat, "images": names}) + "\n")
    (folder / "chats.jsonl").write_text("".join(lines))
    return folder / "chats.jsonl"


def their_inputs(processor, prompt, pictures, answer=""):
    text = processor.apply_chat_template(prompt, add_generation_prompt=True) + answer
    shown = pictures[: count_images(prompt)]
    has_bos = text.startswith("<bos>")
    return processor(
        text=[text], images=[shown] if shown else None, add_special_tokens=not has_bos, return_tensors="pt"
    )


def their_loss(network, processor, name):
    """Each answer by itself, after the turns before it."""
    total = count = 0
    for chat, pictures in zip(CHATS, PICTURES, strict=True):
        for place in (place for place, turn in enumerate(chat) if turn["role"] == "assistant"):
            asked = their_inputs(processor, chat[:place], pictures)["input_ids"].shape[1]
            inputs = their_inputs(
                processor, chat[:place], pictures, ANSWER[name].format(chat[place]["content"][0]["text"])
            )
            labels = inputs["input_ids"].clone()
            labels[:, :asked] = -100
            total += network(**inputs, labels=labels).loss * (labels.shape[1] - asked)
            count += labels.shape[1] - asked
    return total / count


def their_answers(network, processor, name, **settings):
    stop = processor.tokenizer.encode(ANSWER[name].format(""), add_special_tokens=False)[-1]
    for chat, pictures in zip(CHATS, PICTURES, strict=True):
        inputs = their_inputs(processor, chat[:-1], pictures)
        ids = network.generate(**inputs, max_new_tokens=5, eos_token_id=stop, **settings)
        yield ids[0, inputs["input_ids"].shape[1] :].tolist()


def shown(model, pictures, cached):
    if cached and pictures:
        with torch.no_grad():
            pictures = model.embed(pictures, torch.device("cpu"))
    return [model.format.preprocess(each) for each in pictures]


def our_batch(model, share_rows=True, cached=False):
    answered = [
        each
        for chat, pictures in zip(CHATS, PICTURES, strict=True)
        for each in sequences(model.format, chat, shown(model, pictures, cached), True, None)
    ]
    assert len(answered) == len(CHATS)
    return pack(*zip(*answered, strict=True), model.format.pad, share_rows)


def gradients(network):
    return {name: each.grad for name, each in network.named_parameters()}


@every_family
def test_loss_and_gradient_equal_transformers_padded_packed_and_cached(families, name):
    theirs = hf.AutoModelForImageTextToText.from_pretrained(families[name], attn_implementation="eager")
    expected = their_loss(theirs, plain_processor(families[name]), name)
    expected.backward()
    model = build_model(VlmOptions(model=str(families[name])))
    assert model.shares_rows
    for share_rows in (False, True):
        model.zero_grad()
        batch = our_batch(model, share_rows)
        assert (len(batch["input_ids"]) < len(CHATS)) == share_rows
        loss = model(batch)["loss"]
        loss.backward()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(gradients(model.network), gradients(theirs), atol=3e-5, rtol=1e-3)
    torch.testing.assert_close(model(our_batch(model, cached=True))["loss"], expected)


@pytest.mark.slow
def test_qwen2_vl_has_transformers_loss_and_gradient_too(tmp_path, monkeypatch):
    monkeypatch.setitem(ANSWER, "qwen2_vl", ANSWER["qwen2_5_vl"])
    families = {"qwen2_vl": save_qwen2_vl(tmp_path)}
    test_loss_and_gradient_equal_transformers_padded_packed_and_cached(families, "qwen2_vl")


@every_family
@pytest.mark.parametrize("beams", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_mixed_batch_is_answered_as_transformers_answers_each_chat(families, name, beams):
    theirs = hf.AutoModelForImageTextToText.from_pretrained(families[name])
    model = build_model(VlmOptions(model=str(families[name]), max_new_tokens=5, num_beams=beams)).eval()
    expected = list(
        map(model.format.decode, their_answers(theirs, plain_processor(families[name]), name, num_beams=beams))
    )
    assert len(set(expected)) > 3
    for cached in (False, True):
        pairs = zip(CHATS, PICTURES, strict=True)
        questions = [model.format.ask(chat[:-1], shown(model, pictures, cached)) for chat, pictures in pairs]
        assert list(generate_answers(model, questions, 4)) == expected  # the second batch has no image


@slow_but("qwen3_vl")
def test_dropout_keeps_the_step_in_any_micro_batches_and_on_resume(families, chats, tmp_path, capsys, name):
    peft = pytest.importorskip("peft")
    # An adapter's dropout is the only kind that Qwen's tower can have.
    settings = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    network = hf.AutoModelForImageTextToText.from_pretrained(families[name])
    peft.get_peft_model(network, settings).save_pretrained(tmp_path / "adapter")
    more = ("--model", tmp_path / "adapter", "--lora_rank", 2, "--dropout", 0.3, "--val_data", chats, "--base_lr", 1e-3)
    more += ("--val_answers", 0, "--save_every", 1)
    train(chats, tmp_path / "run", *more)
    train(chats, tmp_path / "split", *more, "--micro_batch_size", 1, "--gradient_checkpointing")
    assert_same_steps(tmp_path / "split", tmp_path / "run", 1e-3)
    assert "not tied to an example" not in capsys.readouterr().out
    train(chats, stopped_copy(tmp_path / "run", tmp_path / "resumed", 1), *more)
    assert_identical(tmp_path / "resumed", tmp_path / "run")


@slow_but("qwen2_5_vl")
def test_lora_on_cached_images_saves_what_transformers_and_peft_load(families, chats, tmp_path, capsys, name):
    peft = pytest.importorskip("peft")
    more = ("--model", families[name], "--lora_rank", 2, "--freeze", "image", "--max_pixels", 256, "--val_data", chats)
    train(chats, tmp_path / "plain", *more, "--no_image_cache", "--no_speedups", "--val_answers", 0)
    assert "mbedding" not in capsys.readouterr().out
    results = train(chats, tmp_path / "run", *more, "--micro_batch_size", 3)
    printed = capsys.readouterr().out
    assert "mbedding" in printed
    assert ("--max_pixels has no effect" in printed) == (name in ("gemma3", "llava"))
    assert_same_steps(tmp_path / "run", tmp_path / "plain", 1e-3)
    best, load = tmp_path / "run/best", hf.AutoModelForImageTextToText.from_pretrained
    for theirs in (load(best), peft.PeftModel.from_pretrained(load(families[name]), best / "adapter")):
        assert their_loss(theirs, plain_processor(best), name).item() == pytest.approx(results["val/loss"], rel=1e-4)


@pytest.mark.parametrize("size", [(640, 480), (30, 90), (5, 3), (3000, 2)])
@pytest.mark.parametrize(("name", "pixels_in_a_token"), [("qwen2_5_vl", 64), ("smolvlm", 64)])
def test_max_pixels_bounds_an_images_tokens(families, folders, name, pixels_in_a_token, size):
    model = build_model(VlmOptions(model=str((families | folders)[name]), max_pixels=300))
    tokens = about_one_image(model.format, picture(0, size), "").ids.count(model.network.config.image_token_id)
    # However thin an image is, it is one token high.
    assert 0 < tokens <= (300 / pixels_in_a_token if size[0] < 3000 else 32)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "gemma3"])
def test_an_examples_length_has_the_real_tokens_of_all_its_images(families, folders, tmp_path, name):
    """The micro-batch search tries the longest examples."""
    sizes = [[(8, 8)], [(64, 64)], [(90, 9)], [(8, 8), (64, 64), (16, 40)], [], [(3000, 2)]]
    rows = []
    for number, own in enumerate(sizes):
        names = [f"{number}-{place}.png" for place in range(len(own))]
        for file, size in zip(names, own, strict=True):
            picture(number, size).save(tmp_path / file)
        rows.append({"images": names, "messages": [{"user": "<image>" * len(own) + "what?", "assistant": "this"}]})
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model, dataset = opened((families | folders)[name], tmp_path / "chats.jsonl")
    of_text = dataset.prompt_lengths + dataset.answer_lengths
    ids = [dataset[index][1][0][0].ids for index in range(len(sizes))]
    assert (dataset.lengths - of_text).tolist() == [each.count(model.network.config.image_token_id) for each in ids]


def test_a_side_given_as_max_pixels_is_refused(families):
    with pytest.raises(UserError, match="is an area"):
        build_model(VlmOptions(model=str(families["qwen3_vl"]), max_pixels=32))


@every_family
def test_with_both_sides_frozen_only_the_projector_trains(families, name):
    model = build_model(VlmOptions(model=str(families[name]), freeze="both"))
    names = [name for name, _ in model.named_parameters() if "merger" in name or "projector" in name]
    assert [name for name, each in model.named_parameters() if each.requires_grad] == names != []


def test_qwens_processor_reaches_a_worker_and_keeps_its_video_settings(families, tmp_path):
    model = build_model(VlmOptions(model=str(families["qwen3_vl"])))
    copy = pickle.loads(pickle.dumps(model.format))
    assert about_one_image(copy, picture(0), "Who?").ids == about_one_image(model.format, picture(0), "Who?").ids
    model.export(tmp_path)
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert (saved["processor_class"], saved["video_processor"]["patch_size"]) == ("Qwen3VLProcessor", 4)


def test_a_qwen_folder_in_the_hubs_older_layout_saves_its_new_max_pixels(families, tmp_path):
    folder = shutil.copytree(families["qwen2_5_vl"], tmp_path / "hub")
    (folder / "processor_config.json").unlink()
    settings = {"min_pixels": 64, "max_pixels": 4096, "patch_size": 4, "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"processor_class": "Qwen2_5_VLProcessor"}))
    build_model(VlmOptions(model=str(folder), max_pixels=256)).export(tmp_path / "saved")
    for path, patches in ((folder, 16), (tmp_path / "saved", 4)):
        inputs = their_inputs(plain_processor(path), CHATS[2][:1], [picture(0, (64, 64))])
        assert inputs["image_grid_thw"].tolist() == [[1, patches, patches]]


def test_a_processor_that_does_not_load_without_torchvision_names_the_extra(families, tmp_path, monkeypatch):
    monkeypatch.setattr("samestep.tasks.vlm.families.processors.is_torchvision_available", lambda: False)
    folder = shutil.copytree(families["qwen3_vl"], tmp_path / "model")
    (folder / "processor_config.json").unlink()
    with pytest.raises(UserError, match=r"samestep\[qwen\]"):
        build_model(VlmOptions(model=str(folder)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env"), [("qwen3_vl", FSDP), ("llava", None), ("llava", FSDP), ("gemma3", FSDP)])
def test_two_processes_take_the_step_of_one(families, chats, tmp_path, name, env):
    more = ("--model", families[name], "--val_data", chats, "--dropout", 0.1, "--base_lr", 1e-3)
    job = launch(*flags(chats, tmp_path / "two", *more, "--micro_batch_size", 1), processes=2, env=env)
    train(chats, tmp_path / "one", *more)
    job.finish()
    assert_same_steps(tmp_path / "two", tmp_path / "one", 1e-3)


def on_the_pretend_device(*commands):
    pretend_device.install()
    for words in commands:
        run(*words)


@pytest.mark.slow
def test_each_family_trains_and_samples_on_an_accelerator(families, chats, tmp_path):
    def caption(name, out):
        sampling = ("--temperature", 1, "--top_p", 0.9, "--mixed_precision", "no")
        return ("caption", tmp_path / name, chats, *sampling, "--out", tmp_path / name / out)

    commands = []
    for name, freeze in zip(FAMILIES, ["none", "image", "none", "image"], strict=True):
        more = ("--model", families[name], "--val_data", chats, "--freeze", freeze, "--dropout", 0.1)
        commands += [flags(chats, tmp_path / name, *more), caption(name, "device.jsonl")]
    Job(on_the_pretend_device, *([str(word) for word in words] for words in commands)).finish()
    for name in FAMILIES:
        run(*caption(name, "host.jsonl"))
        assert (tmp_path / name / "device.jsonl").read_text() == (tmp_path / name / "host.jsonl").read_text()
