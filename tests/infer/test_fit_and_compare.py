import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from PIL import Image

import samestep
from samestep.cli import main
from samestep.utils import UserError
from tests.engine import toy
from tests.support.commands import enter_copy, refusal
from tests.support.runs import assert_identical, logged


def test_fit_runs_as_the_command_does_however_often_and_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    enter_copy("finetune", tmp_path, monkeypatch)
    options = {"config": Path("run/config.yaml"), "max_steps": 2, "betas": (0.8, 0.9), "tf32": False, "seed": None}
    own, generator = Accelerator(cpu=True), torch.get_rng_state()
    samestep.fit("finetune", checkpoint_dir="half", mixed_precision="bf16", refit_heads=False, **options)
    with pytest.raises(UserError, match="missing"):
        samestep.fit("finetune", checkpoint_dir="called", train_data=["missing"], **options)
    results = samestep.fit("finetune", checkpoint_dir="called", **options)
    tested = samestep.fit("finetune", checkpoint_dir="called", test_only=True, test_ckpt="half", **options)
    assert torch.equal(torch.get_rng_state(), generator)
    assert own.mixed_precision == "no"

    words = "--config run/config.yaml --max_steps 2 --betas 0.8 0.9 --checkpoint_dir typed"
    main(["train", "finetune", *words.split()])
    assert_identical(Path("called"), Path("typed"))
    assert results == json.loads(Path("typed/results.json").read_text())
    assert tested["model"] == str(Path("half/best"))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [("mseh", {}, "Did you mean mesh"), ("mesh", {"lrr": 1}, "no option --lrr"), ("mesh", {"lr": -1}, "at least 0")],
)
def test_fit_raises_where_the_command_would_exit(task, options, message):
    with pytest.raises(UserError, match=message):
        samestep.fit(task, **options)


def test_compare_shows_what_differs_and_replaces_only_its_own_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    toy.train("a")
    toy.train("b", base_lr=0.02)
    unfinished = shutil.copytree(Path("b"), Path("c"))
    (unfinished / "results.json").unlink()
    with (unfinished / "metrics.jsonl").open("a") as log:
        log.write('{"step": 10, "tra')
    capsys.readouterr()
    for _ in range(2):
        main(["compare", "a", "b", "c"])
        output = capsys.readouterr().out
    assert re.findall(r"^--.*", output, re.M)[0].split() == ["--base_lr", "0.01", "0.02", "0.02"]
    assert output.count("--") == 1
    assert "9 (unfinished)" in output
    assert f"{min(logged(Path('a'), 'val/loss').values()):.4g}" in re.search("^val/loss.*", output, re.M)[0]
    colours = {colour[:3] for _, colour in Image.open("compare.png").getcolors(1 << 20)}
    assert {(31, 119, 180), (44, 160, 44)} <= colours  # matplotlib's first and third

    Path("mine.png").write_text("mine")
    assert "did not write" in refusal(capsys, "compare a b --out mine.png")
    assert Path("mine.png").read_text() == "mine"
    assert "val/loss" in refusal(capsys, "compare a --metrics val/los")
    assert "config.yaml" in refusal(capsys, "compare a a/best")
