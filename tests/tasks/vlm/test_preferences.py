"""DPO, SimPO and KTO against transformers, given one prompt and one answer at a time."""

import json
import math
import shutil

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from torch.nn.functional import logsigmoid

from samestep.readers.image_text.reader import load_splits
from samestep.readers.image_text.schema.chats import count_images, text_of
from samestep.tasks.vlm import evaluation
from samestep.tasks.vlm.building import build_model
from samestep.tasks.vlm.loaders import make_loaders
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.logger import Logger
from tests.cases import dpo, kto
from tests.cases import vlm_models as tiny
from tests.cases.vlm_families import FAMILIES, plain_processor
from tests.engine.test_weights import stopped_copy
from tests.support.commands import mostly_slow, refusal
from tests.support.runs import assert_identical, assert_same_steps, logged
from tests.tasks.vlm.test_chats import pictures
from tests.tasks.vlm.test_families import ANSWER, their_inputs
from tests.tasks.vlm.test_training import NEW, flags, train

BETA = 0.3
MODELS = {
    **FAMILIES,
    "smolvlm": tiny.save_smolvlm,
    "paligemma": lambda folder: tiny.save_paligemma(folder, 1),
    "paligemma2": lambda folder: tiny.save_paligemma(folder, 2),
    "llama": lambda folder: tiny.save_language_model(folder, "llama"),
    "mistral": lambda folder: tiny.save_language_model(folder, "mistral", sliding_window=9),
    "gpt2": lambda folder: tiny.save_language_model(folder, "gpt2"),
    "opt": lambda folder: tiny.save_language_model(folder, "opt", ffn_dim=32, word_embed_proj_dim=16, init_std=0.3),
}
LANGUAGE_MODELS = ("llama", "mistral", "gpt2", "opt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda name: root / name if (root / name).exists() else MODELS[name](root / name)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return dpo.write_rows(tmp_path_factory.mktemp("texts") / "pairs.jsonl", dpo.pairs(16, has_images=False))


def plain_inputs(name, processor, prompt, images, answer):
    """One sequence as transformers takes it, and the number of the answer's tokens at its end."""
    if name in LANGUAGE_MODELS:
        ends = {"user": "", "assistant": "<eos>"}
        turns = (f"{each['role'].title()}: {text_of(each['content'])}{ends[each['role']]}\n" for each in prompt)
        return processor(f"<bos>{''.join(turns)}Assistant: {answer}<eos>", return_tensors="pt"), len(answer) + 2
    if name.startswith("paligemma"):
        first, *later = (text_of(each["content"]) for each in prompt)
        prefix = f"{'<image>' * 4 * count_images(prompt)}<bos>{first}\n"
        suffix = (f"{later[0]}<eos>{later[1]}\n" if later else "") + f"{answer}<eos>"
        ids = [processor.tokenizer.encode(text, add_special_tokens=False) for text in (prefix, suffix)]
        inputs = {"input_ids": [ids[0] + ids[1]], "token_type_ids": [[0] * len(ids[0]) + [1] * len(ids[1])]}
        pixels = processor.image_processor(images, return_tensors="pt") if images else {}
        return {key: torch.tensor(value) for key, value in inputs.items()} | dict(pixels), len(answer) + 1
    written = ANSWER.get(name, " {}<end>").format(answer)
    size = len(processor.tokenizer.encode(written, add_special_tokens=False))
    return their_inputs(processor, prompt, images, written), size


def plain_loss(objective, ratios, means, labels):
    """The first two are [examples, 2]."""
    if objective == "dpo":
        return -logsigmoid(BETA * (ratios[:, 0] - ratios[:, 1])).mean()
    if objective == "simpo":
        return -logsigmoid(BETA * (means[:, 0] - means[:, 1]) - 0.5).mean()
    baseline = ratios[:, 1].mean().detach()
    assert baseline > 0.1  # or it would be floored, and go untested
    good, bad = 1 - (BETA * (ratios[:, 0] - baseline)).sigmoid(), 1 - (BETA * (baseline - ratios[:, 0])).sigmoid()
    return torch.where(labels, 1.5 * good, bad).mean()


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto"])
@pytest.mark.parametrize("name", mostly_slow(MODELS, "smolvlm", "qwen3_vl", "mistral"))
def test_the_loss_and_gradient_are_those_of_two_plain_passes_with_a_second_model(saved, tmp_path, name, objective):
    folder, is_text = saved(name), name in LANGUAGE_MODELS
    rows = dpo.pairs(4, has_images=not is_text)
    data = dpo.write_rows(tmp_path / "rows.jsonl", kto.rated(rows) if objective == "kto" else rows)
    weights = {"desirable_weight": 1.5} if objective == "kto" else {}
    chosen = {"model": str(folder), "objective": objective, "beta": BETA, "checkpoint_dir": str(tmp_path), **weights}
    args, accelerator = VlmOptions(train_data=(str(data),), val_fraction=0, **chosen), Accelerator(cpu=True)
    model = build_model(args)
    dataset = make_loaders(args, load_splits(args), model, accelerator, Logger(tmp_path, accelerator))[0].dataset
    batch = dataset.collate([dataset[index] for index in range(4)])
    assert len(batch["examples"]) == (8 if name == "opt" else 4)
    assert len(batch["image_sources"]) == (0 if is_text else 4)

    # The policy is no longer the reference: a step of supervised learning makes all answers likelier.
    model.train().outputs(batch).log_probabilities().mean().backward()
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.grad is not None):
            parameter += 0.003 * parameter.grad.sign()
    model.zero_grad()
    kind = hf.AutoModelForCausalLM if is_text else hf.AutoModelForImageTextToText
    policy, reference = (kind.from_pretrained(folder, attn_implementation="eager") for _ in range(2))
    policy.load_state_dict(model.network.state_dict())
    processor = hf.AutoTokenizer.from_pretrained(folder) if is_text else plain_processor(folder)

    ratios, means = torch.zeros(4, 2), torch.zeros(4, 2)
    for index, example in enumerate(dataset.examples):
        second = dataset.examples[dataset.partners[index]].text if objective == "kto" else example.rejected_text
        assert (dataset.partners[index] != index) == (objective == "kto")
        for side, answer in enumerate([example.text, second]):
            inputs, size = plain_inputs(name, processor, example.messages[:-1], pictures(example), answer)
            targets = inputs["input_ids"][0, -size:, None]
            now, before = (
                each(**inputs).logits[0, -size - 1 : -1].log_softmax(1).gather(1, targets).sum()
                for each in (policy, reference)
            )
            ratios[index, side], means[index, side] = now - before.detach(), now / size
    expected = plain_loss(objective, ratios, means, torch.tensor([False, True, False, True]))
    ours = model(batch)["loss"]
    (ours + expected).backward()
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    grads = [{key: each.grad for key, each in network.named_parameters()} for network in (model.network, policy)]
    torch.testing.assert_close(*grads, atol=5e-5, rtol=2e-3)


