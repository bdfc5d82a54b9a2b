import json

import pytest

from samestep.cli import main
from tests.cases import contrastive as case


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contrastive")
    case.flags(folder)
    return folder


@pytest.fixture
def train(files, tmp_path):
    """Trains on the made-up pictures, with the tiny ViT and BERT unless a model is named. Gives the run folder."""

    def run(*flags, name="run"):
        named = {"--model", "--image_model"} & set(flags)
        towers = () if named else ("--image_model", files / "vit", "--text_model", files / "bert")
        words = ["--train_data", files / "pictures", "--val_fraction", 0.2, *towers, "--batch_size", 8]
        words += ["--max_steps", 4, "--log_every", 1, "--checkpoint_dir", tmp_path / name, *flags]
        main(["train", "contrastive", *map(str, words)])
        assert json.loads((tmp_path / name / "results.json").read_text())
        return tmp_path / name

    return run
