"""Inputs that a model would silently get wrong: texts that it cannot read, and images of more than 8 bits."""

import numpy as np
import pytest
import torch
from PIL import Image

import samestep
from samestep.utils.errors import UserError
from samestep.utils.text.csv_output import csv_text
from tests.tasks.contrastive.test_afterwards import refusal, run

THAI = ["สุนัขวิ่งบนชายหาด", "แมวนอนบนโซฟา 2", "เด็กเล่นฟุตบอล"]


@pytest.fixture(scope="module")
def deep(files, tmp_path_factory):
    """A model of 12-bit images, of which the first is dark."""
    folder = tmp_path_factory.mktemp("deep")
    values = np.random.default_rng(0).integers(0, 4096, (6, 16, 16)).astype(np.uint16)
    values[0] //= 8
    for number, pixels in enumerate(values):
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"picture {number}")
    flags = ["--image_model", files / "vit", "--text_model", files / "bert", "--max_steps", 1, "--val_fraction", 0]
    run("train", "contrastive", "--train_data", folder, *flags, "--checkpoint_dir", folder / "run")
    return folder, values


def test_all_12_bit_images_get_the_scale_that_is_saved_with_the_model(deep):
    folder, values = deep
    model = samestep.load(folder / "run")
    expected = model.encode_images(
        [Image.fromarray(np.rint(each / 4096 * 255).astype(np.uint8)) for each in values[:2]]
    )
    torch.testing.assert_close(model.encode_images([folder / "0.png", Image.fromarray(values[1])]), expected)


def test_captions_that_become_unknown_tokens_stop_the_run(files, tmp_path, capsys):
    rows = [(files / "pictures" / f"{number:03d}.png", THAI[number % 3]) for number in range(6)]
    (table := tmp_path / "thai.csv").write_text(csv_text(["file_name", "text"], rows), encoding="utf-8")
    flags = ["--image_model", files / "vit", "--text_model", files / "bert", "--checkpoint_dir", tmp_path / "run"]
    assert "multilingual-MiniLM" in refusal(capsys, "train", "contrastive", "--train_data", table, *flags)


def test_a_model_refuses_to_answer_for_a_text_that_it_cannot_read(deep, tmp_path, capsys):
    folder, _ = deep
    (lines := tmp_path / "lines.txt").write_text("\n".join(THAI), encoding="utf-8")
    for command in (
        ["search", folder / "run", folder, THAI[0]],
        [
            "classify",
            folder / "run",
            folder / "0.png",
            "--template",
            "a very red picture: {}",
            "--labels",
            "แมว",
            "หมา",
        ],
        ["embed", folder / "run", lines, "--out", tmp_path / "texts.parquet"],
    ):
        assert "multilingual-MiniLM" in refusal(capsys, *command)
    model = samestep.load(folder / "run")
    assert len(model.encode_texts("a red café 🙂")) == 1
    with pytest.raises(UserError, match="UNK"):
        model.encode_texts(THAI[1])


def test_only_a_matryoshka_model_gives_shorter_embeddings(deep, tmp_path, capsys):
    folder, _ = deep
    assert "Matryoshka" in refusal(capsys, "embed", folder / "run", folder, "--dim", 8, "--out", tmp_path / "a.csv")
