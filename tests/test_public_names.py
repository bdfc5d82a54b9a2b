"""The flags and Python names that the manual has shown in a release. They may be added to, and never removed."""

import inspect
import json
import re
from dataclasses import MISSING, fields
from itertools import takewhile
from pkgutil import resolve_name
from typing import get_args, get_type_hints

import pytest
import tyro

import samestep
from samestep.utils.options.flags import ALIASES
from tests.support.commands import options_of
from tests.support.paths import RELEASED

PUBLIC = json.loads((RELEASED / "public.json").read_text())


def parameters(function):
    """Such as ["a", "b=1", "*", "c=None", "**more"]."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = re.sub(r"<function .*>", "<function>", repr(each.default))  # without its address
        found.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return found


def is_compatible(released, current):
    """Whether `current` differs only by optional parameters that leave the others in their places."""
    by_position, now_by_position = (
        list(takewhile(lambda word: not word.startswith("*"), each)) for each in (released, current)
    )
    added = set(current) - set(released)
    return (
        now_by_position[: len(by_position)] == by_position
        and set(released) - {"*"} <= set(current)
        and all("=" in word or word.startswith("*") for word in added)
    )


@pytest.mark.parametrize(
    ("changed", "accepted"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=3, *, e=4, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(changed, accepted):
    assert is_compatible(["a", "b=1", "*", "c=2"], parameters(changed)) == accepted


@pytest.mark.parametrize(("name", "released"), PUBLIC["names"].items())
def test_a_public_name_keeps_its_signature(name, released):
    found = resolve_name(name)
    assert inspect.isclass(found) if released is None else is_compatible(released, parameters(found))


@pytest.mark.parametrize(("name", "released"), PUBLIC["methods"].items())
def test_a_loaded_models_method_keeps_its_signature(name, released):
    task, method = name.split(".")
    model = samestep.load(RELEASED / "format-2" / task / "run")
    assert is_compatible(released, parameters(getattr(model, method)))


def choices(kind):
    return [word for each in get_args(kind) for word in ([each] if isinstance(each, str) else choices(each))]


@pytest.mark.parametrize(("command", "released"), PUBLIC["commands"].items())
def test_a_command_keeps_its_arguments_flags_and_choices(command, released):
    options = options_of(command)
    kinds, marked = get_type_hints(options), get_type_hints(options, include_extras=True)
    names = [each.name for each in fields(options)]
    positional = [name for name in names if tyro.conf.Positional in get_args(marked[name])]
    required = {each.name for each in fields(options) if each.default is MISSING}
    assert positional == released["positional"]
    assert required <= {*released["required"], *positional}
    assert {ALIASES.get(flag, flag) for flag in released["flags"].split()} <= set(names)
    assert set(released["choices"].split()) <= {f"{name}={word}" for name in names for word in choices(kinds[name])}
