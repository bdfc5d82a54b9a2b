"""A run owns only what it wrote, reports only its own results, and never loses its last good state."""

import io
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.cli import main
from samestep.utils import Logger
from samestep.utils.errors import RunError, UserError
from tests.cases import finetune, pretrain
from tests.engine import toy
from tests.engine.habits import Regression, assert_same_weights, fit, loader, plain_loop, sgd
from tests.engine.test_users_options import Scored
from tests.support.processes import Job
from tests.support.runs import logged, snapshot, tensors


def read(path):
    return json.loads(path.read_text())


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


FOREIGN = ["best/photo.jpg", "model/net.py", "results.json", "config.yaml", "metrics.jsonl", "checkpoints/step-5/a.pt"]


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("train", [toy.train, lambda folder: fit(folder, Regression(), val=loader(4))], ids="ab")
def test_a_foreign_file_that_a_run_would_replace_is_named_and_kept(tmp_path, name, train):
    write(tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"holds {Path(name).parts[0]}.*did not write"):
        train(tmp_path)
    assert snapshot(tmp_path) == before


def test_other_files_may_share_the_folder(tmp_path):
    names = ["notes.txt", "checkpoints/epoch_1.pt", "pictures/cat.png", "tensorboard/old", "train.log", ".draft.old"]
    for name in names:
        write(tmp_path / name)
    toy.train(tmp_path, keep_checkpoints=1)
    toy.train(tmp_path, keep_checkpoints=1, start_epoch=0)
    assert [(tmp_path / name).read_text()[:4] for name in names] == ["mine"] * len(names)


def test_a_name_that_a_failed_run_never_wrote_is_not_its_own(tmp_path):
    with pytest.raises(UserError, match="would take no step"):
        toy.train(tmp_path, max_epoch=0)
    write(tmp_path / "best" / "photo.jpg")
    with pytest.raises(UserError, match="holds best"):
        toy.train(tmp_path)


@pytest.fixture
def series(tmp_path, monkeypatch):
    """Runs a script in tmp_path, on the recordings there."""
    monkeypatch.chdir(tmp_path)
    flags = {"finetune": finetune.flags(Path()), "pretrain": pretrain.flags(Path())}
    for name, count in (("first", 4), ("second", 8)):
        folder = finetune.write_recordings(Path("made"), 32 + count)
        for path in folder.rglob("*.csv"):
            if int(path.stem[3:]) >= 28 + count:
                write(name / path.relative_to(folder), path.read_text())
        shutil.rmtree(folder)

    def run(*words, task="finetune"):
        main(["train", task, *flags[task], "--max_steps", "2", "--checkpoint_dir", "run", *words])

    return run


