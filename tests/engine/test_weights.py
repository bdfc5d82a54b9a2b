"""Deferred weights, frozen weights in bf16 and 4 bits, and FSDP without the whole model in any process."""

import errno
import json
import os
import shutil
import sys
from importlib import import_module

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import samestep as package
from samestep.cli import main
from samestep.engine.distributed import on_demand
from samestep.engine.weights.deferred import Deferred
from samestep.engine.weights.files import open_tensors, write_tensors
from samestep.engine.weights.precision import downcast_frozen, upcast
from samestep.utils.script import run_script
from tests.cases import contrastive, vlm
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.engine.test_launches import FSDP
from tests.support import pretend_device
from tests.support.commands import refusal
from tests.support.processes import Job
from tests.support.runs import assert_identical, assert_same_steps, logged, tensors

TENSORS = {
    "matrix": torch.arange(15.0).view(5, 3),
    "narrow": torch.arange(3).bfloat16(),
    "mask": torch.tensor([True, False, True]),
    "scalar": torch.tensor(7),
    "empty": torch.empty(0, 4),
}


def test_our_files_and_the_librarys_read_each_other(tmp_path):
    write_tensors(TENSORS, tmp_path / "ours")
    save_file(TENSORS, tmp_path / "theirs")
    opened = open_tensors(tmp_path / "theirs")
    (tmp_path / "theirs").unlink()
    torch.testing.assert_close(load_file(tmp_path / "ours"), TENSORS, rtol=0, atol=0)
    torch.testing.assert_close({name: each.read() for name, each in opened.items()}, TENSORS, rtol=0, atol=0)
    for rows in (slice(1, 3), slice(4, 9), slice(8, 9)):
        assert torch.equal(opened["matrix"].read(rows), TENSORS["matrix"][rows])


def deferred_layer(tmp_path):
    save_file({"weight": torch.linspace(-1, 1, 15).view(5, 3)}, tmp_path / "weights")
    layer = nn.Linear(3, 5, bias=False)
    layer.weight = nn.Parameter(open_tensors(tmp_path / "weights")["weight"])
    return layer, torch.linspace(-1, 1, 15).view(5, 3)


def test_a_script_may_edit_a_deferred_weight_as_any_other(tmp_path):
    layer, expected = deferred_layer(tmp_path)
    for weight in (layer.weight.data, expected):
        weight[1:].T[0] = 9
        weight *= 2
    assert torch.equal(layer(torch.eye(3)), expected.T)
    assert torch.equal(layer.double().weight, expected.double())


def test_a_narrow_layer_works_outside_autocast_and_gets_its_precision_back_when_it_thaws(tmp_path):
    layer, expected = deferred_layer(tmp_path)
    downcast_frozen(layer.requires_grad_(False))
    layer.weight.data = layer.weight.read()
    assert layer.weight.dtype == torch.bfloat16
    torch.testing.assert_close(layer(torch.eye(3)), expected.T.bfloat16().float(), rtol=0, atol=0)
    upcast(layer, ["weight"])
    assert torch.equal(layer.weight, expected)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """PaliGemma, whose files are in bf16."""
    words = vlm.flags(tmp_path_factory.mktemp("case"))
    folder = words[words.index("--model") + 1]
    transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return [*words, "--batch_size", "7", "--max_steps", "4", "--log_every", "1", "--test_data", words[1]]


def train(flags, folder, *more):
    reset_accelerate()
    main(["train", "vlm", *flags, "--checkpoint_dir", str(folder), *map(str, more)])
    return folder


def stopped_copy(run, folder, step):
    """As the run was when it had just saved that step."""
    shutil.copytree(run, folder)
    for later in [folder / "model", *(folder / "checkpoints").iterdir()]:
        if later.name != f"step-{step:08d}":
            shutil.rmtree(later)
    (folder / "results.json").unlink()
    return folder


@pytest.fixture
def trained_dtypes(monkeypatch):
    from samestep.engine import engine

    seen, take_step = {}, engine.take_step

    def watching(run, loaded):
        seen.update({name: each.dtype for name, each in run.backend.module.named_parameters()})
        return take_step(run, loaded)

    monkeypatch.setattr(engine, "take_step", watching)
    return seen


def test_frozen_matrices_are_bf16_and_the_steps_and_the_export_are_those_of_float32_ones(
    flags, tmp_path, monkeypatch, trained_dtypes, capsys
):
    more = ("--lora_rank", 2, "--mixed_precision", "bf16", "--save_every", 2)
    narrow = train(flags, tmp_path / "narrow", *more)
    assert {each for name, each in trained_dtypes.items() if "base_layer.weight" in name} == {torch.bfloat16}
    assert {each for name, each in trained_dtypes.items() if "lora_" in name} == {torch.float32}
    with monkeypatch.context() as patch:  # frozen weights in float32
        patch.setattr("samestep.engine.weights.placement.downcast_frozen", lambda module: None)
        wide = train(flags, tmp_path / "wide", *more)
    assert set(trained_dtypes.values()) == {torch.float32}
    assert_identical(narrow, wide)

    assert_identical(train(flags, stopped_copy(wide, tmp_path / "resumed", 2), *more), wide)
    train(flags, stopped_copy(narrow, tmp_path / "changed", 2), *more, "--mixed_precision", "no")
    assert "--mixed_precision was bf16 and is now no" in capsys.readouterr().out


