"""Whole chats with any number of images, against transformers given one answer at a time."""

import json
import shutil

import pytest
import torch
import transformers as hf

import samestep
from samestep.readers.image_text.reader import load_splits
from samestep.readers.image_text.schema.chats import text_message
from samestep.tasks.vlm.building import build_model
from samestep.tasks.vlm.data.batches import pack
from samestep.tasks.vlm.data.datasets import AnswerDataset, ChatEncoder
from samestep.tasks.vlm.generation.decoding import generate_answers
from samestep.tasks.vlm.options import VlmOptions
from tests.cases import vlm_models as tiny
from tests.cases.vlm import write_chats
from tests.engine.test_launches import FSDP, ZERO
from tests.support.processes import samestep as launch
from tests.support.runs import assert_same_steps, logged
from tests.tasks.contrastive.test_towers import save_image_tower
from tests.tasks.vlm.test_training import NEW, flags, run, train

SYSTEM = 'Say "{{ it }}" %} \\n\nin JSON, süß 🙂.'
# It shortens the answers of earlier turns, as templates do that drop a model's reasoning.
REWRITING = tiny.CHAT_TEMPLATE.replace(
    "' ' + part.text", "' ' + (part.text[:1] if turn.role == 'assistant' and turn != messages[-1] else part.text)"
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"))


def opened(folder, data, max_length=512, **settings):
    options = VlmOptions(model=str(folder), train_data=(str(data),), val_fraction=0)
    model = build_model(options)
    model.prompting.causal_turns = True
    return model, AnswerDataset(
        load_splits(options).train, ChatEncoder(model.format, model.prompting, max_length, **settings)
    )


def with_template(source, folder, template):
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def pictures(example, count=None):
    return [example.open(None, number) for number in range(len(example.images))][:count]


def their_inputs(processor, messages, images):
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = images[: text.count("<image>")]
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


def losses_answer_by_answer(network, processor, example):
    for place in range(2, len(example.messages), 2):
        inputs = their_inputs(processor, example.messages[:place], pictures(example))
        answer = processor.tokenizer(f" {example.messages[place]['content'][0]['text']}<end>", return_tensors="pt")
        inputs |= {name: torch.cat([inputs[name], answer[name]], 1) for name in ("input_ids", "attention_mask")}
        logits = network(**inputs).logits[0, -answer["input_ids"].shape[1] - 1 : -1]
        yield torch.nn.functional.cross_entropy(logits, answer["input_ids"][0], reduction="none")


def losses_as_prefix_and_suffix(network, processor, example):
    """The suffix is all that follows the first question."""
    system, *turns = ("".join(part.get("text", "<image>") for part in each["content"]) for each in example.messages)
    opening = "<image>" if turns[0].startswith("<image>") else ""
    texts = [f"{turn}{'<eos>' if place % 2 else chr(10)}" for place, turn in enumerate(turns)]
    texts[0] = f"{opening}<bos>{system}\n{texts[0].removeprefix(opening)}"
    pieces = processor.tokenizer([text.replace("<image>", "<image>" * 4) for text in texts], add_special_tokens=False)
    ids = torch.tensor([[token for piece in pieces["input_ids"] for token in piece]])
    turn_of = torch.tensor([[place for place, piece in enumerate(pieces["input_ids"]) for _ in piece]])
    pixels = processor.image_processor(pictures(example), return_tensors="pt") if example.images else {}
    logits = network(input_ids=ids, token_type_ids=(turn_of > 0).long(), **pixels).logits
    learned = turn_of[:, 1:] % 2 == 1
    yield torch.nn.functional.cross_entropy(logits[:, :-1][learned], ids[:, 1:][learned], reduction="none")


@pytest.mark.parametrize("name", ["smolvlm", "rewriting", "paligemma", "paligemma2"])
def test_packed_chats_have_transformers_loss_and_gradient(folders, data, tmp_path, name):
    folder = folders.get(name) or with_template(folders["smolvlm"], tmp_path / name, REWRITING)
    model, dataset = opened(folder, data, shares_rows=True)
    batch = dataset.collate([dataset[index] for index in range(len(dataset))])
    assert len(batch["input_ids"]) < len(batch["examples"]) == (24 if name == "rewriting" else 12)

    theirs = hf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    processor = hf.AutoProcessor.from_pretrained(folder)
    losses = losses_as_prefix_and_suffix if "paligemma" in name else losses_answer_by_answer
    expected = torch.cat([each for example in dataset.examples for each in losses(theirs, processor, example)])
    ours = model(batch)["loss"]
    (ours + expected.mean()).backward()
    assert model.count(batch) == {"loss": len(expected)}
    torch.testing.assert_close(ours, expected.mean())
    grads = [{key: each.grad for key, each in network.named_parameters()} for network in (model.network, theirs)]
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["smolvlm", "paligemma2"])
@torch.no_grad()
def test_generation_sees_each_turn_as_training_did(folders, data, monkeypatch, name):
    model, dataset = opened(folders[name], data)
    model.eval().prompting.max_new_tokens = 4
    monkeypatch.setattr(model.format, "decode", lambda ids: ids)
    answers, _ = dataset.by_answer
    questions = [answers.prompt(index, index) for index in range(15, 24)]
    assert {len(question.images) for question in questions} == {0, 1, 2}
    for question, ids in zip(questions, generate_answers(model, questions, 9), strict=True):
        ids = ids[: ids.index(model.format.stop) + 1] if model.format.stop in ids else ids
        batch = dataset.collate([(0, [(question, ids)])])
        hidden, head = model.hidden_and_head(batch)
        assert head.logits(hidden[0, batch["answer_positions"]]).argmax(1).tolist() == ids
    model.prompting.num_beams = 2
    assert list(generate_answers(model, questions, 9)) == [
        each + [model.format.pad] * (4 - len(each)) for each in generate_answers(model, questions, 1)
    ]


