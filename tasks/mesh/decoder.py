"""What both mesh models are: a transformers decoder over a packed row, with one choice to predict at each position."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine import Evaluation, dropout_keys
from samestep.engine.toolkit import save_weights
from samestep.tasks.common.attention import PACKED, sequence_bounds
from samestep.tasks.common.likelihood import add_token_loss, perplexity
from samestep.tasks.mesh.data import IGNORED
from samestep.tasks.mesh.store import Meshes
from samestep.utils.saved import write_model_config


class PackedDecoder(nn.Module):
    starts_trained: bool
    is_verified = True
    stays_sharded = True

    def __init__(self, auto_class: Any, config: Any, max_faces: int) -> None:
        super().__init__()
        self.decoder = auto_class.from_config(
            config, attn_implementation=PACKED, dtype=torch.float32, trust_remote_code=False
        )
        self.max_faces = max_faces
        self.training_meshes: Meshes | None = None  # evaluation compares the model's own meshes with these

    def logits(self, batch: dict[str, Any]) -> Tensor:
        """[the packed row's positions, choices]"""
        raise NotImplementedError

    def forward(self, batch: dict[str, Any], by_position: bool = False) -> dict[str, Tensor]:
        logits = self.logits(batch)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        reduction = "none" if by_position else "mean"
        return {"loss": functional.cross_entropy(logits, batch["targets"], ignore_index=IGNORED, reduction=reduction)}

    def count(self, batch: dict[str, Any]) -> int:
        return int(batch["token_count"])

    def count_work(self, batch: dict[str, Any]) -> dict[str, int]:
        return {"tokens": batch["token_count"], "faces": batch["face_count"]}

    def compile_targets(self) -> list[Any]:
        return list(self.decoder.get_decoder().layers)

    def add_dropout(self, share: float) -> None:
        """OPT's kind of dropout, for Llama too."""
        for block in self.compile_targets():
            if hasattr(block, "dropout"):
                block.dropout = share
            elif share:
                block.self_attn.o_proj.register_forward_hook(partial(_drop, share))
                block.mlp.down_proj.register_forward_hook(partial(_drop, share))

    def _decode_row(self, inputs: Tensor, batch: dict[str, Any]) -> Any:
        """The decoder's output for [positions, width]. No mesh attends to another."""
        bounds = sequence_bounds(batch["lengths"], inputs.device)
        positions = batch["positions"][None]
        with dropout_keys("mesh", positions=positions):
            return self.decoder(inputs_embeds=inputs[None], position_ids=positions, use_cache=False, **bounds)

    def _likelihood(self, evaluation: Evaluation) -> tuple[dict[str, float], np.ndarray, float]:
        """The loss and the perplexity, and then each mesh's bits, and the faces of all."""
        parts, sizes, faces = [], [], 0
        for batch, _, size in evaluation.micro_batches():
            if size:
                parts.append(torch.stack([self(batch, by_position=True)["loss"], batch["targets"] != IGNORED]))
                sizes.append((batch["lengths"], size))  # after the meshes comes any padding
                faces += batch["face_count"]
        records = [
            mesh.double().sum(1).tolist()
            for part, (lengths, size) in zip(parts, sizes, strict=True)
            for mesh in part.cpu().split(lengths, dim=1)[:size]
        ]
        nats, tokens = np.array(evaluation.gather(records)).T
        add_token_loss(evaluation.uncertainty, nats, tokens)
        mean, (all_faces,) = float(nats.sum() / tokens.sum()), evaluation.sum([faces])
        return {"loss": mean, "perplexity": perplexity(mean)}, nats / math.log(2), all_faces

    def _save(self, folder: Path, **settings: Any) -> None:
        save_weights(self, folder)
        self.decoder.config.to_json_file(folder / "config.json")
        write_model_config(folder, "mesh", max_faces=self.max_faces, **settings)


def _drop(share: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    # Looked up at each call: the engine replaces an imported name only in the module of the model's own class.
    return functional.dropout(output, share, module.training)
