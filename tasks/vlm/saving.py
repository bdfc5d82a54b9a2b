"""Opening vision-language models: ours, transformers' own, and peft adapters."""

from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors.torch import load_file

from samestep.tasks.common.pretrained import load_config, load_model
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.adapters import attach_adapter, base_of, is_adapter, merge_adapter
from samestep.tasks.vlm.data.prompting import Prompting
from samestep.tasks.vlm.families.composite import PROJECTOR, CompositeVLM, read_language_model
from samestep.tasks.vlm.families.pointer import POINTER, PointerVLM
from samestep.tasks.vlm.families.table import families_of
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.saved import MODEL_CONFIG, read_model_config, reading_model, saved_model


def open_model(name: str | Path, image_size: int | None = None, keep_adapter: bool = False) -> VisionLanguageModel:
    """A run folder, a saved model, a peft adapter, or a transformers model on the Hub or in a folder.

    An adapter is merged into its base model, unless `keep_adapter` leaves it apart for further training.
    """
    folder = saved_model(name)
    model = load(folder, keep_adapter) if folder else _load_pretrained_vlm(name, keep_adapter)
    if image_size is not None:
        model.set_image_size(image_size)
    return model


def load(folder: Path, keep_adapter: bool = False) -> VisionLanguageModel:
    config = read_model_config(folder, "vlm")
    model: VisionLanguageModel
    with reading_model(folder):
        if config["layout"] == "whole":
            model = _load_pretrained_vlm(folder, keep_adapter, config.get("trained_in_4bit", False))
        else:
            tower = ImageTower.load(folder / "image_tower")
            kind = PointerVLM if config.get("box_pointer") else CompositeVLM
            model = kind(tower, *read_language_model(folder / "text_model"), config["image_grid"])
            if isinstance(model, PointerVLM):
                model.pointer.load_state_dict(load_file(folder / POINTER))
            model.projector.load_state_dict(load_file(folder / PROJECTOR))
        model.prompting = Prompting(**config["prompting"])
    return model


def resumed_model(args: VlmOptions) -> Path | None:
    """The saved model of the run that goes on. What a model learns from its data must stay as it is there."""
    folder = saved_model(args.checkpoint_dir) if args.resumes and not args.test_only else None
    return folder if folder and read_json(folder / MODEL_CONFIG).get("task") == "vlm" else None


def _load_pretrained_vlm(name: str | Path, keep_adapter: bool, in_4bit: bool = False) -> VisionLanguageModel:
    folder = Path(name).expanduser()
    base = base_of(folder) if is_adapter(folder) else name
    config = _load_gated_config(base)
    families = families_of(config)
    if not families:
        raise UserError(
            f"{name} is a {config.model_type} model, which is neither a vision-language model nor a causal language "
            "model. To train a new model that has it as its image tower, name it with --image_model."
        )
    processor = families[0].load_processor(name if any(folder.glob(families[0].processor_files)) else base, config)
    family = next(each for each in families if each.accepts(config, processor))
    network = load_model(family.auto_class, base)
    is_merged = is_adapter(folder) and not keep_adapter
    if is_merged:
        network = merge_adapter(network, folder, in_4bit)
    elif is_adapter(folder):
        attach_adapter(network, folder)
    model = family(network, processor)
    if not is_merged:  # peft cannot put one adapter on top of another
        local = Path(base).expanduser()
        model.base_model = str(local.absolute() if local.exists() else base)
    return model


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
