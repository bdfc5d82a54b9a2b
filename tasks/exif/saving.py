"""Opening a saved EXIF model."""

from pathlib import Path

from samestep.tasks.common.dual_encoder.saving import load_towers
from samestep.tasks.exif.model import ExifModel
from samestep.utils.saved import read_model_config, reading_model


def load(folder: Path) -> ExifModel:
    settings = read_model_config(folder, "exif")
    with reading_model(folder):
        model = load_towers(ExifModel, folder, settings)
    model.tags = tuple(settings.get("tags", ()))
    model.set_agreement(settings.get("agreement", 0.0))
    return model
