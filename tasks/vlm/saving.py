"""Opening vision-language models: ours, transformers' own, and peft adapters."""

from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from safetensors.torch import load_file

from samestep.tasks.common.pretrained import load_config, load_model, load_pretrained
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.adapters import attach_adapter, base_of, is_adapter, merge_adapter
from samestep.tasks.vlm.data.formats import Prompting
from samestep.tasks.vlm.families.chat import ChatModel
from samestep.tasks.vlm.families.composite import PROJECTOR, Assembled
from samestep.tasks.vlm.families.llava import FixedSizeModel, has_fixed_size
from samestep.tasks.vlm.families.paligemma import PaliGemma
from samestep.tasks.vlm.families.processors import load_processor
from samestep.tasks.vlm.families.qwen import QWEN, QwenModel
from samestep.tasks.vlm.families.smolvlm import TILED, TiledModel, set_image_size
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.options import VlmOptions
from samestep.tasks.vlm.pointing import POINTER, Pointing
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.saved import MODEL_CONFIG, read_model_config, reading_model, saved_model


def open_model(name: str | Path, image_size: int | None = None, keep_adapter: bool = False) -> VisionLanguageModel:
    """A run folder, a saved model, a peft adapter, or a transformers model on the Hub or in a folder.

    An adapter is merged into its base model, unless `keep_adapter` leaves it apart for further training.
    """
    folder = saved_model(name)
    model = load(folder, image_size, keep_adapter) if folder else _load_pretrained_vlm(name, image_size, keep_adapter)
    if not isinstance(model, ChatModel) and image_size not in (None, model.format.image_size):
        raise UserError(f"{name} takes images of {model.format.image_size} pixels. Leave out --image_size.")
    return model


def load(folder: Path, image_size: int | None = None, keep_adapter: bool = False) -> VisionLanguageModel:
    card = read_model_config(folder, "vlm")
    model: VisionLanguageModel
    with reading_model(folder):
        if card["layout"] == "whole":
            model = _load_pretrained_vlm(folder, image_size, keep_adapter, card.get("trained_in_4bit", False))
        else:
            tower = ImageTower.load(folder / "image_tower")
            kind = Pointing if card.get("box_pointer") else Assembled
            model = kind(tower, *read_language_model(folder / "text_model"), card["image_grid"])
            if isinstance(model, Pointing):
                model.pointer.load_state_dict(load_file(folder / POINTER))
            model.projector.load_state_dict(load_file(folder / PROJECTOR))
        model.prompting = Prompting(**card["prompting"])
    return model


def resumed_model(args: VlmOptions) -> Path | None:
    """The saved model of the run that goes on. What a model learns from its data must stay as it is there."""
    folder = saved_model(args.checkpoint_dir) if args.resumes and not args.test_only else None
    return folder if folder and read_json(folder / MODEL_CONFIG).get("task") == "vlm" else None


def limit_pixels(model: VisionLanguageModel, most: int | None) -> str | None:
    """Apply --max_pixels. Returns a warning if it has no effect."""
    if most is None or model.limit_pixels(most):
        return None
    if tokens := model.format.image_tokens:
        return f"--max_pixels has no effect: this model resizes every image to one size, which makes {tokens} tokens."
    return f"--max_pixels has no effect on {model.network.config.model_type} models, whose processor sizes images."


def read_language_model(name: str | Path) -> tuple[Any, Any]:
    """A causal language model and its tokenizer."""
    config = load_pretrained(transformers.AutoConfig, name)
    kind = config.model_type
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"--text_model {name} is a {kind} model. Name a causal language model, such as GPT-2 or Gemma.")
    network = load_model(transformers.AutoModelForCausalLM, name)
    return network, load_pretrained(transformers.AutoTokenizer, name)


def _load_pretrained_vlm(
    name: str | Path, image_size: int | None, keep_adapter: bool, in_4bit: bool = False
) -> VisionLanguageModel:
    folder = Path(name).expanduser()
    base = base_of(folder) if is_adapter(folder) else name
    config = _load_gated_config(base)
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type} model, which does not write text about images. To train a new model "
            "that has it as a part, name it with --image_model or --text_model."
        )
    processor = load_processor(name if any(folder.glob("*processor_*.json")) else base, config)
    is_paligemma = config.model_type == "paligemma"
    if not is_paligemma and not getattr(processor, "chat_template", None):
        raise UserError(f"{name} is not PaliGemma and has no chat template. Name the model's instruction-tuned form.")
    if image_size is not None and not is_paligemma:
        set_image_size(config, processor, image_size)
    network = load_model(transformers.AutoModelForImageTextToText, base)
    is_merged = is_adapter(folder) and not keep_adapter
    if is_merged:
        network = merge_adapter(network, folder, in_4bit)
    elif is_adapter(folder):
        attach_adapter(network, folder)
    model = _family(config, processor)(network, processor)
    if not is_merged:  # peft cannot put one adapter on top of another
        local = Path(base).expanduser()
        model.base_model = str(local.absolute() if local.exists() else base)
    return model


def _family(config: Any, processor: Any) -> type[PaliGemma | ChatModel]:
    if config.model_type == "paligemma":
        return PaliGemma
    if config.model_type in QWEN:
        return QwenModel
    if config.model_type in TILED:
        return TiledModel
    return FixedSizeModel if has_fixed_size(config, processor) else ChatModel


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
