"""Each kind of model against transformers' own processor, forward pass and generation."""

import pytest
import torch
import transformers as hf

from samestep.tasks.vlm.building import build_model
from samestep.tasks.vlm.data.batches import pack
from samestep.tasks.vlm.generation.decoding import generate_answers
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.tasks.vlm.options import VlmOptions
from tests.cases import vlm_models as tiny
from tests.cases.vlm_models import about_one_image

IMAGES = [tiny.picture(0), tiny.picture(1, (40, 10)), tiny.picture(2, (20, 30))]
PROMPTS = ["caption en", "answer en who?", "detect cat"]
ANSWERS = ["a cat on a mat", "me", "<loc0001><loc0020><loc0300><loc1023> cat"]
PRETRAINED = ["paligemma", "paligemma2", "smolvlm"]


@pytest.fixture
def model(request, folders, tmp_path):
    torch.manual_seed(0)
    if request.param in folders:
        options = VlmOptions(model=str(folders[request.param]))
    else:
        text = tiny.save_language_model(tmp_path, request.param, **SETTINGS[request.param])
        options = VlmOptions(text_model=str(text), image_model="tiny", image_size=32)
    model = build_model(options).eval()
    model.prompting.max_new_tokens = 6
    return model


SETTINGS = {"gpt2": {}, "mistral": {"sliding_window": 7}, "granite": {"logits_scaling": 4.0}}
every_model = pytest.mark.parametrize("model", [*PRETRAINED, *SETTINGS], indirect=True)


def our_batch(model, count=3, answers=ANSWERS):
    questions = [about_one_image(model.format, *pair) for pair in zip(IMAGES, PROMPTS, strict=True)]
    return pack(questions[:count], model.format.answer_ids(answers[:count]), model.format.pad)


def logits(model, batch):
    return Head.of(model.network).logits(model.hidden(batch).flatten(0, 1)[batch["answer_positions"]])


def their_inputs(processor, images, prompts, answers=None):
    images = [[image] for image in images]
    if isinstance(processor, hf.PaliGemmaProcessor):
        texts = [f"<image>{prompt}" for prompt in prompts]
        return processor(images=images, text=texts, suffix=answers, padding=True, return_tensors="pt")
    texts = [f"<bos>user:<image> {prompt}<end>\nassistant:" for prompt in prompts]
    asked = processor(images=images, text=texts, padding=True, return_tensors="pt")
    if answers is None:
        return asked
    texts = [f"{text} {answer}<end>" for text, answer in zip(texts, answers, strict=True)]
    inputs = processor(images=images, text=texts, padding=True, return_tensors="pt")
    in_answer = torch.arange(inputs["input_ids"].shape[1]) >= asked["attention_mask"].sum(1, keepdim=True)
    return {**inputs, "labels": inputs["input_ids"].masked_fill(~in_answer | (inputs["attention_mask"] == 0), -100)}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", PRETRAINED)
def test_loss_and_gradient_equal_transformers(folders, name, count):
    model = build_model(VlmOptions(model=str(folders[name])))
    theirs = hf.AutoModelForImageTextToText.from_pretrained(folders[name], attn_implementation="eager")
    inputs = their_inputs(
        hf.AutoProcessor.from_pretrained(folders[name]), IMAGES[:count], PROMPTS[:count], ANSWERS[:count]
    )
    expected, ours = theirs(**inputs).loss, model(our_batch(model, count))["loss"]
    (expected + ours).backward()
    torch.testing.assert_close(ours, expected)
    grads = [{key: each.grad for key, each in network.named_parameters()} for network in (model.network, theirs)]
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-3)