@pytest.mark.slow
def test_an_export_keeps_the_dtype_of_its_source_on_request(flags, tmp_path):
    wide = train(flags, tmp_path / "wide", "--lora_rank", 2, "--max_steps", 1) / "model"
    kept = train(flags, tmp_path / "kept", "--lora_rank", 2, "--max_steps", 1, "--export_dtype", "source") / "model"
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert (load(wide).dtype, load(kept).dtype) == (torch.float32, torch.bfloat16)
    expected = {name: each.bfloat16() for name, each in load_file(wide / "model.safetensors").items()}
    torch.testing.assert_close(load_file(kept / "model.safetensors"), expected, rtol=0, atol=0)


QLORA = ("--lora_rank", 2, "--load_in_4bit", "--save_every", 2)


def test_qlora_keeps_the_step_resumes_exactly_and_exports_the_model_that_was_validated(flags, tmp_path, trained_dtypes):
    data = flags[1]
    flags = [*flags, "--val_data", data]
    run = train(flags, tmp_path / "run", *QLORA)
    assert {each for name, each in trained_dtypes.items() if "base_layer.weight" in name} == {torch.uint8}
    assert_identical(train(flags, stopped_copy(run, tmp_path / "resumed", 2), *QLORA), run)
    split = train(flags, tmp_path / "split", *QLORA, "--micro_batch_size", 2, "--no_merge_lora")
    assert_same_steps(split, run, 1e-4)
    for each in (run, split):
        results = json.loads((each / "results.json").read_text())
        assert results["test/loss"] == pytest.approx(results["val/loss"], rel=1e-4)
    train(flags, tmp_path / "tested", *QLORA, "--test_only", "--test_ckpt", run / "checkpoints/step-00000004")
    tested = json.loads((tmp_path / "tested/results.json").read_text())
    assert tested["test/loss"] == pytest.approx(logged(run, "val/loss")[4], rel=1e-4)


def test_qlora_starts_from_the_model_that_transformers_quantises(flags, tmp_path, capsys):
    run = train(flags, tmp_path, *QLORA, "--max_steps", 1, "--base_lr", 0, "--warm_lr", 0, "--final_lr", 0)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    source = flags[flags.index("--model") + 1]
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(
        source, quantization_config=config, dtype=torch.float32, device_map="cpu"
    ).dequantize()
    adapters = sum(each.numel() for each in tensors(run / "model/adapter").values())
    assert f"{adapters:,} of {theirs.num_parameters() + adapters:,} parameters" in capsys.readouterr().out
    ours = package.load(run / "model").network
    torch.testing.assert_close(ours.get_decoder().layers.state_dict(), theirs.get_decoder().layers.state_dict())


@pytest.mark.slow
def test_the_towers_of_a_dual_encoder_train_in_4_bits(tmp_path, trained_dtypes):
    words = ["train", "contrastive", *contrastive.flags(tmp_path), *map(str, QLORA), "--batch_size", "7"]
    main([*words, "--max_steps", "2", "--checkpoint_dir", str(tmp_path / "run")])
    assert {each for name, each in trained_dtypes.items() if "base_layer.weight" in name} == {torch.uint8}
    assert package.load(tmp_path / "run").encode_texts("a red square").isfinite().all()


def test_qlora_says_what_it_needs(flags, tmp_path, monkeypatch, capsys):
    command = " ".join(["train", "vlm", *flags, "--checkpoint_dir", str(tmp_path), "--load_in_4bit"])
    assert "Add --lora_rank" in refusal(capsys, command)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "pip install bitsandbytes" in refusal(capsys, f"{command} --lora_rank 2")


def strictly_sharded(words):
    """Every weight counts as large, and none of a block may be in memory when FSDP gets the model."""
    from samestep.engine.distributed.fsdp import Fsdp
    from samestep.engine.modules import blocks

    on_demand.SMALLEST, prepare = 1, Fsdp._prepare

    def checked(backend, model):
        layers = [each for block in blocks(model) for each in block.named_modules() if type(each[1]) is nn.Linear]
        weights = [layer.weight for name, layer in layers if "lora" not in name and layer.weight.is_floating_point()]
        assert all(isinstance(each, Deferred) and each.contents.kept is None for each in weights)
        return prepare(backend, model)

    Fsdp._prepare = checked
    main(list(map(str, words)))


def train_sharded(task, flags, folder, processes, *more):
    words = ["train", task, *flags, "--checkpoint_dir", folder, *more]
    Job(strictly_sharded, words, processes=processes, env=FSDP).finish()
    return folder


