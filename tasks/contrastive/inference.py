"""A trained model at work on a user's own images."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.readers.cache import cached, chunks
from samestep.tasks.common.embedding_cache import arithmetic
from samestep.tasks.common.inference import readable_images
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.contrastive.model import ContrastiveModel

_IMAGES_IN_A_CHUNK = 256


def embed_files(
    model: ContrastiveModel, paths: Sequence[Path], workers: int | None = None
) -> tuple[list[Path], Tensor]:
    """The files that can be read, and their unit vectors. They are cached, so asking again is quick."""
    usable, ids = readable_images(paths)
    device = model.logit_scale.device
    key = model.image_tower.cache_key(), model_digest(model.image_head), arithmetic(device)

    def embed(chunk: np.ndarray, folder: Path) -> None:
        vectors = model.encode_images([usable[index] for index in chunk], num_workers=workers)
        np.save(folder / "vectors.npy", vectors.cpu().numpy())

    parts = []
    for chunk in chunks(np.array(ids), _IMAGES_IN_A_CHUNK):
        folder = cached("embeddings", (key, [ids[index] for index in chunk]), partial(embed, chunk))
        parts.append(np.load(folder / "vectors.npy"))
    return usable, torch.from_numpy(np.concatenate(parts)).to(device)