def test_a_new_model_takes_the_same_step_with_its_answers_apart(texts, tmp_path, monkeypatch):
    data = dpo.write_rows(tmp_path / "data" / "pairs.jsonl", dpo.pairs(8))
    more = (*NEW, "--objective", "dpo", "--val_answers", 0, "--base_lr", 1e-3)
    train(data, tmp_path / "shared", *more)
    monkeypatch.setattr("samestep.tasks.vlm.families.prefix.PrefixModel.shares_rows", False)
    train(data, tmp_path / "apart", *more)
    assert_same_steps(tmp_path / "shared", tmp_path / "apart", 1e-4)


def test_ktos_baseline_is_that_of_the_global_batch_in_any_micro_batches(saved, texts, tmp_path):
    more = ("--model", saved("llama"), "--objective", "kto", "--batch_size", 7, "--max_steps", 4, "--val_answers", 0)
    train(texts, tmp_path / "one", *more, "--undesirable_weight", 0.1)
    train(texts, tmp_path / "many", *more, "--undesirable_weight", 0.1, "--micro_batch_size", 1)
    assert_same_steps(tmp_path / "many", tmp_path / "one", 1e-4)
    baselines = logged(tmp_path / "one", "train/kl")
    assert baselines[4] > 0.1
    assert logged(tmp_path / "many", "train/kl") == pytest.approx(baselines, abs=1e-3)