def test_a_long_chat_loses_its_last_answers_and_the_images_that_only_they_need(folders, data):
    def learned(max_length):
        model, dataset = opened(folders["smolvlm"], data, max_length)
        batch = dataset.collate([dataset[11]])
        return model.format.tokenizer.decode(batch["answer_ids"]), len(batch["image_sources"])

    assert learned(512) == (" no<end> nono<end> nonono<end>", 2)
    # One token a byte: the second answer follows 15 + 12 + 15 + 17 + 10 of them.
    assert learned(69 + 3) == (" no<end> no", 1)


def test_a_model_saved_without_causal_turns_has_all_earlier_turns_in_its_prefix(folders, data):
    model, dataset = opened(folders["paligemma"], data)
    model.prompting.causal_turns = False
    batch = pack([dataset.prompt(1, image_of=1)], None, model.format.pad)
    prefix = model.format.tokenizer.decode(batch["input_ids"][batch["in_prompt"]])
    assert prefix == f"{'<pad>' * 4}<bos>Say.\n1?\nno\nis it 1?\n"


def stepping(model, folders):
    """Micro-batches of one or two examples often have no image, and a step of three sometimes has none."""
    chosen = {"new": NEW, "cached": ("--model", folders["smolvlm"], "--freeze", "image")}.get(model)
    steps = ("--batch_size", 3, "--max_steps", 4, "--dropout", 0.1, "--val_answers", 4, "--base_lr", 1e-3)
    return *(chosen or ("--model", folders[model])), *steps


@pytest.mark.parametrize(
    ("model", "env"),
    [
        ("cached", None),
        pytest.param("smolvlm", FSDP, marks=pytest.mark.slow),
        pytest.param("smolvlm", None, marks=pytest.mark.slow),
        pytest.param("smolvlm", ZERO, marks=pytest.mark.slow),
        pytest.param("cached", FSDP, marks=pytest.mark.slow),
        pytest.param("new", FSDP, marks=pytest.mark.slow),
        pytest.param("new", None, marks=pytest.mark.slow),
    ],
)
def test_ranks_without_an_image_take_the_step_of_one_process(folders, data, tmp_path, model, env):
    more = (*stepping(model, folders), "--test_data", data, "--shuffled_images")
    job = launch(*flags(data, tmp_path / "two", *more, "--micro_batch_size", 1), processes=2, env=env)
    train(data, tmp_path / "one", *more)
    assert "not tied to an example" not in job.finish()
    assert_same_steps(tmp_path / "two", tmp_path / "one", 1e-4)
    answers = [(tmp_path / name / "test_answers.jsonl").read_text().splitlines() for name in ("one", "two")]
    assert answers[0] == answers[1]
    assert len(answers[0]) == 24


@pytest.mark.parametrize("model", ["smolvlm", "new"])
def test_packing_changes_no_step_with_dropout_on(folders, data, tmp_path, model):
    more = (*stepping(model, folders), "--batch_size", 9, "--max_steps", 2, "--val_answers", 0)
    train(data, tmp_path / "packed", *more)
    train(data, tmp_path / "padded", *more, "--no_speedups")
    assert_same_steps(tmp_path / "packed", tmp_path / "padded", 1e-4)


