"""The contrastive model, with patches for pictures and EXIF for captions."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from samestep.engine import Evaluation
from samestep.engine.toolkit import full_float32
from samestep.tasks.common.dual_encoder.evaluation import RECALLS, embed_split, recalls
from samestep.tasks.common.dual_encoder.loss import Tiles, info_nce, plain_info_nce, tiles_pay
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.saving import save_towers
from samestep.tasks.common.inference import Picture, batches, decoded, undecoded
from samestep.tasks.exif import trace_net  # noqa: F401 (registers the small tower with AutoModel)
from samestep.tasks.exif.localization.metrics import same_photo_auc
from samestep.utils.cores import choose_workers, map_ahead
from samestep.utils.errors import UserError

_AGREEMENT_SCALE = 10.0


class ExifModel(DualEncoder):
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "loss": "min",
        **dict.fromkeys((*RECALLS, "same_photo_auc"), "max"),
    }
    metric_names = tuple(metric_directions)
    tags: tuple[str, ...] = ()  # those that its texts were written with
    agreement: float = 0.0  # the weight of the loss between patches

    def loss_of(self, rows: dict[str, Tensor], accelerator: Accelerator | None = None) -> Tensor:
        """Patches against texts and, with `agreement`, against each other: those of one photo are the positives."""
        loss = super().loss_of(rows, accelerator)
        if not self.agreement:
            return loss
        patches, tiles = rows["images"], Tiles(rows["image_ids"], rows["image_ids"], accelerator)
        with full_float32(patches.device):
            if self.speedups and tiles_pay(patches):
                between = info_nce(patches, patches, patches.new_full((), _AGREEMENT_SCALE), tiles)
            else:
                positive = tiles.positive(slice(None), slice(None)).to(patches.dtype)
                between = plain_info_nce(_AGREEMENT_SCALE * patches @ patches.T, positive)
        return loss + self.agreement * between

    def encode_patches(self, patches: NDArray[np.uint8]) -> Tensor:
        """From bytes of shape [patches, side, side, 3], or one such patch, to unit vectors."""
        patches = np.array(patches, ndmin=4)
        if patches.dtype != np.uint8 or patches.shape[3:] != (3,):
            raise UserError(f"Patches are uint8 [patches, side, side, 3], not {patches.dtype} {patches.shape}.")
        return self.encode_pixels(patches.transpose(0, 3, 1, 2)).cpu()

    def encode_images(
        self, pictures: Picture | Iterable[Picture], batch_size: int = 32, num_workers: int | None = None
    ) -> Tensor:
        """The mean direction of the patches that tile each photo. Resizing it would erase its camera's traces."""
        side, vectors = self.image_tower.preprocessing.height, []
        threads = choose_workers(num_workers, self.logit_scale.device.type)
        for picture in map_ahead(partial(decoded, shrink_to=None), undecoded(pictures), threads, ahead=threads):
            if min(picture.size) < side:
                raise UserError(f"A photo of {picture.width}x{picture.height} is smaller than a {side}-pixel patch.")
            corners = product(*(range(0, length - side + 1, side) for length in picture.size))
            patches = (np.asarray(picture.crop((x, y, x + side, y + side))) for x, y in corners)
            encoded = [self.encode_patches(np.stack(batch)) for batch in batches(patches, batch_size)]
            vectors.append(torch.cat(encoded).mean(0))
        return functional.normalize(torch.stack(vectors)).to(self.logit_scale.device)

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        """Each patch is a query and a candidate of its own."""
        rows, loss = embed_split(self, evaluation)
        by_photo = rows["images"].unflatten(0, (-1, evaluation.dataset.count)).cpu().numpy()
        rows["image_ids"] = torch.arange(len(rows["images"]), device=rows["images"].device)
        return {"loss": loss, "same_photo_auc": same_photo_auc(by_photo), **recalls(**rows)}

    def export(self, folder: Path) -> None:
        settings = {"tags": self.tags, "patch_size": self.image_tower.preprocessing.height}
        save_towers(self, folder, "exif", **settings, **({"agreement": self.agreement} if self.agreement else {}))
