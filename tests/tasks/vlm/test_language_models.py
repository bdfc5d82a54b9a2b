"""Causal language models, and chats with tools and reasoning, against transformers' own template and generation."""

import json
import subprocess
import sys
import time
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers as hf

import samestep
from tests.cases import vlm_models as tiny
from tests.cases.dpo import write_rows
from tests.support.commands import refusal
from tests.support.processes import free_port
from tests.tasks.vlm.test_chats import opened
from tests.tasks.vlm.test_training import run, train

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
AGENT = [
    {"role": "user", "content": "2+3?"},
    {"role": "assistant", "content": "", "reasoning_content": "Add.", "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "It is 5."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "I checked."},
]


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    return tiny.save_language_model(tmp_path_factory.mktemp("tools") / "model", "qwen3", tiny.TOOL_TEMPLATE)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model, which has no chat template, after it has learned two answers under a system prompt."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [{"system": "Say.", "question": question, "answer": answer} for question, answer in ["ab", "cd"]]
    base = tiny.save_language_model(folder / "base", "llama")
    more = ("--model", base, "--val_fraction", 0, "--max_steps", 30, "--max_epoch", 30, "--save_every_epochs", 0)
    train(write_rows(folder / "rows.jsonl", rows), folder / "run", *more)
    return folder / "run/model"


def test_a_tuned_language_model_answers_in_plain_transformers_as_in_the_command(tuned, capsys):
    chat = hf.pipeline("text-generation", tuned, max_new_tokens=4, do_sample=False)
    for question, answer in ["ab", "cd"]:
        capsys.readouterr()
        run("caption", tuned, "--prompt", question)
        assert capsys.readouterr().out == f"{answer}\n"
        assert chat([{"role": "user", "content": question}])[0]["generated_text"][-1]["content"].strip() == answer
    assert samestep.load(tuned).answer(None, ["a", "c"]) == ["b", "d"]
    written = chat.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert written == "<bos>System: Say.\nUser: a\n"


def test_a_language_model_refuses_images(tuned, tmp_path, capsys):
    tiny.picture(0).save(tmp_path / "a.png")
    assert "takes no images" in refusal(capsys, f"caption {tuned} {tmp_path / 'a.png'}")
    data = write_rows(tmp_path / "a.jsonl", [{"images": ["a.png"], "question": "a", "answer": "b"}])
    assert "takes no images" in refusal(
        capsys, f"train vlm --model {tuned} --train_data {data} --checkpoint_dir {tmp_path}/r"
    )


def test_the_loss_is_on_the_assistants_text_calls_and_reasoning_as_its_template_writes_them(with_tools, tmp_path):
    model, dataset = opened(with_tools, write_rows(tmp_path / "a.jsonl", [{"messages": AGENT, "tools": TOOLS}]))
    batch = dataset.collate([dataset[0]])
    assert len(batch["examples"]) == 2  # the second question drops the reasoning before it
    learned = '<think>Add.</think><call>{"name": "add", "arguments": {"a": 2, "b": 3}}<eos>It is 5.<eos>'
    assert model.format.tokenizer.decode(batch["answer_ids"]) == f"{learned}<think>I checked.</think>Yes.<eos>"

    network, words = hf.AutoModelForCausalLM.from_pretrained(with_tools), hf.AutoTokenizer.from_pretrained(with_tools)
    losses = []
    for place in (1, 3, 5):
        asked = words.apply_chat_template(AGENT[:place], tools=TOOLS, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(words.apply_chat_template(AGENT[: place + 1], tools=TOOLS)["input_ids"][:-1])
        logits = network(ids[None]).logits[0, len(asked) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(asked) :], reduction="none"))
    torch.testing.assert_close(model(batch)["loss"], torch.cat(losses).mean())


def test_a_special_token_in_a_tool_or_its_call_is_text(with_tools, tmp_path):
    call = {"function": {"name": "add", "arguments": {"a": "<eos>"}}}
    messages = [AGENT[0], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "<eos>"}, AGENT[3]]
    rows = [{"messages": messages, "tools": [{"name": "add", "description": "<eos>"}]}]
    model, dataset = opened(with_tools, write_rows(tmp_path / "a.jsonl", rows))
    ((prompt, _),) = dataset[0][1]
    assert prompt.ids.count(model.format.stop) == 3
    assert model.format.tokenizer.decode(prompt.ids).count("<eos>") == 6


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [AGENT[0], AGENT[3]], "tools": TOOLS}, "tools"),
        ({"messages": AGENT[4:]}, "reasoning"),
        ({"messages": [AGENT[0], {"role": "assistant", "tool_calls": [CALL]}]}, "tool calls"),
    ],
)
def test_what_a_template_would_drop_is_left_out_and_not_lost(folders, tuned, tmp_path, row, reason):
    for folder in (folders["paligemma"], tuned):
        (bad,) = opened(folder, write_rows(tmp_path / "a.jsonl", [row]))[1].bad
        assert f"no chat template that writes {reason}" in bad.reason


def test_training_does_not_depend_on_todays_date(tmp_path):
    dated = tiny.save_language_model(tmp_path / "model", "llama", "{{ strftime_now('%Y') }}" + tiny.TOOL_TEMPLATE)
    model, dataset = opened(dated, write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}]))
    model.format.fix_date()
    assert model.format.decode(dataset.prompt(0, 0).ids) == "2024user:a"


@pytest.mark.slow
def test_transformers_serve_answers_with_a_tuned_model(tuned):
    if not hf.utils.import_utils.is_serve_available():
        pytest.skip('needs pip install "transformers[serving]"')
    port, direct = free_port(), build_opener(ProxyHandler({}))
    command = ["-m", "transformers.cli.transformers", "serve", tuned, "--host", "127.0.0.1", "--port", port]
    body = {"model": str(tuned), "messages": [{"role": "user", "content": "c"}], "max_tokens": 4, "temperature": 0}
    address, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    with subprocess.Popen([sys.executable, *map(str, command)]) as server:
        try:
            deadline = time.monotonic() + 300
            while True:
                try:
                    reply = json.load(direct.open(Request(address, json.dumps(body).encode(), headers), timeout=120))
                    break
                except URLError as error:
                    if not isinstance(error.reason, ConnectionRefusedError):
                        raise
                    assert server.poll() is None and time.monotonic() < deadline
                    time.sleep(0.5)
        finally:
            server.terminate()
    assert reply["choices"][0]["message"]["content"].strip() == "d"


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_shared_system_prompt_runs_once_and_changes_no_score(kind, tmp_path):
    model = samestep.load(tiny.save_language_model(tmp_path / "model", kind))
    model.prompting.system, model.prompting.max_new_tokens = "Say it in a few plain words, and no more. " * 2, 3
    questions = ["a", "What is two and three?", "b " * 70, "a"]  # the third pads the others past their shared start
    tokens, scores = [], []
    model.decoder.register_forward_hook(lambda *call: tokens.append(call[2].last_hidden_state.shape[:2]))
    model.network.lm_head.register_forward_hook(lambda *call: scores.append(call[2][:, -1]))
    for group in (questions, questions[:2]):
        tokens.clear(), scores.clear()
        model.answer(None, group)
        assert tokens[0][0] == 1 and tokens[0][1] > 60 and tokens[1][0] == len(group)
        together = torch.stack(scores, 1)
        for question, found in zip(group, together, strict=True):
            scores.clear()
            model.answer(None, question)
            torch.testing.assert_close(found[: len(scores)], torch.cat(scores), atol=1e-4, rtol=1e-4)
