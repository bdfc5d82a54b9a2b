import json
import shutil
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.utils.errors import UserError
from tests.engine import toy
from tests.support.runs import assert_identical, assert_same_steps, lines, logged, snapshot

RANDOM = {"dropout": 0.3, "noise": 0.5, "micro_batch_size": 3, "save_every": 2}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    toy.start(folder, keep_checkpoints=0, **RANDOM).finish()
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def steps_saved(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").iterdir())


def test_a_killed_run_ends_with_the_same_bits_and_logs_each_step_once(tmp_path, whole):
    for step in (2, 6, 8):
        killed = toy.start(tmp_path, fault="SIGKILL", fault_steps=(step,), num_workers=1, **RANDOM)
        assert killed.wait() == [-signal.SIGKILL]
        time.sleep(1)  # TensorBoard orders its files by the second that they began in, and these runs start faster
    toy.train(tmp_path, **RANDOM)
    assert_identical(tmp_path, whole)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in board] == [
        (step, pytest.approx(loss)) for step, loss in logged(whole, "train/loss").items()
    ]


def test_resuming_mid_epoch_reads_no_example_again(tmp_path):
    toy.start(tmp_path, fault="SIGKILL", fault_steps=(9,), **RANDOM).wait()
    assert len(toy.train(tmp_path, **RANDOM)[1].reads) == 3


@pytest.mark.parametrize(("name", "processes"), [("SIGTERM", 1), ("SIGINT", 1), ("SIGTERM", 2)])
def test_a_signal_to_any_one_process_saves_and_says_how_to_continue(tmp_path, name, processes):
    options = RANDOM | {"save_every": 100, "fault": name, "fault_steps": (4,), "fault_rank": processes - 1}
    job = toy.start(tmp_path / "stopped", processes, **options)
    assert job.wait() == [128 + getattr(signal, name)] * processes
    assert job.output.count("To continue, run:") == 1
    assert "Traceback" not in job.output
    assert steps_saved(tmp_path / "stopped")[-1] in (4, 5)
    for folder in ("stopped", "whole"):
        toy.start(tmp_path / folder, processes, **RANDOM).finish()
    assert_identical(tmp_path / "stopped", tmp_path / "whole")


def test_a_signal_to_the_whole_group_does_not_kill_the_loader_workers(tmp_path):
    job = toy.start(tmp_path, 2, num_workers=1, max_epoch=10_000)
    while job.running and not (tmp_path / "best").exists():
        time.sleep(0.02)
    job.send(signal.SIGTERM)
    assert job.wait() == [143, 143]
    assert steps_saved(tmp_path)[-1] == lines(tmp_path)[-1]["step"]


def test_a_run_resumes_on_other_processes_and_micro_batches(tmp_path):
    toy.train(tmp_path / "whole", double=True, noise=1)
    for processes, micro, step in ((2, 2, 2), (3, 4, 7)):
        stop = {"fault": "SIGTERM", "fault_steps": (step,)}
        toy.start(tmp_path / "moved", processes, double=True, noise=1, micro_batch_size=micro, **stop).wait()
    toy.train(tmp_path / "moved", double=True, noise=1, micro_batch_size=7)
    assert_same_steps(tmp_path / "moved", tmp_path / "whole", 1e-10)


def test_a_finished_run_says_so_and_changes_nothing(copy, capsys):
    before = snapshot(copy)
    best, data = toy.train(copy, **RANDOM)
    assert "already finished" in capsys.readouterr().out
    assert (snapshot(copy), data.reads) == (before, [])
    assert best["loss"] == min(logged(copy, "val/loss").values())


def test_raising_max_epoch_extends_a_run(copy, whole):
    toy.train(copy, max_epoch=4, **RANDOM)
    assert lines(copy)[: len(lines(whole))] == lines(whole)
    assert list(logged(copy, "train/loss")) == list(range(1, 13))


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_start_epoch_sets_later_checkpoints_aside_and_takes_the_same_steps_again(copy, whole, epoch):
    assert len(toy.train(copy, start_epoch=epoch, **RANDOM)[1].reads) == 23 * (3 - epoch)
    assert_identical(copy, whole)
    aside = sorted(int(path.name[5:]) for path in copy.glob("set_aside/1/step-*"))
    assert aside == [step for step in (2, 3, 4, 6, 8, 9) if step > 3 * epoch]


def test_an_unknown_start_epoch_lists_those_that_exist(copy):
    with pytest.raises(UserError, match=r"no checkpoint made after 7 epochs.* 1 \(.*\), 2 \(.*\), 3 \("):
        toy.train(copy, start_epoch=7, **RANDOM)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"batch_size": 12}, "--batch_size was 10 and is now 12"),
        ({"data_seed": 1}, "the training data was 23 examples"),
        ({"dropout": 0.1}, "--dropout was 0.3 and is now 0.1"),
        ({"blocks": 3}, r"4 missing from the checkpoint \(blocks.2"),
        ({"blocks": 1}, r"4 unexpected in the checkpoint \(blocks.1"),
    ],
)
def test_a_different_run_is_refused_with_the_difference_named(copy, change, message):
    before = snapshot(copy)
    with pytest.raises(UserError, match=message):
        toy.train(copy, max_epoch=4, **RANDOM | change)
    assert snapshot(copy) == before


def test_a_folder_in_use_is_refused(tmp_path):
    first = toy.start(tmp_path, max_epoch=10_000)
    while first.running and not (tmp_path / "metrics.jsonl").exists():
        time.sleep(0.02)
    second = toy.start(tmp_path, max_epoch=10_000)
    try:
        assert second.wait() == [2]
        assert "in use by another run" in second.output
        assert first.running
    finally:
        first.send(signal.SIGKILL)


def test_early_stopping_and_the_best_score_carry_over(tmp_path):
    options = {"max_epoch": 60, "base_lr": 0.05, "early_stopping_patience": 3, "eval_every_iteration": 2}
    toy.train(tmp_path / "whole", **options)
    scores = logged(tmp_path / "whole", "val/loss")
    results = json.loads((tmp_path / "whole" / "results.json").read_text())
    assert results["best_step"] == min(scores, key=scores.get)
    assert results["step"] == results["best_step"] + 3 * 2 < 180
    toy.start(tmp_path / "stopped", fault="SIGTERM", fault_steps=(results["step"] - 3,), **options).wait()
    toy.train(tmp_path / "stopped", **options)
    assert_identical(tmp_path / "stopped", tmp_path / "whole")


def test_checkpoints_come_by_step_by_epoch_and_by_time_and_the_newest_stay(tmp_path, whole):
    assert steps_saved(whole) == [2, 3, 4, 6, 8, 9]
    toy.train(tmp_path, save_every_minutes=1e-9, keep_checkpoints=4)
    assert steps_saved(tmp_path) == [6, 7, 8, 9]


def test_frozen_weights_are_not_in_a_checkpoint(whole):
    from safetensors.torch import load_file

    saved = load_file(whole / "checkpoints" / "step-00000009" / "model.safetensors")
    assert {name.split(".")[0] for name in saved} == {"blocks", "head"}
    assert torch.equal(saved["head.weight"], load_file(whole / "model" / "model.safetensors")["head.weight"])
