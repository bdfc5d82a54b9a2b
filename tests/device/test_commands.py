"""The precision of the commands that run a trained model."""

import shutil
from contextlib import chdir, closing

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import samestep
from samestep.tasks.contrastive.index import Index
from samestep.tasks.contrastive.serving.batching import Batcher
from tests.device.checks import COMMANDS, command
from tests.device.child import on_pretend_device
from tests.support.commands import RELEASED

LINES = COMMANDS | {
    "contrastive": [
        *COMMANDS["contrastive"],
        "embed run data/pictures --out images.parquet",
        "embed run data/pictures --of texts --out texts.parquet",
        "mine run data/pictures --out mined.csv",
        "eval run --data data/pictures",
        "clean run data/pictures --out kept.csv",
    ],
    "pretrain": ["embed run data/recordings/slow --out windows.parquet"],
}


def product_types(line):
    """What the model's layers give while the command runs. Models are loaded, and may be probed, on the CPU."""
    found = []

    def note(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            found.append(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        command(*line.split())
    return found


@on_pretend_device
def test_every_command_uses_bf16_on_an_accelerator(tmp_path):
    for task, lines in LINES.items():
        with chdir(shutil.copytree(RELEASED / task, tmp_path / task)):
            for line in lines:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setenv("SAMESTEP_CACHE", str(tmp_path / line.replace("/", " ")))
                    assert product_types(line)[-1] == torch.bfloat16, line


@pytest.mark.parametrize("task", LINES)
def test_a_cpu_uses_bf16_when_asked_and_refuses_fp16(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / task, tmp_path / task))
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    line = LINES[task][0]
    assert set(product_types(line)) == {torch.float32}
    assert product_types(f"{line} --mixed_precision bf16")[-1] == torch.bfloat16
    assert "needs a GPU" in command(*line.split(), "--mixed_precision", "fp16", status=2)


@on_pretend_device
def test_load_puts_a_model_on_a_device_and_the_server_answers_from_there():
    run, pixels = RELEASED / "contrastive/run", np.zeros((8, 8, 3), np.uint8)
    model, on_cpu = samestep.load(run, device="pretend"), samestep.load(run)
    vectors = torch.cat([model.encode_texts("red"), model.encode_images(pixels)])
    assert vectors.device.type == "pretend" and on_cpu.device.type == "cpu"
    torch.testing.assert_close(vectors.cpu(), torch.cat([on_cpu.encode_texts("red"), on_cpu.encode_images(pixels)]))
    with closing(Batcher(model, Index.of(vectors, pa.table({})), 4)) as batcher:
        queries = ("red", model.preprocessing(Image.fromarray(pixels)), 1)
        assert [batcher.submit(each, top=1).result().nearest[0][1] for each in queries] == [0, 1, 1]
