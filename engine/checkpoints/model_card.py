"""An exported model's README.md, and its upload to the Hugging Face Hub.

Equal runs export equal bytes, so a card has no time, run folder or launch setting. It may be uploaded, so of a local
path or a URL it has only the last part.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from samestep.engine.checkpoints.state import State
from samestep.utils.errors import UserError
from samestep.utils.files import link_or_copy, read_json
from samestep.utils.named_sets import name_and_source
from samestep.utils.options import LoggingOptions, TrainOptions
from samestep.utils.saved import MODEL_CONFIG
from samestep.utils.uncertainty import CHANCE, interval_text

_BASES = ("pretrained_weights", "model", "teacher", "image_model", "text_model")
# An extended run has had several lengths, and the launcher may set the precision in the option's place.
_UNSHOWN = (*_BASES, "max_epoch", "max_steps", "mixed_precision")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w-]*(\.\d[\w.-]*)?(@[\w./-]+)?")
_LOCAL_PATH = re.compile(r"[/~]|\.\.?/|\w:\\|\w+://")
_PATH_OPTION = re.compile(r"(^|_)(model|weights|labels|data|root|dir|folder|file|path|tokenizer)$")


def describe_origin(args: TrainOptions) -> dict[str, Any]:
    """Kept from the run's start, since its files may move before it resumes."""
    bases = {name: str(value) for name in _BASES if (value := getattr(args, name, None))}
    # A model that is trained further has its own shape, whatever the options for a new one say.
    is_continued = "pretrained_weights" in bases or "model" in bases
    unused = list(getattr(args, "new_model_options", ())) if is_continued else []
    unused += ["model"] if "pretrained_weights" in bases else []
    data = {"Training": args.train_data, "Validation": args.val_data, "Test": args.test_data}
    return {
        "bases": {name: _public(value) for name, value in bases.items() if name not in unused},
        "unused": unused,
        "data": {role: [_public_source(word) for word in words] for role, words in data.items() if words},
    }


def write_model_card(
    folder: Path, state: State, step: int, metrics: Mapping[str, float | None], intervals: Mapping[str, float]
) -> None:
    origin, task = state.identity["origin"], read_json(folder / MODEL_CONFIG).get("task")
    on_hub = [name.partition("@")[0] for name in origin["bases"].values() if "/" in name]
    header = {"library_name": "samestep", "tags": ["samestep", *filter(None, [task])]}
    header |= {"base_model": on_hub} if on_hub else {}
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", f"# A {f'{task} ' if task else ''}model", ""]
    lines += [f"Trained with samestep for {step:,} optimizer steps.", ""]
    lines += [f"- Base model: `{value}` (`--{name}`)" for name, value in origin["bases"].items()]
    lines += [f"- {role} data: {', '.join(f'`{each}`' for each in names)}" for role, names in origin["data"].items()]
    lines += [f"- {note}" for note in read_json(folder / MODEL_CONFIG).get("notes", ())]

    lines += ["", "## Validation scores", ""]
    start = state.start_metrics if step else {}
    columns = {"before training": start, "this model": metrics} if start else {"this model": metrics}
    rows = [[name, *(_number(column.get(name)) for column in columns.values())] for name in metrics]
    remarks = {
        "95% interval": [interval_text(intervals, f"val/{name}") for name in metrics],
        "chance": [_number(intervals[key]) if (key := f"{CHANCE}val/{name}") in intervals else "" for name in metrics],
    }
    remarks = {title: cells for title, cells in remarks.items() if any(cells)}
    rows = [[*row, *cells] for row, *cells in zip(rows, *remarks.values(), strict=True)]
    lines += _table(["metric", *columns, *remarks], rows) if rows else ["This model was not evaluated."]
    if state.overlaps:
        lines += ["", f"**Scores on this data are too optimistic.** {' '.join(state.overlaps)}"]

    options = state.identity["fixed"] | state.identity["reported"]
    unshown = (*_UNSHOWN, *origin.get("unused", ()))
    shown = {name: each for name, each in options.items() if each not in (None, []) and name not in unshown}
    lines += ["", "## Options", ""]
    lines += _table(["option", "value"], [[name, f"`{_shown(name, value)}`"] for name, value in shown.items()])

    own = ["from safetensors.torch import load_model", "", 'load_model(model, "FOLDER/model.safetensors")']
    code = ["import samestep", "", 'model = samestep.load("FOLDER")'] if task else own
    lines += ["", "## How to load", "", "FOLDER holds this file; `hf download NAME --local-dir FOLDER` fetches it."]
    lines += [] if task else ["Build `model` as the training script does."]
    lines += ["", "```python", *code, "```", ""]
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8", errors="backslashreplace")


