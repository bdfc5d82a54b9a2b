"""Models that take images inside a chat template, such as SmolVLM.

A family that has no class of its own runs through its own forward pass, without sequence packing or the image cache.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.engine.data.dropout_masks import dropout_keys
from samestep.engine.data.seeding import derive_seed
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.batches import Batch
from samestep.tasks.vlm.formats import ChatFormat
from samestep.tasks.vlm.masks import can_pack, decoder_masks, kept_apart
from samestep.tasks.vlm.model import VisionLanguageModel, image_keys, text_dropout
from samestep.tasks.vlm.system import with_default_system
from samestep.utils.errors import UserError

_TILED = ("idefics3", "smolvlm")
_OURS = (
    *("in_prompt", "positions", "owners", "features", "image_sources", "image_positions"),
    *("answer_positions", "answer_ids", "index", "examples", "has_filler"),
)


class ChatModel(VisionLanguageModel):
    format: ChatFormat
    format_class = ChatFormat

    def __init__(self, network: Any, processor: Any) -> None:
        # A large JPEG may be decoded at a reduced size only when it is known how far it will be shrunk.
        size = processor.image_processor.size["longest_edge"] if network.config.model_type in _TILED else None
        super().__init__(network, self.format_class(processor, size))
        self.processor = processor
        self.prompting.system = self.format.saved_system
        # Saved with the model, so that transformers alone also stops where a tuned answer ends.
        stops = network.generation_config.eos_token_id
        if self.format.stop not in (stops if isinstance(stops, list) else [stops]):
            network.generation_config.eos_token_id = self.format.stop

    @property
    def merges_images(self) -> bool:
        """Whether the images' tokens are put in place here. The model's own way costs a host synchronisation."""
        return self.network.config.model_type in _TILED

    @property
    def shares_rows(self) -> bool:
        return self.merges_images and can_pack(self.decoder.config)

    def hidden(self, batch: Batch) -> Tensor:
        # Padding is on the right, where no real token looks. Without a mask, attention takes its fastest kernel.
        if self.merges_images:
            output = self._decode(batch)
        else:
            output = self.network.base_model(**_inputs(batch) | {"attention_mask": None}, use_cache=False)
        states: Tensor = output.last_hidden_state
        return states

    def _decode(self, batch: Batch) -> Any:
        embeddings, features = self.network.get_input_embeddings()(batch["input_ids"]), None
        if batch["image_sources"]:
            features = batch["features"] if "features" in batch else self.image_features(batch)
            places = batch["input_ids"] == self.network.config.image_token_id
            tokens = features[..., : embeddings.shape[2]].to(embeddings.dtype)
            embeddings = embeddings.masked_scatter(places[..., None], tokens)
        inputs = self.decoder_inputs(batch, embeddings, features)
        with text_dropout(batch):
            return self.decoder(inputs_embeds=embeddings, use_cache=False, **inputs)

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        """What the decoder takes besides the embeddings."""
        if "owners" not in batch:
            return {}
        masks = kept_apart(decoder_masks(self.decoder.config, embeddings, None), batch["owners"])
        return {"attention_mask": masks, "position_ids": batch["positions"]}

    def image_features(self, batch: Batch) -> Tensor:
        """The tower's first axis is the tiles that are not padding, so its dropout needs a key for each."""
        pixels, mask, keys = batch["pixel_values"], batch.get("pixel_attention_mask"), image_keys(batch)
        if keys is not None:
            keys = torch.tensor([[derive_seed(key, tile) for tile in range(pixels.shape[1])] for key in keys.tolist()])
            keys = keys.to(pixels.device, non_blocking=True)[pixels.flatten(2).any(2)]
        with dropout_keys("image", keys):
            output = self.network.get_image_features(pixel_values=pixels, pixel_attention_mask=mask)
        return torch.cat(output.pooler_output)

    def save_processor(self, folder: Path) -> None:
        """With a template that gives the system prompt by default, so that transformers alone asks as training did."""
        template = self.processor.chat_template
        if isinstance(template, str):
            self.processor.chat_template = with_default_system(template, self.prompting.system)
        try:
            self.processor.save_pretrained(folder)
        finally:
            self.processor.chat_template = template

    def generate(self, batch: Batch, config: Any, processors: Sequence[Any] = ()) -> Tensor:
        inputs = _inputs(batch)
        if "features" in batch:
            inputs["mm_encoder_outputs"] = {"image": self.encoder_output(batch)}
        ids: Tensor = self.network.generate(
            **inputs, generation_config=config, logits_processor=LogitsProcessorList(processors)
        )
        return ids

    def encoder_output(self, batch: Batch) -> Any:
        """The batch's cached features, as the model's `get_image_features` would give them."""
        return BaseModelOutputWithPooling(pooler_output=list(batch["features"].split(self.processor.image_seq_len)))

    def limit_pixels(self, most: int) -> bool:
        """The processor is saved with the model, so transformers does the same."""
        config, pictures = self.network.config, self.processor.image_processor
        if config.model_type in _TILED:
            token, tile = config.vision_config.patch_size * config.scale_factor, pictures.max_image_size["longest_edge"]
            _check_one_token(most, token)
            side = math.isqrt(most)  # an image is stretched to whole tiles
            self.format.image_size = min(side - side % (tile if side >= tile else token), pictures.size["longest_edge"])
            set_image_size(config, self.processor, self.format.image_size)
        elif type(pictures).__name__.startswith("Qwen2VL"):
            _check_one_token(most, pictures.patch_size * pictures.merge_size)
            # Its "edges" are areas. A small image is enlarged to whole tokens, which must not take it past the limit.
            pictures.size["longest_edge"] = most
            pictures.size["shortest_edge"] = min(pictures.size["shortest_edge"], most // 4)
        else:
            return False
        return True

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

    def embed(self, pictures: Sequence[Image], device: torch.device) -> Tensor | list[Tensor]:
        rows = []
        for picture in pictures:  # one at a time, since one may be 17 tiles
            inputs = self.processor.image_processor([[picture]], return_row_col_info=True, return_tensors="pt")
            grid = [int(inputs.pop(name)[0][0]) for name in ("rows", "cols")]
            (tokens,) = self.network.get_image_features(**inputs.to(device)).pooler_output
            rows.append(tokens.new_zeros(self.cached_tokens, tokens.shape[1]))
            rows[-1][0, :2], rows[-1][1 : 1 + len(tokens)] = tokens.new_tensor(grid), tokens
        return torch.stack(rows)

    def cache_key(self) -> str | None:
        if not self.merges_images:
            return None
        config, pictures = self.network.config, self.processor.image_processor
        chosen = [getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")]
        # The class says whether Pillow or torchvision resizes.
        return f"{[*map(model_digest, self.image_side())]} {chosen} {type(pictures)} {pictures.to_json_string()}"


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


def _check_one_token(pixels: int, side: int) -> None:
    if pixels < side**2:
        raise UserError(f"--max_pixels is an area, and one token has {side**2}. For 512 x 512, pass 262144.")


def _inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in _OURS}
