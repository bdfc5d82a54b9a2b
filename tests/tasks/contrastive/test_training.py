import json
import math
import shutil

import pytest
import torch
from accelerate import Accelerator
from PIL import Image

import samestep
from samestep.cli import main
from samestep.engine import Window, gradient_cache
from samestep.engine.randomness.seeding import RandomState
from samestep.tasks.common.dual_encoder import data
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.contrastive.building import build_model
from samestep.train.contrastive import Options
from tests.cases import contrastive as case
from tests.support.runs import logged, tensors


def test_with_dropout_the_gradient_cache_equals_autograd_through_the_same_masks():
    torch.manual_seed(0)
    tower = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 3)).double()
    scale, batches = torch.nn.Parameter(torch.tensor(2.0).double()), list(torch.randn(11, 4).double().split(4))
    leaves, masks = [*tower.parameters(), scale], {}

    def embed(batch):
        masks.setdefault(id(batch), RandomState(torch.device("cpu")))
        return {"rows": tower(batch), "scale": scale.exp()}

    def loss(whole):
        return (whole["scale"] * whole["rows"] @ whole["rows"].T).logsumexp(1).mean()

    values = []
    for closure in gradient_cache(Window(tower, tower, batches, [4, 4, 3], Accelerator()), embed, loss, ["scale"]):
        values.append(closure())
        values[-1].backward()
    rows = [masks[id(batch)].restore() or tower(batch) for batch in batches]
    expected = loss({"rows": torch.cat(rows), "scale": scale.exp()})
    torch.testing.assert_close(sum(values), expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(
        [each.grad for each in leaves], torch.autograd.grad(expected, leaves), rtol=1e-10, atol=0
    )


@pytest.fixture
def embedded(monkeypatch):
    """How many pictures went through the image tower, at each call."""
    counts, forward = [], ImageTower.forward
    monkeypatch.setattr(
        ImageTower, "forward", lambda tower, pixels: counts.append(len(pixels)) or forward(tower, pixels)
    )
    return counts


def test_a_frozen_tower_embeds_each_picture_once_and_never_again(train, embedded, files, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    first = train("--freeze", "both", "--max_steps", 12)
    assert sum(embedded) == 30
    copy = shutil.copytree(files / "pictures", tmp_path / "copy")
    second = train("--freeze", "both", "--max_steps", 12, "--train_data", copy, name="second")
    assert sum(embedded) == 30
    assert logged(second, "train/loss") == logged(first, "train/loss")
    Image.new("RGB", (30, 30), "black").save(copy / "003.png")
    changed = train("--freeze", "both", "--train_data", copy, name="changed picture")
    assert 30 < sum(embedded) <= 60
    embedded.clear()
    train("--freeze", "both", "--image_size", 24, name="changed size")
    assert sum(embedded) == 30
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "empty cache"))
    fresh = train("--freeze", "both", "--train_data", copy, name="fresh")
    assert logged(changed, "train/grad_norm") == logged(fresh, "train/grad_norm")


def test_the_cache_does_not_change_the_step(train, monkeypatch):
    cached = train("--freeze", "both")
    monkeypatch.setattr("samestep.tasks.common.dual_encoder.caching._is_frozen", lambda tower: False)
    direct = train("--freeze", "both", name="direct")
    assert logged(cached, "train/grad_norm") == pytest.approx(logged(direct, "train/grad_norm"), rel=1e-4)


def test_pretrained_towers_move_at_their_own_rate(train, files):
    options = Options(image_model=str(files / "vit"), text_model=str(files / "bert"))
    run = train("--max_steps", 1, "--base_lr", 0.01, "--tower_lr", 0.0002, "--warm_lr_iters", 0, "--weight_decay", 0)
    before, after = build_model(options, None), samestep.load(run / "model")
    # Adam's first step moves a weight by the rate itself.
    assert abs(after.logit_scale - before.logit_scale).item() == pytest.approx(0.01, rel=0.01)
    moved = after.image_tower.model.layernorm.bias - before.image_tower.model.layernorm.bias
    assert moved.abs().max().item() == pytest.approx(0.0002, rel=0.01)


