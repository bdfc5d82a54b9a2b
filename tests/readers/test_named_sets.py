"""Named sets are scored apart: each gets the scores that it gets alone."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from samestep.cli import TASKS, main
from samestep.engine import build_optimizer, do_train, make_loader, start_run
from samestep.utils import UserError
from samestep.utils.named_sets import by_name
from tests.engine import toy
from tests.support.commands import enter_copy
from tests.support.runs import logged

OPTIONS = ["--config", "run/config.yaml", "--max_steps", "1"]


def test_an_existing_path_with_an_equals_sign_stays_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("year=2024").mkdir()
    Path("year=2024/a.csv").touch()
    paths = ("year=2024", "year=2024/*.csv", "http://127.0.0.1/a?b=c")
    assert by_name(["shop=a", *paths, "shop=year=2024"]) == {"shop": ("a", "year=2024"), "": paths}
    with pytest.raises(UserError, match="names a set but no data"):
        by_name(["shop="])


def train(folder, held_out, **options):
    args = toy.Options(checkpoint_dir=str(folder), **options)
    accelerator, logger = start_run(args)
    model, loaders = toy.Model(args), {"train": make_loader(toy.Data(23, 0)), "test": held_out}
    return do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)


def test_do_train_scores_named_loaders_and_the_criterion_may_name_one(tmp_path, capsys):
    sets = {"shop": make_loader(toy.Data(7, 100)), "general": make_loader(toy.Data(5, 101))}
    train(tmp_path / "both", sets)
    assert "val/shop/loss picks best/" in capsys.readouterr().out
    for name, loader in sets.items():
        alone = train(tmp_path / name, [loader])
        assert logged(tmp_path / "both", f"val/{name}/loss") == logged(tmp_path / name, "val/loss")
    assert train(tmp_path / "second", sets, criterion="general/loss")["general/loss"] == alone["loss"]
    with pytest.raises(UserError, match="the validation sets are shop, general, not shp"):
        train(tmp_path / "typo", sets, criterion="shp/loss")
    with pytest.raises(UserError, match="a different run"):
        train(tmp_path / "both", dict(zip("ab", sets.values(), strict=True)))
    with pytest.raises(UserError, match="--val_data names the set 'shop'"):
        train(tmp_path / "merged", [sets["shop"]], train_data=("a",), val_data=("shop=b",))


def copied_data(task, tmp_path, monkeypatch):
    """The training data, and a copy that lacks one file."""
    enter_copy(task, tmp_path, monkeypatch)
    (source,) = yaml.safe_load(Path("run/config.yaml").read_text())["train_data"]
    shutil.copytree("data", "less")
    less = Path(source.replace("data", "less", 1))
    if less.is_dir():
        max(each for each in less.rglob("*.*") if each.stem != "metadata").unlink()
    return source, str(less)


@pytest.mark.parametrize(
    "task", [task if task == "finetune" else pytest.param(task, marks=pytest.mark.slow) for task in TASKS]
)
def test_every_task_scores_named_sets_apart_and_warns_of_their_leaks(task, tmp_path, monkeypatch, capsys):
    full, less = copied_data(task, tmp_path, monkeypatch)
    named = ["--val_data", f"a={full}", f"b={less}", "--test_data", f"c={less}", f"d={full}"]
    main(["train", task, *OPTIONS, "--checkpoint_dir", "named", *named])
    output = capsys.readouterr().out
    assert all(f"{word} " in output for word in ("validation (a)", "validation (b)", "test (c)", "test (d)"))
    assert output.count("also occur in the training data") >= 4
    main(["train", task, *OPTIONS, "--checkpoint_dir", "alone", "--val_data", less, "--test_data", full])
    results, alone = (json.loads(Path(each, "results.json").read_text()) for each in ("named", "alone"))
    assert (results["val/b/loss"], results["test/d/loss"]) == (alone["val/loss"], alone["test/loss"])
    assert "val/loss" not in results


def test_inspect_shows_named_sets(tmp_path, monkeypatch, capsys):
    full, less = copied_data("mesh", tmp_path, monkeypatch)
    main(["inspect", "mesh", full, "--val_data", f"shop={less}"])
    assert capsys.readouterr().out.count("validation (shop) meshes") == 2  # their count, and their leak


def test_a_script_that_does_not_score_named_sets_apart_refuses_them_before_training(tmp_path, monkeypatch, capsys):
    full, _ = copied_data("mesh", tmp_path, monkeypatch)
    monkeypatch.setattr("samestep.train.mesh.by_split", lambda sets: (None, sets["val/shop"], None))
    with pytest.raises(SystemExit, match="2"):
        main(["train", "mesh", *OPTIONS, "--checkpoint_dir", "new", "--val_data", f"shop={full}"])
    assert "--val_data" in capsys.readouterr().err
    assert not Path("new/checkpoints").exists()
