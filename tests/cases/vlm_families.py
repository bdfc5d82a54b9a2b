"""Tiny random Qwen2.5-VL, Qwen3-VL, Gemma 3 and LLaVA, with chat templates that write what the real ones do."""

from pathlib import Path
from typing import Any

import transformers as hf
from transformers.utils import is_torchvision_available

from samestep.tasks.vlm.families.processors import without_videos
from tests.cases.vlm_models import SIZES, TEXT, VISION, save_random, tokenizer

_QWEN = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# Qwen2.5-VL adds a system prompt to a chat that has none.
_QWEN_2_5 = "{{ '<|im_start|>system\nHelp.<|im_end|>\n' if messages[0].role != 'system' }}" + _QWEN
# Gemma has no system turn, so that text opens the first user's turn. Its roles must alternate.
_GEMMA = (
    "<bos>{% set has_system = messages[0].role == 'system' %}{% for turn in messages[has_system | int :] %}"
    "{{ raise_exception('The roles must alternate.') if (turn.role == 'user') != loop.index is odd }}"
    "<start_of_turn>{{ 'user' if turn.role == 'user' else 'model' }}\n"
    "{{ messages[0].content[0].text + '\n\n' if has_system and loop.first }}{% for part in turn.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}"
    "{% endfor %}<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)
# LLaVA 1.5 moves a turn's images to its start, leaves BOS to the tokenizer, and ends a turn with no token.
_LLAVA = (
    "{% for turn in messages %}{{ turn.role | upper + ': ' if turn.role != 'system' }}"
    "{% for part in turn.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def save_qwen2_5_vl(folder: Path) -> Path:
    # One block attends in windows of 2 x 2 tokens, and the other over the image.
    vision = {"window_size": 16, "fullatt_block_indexes": [1]}
    return _save_qwen(folder, hf.Qwen2_5_VLForConditionalGeneration, hf.Qwen2_5_VLProcessor, _QWEN_2_5, vision)


def save_qwen2_vl(folder: Path) -> Path:
    return _save_qwen(folder, hf.Qwen2VLForConditionalGeneration, hf.Qwen2VLProcessor, _QWEN_2_5, {"embed_dim": 16})


def save_qwen3_vl(folder: Path) -> Path:
    # DeepStack adds the output of both blocks to the decoder's two layers.
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return _save_qwen(folder, hf.Qwen3VLForConditionalGeneration, hf.Qwen3VLProcessor, _QWEN, vision)


def _save_qwen(folder: Path, network: Any, kind: Any, template: str, vision: dict[str, Any]) -> Path:
    """A token is 8 x 8 pixels, and an image has from 1 to 16."""
    words = tokenizer()
    words.add_tokens(["<|im_start|>", "<|im_end|>", *_QWEN_TOKENS.values()], special_tokens=True)
    pictures = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 1024}, patch_size=4)
    processor = without_videos(kind)(pictures, words, chat_template=template)
    processor.video_processor = {"video_processor_type": "Qwen2VLVideoProcessor", "patch_size": 4}
    sizes = {name: SIZES[name] for name in ("hidden_size", "intermediate_size", "initializer_range")}
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    config = network.config_class(
        vision_config={**sizes, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 16, **vision},
        text_config={**TEXT, "vocab_size": len(words), "rope_parameters": rope, "bos_token_id": 2, "eos_token_id": 1},
        **{name: words.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()},
    )
    return save_random(folder, network, config, processor)


def save_gemma3(folder: Path) -> Path:
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tokenizer(extra_special_tokens=marks, add_bos_token=True)
    words.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = hf.Gemma3Processor(pictures, words, chat_template=_GEMMA, image_seq_length=4)
    layers = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
    config = hf.Gemma3Config(
        vision_config={**VISION, "patch_size": 4, "vision_use_head": False},
        text_config={**TEXT, "vocab_size": len(words), **layers},
        mm_tokens_per_image=4,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
        initializer_range=0.3,
    )

    def make(config: Any) -> Any:
        network = hf.Gemma3ForConditionalGeneration(config)
        network.model.multi_modal_projector.mm_input_projection_weight.data.normal_()  # it starts at zero
        network.get_input_embeddings().weight.data /= 8  # or it would only repeat its last token
        return network

    return save_random(folder, make, config, processor)


def save_llava(folder: Path) -> Path:
    words = tokenizer(add_bos_token=True)
    words.add_tokens(["<image>"], special_tokens=True)
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = hf.LlavaProcessor(pictures, words, 8, "default", _LLAVA, num_additional_image_tokens=1)
    config = hf.LlavaConfig(
        # The features come from the last block but one, so the last has no gradient.
        vision_config={**VISION, "model_type": "clip_vision_model", "patch_size": 8, "num_hidden_layers": 2},
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(words), "bos_token_id": 2, "eos_token_id": 1},
        image_token_index=processor.image_token_id,
        image_seq_length=4,
    )
    return save_random(folder, hf.LlavaForConditionalGeneration, config, processor)


FAMILIES = {"qwen2_5_vl": save_qwen2_5_vl, "qwen3_vl": save_qwen3_vl, "gemma3": save_gemma3, "llava": save_llava}


def plain_processor(folder: Path) -> Any:
    """transformers' own. Where there is no torchvision, it lacks only its part for videos."""
    kind = hf.PROCESSOR_MAPPING[type(hf.AutoConfig.from_pretrained(folder))]
    return (hf.AutoProcessor if is_torchvision_available() else without_videos(kind)).from_pretrained(folder)
