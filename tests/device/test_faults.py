"""What goes wrong only on an accelerator."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from scipy.spatial.distance import cdist
from torch.nn.functional import adaptive_avg_pool2d

from samestep.engine.devices import allow_tf32
from samestep.engine.modules import evaluation_mode
from samestep.tasks.common.inference import pick_device
from samestep.tasks.common.pretrained import save_model
from samestep.tasks.mesh.distances import chamfer_distances
from samestep.tasks.series.closed_form.filter_bank import FilterBank
from samestep.tasks.vlm.families.composite import average_down
from samestep.utils.errors import RunError
from tests.cases import contrastive, vlm
from tests.cases.vlm_models import save_smolvlm
from tests.device.checks import Case, command, difference
from tests.device.child import on_pretend_device, reset_accelerate
from tests.engine import toy
from tests.support import pretend_device
from tests.support.processes import Job
from tests.support.runs import logged

DEVICE = pretend_device.NAME


def write_dinov2(folder):
    """Its position embeddings are for 16 pixels a side, so any other size resizes them."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 2}
    save_model(transformers.Dinov2Model(transformers.Dinov2Config(image_size=16, patch_size=8, **sizes)), folder)
    return folder


def variant(name, folder):
    """The paths that the scripts' own cases do not take."""
    if name in ("resized and pooled", "chat with LoRA"):
        data = ["--train_data", vlm.write_examples(folder / "examples"), "--max_new_tokens", 2, "--val_answers", 2]
        if name == "chat with LoRA":
            return "vlm", [*data, "--model", save_smolvlm(folder / "smol"), "--lora_rank", 2, "--freeze", "image"]
        tower = ["--image_model", write_dinov2(folder / "dinov2"), "--image_size", 24, "--image_grid", 2]
        return "vlm", [*data, *tower, "--width", 32, "--layers", 1]
    task, more = {
        "cached towers": ("contrastive", ["--freeze", "both", "--loss", "sigmoid", "--augment"]),
        "scored samples": ("mesh", ["--quality_samples", 2, "--quality_points", 16, "--max_faces", 12]),
    }[name]
    return task, [*import_module(f"tests.cases.{task}").flags(folder), *more]


@pytest.mark.parametrize(
    "name",
    ["resized and pooled", "cached towers"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("chat with LoRA", "scored samples")],
)
@on_pretend_device
def test_other_kinds_of_model_train_deterministically_without_float64_or_hub_kernels(name, tmp_path):
    pretend_device.rules.float64 = False
    task, flags = variant(name, tmp_path)
    case = Case(task, tmp_path, [*flags, "--max_steps", 2, "--num_workers", 0])
    with mock.patch("transformers.modeling_utils.kernelize", side_effect=AssertionError("Hub kernels")):
        difference(case.train("device", "--deterministic"), case.on_cpu, 1e-3)
        if task != "vlm":  # whose answers take long
            assert "loss" in command("train", task, *case.flags, "--checkpoint_dir", tmp_path / "device", "--test_only")


@pytest.mark.parametrize(("length", "size"), [(7, 3), (8, 4), (5, 5), (16, 1), (14, 9)])
def test_the_image_grid_is_torchs_adaptive_pooling(length, size):
    values = torch.randn(2, length, 3, dtype=torch.float64)
    torch.testing.assert_close(average_down(values, 1, size), adaptive_avg_pool2d(values, (size, 3)))


@on_pretend_device
def test_an_operator_with_no_deterministic_kernel_gives_one_message(tmp_path):
    def reflected(model, batch):
        return {"loss": torch.nn.functional.pad(model.head.weight[None], (1, 1), "reflect").sum()}

    toy.Model.forward = reflected
    for flag in ("deterministic", "bitwise"):
        with redirect_stderr(io.StringIO()) as stderr, pytest.raises(SystemExit, match="2"):
            toy.run_script(toy.main, toy.Options, toy.flags(tmp_path / flag, **{flag: True}))
        assert "reflection_pad1d_backward_cuda, which has no deterministic GPU kernel" in stderr.getvalue()
        assert f"Leave out --{flag}." in stderr.getvalue()


@on_pretend_device
def test_hub_kernels_are_opt_in_and_come_back_in_training_mode_after_an_evaluation(tmp_path):
    from kernels import Mode

    events = []

    def kernelize(model, **settings):
        events.append((type(model).__name__, model.kernels_mode))
        model._use_kernels = True

    case = Case("contrastive", tmp_path, [*contrastive.flags(tmp_path), "--max_steps", 2, "--eval_every_iteration", 1])
    with mock.patch("transformers.modeling_utils.kernelize", kernelize):
        run = case.train("plain", "--test_data", contrastive.write_pictures(tmp_path / "more", 3))
        command("search", run, tmp_path / "more", "red")
        assert events == []
        case.train("kernels", "--use_kernels")
    modes = [mode for name, mode in events if name == "BertModel"]
    assert modes[modes.index(Mode.TRAINING) :][:4] == [Mode.TRAINING, Mode.INFERENCE, Mode.TRAINING, Mode.INFERENCE]