def test_the_temperature_is_clamped_and_can_come_back(files):
    model = build_model(Options(image_model=str(files / "vit"), text_model=str(files / "bert")), None)
    model.logit_scale.data.fill_(math.log(500))
    model.scale().backward()
    assert (model.scale().item(), model.logit_scale.grad.item()) == pytest.approx((100, 100))


def test_batch_statistics_count_each_micro_batch_once_and_the_run_says_that_the_micro_batches_matter(train, capsys):
    run = train("--image_model", "tiny", "--text_model", "tiny", "--batch_norm", "batch", "--micro_batch_size", 4)
    assert "depends on the micro-batch size" in capsys.readouterr().out
    assert {int(each) for name, each in tensors(run / "model").items() if "num_batches_tracked" in name} == {8}


def test_a_trained_model_finds_and_names_its_pictures(train, files, capsys, tmp_path):
    pictures = files / "pictures"
    run = train("--max_steps", 80, "--batch_size", 32, "--base_lr", 0.01, "--tower_lr", 0.01, "--val_fraction", 0)
    capsys.readouterr()
    main(
        ["search", str(run), str(pictures), "a very green rectangle", "--top", "1", "--sheet", str(tmp_path / "s.png")]
    )
    assert capsys.readouterr().out.split()[1] in {str(pictures / f"{index:03d}.png") for index in (3, 13, 23)}
    assert Image.open(tmp_path / "s.png").width > 100
    chosen = [str(pictures / name) for name in ("000.png", "004.png")]
    main(["classify", str(run), *chosen, "--labels", "blue", "red", "--template", "a {} ellipse"])
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == ["red", "blue"]


def test_the_test_score_is_the_best_models_and_test_only_repeats_it(train, files, tmp_path):
    run = train("--test_data", files / "pictures", "--max_steps", 8)
    assert (run / "pictures" / "test_queries.png").exists()
    scored = ["--test_only", "--test_ckpt", run / "best", "--test_data", files / "pictures"]
    main(["train", "contrastive", *map(str, scored), "--checkpoint_dir", str(tmp_path / "again")])
    first, again = (json.loads((folder / "results.json").read_text()) for folder in (run, tmp_path / "again"))
    assert again["test/loss"] == pytest.approx(first["test/loss"], rel=1e-5)


def test_a_runs_config_file_repeats_the_run(train, tmp_path):
    run = train("--augment", "crop", "--loss", "sigmoid")
    main(["train", "contrastive", "--config", str(run / "config.yaml"), "--checkpoint_dir", str(tmp_path / "again")])
    assert logged(tmp_path / "again", "train/loss") == logged(run, "train/loss")


@pytest.mark.parametrize("augment", [(), ("crop", "flip")])
def test_a_small_set_is_decoded_once_and_takes_the_steps_of_one_that_does_not_fit(augment, tmp_path, monkeypatch):
    flags = [
        *case.flags(tmp_path),
        "--augment",
        *augment,
        "--val_fraction",
        "0",
        "--max_epoch",
        "3",
        "--log_every",
        "1",
    ]
    opened, open_image = [], data.open_image
    monkeypatch.setattr(data, "open_image", lambda image, *how: opened.append(image.name) or open_image(image, *how))
    main(["train", "contrastive", *flags, "--checkpoint_dir", str(tmp_path / "kept")])
    assert len(opened) == len(set(opened)) == 30
    monkeypatch.setattr(data, "REMEMBERED_BYTES", 4000 * (1 + 10 * bool(augment)))
    main(["train", "contrastive", *flags, "--checkpoint_dir", str(tmp_path / "some")])
    assert 30 + 2 * 30 < len(opened) < 30 + 3 * 38
    assert logged(tmp_path / "kept", "train/loss") == logged(tmp_path / "some", "train/loss")
