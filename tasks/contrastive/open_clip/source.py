"""Which names mean a model of open_clip's, and where its configuration and weights are."""

import difflib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from samestep.tasks.common.pretrained import name_and_revision, quiet_transformers
from samestep.utils.errors import UserError, require
from samestep.utils.files import read_json
from samestep.utils.saved import MODEL_CONFIG

CONFIG, WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_HUB, _LOCAL = "hf-hub:", "local-dir:"
_USUAL_WEIGHTS = (WEIGHTS, "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")

Config = dict[str, Any]  # as in open_clip_config.json: "model_cfg", and perhaps "preprocess_cfg"


@dataclass(frozen=True)
class Source:
    config: Config
    weights: Path
    folder: Path | None = None  # of the configuration. It may have the tokenizer too


def library() -> Any:
    return require("open_clip", "open_clip_torch", "An open_clip model")


@contextmanager
def quiet_open_clip() -> Iterator[None]:
    """It warns that a model has random weights, just before it is given its own."""
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with quiet_transformers():
            yield
    finally:
        logger.setLevel(level)


def is_open_clip(name: str | Path, arch: str | None = None) -> bool:
    """A folder that has both libraries' files, as LAION's do, is left to transformers."""
    path = Path(name).expanduser()
    if path.is_dir():
        is_transformers = read_json(path / "config.json").get("model_type") in ("clip", "siglip")
        return not is_transformers and (bool(arch) or (path / CONFIG).exists())
    if path.is_file() and not arch:
        is_of_a_run = (path.parent / MODEL_CONFIG).exists() and not (path.parent / CONFIG).exists()
        return path.suffix in _CHECKPOINT_SUFFIXES and not is_of_a_run
    is_on_hub = "/" in str(name) and not path.exists() and path.suffix not in _CHECKPOINT_SUFFIXES
    return str(name).startswith((_HUB, _LOCAL)) or (bool(arch) and not is_on_hub)


def find_source(name: str | Path, arch: str | None = None) -> Source:
    """`arch` is for weights that come without a configuration."""
    name = str(name)
    if name.startswith(_HUB):
        config, folder = _architecture(name)
        return Source(config, _from_hub(name), folder)
    path = Path(name.removeprefix(_LOCAL)).expanduser()
    if not path.exists():
        if not arch or len(path.parts) > 1 or path.suffix in _CHECKPOINT_SUFFIXES:
            raise UserError(f"The model {path} does not exist. Check the path.")
        return _published(arch, name)
    weights = _weights_in(path) if path.is_dir() else path
    has_own_config = (weights.parent / CONFIG).exists() and (path.is_dir() or not arch)
    if not (arch or has_own_config):
        raise UserError(
            f"{name} does not say which model its weights belong to. If they are open_clip's, name the architecture, "
            "as in --arch ViT-B-32. Otherwise name a run folder, or a model's folder."
        )
    config, folder = _architecture(str(weights.parent if has_own_config else arch))
    return Source(config, weights, folder)


def read_folder(folder: Path) -> Config:
    return _read_config(folder / CONFIG)


def _architecture(arch: str) -> tuple[Config, Path | None]:
    if arch.startswith(_HUB):
        config = _read_config(_from_hub(arch, CONFIG))
        return config, _own_tokenizer(arch, config)
    path = Path(arch.removeprefix(_LOCAL)).expanduser()
    if (path / CONFIG).exists():
        return read_folder(path), path
    if path.is_file():
        return _read_config(path), path.parent if path.name == CONFIG else None
    known = library().list_models()
    if (plain := arch.replace("/", "-")) not in known:
        close = difflib.get_close_matches(plain, known, n=3)
        raise UserError(
            f"--arch {arch} is not one of open_clip's architectures, or a .json file that describes one. "
            + (f"Did you mean {' or '.join(close)}?" if close else "open_clip.list_models() has their names.")
        )
    return {"model_cfg": library().get_model_config(plain)}, None


def _published(arch: str, tag: str) -> Source:
    """The weights that open_clip lists for an architecture, with the preprocessing and activation that they had."""
    open_clip, (config, _) = library(), _architecture(arch)
    arch = arch.replace("/", "-")
    if not (listed := open_clip.get_pretrained_cfg(arch, tag)):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(arch)) or "none"
        raise UserError(f"{tag} is not a file, or one of open_clip's pretrained tags for --arch {arch} ({tags}).")
    with _downloading(f"{tag} for --arch {arch}"):
        weights = Path(open_clip.download_pretrained(listed))
    model = config["model_cfg"] | ({"quick_gelu": True} if listed.get("quick_gelu") else {})
    return Source({"model_cfg": model, "preprocess_cfg": {key: listed[key] for key in _PREPROCESSING}}, weights)


def _from_hub(name: str, file: str | None = None) -> Path:
    """By default, the weights."""
    (repository, revision), open_clip = name_and_revision(name.removeprefix(_HUB)), library()
    with _downloading(name):
        return Path(open_clip.pretrained.download_pretrained_from_hf(repository, file, revision))


def _own_tokenizer(name: str, config: Config) -> Path | None:
    """A repository that names itself for its tokenizer has it at the same revision as its weights."""
    repository, revision = name_and_revision(name.removeprefix(_HUB))
    if (config["model_cfg"].get("text_cfg") or {}).get("hf_tokenizer_name") != repository:
        return None
    with _downloading(name):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=["*.json", "*.txt", "*.model"]))


@contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{what} could not be downloaded. Check the name and the network. For a gated or private model, accept "
            f"its licence and run `hf auth login`. ({' '.join(str(error).split())[:300]})"
        ) from None


def _read_config(file: Path) -> Config:
    """open_clip_config.json, or a file like those in open_clip's model_configs/."""
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read as JSON ({error}). Fix it, or copy it again.") from None
    config = values if isinstance(values, dict) and "model_cfg" in values else {"model_cfg": values}
    if not isinstance(config["model_cfg"], dict) or "embed_dim" not in config["model_cfg"]:
        raise UserError(f"{file} describes no open_clip model. It needs embed_dim, vision_cfg and text_cfg.")
    return config


def _weights_in(folder: Path) -> Path:
    usual = [folder / name for name in _USUAL_WEIGHTS if (folder / name).is_file()]
    found = usual[:1] or sorted(each for each in folder.iterdir() if each.suffix in _CHECKPOINT_SUFFIXES)
    if not found:
        raise UserError(f"{folder} has no weights, such as {WEIGHTS}. Copy the model again.")
    if len(found) > 1:
        raise UserError(f"{folder} has {len(found)} checkpoints. Name one of them, such as {found[-1]}.")
    return found[0]
