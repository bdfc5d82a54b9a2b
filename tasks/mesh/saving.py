"""Opening a saved mesh model, or weights in MeshXL's checkpoint layout."""

from pathlib import Path

import torch
from transformers import AutoConfig, OPTConfig

from samestep.engine.toolkit import open_tensors, read_foreign_weights
from samestep.tasks.common.pretrained import load_pretrained
from samestep.tasks.mesh.conditioning import described_encoder
from samestep.tasks.mesh.model import SPECIAL_TOKENS, MeshModel
from samestep.tasks.mesh.options import MAX_FACES
from samestep.tasks.mesh.points.model import PointsModel
from samestep.tasks.mesh.tokenization.walks import PAD
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.saved import WEIGHTS, read_model_config, reading_model, saved_model

_MESHXL_HEADS = {768: 12, 1024: 16, 2048: 32}  # by width; the weights' shapes do not tell


def load(folder: Path) -> MeshModel | PointsModel:
    settings = read_model_config(folder, "mesh")
    model: MeshModel | PointsModel
    with reading_model(folder):
        config = load_pretrained(AutoConfig, folder)
        if settings.get("condition") == "points":
            model = PointsModel(config, settings["max_faces"], settings["points"])
        else:
            model = MeshModel(config, settings["encoding"], settings["max_faces"])
            if text := settings["text"]:
                model.add_conditioner(*described_encoder(folder / "text", text["frozen"]), text["queries"])
        model.load_state_dict(open_tensors(folder / WEIGHTS))
    return model.eval()


def open_model(path: Path) -> MeshModel:
    """A run folder, its model/ or best/, or a MeshXL checkpoint or the folder that holds one."""
    folder = saved_model(path)
    model = load(folder) if folder else _load_meshxl(path)
    if isinstance(model, PointsModel):
        raise UserError(
            f"{path} makes meshes from point clouds. Use it with samestep remesh, or train it with --condition points."
        )
    return model


def open_points_model(path: Path) -> PointsModel:
    folder = saved_model(path)
    model = load(folder) if folder else None
    if not isinstance(model, PointsModel):
        raise UserError(f"{path} was not trained on point clouds. Name a model trained with --condition points.")
    return model


def _load_meshxl(path: Path) -> MeshModel:
    """The decoder's shape is read off its weights, because the config.json beside them describes OPT for text."""
    file, named = read_foreign_weights(path)
    weights = {name.removeprefix("transformer."): value for name, value in named.items()}
    inner = {name.removeprefix("model.decoder."): value for name, value in weights.items()}
    if len(inner.get("embed_tokens.weight", ())) != PAD + 1 or "layers.0.fc1.weight" not in inner:
        raise UserError(
            f"{file} holds no MeshXL decoder (transformer.model.decoder.*, with {PAD + 1} tokens). "
            "For a samestep model, name its folder."
        )
    if extra := [name for name in weights if not name.startswith(("model.", "lm_head.", "tokenizer."))]:
        raise UserError(f"{file} holds more than a decoder ({extra[0]}). Only MeshXL's unconditional models load.")
    mlp_width, width = inner["layers.0.fc1.weight"].shape
    with reading_model(file):
        config = OPTConfig(
            vocab_size=PAD + 1,
            hidden_size=width,
            ffn_dim=mlp_width,
            word_embed_proj_dim=inner["embed_tokens.weight"].shape[1],
            num_hidden_layers=sum(name.endswith(".fc1.weight") for name in inner),
            num_attention_heads=_heads(file, width),
            max_position_embeddings=len(inner["embed_positions.weight"]) - 2,
            do_layer_norm_before="final_layer_norm.weight" in inner,
            tie_word_embeddings=torch.equal(
                weights.setdefault("lm_head.weight", inner["embed_tokens.weight"]), inner["embed_tokens.weight"]
            ),
            dropout=0.0,
            **SPECIAL_TOKENS,
        )
        model = MeshModel(config, "meshxl", min(MAX_FACES, (config.max_position_embeddings - 2) // 9))
        model.decoder.load_state_dict({k: v for k, v in weights.items() if not k.startswith("tokenizer.")})
    return model.eval()


def _heads(file: Path, width: int) -> int:
    if heads := read_json(file.with_name("config.json")).get("num_attention_heads") or _MESHXL_HEADS.get(width):
        return int(heads)
    raise UserError(f"{file} is not one of MeshXL's sizes. Put a config.json with num_attention_heads beside it.")
