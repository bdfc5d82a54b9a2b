"""A trained model at work on a user's own images."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samestep.readers.images.checks import check_images
from samestep.readers.images.files import ImageRef, open_image
from samestep.tasks.common.embedding_cache import fill_cache
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import BadExample, UserError


@torch.no_grad()
def embed_files(model: ContrastiveModel, paths: Sequence[Path]) -> tuple[list[Path], Tensor]:
    """The files that can be read, and their unit vectors. The tower's work is cached, so asking again is quick."""
    usable, ids, bad = [], [], []
    for path, facts in zip(paths, check_images(map(ImageRef.of, paths)), strict=True):
        if isinstance(facts, BadExample):
            bad.append(facts)
        else:
            usable.append(path)
            ids.append(facts.id)
    if not usable:
        raise bad[0] if bad else UserError("There are no images there. Name image files, or a folder of them.")
    for each in bad:
        print(f"warning: left out {each}", file=sys.stderr)
    tower, device = model.image_tower, model.logit_scale.device

    def embed(indices: list[int]) -> Tensor:
        pictures = (open_image(usable[index], tower.preprocessing.needed_side()) for index in indices)
        features: Tensor = tower(
            torch.from_numpy(np.stack([tower.preprocessing(each) for each in pictures])).to(device)
        )
        return features

    cache = fill_cache(tower.cache_key(), np.array(ids), embed)
    parts = (np.stack([cache[each] for each in ids[at : at + 4096]]) for at in range(0, len(ids), 4096))
    vectors = torch.cat([model.image_head(torch.from_numpy(part).to(device)) for part in parts])
    return usable, functional.normalize(vectors, dim=-1)
