"""SmolVLM and Idefics3: an image is stretched to whole square tiles, each of which makes the same number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine import dropout_keys
from samestep.engine.toolkit import derive_seed, internals
from samestep.tasks.common.attention import PRETRAINED_TOWER
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.data.formats import ChatFormat, Shown
from samestep.tasks.vlm.families.chat import ChatModel, check_one_token, in_groups
from samestep.tasks.vlm.model import image_keys
from samestep.utils.errors import UserError

TILED = ("idefics3", "smolvlm")
_TILES_AT_ONCE = 32  # while the embedding cache is filled


class TiledFormat(ChatFormat):
    def __init__(self, processor: Any, image_size: int | None = None) -> None:
        # A large JPEG may be decoded at a reduced size only when it is known how far it will be shrunk.
        super().__init__(processor, image_size or processor.image_processor.size["longest_edge"])

    def show(self, image: Image | Tensor, **settings: Any) -> Shown:
        if isinstance(image, Tensor):
            rows, columns = image[0, :2].int().tolist()
            tiles = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
            return Shown({"features": image[1 : 1 + tiles.count(self.image_token)]}, tiles)
        shown = super().show(image, **settings)
        pixels = shown.inputs["pixel_values"]  # no tile has padding, so their mask is left out
        return replace(shown, inputs={"pixel_values": pixels}, grid=(pixels.shape[1],))

    def tokens_of(self, width: int, height: int) -> int:
        tiles, _, _ = self.processor.image_processor.get_number_of_image_patches(height, width, {})
        return int(max(tiles, 1) * self.processor.image_seq_len)


class TiledModel(ChatModel):
    format_class = TiledFormat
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
        states = model.vision_model(pixel_values=tiles.to(model.dtype), patch_attention_mask=everywhere.bool())
        features: Tensor = model.connector(states.last_hidden_state)
        return features

    def encoder_output(self, batch: Batch) -> Any:
        return BaseModelOutputWithPooling(pooler_output=list(batch["features"].split(self.processor.image_seq_len)))

    def limit_pixels(self, most: int) -> bool:
        """The processor is saved with the model, so transformers does the same."""
        config, pictures = self.network.config, self.processor.image_processor
        token, tile = config.vision_config.patch_size * config.scale_factor, pictures.max_image_size["longest_edge"]
        check_one_token(most, token)
        side = math.isqrt(most)
        self.format.image_size = min(side - side % (tile if side >= tile else token), pictures.size["longest_edge"])
        set_image_size(config, self.processor, self.format.image_size)
        return True

    @property
    def cached_tokens(self) -> int:
        """Room for the most tiles that an image can have, after one row that says how many this one has."""
        pictures = self.processor.image_processor
        side = -(-pictures.size["longest_edge"] // pictures.max_image_size["longest_edge"])
        tiles = side**2 + 1 if pictures.do_image_splitting and side > 1 else 1
        return int(1 + tiles * self.processor.image_seq_len)

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor:
        settings = {"return_row_col_info": True, "return_tensors": "pt"}
        prepared = (self.processor.image_processor([[picture]], **settings) for picture in pictures)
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
    if config.model_type not in TILED:
        raise UserError(f"--image_size does not apply to {config.model_type} models, which size images themselves.")
    pictures = processor.image_processor
    pictures.size["longest_edge"] = size
    if size < pictures.max_image_size["longest_edge"]:
        token = config.vision_config.patch_size * config.scale_factor
        if size % token:
            raise UserError(f"--image_size must be a multiple of {token}, the side of one of this model's tokens.")
        pictures.max_image_size = {"longest_edge": size}
        processor.image_seq_len = (size // token) ** 2
