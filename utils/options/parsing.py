"""From the command line, a YAML file or keywords to a command's options."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import yaml

from samestep.utils.errors import UserError
from samestep.utils.options.flags import option_name, read_flags, suggestion
from samestep.utils.options.training import TrainOptions
from samestep.utils.options.values import from_python, is_optional, item_kind, read_values
from samestep.utils.text.decoding import read_text
from samestep.utils.text.terminal import say
from samestep.utils.text.yaml_files import MOST_REPEATED

T = TypeVar("T")
_MAX_BYTES = 1 << 20


def parse_options(options: type[T], argv: Sequence[str], prog: str | None = None) -> T:
    return _resolved(options, read_flags(options, argv, prog))


def options_from_keywords(options: type[T], keywords: Mapping[str, Any]) -> T:
    """They are read and checked as flags are. None leaves an option at its default."""
    given = {}
    for spelling, value in keywords.items():
        name, kind, is_negated = _field(options, spelling)
        try:
            if value is not None:
                given[name] = _negated(from_python(value, kind), is_negated)
        except ValueError as error:
            raise UserError(f"--{spelling} {error}.") from None
    return _resolved(options, given)


def _resolved(options: type[T], given: Mapping[str, Any]) -> T:
    """Later sources win: the dataclass, its `demo` values if no data is named, `--config`, what is `given`."""
    in_file = _file_values(_find_config(given["config"]), options) if given.get("config") else {}
    resolved = options(**in_file | dict(given))
    if isinstance(resolved, TrainOptions) and resolved.is_demo:
        resolved.resolve_with(resolved.demo, resolved.given)
    return resolved


def _field(options: Any, spelling: str, place: str = "") -> tuple[str, Any, bool]:
    kinds = get_type_hints(options)
    name, is_negated = option_name(spelling, kinds)
    if name not in [each.name for each in fields(options)]:
        fault = f"{place}: there is no option '{spelling[:80]}'" if place else f"There is no option --{spelling}"
        raise UserError(f"{fault}. {suggestion(name, options)}")
    return name, kinds[name], is_negated


def _negated(value: Any, is_negated: bool) -> Any:
    return not value if is_negated else value


def _find_config(name: str) -> Path:
    """`recipes/NAME.yaml` also works outside a checkout, because the recipes are installed with the package."""
    path = Path(name).expanduser()
    shipped = Path(__file__).parents[2] / "recipes" / path.name
    return shipped if not path.exists() and path.parent == Path("recipes") and shipped.is_file() else path


def _file_values(path: Path, options: Any) -> dict[str, Any]:
    values, lines = {}, dict[str, int]()
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        place = f"{path}, line {line}"
        spelling = key.value if isinstance(key, yaml.ScalarNode) else "?"
        name, kind, is_negated = _field(options, spelling, place)
        if name in lines:
            raise UserError(f"{place}: {name} is already set on line {lines[name]}. Keep one.")
        lines[name] = line
        try:
            values[name] = _negated(read_values(_texts(node, kind), kind), is_negated)
        except ValueError as error:
            raise UserError(f"{place}: {name} {error}.") from None
    return values


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over 1 MB, so it is not a file of options. Check --config.")
    # YAML forbids tabs where editors and people put them, and no option's value needs one.
    text = read_text(path, encoding=None).replace("\t", "  ").replace("\xa0", " ")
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
        say(f"warning: {path} sets no option.", file=sys.stderr)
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
    if sum(map(len, texts)) > _MAX_BYTES + MOST_REPEATED:
        raise ValueError(f"has aliases (*NAME) that repeat more than {MOST_REPEATED:,} characters, which is the limit")
    # `betas: 0.9, 0.98` and `betas: (0.9, 0.98)`
    if item_kind(kind) not in (None, str, Path) and isinstance(node, yaml.ScalarNode):
        return re.findall(r"[^\s,()]+", texts[0])
    return texts
