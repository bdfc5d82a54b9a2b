"""Opening a saved pre-trained model, classifier or regressor."""

from pathlib import Path

import torch

from samestep.engine.toolkit import open_tensors
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.model import Classifier, MaskedAutoencoder, Regressor
from samestep.utils.saved import WEIGHTS, reading_model


def load(folder: Path) -> MaskedAutoencoder | Classifier:
    config = ModelConfig.read(folder)
    with reading_model(folder), torch.random.fork_rng(devices=[]):
        model = (
            Regressor(config) if config.target else Classifier(config) if config.classes else MaskedAutoencoder(config)
        )
        model.load_state_dict(open_tensors(folder / WEIGHTS))
    return model
