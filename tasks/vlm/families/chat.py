"""Models that take images inside a chat template.

A family that has no class of its own runs through its own forward pass, without sequence packing or the image cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import LogitsProcessorList

from samestep.engine.toolkit import internals
from samestep.tasks.common.attention import PRETRAINED_DECODER, packs_in_one_call, sequence_bounds, without_mask
from samestep.tasks.common.pretrained import model_digest
from samestep.tasks.vlm.data.batches import Batch, with_images
from samestep.tasks.vlm.data.formats import ChatFormat
from samestep.tasks.vlm.data.prompting import with_default_system
from samestep.tasks.vlm.families.masks import attends_in_full, can_pack, decoder_masks, kept_apart
from samestep.tasks.vlm.model import VisionLanguageModel, text_dropout
from samestep.utils.errors import UserError

T = TypeVar("T")
_OURS = (
    *("in_prompt", "positions", "owners", "segments", "features", "image_sources", "image_positions", "image_grids"),
    *("answer_positions", "answer_ids", "index", "examples", "has_filler"),
)


class ChatModel(VisionLanguageModel):
    format: ChatFormat
    format_class = ChatFormat
    # Whether the images' tokens are put in place here. The model's own way costs host synchronisations.
    merges_images = False

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(network, self.format_class(processor, None))
        self.processor = processor
        self.prompting.system = self.format.saved_system
        # Saved with the model, so that transformers alone also stops where a tuned answer ends.
        stops = network.generation_config.eos_token_id
        if self.format.stop not in (stops if isinstance(stops, list) else [stops]):
            network.generation_config.eos_token_id = self.format.stop
        if self.merges_images:
            self.format.feature_id = network.config.image_token_id
        config = self.decoder.config
        if self.shares_rows and attends_in_full(config) and internals.attention_of(config) == "sdpa":
            internals.set_attention(config, PRETRAINED_DECODER)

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
            embeddings = with_images(embeddings, features[..., : embeddings.shape[2]], batch)
        inputs = self.decoder_inputs(batch, embeddings, features)
        with text_dropout(batch):
            return self.decoder(inputs_embeds=embeddings, use_cache=False, **inputs)

    def decoder_inputs(self, batch: Batch, embeddings: Tensor, features: Tensor | None) -> dict[str, Any]:
        """What the decoder takes besides the embeddings."""
        config, device = self.decoder.config, embeddings.device
        needs_no_mask = internals.attention_of(config) == PRETRAINED_DECODER
        if "owners" not in batch:
            if needs_no_mask:
                return without_mask(device)
            return {"attention_mask": decoder_masks(config, embeddings, None)} if self.shares_rows else {}
        if needs_no_mask and packs_in_one_call(device):
            return {"position_ids": batch["positions"], **sequence_bounds(batch["segments"], device)}
        masks = kept_apart(decoder_masks(config, embeddings, None), batch["owners"])
        return {"attention_mask": masks, "position_ids": batch["positions"]}

    def image_features(self, batch: Batch) -> Tensor:
        """Where `merges_images`: the features of the batch's images, in the order of their tokens."""
        raise NotImplementedError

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
        raise NotImplementedError

    def limit_pixels(self, most: int) -> bool:
        """Other families than Qwen's use its processor too. That is saved, so transformers does the same."""
        pictures = self.processor.image_processor
        if not type(pictures).__name__.startswith("Qwen2VL"):
            return False
        check_one_token(most, pictures.patch_size * pictures.merge_size)
        # Its "edges" are areas. A small image is enlarged to whole tokens, which must not take it past the limit.
        pictures.size["longest_edge"] = most
        pictures.size["shortest_edge"] = min(pictures.size["shortest_edge"], most // 4)
        return True

    def image_side(self) -> list[nn.Module]:
        """The tower and the connector, which makes the tower's output many times smaller."""
        return [module for module in self.network.base_model.children() if module is not self.decoder]

    def cache_key(self) -> str | None:
        if not self.merges_images:
            return None
        config, pictures = self.network.config, self.processor.image_processor
        chosen = [getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")]
        # The class says whether Pillow or torchvision resizes.
        return f"{[*map(model_digest, self.image_side())]} {chosen} {type(pictures)} {pictures.to_json_string()}"


def in_groups(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Neighbours whose sizes add up to at most `most`. A larger item is a group by itself."""
    group: list[T] = []
    for item in items:
        if group and sum(map(size_of, [*group, item])) > most:
            yield group
            group = []
        group.append(item)
    yield group


def check_one_token(pixels: int, side: int) -> None:
    if pixels < side**2:
        raise UserError(f"--max_pixels is an area, and one token has {side**2}. For 512 x 512, pass 262144.")


def _inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in _OURS}
