"""The contrastive model, with patches for pictures and EXIF for captions."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.engine import Evaluation
from samestep.tasks.common.dual_encoder.evaluation import RECALLS, recalls
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.saving import save_towers
from samestep.tasks.exif import trace_net  # noqa: F401 (registers the small tower with AutoModel)
from samestep.tasks.exif.embedding import PatchEmbedder
from samestep.tasks.exif.metrics import same_photo_auc


class ExifModel(DualEncoder):
    metric_names = ("loss", *RECALLS, "same_photo_auc")
    tags: tuple[str, ...] = ()  # those that its texts were written with

    def encode_patches(self, patches: NDArray[np.uint8]) -> torch.Tensor:
        """From [patches, side, side, 3] to unit vectors. Unlike `encode_images`, this resizes nothing."""
        return torch.from_numpy(PatchEmbedder(self.image_tower, self.image_head)(patches))

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        """The whole split is one batch, in which each patch is a query and a candidate of its own."""
        names, device = ("images", "texts", "image_ids", "text_ids"), evaluation.accelerator.device
        records: list[tuple[np.ndarray, ...]] = []
        for batch in evaluation:
            outputs = self(batch, embed_only=True)
            by_photo = (outputs[name].unflatten(0, (len(batch["views"]), -1)).cpu().numpy() for name in names)
            records += zip(*by_photo, strict=True)
        columns = dict(zip(names, map(np.stack, zip(*evaluation.gather(records), strict=True)), strict=True))
        rows = {name: torch.from_numpy(each).flatten(0, 1).to(device) for name, each in columns.items()}
        with torch.autocast(device.type, enabled=False):
            loss = self.loss_of(rows | {"scale": self.scale(), "bias": self.logit_bias}, evaluation.accelerator)
            found = recalls(**rows | {"image_ids": torch.arange(len(rows["images"]), device=device)})
        return {"loss": float(loss), "same_photo_auc": same_photo_auc(columns["images"]), **found}

    def export(self, folder: Path) -> None:
        save_towers(self, folder, "exif", tags=self.tags, patch_size=self.image_tower.preprocessing.height)
