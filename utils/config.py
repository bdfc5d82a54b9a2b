"""From the command line and a YAML file to an options dataclass, and back."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import tyro
import yaml

from samestep.utils.decoding import read_text
from samestep.utils.errors import UserError

T = TypeVar("T")
ALIASES = {"lr": "base_lr", "num_epochs": "max_epoch", "batchsize_per_gpu": "micro_batch_size"}
_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_MAX_BYTES = 1 << 20


def parse_options(options: type[T], argv: Sequence[str], prog: str | None = None) -> T:
    """Later sources win: the dataclass, its `demo` values if no data is named, `--config`, the command line."""
    flags = list(argv)
    if "config" in _types(options) and not {"-h", "--help"} & set(flags) and (config := _config_path(flags)):
        flags = [*_file_flags(options, _find_config(config)), *flags]
    parsed = tyro.cli(options, args=flags, prog=prog, use_underscores=True)
    if getattr(parsed, "is_demo", False) and (demo := getattr(options, "demo", None)):
        first = [flag for name, value in demo.items() for flag in _flags(options, name, value)]
        parsed = tyro.cli(options, args=[*first, *flags], prog=prog, use_underscores=True)
    return parsed


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True)


def _types(options: Any) -> dict[str, Any]:
    hints = get_type_hints(options)
    return {field.name: hints[field.name] for field in fields(options)}


def _config_path(flags: list[str]) -> str | None:
    named = [after for flag, after in pairwise(flags) if flag == "--config"]
    named += [flag.partition("=")[2] for flag in flags if flag.startswith("--config=")]
    if len(named) > 1:
        raise UserError("--config is given twice. Put the settings in one file.")
    return named[0] if named else None


def _find_config(name: str) -> Path:
    """`recipes/NAME.yaml` also works outside a checkout, because the recipes are installed with the package."""
    path = Path(name).expanduser()
    shipped = Path(__file__).parent.parent / "recipes" / path.name
    return shipped if not path.exists() and path.parent == Path("recipes") and shipped.is_file() else path


def _file_flags(options: type, path: Path) -> Iterator[str]:
    types = _types(options)
    seen: dict[str, int] = {}
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        place = f"{path}, line {line}"
        name = re.sub(r"[-\s]+", "_", str(key.value).strip().lstrip("-").lower())
        name = name if name in types else ALIASES.get(name, name)
        if name not in types:
            close = difflib.get_close_matches(name, [*types, *ALIASES], n=1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists the options."
            raise UserError(f"{place}: there is no option '{key.value}'. {hint}")
        if name in seen:
            raise UserError(f"{place}: {name} is already set on line {seen[name]}. Keep one.")
        seen[name] = line
        try:
            if name != "config":
                yield from _flags(options, name, _value(node, types[name]))
        except ValueError as error:
            raise UserError(f"{place}: {name} {error}.") from None


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is not a file of options. Check --config.")
    # YAML forbids tabs where editors and people put them, and no option's value needs one.
    text = read_text(path).replace("\t", "  ").replace("\xa0", " ").rstrip("\x1a")
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: {cause}.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold lines such as 'batch_size: 64', with a space after each colon.")
    return list(root.value) if root else []


def _value(node: yaml.Node, kind: Any) -> Any:
    """Read by the option's type and not by YAML's guess, which makes `no` a boolean and `1e-4` a string."""
    kinds = get_args(kind) or (kind,)
    if isinstance(node, yaml.SequenceNode) and any(get_origin(each) is tuple for each in (kind, *kinds)):
        return [_value(item, kinds[0]) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("takes a single value")
    text = node.value.strip()
    if node.tag.endswith(":null"):
        if type(None) in kinds or get_origin(kind) is tuple:
            return None if type(None) in kinds else []
        raise ValueError("has no value. Give one, or remove the line")
    if bool in kinds:
        if text.lower() not in _WORDS:
            raise ValueError(f"must be true or false, not '{text}'")
        return _WORDS[text.lower()]
    choices = [word for each in (kind, *kinds) for word in get_args(each) if isinstance(word, str)]
    if choices and str not in kinds:
        # A YAML writer turns an unquoted `no` into `false`.
        word = "no" if text.lower() == "false" else text.lower()
        if word in choices:
            return word
        if not {int, float} & set(kinds):
            raise ValueError(f"must be one of {', '.join(choices)}, not '{text}'")
    return _number(text, whole=float not in kinds) if {int, float} & set(kinds) else text


def _number(text: str, whole: bool) -> int | float:
    try:
        number = int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except ValueError:
        raise ValueError(f"must be a number such as {'1024' if whole else '0.001'}, not '{text}'") from None
    if whole and (number % 1 != 0 or re.fullmatch(r"\d{1,3}\.\d{3}", text)):
        raise ValueError(f"must be a whole number without separators, not '{text}'")
    return int(number) if whole else number


def _flags(options: type, name: str, value: Any) -> list[str]:
    if _types(options)[name] is bool:
        return [f"--{name}" if value else f"--no_{name}"]
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={value}"]
