"""Opening a saved pre-trained model, classifier or regressor."""

from pathlib import Path

import torch

from samestep.engine.toolkit import open_tensors
from samestep.tasks.series.config import Card
from samestep.tasks.series.model import Classifier, MaskedAutoencoder, Regressor
from samestep.utils.saved import WEIGHTS, reading_model


def load(folder: Path) -> MaskedAutoencoder | Classifier:
    card = Card.read(folder)
    with reading_model(folder), torch.random.fork_rng(devices=[]):
        model = Regressor(card) if card.target else Classifier(card) if card.classes else MaskedAutoencoder(card)
        model.load_state_dict(open_tensors(folder / WEIGHTS))
    return model
