import re
from dataclasses import asdict, dataclass, field, fields
from importlib import import_module
from typing import Any, ClassVar, Literal

import pytest
import yaml
from tyro.conf import Positional

from samestep.cli import TASKS, main
from samestep.engine.checkpoints.kept_options import plain_options
from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script
from tests.support.paths import ROOT


@dataclass
class Options(TrainOptions):
    demo: ClassVar[dict[str, Any]] = {"batch_size": 7, "seed": 3}

    base_lr: float | None = None
    max_epoch: int | None = 4
    micro_batch_size: int | Literal["auto"] | None = 8
    prompt: str = ""
    augment: tuple[Literal["crop", "flip"], ...] = ("crop",)


@dataclass
class Command:
    model: Positional[str]
    text: Positional[str]
    labels: tuple[str, ...] = ()
    quiet: bool = False


def parse(*flags):
    return parse_options(Options, flags)


def from_file(folder, text, *flags):
    path = folder / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse("--config", str(path), *flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 0.5 --num_epochs 2 --batchsize_per_gpu 3",
        "--lr=0.5 --num-epochs=2 --batchsize_per_gpu=3",
        "--base_lr 9 --lr 0.5 --num_epochs 9 --max-epoch 2 --micro_batch_size 3",
    ],
)
def test_aliases_survive_a_subclass_that_changes_the_default(flags):
    args = parse(*flags.split())
    assert (args.base_lr, args.max_epoch, args.micro_batch_size) == (0.5, 2, 3)


