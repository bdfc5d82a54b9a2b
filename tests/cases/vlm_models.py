"""Tiny random vision-language models in the formats of the real ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from samestep.readers.image_text.schema.chats import text_message
from samestep.tasks.common.pretrained import save_model

CHAT_TEMPLATE = (
    "<bos>{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}<end>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
# As Qwen3's: it lists the tools, opens the last answer with its reasoning, and drops that of earlier questions.
TOOL_TEMPLATE = (
    "{% set asked = namespace(last=0) %}{% for turn in messages %}"
    "{% if turn.role == 'user' %}{% set asked.last = loop.index %}{% endif %}{% endfor %}"
    "{{ 'tools:' + tools | tojson + '\\n' if tools }}{% for turn in messages %}{{ turn.role }}:"
    "{% if turn.reasoning_content and loop.index > asked.last %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    "{{ '' + turn.content }}{% for call in turn.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}"
    "<eos>{{ '\\n' }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.3}
VISION = {**SIZES, "num_hidden_layers": 1, "image_size": 16}
TEXT = {**SIZES, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}


def picture(seed: int, size: tuple[int, int] = (24, 20)) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(size)


def about_one_image(format: Any, image: Any, text: str, history: Sequence[tuple[str, str]] = ()) -> Any:
    """The prompt in which the image opens the first user's turn. `history` has the (role, text) of earlier turns."""
    turns = [*history, ("user", text)]
    first = [role for role, _ in turns].index("user")
    messages = [text_message(role, said, int(place == first)) for place, (role, said) in enumerate(turns)]
    return format.ask(messages, [format.preprocess(image)])


def tokenizer(**settings: Any) -> Any:
    """One token a byte."""
    names = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", **settings
    )


def save_paligemma(folder: Path, version: int) -> Path:
    pictures = hf.SiglipImageProcessorPil(size={"height": 16, "width": 16}, image_seq_length=4)
    processor = hf.PaliGemmaProcessor(pictures, tokenizer())
    # Caps and a window small enough to matter.
    second = {
        "model_type": "gemma2",
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 1.0,
        "sliding_window": 9,
    }
    config = hf.PaliGemmaConfig(
        vision_config={**VISION, "model_type": "siglip_vision_model", "patch_size": 8, "vision_use_head": False},
        text_config={
            **TEXT,
            "vocab_size": len(processor.tokenizer),
            **(second if version == 2 else {"model_type": "gemma"}),
        },
        image_token_index=processor.image_token_id,
        projection_dim=16,
        hidden_size=16,
    )
    return save_random(folder, hf.PaliGemmaForConditionalGeneration, config, processor)


def save_smolvlm(folder: Path) -> Path:
    pictures = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    words = tokenizer()
    words.add_tokens(["<end>"], special_tokens=True)
    processor = hf.Idefics3Processor(pictures, words, image_seq_len=4, chat_template=CHAT_TEMPLATE)
    config = hf.Idefics3Config(
        vision_config={**VISION, "patch_size": 4},
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(words)},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    return save_random(folder, hf.Idefics3ForConditionalGeneration, config, processor)


def save_language_model(folder: Path, kind: str, template: str | None = None, **settings: Any) -> Path:
    words = tokenizer(chat_template=template)
    config = hf.AutoConfig.for_model(
        kind, **{**TEXT, "vocab_size": len(words), "bos_token_id": 2, "eos_token_id": 1, **settings}
    )
    return save_random(folder, hf.AutoModelForCausalLM.from_config, config, words)


def save_random(folder: Path, make: Any, config: Any, processor: Any) -> Path:
    torch.manual_seed(0)
    save_model(make(config), folder)
    processor.save_pretrained(folder)
    return folder
