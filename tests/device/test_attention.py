"""Packed sequences in one call, and the kernels that attention gets on a GPU."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from samestep.engine import internals
from samestep.engine.reporting.throughput import FlopCounter
from samestep.tasks.common.attention import PRETRAINED_DECODER, packed_attention, sequence_bounds
from samestep.tasks.vlm.families import masks
from tests.cases import contrastive, vlm, vlm_families, vlm_models
from tests.device.checks import Case, difference
from tests.device.child import on_pretend_device
from tests.support import pretend_device
from tests.support.commands import mostly_slow

DEVICE = pretend_device.NAME


def device():
    return torch.device(DEVICE, 0)


def test_a_cuda_graph_leaves_out_the_operators_that_read_the_bounds_on_the_host():
    for operator in (torch.ops.samestep.packed_attention, torch.ops.samestep.packed_attention_backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@on_pretend_device
def test_every_decoder_that_is_packed_gives_each_sequence_its_own_states():
    lengths, ids = [3, 5, 2, 6], torch.arange(3, 19).view(2, 8)  # two to a row
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 8)
    sizes = vlm_models.TEXT | {"vocab_size": 20, "initializer_range": 0.1}
    configs = [hf.AutoConfig.for_model(kind, **sizes) for kind in masks._PACKABLE]
    torch.manual_seed(0)
    models = [
        hf.AutoModel.from_config(each).eval().requires_grad_(False) for each in configs if masks.attends_in_full(each)
    ]
    assert len(models) > 8
    for model in models:
        expected = torch.cat([model(each[None]).last_hidden_state[0] for each in ids.flatten().split(lengths)])
        internals.set_attention(model.to(DEVICE).config, PRETRAINED_DECODER)
        with torch.autocast(DEVICE, torch.bfloat16):
            bounds = sequence_bounds(lengths, device())
            found = model(ids.to(DEVICE), position_ids=positions.to(DEVICE), use_cache=False, **bounds)
        torch.testing.assert_close(found.last_hidden_state.float().cpu().flatten(0, 1), expected, rtol=0, atol=0.1)
    assert pretend_device.attention_kernels == {"varlen": 1 + 2 * len(models)}  # and once to see that it runs


@pytest.mark.parametrize("name", mostly_slow(["smolvlm", "qwen2_5_vl", "qwen3_vl"], "smolvlm"))
@on_pretend_device
def test_packed_chats_take_the_steps_of_the_cpu_in_any_micro_batches(name, tmp_path):
    model = ({"smolvlm": vlm_models.save_smolvlm} | vlm_families.FAMILIES)[name](tmp_path / "model")
    data = ["--train_data", vlm.write_chats(tmp_path / "chats", 18), "--val_fraction", 0.2, "--val_answers", 0]
    case = Case("vlm", tmp_path, [*data, "--model", model, "--dropout", 0.1, "--max_steps", 2, "--base_lr", 1e-4])
    for size in (7, 3):
        pretend_device.attention_kernels.clear()
        run = case.train(str(size), "--mixed_precision", "bf16", "--micro_batch_size", size, "--gradient_checkpointing")
        assert pretend_device.attention_kernels["varlen"] > 1
        difference(run, case.on_cpu, 5e-2)


@on_pretend_device
def test_a_card_without_flash_attention_trains_in_fp32_with_fused_kernels(tmp_path):
    pretend_device.rules.ampere = False
    model = vlm_models.save_smolvlm(tmp_path / "model")  # its queries are grouped
    flags = ["--train_data", vlm.write_examples(tmp_path / "examples"), "--val_fraction", 0, "--model", model]
    case = Case("vlm", tmp_path, [*flags, "--micro_batch_size", 1, "--max_steps", 1])
    case.train("run", "--mixed_precision", "auto")
    assert "mixed precision: no" in case.output
    assert pretend_device.attention_kernels.keys() == {"efficient"}


@on_pretend_device
def test_texts_in_one_row_have_the_dropout_masks_of_texts_in_several(tmp_path):
    """RoBERTa's positions begin at 2, and a mask's at 0."""
    flags = [*contrastive.flags(tmp_path), "--dropout", 0.3]
    config = hf.AutoConfig.from_pretrained(tmp_path / "bert").to_diff_dict() | {"model_type": "roberta"}
    hf.AutoModel.from_config(hf.AutoConfig.for_model(**config)).save_pretrained(tmp_path / "bert")
    case = Case("contrastive", tmp_path, [*flags, "--max_steps", 1])
    difference(case.train("bf16", "--mixed_precision", "bf16"), case.on_cpu, 2e-2)
    assert pretend_device.attention_kernels["varlen"] > 1


@on_pretend_device
def test_the_flops_of_grouped_and_of_packed_attention_are_counted():
    query = torch.zeros(1, 4, 10, 8, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
    key = query[:, :2]
    with torch.autocast(DEVICE, torch.bfloat16):
        bounds = sequence_bounds([3, 7], device())
    with FlopCounter() as grouped:
        torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
    with FlopCounter() as packed:
        packed_attention(SimpleNamespace(is_causal=False), query, key, key, scaling=1, **bounds)[0].sum().backward()
    # Six products, each of two FLOPs for every head, query, key and dimension.
    assert grouped.flops == 6 * 2 * 4 * 10**2 * 8
    assert packed.flops == 6 * 2 * 4 * (3**2 + 7**2) * 8
