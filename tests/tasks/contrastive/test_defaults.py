"""What the plain command does, with a small model in the published one's place."""

import json

import pytest
import torch
import yaml

from samestep.cli import main
from samestep.tasks.contrastive import defaults
from tests.support.runs import tensors
from tests.tasks.contrastive.test_towers import save_whole


@pytest.fixture
def published(files, tmp_path, monkeypatch):
    folder = save_whole("siglip", files, tmp_path / "published", layers=2)
    monkeypatch.setattr(defaults, "PUBLISHED_MODEL", str(folder))
    monkeypatch.setattr(defaults, "_SMALL_MODEL_BYTES", 0)
    return folder


def plain(folder, files, *flags):
    flags = [*flags, "--mixed_precision", "no"]  # which one process cannot change
    main(["train", "contrastive", *map(str, ["--train_data", files / "pictures", "--checkpoint_dir", folder, *flags])])
    return yaml.safe_load((folder / "config.yaml").read_text())


def changed_blocks(before, after):
    before, after = tensors(before), tensors(after)
    names = (name.split()[1].split(".") for name in before if not before[name].equal(after[name]))
    return {
        parts[3] if parts[2:3] == ["layers"] else parts[1]
        for parts in names
        if "layers" in parts or "embeddings" in parts
    }


def test_the_plain_command_tunes_the_last_block_and_shows_before_and_after(published, files, tmp_path, capsys):
    flags = ["--test_data", files / "pictures"]
    options = plain(tmp_path / "run", files, *flags)
    assert (options["model"], options["max_epoch"], options["eval_every_iteration"]) == (str(published), 20, 3)
    assert changed_blocks(published, tmp_path / "run/model") == {"1"}
    printed = capsys.readouterr().out
    assert printed.index("This will take") < printed.index("Caching the embeddings for the training")

    main(["eval", str(published), "--data", str(files / "pictures"), "--jsonl"])
    untouched = json.loads(capsys.readouterr().out)["mean_recall"]
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["start/test/mean_recall"] == pytest.approx(untouched)
    row = next(line.split() for line in printed.splitlines() if line.startswith("  test/mean_recall"))
    after = results["test/mean_recall"]
    assert list(map(float, row[1:4])) == pytest.approx([untouched, after, after - untouched], abs=1e-4)

    assert plain(tmp_path / "run", files, *flags) == options
    assert "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_both_flags_go_on_from_a_run_alike_and_keep_frozen_what_was(published, train, files, tmp_path):
    of_towers = train("--freeze", "image", name="towers")
    plain(whole := tmp_path / "whole", files, "--max_steps", 2)
    for run in (of_towers, whole):
        folders = [tmp_path / f"{run.name}-{flag}" for flag in ("model", "pretrained_weights")]
        for folder in folders:
            plain(folder, files, f"--{folder.name.partition('-')[2]}", run, "--max_steps", 2)
        first, second = (tensors(each / "model") for each in folders)
        assert all(first[name].equal(second[name]) for name in first)
    assert changed_blocks(published, tmp_path / "whole-model/model") == {"1"}
    before, after = (tensors(each / "model/image_tower") for each in (of_towers, tmp_path / "towers-model"))
    assert all(before[name].equal(after[name]) for name in before)

    plain(tmp_path / "all", files, "--model", whole, "--full_tuning", "--max_steps", 2)
    assert changed_blocks(published, tmp_path / "all/model") == {"0", "1", "embeddings"}


def test_a_run_of_two_towers_says_how_to_compare_itself(train, capsys):
    run = train()
    assert f"samestep eval {run} google/siglip2-base-patch16-224 --data " in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--freeze=both", "--head=linear", "--embed_dim=256", "--text_model=tiny"])
def test_naming_a_tower_a_head_or_what_is_frozen_builds_two_towers(flag, tmp_path):
    from samestep.train.contrastive import Options
    from samestep.utils.options.parsing import parse_options

    words = ["--train_data", "x", "--checkpoint_dir", str(tmp_path)]
    assert defaults.with_start(parse_options(Options, words)).model == defaults.PUBLISHED_MODEL
    assert defaults.with_start(parse_options(Options, [*words, flag])).model is None


@pytest.mark.parametrize(("room", "blocks"), [(1e9, 2), (2e5, 1)])
def test_a_gpu_trains_as_many_blocks_as_it_has_room_for(room, blocks, published, monkeypatch):
    from samestep.tasks.contrastive.saving import load_clip

    meter = type("Meter", (), {"mem_get_info": staticmethod(lambda _: (0, room))})
    monkeypatch.setattr(defaults, "memory_meter", lambda _: meter)
    assert defaults._blocks_that_suit(load_clip(published), torch.device("cuda")) == blocks


class Captioned:
    def __init__(self, images):
        self.image_ids = list(range(images)) * 5

    def __len__(self):
        return len(self.image_ids)


@pytest.mark.parametrize(
    ("images", "flags", "expected"),
    [
        (6000, [], (512, 64, 1)),
        (60_000, [], (512, 64, 1)),
        (1500, [], (128, 64, 1)),
        (300, [], (64, None, 3)),
        (6000, ["--batch_size=32"], (32, None, 1)),
        (6000, ["--full_tuning"], (64, None, 1)),
    ],
)
def test_a_large_set_gets_a_large_batch_for_its_one_block(images, flags, expected, published, tmp_path):
    from samestep.tasks.contrastive.saving import load_clip
    from samestep.train.contrastive import Options
    from samestep.utils.options.parsing import parse_options

    args = defaults.with_start(parse_options(Options, ["--train_data=x", f"--checkpoint_dir={tmp_path}", *flags]))
    args = defaults.with_tuning(args, load_clip(published), Captioned(images), torch.device("cpu"))
    assert (args.batch_size, args.micro_batch_size, args.max_epoch) == expected


def test_a_run_that_chose_its_batch_size_resumes_with_it(published, files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(defaults, "_LEAST_STEPS", 0.1)
    options = plain(tmp_path / "run", files, "--max_steps", 2)
    assert options["batch_size"] > 64
    assert plain(tmp_path / "run", files, "--max_steps", 3)["batch_size"] == options["batch_size"]
    assert "Resuming from" in capsys.readouterr().out
