"""The command line and `--help`, by one tyro call."""

import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import MISSING, Field, fields, make_dataclass
from functools import update_wrapper
from inspect import get_annotations
from typing import Annotated, Any, get_args, get_type_hints

import tyro
from tyro.conf import OmitArgPrefixes, Positional, arg
from tyro.constructors import PrimitiveConstructorSpec

from samestep.utils.errors import UserError
from samestep.utils.options.values import BOOLEANS, choices_of, item_count, item_kind, read_values
from samestep.utils.text.terminal import say

Member = tuple[str, Any, Any]  # a field, as `make_dataclass` takes it
ALIASES = {"lr": "base_lr", "num_epochs": "max_epoch", "batchsize_per_gpu": "micro_batch_size"}
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def read_flags(options: Any, argv: Sequence[str], prog: str | None) -> dict[str, Any]:
    """The values that the command line gives to the fields of the dataclass `options`."""
    kinds = get_type_hints(options)
    words, flags = _in_tyros_spelling(argv, kinds)
    marked = get_type_hints(options, include_extras=True)
    arguments = [name for name, kind in marked.items() if _is_positional(kind)]
    members = {each.name: _member(each, marked[each.name], bool(arguments)) for each in fields(options)}
    required = [each.name for each in fields(options) if each.default is each.default_factory is MISSING]
    if words == ["--help"]:
        page = _help_page(options, members)
    else:  # tyro takes a millisecond for each field, so it gets only those that are in use
        used = [member for name, member in members.items() if name in (*arguments, *required, *flags)]
        page = make_dataclass("Flags", used, namespace={"__doc__": " "}, kw_only=True)
    parsed, extra = tyro.cli(
        page, args=words, prog=prog, use_underscores=True, return_unknown_args=True, config=(OmitArgPrefixes,)
    )
    if extra := [word for word in extra if word != "--"]:
        if unknown := next(filter(None, map(_FLAG.fullmatch, extra)), None):
            raise UserError(f"There is no option --{unknown[1]}. {suggestion(unknown[1], options, '--')}")
        fault = "is one argument too many" if arguments else "belongs to no option"
        hint = " Data goes after --train_data." if "train_data" in kinds else ""
        raise UserError(f"'{extra[0]}' {fault}.{hint} Put quotes around a value that has spaces.")
    _check_sources(flags, vars(parsed))
    return dict(vars(parsed))


def option_name(spelling: str, kinds: Mapping[str, Any]) -> tuple[str, bool]:
    """The field that a flag or key means, and whether it is negated, as no_augment is."""
    name = re.sub(r"[-\s]+", "_", spelling.strip().lstrip("-").lower())
    if name in kinds:
        return name, False
    if kinds.get(name.removeprefix("no_")) is bool:
        return name.removeprefix("no_"), True
    return ALIASES[name] if ALIASES.get(name) in kinds else name, False


def suggestion(name: str, options: Any, dashes: str = "") -> str:
    names = [each.name for each in fields(options)]
    known = [*names, *(alias for alias, target in ALIASES.items() if target in names)]
    close = difflib.get_close_matches(name, known, n=1)
    if name == "learning_rate" and "base_lr" in names:
        close = ["base_lr"]
    return f"Did you mean {dashes}{close[0]}?" if close else "--help lists the options."


