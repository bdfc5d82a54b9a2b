"""Opening vision-language models: ours, transformers' own, and peft adapters."""

from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from samestep.tasks.common.image_tower import ImageTower
from samestep.tasks.common.pretrained import load_config, load_model, load_pretrained
from samestep.tasks.common.quantization import round_adapted
from samestep.tasks.vlm.assembled import PROJECTOR, Assembled
from samestep.tasks.vlm.chat import ChatModel, set_image_size
from samestep.tasks.vlm.formats import Prompting
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.paligemma import PaliGemma
from samestep.utils.errors import UserError, require
from samestep.utils.files import read_json
from samestep.utils.saved import read_card, reading_model, saved_model

ADAPTER = "adapter_config.json"


def open_model(name: str | Path, image_size: int | None = None) -> VisionLanguageModel:
    """A run folder, a saved model, a peft adapter, or a transformers model on the Hub or in a folder."""
    folder = saved_model(name)
    model = load(folder, image_size) if folder else _load_pretrained_vlm(name, image_size)
    if not isinstance(model, ChatModel) and image_size not in (None, model.format.image_size):
        raise UserError(f"{name} takes images of {model.format.image_size} pixels. Leave out --image_size.")
    return model


def load(folder: Path, image_size: int | None = None) -> VisionLanguageModel:
    card = read_card(folder, "vlm")
    model: VisionLanguageModel
    with reading_model(folder):
        if card["layout"] == "whole":
            model = _load_pretrained_vlm(folder, image_size, card.get("trained_in_4bit", False))
        else:
            tower = ImageTower.load(folder / "image_tower")
            model = Assembled(tower, *read_language_model(folder / "text_model"), card["image_grid"])
            model.projector.load_state_dict(load_file(folder / PROJECTOR))
        model.prompting = Prompting(**card["prompting"])
    return model


def read_language_model(name: str | Path) -> tuple[Any, Any]:
    """A causal language model and its tokenizer."""
    config = load_pretrained(transformers.AutoConfig, name)
    kind = config.model_type
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"--text_model {name} is a {kind} model. Name a causal language model, such as GPT-2 or Gemma.")
    network = load_model(transformers.AutoModelForCausalLM, name)
    return network, load_pretrained(transformers.AutoTokenizer, name)


def _load_pretrained_vlm(name: str | Path, image_size: int | None, in_4bit: bool = False) -> VisionLanguageModel:
    folder = Path(name).expanduser()
    is_adapter = (folder / ADAPTER).exists() and not (folder / "config.json").exists()
    base = _base_of(folder) if is_adapter else name
    config = _load_gated_config(base)
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type} model, which does not write text about images. To train a new model "
            "that has it as a part, name it with --image_model or --text_model."
        )
    processor = load_pretrained(transformers.AutoProcessor, name if any(folder.glob("*processor_*.json")) else base)
    is_paligemma = config.model_type == "paligemma"
    if not is_paligemma and not getattr(processor, "chat_template", None):
        raise UserError(f"{name} is not PaliGemma and has no chat template. Name the model's instruction-tuned form.")
    if image_size is not None and not is_paligemma:
        set_image_size(config, processor, image_size)
    network = load_model(transformers.AutoModelForImageTextToText, base)
    if is_adapter:
        peft = require("peft", "peft", f"The adapter in {name}")
        try:
            adapted = peft.PeftModel.from_pretrained(network, str(folder))
            if in_4bit:
                round_adapted(adapted)
            network = adapted.merge_and_unload().requires_grad_()
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(f"The adapter in {name} does not load onto {base}: {str(error)[:300]}") from None
        vars(network).pop("peft_config", None)
    model = (PaliGemma if is_paligemma else ChatModel)(network, processor)
    if not is_adapter:  # peft cannot put one adapter on top of another
        model.base_model = str(folder.absolute() if folder.exists() else name)
    return model


def _base_of(adapter: Path) -> str:
    config = read_json(adapter / ADAPTER)
    if config.get("megatron_config"):  # peft would import whichever module the file names
        raise UserError(f"{adapter} is an adapter for Megatron's layers. Name one for a transformers model.")
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or (Path(base).is_absolute() and not Path(base).exists()):
        raise UserError(f"The base model of {adapter} ({base}) is not there. Set base_model_name_or_path in {ADAPTER}.")
    return base


def _load_gated_config(name: str | Path) -> Any:
    try:
        return load_config(name)
    except UserError:
        if not str(name).lower().startswith("google/paligemma") or huggingface_hub.get_token():
            raise
        raise UserError(
            f"{name} is gated, and no Hugging Face token was found. Accept its licence at "
            f"https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
        ) from None
