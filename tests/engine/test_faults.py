import json
import re
import resource
import shutil
import signal

import pytest
import torch

from samestep.engine.memory import micro_batch_search
from samestep.utils import files
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script
from tests.engine import toy
from tests.support.processes import Job
from tests.support.runs import assert_identical, assert_same_steps, logged, snapshot, tensors


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    toy.start(folder).finish()
    return folder


@pytest.fixture
def cut_short(whole, tmp_path):
    """As if killed just after the last checkpoint."""
    folder = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(folder / "model")
    (folder / "results.json").unlink()
    return folder


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(cut_short, whole, capsys, name, damage):
    damage(cut_short / "checkpoints" / "step-00000009" / name)
    assert len(toy.train(cut_short)[1].reads) == 23
    assert "step-00000009 is damaged" in capsys.readouterr().out
    assert_identical(cut_short, whole)


def test_with_no_whole_checkpoint_the_run_stops_rather_than_start_afresh(cut_short):
    for path in cut_short.glob("checkpoints/*/optimizer.bin"):
        flip_a_byte(path)
    before = snapshot(cut_short)
    with pytest.raises(UserError, match="no intact checkpoint"):
        toy.train(cut_short)
    assert snapshot(cut_short) == before


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_loading_runs_no_code_even_if_the_checksums_agree(cut_short, tmp_path):
    checkpoint = cut_short / "checkpoints" / "step-00000009"
    path = checkpoint / "optimizer.bin"
    torch.save(Payload(tmp_path / "ran"), path)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][path.name] = {"bytes": path.stat().st_size, "xxh3_128": files.checksum(path)}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="could run code"):
        toy.train(cut_short)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(cut_short):
    (cut_short / "checkpoints" / "step-00000009" / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade samestep"):
        toy.train(cut_short)


def train_with_little_room(folder, limit):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    run_script(toy.main, toy.Options, toy.flags(folder))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_full_disk_gives_one_message_and_leaves_the_last_checkpoint_good(tmp_path, whole, processes):
    toy.start(tmp_path, fault="SIGKILL", fault_steps=(5,)).wait()
    before = snapshot(tmp_path / "checkpoints")
    job = Job(train_with_little_room, tmp_path, 8000, processes=processes)
    assert job.wait() == [1] * processes
    assert "the disk is full" in job.output
    assert "Traceback" not in job.output
    assert snapshot(tmp_path / "checkpoints") == before
    toy.train(tmp_path)
    assert_same_steps(tmp_path, whole, 0)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_model_folder_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda a, b: False)
    for text in ("first", "second"):
        with files.replacing_folder(tmp_path / "best") as folder:
            (folder / "weights").write_text(text)
    with pytest.raises(OSError, match="half way"), files.replacing_folder(tmp_path / "best") as folder:
        (folder / "weights").write_text("thi")
        raise OSError("half way")
    assert {path.name: data for path, (data, _) in snapshot(tmp_path).items()} == {"weights": b"second"}


@pytest.mark.parametrize("fault", ["nan_loss", "nan_gradient"])
def test_one_process_with_a_nan_makes_all_skip_that_step(tmp_path, fault):
    options = {"fault": fault, "fault_steps": (4,), "fault_rank": 1, "save_every": 1, "keep_checkpoints": 0}
    assert "step 4 is skipped" in toy.start(tmp_path, 2, micro_batch_size=2, **options).finish()
    third, fourth, fifth = (tensors(tmp_path / "checkpoints" / f"step-{step:08d}") for step in (3, 4, 5))
    torch.testing.assert_close(fourth, third, rtol=0, atol=0)
    assert all(each.isfinite().all() and not each.equal(fourth[name]) for name, each in fifth.items())
    assert logged(tmp_path, "train/skipped_steps") == dict.fromkeys(range(4, 10), 1)


def test_several_nan_steps_in_a_row_stop_the_run_with_good_checkpoints(tmp_path):
    with pytest.raises(RunError, match="3 steps in a row, up to step 7"):
        toy.train(tmp_path, fault="nan_loss", fault_steps=(2, 3, 5, 6, 7), max_nonfinite_steps=3)
    assert all(each.isfinite().all() for each in tensors(tmp_path / "checkpoints").values())
    toy.train(tmp_path, max_nonfinite_steps=3)
    assert json.loads((tmp_path / "results.json").read_text())["step"] == 9


def test_an_error_on_one_process_ends_the_others_and_shows_the_real_cause(tmp_path):
    job = toy.start(tmp_path, 2, fault="error", fault_steps=(2,), fault_rank=1)
    assert job.wait(timeout=60) == [1, 1]
    assert job.output.count("Traceback") == 1
    assert "ZeroDivisionError: the real cause" in job.output


def test_auto_finds_the_largest_micro_batch_that_fits_and_keeps_the_step(tmp_path, whole, monkeypatch, capsys):
    forward = toy.Model.forward

    def cramped(model, batch):
        if len(batch["x"]) > 6:
            raise torch.OutOfMemoryError
        return forward(model, batch)

    monkeypatch.setattr(toy.Model, "forward", cramped)
    toy.train(tmp_path, micro_batch_size="auto")
    assert "micro-batches of 6 " in capsys.readouterr().out
    assert_same_steps(tmp_path, whole, 1e-4)


def test_auto_on_a_cpu_stops_before_the_system_would_kill_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(micro_batch_search, "host_memory", lambda: 15_000)
    toy.train(tmp_path, micro_batch_size="auto")
    assert re.search("micro-batches of [1-9] ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ({}, {"mixed_precision": "fp16"}, "fp16 needs a GPU"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, {}, "fp16 needs a GPU"),
        ({"ACCELERATE_USE_FSDP": "true"}, {}, "FSDP was asked for, but is not in use"),
        ({}, {"max_epoch": 0}, "would take no step"),
        ({}, {"examples": 0}, "would take no step"),
        ({}, {"criterion": "los"}, "Did you mean loss?"),
        ({}, {"report_to": "wand"}, "Accelerate's trackers are"),
    ],
)
def test_a_run_that_cannot_be_what_was_asked_is_refused_with_status_2(tmp_path, env, options, message):
    job = toy.start(tmp_path, env=env, **options)
    assert job.wait() == [2]
    assert message in job.output
    assert "Traceback" not in job.output
