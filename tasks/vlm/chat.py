"""Models that take an image inside a chat template, such as SmolVLM. Their own forward pass merges the two."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine.data.dropout_masks import dropout_keys, example_keys
from samestep.engine.data.seeding import derive_seed
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.formats import ChatFormat
from samestep.tasks.vlm.model import Batch, VisionLanguageModel
from samestep.utils.errors import UserError

_TILED = ("idefics3", "smolvlm")
_OURS = ("in_prompt", "answer_positions", "answer_ids", "features", "index")


class ChatModel(VisionLanguageModel):
    def __init__(self, network: Any, processor: Any) -> None:
        # A large JPEG may be decoded at a reduced size only when it is known how far it will be shrunk.
        size = processor.image_processor.size["longest_edge"] if network.config.model_type in _TILED else None
        super().__init__(network, ChatFormat(processor, size))
        self.processor = processor
        # Saved with the model, so that transformers alone also stops where a tuned answer ends.
        stops = network.generation_config.eos_token_id
        if self.format.stop not in (stops if isinstance(stops, list) else [stops]):
            network.generation_config.eos_token_id = self.format.stop

    def hidden(self, batch: Batch) -> Tensor:
        # Padding is on the right, where no real token looks. Without a mask, attention takes its fastest kernel.
        if "features" in batch:  # merged here: the model's own count of image tokens is a host synchronisation
            embeddings = self.network.get_input_embeddings()(batch["input_ids"])
            places = batch["input_ids"] == self.network.config.image_token_id
            merged = embeddings.masked_scatter(places[..., None], batch["features"].to(embeddings.dtype))
            output = self.decoder(inputs_embeds=merged, use_cache=False)
        else:
            inputs = _inputs(batch) | {"attention_mask": None}
            if self.network.config.model_type in _TILED and (keys := example_keys()) is not None:
                inputs["mm_encoder_outputs"] = {"image": self._encode_tiles(inputs, keys)}
            output = self.network.base_model(**inputs, use_cache=False)
        states: Tensor = output.last_hidden_state
        return states

    def _encode_tiles(self, inputs: Batch, keys: Tensor) -> Any:
        """The tower's first axis is the tiles that are not padding, so its dropout needs a key for each."""
        pixels, mask = inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask", None)
        tile_keys = torch.tensor([[derive_seed(key, tile) for tile in range(pixels.shape[1])] for key in keys.tolist()])
        with dropout_keys("image", tile_keys.to(pixels.device, non_blocking=True)[pixels.flatten(2).any(2)]):
            return self.network.get_image_features(pixel_values=pixels, pixel_attention_mask=mask)

    def generate(self, batch: Batch, config: Any) -> Tensor:
        inputs = _inputs(batch)
        if "features" in batch:
            tiles = list(batch["features"].split(self.processor.image_seq_len))
            inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=tiles)}
        ids: Tensor = self.network.generate(**inputs, generation_config=config)
        return ids

    def image_side(self) -> list[nn.Module]:
        """The tower and the connector, which makes the tower's output many times smaller."""
        return [module for module in self.network.base_model.children() if module is not self.decoder]

    @property
    def cached_tokens(self) -> int:
        """Room for the most tiles that an image can have, after one row that says how many this one has."""
        pictures = self.processor.image_processor
        side = -(-pictures.size["longest_edge"] // pictures.max_image_size["longest_edge"])
        tiles = side**2 + 1 if pictures.do_image_splitting and side > 1 else 1
        return int(1 + tiles * self.processor.image_seq_len)

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor:
        rows = []
        for picture in pictures:  # one at a time, since one may be 17 tiles
            inputs = self.processor.image_processor([[picture]], return_row_col_info=True, return_tensors="pt")
            grid = [int(inputs.pop(name)[0][0]) for name in ("rows", "cols")]
            (tokens,) = self.network.get_image_features(**inputs.to(device)).pooler_output
            rows.append(tokens.new_zeros(self.cached_tokens, tokens.shape[1]))
            rows[-1][0, :2], rows[-1][1 : 1 + len(tokens)] = tokens.new_tensor(grid), tokens
        return torch.stack(rows)

    def cache_key(self) -> str | None:
        if self.network.config.model_type not in _TILED:
            return None
        return f"tiles {[*map(model_digest, self.image_side())]} {self.processor.image_processor.to_json_string()}"


def set_image_size(config: Any, processor: Any, size: int) -> None:
    """Give images a longer side of `size`. The processor is saved with the model, so transformers does the same."""
    if config.model_type not in _TILED:
        raise UserError(f"--image_size does not apply to {config.model_type} models, which size images themselves.")
    pictures = processor.image_processor
    pictures.size["longest_edge"] = size
    if size < pictures.max_image_size["longest_edge"]:
        token = config.vision_config.patch_size * config.scale_factor
        if size % token:
            raise UserError(f"--image_size must be a multiple of {token}, the side of one of this model's tokens.")
        pictures.max_image_size = {"longest_edge": size}
        processor.image_seq_len = (size // token) ** 2


def _inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in _OURS}
