"""Input past a limit is refused quickly, and a full disk gives one message. Each runs under caps on time and memory."""

import json
import os
import resource
import signal
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import torch
from PIL import Image

from samestep.cli import main
from samestep.engine.weights.foreign import reading_foreign_weights
from samestep.tasks.vlm import adapters
from samestep.utils import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.saved import reading_model
from samestep.utils.script import explaining_errors
from tests.support.commands import enter_copy, mostly_slow, refusal
from tests.support.processes import Job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the caps")


def _capped(folder, commands, file_bytes):
    os.chdir(folder)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    pa.allocate_buffer(1)  # Arrow reserves 1 GB of addresses at its first use, which would take up the allowance
    memory = psutil.Process().memory_info().data + (1 << 30)
    for kind, most in {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_CPU: 20,
        resource.RLIMIT_FSIZE: file_bytes,
    }.items():
        resource.setrlimit(kind, (most, most))
    for command in commands:
        try:
            main(command.split())
            print("status 0", flush=True)
        except SystemExit as stopped:
            print(f"status {stopped.code}", flush=True)


def capped(folder, *commands, file_bytes=1 << 30):
    """What each command prints. They share a process, which has 20 seconds of CPU time and 1 GB for them."""
    output = Job(_capped, Path(folder).absolute(), commands, file_bytes).finish()
    assert "Traceback" not in output
    return output


@pytest.mark.parametrize("level", mostly_slow(["[{}]", "{{<<: [{}]}}"], "[{}]"), ids=["lists", "merges"])
def test_nested_anchors_are_refused(level, tmp_path, monkeypatch):
    enter_copy("contrastive", tmp_path, monkeypatch)
    anchors = "".join(f"a{n + 1}: &a{n + 1} {level.format(','.join([f'*a{n}'] * 9))}\n" for n in range(12))
    for name in ("data.yaml", "run/config.yaml"):
        Path(name).write_text(f"a0: &a0 {{x: y}}\n{anchors}names: [*a12]\ntrain: images\ntrain_data: *a12\n")
    Path("long.yaml").write_text(f"train_data: [&a {'x' * 10_000}{', *a' * 1000}]")
    commands = ["inspect vlm data.yaml", "compare run", "train contrastive --checkpoint_dir run"]
    commands += ["export run --interpolate 0.5 --out blend", "train contrastive --config long.yaml"]
    output = capped(".", *commands, "train contrastive --config run/config.yaml")
    assert output.count("which is the limit") == 5
    assert output.count("status 2") == 6


def test_wide_tables_take_linear_time_up_to_the_limit(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    names = [f"c{number}" for number in range(12_000)]
    tables = {
        "wide.csv": f"file_name,text,{','.join(names)}\na.png,red{',1' * len(names)}\n",
        "alike.csv": f"file_name,text{',c' * len(names)}\na.png,red{',1' * len(names)}\n",
        "wide.jsonl": json.dumps({"file_name": "a.png", "text": "red"} | dict.fromkeys(names, 1)),
        "wider.csv": f"file_name,text{',c' * 250_000}\n",
        "sparse.jsonl": "".join(json.dumps({"file_name": "a.png", "text": "red", name: 1}) + "\n" for name in names),
    }
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    output = capped(tmp_path, *(f"inspect contrastive {name} --jsonl" for name in tables))
    assert output.count('"text": "red"') == output.count("status 0") == 3
    assert "the limit is 250,000" in output
    assert "fewer than one in 200" in output


WRITERS = {
    "contrastive": ["export run --out exported", "search run data/pictures red --sheet s.png", "compare run"],
    "mesh": ["sample run --count 2 --max_faces 4"],
    "vlm": ["caption run data/examples --out a.csv"],
    "exif": ["splice run data/photos/simulated_alder_000.jpg --out maps"],
    "finetune": ["predict run data/recordings --plot p.png", "embed run data/recordings --out e.parquet"],
}


@pytest.mark.parametrize("task", mostly_slow(WRITERS, "contrastive"))
def test_a_full_disk_gives_one_message(task, tmp_path, monkeypatch):
    enter_copy(task, tmp_path, monkeypatch)
    output = capped(".", *WRITERS[task], file_bytes=3000)
    assert output.count("error: ") == output.count("status 1") == len(WRITERS[task])
    assert not list(Path().glob(".*.tmp*"))


def _log_until_the_disk_is_full(folder):
    from accelerate import Accelerator

    from samestep.utils import Logger
    from samestep.utils.options import TextOptions
    from samestep.utils.script import run_script

    def log(args):
        logger = Logger(folder, Accelerator())
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        for step in range(1000):
            logger.track({"speed": 1.0}, step)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    run_script(log, TextOptions, [])


def test_a_full_disk_under_tensorboard_gives_one_message(tmp_path):
    job = Job(_log_until_the_disk_is_full, tmp_path)
    assert job.wait() == [1]
    assert "the disk is full" in job.output
    assert "Traceback" not in job.output


@pytest.mark.parametrize("content", [{}, {"a": 1}, {"layernorm.bias": 1}, {1: 2}, [1, 2], None, b"text", b""], ids=repr)
def test_weights_without_tensors_get_one_message(content, tmp_path, monkeypatch, capsys):
    enter_copy("contrastive", tmp_path, monkeypatch)
    Path("data/vit/model.safetensors").unlink()
    file = Path("data/vit/pytorch_model.bin")
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    flags = "--train_data data/pictures --image_model data/vit --text_model data/bert --checkpoint_dir new"
    assert "data/vit" in refusal(capsys, f"train contrastive {flags}")


@pytest.mark.parametrize("reading", [reading_model, reading_foreign_weights, adapters._loading])
def test_a_model_that_does_not_fit_in_memory_is_not_called_damaged(reading, tmp_path):
    with pytest.raises(UserError, match=r"^Out of memory"), explaining_errors(TrainOptions), reading(tmp_path):
        torch.empty(1 << 60, dtype=torch.uint8)
