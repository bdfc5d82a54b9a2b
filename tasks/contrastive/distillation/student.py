"""A contrastive model that learns a teacher's embeddings. It is saved as an ordinary one."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from samestep.engine import Evaluation, Window, dropout_keys, weighted_mean
from samestep.engine.toolkit import Closure
from samestep.tasks.common.dual_encoder.evaluation import RECALLS, distinct_rows
from samestep.tasks.common.dual_encoder.model import Batch
from samestep.tasks.common.dual_encoder.objectives import Rows, unit
from samestep.tasks.contrastive.comparison.neighbours import kept_nearest
from samestep.tasks.contrastive.distillation.inputs import TOWERS
from samestep.tasks.contrastive.distillation.objectives import feature_loss
from samestep.tasks.contrastive.evaluation import score_retrieval
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.uncertainty import SHARE

AGREEMENTS = tuple(f"{tower}_agreement" for tower in TOWERS)
_IDS = ("image_ids", "text_ids", "group_ids")


class Student(ContrastiveModel):
    starts_trained = True
    needs_whole_batch = False  # whether a term compares the examples with each other

    @classmethod
    def of(cls, model: ContrastiveModel) -> "Student":
        """With the same parts and settings."""
        student = cls.__new__(cls)
        vars(student).update(vars(model))
        return student

    @property
    def metric_directions(self) -> Mapping[str, Literal["min", "max"]]:
        return {"loss": "min", **dict.fromkeys((*AGREEMENTS, *RECALLS), "max")}

    def forward(self, batch: Batch, embed_only: bool = False) -> dict[str, Tensor]:
        """A tower that does not learn is the teacher's, and so need not run."""
        rows = {name: each for name, each in batch.items() if name in _IDS or name.startswith("teacher_")}
        rows |= {name.removeprefix("teacher_"): each for name, each in rows.items() if name.startswith("teacher_")}
        if "pixels" in batch:
            with dropout_keys("image", batch["image_keys"]):
                features = self.image_tower(batch["pixels"])
            rows["images"] = unit(self.image_head(features[batch["image_rows"]]))
        if "tokens" in batch:
            rows["texts"] = unit(self.text_head(self.text_tower(batch["tokens"])[batch["text_rows"]]))
        rows |= {"scale": self.scale(), "bias": self.logit_bias.clone()}
        return rows if embed_only else self.losses(rows)

    def count_work(self, batch: Batch) -> dict[str, int]:
        images = {"images": len(batch["pixels"])} if "pixels" in batch else {}
        return images | ({"tokens": sum(batch["tokens"]["lengths"])} if "tokens" in batch else {})

    def plan_window(self, window: Window) -> list[Closure]:
        return super().plan_window(window) if self.needs_whole_batch else weighted_mean(window)

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        """The loss is that of the features alone, which does not grow with the split."""
        lessons, rows = evaluation.dataset, self._embed_split(evaluation)
        scores = {"loss": sum(float(feature_loss(tower, self, rows, None)) for tower in lessons.learning)}
        for tower in lessons.learning:
            first, _ = distinct_rows(rows[f"{tower}_ids"])
            hits = kept_nearest(rows[f"teacher_{tower}s"][first], rows[f"{tower}s"][first]).cpu().numpy()
            scores[f"{tower}_agreement"] = float(hits.mean())
            evaluation.uncertainty.add_mean(f"{tower}_agreement", hits, limits=SHARE)
        if lessons.as_pairs:
            pairs = {name: rows[name] for name in ("images", "texts", *_IDS) if name in rows}
            is_complete = len(rows["images"]) == len(lessons)
            groups = lessons.inputs.examples.draws if is_complete else rows["image_ids"].cpu().numpy()
            scores |= score_retrieval(pairs, groups, evaluation.uncertainty, ())[0]
        return scores

    def _embed_split(self, evaluation: Evaluation) -> Rows:
        records: list[dict[str, Any]] = []
        for batch in evaluation:
            outputs = self(batch, embed_only=True)
            columns = {name: each.cpu().numpy() for name, each in outputs.items() if name not in ("scale", "bias")}
            records += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        gathered, device = evaluation.gather(records), evaluation.accelerator.device
        return {name: torch.from_numpy(np.stack([each[name] for each in gathered])).to(device) for name in gathered[0]}