# What an earlier upload may have left, and a loader would take for a part of this model. A licence and the like stay.
_OF_A_MODEL = [
    *("adapter/*", "image_tower/*", "text_tower/*", "text_model/*", "text/*"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "config.json"),
    *("adapter_model.safetensors", "adapter_config.json", "heads.safetensors", "projector.safetensors"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "chat_template.jinja"),
    *("open_clip_config.json", "open_clip_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "samestep.json", "scores.json"),
]


def create_repository(args: LoggingOptions) -> str:
    """Its full name. A run calls this before its first step too, so that a missing login costs no training."""
    from huggingface_hub import HfApi

    with _explained(args, "Check the name and the network, and log in with `hf auth login`."):
        api = HfApi()
        name: str = api.create_repo(str(args.push_to_hub), private=not args.hub_public, exist_ok=True).repo_id
        is_private = api.model_info(name).private
    if not is_private and not args.hub_public:
        raise UserError(f"--push_to_hub {name} exists and is public. Add --hub_public, or name another repository.")
    return name


def upload(args: LoggingOptions, model: Path) -> str:
    """Returns the repository's address."""
    from huggingface_hub import HfApi

    name, api = create_repository(args), HfApi()
    with _explained(args, f"The model is saved in {model}, and the same command tries the upload again."):
        message = "Upload a model trained with samestep"
        with _without_local_paths(model) as folder:
            api.upload_folder(repo_id=name, folder_path=folder, commit_message=message, delete_patterns=_OF_A_MODEL)
    return f"{api.endpoint}/{name}"


@contextmanager
def _without_local_paths(model: Path) -> Iterator[Path]:
    """`model`, or a stand-in for it. An adapter finds a local base model by its path, which only this machine needs."""
    files = [path for path in model.rglob("*") if path.is_file()]
    changed = {path: text for path in files if path.name.endswith("config.json") and (text := _public_config(path))}
    if not changed:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix=".upload-", dir=model.parent) as name:
        for path in files:
            target = name / path.relative_to(model)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path in changed:
                target.write_text(changed[path], encoding="utf-8")
            else:
                link_or_copy(path.resolve(), target)
        yield Path(name)


def _public_config(path: Path) -> str | None:
    """The file with only the last part of each local path, or None if it has none."""

    def public(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: public(each, name) for name, each in value.items()}
        is_local = isinstance(value, str) and _PATH_OPTION.search(key) and _LOCAL_PATH.match(value)
        return _last_part(value) if is_local else value

    config = read_json(path)
    return None if public(config) == config else json.dumps(public(config), indent=2) + "\n"


@contextmanager
def _explained(args: LoggingOptions, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and its storage backend have no error class in common
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(f"--push_to_hub {args.push_to_hub} failed: {cause}. {advice}") from None


def _public(source: str) -> str:
    source = source.removeprefix("hf-hub:")
    if _HUB_NAME.fullmatch(source) and not Path(source).parent.exists():
        return source
    return _last_part(source)


def _last_part(path: str) -> str:
    bare = re.sub(r"^\w+://[^/]*|\?.*", "", path) if "://" in path else path
    return PurePosixPath(bare.replace("\\", "/")).name or "."


def _public_source(word: str) -> str:
    name, source = name_and_source(word)
    return f"{name}={_public(source)}" if name else _public(source)


def _shown(name: str, value: Any) -> str:
    if isinstance(value, list):
        return " ".join(_shown(name, each) for each in value)
    if isinstance(value, str) and (_PATH_OPTION.search(name) or _LOCAL_PATH.match(value)):
        return _last_part(value)
    return json.dumps(value, ensure_ascii=False).strip('"')


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    cells = [titles, ["---"] * len(titles), *([each.replace("|", "\\|") for each in row] for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]
