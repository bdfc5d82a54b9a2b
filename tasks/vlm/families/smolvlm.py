"""SmolVLM and Idefics3: an image is stretched to whole square tiles, each of which makes the same number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine import dropout_keys
from samestep.engine.toolkit import derive_seed, internals
from samestep.tasks.common.attention import PRETRAINED_TOWER
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.tasks.vlm.data.batches import Batch, image_keys
from samestep.tasks.vlm.data.formats import ImageInputs
from samestep.tasks.vlm.families.chat import ChatFormat, ChatModel, check_one_token, in_groups
from samestep.utils.cores import choose_workers, map_ahead
from samestep.utils.errors import UserError

_TILES_AT_ONCE = 32  # while the embedding cache is filled
# Tiles travel as bytes, a quarter of their size in float32, and are normalised on the device. None has padding.
_AS_BYTES = {"do_rescale": False, "do_normalize": False, "do_pad": False}


class SmolVLMFormat(ChatFormat):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.image_size = processor.image_processor.size["longest_edge"]

    def preprocess(self, image: Image | Tensor, **settings: Any) -> ImageInputs:
        if isinstance(image, Tensor):
            rows, columns = image[0, :2].int().tolist()
            tiles = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            return ImageInputs({"features": image[1 : 1 + tiles.count(self.image_token)]}, tiles)
        preprocessed = super().preprocess(image, **_AS_BYTES, **settings)
        pixels = preprocessed.inputs["pixel_values"]
        return replace(preprocessed, inputs={"pixel_values": pixels}, grid=(pixels.shape[1],))

    def tokens_of(self, width: int, height: int) -> int:
        tiles, _, _ = self.processor.image_processor.get_number_of_image_patches(height, width, {})
        return int(max(tiles, 1) * self.processor.image_seq_len)


class SmolVLM(ChatModel):
    format_class = SmolVLMFormat
    merges_images = True

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, processor)
        # The tower would otherwise look for padding in its tiles, which costs a host synchronisation.
        internals.set_attention(self.image_tower.config, PRETRAINED_TOWER)
        allow_planned_attention(self.image_tower)

    def image_features(self, batch: Batch) -> Tensor:
        """The tower's first axis is the tiles, so its dropout needs a key for each."""
        pixels, keys = batch["pixel_values"], image_keys(batch)  # [images, the most tiles, 3, side, side]
        tiles = [(image, tile) for image, (count,) in enumerate(batch["image_grids"]) for tile in range(count)]
        if keys is not None:
            keys = torch.tensor([derive_seed(int(keys[image]), tile) for image, tile in tiles])
        real = torch.tensor([image * pixels.shape[1] + tile for image, tile in tiles])
        with dropout_keys("image", keys):
            return self._encode(pixels.flatten(0, 1).index_select(0, real.to(pixels.device, non_blocking=True)))

    def _encode(self, tiles: Tensor) -> Tensor:
        """[tiles, tokens, width]. The model's own way finds the padding on the device, and waits for the result."""
        model = self.network.base_model
        everywhere = tiles.new_ones(len(tiles), *(side // model.vision_model.patch_size for side in tiles.shape[2:]))
        states = model.vision_model(pixel_values=self._normalised(tiles), patch_attention_mask=everywhere.bool())
        features: Tensor = model.connector(states.last_hidden_state)
        return features

    def _normalised(self, pixels: Tensor) -> Tensor:
        settings = self.processor.image_processor
        values = pixels * (settings.rescale_factor if settings.do_rescale else 1.0)
        if settings.do_normalize:
            moments = torch.tensor([settings.image_mean, settings.image_std]).view(2, -1, 1, 1)
            mean, std = moments.to(pixels.device, non_blocking=True)
            values = values.sub_(mean).div_(std)
        return values.to(self.network.base_model.dtype)

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        if "pixel_values" in batch:
            batch = batch | {"features": self.image_features(batch).flatten(0, 1)}
            del batch["pixel_values"]
        return super().generate(batch, config, processors)

    def encoder_output(self, batch: Batch) -> Any:
        return BaseModelOutputWithPooling(pooler_output=list(batch["features"].split(self.processor.image_seq_len)))

    def set_image_size(self, size: int) -> None:
        set_image_size(self.network.config, self.processor, size)
        self.format.image_size = size

    def limit_pixels(self, most: int) -> None:
        config, sizing = self.network.config, self.processor.image_processor
        token, tile = config.vision_config.patch_size * config.scale_factor, sizing.max_image_size["longest_edge"]
        check_one_token(most, token)
        side = math.isqrt(most)
        side -= side % (tile if side >= tile else token)
        self.set_image_size(min(side, sizing.size["longest_edge"]))

    @property
    def cached_tokens(self) -> int:
        """Room for the most tiles that an image can have, after one row that says how many this one has."""
        sizing = self.processor.image_processor
        side = -(-sizing.size["longest_edge"] // sizing.max_image_size["longest_edge"])
        tiles = side**2 + 1 if sizing.do_image_splitting and side > 1 else 1
        return int(1 + tiles * self.processor.image_seq_len)

    def embed(self, images: Sequence[Image], device: torch.device) -> Tensor:
        prepare = partial(self.processor.image_processor, return_row_col_info=True, return_tensors="pt", **_AS_BYTES)
        # The processor takes longer over an image than a GPU's tower does, so there the spare cores share its work.
        prepared = map_ahead(lambda image: prepare([[image]]), images, choose_workers(None, device.type), 0)
        rows = []
        for group in in_groups(prepared, lambda inputs: inputs["pixel_values"].shape[1], _TILES_AT_ONCE):
            tiles = [inputs["pixel_values"][0] for inputs in group]
            features = self._encode(torch.cat(tiles).to(device)).cpu()
            for inputs, own in zip(group, features.split(list(map(len, tiles))), strict=True):
                tokens, row = own.flatten(0, 1), own.new_zeros(self.cached_tokens, own.shape[2])
                row[0, :2] = row.new_tensor([int(inputs[name][0][0]) for name in ("rows", "cols")])
                row[1 : 1 + len(tokens)] = tokens
                rows.append(row)
        return torch.stack(rows)


def set_image_size(config: Any, processor: Any, size: int) -> None:
    """Give images a longer side of `size`. The processor is saved with the model, so transformers does the same."""
    sizing = processor.image_processor
    sizing.size["longest_edge"] = size
    if size < sizing.max_image_size["longest_edge"]:
        token = config.vision_config.patch_size * config.scale_factor
        if size % token:
            raise UserError(f"--image_size must be a multiple of {token}, the side of one of this model's tokens.")
        sizing.max_image_size = {"longest_edge": size}
        processor.image_seq_len = (size // token) ** 2