def test_training_data_in_a_folder_called_best_is_not_deleted(series, tmp_path, capsys):
    Path("recordings").rename("best")
    before = snapshot(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        series("--train_data", "best", "--checkpoint_dir", ".")
    assert "would replace best" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_finished_run_scores_new_test_data_and_keeps_the_earlier_scores(series):
    series("--test_data", "first")
    first, before = read(Path("run/results.json")), snapshot(Path("run"))
    series("--test_data", "first")
    assert snapshot(Path("run")) == before
    series("--test_data", "second")
    series("--test_data", "second", "--checkpoint_dir", "fresh")
    assert read(Path("run/results.json")) == read(Path("fresh/results.json")) != first
    history = [json.loads(line) for line in Path("run/tests.jsonl").read_text().splitlines()]
    assert [each["data"] for each in history] == [["first"], ["second"]]
    assert history[0]["test/loss"] == first["test/loss"]


def test_test_only_replaces_no_score_of_a_run_and_names_its_data(series):
    series("--test_data", "first")
    shutil.rmtree("run/checkpoints")
    results = Path("run/results.json").read_text()
    for name in ("second", "first"):
        series("--test_only", "--test_data", name)
        assert read(Path("run/test_only.json"))["data"] == [name]
    assert Path("run/results.json").read_text() == results
    assert [json.loads(line)["data"] for line in Path("run/tests.jsonl").read_text().splitlines()[1:]] == [
        ["second"],
        ["first"],
    ]
    write(Path("elsewhere/results.json"))
    with pytest.raises(SystemExit, match="2"):
        series("--test_only", "--test_ckpt", "run", "--test_data", "first", "--checkpoint_dir", "elsewhere")
    assert Path("elsewhere/results.json").read_text() == "mine"


def test_a_run_does_not_resume_after_its_pretrained_weights_changed(series, capsys):
    series("--checkpoint_dir", "encoder", "--val_fraction", "0", task="pretrain")
    series("--pretrained_weights", "encoder")
    series("--checkpoint_dir", "encoder", "--val_fraction", "0", "--max_steps", "4", task="pretrain")
    with pytest.raises(SystemExit, match="2"):
        series("--pretrained_weights", "encoder", "--max_steps", "4")
    assert "--pretrained_weights encoder has changed" in capsys.readouterr().err


def test_a_best_model_without_a_checkpoint_is_not_the_next_runs(tmp_path):
    fit(tmp_path, Scored("accuracy"), val=loader(4), max_epoch=3, criterion="accuracy")
    for name in ("checkpoints", "model"):
        shutil.rmtree(tmp_path / name)
    assert fit(tmp_path, Scored("accuracy"), val=loader(4), max_epoch=1, criterion="accuracy") == {"accuracy": 5}
    assert read(tmp_path / "set_aside/1/best/scores.json")["metrics"] == {"accuracy": 9}


def test_a_rewind_brings_back_the_best_model_of_that_time(tmp_path):
    def train(**options):
        model = Scored("accuracy")
        model.step = 12
        return fit(tmp_path, model, val=loader(4), criterion="accuracy", save_every=0, keep_checkpoints=3, **options)

    assert train(max_epoch=4) == {"accuracy": 9}
    assert not (tmp_path / "checkpoints" / "step-00000006").exists()
    assert train(max_epoch=2, start_epoch=2) == {"accuracy": 5}
    assert read(tmp_path / "results.json")["best_step"] == 6
    expected, best = Regression(), Regression()
    plain_loop(expected, [sgd(expected)], list(loader()))
    best.load_state_dict({name.split()[1]: each for name, each in tensors(tmp_path / "best").items()})
    assert_same_weights(best, expected)


@pytest.mark.parametrize("name", ["model", "best"])
def test_a_deleted_model_is_exported_again(tmp_path, name):
    options = {"val": loader(4), "max_epoch": 4, "criterion": "accuracy"}
    fit(tmp_path, Scored("accuracy"), **options)
    before = {path: data for path, (data, _) in snapshot(tmp_path / name).items()}
    shutil.rmtree(tmp_path / name)
    fit(tmp_path, Scored("accuracy"), **options)
    assert {path: data for path, (data, _) in snapshot(tmp_path / name).items()} == before


class Unstable(Regression):
    """From step 4 on, the loss is so steep that each step overshoots further, until it overflows."""

    def __init__(self, steepness):
        super().__init__()
        self.steepness, self.step = steepness, 0

    def begin_step(self, step, total):
        self.step = step

    def forward(self, batch):
        return {"loss": super().forward(batch)["loss"] * (self.steepness if self.step > 3 else 1)}


def test_a_diverging_run_keeps_a_checkpoint_from_before_and_goes_on_from_there(tmp_path):
    with pytest.raises(RunError, match=r"5 steps in a row.*goes on from .*step-00000002"):
        fit(tmp_path, Unstable(1e40), max_epoch=5, keep_checkpoints=2)
    model, expected = Unstable(1), Unstable(1)
    fit(tmp_path, model, max_epoch=5, keep_checkpoints=2)
    plain_loop(expected, [sgd(expected)], 5 * list(loader()))
    assert_same_weights(model, expected)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize(("steps", "val"), [(1, loader(4)), (3, None)])
def test_a_short_run_that_diverges_exports_nothing(tmp_path, steps, val):
    model = Unstable(1e130)
    model.begin_step, model.step = lambda step, total: None, 4
    with pytest.raises(RunError, match="not finite after step"):
        fit(tmp_path, model, sgd(model, lr=1e30), val=val, max_steps=steps, final_lr=1e30)
    assert not (tmp_path / "model").exists()
    assert not (tmp_path / "best").exists()


def test_a_bad_last_batch_is_no_divergence(tmp_path):
    toy.train(tmp_path, fault="nan_loss", fault_steps=(8, 9))
    assert all(each.isfinite().all() for each in tensors(tmp_path / "model").values())


class Fragile(Regression):
    def evaluate(self, evaluation):
        signal.raise_signal(signal.SIGKILL)


def crash_in_validation(folder):
    fit(folder, Fragile(), val=loader(4), save_every=0, eval_every_iteration=4)


def test_a_crash_in_validation_costs_no_step(tmp_path):
    assert Job(crash_in_validation, tmp_path).wait() == [-signal.SIGKILL]
    steps = []
    model = Regression()
    model.begin_step = lambda step, total: steps.append(step)
    fit(tmp_path, model, val=loader(4), save_every=0, eval_every_iteration=4)
    assert steps == list(range(5, 13))
    assert list(logged(tmp_path, "val/loss")) == [4, 8, 12]
    # The checkpoints that were made for validation alone are gone.
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000006", "step-00000012"]
    assert torch.equal(tensors(tmp_path / "model")["model.safetensors head.bias"], model.head.bias)


def test_tensorboard_keeps_every_picture_and_the_folder_the_last(tmp_path):
    logger, colours = Logger(tmp_path, Accelerator()), {3: (255, 0, 0), 7: (0, 0, 255)}
    logger.open()
    for logger.step, colour in colours.items():
        logger.log_image("queries", Image.new("RGB", (5, 4), colour))
    logger.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("queries")
    assert {each.step: Image.open(io.BytesIO(each.encoded_image_string)).getpixel((4, 3)) for each in events} == colours
    assert Image.open(tmp_path / "pictures/queries.png").getpixel((4, 3)) == colours[7]