def test_a_stream_and_the_image_cache_give_the_loss_of_the_plain_table(folders, data, tmp_path):
    more = ("--model", folders["smolvlm"], "--val_fraction", 0, "--batch_size", 12, "--max_steps", 1)
    train(data, tmp_path / "table", *more)
    train(data, tmp_path / "stream", *more, "--streaming")
    train(data, tmp_path / "cached", *more, "--freeze", "image")
    for name in ("stream", "cached"):
        assert logged(tmp_path / name, "train/loss") == pytest.approx(logged(tmp_path / "table", "train/loss"))


def with_systems(folder, *systems):
    tiny.picture(0).save(folder / "a.png")
    rows = [{"image": "a.png", "system": each, "question": "who?", "answer": "me"} for each in systems]
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "a.jsonl"


def test_the_system_prompt_is_saved_and_used_by_the_command_and_by_transformers(folders, tmp_path, capsys):
    data = with_systems(tmp_path, SYSTEM, SYSTEM)
    train(data, tmp_path / "run", "--model", folders["smolvlm"], "--val_fraction", 0, "--max_new_tokens", 8)
    saved = tmp_path / "run/model"
    network = hf.AutoModelForImageTextToText.from_pretrained(saved)

    def theirs(folder, *system):
        processor = hf.AutoProcessor.from_pretrained(folder)
        messages = [*(text_message("system", each) for each in system), text_message("user", "who?", images=1)]
        inputs = their_inputs(processor, messages, [tiny.picture(0)])
        ids = network.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True).strip()

    def ours(*more):
        capsys.readouterr()
        run("caption", saved, tmp_path / "a.png", "--prompt", "who?", "--jsonl", *more)
        return json.loads(capsys.readouterr().out)["answer"]

    base = folders["smolvlm"]
    assert ours() == theirs(base, SYSTEM) == theirs(saved)
    assert ours("--system", "Other.") == theirs(base, "Other.") == theirs(saved, "Other.")
    assert ours("--system", "") == theirs(base)
    assert len({theirs(base), theirs(base, SYSTEM), theirs(base, "Other.")}) == 3


@pytest.mark.parametrize(
    ("systems", "more", "learned", "saved", "said"),
    [
        (["", ""], ("--system", "S"), ["S", "S"], "S", "training examples without a system prompt get 'S'"),
        (["A", ""], ("--system", "S"), ["A", "S"], "S", "training examples without a system prompt get 'S'"),
        (["A", "B", "B", ""], (), ["A", "B", "B", ""], "B", "saved with the commonest, 'B' (2 of 4)"),
        (["A", "", ""], (), ["A", "", ""], "", "saved with none, which is the commonest (2 of 3)"),
    ],
)
def test_rows_keep_their_own_system_prompts(
    folders, tmp_path, capsys, monkeypatch, systems, more, learned, saved, said
):
    seen, collate = [], ChatEncoder.collate
    monkeypatch.setattr(ChatEncoder, "collate", lambda self, items: seen.extend(items) or collate(self, items))
    more = ("--model", folders["paligemma"], "--val_fraction", 0, "--max_steps", 1, "--num_workers", 0, *more)
    train(with_systems(tmp_path, *systems), tmp_path / "run", *more, "--prompt_template", "{}")
    model = samestep.load(tmp_path / "run")
    asked = {index: model.format.decode(question.ids) for index, [(question, _)] in seen}
    assert asked == {index: f"{system}\nwho?".strip() for index, system in enumerate(learned)}
    assert model.prompting.system == saved
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("in messages", "in messages if turn.role != 'system'", "no place for a system prompt"),
        ("<bos>", "{{ raise_exception('Too long.') if messages | length > 2 }}", "template refuses it: Too long."),
    ],
)
def test_a_chat_that_the_template_cannot_write_is_left_out(folders, data, tmp_path, old, new, message):
    folder = with_template(folders["smolvlm"], tmp_path / "model", tiny.CHAT_TEMPLATE.replace(old, new))
    assert message in opened(folder, data)[1].bad[-1].reason


def test_the_dummy_image_changes_no_loss_and_no_batch_norm(data, tmp_path):
    options = VlmOptions(image_model=str(save_image_tower("resnet", tmp_path)), image_size=64, train_data=(str(data),))
    examples = load_splits(options).as_read["train"]
    model = build_model(options, data=examples).train()
    dataset = AnswerDataset(examples, ChatEncoder(model.format, model.prompting, 512))
    plain, buffers = model(dataset.collate([dataset[0]]))["loss"], [each.clone() for each in model.buffers()]
    dataset.encoder.dummy_image = model.format.blank()
    filled = model(dataset.collate([dataset[0]]))["loss"]
    filled.backward()
    torch.testing.assert_close(filled, plain)
    assert all(map(torch.equal, model.buffers(), buffers))
    assert not any(each.grad.any() for each in model.image_tower.parameters())
