"""Reading an open_clip model into two towers, and writing them in open_clip's own layout."""

import copy
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.engine.toolkit import reading_foreign_weights, write_tensors
from samestep.readers.images.depth import Levels
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.pretrained import load_config
from samestep.tasks.contrastive.open_clip.inputs import open_tokenizer, write_config
from samestep.tasks.contrastive.open_clip.source import WEIGHTS, Config, Source, find_source, library, quiet_open_clip
from samestep.tasks.contrastive.open_clip.towers import TEXT_CONFIG, OpenClipImageTower, OpenClipTextTower
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.memory import is_out_of_memory
from samestep.utils.text.terminal import say

_OTHER_FAMILIES = {"coca": "CoCa", "mammut": "MaMMUT", "clap": "CLAP", "genlip": "GenLIP", "genlap": "GenLAP"}


@dataclass
class Parts:
    image: OpenClipImageTower
    text: OpenClipTextTower
    logit_scale: float  # its logarithm
    logit_bias: float | None


def read_model(
    name: str | Path, arch: str | None = None, max_length: int | None = None, image_size: int | None = None
) -> Parts:
    """At another `image_size`, open_clip resizes the positions of its own ViT as it loads them."""
    source = find_source(name, arch)
    if image_size is not None:
        source.config["model_cfg"]["vision_cfg"]["image_size"] = image_size
    clip = _build(source, name)
    _load_weights(clip, source.weights, f"--arch {arch}" if arch else "its configuration")
    if arch and "preprocess_cfg" not in source.config:
        _note_other_preprocessing(arch, clip.visual.preprocess_cfg)
    config = _with_preprocessing(source.config, clip)
    bias = None if clip.logit_bias is None else clip.logit_bias.item()
    text = _text_tower(clip, config, source, max_length)
    return Parts(OpenClipImageTower(clip.visual, config), text, clip.logit_scale.item(), bias)


def read_tower(folder: Path) -> OpenClipImageTower | OpenClipTextTower:
    """What a tower's `save` wrote."""
    source, settings = find_source(folder), read_json(folder / "tower.json")
    is_text = "max_length" in settings
    if not is_text:  # its text tower is built and dropped, and should need no download
        source.config["model_cfg"] = (model := source.config["model_cfg"]) | {"text_cfg": {"layers": 1}}
    clip = _build(source, folder)
    missing = library().load_checkpoint(clip, str(source.weights), strict=False).missing_keys
    if lost := [name for name in missing if name.startswith("visual.") != is_text and not name.startswith("logit_")]:
        raise UserError(f"{source.weights} lacks weights, such as {lost[0]}. Copy the model again.")
    if is_text:
        return _text_tower(clip, source.config, source, settings["max_length"])
    tower = OpenClipImageTower(clip.visual, source.config | {"model_cfg": model})
    tower.set_white(Levels(*settings["white"]))
    return tower


def is_whole(model: DualEncoder) -> bool:
    """Whether open_clip can open it: both towers are of one model of that library's, and no head follows them."""
    image, text = model.image_tower, model.text_tower
    if not (isinstance(image, OpenClipImageTower) and isinstance(text, OpenClipTextTower)):
        return False
    has_heads = any(not isinstance(head, nn.Identity) for head in (model.image_head, model.text_head))
    return image.model.whole_config == text.model.whole_config and not has_heads


def write_model(model: DualEncoder, folder: Path) -> None:
    """A folder for `open_clip.create_model("local-dir:FOLDER")`, with the names that the weights came with."""
    text = model.text_tower
    assert isinstance(text, OpenClipTextTower)
    settings = text.model.whole_config["model_cfg"]
    shape = [1] if settings.get("nonscalar_logit_scale") else []
    weights = model.image_tower.model.weights() | text.model.weights()
    weights["logit_scale"] = model.logit_scale.detach().clamp(0, model.max_logit_scale).reshape(shape)
    if settings.get("init_logit_bias") is not None:
        weights["logit_bias"] = model.logit_bias.detach().reshape(shape)
    write_tensors(weights, folder / WEIGHTS)
    text.save_settings(folder)


