"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: an image keeps its shape, and each of its tokens has a row and a column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import vision_utils
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from samestep.engine import dropout_keys
from samestep.engine.toolkit import internals, to_device
from samestep.readers.image_text.schema.chats import Message
from samestep.tasks.common.attention import PRETRAINED_TOWER, sequence_bounds
from samestep.tasks.vlm.data.batches import Batch, Prompt, image_keys, with_images
from samestep.tasks.vlm.data.formats import ImageInputs
from samestep.tasks.vlm.families.chat import ChatFormat, ChatModel, in_groups
from samestep.tasks.vlm.options import BoxFormat

_SHIFTS = ("time_shift", "row_shift", "column_shift")
_WIDEST = 200  # the aspect ratio beyond which the processor refuses an image
_PATCHES_AT_ONCE = 1 << 15  # while the embedding cache is filled


class QwenFormat(ChatFormat):
    def preprocess(self, image: Image | Tensor, **settings: Any) -> ImageInputs:
        if isinstance(image, Tensor):
            inputs = {"features": image[1:], "image_grid_thw": image[:1, :3].long()}
            preprocessed = ImageInputs(inputs, self.image_token * len(inputs["features"]), ("mm_token_type_ids",))
        else:
            preprocessed = super().preprocess(image.resize(_not_too_wide(*image.size)), **settings)
        return replace(preprocessed, grid=tuple(preprocessed.inputs["image_grid_thw"][0].tolist()))

    def tokens_of(self, width: int, height: int) -> int:
        sizing = self.processor.image_processor
        width, height = _not_too_wide(width, height)
        return int(sizing.get_number_of_image_patches(height, width, {}) // sizing.merge_size**2)

    def ask(
        self, messages: Sequence[Message], preprocessed: Sequence[ImageInputs], causal_turns: bool = False
    ) -> Prompt:
        """With how far each token's three rotary positions are from its place in the sequence.

        transformers works them out on the device, with several host synchronisations for each image.
        """
        prompt = super().ask(messages, preprocessed, causal_turns)
        shifts = np.zeros((3, len(prompt.ids)), int)
        end = 0
        for image in preprocessed:
            rows, columns = (side // self.processor.image_processor.merge_size for side in image.grid[1:])
            start = prompt.ids.index(self.processor.image_token_id, end)
            end = start + rows * columns
            shifts[:, start:end] += np.indices((1, rows, columns)).reshape(3, -1) - np.arange(rows * columns)
            shifts[:, end:] += max(rows, columns) - rows * columns  # the text goes on after the largest position
        prompt.per_token |= dict(zip(_SHIFTS, shifts.tolist(), strict=True))
        return prompt


def _not_too_wide(width: int, height: int) -> tuple[int, int]:
    return min(width, _WIDEST * height), min(height, _WIDEST * width)


class Qwen2VL(ChatModel):
    format_class = QwenFormat
    merges_images = True
    box_format: BoxFormat = "qwen2_vl"

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        internals.set_attention(self.image_tower.config, PRETRAINED_TOWER)

    @property
    def shares_rows(self) -> bool:
        return True

    def image_features(self, batch: Batch) -> Tensor:
        """The tower's first axis is the patches of all images, so its dropout needs a key for each token."""
        grids, keys = torch.tensor(batch["image_grids"]), image_keys(batch)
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
            # The model indexes its states with the mask, and a true one would cost host synchronisations.
            inputs["visual_pos_masks"] = torch.arange(len(embeddings), device=embeddings.device)
            nothing = torch.zeros_like(embeddings)
            inputs["deepstack_visual_embeds"] = [with_images(nothing, each, batch) for each in deeper]
        return inputs

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        return super().generate({name: batch[name] for name in batch if name not in _SHIFTS}, config, processors)

    def encoder_output(self, batch: Batch) -> Any:
        counts = self._token_counts(torch.tensor(batch["image_grids"]))
        parts = batch["features"].split(self.decoder.config.hidden_size, 1)
        first, *deeper = (part.split(counts) for part in parts)
        return BaseModelOutputWithDeepstackFeatures(pooler_output=first, deepstack_features=deeper or None)

    def tower_without_projector(self) -> list[nn.Module]:
        """Qwen's projectors, which it calls mergers, lie inside its tower."""
        return [part for name, part in self.image_tower.named_children() if "merger" not in name]

    def set_dropout(self, rate: float) -> None:
        """The tower's attention has no rate in any configuration, and its images and windows share one row."""
        super().set_dropout(rate)
        for block in self.network.base_model.visual.blocks:
            block.attn.attention_dropout = 0.0

    @property
    def cached_tokens(self) -> int:
        sizing = self.processor.image_processor
        return int(sizing.size["longest_edge"] // (sizing.patch_size * sizing.merge_size) ** 2)

    def embed(self, images: Sequence[Image], device: torch.device) -> list[Tensor]:
        """Each image's own number of tokens, after one row that holds its grid."""
        rows = []
        preprocessed = map(self.format.preprocess, images)
        for group in in_groups(preprocessed, lambda image: len(image.inputs["pixel_values"]), _PATCHES_AT_ONCE):
            grids = torch.tensor([image.grid for image in group])
            patches = torch.cat([image.inputs["pixel_values"] for image in group])
            features = self._encode(patches.to(device), grids).float().cpu()
            for grid, tokens in zip(grids, features.split(self._token_counts(grids)), strict=True):
                rows.append(torch.cat([nn.functional.pad(grid[None].float(), (0, tokens.shape[1] - 3)), tokens]))
        return rows

    def _encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        """[tokens, width]. Beside them lie the features that Qwen3-VL adds after each of its first layers."""
        layout = _tower_layout(self.image_tower, grids, patches.device)
        output = self.network.get_image_features(pixel_values=patches, image_grid_thw=grids, **layout)
        parts = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.cat([torch.cat(images) for images in parts], 1)

    def _token_counts(self, grids: Tensor) -> list[int]:
        counts: list[int] = (grids.prod(1) // self.processor.image_processor.merge_size**2).tolist()
        return counts


class Qwen25VL(Qwen2VL):
    box_format = "json_pixels"


class Qwen3VL(Qwen2VL):
    box_format = "json_1000"


def _tower_layout(tower: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
    """All that the tower works out from `grids`, done on the host. On a device it would wait for each result."""
    merge = tower.spatial_merge_size
    indices = {"position_ids": vision_utils.get_vision_position_ids(grids, merge)}
    bounds = {"": vision_utils.get_vision_cu_seqlens(grids)}
    if hasattr(tower, "window_size"):  # Qwen2.5-VL
        windows = vision_utils.get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
        indices["window_index"], bounds["window_"] = windows
    if hasattr(tower, "num_grid_per_side"):  # Qwen3-VL
        settings = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        interpolation = vision_utils.get_vision_interpolation_indices_and_weights(grids, *settings)
        indices["interp_indices"], indices["interp_weights"] = interpolation
    layout: dict[str, Any] = to_device(indices, device)
    for kind, offsets in bounds.items():
        packed = sequence_bounds(offsets.diff().tolist(), device)
        layout[f"cu_{kind}seqlens"], layout[f"max_{kind}seqlen"] = packed["cu_seq_lens_q"], packed["max_length_q"]
    return layout
