"""Describes what is public, in plain values. Run as a script, it records the samestep that is on the path:

PYTHONPATH=RELEASE/src python tests/released/surface.py tests/released/VERSION
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints
from unittest import mock

import tyro

import samestep
from samestep import cli
from samestep.utils.config import ALIASES, parse_options
from samestep.utils.options import TrainOptions

# What the manual names, and the members that it or a released script uses. The scripts' imports are found below.
REACHED = """
engine.Evaluation: __iter__ gather sum
readers.splits.Splits: report
tasks.contrastive.index.Index: open search
tasks.contrastive.model.ContrastiveModel: forward encode_images encode_texts logits export
tasks.exif.localise.Finding: score heat_map mask
tasks.exif.model.ExifModel: encode_patches export
tasks.mesh.model.MeshModel: forward packer check_room export
tasks.mesh.parts.Part: restore
tasks.mesh.sampling.Sample: label
tasks.mesh.store.Meshes: text
tasks.series.batches.Examples: collate
tasks.series.card.Card: read cutting
tasks.series.model.Classifier: forward embed predict export
tasks.series.model.Rebuilder: forward embed export
tasks.series.splits.Splits: check_classes
tasks.vlm.model.Answerer: forward answer detect export
utils.Logger: log_messages warn log_scalars log_picture
utils.options.TrainOptions: __post_init__ at_least is_demo task default_epochs demo may_change
"""


def find(name):
    """By import and getattr, as a user's code does, so that a moved or renamed thing is still found."""
    module, _, path = name.partition(":")
    found = import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parameters(thing):
    """Such as ["a", "b=1", "*", "c=None", "**more"], or None for a value."""
    if is_train_options(thing):
        # Seventy options are passed by name only, and those of TrainOptions are recorded once.
        inherited = () if thing is TrainOptions else parameters(TrainOptions)
        return ["*", *(each for each in field_defaults(thing) if each not in inherited)]
    if not inspect.isroutine(thing) and not (inspect.isclass(thing) and inspect.isfunction(thing.__init__)):
        return None
    found = []
    for each in inspect.signature(thing).parameters.values():
        if each.name.startswith("_"):
            continue
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = re.sub(r"<function .*>", "<function>", repr(each.default))  # without its address
        found.append(stars + each.name + ("" if each.default is each.empty else f"={default}"))
    return found


def is_train_options(thing):
    return inspect.isclass(thing) and issubclass(thing, TrainOptions)


def field_defaults(options):
    return [each.name + ("" if each.default is MISSING else f"={each.default!r}") for each in fields(options)]


def options_of(command):
    """The dataclass that `samestep COMMAND` parses its arguments into."""
    with mock.patch("samestep.utils.script.parse_options", side_effect=SystemExit) as parse:
        try:
            cli.main(command.split())
        except SystemExit:
            return parse.call_args.args[0]


def choices(kind):
    return [word for each in get_args(kind) for word in ([each] if isinstance(each, str) else choices(each))]


def describe_command(command):
    options = options_of(command)
    kinds, marked = get_type_hints(options), get_type_hints(options, include_extras=True)
    names = [each.name for each in fields(options)]
    positional = [name for name in names if tyro.conf.Positional in get_args(marked[name])]
    required = [each.name for each in fields(options) if each.default is MISSING and each.name not in positional]
    named = [*required, *(["train_data"] if command.startswith("train") else [])]
    # The defaults as a user meets them: after __post_init__ has filled in those that depend on others.
    args = parse_options(options, [*("x" for _ in positional), *(f"--{name}=x" for name in named)])
    return {
        "positional": positional,
        "required": required,
        "defaults": {name: str(getattr(args, name)) for name in names if name not in [*positional, *named]},
        "choices": [f"{name}={word}" for name in names for word in choices(kinds[name])],
        "aliases": {alias: name for alias, name in ALIASES.items() if name in names},
    }


def public_names(scripts, modules):
    names = {f"{module}:{name}" for module in modules for name in getattr(import_module(module), "__all__", ())}
    for script in scripts:
        nodes = list(ast.walk(ast.parse(script.read_text())))
        used = [(getattr(node.value, "id", None), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("samestep"):
                for each in node.names:
                    if (module := f"{node.module}.{each.name}") in modules:
                        names |= {f"{module}:{member}" for owner, member in used if owner == each.name}
                    else:
                        names.add(f"{node.module}:{each.name}")
        names.add(f"samestep.{script.parent.name}.{script.stem}:main")
    for line in REACHED.strip().splitlines():
        path, _, members = line.partition(":")
        name = "samestep." + ":".join(path.rsplit(".", 1))
        names |= {f"{name}.{member}" for member in members.split()} or {name}
    return sorted(names)


def record(folder):
    modules = [each.name for each in pkgutil.walk_packages(samestep.__path__, "samestep.")]
    commands = [f"{name} {task}" for name in ("train", "inspect") for task in cli.TASKS]
    commands += [name for name in cli.COMMANDS if name not in ("train", "inspect")]
    scripts = [path for kind in ("train", "infer") for path in Path(samestep.__path__[0], kind).glob("[!_]*.py")]
    names = public_names(scripts, ["samestep", *modules])
    lines = [
        *(["module", name, None] for name in modules),
        *(["name", name, parameters(find(name))] for name in names),
        *(["command", name, describe_command(name)] for name in commands),
    ]
    folder.mkdir()  # which refuses to rewrite a release
    (folder / "surface.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
