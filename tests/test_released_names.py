"""Everything that a release made public is still there. Things may be added, and never renamed or removed."""

import json
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest
import torch

import samestep
from samestep.moved import MOVED
from samestep.utils.config import parse_options
from tests.released import surface

RELEASES = {
    path.parent.name: [json.loads(line) for line in path.read_text().splitlines()]
    for path in sorted(Path(__file__).parent.glob("released/*/surface.jsonl"))
}
# The manual showed nothing of these.
REMOVED = {"samestep.tasks.common.winograd", "samestep.tasks.common.speedups.winograd"}


def recorded(release, wanted):
    return {name: details for kind, name, details in RELEASES[release] if kind == wanted}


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
    assert is_compatible(["a", "b=1", "*", "c=2"], surface.parameters(changed)) == accepted


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_module_imports(release):
    missing = {}
    for name in recorded(release, "module").keys() - REMOVED:
        try:
            import_module(name)
        except ImportError as error:
            missing[name] = str(error)
    assert missing == {}


@pytest.mark.parametrize("old", [old for old in MOVED if ":" in old])
def test_a_moved_name_imports_from_its_old_place(old):
    module, name = old.split(":")
    assert hasattr(import_module(f"samestep.{module}"), name)


def test_the_function_that_saved_a_vision_language_model_still_does(tmp_path):
    from samestep.tasks.vlm.saving import save

    model = samestep.load(Path(__file__).parent / "released/format-1/vlm/run")
    save(model, tmp_path)
    assert all(map(torch.equal, samestep.load(tmp_path).parameters(), model.parameters()))


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_is_there_with_its_signature(release):
    broken = []
    for name, released in recorded(release, "name").items():
        try:
            thing = surface.find(name)
        except (ImportError, AttributeError) as error:
            broken.append(f"{name}: {error}")
            continue
        current = (
            ["*", *surface.field_defaults(thing)] if surface.is_train_options(thing) else surface.parameters(thing)
        )
        if released is not None and not is_compatible(released, current or []):
            broken.append(f"{name}: took {released}, and now takes {current}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("release", "command"), [(each, name) for each in RELEASES for name in recorded(each, "command")]
)
def test_a_command_keeps_its_arguments_flags_defaults_and_aliases(release, command):
    released, current = recorded(release, "command")[command], surface.describe_command(command)
    assert current["positional"] == released["positional"]
    assert set(current["required"]) <= set(released["required"])
    assert {name: current["defaults"].get(name, "is gone") for name in released["defaults"]} == released["defaults"]
    assert set(released["choices"]) - set(current["choices"]) == set()
    for alias, name in released["aliases"].items():
        assert getattr(parse_options(surface.options_of(command), [f"--{alias}", "3"]), name) == 3