def _in_tyros_spelling(argv: Sequence[str], kinds: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """`--LR=1 --compile False` becomes `--base_lr=1 --no_compile`. Also returns the field that each flag sets."""
    words, names, rest = [], [], list(argv)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if flag := _FLAG.fullmatch(word):
            (name, is_negated), text = option_name(flag[1], kinds), flag[2]
            names.append(name)
            word = f"--{name}" if text is None else f"--{name}={text}"
            if kinds.get(name) is bool:
                if text is None and rest and rest[0].lower() in BOOLEANS and "train_data" in kinds:
                    text = rest.pop(0)  # elsewhere that word may be an argument
                is_on = _read(name, [text or "true"], bool) != is_negated
                word = f"--{name}" if is_on else f"--no_{name}"
        words.append(word)
    return ["--help"] if {"-h", "--help"} & set(words) else words + rest, names


def _check_sources(flags: list[str], values: Mapping[str, Any]) -> None:
    """The last value wins, as usual, but no file is dropped in silence."""
    if flags.count("config") > 1:
        raise UserError("--config is given twice. Put the settings in one file.")
    for name in dict.fromkeys(flag for flag in flags if flag.endswith("_data")):
        if not values[name]:  # an unset shell variable would otherwise start the demo
            raise UserError(f"--{name} needs at least one path.")
        if flags.count(name) > 1:
            say(f"warning: only the last --{name} counts. To combine sources, write --{name} A B.", file=sys.stderr)


def _read(name: str, texts: list[str], kind: Any) -> Any:
    try:
        return read_values(texts, kind)
    except ValueError as error:
        raise UserError(f"--{name} {error}.") from None


def _help_page(options: Any, all_members: Mapping[str, Member]) -> Any:
    """tyro draws a box for each nested dataclass, so each group of options is made into one."""
    titles = _titles(options)
    alike = {"bases": (options,), "frozen": options.__dataclass_params__.frozen, "namespace": {"__doc__": " "}}
    groups = []
    for number, title in enumerate(dict.fromkeys(titles.values())):
        members = [all_members[name] for name in titles if titles[name] == title]
        # A subclass that hides the other groups' options. tyro reads its help from the source, found by these names.
        group: Any = make_dataclass(options.__name__, members, init=False, **alike)
        group.__dataclass_fields__ = {name: group.__dataclass_fields__[name] for name, _, _ in members}
        update_wrapper(group, options, assigned=("__module__", "__qualname__", "__firstlineno__"), updated=())
        groups.append((f"group{number}", Annotated[group, arg(name=title)]))
    is_described = not options.__doc__.startswith(f"{options.__name__}(")  # or else dataclass wrote it
    return make_dataclass("Page", groups, namespace={"__doc__": options.__doc__ if is_described else " "})


def _titles(options: Any) -> dict[str, str]:
    """A class's options come under its name ("source" for SourceOptions), until its `help_groups` starts another."""
    titles: dict[str, str] = {}
    for owner in reversed(options.__mro__):
        title = " ".join(re.findall("[A-Z][a-z]*", owner.__name__.removesuffix("Options"))).lower()
        for name in get_annotations(owner):
            title = vars(owner).get("help_groups", {}).get(name, title)
            titles.setdefault(name, title)
    everyday = dict.fromkeys(getattr(options, "everyday", ()), "everyday")
    return everyday | {each.name: titles[each.name] for each in fields(options) if each.name not in everyday}


def _is_positional(kind: Any) -> bool:
    return Positional in get_args(kind)


def _member(option: Field[Any], kind: Any, has_arguments: bool) -> Member:
    name = option.name
    if _is_positional(kind):
        several = "..." if item_kind(get_args(kind)[0]) else ""
        return name, Annotated[kind, arg(metavar=name.upper() + several, help_behavior_hint="")], copy(option)
    aliases = [f"--{alias}" for alias, target in ALIASES.items() if target == name]
    hint = "" if option.default in (None, (), "") else None  # the docstring says what happens then
    reader = [] if kind is bool else [_reader(name, kind, has_arguments)]
    return name, Annotated[kind, arg(aliases=aliases or None, help_behavior_hint=hint), *reader], copy(option)


def _reader(name: str, kind: Any, has_arguments: bool) -> PrimitiveConstructorSpec[Any]:
    """So that a value is read as it is in a YAML file: `1e4` is an integer, and `BF16` is bf16."""
    count, item = item_count(kind), item_kind(kind) or kind
    parts = [each for each in get_args(item) or [item] if isinstance(each, type) and each is not type(None)]
    shown = "|".join([*(each.__name__.upper() for each in parts), *choices_of(item)])
    return PrimitiveConstructorSpec(
        nargs=count if count and has_arguments else "*",  # the words after its values may be arguments
        metavar=" ".join([shown] * count) if count else f"[{shown} ...]",
        instance_from_str=lambda texts: _read(name, texts, kind),
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(each) for each in (value if isinstance(value, tuple | list) else [value])],
    )
