"""Opening a saved pre-trained model or classifier."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from samestep.tasks.series.card import Card
from samestep.tasks.series.model import WEIGHTS, Classifier, MaskedAutoencoder
from samestep.utils.errors import UserError


def load(folder: Path) -> MaskedAutoencoder | Classifier:
    card = Card.read(folder)
    with torch.random.fork_rng(devices=[]):
        model = Classifier(card) if card.classes else MaskedAutoencoder(card)
    try:
        model.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{folder / WEIGHTS} is missing or damaged ({cause}). Copy the model again.") from None
    return model