def _build(source: Source, name: str | Path) -> Any:
    """With random weights."""
    open_clip, config = library(), copy.deepcopy(source.config)
    traits, text = open_clip.traits_from_config(config), config["model_cfg"].get("text_cfg") or {}
    if family := _OTHER_FAMILIES.get(traits.family.value):
        raise UserError(f"{name} is a {family} model. Of open_clip's models, samestep takes CLIP and SigLIP.")
    if traits.image_input.value == "naflex":
        raise UserError(f"{name} is a NaFlex model, and samestep's towers take one size. Use one of a fixed size.")
    if text.get("hf_model_name"):
        if source.folder and (source.folder / TEXT_CONFIG / "config.json").exists():
            text["hf_model_name"] = str(source.folder / TEXT_CONFIG)
        load_config(text["hf_model_name"])  # refuses one that needs code from the Hub, which open_clip would offer
        text.pop("hf_model_dtype", None)
    with tempfile.TemporaryDirectory() as folder, quiet_open_clip():
        write_config(config, Path(folder))
        try:
            # open_clip's patch dropout would depend on the micro-batches. --patch_dropout does not.
            return open_clip.create_model(f"local-dir:{folder}", pretrained_text=False, force_patch_dropout=0.0)
        except (TypeError, ValueError, KeyError, AssertionError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise UserError(f"open_clip cannot build {name} from its configuration ({cause}).") from None


def _load_weights(clip: Any, file: Path, architecture: str) -> None:
    with reading_foreign_weights(file):
        try:
            found = library().load_checkpoint(clip, str(file), strict=False, weights_only=True)
            faults = {"missing": found.missing_keys, "unexpected": found.unexpected_keys}
        except (RuntimeError, AssertionError) as error:
            # open_clip first tries to resize the tables of positions, which fails if their width differs.
            misshapen = re.findall(r"size mismatch for (\S+):", str(error))
            if not misshapen and not re.search("pos_embed|is invalid for input of size", str(error)):
                raise
            faults = {"of another shape": misshapen or ["positional_embedding"]}
    if wrong := [f"{len(keys)} {fault} ({', '.join(keys[:2])})" for fault, keys in faults.items() if keys]:
        raise UserError(
            f"The weights in {file} do not fit {architecture}: {'; '.join(wrong)}. "
            "Name the architecture that they were trained with."
        )


def _note_other_preprocessing(arch: str, used: dict[str, Any]) -> None:
    """A checkpoint does not say how its images were prepared, and open_clip then takes CLIP's way."""
    open_clip = library()
    published = [open_clip.get_pretrained_cfg(arch, tag) for tag in open_clip.list_pretrained_tags_by_model(arch)]
    if published and all(tuple(each["mean"]) != tuple(used["mean"]) for each in published):
        hub = next((each["hf_hub"].rpartition("/")[0] for each in published if each["hf_hub"]), "NAME")
        say(
            f"warning: --arch {arch} gives CLIP's preprocessing, as in open_clip, but that architecture's published "
            f"weights have another. If yours were trained with theirs, give --arch hf-hub:{hub}.",
            file=sys.stderr,
        )


def _with_preprocessing(config: Config, clip: Any) -> Config:
    used = {name: each for name, each in clip.visual.preprocess_cfg.items() if name not in ("size", "mode")}
    return config | {"preprocess_cfg": {name: list(x) if isinstance(x, tuple) else x for name, x in used.items()}}


def _text_tower(clip: Any, config: Config, source: Source, max_length: int | None) -> OpenClipTextTower:
    net, prefix = (clip.text, "text.") if hasattr(clip, "text") else (_as_text_module(clip, config), "")
    return OpenClipTextTower(net, prefix, config, open_tokenizer(config, source.folder), max_length)


def _as_text_module(clip: Any, config: Config) -> Any:
    """open_clip's `CLIP` keeps only the parts of its text module. The module itself also takes shorter rows."""
    settings = config["model_cfg"]
    with torch.device("meta"):
        text = library().CustomTextCLIP(settings["embed_dim"], {"layers": 1}, settings["text_cfg"]).text
    for parts in (text.named_children(), text.named_parameters(recurse=False), text.named_buffers(recurse=False)):
        for name, _ in list(parts):
            setattr(text, name, getattr(clip, name))
    text.use_pad_mask = False  # which `CLIP` ignores
    return text
