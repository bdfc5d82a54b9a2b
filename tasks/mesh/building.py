"""The model that a run starts from: a new one, a saved one, or weights in MeshXL's checkpoint layout."""

from pathlib import Path
from typing import Any

from transformers import LlamaConfig, OPTConfig

from samestep.engine.toolkit import deferring_weights
from samestep.tasks.common.speedups import speed_up_layers
from samestep.tasks.mesh.conditioning import text_encoder
from samestep.tasks.mesh.model import SPECIAL_TOKENS, MeshModel
from samestep.tasks.mesh.options import DecoderOptions, MeshOptions
from samestep.tasks.mesh.points.model import PointsModel
from samestep.tasks.mesh.points.walk import AT_GATE
from samestep.tasks.mesh.saving import open_model, open_points_model
from samestep.tasks.mesh.tokenization.walks import WALKS

_MESHXL_POSITIONS = 8192


def build_model(args: MeshOptions, source: Path | None = None) -> MeshModel | PointsModel:
    with deferring_weights(args):
        model = _points_model(args, source) if args.condition == "points" else _token_model(args, source)
        model.max_faces = args.max_faces
        model.add_dropout(args.dropout)
        speed_up_layers(model, args.speedups)
        return model


def _token_model(args: MeshOptions, source: Path | None) -> MeshModel:
    model = open_model(source) if source else MeshModel(_config(args), args.tokenization, args.max_faces)
    model.starts_trained = source is not None and bool(model.prompter or not args.text_model)
    if args.text_model and not model.prompter and not args.test_only:
        model.add_conditioner(*text_encoder(args.text_model), args.text_queries)
    model.check_room(args.max_faces)
    return model


def _points_model(args: MeshOptions, source: Path | None) -> PointsModel:
    config = _config(args)
    # The decoder's only tokens are the slots, which say which corner of a face is next.
    config.update({"vocab_size": AT_GATE + 1, **dict.fromkeys(SPECIAL_TOKENS)})
    model = open_points_model(source) if source else PointsModel(config, args.max_faces, args.points)
    model.starts_trained, model.points = source is not None, args.points
    return model


def _config(args: DecoderOptions) -> Any:
    walk = WALKS[args.tokenization]
    longest = args.text_queries + walk.most_tokens_per_face * args.max_faces + 2  # with BOS and EOS
    shared = {
        "vocab_size": walk.vocabulary,
        "hidden_size": args.width,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.heads,
        "max_position_embeddings": max(_MESHXL_POSITIONS, longest),
        **SPECIAL_TOKENS,
    }
    if args.architecture == "opt":
        return OPTConfig(ffn_dim=round((args.mlp_ratio or 4) * args.width), dropout=0.0, **shared)
    return LlamaConfig(intermediate_size=round((args.mlp_ratio or 2) * args.width), **shared)