def test_a_run_reports_what_it_prefers_and_shows_its_answers_before_and_after(saved, texts, tmp_path, monkeypatch):
    sheets, draw = [], evaluation.contact_sheet
    monkeypatch.setattr(evaluation, "contact_sheet", lambda cells, *more: sheets.append(cells) or draw(cells, *more))
    more = ("--model", saved("gpt2"), "--objective", "dpo", "--test_data", texts)
    results = train(texts, tmp_path / "run", *more, "--max_steps", 6)
    # GPT-2 has dropout, with which the first loss would be another.
    assert logged(tmp_path / "run", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(tmp_path / "run", "train/reward_accuracy")[6] == 1
    assert (results["start/reward_accuracy"], results["start/reward_margin"]) == (0.5, 0)
    accuracies = logged(tmp_path / "run", "val/reward_accuracy")
    assert results["best_step"] == max(accuracies, key=accuracies.get) > 0

    lines = list(map(json.loads, (tmp_path / "run/test_preferences.jsonl").read_text().splitlines()))
    assert [(line["row"], line["chosen"], line["rejected"]) for line in lines[:1]] == [(1, "yes", "n")]
    margins = torch.tensor([line["chosen_reward"] - line["rejected_reward"] for line in lines])
    expected = {
        "loss": -logsigmoid(margins).mean(),
        "reward_accuracy": (margins > 0).float().mean(),
        "reward_margin": margins.mean(),
        "preference_accuracy": sum(line["chosen_logp"] > line["rejected_logp"] for line in lines) / 16,
        "rejected_logp": sum(line["rejected_logp"] for line in lines) / 16,
    }
    assert {name: results[f"test/{name}"] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-4
    )
    assert results["ci95_low/test/reward_accuracy"] < results["test/reward_accuracy"]

    def answers(sheet, label):
        return [line.partition(":")[2] for _, text in sheet for line in text.splitlines() if line.startswith(label)]

    assert answers(sheets[0], "after") == answers(sheets[-2], "before") != answers(sheets[-2], "after")

    # The run's own options name its reference.
    again = train(texts, tmp_path / "again", *more[2:], "--test_only", "--test_ckpt", tmp_path / "run/best")
    assert again["test/reward_margin"] == pytest.approx(results["test/reward_margin"], rel=1e-4)


@pytest.mark.parametrize("tuning", [(), pytest.param(("--lora_rank", 2), marks=pytest.mark.slow)])
def test_the_reference_stays_the_starting_model_when_a_run_resumes_with_an_empty_cache(
    saved, texts, tmp_path, monkeypatch, capsys, tuning
):
    start = shutil.copytree(saved("llama"), tmp_path / "start")
    more = ("--model", start, "--objective", "dpo", "--max_steps", 4, "--save_every", 2, "--val_answers", 2, *tuning)
    train(texts, tmp_path / "whole", *more)
    capsys.readouterr()
    train(texts, tmp_path / "whole", *more)
    assert "scores for the training answers come from the cache" in capsys.readouterr().out
    stopped_copy(tmp_path / "whole", tmp_path / "stopped", 2)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "empty"))
    train(texts, tmp_path / "stopped", *more)
    assert "Caching the starting model's scores for the training answers" in capsys.readouterr().out
    assert_identical(tmp_path / "stopped", tmp_path / "whole")

    shutil.copy(tmp_path / "whole/model/model.safetensors", start)
    command = " ".join(map(str, flags(texts, tmp_path / "stopped", *more, "--max_steps", 6)))
    assert f"its reference is {start} as it was when the run began" in refusal(capsys, command)


def test_simpo_on_a_stream_has_the_loss_of_the_table(saved, texts, tmp_path):
    more = (
        "--model",
        saved("llama"),
        "--objective",
        "simpo",
        "--val_fraction",
        0,
        "--batch_size",
        16,
        "--max_steps",
        1,
    )
    train(texts, tmp_path / "table", *more)
    train(texts, tmp_path / "stream", *more, "--streaming")
    assert logged(tmp_path / "stream", "train/loss") == pytest.approx(logged(tmp_path / "table", "train/loss"))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "--objective dpo"),
        ("--beta 0.5", "--beta goes with --objective dpo or kto or simpo"),
        ("--objective dpo --simpo_gamma 1", "--simpo_gamma goes with --objective simpo"),
        ("--objective kto --streaming", "which --streaming rules out"),
        ("--objective dpo --min_crop_area 0.5", "which --min_crop_area rules out"),
        ("--criterion reward_accuracy", "is a score of preference tuning"),
    ],
)
def test_options_that_do_not_suit_the_objective_are_refused(texts, tmp_path, capsys, more, message):
    assert message in refusal(capsys, f"train vlm --train_data {texts} --checkpoint_dir {tmp_path} {more}")
