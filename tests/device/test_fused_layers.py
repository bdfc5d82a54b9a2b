"""The layers that launch fewer kernels on a GPU, against the libraries' own code."""

from copy import deepcopy
from importlib import import_module

import pytest
import torch
import transformers as hf
from torch import nn

from benchmarks.launches import _counted
from samestep.engine.modules import RunningStatistics, compile_model
from samestep.engine.randomness import dropout
from samestep.engine.reporting.throughput import FlopCounter
from samestep.tasks.common.adapters.lora import add_lora
from samestep.tasks.common.speedups import fused_pointwise, speed_up_layers
from samestep.utils.options import TrainOptions
from tests.device.child import on_pretend_device
from tests.support import pretend_device
from tests.support.processes import Job

DEVICE = pretend_device.NAME
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "use_cache": False,
}


def step(model, inputs, dtype=None):
    """The output, and the gradients of the inputs and of all that learns, in one vector each."""
    leaves = [each for each in (inputs, *model.parameters()) if each.requires_grad]
    with torch.autocast(inputs.device.type, dtype, enabled=dtype is not None):
        output = model(inputs_embeds=inputs).last_hidden_state if hasattr(model, "config") else model(inputs)
    gradients = torch.autograd.grad(output.float().sin().sum(), leaves, allow_unused=True, materialize_grads=True)
    return output.detach().double().cpu(), *(each.double().cpu() for each in gradients)


def error(found, expected):
    pairs = [(one, other) for one, other in zip(found, expected, strict=True) if other.any()]
    return max(float((one - other).norm() / other.norm()) for one, other in pairs)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Qwen2"])
@on_pretend_device
def test_a_decoder_with_lora_is_as_close_to_float32_in_fewer_launches(family):
    torch.manual_seed(0)
    model = getattr(hf, f"{family}Model")(getattr(hf, f"{family}Config")(vocab_size=9, num_key_value_heads=1, **SIZES))
    add_lora(model, rank=4, alpha=12)
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, mean="norm" in name, std=0.1)
    model.layers[0].self_attn.v_proj.base_layer.requires_grad_()
    inputs = torch.randn(3, 7, 32, requires_grad=True)
    exact, on_device = step(model, inputs), inputs.detach().to(DEVICE).requires_grad_()
    model.to(DEVICE)

    def in_bf16(enabled):
        speed_up_layers(model, enabled)
        return step(model, on_device, torch.bfloat16), _counted(lambda: step(model, on_device, torch.bfloat16))

    (plain, many), (fast, few), (again, _) = in_bf16(False), in_bf16(True), in_bf16(False)
    assert error(fast, exact) < 1.5 * error(plain, exact) < 0.2
    assert many.launches - few.launches >= 7 * 14, (few, many)  # seven in each adapted layer
    assert error(again, plain) == 0


@on_pretend_device
def test_each_fused_layer_computes_what_transformers_does():
    modules = {"Qwen2VL": "qwen2_vl", "Qwen3VLText": "qwen3_vl", "Qwen2_5_VL": "qwen2_5_vl"}
    for name in fused_pointwise._FUSED:
        if name.endswith("RMSNorm"):
            family = modules.get(stem := name.removesuffix("RMSNorm"), stem.lower())
            plain = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(16, eps=0.3)
            nn.init.normal_(plain.weight)
        else:
            plain = getattr(hf.activations, name)()
        speed_up_layers(fast := deepcopy(plain.to(DEVICE)))
        assert "forward" in vars(fast)
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
            inputs = torch.randn(5, 3, 16).to(DEVICE, dtype).requires_grad_()
            assert fast(inputs).dtype == plain(inputs).dtype
            assert error(step(fast, inputs), step(plain, inputs)) < tolerance, name


@on_pretend_device
def test_batch_norms_statistics_are_kept_in_a_launch_for_each_dtype():
    layers = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(20))).to(DEVICE)
    assert _counted(lambda: RunningStatistics(layers)).launches == 2


def test_no_block_of_an_image_tower_gets_transposed_tokens():
    tower = hf.SiglipVisionModel(hf.SiglipVisionConfig(image_size=32, patch_size=8, **SIZES))
    pixels, layouts = torch.randn(2, 3, 32, 32), []
    tower.encoder.layers[-1].register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    plain = tower(pixels).pooler_output
    speed_up_layers(tower)
    torch.testing.assert_close(tower(pixels).pooler_output, plain)
    assert layouts == [False, True]


def test_flops_are_counted_in_a_product_with_a_wider_output():
    left, right = (torch.ones(shape, dtype=torch.bfloat16, device="meta") for shape in ((2, 3), (3, 5)))
    total = torch.zeros(2, 5, device="meta")
    with FlopCounter() as counter:
        torch.mm(left, right, out_dtype=torch.float32)
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    assert counter.flops == 2 * (2 * 2 * 3 * 5)


class Scheduled(BaseException):
    pass


def reasons_to_leave_the_masks_out():
    from torch._inductor import scheduler

    torch._inductor.config.force_disable_caches = True
    reasons = []

    def look(self):
        reasons.extend(map(self.should_partition, self.nodes))
        raise Scheduled

    class Dropping(nn.Module):
        def forward(self, inputs):
            return dropout.dropout(inputs)

    scheduler.Scheduler.codegen = look
    compile_model(model := Dropping(), TrainOptions())
    with pytest.raises(Scheduled):
        model(torch.ones(3, 4))
    assert any("samestep::keep_mask" in reason for reason in reasons), reasons


def test_inductor_would_not_record_a_dropout_mask_in_a_cuda_graph():
    Job(reasons_to_leave_the_masks_out).finish()