@every_model
@pytest.mark.parametrize("count", [1, 3], ids=["unpadded", "padded"])
@torch.no_grad()
def test_a_later_answer_token_never_changes_an_earlier_logit(model, count):
    batch = our_batch(model, count)
    before = logits(model, batch)
    length = len(model.format.answer_ids(ANSWERS[:1])[0])
    for place in range(length - 1):
        changed = {**batch, "input_ids": batch["input_ids"].clone()}
        changed["input_ids"].view(-1)[batch["answer_positions"][place] + 1] += 1
        after = logits(model, changed)
        assert torch.equal(after[: place + 1], before[: place + 1])
        assert not torch.equal(after[place + 1], before[place + 1])
        assert torch.equal(after[length:], before[length:])


@pytest.mark.parametrize("model", ["paligemma", "gpt2"], indirect=True)
@torch.no_grad()
def test_the_image_sees_the_prefix(model):
    batch = our_batch(model, 1)
    before = model.hidden(batch)[0, 0]
    batch["input_ids"][0, batch["answer_positions"][0] - 1] += 1
    assert not torch.allclose(model.hidden(batch)[0, 0], before)


@every_model
@pytest.mark.parametrize("beams", [1, 3])
def test_batched_generation_equals_one_by_one(model, beams):
    model.prompting.num_beams = beams
    together = model.answer(IMAGES, PROMPTS)
    assert together == model.answer(IMAGES, PROMPTS, batch_size=1)
    assert len(set(together)) > 1


@every_model
@torch.no_grad()
def test_cached_generation_writes_the_tokens_that_training_scores_highest(model, monkeypatch):
    monkeypatch.setattr(model.format, "decode", lambda ids: ids)
    for image, prompt, ids in zip(IMAGES, PROMPTS, model.answer(IMAGES, PROMPTS), strict=True):
        ids = ids[: ids.index(model.format.stop) + 1] if model.format.stop in ids else ids
        batch = pack([about_one_image(model.format, image, prompt)], [ids], model.format.pad)
        assert logits(model, batch).argmax(1).tolist() == ids


def test_a_conversation_keeps_its_earlier_turns_out_of_the_loss(folders):
    format = build_model(VlmOptions(model=str(folders["smolvlm"]), image_size=8)).format
    history = [("system", "Be brief."), ("user", "Who?"), ("assistant", "Me.")]
    batch = pack([about_one_image(format, IMAGES[0], "Where?", history)], format.answer_ids(["Here."]), format.pad)
    assert format.tokenizer.decode(batch["input_ids"][0]) == (
        "<bos>system: Be brief.<end>\nuser:<fake_token_around_image><global-img><image><fake_token_around_image>"
        " Who?<end>\nassistant: Me.<end>\nuser: Where?<end>\nassistant: Here."
    )
    assert format.tokenizer.decode(batch["answer_ids"]) == " Here.<end>"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paligemma", "smolvlm"])
def test_compiling_has_no_graph_break_and_a_new_length_costs_nothing(folders, name):
    model, graphs = build_model(VlmOptions(model=str(folders[name]), compile=True)).train(), []
    torch.compiler.reset()
    model.decoder.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    for extra in ("", "s" * 20, "s" * 33):
        model(our_batch(model, answers=[answer + extra for answer in ANSWERS]))
    assert len(graphs) == 1


@pytest.mark.parametrize("model", ["paligemma", "smolvlm", "gpt2"], indirect=True)
@torch.no_grad()
def test_cached_features_give_the_answers_of_the_pictures_whatever_their_tiles(model):
    model.prompting.num_beams = 2
    rows = model.embed(IMAGES, torch.device("cpu"))
    questions = [about_one_image(model.format, row, prompt) for row, prompt in zip(rows, PROMPTS, strict=True)]
    assert list(generate_answers(model, questions, 3)) == model.answer(IMAGES, PROMPTS)


@pytest.mark.parametrize("model", ["paligemma", "smolvlm"], indirect=True)
def test_the_last_feed_forward_block_runs_only_where_an_answer_is_predicted(model):
    batch, rows = our_batch(model), []
    model.decoder.layers[-1].mlp.down_proj.register_forward_hook(lambda *args: rows.append(args[2].shape[:-1].numel()))
    model(batch)
    assert rows == [len(batch["answer_ids"])]
