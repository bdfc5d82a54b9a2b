"""The contrastive model, with patches for images and EXIF for captions."""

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
from samestep.tasks.common.dual_encoder.evaluation import RECALLS, Ranking, embed_split
from samestep.tasks.common.dual_encoder.loss import Tiles
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.objectives import Rows, pairs_info_nce
from samestep.tasks.common.dual_encoder.saving import save_towers
from samestep.tasks.common.inference import Picture, batches, decoded, undecoded
from samestep.tasks.exif import trace_net  # noqa: F401 (registers the small tower with AutoModel)
from samestep.tasks.exif.metrics import same_photo_auc, same_photo_auc_of
from samestep.utils.cores import choose_workers, map_ahead
from samestep.utils.errors import UserError
from samestep.utils.uncertainty import SHARE

_AGREEMENT_SCALE = 10.0


def agreement_loss(model: "ExifModel", rows: Rows, accelerator: Accelerator | None) -> Tensor:
    """Patches against each other: those of one photo are the positives."""
    patches, tiles = rows["images"], Tiles(rows["image_ids"], rows["image_ids"], accelerator)
    scale = patches.new_full((), _AGREEMENT_SCALE)
    return model.agreement * pairs_info_nce(patches, patches, scale, tiles, model.speedups)


class ExifModel(DualEncoder):
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "loss": "min",
        **dict.fromkeys((*RECALLS, "same_photo_auc"), "max"),
    }
    metric_names = tuple(metric_directions)
    tags: tuple[str, ...] = ()  # those that its texts were written with
    agreement: float = 0.0  # the weight of the loss between patches

    def set_agreement(self, weight: float) -> None:
        self.agreement = weight
        self.objectives.pop("agreement_loss", None)
        if weight:
            self.objectives["agreement_loss"] = agreement_loss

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
        side, white, vectors = self.image_tower.preprocessing.height, self.image_tower.preprocessing.white, []
        threads = choose_workers(num_workers, self.logit_scale.device.type)
        read = partial(decoded, shrink_to=None, white=white)
        for picture in map_ahead(read, undecoded(pictures, white), threads, ahead=threads):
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
        photos, count = evaluation.dataset.examples, evaluation.dataset.count
        groups = rows["image_ids"].cpu().numpy()[::count]
        if getattr(evaluation.args, "hold_out", None) == "cameras":  # the scores then speak of new cameras
            order = np.argsort(photos.image_ids)
            groups = photos.camera_ids[order[photos.image_ids[order].searchsorted(groups)]]
        rows["image_ids"] = torch.arange(len(rows["images"]), device=rows["images"].device)
        ranking, uncertainty = Ranking.of(**rows), evaluation.uncertainty
        auc_of = same_photo_auc_of(by_photo)
        uncertainty.add_statistics(lambda kept: {"same_photo_auc": auc_of(kept)}, groups, {"same_photo_auc": SHARE})
        uncertainty.chance["same_photo_auc"] = 0.5
        ranking.add_intervals(uncertainty, np.repeat(groups, count))
        return {"loss": loss, "same_photo_auc": same_photo_auc(by_photo), **ranking.recalls()}

    def export(self, folder: Path) -> None:
        settings = {"tags": self.tags, "patch_size": self.image_tower.preprocessing.height}
        save_towers(self, folder, "exif", **settings, **({"agreement": self.agreement} if self.agreement else {}))
