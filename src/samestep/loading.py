"""What `samestep.load` does."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download

from samestep import tasks
from samestep.tasks.common.inference import pick_device
from samestep.tasks.common.pretrained import name_and_revision
from samestep.tasks.contrastive.open_clip.source import is_open_clip
from samestep.utils import UserError, saved
from samestep.utils.files import read_json

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_GENERATES = ("ForCausalLM", "ForConditionalGeneration")


def load_any(path: str | os.PathLike[str], load: Callable[[Path], Any] | None, device: object, arch: str | None) -> Any:
    target = pick_device(str(device or "cpu"))
    folder, name = saved.any_model(path), os.fspath(path)
    if load is None and not saved.saved_model(path) and is_open_clip(name, arch):
        return _open_published(name, {}, target, arch)
    if folder is None and _is_on_hub(path):
        folder = _pushed_model(name)
        if folder is None and load is None:
            return _open_published(name, read_json(_hub_file(name, "config.json") or Path(os.devnull)), target)
    elif load is None and not saved.saved_model(path):
        config = read_json(Path(path).expanduser() / "config.json")
        if _is_published_kind(config):
            return _open_published(name, config, target)
    folder = folder or saved.find_model(path)
    model = (load or _loader_of(folder))(folder)
    is_onnx = load is None and saved.read_model_config(folder).get("layout") == "onnx"  # which runs on the CPU
    return (model if device is None or is_onnx else model.to(target)).eval()


def _is_on_hub(path: str | os.PathLike[str]) -> bool:
    """`runs/mine` has the form of such a name too, so one that begins with a local folder is taken for a path."""
    return isinstance(path, str) and bool(_HUB_NAME.fullmatch(path)) and not Path(path.partition("/")[0]).exists()


def _hub_file(name: str, file: str) -> Path | None:
    """None also if the Hub cannot be reached. Opening the model then says so."""
    repository, revision = name_and_revision(name)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
        return None


def _pushed_model(name: str) -> Path | None:
    """The download of what --push_to_hub uploaded."""
    if _hub_file(name, saved.MODEL_CONFIG) is None:
        return None
    repository, revision = name_and_revision(name)
    return Path(snapshot_download(repository, revision=revision))


def _generates(config: dict[str, Any]) -> bool:
    return any(str(each).endswith(_GENERATES) for each in config.get("architectures") or ())


def _is_published_kind(config: dict[str, Any]) -> bool:
    return _generates(config) or {"vision_config", "text_config"} <= config.keys()


def _open_published(name: str, config: dict[str, Any], device: Any, arch: str | None = None) -> Any:
    """A model that samestep did not save, as its commands open it."""
    if _generates(config):
        return import_module("samestep.tasks.vlm.saving").open_model(name).to(device).eval()
    return import_module("samestep.tasks.contrastive.saving").open_model(name, str(device), "no", arch)


def _loader_of(folder: Path) -> Any:
    task = saved.read_model_config(folder)["task"]
    if task not in [each.parent.name for each in Path(tasks.__file__).parent.glob("*/model.py")]:
        raise UserError(
            f"{folder} holds a model of the task '{task}', which this samestep does not have. If the task is your "
            "own, open it with samestep.load(path, load=your_function). Otherwise upgrade samestep."
        )
    return import_module(f"samestep.tasks.{task}.saving").load
