"""Models that take an image inside a chat template, such as SmolVLM. Their own forward pass merges the two."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.formats import ChatFormat
from samestep.tasks.vlm.model import Answerer, Batch
from samestep.utils.errors import UserError

_TILED = ("idefics3", "smolvlm")
_OURS = ("in_prompt", "answer_positions", "answer_ids", "features", "index")


class ChatModel(Answerer):
    def __init__(self, network: Any, processor: Any) -> None:
        self.one_tile = network.config.model_type in _TILED and not _splits(processor.image_processor)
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
        inputs = _inputs(batch) | {"attention_mask": None}
        states: Tensor = self.network.base_model(**inputs, use_cache=False).last_hidden_state
        return states

    def generate(self, batch: Batch, config: Any) -> Tensor:
        ids: Tensor = self.network.generate(**_inputs(batch), generation_config=config)
        return ids

    def image_side(self) -> list[nn.Module]:
        """The tower and the connector, which makes the tower's output many times smaller."""
        return [module for module in self.network.base_model.children() if module is not self.decoder]

    def image_features(self, batch: Batch) -> Tensor:
        output = self.network.get_image_features(batch["pixel_values"], batch.get("pixel_attention_mask"))
        return torch.stack(list(output.pooler_output))

    def cache_key(self) -> str | None:
        if not self.one_tile:
            return None
        return f"chat {[*map(model_digest, self.image_side())]} {self.processor.image_processor.to_json_string()}"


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


def _splits(pictures: Any) -> bool:
    return bool(pictures.do_image_splitting and pictures.size["longest_edge"] > pictures.max_image_size["longest_edge"])


def _inputs(batch: Batch) -> Batch:
    inputs = {name: value for name, value in batch.items() if name not in _OURS}
    if "features" in batch:
        inputs["mm_encoder_outputs"] = {"image": BaseModelOutputWithPooling(pooler_output=list(batch["features"]))}
    return inputs
