"""A pointer network: it scores each face that could come next, from that face's features and the decoder's state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModel

from samestep.engine import Evaluation
from samestep.tasks.mesh.decoder import PackedDecoder
from samestep.tasks.mesh.points.evaluation import score_reconstructions
from samestep.tasks.mesh.points.features import FACE_FEATURES, STEP_FEATURES


class PointsModel(PackedDecoder):
    metric_directions: Mapping[str, Literal["min", "max"]] = dict.fromkeys(
        ("loss", "perplexity", "chamfer", "hausdorff", "nearest_chamfer"), "min"
    )
    metric_names = tuple(metric_directions)

    def __init__(self, config: Any, max_faces: int, points: int) -> None:
        super().__init__(AutoModel, config, max_faces)
        self.points = points
        width = config.hidden_size
        self.face = nn.Sequential(nn.Linear(FACE_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.overall = nn.Linear(STEP_FEATURES, width)
        self.summary = nn.Linear(width, width)
        self.query = nn.Linear(width, width)
        self.score = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, bias=False))
        self.stop = nn.Linear(width, 1)

    def logits(self, batch: dict[str, Any]) -> Tensor:
        """[the packed row's steps, the shortlist and then stopping]"""
        faces, inputs = self._read(batch)
        states = self._decode_row(inputs, batch).last_hidden_state[0]
        return self._point(faces, states, batch["allowed"])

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

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        scores, _, _ = self._likelihood(evaluation)
        if math.isfinite(scores["loss"]):
            scores |= score_reconstructions(self, evaluation, self.training_meshes)
        return scores

    def export(self, folder: Path) -> None:
        self._save(folder, condition="points", points=self.points)
