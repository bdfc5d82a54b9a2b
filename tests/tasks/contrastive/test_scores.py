"""Zero-shot scores, their chance level, the sheet of mistakes, and the card of a continued model."""

import json
import shutil

import pytest
import torch

import samestep
from samestep.tasks.contrastive import evaluation
from tests.cases.contrastive import COLOURS


def test_all_classes_compete_and_a_wrong_class_is_on_the_sheet(files, train, tmp_path, monkeypatch):
    for number in range(30):
        colour = COLOURS[number % 10 // 2]
        folder = tmp_path / "classes" / ("validation" if colour == "red" else "train") / colour
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(files / "pictures" / f"{number:03d}.png", folder)
    (tmp_path / "classes/train/red").mkdir()
    shutil.move(tmp_path / "classes/validation/red/000.png", tmp_path / "classes/train/red")
    sheets, draw = [], evaluation.contact_sheet
    monkeypatch.setattr(evaluation, "contact_sheet", lambda cells, **more: sheets.append(cells) or draw(cells, **more))
    run = train(
        "--train_data", tmp_path / "classes", "--base_lr", 1e-9, "--max_steps", 1, "--zero_shot_templates", "{}"
    )

    model, results = samestep.load(run), json.loads((run / "results.json").read_text())
    images = model.encode_images(sorted((tmp_path / "classes/validation/red").iterdir()))
    right = torch.argmax(images @ model.encode_texts(COLOURS).T, 1) == 0
    assert results["val/top1"] == pytest.approx(right.float().mean()) and results["val/top1"] < 1
    assert (results["chance/val/top1"], results["chance/val/top5"]) == pytest.approx((1 / 5, 1))
    assert results["ci95_low/val/top1"] <= results["val/top1"] < results["ci95_high/val/top1"]
    assert sum(label.startswith("found: ") for _, label in sheets[-1]) == (~right).sum()


def test_a_continued_models_card_names_no_head_that_it_lacks(train):
    first = train("--head", "mlp", "--embed_dim", 8, "--max_steps", 1)
    card = (train("--pretrained_weights", first, "--max_steps", 1, name="second") / "model/README.md").read_text()
    assert "| head | `mlp` |" in (first / "model/README.md").read_text()
    assert not [word for word in ("| head ", "| embed_dim ", "--image_model") if word in card]