def test_the_command_line_beats_the_file_which_beats_the_demo(tmp_path):
    assert (parse().batch_size, parse("--train_data", "x").batch_size) == (7, 64)
    text = "batch_size: 9\nlr: 0.1\ncompile: yes\naugment: [crop, flip]\n"
    args = from_file(tmp_path, text, "--lr", "0.2", "--no_compile", "--augment")
    assert (args.seed, args.batch_size, args.base_lr, args.compile, args.augment) == (3, 9, 0.2, False, ())


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--compile", "compile", True),
        ("--compile False", "compile", False),
        ("--tf32=no", "tf32", False),
        ("--no-tf32", "tf32", False),
        ("--max_steps 1e4", "max_steps", 10_000),
        ("--max_epoch none", "max_epoch", None),
        ("--mixed_precision BF16", "mixed_precision", "bf16"),
        ("--prompt=--lr", "prompt", "--lr"),
        ("--train_data=a b --seed 1", "train_data", ("a", "b")),
    ],
)
def test_flags_are_read_as_people_type_them(flags, name, value):
    assert getattr(parse(*flags.split()), name) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch_siz 3", "There is no option --batch_siz. Did you mean --batch_size?"),
        ("--learning_rate 3", "Did you mean --base_lr?"),
        ("--batch_size x", "--batch_size must be a number such as 1024, not 'x'."),
        ("--batch_size 2.5", "--batch_size must be an integer"),
        ("--batch_size --seed 1", "--batch_size needs one value."),
        ("--batch_size -4", "--batch_size must be at least 1, not -4."),
        ("--batchsize_per_gpu big", "--micro_batch_size must be a number such as 1024 or auto, not 'big'."),
        ("--optimizer lion", "--optimizer must be one of adamw, adam, sgd, muon, adamw_8bit, not 'lion'."),
        ("--augment crop blur", "--augment must be one of crop, flip, not 'blur'."),
        ("--betas 0.9", "--betas takes 2 values, not 1."),
        ("--train_data --seed 1", "--train_data needs at least one path."),
        ("photos/", "'photos/' belongs to no option. Data goes after --train_data."),
        ("--config nowhere.yaml", "nowhere.yaml cannot be read"),
        ("--config a --config b", "--config is given twice"),
    ],
)
def test_a_bad_flag_gives_one_line_and_status_2(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        run_script(pytest.fail, Options, flags.split())
    out, err = capsys.readouterr()
    assert (stopped.value.code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_source_is_not_dropped_in_silence(capsys):
    assert parse("--train_data", "a", "--train_data", "b").train_data == ("b",)
    assert "--train_data A B" in capsys.readouterr().err


def test_arguments_may_stand_anywhere_among_the_flags():
    expected = Command("run", "yes", ("a", "b"), True)
    assert parse_options(Command, ["run", "--quiet", "yes", "--labels", "a", "b"]) == expected
    assert parse_options(Command, ["--quiet", "--labels", "a", "b", "--", "run", "yes"]) == expected
    assert parse_options(Command, ["run", "--", "--help"]).text == "--help"
    with pytest.raises(UserError, match="'dog' is one argument too many"):
        parse_options(Command, ["run", "a", "dog"])


def test_help_wins_over_a_bad_flag(capsys):
    with pytest.raises(SystemExit) as stopped:
        parse("--bogus", "--help")
    assert stopped.value.code == 0
    assert "--batch_size" in capsys.readouterr().out


def help_groups(capsys, run, *arguments):
    """The flags under each title, and all of the text."""
    with pytest.raises(SystemExit):
        run(*arguments)
    text = capsys.readouterr().out
    parts = re.split(r"(?m)^(.+)\n -{9,} $", text)  # a captured stream gets underlined titles, and no boxes
    titles, bodies = parts[1::2], parts[2::2]
    flags = [re.findall(r"(?m)(?:^  |, )--(?!no_)(\w+)", body) for body in bodies]
    return dict(zip(map(str.strip, titles), flags, strict=True)), " ".join(text.split())


@pytest.mark.parametrize("task", TASKS)
def test_help_lists_every_option_in_short_titled_groups(task, capsys):
    groups, text = help_groups(capsys, main, ["train", task, "--help"])
    names = {each.name for each in fields(import_module(f"samestep.train.{task}").Options)}
    assert names <= {flag for flags in groups.values() for flag in flags}
    assert max(map(len, groups.values())) <= 25
    assert {"schedule", "weight_decay"} <= set(groups["learning rate and optimizer options"])
    first, everyday = next((title, flags) for title, flags in groups.items() if "help" not in flags)
    assert first == "everyday options" and everyday[0] == "train_data" and "base_lr" in everyday
    assert "gradient accumulation" in text


@pytest.mark.parametrize(("command", "usage"), [("search", "MODEL FOLDER TEXT"), ("splice", "MODEL PHOTOS...")])
def test_help_names_the_arguments(command, usage, capsys):
    assert usage in help_groups(capsys, main, [command, "--help"])[1]


@dataclass(frozen=True)
class MyToolOptions:
    source: Positional[str]
    # Explained by a comment.
    first: int = 1
    second: tuple[int, ...] = field(default_factory=lambda: (2, 3))
    """Explained by a docstring."""


def test_help_shows_a_users_own_dataclass_under_its_name(capsys):
    groups, text = help_groups(capsys, parse_options, MyToolOptions, ["--help"])
    assert groups["my tool options"] == ["first", "second"]
    assert "Explained by a comment. (default: 1)" in text
    assert "Explained by a docstring. (default: 2 3)" in text


CLEAN = "train_data: [café, '007']\nlr: 1e-4\nprompt: no\nmixed_precision: no\nbetas: [0.8, 0.9]\ncompile: true\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(": ", " :\t"),
        CLEAN.replace("mixed_precision: no", "Mixed-Precision: false").replace("true", "On"),
        CLEAN.replace("[0.8, 0.9]", "0.8, 0.9").replace("'007'", "007"),
        f"# My run\n---\n\n{CLEAN}\n\n",
    ],
)
def test_a_config_file_is_read_however_it_was_saved(tmp_path, text):
    args = from_file(tmp_path, text)
    assert (args.train_data, args.base_lr, args.prompt) == (("café", "007"), 0.0001, "no")
    assert (args.mixed_precision, args.betas, args.compile) == ("no", (0.8, 0.9), True)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_a_config_file_must_be_utf_8(tmp_path, encoding):
    with pytest.raises(UserError, match=r"line 1 .* as UTF-8") as refused:
        from_file(tmp_path, CLEAN.encode(encoding))
    assert "--encoding" not in str(refused.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbatchsize: 3", "line 2: there is no option 'batchsize'. Did you mean batch_size?"),
        ("lr: 1\nbase_lr: 2", "line 2: base_lr is already set on line 1"),
        ("lr: 0,001", "line 1: base_lr must be a number such as 0.001, not '0,001'"),
        ("max_steps: 1.000", "must be an integer without separators"),
        ("seed:", "line 1: seed needs one value"),
        ("seed: [1, 2]", "seed takes one value, not 2"),
        ("compile: maybe", "compile must be true or false"),
        ("seed:1", "with a space after each colon"),
        ('prompt: "C:\\photos"', "Put a Windows path in single quotes"),
        ("seed: " + "[" * 5000, "is not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(UserError) as refused:
        from_file(tmp_path, text)
    assert message in str(refused.value)


@pytest.mark.parametrize(
    ("text", "expected"), [("no_tf32: true", False), ("no-tf32: false", True), ("tf32: no", False)]
)
def test_a_key_works_as_its_flag_is_spelled(tmp_path, text, expected):
    assert from_file(tmp_path, text).tf32 is expected


def test_a_config_file_runs_no_code(tmp_path):
    with pytest.raises(UserError):
        from_file(tmp_path, f"seed: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


def test_saved_options_read_back_as_they_were(tmp_path):
    args = parse("--train_data", "a b", "null", "--prompt", " say: ", "--mixed_precision", "no", "--augment")
    again = from_file(tmp_path, yaml.safe_dump(plain_options(args)))
    assert asdict(again) == asdict(args) | {"config": str(tmp_path / "run.yaml")}


def test_a_recipe_is_found_outside_a_checkout(tmp_path, monkeypatch):
    from samestep.train.contrastive import Options

    flags = ["--config", "recipes/contrastive_frozen.yaml", "--train_data", "x"]
    monkeypatch.chdir(ROOT)
    inside = parse_options(Options, flags)
    monkeypatch.chdir(tmp_path)
    assert parse_options(Options, flags) == inside != parse_options(Options, flags[2:])