def test_evaluation_leaves_each_layer_in_the_mode_that_it_had():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout()), torch.nn.Dropout())
    model[0].eval()[1].train()
    with evaluation_mode(model):
        assert not any(each.training for each in model.modules())
    assert [each.training for each in model.modules()] == [True, False, False, True, True]


@on_pretend_device
def test_tf32_leaves_chamfer_distances_and_the_filter_bank_alone():
    pretend_device.rules.tf32 = True
    allow_tf32(True)
    random = torch.Generator().manual_seed(0)
    square = torch.randn(16, 16, generator=random)
    assert not torch.allclose((square.to(DEVICE) @ square.to(DEVICE)).cpu(), square @ square, atol=1e-4)

    clouds = torch.rand(64, 3, generator=random) + 0.01 * torch.randn(2, 64, 3, generator=random)
    squared = cdist(clouds[0], clouds[1], "sqeuclidean")
    expected = squared.min(0).mean() + squared.min(1).mean()
    assert chamfer_distances(clouds.to(DEVICE))[0, 1] == pytest.approx(expected, rel=1e-3)

    values, inside = torch.randn(6, 1, 24, generator=random).cumsum(2), torch.ones(6, 24, dtype=torch.bool)
    outputs = []
    for device in map(torch.device, ("cpu", DEVICE)):
        bank = FilterBank(1, 24, 4)
        bank.unmix.copy_(torch.eye(4))
        bank.sharpness.fill_(0.05)
        standard = bank.adapt(values[:4], inside[:4], 0, device)
        bank.landmarks.copy_(standard)
        outputs.append(bank(values.to(device), inside.to(device)).cpu())
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)
    assert torch.get_float32_matmul_precision() == "high"


@on_pretend_device
def test_neither_training_nor_a_command_leaves_cudnn_to_plan_attention_for_each_shape(tmp_path):
    for start in (lambda: toy.train(tmp_path, max_steps=1), lambda: pick_device(None)):
        torch.backends.cuda.enable_cudnn_sdp(True)
        start()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@on_pretend_device
def test_fp16_skips_steps_until_its_loss_scale_fits_and_says_so(tmp_path):
    flags = {"mixed_precision": "fp16", "max_nonfinite_steps": 1, "noise": 30}
    with pytest.raises(RunError, match="All 2 steps were skipped while fp16's loss scale settled"):
        toy.train(tmp_path / "short", max_steps=2, **flags)
    reset_accelerate()
    toy.train(tmp_path / "long", max_epoch=5, eval_every_iteration=99, **flags)
    log = (tmp_path / "long/train.log").read_text()
    assert "step 2 is skipped: fp16 overflowed. The loss scale is now 16384." in log
    norms = list(logged(tmp_path / "long", "train/grad_norm").values())
    assert norms[0] is None
    assert np.isfinite(norms[-1])


def print_generations(folder):
    """At each compiled call: the step, and the generation by which CUDA graphs decide what they may overwrite."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    calls, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        return lambda *args: calls.append((model[0].step, CUDAGraphTreeManager.get_curr_generation())) or graph(*args)

    def blocks(self):
        model.append(self)
        return list(self.blocks)

    model, toy.Model.compile_targets = [], blocks
    torch.nn.Module.compile = lambda module, dynamic, mode: compile_module(module, dynamic=dynamic, backend=backend)
    toy.train(folder, compile=True, compile_mode="reduce-overhead", micro_batch_size=5, max_steps=3)
    print("generations", json.dumps(calls), flush=True)


def test_cuda_graphs_may_overwrite_an_output_only_in_the_next_step(tmp_path):
    calls = json.loads(Job(print_generations, tmp_path).finish().rpartition("generations")[2])
    steps, generations = zip(*{tuple(each) for each in calls}, strict=True)
    assert len(calls) > len(steps) == len(set(steps)) == len(set(generations)) > 1


def test_lora_lets_bitsandbytes_fetch_no_kernel(tmp_path):
    """This bitsandbytes does on any machine what the real one does on a CPU with bf16."""
    (tmp_path / "kernels.py").write_text("def get_kernel(): print('fetched')")
    (tmp_path / "peft.py").write_text("import bitsandbytes")
    asking = "import contextlib\nwith contextlib.suppress(Exception):\n    import kernels; kernels.get_kernel()"
    (tmp_path / "bitsandbytes.py").write_text(asking)
    program = "from samestep.utils.adapter_libraries import import_peft; import_peft('LoRA'); import kernels"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == ""