def assert_same_run(run, alone):
    assert_same_steps(run, alone, 1e-4)
    results, expected = (json.loads((each / "results.json").read_text()) for each in (run, alone))
    assert results == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(tensors(run / "model"), tensors(alone / "model"), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_sharded_weights_answer_and_export_as_one_process_does_and_their_checkpoint_moves(flags, tmp_path):
    more = ("--micro_batch_size", 2, "--save_every", 2, "--ema_decay", 0.9)
    alone = train(flags, tmp_path / "alone", *more)
    run = train_sharded("vlm", flags, tmp_path / "sharded", 2, *more)
    assert_same_run(run, alone)
    assert (run / "test_answers.jsonl").read_text() == (alone / "test_answers.jsonl").read_text()
    assert not load_file(run / "checkpoints/step-00000004/model.safetensors")
    assert_same_run(train(flags, stopped_copy(run, tmp_path / "moved", 2), *more), alone)

    train(flags, tmp_path / "tested", "--test_only", "--test_ckpt", run / "checkpoints/step-00000004")
    loss = json.loads((tmp_path / "tested/results.json").read_text())["test/loss"]
    assert loss == pytest.approx(json.loads((alone / "results.json").read_text())["test/loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("more", [QLORA, ("--lora_rank", 2, "--mixed_precision", "bf16")], ids=["4bit", "bf16"])
def test_compressed_weights_are_sharded_too(flags, tmp_path, more):
    run = train_sharded("vlm", flags, tmp_path / "sharded", 3, *more)
    assert_same_steps(run, train(flags, tmp_path / "alone", *more), 2e-2 if "bf16" in more else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["mesh", "contrastive", "exif", "pretrain", "finetune"])
def test_each_task_is_built_without_its_weights_and_evaluated_sharded(task, tmp_path):
    words = [*import_module(f"tests.cases.{task}").flags(tmp_path), "--max_steps", "2"]
    words += ["--batch_size", "7", "--log_every", "1"]
    main(["train", task, *words, "--checkpoint_dir", str(tmp_path / "alone")])
    assert_same_steps(train_sharded(task, words, tmp_path / "sharded", 2), tmp_path / "alone", 1e-4)


@pytest.mark.slow
def test_a_damaged_shard_is_named_and_the_best_model_comes_back_from_shards(tmp_path):
    toy.start(tmp_path, 2, FSDP, save_every=2).finish()
    best, losses = tensors(tmp_path / "best"), logged(tmp_path, "train/loss")
    shard = sorted(sorted((tmp_path / "checkpoints").iterdir())[-1].glob("optimizer.shards/*"))[-1]
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    shutil.rmtree(tmp_path / "best")
    output = toy.start(tmp_path, 2, FSDP, save_every=2).finish()
    assert f"optimizer.shards/{shard.name} does not match its checksum" in output
    assert logged(tmp_path, "train/loss") == losses
    torch.testing.assert_close(tensors(tmp_path / "best"), best, rtol=0, atol=0)


@pytest.mark.slow
@on_pretend_device
def test_the_device_never_holds_a_second_copy_of_the_model(tmp_path):
    words = vlm.flags(tmp_path)
    source = words[words.index("--model") + 1]
    config = transformers.AutoConfig.from_pretrained(source)
    config.text_config.update({"intermediate_size": 4096, "num_hidden_layers": 12})
    model = transformers.PaliGemmaForConditionalGeneration(config)
    model.save_pretrained(source)
    in_bf16, peaks = 2 * model.num_parameters(), []

    from samestep.engine import engine
    from samestep.engine.evaluation import Evaluation
    from samestep.tasks.vlm.model import VisionLanguageModel

    def watch(owner, name, measure):
        function = getattr(owner, name)

        def watched(*args):
            pretend_device.memory.peak = before = pretend_device.memory.now
            result = function(*args)
            peaks.append((name, before if measure == "before" else pretend_device.memory.peak))
            return result

        setattr(owner, name, watched)

    watch(engine, "take_step", "before")
    watch(Evaluation, "run", "before")
    watch(VisionLanguageModel, "export", "peak")
    words += ["--test_data", words[1], "--batch_size", "4", "--micro_batch_size", "4", "--max_steps", "1"]
    train(words, tmp_path / "run", "--lora_rank", 1, "--mixed_precision", "bf16", "--val_answers", 0)
    assert [name for name, _ in peaks][-2:] == ["export", "run"]
    assert all(in_bf16 < size < 1.9 * in_bf16 for _, size in peaks), (in_bf16, peaks)


def with_full_disk_on_one_rank(folder):
    import safetensors.torch

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    if os.environ["RANK"] == "1":
        safetensors.torch.save = full  # which only the writer of shards calls
    run_script(toy.main, toy.Options, toy.flags(folder))


def test_a_shard_that_cannot_be_written_ends_all_ranks_and_leaves_no_checkpoint(tmp_path):
    job = Job(with_full_disk_on_one_rank, tmp_path, processes=2, env=FSDP)
    assert job.wait() == [1, 1]
    assert "the disk is full" in job.output
    assert "Traceback" not in job.output
    assert not list((tmp_path / "checkpoints").iterdir())
