"""A folder for `SentenceTransformer`, made of that library's own modules, so that it needs no code of ours."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.tasks.common.dual_encoder.heads import MlpHead
from samestep.tasks.common.pretrained import quiet_transformers
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.text import TextTower
from samestep.tasks.contrastive.exports.check import Encode
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.open_clip.towers import OpenClipImageTower, OpenClipTextTower
from samestep.utils.errors import UserError, require


def write(model: ContrastiveModel, folder: Path) -> Encode:
    if isinstance(model.image_tower, OpenClipImageTower) or isinstance(model.text_tower, OpenClipTextTower):
        raise UserError("sentence-transformers cannot run open_clip's towers. Use --format onnx.")
    library = require("sentence_transformers", "sentence-transformers", "--format sentence-transformers")
    modules = library.sentence_transformer.modules
    with tempfile.TemporaryDirectory(dir=folder) as name, quiet_transformers(), torch.no_grad():
        model.export(ours := Path(name))
        if model.clip_config is not None:
            layers = [modules.Transformer(name, **_tokenizing(model.text_tower))]
        else:
            text = _text_route(modules, model.text_tower, ours / "text_tower") + _head(modules, model.text_head)
            image = _image_route(modules, model.image_tower, ours / "image_tower") + _head(modules, model.image_head)
            layers = [modules.Router({"text": text, "image": image})]
        exported = library.SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu")
        exported.save(str(folder), create_model_card=False)
    with quiet_transformers():
        loaded = library.SentenceTransformer(str(folder), device="cpu")
    return lambda inputs: np.asarray(loaded.encode(inputs))


def _tokenizing(tower: TextTower) -> dict[str, Any]:
    """SigLIP reads its last position, so it needs its full padding, and no mask."""
    length = tower.tokenizing.max_length
    text = {"padding": "max_length", "max_length": length, "return_attention_mask": False}
    return {"max_seq_length": length} | ({"processing_kwargs": {"text": text}} if tower.tokenizing.fixed_length else {})


def _giving(modality: str, output: str, name: str) -> dict[str, Any]:
    return {
        "modality_config": {modality: {"method": "forward", "method_output_name": output}},
        "module_output_name": name,
    }


def _text_route(modules: Any, tower: TextTower, folder: Path) -> list[nn.Module]:
    if tower.pools_itself:
        output = _giving("text", "pooler_output", "sentence_embedding")
        return [modules.Transformer(str(folder), **_tokenizing(tower), **output)]
    pooling = modules.Pooling(tower.width, "cls" if tower.pooling == "cls" else "mean")
    return [modules.Transformer(str(folder), **_tokenizing(tower)), pooling]


def _image_route(modules: Any, tower: ImageTower, folder: Path) -> list[nn.Module]:
    blank = torch.zeros(1, 3, tower.preprocessing.height, tower.preprocessing.width)
    outputs, width = tower.outputs(blank), tower.token_width
    own = None if tower.uses_class_token else getattr(outputs, "pooler_output", None)
    if tower.pooling == "own" and own is not None:
        if own.ndim == 2:
            return [modules.Transformer(str(folder), **_giving("image", "pooler_output", "sentence_embedding"))]
        # A ResNet's is a map of one cell, which the library takes for one token.
        output = _giving("image", "pooler_output", "token_embeddings")
        return [modules.Transformer(str(folder), **output), modules.Pooling(width, "mean")]
    hidden, patches = outputs.last_hidden_state, tower.grid[0] * tower.grid[1]
    leading = hidden.shape[1] - patches if hidden.ndim == 3 else 0
    if leading > 1:
        raise UserError("sentence-transformers cannot leave register tokens out of a mean. Use --format onnx.")
    # The library's mean includes the class token. These rows turn [first token, that mean] into our poolings.
    of_own, of_mean = ([1.0, 0.0] if leading else [0.0, 1.0]), [-leading / patches, 1 + leading / patches]
    mixing = {"own": [of_own], "mean": [of_mean], "own_and_mean": [of_own, of_mean]}[tower.pooling]
    return [
        modules.Transformer(str(folder), **_giving("image", "last_hidden_state", "token_embeddings")),
        modules.Pooling(width, ("cls", "mean")),
        _dense(modules, torch.kron(torch.tensor(mixing), torch.eye(width))),
    ]


def _head(modules: Any, head: nn.Module) -> list[nn.Module]:
    if isinstance(head, nn.Linear):
        return [_dense(modules, head.weight, head.bias)]
    if not isinstance(head, MlpHead):
        return []
    norm = modules.LayerNorm(head.in_features)
    norm.norm.load_state_dict(head.norm.state_dict())
    # The library has no parallel branch. Since gelu(x) - gelu(-x) = x, the direct one can pass the activation.
    weight = torch.cat([head.hidden.weight, head.direct.weight, -head.direct.weight])
    bias, same = torch.cat([head.hidden.bias, head.direct.bias, -head.direct.bias]), torch.eye(head.out_features)
    return [
        norm,
        _dense(modules, weight, bias, nn.GELU()),
        _dense(modules, torch.cat([head.output.weight, same, -same], 1)),
    ]


def _dense(modules: Any, weight: Tensor, bias: Tensor | None = None, activation: nn.Module | None = None) -> Any:
    return modules.Dense(weight.shape[1], len(weight), bias is not None, activation, weight, bias)
