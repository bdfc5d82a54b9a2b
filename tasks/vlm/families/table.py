"""Which class runs a pretrained model. No other module looks at a vision-language model's type."""

from collections.abc import Container
from typing import Any

from transformers.models.auto import modeling_auto

from samestep.tasks.vlm.families.chat import ChatModel
from samestep.tasks.vlm.families.gemma3 import Gemma3
from samestep.tasks.vlm.families.llava import Llava
from samestep.tasks.vlm.families.paligemma import PaliGemma
from samestep.tasks.vlm.families.qwen import Qwen2VL, Qwen3VL, Qwen25VL
from samestep.tasks.vlm.families.smolvlm import SmolVLM
from samestep.tasks.vlm.families.text import TextModel
from samestep.tasks.vlm.model import VisionLanguageModel

# transformers also lists BERT, and the decoders of BART and Whisper, as causal language models.
_DECODERS = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES).difference(
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
)
# The `model_type`s of each family. A model gets the first row that has its type and whose class `accepts` it.
FAMILIES: list[tuple[Container[str], type[VisionLanguageModel]]] = [
    (["paligemma"], PaliGemma),
    (["idefics3", "smolvlm"], SmolVLM),
    (["qwen2_vl"], Qwen2VL),
    (["qwen2_5_vl"], Qwen25VL),
    (["qwen3_vl"], Qwen3VL),
    (["llava"], Llava),
    (["gemma3"], Gemma3),
    (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, ChatModel),
    (_DECODERS, TextModel),
]


def families_of(config: Any) -> list[type[VisionLanguageModel]]:
    return [family for model_types, family in FAMILIES if config.model_type in model_types]
