"""Cheaper towers that start with a teacher's weights: on fewer patches, with fewer blocks, or with less padding."""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.toolkit import exported_state
from samestep.tasks.common.towers.image import ImageTower, first_layers_config
from samestep.tasks.common.towers.text import TextTower
from samestep.tasks.contrastive.distillation.positions import best_positions
from samestep.utils.errors import UserError

_POSITIONS = "embeddings.position_embedding.weight"  # in CLIP and SigLIP
State = dict[str, Tensor]


def half_side(tower: ImageTower) -> int:
    """In whole patches."""
    side, patches = tower.preprocessing.height, tower.grid[0]
    return side // 2 if tower.is_convolutional or patches < 2 else side // patches * math.ceil(patches / 2)


def cut_image_tower(tower: ImageTower, size: int | None, layers: int | None) -> ImageTower:
    config, state = _with_blocks(tower.model, layers, "image")
    if size is not None and _POSITIONS in state:  # other models interpolate their positions as they run
        patch = config.patch_size
        if size % patch:
            raise UserError(f"--image_size {size} is no multiple of the teacher's patches of {patch} pixels.")
        state[_POSITIONS] = _on_grid(state[_POSITIONS], config.image_size // patch, size // patch)
        config.image_size = size
    return ImageTower(_built(tower.model, config, state), tower.preprocessing.resized(size), tower.pooling)


def cut_text_tower(tower: TextTower, length: int | None, layers: int | None, texts: Sequence[str]) -> TextTower:
    """A few `texts` show which positions to keep."""
    config, state = _with_blocks(tower.model, layers, "text")
    tokenizer, own_length = copy.deepcopy(tower.tokenizing.tokenizer), tower.tokenizing.max_length
    if length is not None and length > own_length:
        raise UserError(f"--max_text_length {length} is more than the teacher's {own_length}. Lower it.")
    if length is not None and tower.tokenizing.fixed_length:
        state[_POSITIONS] = state[_POSITIONS][best_positions(tower, length, texts)]
        config.max_position_embeddings = tokenizer.model_max_length = length
    return TextTower(_built(tower.model, config, state), tokenizer, length or own_length, tower.pooling)


def _on_grid(positions: Tensor, side: int, new_side: int) -> Tensor:
    """Each patch gets the position that is nearest to its centre. A blend of two is one that the model never saw."""
    leading, patches = positions.split([len(positions) - side**2, side**2])
    grid = patches.T.reshape(1, -1, side, side)
    return torch.cat([leading, functional.interpolate(grid, new_side, mode="nearest-exact")[0].flatten(1).T])


def _with_blocks(model: Any, count: int | None, tower: str) -> tuple[Any, State]:
    """A copy of the configuration, and the weights. The first block and the last are among those that are kept."""
    config, state = copy.deepcopy(model.config), dict(exported_state(model))
    if count is None:
        return config, state
    depth = getattr(config, "num_hidden_layers", None)
    lists = [name for name, each in model.named_modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    if depth is None or not lists or hasattr(config, "depths"):
        raise UserError(f"--{tower}_layers shortens a plain transformer, not a {config.model_type}. Leave it out.")
    if count > depth:
        raise UserError(f"--{tower}_layers {count} is more than the teacher's {depth}. Lower it, or leave it out.")
    kept = sorted(np.linspace(depth - 1, 0, count).round().astype(int).tolist())
    shorter = {}
    for name, weights in state.items():
        found = re.match(rf"({re.escape(lists[0])})\.(\d+)\.(.*)", name)
        if found is None:
            shorter[name] = weights
        elif int(found[2]) in kept:
            shorter[f"{found[1]}.{kept.index(int(found[2]))}.{found[3]}"] = weights
    return first_layers_config(config, count), shorter


def _built(like: Any, config: Any, state: State) -> nn.Module:
    model: nn.Module = type(like)(config)
    model.load_state_dict(state)
    return model
