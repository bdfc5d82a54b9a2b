"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: an image keeps its shape, and each of its tokens has a row and a column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from samestep.engine.data.dropout_masks import dropout_keys
from samestep.readers.image_text.chats import Message
from samestep.tasks.vlm.batches import Batch, Question
from samestep.tasks.vlm.chat import ChatModel
from samestep.tasks.vlm.formats import ChatFormat, Shown
from samestep.tasks.vlm.model import image_keys

QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_SHIFTS = ("time_shift", "row_shift", "column_shift")
_WIDEST = 200  # the aspect ratio beyond which the processor refuses an image


class QwenFormat(ChatFormat):
    def show(self, image: Image | Tensor, **settings: Any) -> Shown:
        if not isinstance(image, Tensor):
            size = [min(side, _WIDEST * min(image.size)) for side in image.size]
            return super().show(image.resize((size[0], size[1])), **settings)
        inputs = {"features": image[1:], "image_grid_thw": image[:1, :3].long()}
        return Shown(inputs, self.image_token * len(inputs["features"]), ("mm_token_type_ids",))

    def ask(self, messages: Sequence[Message], shown: Sequence[Shown], causal_turns: bool = False) -> Question:
        """With how far each token's three rotary positions are from its place in the sequence.

        transformers works them out on the device, with several host synchronisations for each image.
        """
        question = super().ask(messages, shown, causal_turns)
        shifts = np.zeros((3, len(question.ids)), int)
        end = 0
        for image in shown:
            rows, columns = (
                image.inputs["image_grid_thw"][0, 1:] // self.processor.image_processor.merge_size
            ).tolist()
            start = question.ids.index(self.processor.image_token_id, end)
            end = start + rows * columns
            shifts[:, start:end] += np.indices((1, rows, columns)).reshape(3, -1) - np.arange(rows * columns)
            shifts[:, end:] += max(rows, columns) - rows * columns  # the text goes on after the largest position
        question.per_token |= dict(zip(_SHIFTS, shifts.tolist(), strict=True))
        return question


class QwenModel(ChatModel):
    format_class = QwenFormat
    merges_images = True

    def image_features(self, batch: Batch) -> Tensor:
        """The tower's first axis is the patches of all images, so its dropout needs a key for each token."""
        grids, keys = batch["image_grid_thw"], image_keys(batch)
        if keys is not None:
            counts = self._token_counts(grids)
            keys = torch.cat([key ^ torch.arange(count) for key, count in zip(keys, counts, strict=True)])
        with dropout_keys("image", keys):
            return self._encode(batch["pixel_values"], grids)

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        places = batch.get("positions", torch.arange(embeddings.shape[1], device=embeddings.device))
        inputs = super().decoder_inputs(batch, embeddings, features)
        inputs["position_ids"] = places + torch.stack([batch[name] for name in _SHIFTS])  # [3, rows, tokens]
        if features is not None and (deeper := features.split(embeddings.shape[2], 1)[1:]):
            in_image = batch["input_ids"] == self.network.config.image_token_id
            inputs |= {"visual_pos_masks": in_image, "deepstack_visual_embeds": deeper}
        return inputs

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        return super().generate({name: batch[name] for name in batch if name not in _SHIFTS}, config, processors)

    def encoder_output(self, batch: Batch) -> Any:
        counts = self._token_counts(batch["image_grid_thw"])
        parts = batch["features"].split(self.decoder.config.hidden_size, 1)
        first, *deeper = (part.split(counts) for part in parts)
        if self.network.config.model_type != "qwen3_vl":
            return BaseModelOutputWithPooling(pooler_output=first)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=first, deepstack_features=deeper)

    def tower_without_projector(self) -> list[nn.Module]:
        """Qwen's projectors, which it calls mergers, lie inside its tower."""
        return [part for name, part in self.image_tower.named_children() if "merger" not in name]

    def set_dropout(self, rate: float) -> None:
        """The tower's attention has no rate in any configuration, and runs once a window, where no key follows it."""
        super().set_dropout(rate)
        for block in self.network.base_model.visual.blocks:
            block.attn.attention_dropout = 0.0

    @property
    def cached_tokens(self) -> int:
        pictures = self.processor.image_processor
        return int(pictures.size["longest_edge"] // (pictures.patch_size * pictures.merge_size) ** 2)

    def embed(self, pictures: Sequence[Image], device: torch.device) -> list[Tensor]:
        """Each image's own number of tokens, after one row that holds its grid."""
        rows = []
        for picture in pictures:
            inputs = self.format.show(picture).inputs
            grid = inputs["image_grid_thw"].to(device)
            tokens = self._encode(inputs["pixel_values"].to(device), grid).float()
            rows.append(torch.cat([nn.functional.pad(grid.float(), (0, tokens.shape[1] - 3)), tokens]))
        return rows

    def _encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        """[tokens, width]. Beside them lie the features that Qwen3-VL adds after each of its first layers."""
        output = self.network.get_image_features(pixel_values=patches, image_grid_thw=grids)
        parts = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.cat([torch.cat(images) for images in parts], 1)

    def _token_counts(self, grids: Tensor) -> list[int]:
        counts: list[int] = (grids.prod(1) // self.processor.image_processor.merge_size**2).tolist()
        return counts
