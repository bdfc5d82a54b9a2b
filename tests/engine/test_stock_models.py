"""transformers' and peft's models as they come, and options that describe a user's own objects."""

import argparse

import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from samestep.engine import build_optimizer
from samestep.tasks.common.towers.text import word_tokenizer
from samestep.utils import UserError
from tests.engine.habits import Regression, assert_same_weights, fit, sgd
from tests.support.processes import FSDP, Job
from tests.support.runs import logged

TEXTS = [" ".join("abcdefgh"[: 2 + number * 5 % 7]) for number in range(12)]
TOKENIZER = word_tokenizer(TEXTS)


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": len(TOKENIZER), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, bos_token_id=2, eos_token_id=3))


def with_lora(dropout=0.0):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=dropout, fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(dropout).eval(), config)


def texts():
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    return DataLoader([TOKENIZER(text, return_token_type_ids=False) for text in TEXTS], 6, collate_fn=collator)


@pytest.mark.parametrize("build", [gpt2, with_lora])
def test_a_stock_model_takes_the_steps_of_a_plain_loop_and_is_saved_by_save_pretrained(build, tmp_path):
    expected, model = build(), build()
    optimizer = sgd(expected)
    for batch in [*texts()] * 2:
        expected(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    fit(tmp_path, model, train=texts(), val=texts(), batch_size=6, micro_batch_size=4)
    assert_same_weights(model, expected, 1e-5)

    if build is gpt2:
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    else:
        saved = peft.PeftModel.from_pretrained(gpt2(), tmp_path / "model")
    everything = texts().collate_fn(texts().dataset)
    assert saved(**everything).loss.item() == pytest.approx(logged(tmp_path, "val/loss")[4], rel=1e-5)

    fit(tmp_path / "next", model := build(), train=texts(), pretrained_weights=str(tmp_path / "model"), base_lr=0)
    assert_same_weights(model, expected, 1e-5)


def test_masked_language_modelling_masks_the_same_tokens_in_any_micro_batches(tmp_path, capsys):
    tokenizer = word_tokenizer(TEXTS)
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

    def run(micro):
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
        train = DataLoader([tokenizer(text) for text in TEXTS], 6, collate_fn=collator)
        fit(tmp_path / str(micro), model, train=train, batch_size=6, micro_batch_size=micro)
        return model

    assert_same_weights(run(4), run(6), 1e-5)
    assert "warning" not in capsys.readouterr().out


def test_answer_spans_beyond_the_text_are_not_counted(tmp_path, capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    spans = [{"start_positions": at, "end_positions": at} for at in (1, 99, 2, 99, 99, 1) * 2]
    padded = [TOKENIZER(text, padding="max_length", max_length=10, return_tensors="pt") for text in TEXTS]
    examples = [{key: ids[0] for key, ids in text.items()} | span for text, span in zip(padded, spans, strict=True)]

    def run(micro):
        torch.manual_seed(0)
        model = transformers.BertForQuestionAnswering(transformers.BertConfig(vocab_size=len(TOKENIZER), **sizes))
        fit(tmp_path / str(micro), model, train=DataLoader(examples, 6), batch_size=6, micro_batch_size=micro)
        return model

    assert_same_weights(run(4), run(6), 1e-5)
    assert "warning" not in capsys.readouterr().out


def train_with_dropout(folder, micro):
    from samestep.engine import do_train, start_run
    from samestep.utils.options import TrainOptions

    sizes = {"batch_size": 6, "micro_batch_size": micro, "max_epoch": 1, "log_every": 1}
    args, model = TrainOptions(checkpoint_dir=str(folder), **sizes), gpt2(0.2)
    accelerator, logger = start_run(args)
    do_train(args, model, accelerator, build_optimizer(args, model), {"train": texts(), "test": [texts()]}, {}, logger)


@pytest.mark.parametrize("env", [{}, pytest.param(FSDP, marks=pytest.mark.slow)], ids=["ddp", "fsdp"])
def test_and_with_dropout_on_two_processes(env, tmp_path):
    train_with_dropout(tmp_path / "one", 6)
    assert "warning" not in Job(train_with_dropout, tmp_path / "two", 2, processes=2, env=env).finish()
    for name in ("train/grad_norm", "val/loss"):
        assert logged(tmp_path / "two", name) == pytest.approx(logged(tmp_path / "one", name), rel=1e-4)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "two/model")


def test_pretrained_weights_are_loaded_or_refused(tmp_path):
    fit(tmp_path / "first", first := Regression())
    fit(tmp_path / "second", second := Regression(seed=1), pretrained_weights=str(tmp_path / "first"), base_lr=0)
    assert_same_weights(second, first)
    torch.save({"other.weight": torch.ones(2, 2)}, tmp_path / "other.pt")
    for name in ("other.pt", "nothing"):
        with pytest.raises(UserError, match="pretrained_weights"):
            fit(tmp_path / "third", Regression(), pretrained_weights=str(tmp_path / name))


@pytest.mark.parametrize(
    "option", [{"weight_decay": 0.1}, {"optimizer": "adamw"}, {"layer_decay": 0.5}, {"test_only": True}]
)
def test_an_option_that_contradicts_the_objects_is_refused(option, tmp_path):
    from accelerate import Accelerator

    from samestep.engine import do_train
    from samestep.utils import Logger
    from tests.engine.habits import loader

    model, accelerator = Regression(), Accelerator(cpu=True)
    with pytest.raises(UserError, match=f"args.{next(iter(option))} is"):
        do_train(option, model, accelerator, sgd(model), {"train": loader()}, {}, Logger(tmp_path, accelerator))


def test_build_optimizer_takes_a_namespace():
    optimizer = build_optimizer(argparse.Namespace(optimizer="sgd", lr=0.3, weight_decay=0.2, mine=[]), Regression())
    assert isinstance(optimizer, torch.optim.SGD)
    assert {(group["lr"], group["weight_decay"]) for group in optimizer.param_groups} == {(0.3, 0.2), (0.3, 0.0)}


def test_trainers_names_and_slips_get_a_message_and_a_users_own_names_do_not(tmp_path, capsys):
    own = {"hidden_size": 8, "val_batch_size": 3, "seeds": "1,2", "learning_rate": 0.1, "data_dir": "x", "lr_head": 0.2}
    fit(tmp_path / "own", Regression(), weight_decay=0, **own)
    assert "warning" not in capsys.readouterr().out
    fit(tmp_path / "theirs", Regression(), max_grad_norm=1.0, ema_decy=0.9)
    out = capsys.readouterr().out
    assert "args.clip_gradient" in out and "args.ema_decay" in out
