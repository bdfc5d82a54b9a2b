"""A pointer network: it scores each face that could come next, from that face's features and the decoder's state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModel

from samestep.engine import dropout_keys
from samestep.tasks.common.attention import PACKED, sequence_bounds
from samestep.tasks.common.saving import save_weights
from samestep.tasks.mesh.data import IGNORED
from samestep.tasks.mesh.model import add_dropout
from samestep.tasks.mesh.points.evaluation import score_reconstructions
from samestep.tasks.mesh.points.features import FACE_FEATURES, STEP_FEATURES
from samestep.tasks.mesh.store import Meshes
from samestep.utils.saved import write_model_config


class PointsModel(nn.Module):
    starts_trained: bool
    metric_directions: Mapping[str, Literal["min", "max"]] = dict.fromkeys(
        ("loss", "perplexity", "chamfer", "hausdorff", "nearest_chamfer"), "min"
    )
    metric_names = tuple(metric_directions)
    stays_sharded = True

    def __init__(self, config: Any, max_faces: int, points: int) -> None:
        super().__init__()
        self.max_faces, self.points = max_faces, points
        self.decoder = AutoModel.from_config(
            config, attn_implementation=PACKED, dtype=torch.float32, trust_remote_code=False
        )
        width = config.hidden_size
        self.face = nn.Sequential(nn.Linear(FACE_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.overall = nn.Linear(STEP_FEATURES, width)
        self.summary = nn.Linear(width, width)
        self.query = nn.Linear(width, width)
        self.score = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))
        self.stop = nn.Linear(width, 1)
        self.training_meshes: Meshes | None = None  # the nearest of them is the baseline

    def add_dropout(self, share: float) -> None:
        add_dropout(self.decoder.layers, share)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"loss": cross_entropy(self.logits(batch), batch["targets"], ignore_index=IGNORED)}

    def count(self, batch: dict[str, Any]) -> int:
        return int(batch["token_count"])

    def count_work(self, batch: dict[str, Any]) -> dict[str, int]:
        return {"tokens": batch["token_count"], "faces": batch["face_count"]}

    def logits(self, batch: dict[str, Any]) -> Tensor:
        """[the packed row's steps, the shortlist and then stopping]"""
        faces, inputs = self._read(batch)
        bounds, positions = sequence_bounds(batch["lengths"], inputs.device), batch["positions"][None]
        with dropout_keys("mesh", positions=positions):
            output = self.decoder(inputs_embeds=inputs[None], position_ids=positions, use_cache=False, **bounds)
        return self._point(faces, output.last_hidden_state[0], batch["allowed"])

    def advance(self, steps: dict[str, Tensor], cache: Any) -> tuple[Tensor, Any]:
        """Read one step of each mesh after those in `cache`. Returns their logits, and the longer cache."""
        steps = {name: value.to(self.decoder.device) for name, value in steps.items()}
        faces, inputs = self._read(steps)
        output = self.decoder(inputs_embeds=inputs[:, None], cache=cache, use_cache=True)
        return self._point(faces, output.last_hidden_state[:, 0], steps["allowed"]), output.cache

    def _read(self, steps: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each offered face, [steps, shortlist, width], and the decoder's input, which sums them up."""
        slots = self.decoder.get_input_embeddings()(steps["slots"])
        overall = slots + self.overall(steps["overall"].to(slots.dtype))
        faces = self.face(steps["faces"].to(slots.dtype))
        hidden = ~steps["allowed"][:, :-1, None]
        return faces, overall + self.summary(faces.masked_fill(hidden, -3).amax(1))

    def _point(self, faces: Tensor, states: Tensor, allowed: Tensor) -> Tensor:
        scores = self.score(faces + self.query(states)[:, None])[..., 0]
        logits = torch.cat([scores, self.stop(states)], dim=1)
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(~allowed, -1e9)

    def evaluate(self, evaluation: Any) -> dict[str, float]:
        nats, tokens = torch.zeros((), device=self.decoder.device), 0
        for batch in evaluation:
            nats = nats + cross_entropy(self.logits(batch), batch["targets"], ignore_index=IGNORED, reduction="sum")
            tokens += batch["token_count"]
        total, count = evaluation.sum([nats, tokens])
        scores = {"loss": total / count, "perplexity": math.exp(min(total / count, 700))}
        if math.isfinite(total):
            scores |= score_reconstructions(self, evaluation, self.training_meshes)
        return scores

    def compile_targets(self) -> list[nn.Module]:
        return list(self.decoder.layers)

    def export(self, folder: Path) -> None:
        save_weights(self, folder)
        self.decoder.config.to_json_file(folder / "config.json")
        write_model_config(folder, "mesh", condition="points", max_faces=self.max_faces, points=self.points)
