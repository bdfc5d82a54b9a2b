"""Vision-language models on disk. A whole model keeps transformers' layout, and a new one has a folder a part."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from samestep.tasks.common.image_tower import ImageTower
from samestep.tasks.common.lora import has_lora, merged_weights, save_adapter
from samestep.tasks.common.pretrained import load_model, load_pretrained, save_model
from samestep.tasks.vlm.assembled import Assembled
from samestep.tasks.vlm.chat import ChatModel, set_image_size
from samestep.tasks.vlm.formats import Prompting
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.paligemma import PaliGemma
from samestep.utils.errors import UserError, require
from samestep.utils.saved import find_model, read_card, saved_model, write_card

PROJECTOR, ADAPTER = "projector.safetensors", "adapter_config.json"


def save(model: VisionLanguageModel, folder: Path) -> None:
    prompting = asdict(model.prompting)
    if isinstance(model, Assembled):
        model.tower.save(folder / "image_tower")
        save_model(model.network, folder / "text_model", merged_weights(model.network))
        model.format.tokenizer.save_pretrained(folder / "text_model")
        save_file(model.projector.state_dict(), folder / PROJECTOR)
        write_card(folder, "vlm", layout="parts", image_grid=model.grid, prompting=prompting)
        return
    places = [folder]
    if model.merge_lora:
        save_model(model.network, folder, merged_weights(model.network))
    if has_lora(model.network) and model.base_model is not None:
        places += [folder / "adapter"] if model.merge_lora else []
        save_adapter(model.network, places[-1], model.base_model)
    for place in places:
        model.processor.save_pretrained(place)
        write_card(place, "vlm", layout="whole", prompting=prompting)


def open_model(name: str | Path, image_size: int | None = None) -> VisionLanguageModel:
    """A run folder, a saved model, a peft adapter, or a transformers model on the Hub or in a folder."""
    path = Path(name).expanduser()
    foreign = not path.exists() or any((path / each).exists() for each in ("config.json", ADAPTER))
    is_ours = saved_model(path) is not None or not foreign
    model = load(find_model(path), image_size) if is_ours else _read_whole(name, image_size)
    if not isinstance(model, ChatModel) and image_size not in (None, model.format.image_size):
        raise UserError(f"{name} takes images of {model.format.image_size} pixels. Leave out --image_size.")
    return model


def load(folder: Path, image_size: int | None = None) -> VisionLanguageModel:
    card = read_card(folder, "vlm")
    model: VisionLanguageModel
    try:
        if card["layout"] == "whole":
            model = _read_whole(folder, image_size)
        else:
            tower = ImageTower.load(folder / "image_tower")
            model = Assembled(tower, *read_language_model(folder / "text_model"), card["image_grid"])
            model.projector.load_state_dict(load_file(folder / PROJECTOR))
        model.prompting = Prompting(**card["prompting"])
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{folder} is not a whole saved model ({cause}). Copy the folder again.") from None
    return model


def read_language_model(name: str | Path) -> tuple[Any, Any]:
    """A causal language model and its tokenizer."""
    config = load_pretrained(transformers.AutoConfig, name)
    kind = config.model_type
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"--text_model {name} is a {kind} model. Name a causal language model, such as GPT-2 or Gemma.")
    network = load_model(transformers.AutoModelForCausalLM, name)
    return network, load_pretrained(transformers.AutoTokenizer, name)


def _read_whole(name: str | Path, image_size: int | None) -> VisionLanguageModel:
    folder = Path(name).expanduser()
    is_adapter = (folder / ADAPTER).exists() and not (folder / "config.json").exists()
    base = _base_of(folder) if is_adapter else name
    config = _read_config(base)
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
            network = peft.PeftModel.from_pretrained(network, str(folder)).merge_and_unload().requires_grad_()
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(f"The adapter in {name} does not load onto {base}: {str(error)[:300]}") from None
        vars(network).pop("peft_config", None)
    model = (PaliGemma if is_paligemma else ChatModel)(network, processor)
    if not is_adapter:  # peft cannot put one adapter on top of another
        model.base_model = str(folder.absolute() if folder.exists() else name)
    return model


def _base_of(adapter: Path) -> str:
    try:
        base = json.loads((adapter / ADAPTER).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        base = None
    if not isinstance(base, str) or (Path(base).is_absolute() and not Path(base).exists()):
        raise UserError(f"The base model of {adapter} ({base}) is not there. Set base_model_name_or_path in {ADAPTER}.")
    return base


def _read_config(name: str | Path) -> Any:
    try:
        return load_pretrained(transformers.AutoConfig, name)
    except UserError:
        if not str(name).lower().startswith("google/paligemma") or huggingface_hub.get_token():
            raise
        raise UserError(
            f"{name} is gated, and no Hugging Face token was found. Accept its licence at "
            f"https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
        ) from None
