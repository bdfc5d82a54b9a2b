"""From the command line and a YAML file to an options dataclass, and back."""

import difflib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import tyro
import yaml

from samestep.utils.decoding import read_text
from samestep.utils.errors import UserError
from samestep.utils.help import show_help
from samestep.utils.option_values import BOOLEANS, check_values, is_optional, item_count, item_kind, read_values

T = TypeVar("T")
ALIASES = {"lr": "base_lr", "num_epochs": "max_epoch", "batchsize_per_gpu": "micro_batch_size"}
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_MAX_BYTES = 1 << 20


def parse_options(options: type[T], argv: Sequence[str], prog: str | None = None) -> T:
    """Later sources win: the dataclass, its `demo` values if no data is named, `--config`, the command line."""
    if {"-h", "--help"} & set(takewhile("--".__ne__, argv)):
        show_help(options, prog)
    types = _flag_types(options)
    given, words = _command_line(argv, types, takes_words=len(types) < len(fields(options)))  # type: ignore[arg-type]
    if given.get("config"):
        given = _file_values(_find_config(given["config"]), types) | given

    def parse(values: Mapping[str, Any]) -> T:
        flags = [flag for name, value in values.items() for flag in _flags(name, value, types[name])]
        parsed, extra = tyro.cli(
            options, args=[*flags, "--", *words], prog=prog, use_underscores=True, return_unknown_args=True
        )
        if extra:
            raise UserError(f"'{extra[0]}' is one argument too many. Put quotes around a text that has spaces.")
        check_values(parsed)
        return parsed

    parsed = parse(given)
    demo = getattr(options, "demo", None) if getattr(parsed, "is_demo", False) else None
    return parse(demo | given) if demo else parsed


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True)


def _flag_types(options: Any) -> dict[str, Any]:
    plain, marked = get_type_hints(options), get_type_hints(options, include_extras=True)
    names = [field.name for field in fields(options)]
    return {name: plain[name] for name in names if tyro.conf.Positional not in get_args(marked[name])}


def _option_name(spelling: str, types: Mapping[str, Any]) -> str:
    name = re.sub(r"[-\s]+", "_", spelling.strip().lstrip("-").lower())
    return ALIASES[name] if name not in types and ALIASES.get(name) in types else name


def _suggestion(name: str, types: Mapping[str, Any], dashes: str = "") -> str:
    known = [*types, *(alias for alias, target in ALIASES.items() if target in types)]
    close = difflib.get_close_matches(name, known, n=1)
    close = ["base_lr"] if name == "learning_rate" and "base_lr" in types else close
    return f"Did you mean {dashes}{close[0]}?" if close else "--help lists the options."


def _command_line(argv: Sequence[str], types: Mapping[str, Any], takes_words: bool) -> tuple[dict[str, Any], list[str]]:
    """The flags' values, and the words that belong to no flag."""
    values: dict[str, Any] = {}
    words, rest = [], list(argv)
    while rest and (word := rest.pop(0)) != "--":
        if not (match := _FLAG.fullmatch(word)):
            words.append(word)
            continue
        flag, joined = match.groups()
        name = _option_name(flag, types)
        if name not in types and joined is None and types.get(name.removeprefix("no_")) is bool:
            name, joined = name.removeprefix("no_"), "false"
        if name not in types:
            raise UserError(f"There is no option {flag}. {_suggestion(name, types, '--')}")
        texts = [] if joined is None else [joined]
        following = list(takewhile(lambda each: each != "--" and not _FLAG.fullmatch(each), rest))
        if types[name] is bool:
            following = [each for each in following[:1] if each.lower() in BOOLEANS and not (texts or takes_words)]
        elif (count := item_count(types[name])) is not None:
            following = following[: count - len(texts)]
        del rest[: len(following)]
        try:
            value = read_values([*texts, *following] or (["true"] if types[name] is bool else []), types[name])
        except ValueError as error:
            raise UserError(f"{flag} {error}.") from None
        _check_flag(name, values.get(name), value)
        values[name] = value
    if (words := words + rest) and not takes_words:
        hint = " Data goes after --train_data." if "train_data" in types else ""
        raise UserError(f"'{words[0]}' belongs to no option.{hint} Put quotes around a value that has spaces.")
    return values, words


def _check_flag(name: str, before: Any, value: Any) -> None:
    """The last value wins, as usual, but no file is dropped in silence."""
    if name == "config" and before:
        raise UserError("--config is given twice. Put the settings in one file.")
    if name.endswith("_data") and value == []:
        # An unset shell variable would otherwise start the demo, or train without validation data.
        raise UserError(f"--{name} needs at least one path.")
    if name.endswith("_data") and before not in (None, value):
        print(f"warning: only the last --{name} counts. To combine sources, write --{name} A B.", file=sys.stderr)


def _find_config(name: str) -> Path:
    """`recipes/NAME.yaml` also works outside a checkout, because the recipes are installed with the package."""
    path = Path(name).expanduser()
    shipped = Path(__file__).parent.parent / "recipes" / path.name
    return shipped if not path.exists() and path.parent == Path("recipes") and shipped.is_file() else path


def _file_values(path: Path, types: Mapping[str, Any]) -> dict[str, Any]:
    values, lines = {}, dict[str, int]()
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        place = f"{path}, line {line}"
        spelling = key.value if isinstance(key, yaml.ScalarNode) else "?"
        if (name := _option_name(spelling, types)) not in types:
            raise UserError(f"{place}: there is no option '{spelling[:80]}'. {_suggestion(name, types)}")
        if name in lines:
            raise UserError(f"{place}: {name} is already set on line {lines[name]}. Keep one.")
        lines[name] = line
        try:
            values[name] = read_values(_texts(node, types[name]), types[name])
        except ValueError as error:
            raise UserError(f"{place}: {name} {error}.") from None
    return values


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is not a file of options. Check --config.")
    # YAML forbids tabs where editors and people put them, and no option's value needs one.
    text = read_text(path).replace("\t", "  ").replace("\xa0", " ")
    text = re.sub(r"(?m)^```.*", "", text)  # left by a copy from Markdown
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = " Put a Windows path in single quotes." if "escape" in cause else ""
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{place} is not valid YAML: {cause}.{hint}") from None
    if root is None or root.tag.endswith(":null"):
        print(f"warning: {path} sets no option.", file=sys.stderr)
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold lines such as 'batch_size: 64', with a space after each colon.")
    return list(root.value)


def _texts(node: yaml.Node, kind: Any) -> list[str]:
    """As they were written, and not as YAML guesses their types."""
    if node.tag.endswith(":null"):
        return ["None"] if is_optional(kind) else []
    items: Iterable[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError(f"takes {'a plain list' if item_kind(kind) else 'one value'}; put quotes around a text")
    texts = [item.value for item in items]
    # `betas: 0.9, 0.98` and `betas: (0.9, 0.98)`
    if item_kind(kind) not in (None, str, Path) and isinstance(node, yaml.ScalarNode):
        return re.findall(r"[^\s,()]+", texts[0])
    return texts


def _flags(name: str, value: Any, kind: Any) -> list[str]:
    if kind is bool:
        return [f"--{name}" if value else f"--no_{name}"]
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={value}"]
