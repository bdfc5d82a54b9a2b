"""Two towers that learn to put an image and its text in the same place."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor, nn

from samestep.engine import Window, dropout_keys, gradient_cache
from samestep.engine.toolkit import Closure, full_float32, to_device
from samestep.tasks.common.dual_encoder.encoder import encode_pictures
from samestep.tasks.common.dual_encoder.objectives import BatchObjective, Rows, contrastive_loss, unit
from samestep.tasks.common.inference import Picture, autocast, batches, clean_texts
from samestep.tasks.common.objective import with_total
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import TextTower
from samestep.tasks.common.towers.unknown_text import refuse_unreadable

Batch = dict[str, Any]


class DualEncoder(nn.Module):
    """`encode_images` and `encode_texts` give unit vectors, and `logits` scores them against each other."""

    is_verified = True
    stays_sharded = True

    starts_trained: bool
    matryoshka_dims: tuple[int, ...] = ()  # the narrower widths that the loss also has
    precision = "no"  # of the `encode_` methods: no, bf16 or fp16
    # The `space_id` of the model whose vectors this one was taught to give. Any other training must set it to None.
    space: str | None = None

    def __init__(
        self,
        image_tower: ImageTower,
        text_tower: TextTower,
        image_head: nn.Module,
        text_head: nn.Module,
        loss: str = "infonce",
        scale: float = 1 / 0.07,
        bias: float = -10.0,
    ) -> None:
        super().__init__()
        self.image_tower, self.text_tower = image_tower, text_tower
        self.image_head, self.text_head = image_head, text_head
        self.loss, self.speedups = loss, True
        self.objectives: dict[str, BatchObjective] = {"contrastive_loss": contrastive_loss}
        # Of shape [1], because FSDP cannot shard a scalar.
        self.logit_scale = nn.Parameter(torch.tensor([math.log(scale)]))
        self.logit_bias = nn.Parameter(torch.tensor([bias]), requires_grad=loss == "sigmoid")
        # CLIP's limit of 100, unless the model starts above it, as SigLIP does.
        self.max_logit_scale = math.log(max(100.0, scale))

    def forward(self, batch: Batch, embed_only: bool = False) -> dict[str, Tensor]:
        """One row per image. A batch holds each distinct input once, as the tower's input or as its cached output."""
        # The texts come first, and so last in the backward pass. The host then launches their many small kernels while
        # a GPU is still busy with the images' large ones.
        texts = batch["text_features"] if "text_features" in batch else self.text_tower(batch["tokens"])
        with dropout_keys("image", batch.get("image_keys")):
            images = self._image_features(batch)
        rows: dict[str, Tensor] = {
            # Cached features go through the head row by row, so that its dropout treats equal rows apart.
            "images": unit(self.image_head(images[batch["image_rows"]])),
            "texts": unit(self.text_head(texts[batch["text_rows"]])),
            **{name: batch[name] for name in ("image_ids", "text_ids", "group_ids") if name in batch},
            "scale": self.scale(),
            "bias": self.logit_bias.clone(),
        }
        for kind, features, head in (("image", images, self.image_head), ("text", texts, self.text_head)):
            if (ids := batch.get(f"negative_{kind}_ids")) is not None:
                with dropout_keys(f"negative {kind}", ids.sum(1)):
                    rows[f"negative_{kind}s"] = unit(head(features[batch[f"negative_{kind}_rows"]]))
                rows[f"negative_{kind}_ids"] = ids
        return rows if embed_only else rows | self.losses(rows)

    def _image_features(self, batch: Batch) -> Tensor:
        if "image_states" in batch:
            return self.image_tower.finish(batch["image_states"], batch["image_depth"])
        features: Tensor = batch["image_features"] if "image_features" in batch else self.image_tower(batch["pixels"])
        return features

    @property
    def width(self) -> int:
        """Of the embeddings."""
        return getattr(self.image_head, "out_features", self.image_tower.width)

    @property
    def device(self) -> torch.device:
        return self.logit_scale.device

    @property
    def preprocessing(self) -> Preprocessing:
        return self.image_tower.preprocessing

    @property
    def tokenizer(self) -> Any:
        return self.text_tower.tokenizing.tokenizer

    def space_id(self) -> str:
        """What an index records. Stored indexes hold this digest, so it must never be computed in another way."""
        parts = [self.image_tower, self.text_tower, self.image_head, self.text_head]
        return self.space or model_digest(nn.ModuleList(parts))

    def image_key(self) -> str:
        return f"{self.image_tower.cache_key()} {model_digest(self.image_head)} {self.precision}"

    def text_key(self) -> str:
        return f"{self.text_tower.cache_key()} {model_digest(self.text_head)} {self.precision}"

    def count_work(self, batch: Batch) -> dict[str, int]:
        """What the towers are given, or else what their caches stand in for."""
        images = next(batch[name] for name in ("image_features", "image_states", "pixels") if name in batch)
        return {"images": len(images)} | ({"tokens": sum(batch["tokens"]["lengths"])} if "tokens" in batch else {})

    def scale(self) -> Tensor:
        """Clamped in value but not in gradient, so that a temperature at its limit can come back."""
        excess = self.logit_scale - self.logit_scale.clamp(0, self.max_logit_scale)
        return (self.logit_scale - excess.detach()).exp()

    def losses(self, rows: Rows, accelerator: Accelerator | None = None) -> dict[str, Tensor]:
        """The objectives' terms, and their sum as "loss". With an accelerator, the processes share the work.

        They must then all pass the same rows.
        """
        # The positive pairs' terms must cancel their part of the log-sum-exp, which they would not in TF32.
        with full_float32(rows["scale"].device):
            terms = {name: objective(self, rows, accelerator) for name, objective in self.objectives.items()}
        return with_total(terms)

    def begin_step(self, step: int, total_steps: int) -> None:
        if self.logit_scale.requires_grad:
            self.logit_scale.data.clamp_(0, self.max_logit_scale)

    def plan_window(self, window: Window) -> list[Closure]:
        return gradient_cache(
            window,
            embed=lambda batch: window.model(batch, embed_only=True),
            # Sharing the work would make the order of its sums depend on the number of processes.
            loss=lambda rows: self.losses(rows, None if window.is_bitwise else window.accelerator),
            shared=("scale", "bias"),
        )

    def compile_targets(self) -> list[nn.Module]:
        """The grouping by length stays outside: it is Python, and differs for each batch."""
        return [self.image_tower.model, self.text_tower.model]

    def encode_images(
        self, pictures: Picture | Iterable[Picture], batch_size: int = 32, num_workers: int | None = None
    ) -> Tensor:
        """[pictures, width], from paths, bytes, Pillow images or arrays. `num_workers` threads decode them ahead."""
        return encode_pictures(self, pictures, batch_size, num_workers)

    @torch.no_grad()
    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        """From [pictures, 3, height, width], as they are."""
        with autocast(self.precision, self.device):
            return unit(self.image_head(self.image_tower(torch.tensor(pixels, device=self.device))))

    @torch.no_grad()
    def encode_texts(self, texts: str | Iterable[str], batch_size: int = 256, allow_unknown: bool = False) -> Tensor:
        """[texts, width]. A text that the tokenizer cannot read is refused, unless `allow_unknown` is set."""
        cleaned = clean_texts(texts)
        if not allow_unknown:
            refuse_unreadable(self.text_tower.tokenizing.tokenizer, cleaned)
        tokens = map(self.text_tower.tokenizing, batches(cleaned, batch_size))
        with autocast(self.precision, self.device):
            features = [self.text_tower(to_device(batch, self.device)) for batch in tokens]
            return unit(self.text_head(torch.cat(features)))

    @torch.no_grad()
    def logits(self, images: Tensor, texts: Tensor) -> Tensor:
        """[images, texts]"""
        return self.scale() * images @ texts.T + (self.logit_bias if self.loss == "sigmoid" else 0)
