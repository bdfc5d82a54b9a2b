"""`--help` in titled groups. tyro draws a box for each nested dataclass, so the flat options are shown as such."""

import re
from copy import copy
from dataclasses import Field, fields, make_dataclass
from functools import update_wrapper
from inspect import get_annotations
from typing import Annotated, Any, get_args, get_type_hints

import tyro
from tyro.conf import DisallowNone, OmitArgPrefixes, Positional, arg

from samestep.utils.option_values import item_kind


def show_help(options: Any, prog: str | None) -> None:
    kinds, titles = get_type_hints(options, include_extras=True), _titles(options)
    same = {"bases": (options,), "frozen": options.__dataclass_params__.frozen, "namespace": {"__doc__": " "}}
    groups = []
    for number, title in enumerate(dict.fromkeys(titles.values())):
        members = [_member(each, kinds[each.name]) for each in fields(options) if titles[each.name] == title]
        # A subclass that hides the other groups' options. tyro reads its help from the source, found by these names.
        group: Any = make_dataclass(options.__name__, members, init=False, repr=False, eq=False, **same)
        group.__dataclass_fields__ = {name: group.__dataclass_fields__[name] for name, _, _ in members}
        update_wrapper(group, options, assigned=("__module__", "__qualname__", "__firstlineno__"), updated=())
        groups.append((f"group{number}", Annotated[group, arg(name=title)]))
    is_described = not options.__doc__.startswith(f"{options.__name__}(")  # or else dataclass wrote it
    page = make_dataclass("Page", groups, namespace={"__doc__": options.__doc__ if is_described else " "})
    tyro.cli(page, args=["--help"], prog=prog, use_underscores=True, config=(OmitArgPrefixes, DisallowNone))


def _titles(options: Any) -> dict[str, str]:
    """A class's options come under its name ("source" for SourceOptions), until its `help_groups` starts another."""
    titles: dict[str, str] = {}
    for owner in reversed(options.__mro__):
        title = " ".join(re.findall("[A-Z][a-z]*", owner.__name__.removesuffix("Options"))).lower()
        for name in get_annotations(owner):
            title = vars(owner).get("help_groups", {}).get(name, title)
            titles.setdefault(name, title)
    return {each.name: titles[each.name] for each in fields(options)}


def _member(option: Field[Any], kind: Any) -> tuple[str, Any, Any]:
    if Positional in get_args(kind):
        several = "..." if item_kind(get_args(kind)[0]) else ""
        kind = Annotated[kind, arg(metavar=option.name.upper() + several, help_behavior_hint="")]
    elif option.default in (None, (), ""):
        kind = Annotated[kind, arg(help_behavior_hint="")]  # the docstring says what happens then
    return option.name, kind, copy(option)
